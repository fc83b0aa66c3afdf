// SPDX-License-Identifier: GPL-2.0

use kernel::mm::virt::flags::{MAYEXEC, MAYSHARE};

const _: () = assert!(MAYSHARE != MAYEXEC);
