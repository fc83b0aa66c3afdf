// SPDX-License-Identifier: GPL-2.0

//! values that are set once, in Rust (kernel::sync::SetOnce)

pub use kernel::sync::SetOnce;
