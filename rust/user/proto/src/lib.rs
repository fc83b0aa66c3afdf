// SPDX-License-Identifier: GPL-2.0

//! `rust/proto/`, under the same path as in the module.

#![cfg_attr(not(test), no_std)]

// A `path` attribute on the file itself would lose the directory of its submodules.
#[path = "../../.."]
mod module {
    pub mod proto;
}

pub use module::proto;
