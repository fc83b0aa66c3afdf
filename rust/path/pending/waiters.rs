// SPDX-License-Identifier: GPL-2.0

//! The table of waiters, indexed by what makes each walk again.
//!
//! The index keeps the cost of an event in proportion to the waiters that the event concerns.

use super::{
    deadline::NEVER,
    waiter::{Trigger, Waiter},
};
use crate::{os::index::Index, path::query::Answer, proto::path::key::Key};
use core::ops::RangeInclusive;
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
};

/// All waiters that the engine has admitted. Nothing here allocates.
#[derive(Default)]
pub(super) struct Waiters {
    by_id: RBTree<u64, Waiter>,
    by_trigger: Index<Trigger>,
}

impl Waiters {
    pub(super) fn get(&self, id: u64) -> Option<&Waiter> {
        self.by_id.get(&id)
    }

    /// After changing what the waiter waits for, or until when, call [`Self::reindex`].
    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut Waiter> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn insert(&mut self, id: u64, node: RBTreeNode<u64, Waiter>) {
        self.by_id.insert(node);
        let Some(waiter) = self.by_id.get_mut(&id) else {
            return;
        };
        let memory = waiter.trigger_memory.take().into_iter().flatten();
        for (trigger, slot) in waiter.triggers.into_iter().zip(memory) {
            self.by_trigger.insert(trigger, id, slot);
        }
    }

    pub(super) fn reindex(&mut self, id: u64) {
        let Some(waiter) = self.by_id.get_mut(&id) else {
            return;
        };
        let wanted = waiter.wanted_triggers();
        let indexed = core::mem::replace(&mut waiter.triggers, wanted);
        let moves = indexed.into_iter().zip(wanted);
        for (from, to) in moves.filter(|(from, to)| from != to) {
            self.by_trigger.rekey(id, from, to);
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        let triggers = self.by_id.get(&id).map(|waiter| waiter.triggers);
        for trigger in triggers.into_iter().flatten() {
            self.by_trigger.remove(trigger, id);
        }
        self.by_id.remove_node(&id);
    }

    /// Ends a waiter's wait for the fetch of `key`. Returns `None` if the waiter has gone, or has
    /// moved on to another fetch.
    pub(super) fn stop_waiting(&mut self, id: u64, key: &Key) -> Option<&mut Waiter> {
        let waiter = self.get_mut(id).filter(|waiter| waiter.waits_for(key))?;
        waiter.stop_waiting();
        Some(waiter)
    }

    /// Gives a waiter its answer, and removes the waiter unless it is a watch.
    pub(super) fn answer(&mut self, id: u64, answer: Result<Answer>) {
        let Some(waiter) = self.get_mut(id) else {
            return;
        };
        waiter.stop_waiting();
        if waiter.query.is_watch() {
            waiter.update_watch(answer.and_then(Answer::into_path));
            return self.reindex(id);
        }
        let tell_caller = waiter.finish();
        self.remove(id);
        tell_caller(answer);
    }

    pub(super) fn fail_all(&mut self, error: Error) {
        while let Some((&id, waiter)) = self.by_id.iter().next() {
            waiter.fail(error);
            self.remove(id);
        }
    }

    /// Steps through the waiters that have one of `triggers`. `cursor` starts as `None`. Unlike an
    /// iterator, this lets the caller change the table between steps.
    pub(super) fn next_with(
        &self,
        triggers: &RangeInclusive<Trigger>,
        cursor: &mut Option<(Trigger, u64)>,
    ) -> Option<u64> {
        let (from, first_id) = cursor.map_or((*triggers.start(), 0), |(last, id)| (last, id + 1));
        *cursor = self.by_trigger.first_from(from, first_id);
        let (trigger, id) = (*cursor)?;
        triggers.contains(&trigger).then_some(id)
    }

    pub(super) fn next_due(&self) -> u64 {
        match self.by_trigger.first() {
            Some((Trigger::Due(time), _)) => time,
            _ => NEVER,
        }
    }
}
