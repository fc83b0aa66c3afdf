// SPDX-License-Identifier: GPL-2.0

//! The commonest walk, with nothing out of line: to a GID, by a fresh entry that is in use.

use super::{
    entry::{Finding, HOT},
    walk::is_reversible,
    PortView, Query, Service, Subject,
};
use crate::{
    os::{once::ReadOnce, time::now_ms},
    proto::path::ledger::Standing,
    rdma::PathRecord,
    stats,
};
use core::mem::MaybeUninit;
use kernel::sync::rcu;

impl Service {
    /// Puts what [`Self::lookup`] would give into `record`, and shows `found` its port. Returns
    /// `None` to leave the query to that. Any context.
    #[inline(always)]
    pub(crate) fn plain_hit(
        &self,
        query: &Query,
        record: &mut MaybeUninit<PathRecord>,
        found: impl FnOnce(&PortView),
    ) -> Option<()> {
        let Subject::Gid(dgid) = query.subject else {
            return None;
        };
        let (readable, guard) = (&self.readable.0, rcu::read_lock());
        let port = readable.view.read(&guard).first_to_reach(query, &dgid)?;
        let node = readable
            .cache
            .get(&port.key_for(query, dgid).ok()?, &guard)?;
        let (key, entry) = (node.key(), &node.value);
        let Finding::InfiniBand(details) = &entry.finding else {
            return None;
        };
        let is_quiet = port.ledger.is_quiet_since(entry.asked)
            && readable.root.ledger.has_no_withdrawal_since(entry.asked);
        let is_plain = node.flags.read_once() & HOT != 0
            && now_ms() < entry.expires
            && (is_quiet || readable.path_standing(port, key, entry) == Standing::Current)
            && (!query.reversible || is_reversible(entry));
        if !is_plain {
            return None;
        }
        port.adapt(
            query,
            record.write(PathRecord::from_parts(key.subject, key.source, *details)),
        );
        found(port);
        stats::PATH_HITS.inc();
        Some(())
    }
}
