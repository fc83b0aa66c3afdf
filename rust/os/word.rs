// SPDX-License-Identifier: GPL-2.0

//! The atomic number that `proto` asks for.

use super::once::ReadOnce;
use crate::proto::path::ledger;
use core::sync::atomic::{fence, Ordering};
use kernel::sync::atomic::{Atomic, Full, Relaxed};

pub(crate) struct Word(Atomic<u64>);

impl Default for Word {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl ledger::Word for Word {
    #[inline]
    fn get(&self) -> u64 {
        let value = self.0.read_once();
        fence(Ordering::Acquire);
        value
    }

    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let mut old = self.0.load(Relaxed);
        loop {
            let new = change(old);
            match self.0.cmpxchg(old, new, Full) {
                Ok(_) => return new,
                Err(seen) => old = seen,
            }
        }
    }
}
