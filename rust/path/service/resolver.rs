// SPDX-License-Identifier: GPL-2.0

//! What a namespace's resolver does: attach, answer, preload paths, and withdraw what it has said.

use super::Service;
use crate::{
    events::{Event, EventKind},
    os::{
        net::{Net, NetId},
        time::now_ms,
    },
    path::{
        cache::{Entry, Netns, PortView, Value},
        context::Context,
        query::{CompactDest, Source},
        resolver::{Resolver, ResolverAnswer},
    },
    proto::path::{expiry::EntryState, invalidation::Stamp, key::Key},
    rdma::{Gid, PathRecord},
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// Invalidates what the resolver of `netns` has said about `dest`, or with `None` all that it has
/// said.
fn withdraw(cx: &Context, netns: &Netns, dest: Option<CompactDest>) {
    if let Some(CompactDest::Gid(dgid)) = dest {
        // Each port keys a link-local GID under its own subnet's prefix.
        let view = cx.cache.view();
        for form in Iterator::chain(view.ports().map(|port| port.key_form_of(dgid)), [dgid]) {
            netns.invalidations.withdraw_paths(&form, cx.cache.stamp());
        }
    }
    let gid = dest.as_ref().map(CompactDest::as_gid);
    netns.invalidations.withdraw(gid, cx.cache.stamp());
    cx.request_sweep(&netns.store);
    cx.report_in(netns, None);
    // Only the initial namespace's resolver gives InfiniBand paths.
    if netns.account.is_host() && matches!(dest, None | Some(CompactDest::Gid(_))) {
        cx.request_sweep(&cx.cache.paths);
        cx.report_everything();
    }
}

impl Service {
    /// Makes `resolver`, whose socket has the port ID `id`, the resolver of `net`. Fails with
    /// `EBUSY` if another is attached.
    pub(crate) fn attach_resolver(
        self: &Arc<Self>,
        net: &Net,
        id: u32,
        topics: u32,
        resolver: KBox<dyn Resolver>,
    ) -> Result {
        self.with_engine(|engine, cx| -> Result {
            let netns = engine.topology.ensure_netns(cx, net.id())?;
            netns.attach_resolver(id, topics, resolver)?;
            // The new resolver may disagree with all that the last one has said.
            withdraw(cx, &netns, None);
            engine.pending.fetches.restart_with_resolver(net.id());
            Ok(())
        })?;
        self.shared()
            .publish(Event::in_net(EventKind::ResolverAttached, net.id()));
        Ok(())
    }

    /// Does nothing unless `id` is the resolver of `net`. What it has said stays until that
    /// expires.
    pub(crate) fn detach_resolver(self: &Arc<Self>, net: NetId, id: u32) {
        let netns = self.view().netns(net).cloned();
        if netns.is_some_and(|netns| netns.detach_resolver(id)) {
            self.with_engine(|engine, _| engine.pending.fetches.restart_with_resolver(net));
            self.shared()
                .publish(Event::in_net(EventKind::ResolverDetached, net));
        }
    }

    /// The ID and the topics of the resolver of `net`.
    pub(crate) fn resolver(&self, net: NetId) -> Option<(u32, u32)> {
        self.view().netns(net)?.resolver()
    }

    /// Takes the answer to the query `id`. Only a name may have several, one for each of its
    /// addresses.
    ///
    /// Fails with `ENOENT` if nothing waits for the answer, and with `EINVAL` if it does not fit
    /// the query, which counts as declining.
    pub(crate) fn handle_resolver_answer(
        self: &Arc<Self>,
        net: NetId,
        id: u64,
        answers: &[ResolverAnswer],
        lifetime_ms: Option<u32>,
    ) -> Result {
        self.with_engine(|engine, cx| {
            let (topology, pending) = (&engine.topology, &mut engine.pending);
            let key = pending.fetches.with_resolver(net, id).ok_or(ENOENT)?;
            let sources = &mut engine.sources;
            sources.handle_resolver_answer(cx, topology, pending, &key, answers, lifetime_ms)
        })
    }

    /// Drops what the resolver of `net` has said about `dest`, or with `None` all that it has said.
    pub(crate) fn withdraw(self: &Arc<Self>, net: NetId, dest: Option<CompactDest>) {
        if let Some(netns) = self.view().netns(net) {
            withdraw(&self.context(), netns, dest);
        }
    }

    /// Drops the InfiniBand paths to `dgids`, even those from the SA. Unlike an event, this does not
    /// outdate the resolver's data, which is how the change became known.
    pub(crate) fn drop_changed_paths(self: &Arc<Self>, dgids: impl Iterator<Item = Gid>) {
        let (cx, view) = (self.context(), self.view());
        let stamp = cx.cache.stamp();
        for dgid in dgids {
            for port in view.ports().filter(|port| port.has_sa()) {
                let dgid = port.key_form_of(dgid);
                port.invalidations.flush_gid(&dgid, stamp);
                cx.report_gid(port.serial, dgid);
            }
        }
    }

    /// Puts paths that were produced `age_ms` ago into the cache, and returns how many it has
    /// taken.
    ///
    /// Fails with `ESTALE` if the port or its SM has changed since then.
    pub(crate) fn preload(
        self: &Arc<Self>,
        port: &PortView,
        records: &[PathRecord],
        age_ms: u64,
        lifetime_ms: Option<u32>,
    ) -> Result<u32> {
        let cache = self.cache();
        // Taken before the checks, so that an event after the checks invalidates the entries.
        let asked = cache.stamp();
        let produced = match age_ms {
            0 => asked,
            age_ms => Stamp::at(now_ms().saturating_sub(age_ms)),
        };
        let events = &port.invalidations;
        if !port.is_settled() || !events.trusts_preload(None, produced) {
            return Err(ESTALE);
        }
        if !records.iter().all(|record| port.accepts_record(record)) {
            return Err(EINVAL);
        }
        let (view, mut count) = (self.view(), 0);
        // What the SA has said is better than a file, for as long as it is of any use.
        let may_replace = |key: &Key, old: &Entry| {
            use EntryState::{Expired, Invalid};
            old.source == Source::Resolver
                || matches!(cache.state(&view, key, old), Invalid | Expired)
                || old.is_negative() && !events.trusts_preload(None, old.asked)
        };
        let preloaded = cache.paths.with(|entries| -> Result {
            for record in records {
                let pkey = port.own_pkey(record.pkey()).ok_or(EINVAL)?;
                let key = Key::path(port.serial, record.sgid, record.dgid, pkey);
                let old = entries.get(&key);
                // Preloading never evicts.
                if events.trusts_preload(Some(&record.dgid), produced)
                    && old.map_or(!entries.is_full(), |old| may_replace(&key, old))
                {
                    let value = Value::InfiniBandPath(record.details());
                    let entry = Entry::new(value, Source::Resolver, asked);
                    entries.install(cache, &key, entry.with_lifetime(lifetime_ms))?;
                    count += 1;
                }
            }
            Ok(())
        });
        stats::PATH_FROM_RESOLVER.add(count.into());
        self.with_engine(|engine, cx| {
            engine.pending.refresher.plan_sweep(&cache.paths);
            cx.report_everything();
        });
        preloaded.map(|()| count)
    }
}
