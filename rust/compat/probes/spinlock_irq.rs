// SPDX-License-Identifier: GPL-2.0

pub use kernel::sync::SpinLockIrq;
