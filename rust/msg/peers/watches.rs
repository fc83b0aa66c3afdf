// SPDX-License-Identifier: GPL-2.0

//! Which watches are on which session.

use crate::{
    os::index::{Index, Slot},
    rdma::Waker,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
};

/// What a watch is on: the session with this serial number, or with `None` every peer.
pub(super) type WatchSubject = Option<u64>;

/// The watches of one node, by their serial numbers. Every watch is in both collections.
#[derive(Default)]
pub(super) struct Watches {
    all: RBTree<u64, (WatchSubject, Waker)>,
    by_subject: Index<WatchSubject>,
}

impl Watches {
    pub(super) fn add(&mut self, watch: u64, subject: WatchSubject, waker: Waker) -> Result {
        let slot = Slot::new(GFP_KERNEL)?;
        self.all
            .insert(RBTreeNode::new(watch, (subject, waker), GFP_KERNEL)?);
        self.by_subject.insert(subject, watch, slot);
        Ok(())
    }

    pub(super) fn remove(&mut self, watch: u64) -> Option<WatchSubject> {
        let (subject, _waker) = self.all.remove(&watch)?;
        self.by_subject.remove(subject, watch);
        Some(subject)
    }

    pub(super) fn subject_of(&self, watch: u64) -> Option<WatchSubject> {
        self.all.get(&watch).map(|(subject, _)| *subject)
    }

    pub(super) fn wake(&self, subject: WatchSubject) {
        let watches = self.by_subject.serials(subject);
        for (_, waker) in watches.filter_map(|watch| self.all.get(&watch)) {
            waker.as_arc_borrow().wake();
        }
    }

    /// Moves the watches of one session to another session, and wakes them. It does not allocate.
    pub(super) fn transfer(&mut self, from: u64, to: u64) {
        let mut watch = 0;
        while let Some(next) = self.by_subject.next(Some(from), watch) {
            watch = next;
            self.by_subject.rekey(watch, Some(from), Some(to));
            if let Some((subject, waker)) = self.all.get_mut(&watch) {
                *subject = Some(to);
                waker.as_arc_borrow().wake();
            }
        }
    }
}
