// SPDX-License-Identifier: GPL-2.0

//! What the kernel crate lacks. Nothing here knows of Ferry or of RDMA.

pub(crate) mod counter;
pub(crate) mod foreign;
pub(crate) mod host;
pub(crate) mod log;
pub(crate) mod net;
pub(crate) mod random;
pub(crate) mod task;
pub(crate) mod time;
pub(crate) mod trace_msg;
pub(crate) mod wait;
pub(crate) mod work;
