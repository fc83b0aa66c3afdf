// SPDX-License-Identifier: GPL-2.0

//! The stamps of [`invalidation`], built on the kernel's atomics.

use crate::proto::path::invalidation::{self, AtomicU64};
use kernel::{
    prelude::*,
    sync::atomic::{Acquire, Atomic, Full, Relaxed},
};

pub(super) type StampClock = invalidation::StampClock<Atomic<u64>>;
pub(super) type EventStamp = invalidation::EventStamp<Atomic<u64>>;
pub(super) type PortInvalidations = invalidation::PortInvalidations<Atomic<u64>, StampTable>;
pub(super) type NetnsInvalidations = invalidation::NetnsInvalidations<Atomic<u64>, StampTable>;
type StampTable = KVVec<EventStamp>;

pub(super) fn new_table(len: usize) -> Result<StampTable> {
    let mut table = KVVec::with_capacity(len, GFP_KERNEL)?;
    (0..len).try_for_each(|_| table.push(EventStamp::default(), GFP_KERNEL))?;
    Ok(table)
}

impl AtomicU64 for Atomic<u64> {
    fn zero() -> Self {
        Self::new(0)
    }

    fn load_acquire(&self) -> u64 {
        self.load(Acquire)
    }

    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let mut old = self.load(Relaxed);
        loop {
            let new = change(old);
            match self.cmpxchg(old, new, Full) {
                Ok(_) => return new,
                Err(seen) => old = seen,
            }
        }
    }
}
