// SPDX-License-Identifier: GPL-2.0

use kernel::sync::{atomic::Full, barrier::smp_mb};

pub const PROBE: fn(Full) = smp_mb;
