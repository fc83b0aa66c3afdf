// SPDX-License-Identifier: GPL-2.0

//! Ferry: cached paths and reliable messages for RDMA users in the kernel.

#![allow(dead_code, unused_imports, unused_macros)]

use kernel::prelude::*;

mod bindings;
#[forbid(unsafe_code)]
mod msg;
mod os;
#[forbid(unsafe_code)]
mod path;
#[forbid(unsafe_code)]
#[expect(unreachable_pub, reason = "the host builds it as a library")]
mod proto;
mod rdma;
#[forbid(unsafe_code)]
mod settings;
#[forbid(unsafe_code)]
mod stats;

module! {
    type: Ferry,
    name: "rdma_ferry",
    description: "Cached paths and reliable messages for RDMA users",
    license: "GPL",
}

struct Ferry {}

impl kernel::Module for Ferry {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self {})
    }
}
