// SPDX-License-Identifier: GPL-2.0

//! Asking a destination whether a path still leads to it.
//!
//! The request goes along the path, with its LIDs, SL and P_Key, and with a GRH that names the
//! destination. It is a Get of the connection manager's ClassPortInfo, which changes nothing and
//! needs nothing of Ferry's at the other end: Linux answers any Get that no agent takes, with a
//! status that says so. Any reply from the destination's GID confirms the path.

use super::sa::{Mad, MAD_LEN};
use crate::proto::backoff;

/// The number of tries after the first. Several short tries get past a busy server whose receive
/// queue is full for a moment.
pub const RETRIES: u8 = 4;

/// How long each try waits. The five tries together take 400 to 500 ms.
pub fn timeout_ms(random: u32) -> u32 {
    backoff::with_jitter(80, random) as u32
}

/// The request, without its transaction ID.
pub fn request() -> Mad {
    const BASE_VERSION: u8 = 1;
    const CM_CLASS: u8 = 0x07;
    const CM_VERSION: u8 = 2;
    const GET: u8 = 0x01;
    const CLASS_PORT_INFO: u16 = 0x01;
    let mut mad = [0; MAD_LEN];
    mad[..4].copy_from_slice(&[BASE_VERSION, CM_CLASS, CM_VERSION, GET]);
    mad[16..18].copy_from_slice(&CLASS_PORT_INFO.to_be_bytes());
    mad
}
