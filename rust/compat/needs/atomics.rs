// SPDX-License-Identifier: GPL-2.0

//! atomic booleans in Rust (kernel::sync::atomic::Atomic<bool>)

pub fn probe(_: &kernel::sync::atomic::Atomic<bool>) {}
