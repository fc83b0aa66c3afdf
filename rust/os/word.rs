// SPDX-License-Identifier: GPL-2.0

//! The atomic number that `proto` asks for.

use crate::proto::path::ledger;
use kernel::sync::atomic::{Acquire, Atomic, Full, Relaxed};

pub(crate) struct Word(Atomic<u64>);

impl Default for Word {
    fn default() -> Self {
        Self(Atomic::new(0))
    }
}

impl ledger::Word for Word {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Acquire)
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
