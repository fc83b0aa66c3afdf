// SPDX-License-Identifier: GPL-2.0

//! What a waiter brings to a walk, and what it learns from the walk besides the path.

use crate::{
    path::{cache::entry::Entry, query::Source},
    proto::path::{invalidation::Hop, key::Key},
};
use core::cell::Cell;

/// A walk tries one key on each port. Overdue keys beyond this many are fetched as ordinary misses.
const OVERDUE_MAX: usize = 8;

/// It lives on the engine's stack, for one waiter's walk.
#[derive(Default)]
pub(crate) struct WalkLog<'a> {
    /// The answers that have been fetched for this waiter. They count even if the cache has not
    /// kept them, so that a waiter makes progress when the cache is full or entries expire at once.
    answers: &'a [(Key, Entry)],
    pub(super) is_watch: bool,
    /// Who gave the last of those answers that the walk has used.
    pub(crate) source: Cell<Option<Source>>,
    /// For a watch, the next hop towards the last IP address that the walk has found.
    pub(crate) hop: Cell<Option<Hop>>,
    /// The walk has met a stale path that a stock ULP could have if the SA were away.
    pub(crate) met_stale_path: Cell<bool>,
    /// The keys of the stale or negative entries that a walk in the background has used.
    overdue: [Cell<Option<Key>>; OVERDUE_MAX],
}

impl<'a> WalkLog<'a> {
    pub(crate) fn new(answers: &'a [(Key, Entry)], is_watch: bool) -> Self {
        Self {
            answers,
            is_watch,
            ..Self::default()
        }
    }

    pub(super) fn has_answer(&self, key: &Key) -> bool {
        self.answers.iter().any(|(known, _)| known == key)
    }

    /// The waiter's own answer for `key`, if it `is_usable`. The walk must then use that answer.
    pub(super) fn own_answer(
        &self,
        key: &Key,
        is_usable: impl Fn(&Entry) -> bool,
    ) -> Option<&'a (Key, Entry)> {
        let mut answers = self.answers.iter();
        let answer = answers.find(|(known, entry)| known == key && is_usable(entry))?;
        self.source.set(Some(answer.1.source));
        Some(answer)
    }

    pub(super) fn add_overdue(&self, key: &Key) {
        let mut slots = self.overdue.iter();
        if let Some(slot) = slots.find(|slot| slot.get().is_none_or(|known| known == *key)) {
            slot.set(Some(*key));
        }
    }

    pub(crate) fn overdue(&self) -> impl Iterator<Item = Key> + '_ {
        self.overdue.iter().map_while(Cell::get)
    }
}
