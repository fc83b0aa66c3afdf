// SPDX-License-Identifier: GPL-2.0

//! The commonest walk, with nothing out of line: to a GID, by a fresh entry that is in use.

use super::{
    entry::{Finding, HOT},
    Path, Query, Service, Source, Subject,
};
use crate::{
    os::{once::ReadOnce, time::now_ms},
    proto::path::ledger::Standing,
    stats,
};
use kernel::sync::rcu;

impl Service {
    /// What [`Self::lookup`] would give, or `None` to leave the query to it. Any context.
    #[inline(always)]
    pub(crate) fn plain_hit(&self, query: &Query) -> Option<Path> {
        let Subject::Gid(dgid) = query.subject else {
            return None;
        };
        let (readable, guard) = (&self.readable.0, rcu::read_lock());
        let port = readable.view.read(&guard).first_to_reach(query, &dgid)?;
        let key = port.key_for(query, dgid).ok()?;
        let node = readable.cache.get(&key, &guard)?;
        let entry = &node.value;
        let Finding::InfiniBand(details) = entry.finding else {
            return None;
        };
        let record = port.record_for(query, &key, details);
        let is_plain = node.flags.read_once() & HOT != 0
            && now_ms() < entry.expires
            && readable.path_standing(port, node.key(), entry) == Standing::Current
            && (!query.reversible || record.reversible != 0);
        if !is_plain {
            return None;
        }
        stats::PATH_HITS.inc();
        Some(port.path(record, entry, Source::Cache, false))
    }
}
