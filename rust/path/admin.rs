// SPDX-License-Identifier: GPL-2.0

//! What an admin does to the cache: list, flush and warm it.

use super::{
    entry::{Finding, Node},
    store::{Entries, Store},
    view::View,
    walk::Walk,
    Answer, Dest, Errand, Event, EventKind, Path, PortView, Query, Service, Subject,
};
use crate::{
    os::net::NetId,
    proto::path::{
        key::{Key, Kind},
        life::Age,
        sa::Pattern,
    },
    rdma::{DeviceId, Gid, PathRecord, Wire},
    stats,
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

/// Some of the ports that a namespace sees.
#[derive(Clone, Copy)]
pub(crate) struct Selection {
    pub(crate) net: NetId,
    pub(crate) device: Option<DeviceId>,
    /// 0 for all.
    pub(crate) port: u32,
    pub(crate) infiniband: bool,
}

impl Selection {
    pub(crate) fn query(&self, subject: Subject) -> Query {
        Query {
            device: self.device,
            port: self.port,
            infiniband: self.infiniband,
            ..Query::new(subject, self.net)
        }
    }

    pub(crate) fn ports<'a>(&self, view: &'a View) -> impl Iterator<Item = &'a PortView> + Clone {
        let query = self.query(Subject::Gid(Gid::ZERO));
        view.ports().filter(move |port| port.suits(&query))
    }

    /// Its InfiniBand ports that are active. It fails if there are none.
    fn active<'a>(&self, view: &'a View) -> Result<impl Iterator<Item = &'a PortView> + Clone> {
        let ports = self
            .ports(view)
            .filter(|port| port.wire == Wire::InfiniBand);
        ports.clone().next().ok_or(ENODEV)?;
        let ports = ports.filter(|port| port.state.active && !port.state.gids.is_empty());
        ports.clone().next().ok_or(ENETDOWN)?;
        Ok(ports)
    }
}

impl Service {
    /// The path in `node`, if it would be served.
    fn path_in(&self, view: &View, selection: &Selection, node: &Node) -> Option<Path> {
        let (key, entry) = (node.key(), &node.value);
        let (serial, sgid, details) = match entry.finding {
            Finding::InfiniBand(details) if key.kind == Kind::Path => {
                (key.sa_port()?, key.source, details)
            }
            Finding::Ip {
                port,
                sgid,
                details,
            } if key.scope()?.net == selection.net.0 => (port, sgid, details),
            _ => return None,
        };
        let port = selection.ports(view).find(|port| port.serial == serial)?;
        let stale = match self.readable.0.age(view, key, entry) {
            Age::Fresh => false,
            Age::Doubted => true,
            Age::Lapsed if port.is_silent() => true,
            _ => return None,
        };
        let mut record = PathRecord::from_parts(key.subject, sgid, details);
        // They tell the entries for one destination apart.
        record.set_service_id(key.hints().service_id.unwrap_or(0));
        record.set_qos_class(key.hints().qos_class.unwrap_or(record.qos_class()));
        Some(port.path(record, entry, entry.source, stale))
    }

    /// Passes `visit` the cached paths until it fails, going on from `cursor`, which starts at 0.
    ///
    /// A path that stays cached meanwhile is passed at least once.
    pub(crate) fn list(
        &self,
        selection: &Selection,
        cursor: &mut u64,
        mut visit: impl FnMut(&View, &Path) -> Result,
    ) -> Result {
        /// On the cursor, once the paths on InfiniBand are done.
        const AT_ADDRESSES: u64 = 1 << 63;
        let view = self.view();
        if selection.infiniband && *cursor & AT_ADDRESSES == 0 {
            self.list_store((&view, &self.store), selection, cursor, &mut visit)?;
        }
        let Some(realm) = view.realm(selection.net) else {
            return Ok(());
        };
        let mut own = cursor.saturating_sub(AT_ADDRESSES);
        let listed = self.list_store((&view, &realm.store), selection, &mut own, &mut visit);
        *cursor = own | AT_ADDRESSES;
        listed
    }

    fn list_store(
        &self,
        (view, store): (&View, &Store),
        selection: &Selection,
        cursor: &mut u64,
        visit: &mut impl FnMut(&View, &Path) -> Result,
    ) -> Result {
        store.with(|store| {
            // From the end, as removing an entry moves the last one down.
            let end = (cursor.wrapping_sub(1) as usize).min(store.len());
            for position in (0..end).rev() {
                *cursor = position as u64 + 2;
                let path = store
                    .at(position)
                    .and_then(|node| self.path_in(view, selection, node));
                path.map_or(Ok(()), |path| visit(view, &path))?;
            }
            *cursor = 1;
            Ok(())
        })
    }

    fn sweep(&self, view: &View, entries: &mut Entries) {
        let before = entries.len();
        entries.retain(|node| self.readable.0.age(view, node.key(), &node.value) != Age::Void);
        entries
            .account
            .add(stats::PATH_INVALIDATED, (before - entries.len()) as u64);
    }

    /// Drops the paths to `dgid`, or all, from the selected ports. With neither a port nor a GID,
    /// the namespace's names and addresses go too.
    pub(crate) fn flush(self: &Arc<Self>, selection: &Selection, dgid: Option<Gid>) {
        let (view, stamp) = (self.view(), self.stamp());
        let is_everything = selection.device.is_none() && selection.port == 0 && dgid.is_none();
        // Only who may use every port may take paths from other namespaces.
        let is_own = |port: &&PortView| match port.state.interface {
            Some(interface) => {
                interface.net == selection.net || !is_everything && selection.infiniband
            }
            None => selection.infiniband,
        };
        let mut touches_infiniband = false;
        for port in selection.ports(&view).filter(is_own) {
            touches_infiniband |= port.wire == Wire::InfiniBand;
            match &dgid {
                Some(dgid) => port.ledger.change_at(&port.own_form_of(*dgid), stamp),
                None => port.ledger.flush(stamp),
            }
        }
        // The caller sweeps, so that the counters show the result and the engine is not held up.
        let sweep = |entries: &mut Entries| self.sweep(&view, entries);
        if let Some(realm) = view.realm(selection.net) {
            if is_everything {
                realm.ledger.flush(stamp);
            }
            realm.store.with(sweep);
            self.spread_news_in(realm, None);
        }
        if touches_infiniband {
            self.with_store(sweep);
        }
        // Only the machine's admin has a say in the paths of other namespaces.
        if selection.infiniband {
            self.addresses_invalidated();
        }
        self.publish(Event {
            gid: dgid,
            ..Event::in_net(EventKind::Flushed, selection.net)
        });
    }

    /// Fetches every path from the selected ports in the partition `pkey`, or with 0 in each.
    pub(crate) fn warm(
        self: &Arc<Self>,
        selection: &Selection,
        pkey: u16,
        timeout_ms: u32,
    ) -> Result<u32> {
        let (view, mut tables) = (self.settled_view(), KVec::new());
        for port in selection.active(&view)? {
            let is_meant = |&own: &u16| pkey == 0 || port.partition(pkey) == Some(own);
            for own in port.state.pkeys.iter().copied().filter(is_meant) {
                let sgid = *port.state.gids.first().ok_or(ENETDOWN)?;
                let errand = Errand::Flight(Key::table(port.serial, sgid, own));
                tables.push(
                    self.submit(errand, timeout_ms, None, GFP_KERNEL)?,
                    GFP_KERNEL,
                )?;
            }
        }
        drop(view);
        if tables.is_empty() {
            return Err(EADDRNOTAVAIL);
        }
        tables
            .into_iter()
            .try_fold(0u32, |sum, table| match table.wait()? {
                Answer::Paths(count) => Ok(sum.saturating_add(count)),
                _ => Err(EIO),
            })
    }

    /// Asks the SA for the path to a LID, from the first port that suits `query`.
    pub(crate) fn resolve_lid(
        self: &Arc<Self>,
        selection: &Selection,
        query: &Query,
        dlid: u16,
        timeout_ms: u32,
    ) -> Result<Path> {
        let view = self.view();
        let has_source =
            |port: &PortView| query.sgid.is_zero() || port.state.gids.contains(&query.sgid);
        let suits = |port: &&PortView| has_source(port) && port.partition(query.pkey).is_some();
        let port = selection.active(&view)?.find(suits).ok_or(EADDRNOTAVAIL)?;
        let sgid = port
            .state
            .gids
            .iter()
            .find(|&it| query.sgid.is_zero() || *it == query.sgid);
        let key = Key::path(port.serial, *sgid.ok_or(ENETDOWN)?, Gid::ZERO, query.pkey);
        let key = if query.reversible {
            key.reversible()
        } else {
            key
        };
        let errand = Errand::Verbatim(port.serial, Pattern::of(&key, &query.hints).to_lid(dlid));
        drop(view);
        self.submit(errand, timeout_ms, None, GFP_KERNEL)?
            .wait()?
            .into_path()
    }

    /// The first IP address that the name in `query` stands for, if that is cached.
    pub(crate) fn address_of_name(&self, query: &Query) -> Option<Gid> {
        let guard = rcu::read_lock();
        match Walk::new(self, &guard).name_entry(query)?.finding {
            Finding::Address(address) => Some(address),
            _ => None,
        }
    }

    /// The cached path to the address at one position of the name in `query`.
    pub(crate) fn path_to_member(&self, query: &Query, position: u8) -> Option<Path> {
        let guard = rcu::read_lock();
        let walk = Walk::new(self, &guard);
        walk.path(&walk.choose(query, position).ok()?).ok()
    }

    /// The first address of the name in `query`, and how many it has, if that is cached.
    pub(crate) fn addresses_of_name(&self, query: &Query) -> Option<(Dest, u8)> {
        let guard = rcu::read_lock();
        let entry = Walk::new(self, &guard).name_entry(query)?;
        let first = match entry.finding {
            Finding::Address(address) => Dest::Ip(address.to_ip()),
            Finding::Gid(alias) => Dest::Gid(alias.dgid),
            _ => return None,
        };
        Some((first, entry.others + 1))
    }

    /// Follows a change of the settings.
    pub(crate) fn reconfigure(self: &Arc<Self>) {
        self.with_engine(|engine| engine.scan_all(self));
    }
}
