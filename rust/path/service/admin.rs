// SPDX-License-Identifier: GPL-2.0

//! What an admin does to the cache: list, flush and warm it, and look up a LID.

use super::Service;
use crate::{
    events::{Event, EventKind},
    os::net::NetId,
    path::{
        cache::{Cache, Entries, Node, PortView, Store, Value, View},
        query::{Answer, AsyncQuery, CompactDest, Path, Query},
    },
    proto::path::{
        expiry::EntryState,
        key::{Key, Kind},
        sa::Pattern,
    },
    rdma::{DeviceId, Gid, PathRecord, Transport},
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// The ports that a command is for, among those that a namespace can see.
#[derive(Clone, Copy)]
pub(crate) struct PortSelection {
    pub(crate) net: NetId,
    pub(crate) device: Option<DeviceId>,
    /// The port's number, or 0 for all.
    pub(crate) port: u32,
    /// Whether the caller may use InfiniBand ports, as only the machine's admin may.
    pub(crate) infiniband: bool,
}

impl PortSelection {
    /// A query that is limited to these ports.
    pub(crate) fn query(&self, dest: CompactDest) -> Query {
        Query {
            device: self.device,
            port: self.port,
            infiniband: self.infiniband,
            ..Query::new(dest, self.net)
        }
    }

    pub(crate) fn ports<'a>(&self, view: &'a View) -> impl Iterator<Item = &'a PortView> + Clone {
        let query = self.query(CompactDest::Gid(Gid::ZERO));
        view.ports().filter(move |port| port.matches(&query))
    }

    /// The selected InfiniBand ports that are active. Fails if there are none.
    fn active_infiniband<'a>(
        &self,
        view: &'a View,
    ) -> Result<impl Iterator<Item = &'a PortView> + Clone> {
        let ports = self.ports(view);
        let ports = ports.filter(|port| port.transport == Transport::InfiniBand);
        ports.clone().next().ok_or(ENODEV)?;
        let ports = ports.filter(|port| port.state.active && !port.state.gids.is_empty());
        ports.clone().next().ok_or(ENETDOWN)?;
        Ok(ports)
    }

    /// The path in `node`, if it is from one of these ports and would be served.
    fn path_in(&self, cache: &Cache, view: &View, node: &Node) -> Option<Path> {
        let (key, entry) = (node.key(), &node.value);
        let (serial, sgid, details) = match entry.value {
            Value::InfiniBandPath(details) if key.kind == Kind::Path => {
                (key.sa_port()?, key.source, details)
            }
            Value::IpPath(port, sgid, details) if key.scope()?.net == self.net.0 => {
                (port, sgid, details)
            }
            _ => return None,
        };
        let port = self.ports(view).find(|port| port.serial == serial)?;
        let stale = match cache.state(view, key, entry) {
            EntryState::Fresh => false,
            EntryState::SmChanged => true,
            EntryState::InGrace if port.is_sa_silent() => true,
            _ => return None,
        };
        let mut record = PathRecord::from_parts(key.dest, sgid, details);
        // In a list, these two tell the entries for one destination apart.
        record.set_service_id(key.hints().service_id.unwrap_or(0));
        record.set_qos_class(key.hints().qos_class.unwrap_or(record.qos_class()));
        Some(Path {
            ifindex: entry.hop.ifindex,
            stale,
            expires: entry.expires,
            ..port.path(record, entry.source)
        })
    }
}

/// Calls `visit` for the nodes of a store until it fails. The `cursor` is 0 at the start and 1 at
/// the end; any other value is 2 more than the position to visit next.
fn visit_store(store: &Store, cursor: &mut u64, mut visit: impl FnMut(&Node) -> Result) -> Result {
    store.with(|entries| {
        // From the end, because removing an entry moves the last one down into its position.
        let end = (cursor.wrapping_sub(1) as usize).min(entries.len());
        for position in (0..end).rev() {
            *cursor = position as u64 + 2;
            entries.at(position).map_or(Ok(()), &mut visit)?;
        }
        *cursor = 1;
        Ok(())
    })
}

impl Service {
    /// Passes the cached paths to `visit` until that fails. A later call goes on from `cursor`,
    /// which starts at 0. A path that stays cached meanwhile is passed at least once.
    pub(crate) fn list(
        &self,
        selection: &PortSelection,
        cursor: &mut u64,
        mut visit: impl FnMut(&View, &Path) -> Result,
    ) -> Result {
        /// Set in the cursor once the InfiniBand paths are done.
        const IN_NETNS: u64 = 1 << 63;
        let (cache, view) = (self.cache(), self.view());
        let mut visit_node = |node: &Node| {
            let path = selection.path_in(cache, &view, node);
            path.map_or(Ok(()), |path| visit(&view, &path))
        };
        if selection.infiniband && *cursor & IN_NETNS == 0 {
            visit_store(&cache.paths, cursor, &mut visit_node)?;
        }
        let Some(netns) = view.netns(selection.net) else {
            return Ok(());
        };
        let mut netns_cursor = cursor.saturating_sub(IN_NETNS);
        let listed = visit_store(&netns.store, &mut netns_cursor, &mut visit_node);
        *cursor = netns_cursor | IN_NETNS;
        listed
    }

    /// Drops the paths to `dgid`, or all paths, from the selected ports. If neither a port nor a
    /// GID is named, the namespace's names and addresses go too.
    pub(crate) fn flush(self: &Arc<Self>, selection: &PortSelection, dgid: Option<Gid>) {
        let cx = self.context();
        let (view, stamp) = (cx.cache.view(), cx.cache.stamp());
        let is_everything = selection.device.is_none() && selection.port == 0 && dgid.is_none();
        // A port's paths serve every namespace. So only the machine's admin may flush a port whose
        // interface is in another namespace, and has to name a port or a GID to do that.
        let may_flush = |port: &&PortView| match port.state.interface {
            Some(interface) => {
                interface.net == selection.net || !is_everything && selection.infiniband
            }
            None => selection.infiniband,
        };
        let mut has_flushed_infiniband = false;
        for port in selection.ports(&view).filter(may_flush) {
            has_flushed_infiniband |= port.transport == Transport::InfiniBand;
            match dgid.map(|dgid| port.key_form_of(dgid)) {
                Some(dgid) => port.invalidations.gid_changed(&dgid, stamp),
                None => port.invalidations.flush(stamp),
            }
        }
        // The caller frees the entries, so that the counters show the result when the command
        // returns, and the engine is not held up.
        let free_invalid = |entries: &mut Entries| {
            let before = entries.len();
            entries.retain(|node| {
                cx.cache.state(&view, node.key(), &node.value) != EntryState::Invalid
            });
            let freed = before - entries.len();
            entries.account.add(stats::PATH_INVALIDATED, freed as u64);
        };
        if let Some(netns) = view.netns(selection.net) {
            if is_everything {
                netns.invalidations.flush(stamp);
            }
            netns.store.with(free_invalid);
            cx.report_in(netns, None);
        }
        if has_flushed_infiniband {
            cx.cache.paths.with(free_invalid);
        }
        // Only the machine's admin can make the waiters of other namespaces walk.
        if selection.infiniband {
            cx.report_addresses_invalidated();
        }
        cx.publish(Event {
            gid: dgid,
            ..Event::in_net(EventKind::Flushed, selection.net)
        });
    }

    /// Fetches every path from the selected ports in the partition `pkey`, or with 0 in each
    /// partition. Returns the number of paths.
    pub(crate) fn warm(
        self: &Arc<Self>,
        selection: &PortSelection,
        pkey: u16,
        timeout_ms: u32,
    ) -> Result<u32> {
        let (view, mut tables) = (self.settled_view(), KVec::new());
        for port in selection.active_infiniband(&view)? {
            let is_selected = |&own: &u16| pkey == 0 || port.own_pkey(pkey) == Some(own);
            for own in port.state.pkeys.iter().copied().filter(is_selected) {
                let sgid = *port.state.gids.first().ok_or(ENETDOWN)?;
                let query = AsyncQuery::Key(Key::table(port.serial, sgid, own));
                let table = self.submit(query, timeout_ms, None, GFP_KERNEL)?;
                tables.push(table, GFP_KERNEL)?;
            }
        }
        // An old view would pin the memory of removed devices for as long as the SA takes.
        drop(view);
        if tables.is_empty() {
            return Err(EADDRNOTAVAIL);
        }
        tables
            .into_iter()
            .try_fold(0u32, |sum, table| match table.wait()? {
                Answer::PathCount(count) => Ok(sum.saturating_add(count)),
                _ => Err(EIO),
            })
    }

    /// Asks the SA for the path to a LID, from the first selected port that suits `query`.
    pub(crate) fn resolve_lid(
        self: &Arc<Self>,
        selection: &PortSelection,
        query: &Query,
        dlid: u16,
        timeout_ms: u32,
    ) -> Result<Path> {
        let view = self.view();
        let is_source = |gid: &Gid| query.sgid.is_zero() || *gid == query.sgid;
        let suits = |port: &&PortView| {
            port.state.gids.iter().any(is_source) && port.own_pkey(query.pkey).is_some()
        };
        let port = selection.active_infiniband(&view)?.find(suits);
        let port = port.ok_or(EADDRNOTAVAIL)?;
        let mut gids = port.state.gids.iter().copied();
        let sgid = gids.find(is_source).ok_or(ENETDOWN)?;
        let mut key = Key::path(port.serial, sgid, Gid::ZERO, query.pkey);
        if query.reversible {
            key = key.reversible();
        }
        let query = AsyncQuery::Verbatim(port.serial, Pattern::of(&key, &query.hints).to_lid(dlid));
        drop(view);
        let handle = self.submit(query, timeout_ms, None, GFP_KERNEL)?;
        handle.wait()?.into_path()
    }

    /// Applies changed settings, such as a lower limit or a shorter lifetime, by sweeping every
    /// store.
    pub(crate) fn apply_settings(self: &Arc<Self>) {
        self.with_engine(|engine, cx| {
            let (refresher, fetches) = (&mut engine.pending.refresher, &mut engine.pending.fetches);
            refresher.sweep_stores(&cx.cache, fetches, true);
        });
    }
}
