// SPDX-License-Identifier: GPL-2.0

use kernel::sync::atomic::{atomic_load, Atomic, Relaxed};

pub fn probe(count: &Atomic<u32>, _: &Atomic<*mut u8>) {
    count.fetch_sub(1, Relaxed);
    let _ = atomic_load::<*mut u8, Relaxed>;
}
