// SPDX-License-Identifier: GPL-2.0

//! module parameters in Rust (kernel::module_param::KernelParam)

pub use kernel::module_param::KernelParam;
