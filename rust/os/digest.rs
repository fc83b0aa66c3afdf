// SPDX-License-Identifier: GPL-2.0

//! Cryptographic hashes, in any context.

use crate::bindings;

pub(crate) fn sha256(data: &[u8]) -> [u8; 32] {
    let mut digest = [0; 32];
    // SAFETY: It reads the slice and writes 32 bytes.
    unsafe { bindings::sha256(data.as_ptr(), data.len(), digest.as_mut_ptr()) };
    digest
}
