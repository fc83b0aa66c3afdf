// SPDX-License-Identifier: GPL-2.0

pub use kernel::bindings::{genl_family, neighbour, pernet_operations};
