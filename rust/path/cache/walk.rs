// SPDX-License-Identifier: GPL-2.0

//! The walk: answering a query from the cache, under RCU and in any context.
//!
//! A name leads to addresses or GIDs. An address leads to a path on RoCE or iWARP, or to a GID. A
//! GID leads to an InfiniBand path. The walk stops at the first entry that is missing, and names
//! its key.
//!
//! A lookup in the caller's context and a waiter in the engine take the same walk. The waiter also
//! brings a [`WalkLog`].

mod log;

pub(crate) use self::log::WalkLog;
use super::{
    entry::{Entry, GidMapping, Node, NodeFlags, Value},
    port::SaFlag,
    port_view::PortView,
    view::View,
    Cache,
};
use crate::{
    os::time::now_ms,
    path::{
        query::{CompactDest, Freshness, Path, Query, Source},
        resolver::Topic,
    },
    proto::path::{
        expiry::EntryState,
        invalidation::Validity,
        key::{Hints, Key, Kind, Scope, PARTITION},
    },
    rdma::{Gid, PathDetails, PathRecord, Transport},
};
use core::mem::MaybeUninit;
use kernel::{
    prelude::*,
    sync::{barrier, rcu},
};

/// Why a walk has not ended in a path.
#[derive(Clone, Copy)]
pub(crate) enum WalkError {
    /// The query has failed for good.
    Failed(Error),
    /// The entry for this key has to be fetched.
    Miss(Key),
}

impl From<Error> for WalkError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// An entry that may be served.
#[derive(Clone, Copy)]
struct Found<'a> {
    key: &'a Key,
    entry: &'a Entry,
    is_stale: bool,
    /// The entry is from the waiter's own fetch, and not from the hash table.
    is_own: bool,
}

impl Found<'_> {
    fn suits(&self, query: &Query) -> bool {
        !query.reversible || self.entry.is_reversible()
    }
}

/// The end of a successful walk. It points into the cache, and [`Hit::path`] copies the path out.
#[derive(Clone, Copy)]
pub(crate) struct Hit<'a> {
    found: Found<'a>,
    port: &'a PortView,
    sgid: &'a Gid,
    details: &'a PathDetails,
    /// The P_Key that the query has named, or 0.
    pkey: u16,
    /// A path lasts no longer than the name and the address that have led to it.
    expires: u64,
    /// The entry of the IP address, if IPoIB has found the GID in the path's partition.
    ipoib: Option<(&'a Key, &'a Entry)>,
}

/// An InfiniBand path that the SA has not just given to the waiter, and so needs confirming.
#[derive(Clone, Copy)]
pub(crate) struct CachedPath {
    pub(crate) key: Key,
    pub(crate) details: PathDetails,
}

impl<'a> Hit<'a> {
    /// `None` if the entry is negative.
    fn on_infiniband(port: &'a PortView, found: Found<'a>, query: &Query) -> Option<Self> {
        let Value::InfiniBandPath(details) = &found.entry.value else {
            return None;
        };
        Some(Self {
            found,
            port,
            sgid: &found.key.source,
            details,
            pkey: query.pkey,
            expires: found.entry.expires,
            ipoib: None,
        })
    }

    /// The path, with the record that the SA would give to a query with these `hints`.
    pub(crate) fn path(&self, hints: &Hints) -> Path {
        self.path_with_record_in(hints, &mut MaybeUninit::uninit())
    }

    /// As [`Self::path`], and builds the record in the caller's memory, which saves that caller a
    /// copy.
    #[inline(always)]
    pub(super) fn path_with_record_in(
        &self,
        hints: &Hints,
        memory: &mut MaybeUninit<PathRecord>,
    ) -> Path {
        let record =
            PathRecord::from_parts_in(memory, &self.found.key.dest, self.sgid, self.details);
        // The SA answers with the P_Key as it was asked, whichever membership the port has.
        if self.pkey != 0 {
            record.set_pkey(self.pkey);
        }
        self.port.echo_hints(hints, record);
        Path {
            ifindex: self.found.entry.hop.ifindex,
            ipoib: self.ipoib.map(|(key, entry)| (key.dest, entry.hop.ifindex)),
            stale: self.found.is_stale,
            expires: self.expires,
            ..self.port.path(*record, Source::Cache)
        }
    }

    /// The key of the path's entry.
    pub(crate) fn key(&self) -> &Key {
        self.found.key
    }

    /// The path, if a stock ULP may have it only once the destination has confirmed it.
    pub(crate) fn to_confirm(self) -> Option<CachedPath> {
        let (key, entry) = (*self.found.key, self.found.entry);
        let is_just_from_sa = self.found.is_own && entry.source == Source::Sa;
        match entry.value {
            Value::InfiniBandPath(details) if !is_just_from_sa => Some(CachedPath { key, details }),
            _ => None,
        }
    }

    fn expiring_with(mut self, earlier_step: Found<'_>) -> Self {
        self.expires = self.expires.min(earlier_step.entry.expires);
        self
    }
}

/// Of the errors of two ports, the error of the port that has come closer to having a path.
fn closer_to_success(a: Error, b: Error) -> Error {
    let order = [ENODEV, ENETDOWN, EADDRNOTAVAIL, EHOSTUNREACH];
    let position = |error: &Error| order.iter().position(|known| known == error);
    core::cmp::max_by_key(a, b, |error| position(error).unwrap_or(order.len()))
}

/// One reader's access to the cache, for as long as it holds the RCU read lock.
#[derive(Clone, Copy)]
pub(crate) struct Walk<'a> {
    cache: &'a Cache,
    guard: &'a rcu::Guard,
    pub(super) view: &'a View,
    log: Option<&'a WalkLog<'a>>,
}

impl<'a> Walk<'a> {
    pub(crate) fn new(
        cache: &'a Cache,
        guard: &'a rcu::Guard,
        log: Option<&'a WalkLog<'a>>,
    ) -> Self {
        Self {
            cache,
            guard,
            view: cache.view_rcu(guard),
            log,
        }
    }

    pub(crate) fn path(&self, query: &Query) -> Result<Hit<'a>, WalkError> {
        match query.dest {
            CompactDest::Gid(dgid) => self
                .on_infiniband(query, dgid, false)
                .unwrap_or_else(|| self.path_to_gid_off_subnet(query, dgid)),
            CompactDest::Address(address) => self.path_to_address(query, address),
            CompactDest::Name(digest) => self.path_to_name(query, digest),
        }
    }

    /// The step at which nearly every walk to a GID ends: the entry for the query's own key, on the
    /// first port that may reach the GID. What this returns, [`Self::path`] would return too.
    #[inline(always)]
    pub(super) fn first_step(&self, query: &Query) -> Option<Hit<'a>> {
        let CompactDest::Gid(dgid) = query.dest else {
            return None;
        };
        // A port that has been removed has no valid entry, so its flag need not be read.
        for port in self.view.ports_even_if_removed() {
            if port.may_reach(query, &dgid, false) {
                let found = self.find_path(port, &port.key_for(query, dgid).ok()?, query)?;
                return Hit::on_infiniband(port, found, query).filter(|_| found.suits(query));
            }
        }
        None
    }

    /// Chooses between an acceptable node of the hash table, and the waiter's own answer for `key`
    /// if that is still valid and no older.
    #[inline(always)]
    fn choose(
        &self,
        key: &Key,
        cached: Option<(&'a Node, EntryState)>,
        validity: impl Fn(&Entry) -> Validity,
    ) -> Option<Found<'a>> {
        let own = self.log.and_then(|log| {
            log.own_answer(key, |entry| {
                cached.is_none_or(|(node, _)| node.value.asked <= entry.asked)
                    && validity(entry) == Validity::Valid
            })
        });
        // One query alone does not make an entry worth refreshing, but a watch does.
        let is_in_use = own.is_none() || self.log.is_some_and(|log| log.is_watch);
        if let Some((node, _)) = cached.filter(|_| is_in_use) {
            NodeFlags::assign(node, NodeFlags::REFERENCED, true);
        }
        match own {
            Some((key, entry)) => Some(Found {
                key,
                entry,
                is_stale: false,
                is_own: true,
            }),
            None => cached.map(|(node, state)| Found {
                key: node.key(),
                entry: &node.value,
                is_stale: state != EntryState::Fresh,
                is_own: false,
            }),
        }
    }

    /// A GID that is on no local subnet is an IP address, or else is behind an InfiniBand router.
    fn path_to_gid_off_subnet(&self, query: &Query, dgid: Gid) -> Result<Hit<'a>, WalkError> {
        match self.path_to_address(query, dgid) {
            Err(WalkError::Failed(error)) if error == ENETUNREACH && dgid.to_ip().is_ipv6() => {
                self.path_to_gid_anywhere(query, dgid)
            }
            result => result,
        }
    }

    fn path_to_gid_anywhere(&self, query: &Query, dgid: Gid) -> Result<Hit<'a>, WalkError> {
        self.on_infiniband(query, dgid, true)
            .unwrap_or(Err(ENETUNREACH.into()))
    }

    /// Tries each InfiniBand port that may reach `dgid`. Returns `None` if there is no such port.
    fn on_infiniband(
        &self,
        query: &Query,
        dgid: Gid,
        may_route: bool,
    ) -> Option<Result<Hit<'a>, WalkError>> {
        let mut best = None;
        for port in self.view.ports() {
            if port.may_reach(query, &dgid, may_route) {
                match self.through_port(port, query, dgid) {
                    Ok(hit) => return Some(Ok(hit)),
                    Err(error) => best = Some(self.more_promising(best, error)),
                }
            }
        }
        best.map(Err)
    }

    /// Chooses which of two unsuccessful walks to report. A miss beats a failure, since a fetch may
    /// yet succeed. Of two misses the first wins, unless only the second has an SA that answers.
    fn more_promising(&self, first: Option<WalkError>, second: WalkError) -> WalkError {
        use WalkError::{Failed, Miss};
        let is_silent = |key: &Key| {
            let port = key.sa_port().and_then(|serial| self.view.port(serial));
            port.is_some_and(|port| port.is_sa_silent())
        };
        match (first, second) {
            (Some(Failed(a)), Failed(b)) => Failed(closer_to_success(a, b)),
            (Some(Miss(a)), Miss(b)) if is_silent(&a) && !is_silent(&b) => second,
            (Some(first @ Miss(_)), _) => first,
            _ => second,
        }
    }

    fn through_port(
        &self,
        port: &'a PortView,
        query: &Query,
        dgid: Gid,
    ) -> Result<Hit<'a>, WalkError> {
        let key = port.key_for(query, dgid)?;
        let found = match self.find_path(port, &key, query) {
            Some(found) if found.suits(query) => found,
            // The SA's plain answer was not reversible, so the SA has to be asked explicitly.
            Some(_) => {
                let key = key.reversible();
                self.find_path(port, &key, query)
                    .ok_or(WalkError::Miss(key))?
            }
            None => self
                .find_in_lowest_partition(port, &key, query)
                .filter(|found| found.suits(query))
                .ok_or(WalkError::Miss(key))?,
        };
        Hit::on_infiniband(port, found, query).ok_or(found.entry.error().into())
    }

    #[inline(always)]
    fn find_path(&self, port: &PortView, key: &Key, query: &Query) -> Option<Found<'a>> {
        let is_fabric_only = query.freshness == Freshness::Fabric;
        let mut cached = None;
        if let Some(node) = self
            .cache
            .map
            .get(key, self.guard)
            .filter(|_| !is_fabric_only)
        {
            let state = node
                .value
                .state(self.cache.path_validity(port, key, &node.value));
            if state == EntryState::Fresh || self.accepts_stale(port, query, &node.value, state) {
                cached = Some((node, state));
            }
        }
        let found = self.choose(key, cached, |own| match own.source {
            Source::Resolver if is_fabric_only => Validity::Invalid,
            _ => self.cache.path_validity(port, key, own),
        })?;
        if let Some(log) = self
            .log
            .filter(|_| query.freshness == Freshness::Background)
        {
            if found.is_stale || found.entry.is_negative() {
                log.add_overdue(key);
            }
        }
        Some(found)
    }

    /// Whether the query may use an InfiniBand entry that is not fresh.
    #[inline(always)]
    fn accepts_stale(
        &self,
        port: &PortView,
        query: &Query,
        entry: &Entry,
        state: EntryState,
    ) -> bool {
        use EntryState::*;
        let is_background = query.freshness == Freshness::Background;
        match state {
            SmChanged | InGrace if is_background => true,
            // The grace period limits how long a path is used while the SA cannot vouch for it.
            Expired if is_background => entry.is_negative() || !port.is_sa_silent(),
            // A new SM may have a path where the old SM had none.
            _ if entry.is_negative() => false,
            SmChanged | InGrace if query.freshness.needs_confirmation() => {
                self.log.inspect(|log| log.met_stale_path.set(true));
                port.may_serve_stale_to_stock(query)
            }
            Fresh | SmChanged => true,
            InGrace => port.is_sa_silent(),
            Expired | Invalid => false,
        }
    }

    /// Answers a query that names no partition from the entries of single partitions.
    ///
    /// Left to choose, OpenSM takes the lowest partition that both ends share. The cache knows that
    /// partition if it knows that each lower one lacks the destination. OpenSM compares P_Keys in
    /// network byte order, so which is lower can depend on its CPU; in that case only the SA can
    /// tell.
    fn find_in_lowest_partition(
        &self,
        port: &PortView,
        key: &Key,
        query: &Query,
    ) -> Option<Found<'a>> {
        if key.pkey != 0 || !port.has(SaFlag::QosOff) {
            return None;
        }
        let mut floor = 0;
        loop {
            let pkeys = port.state.pkeys.iter();
            let higher = pkeys.filter(|&pkey| pkey & PARTITION > floor);
            let pkey = *higher.clone().min_by_key(|&pkey| pkey & PARTITION)?;
            if higher.min_by_key(|&pkey| (pkey & PARTITION).swap_bytes()) != Some(&pkey) {
                return None;
            }
            floor = pkey & PARTITION;
            let key = Key::path(port.serial, key.source, key.dest, pkey);
            match self.find_path(port, &key, query) {
                Some(found) if !found.entry.is_negative() => return Some(found),
                Some(_) => {}
                None if self.is_absent_from_table(port, &key) => {}
                None => return None,
            }
        }
    }

    /// Whether the cache has all paths of the partition of `key`, and no entry for `key` among
    /// them.
    fn is_absent_from_table(&self, port: &PortView, key: &Key) -> bool {
        let get = |key: &Key| self.cache.map.get(key, self.guard);
        let is_complete = |Node { value: table, .. }: &Node| {
            matches!(table.value, Value::Table(_))
                && now_ms() < table.expires
                && port.invalidations.is_quiet_since(table.asked)
                && !self.cache.path_evicted.0.is_after(table.asked)
        };
        let Some(table) = get(&Key::table(port.serial, key.source, key.pkey)) else {
            return false;
        };
        // The engine installs a table's entry after the table's paths.
        barrier::smp_mb(barrier::Read);
        get(key).is_none() && is_complete(table)
    }

    /// The part of a name's or an address's key that says how the query has narrowed the choice of
    /// ports. Fails if the query names a device or a port that is not there.
    fn scope(&self, query: &Query) -> Result<Scope> {
        let mut scope = Scope {
            net: query.net.0,
            device: 0,
            port: query.port,
            pkey: query.pkey,
            ifindex: query.ifindex,
        };
        let mut ports = self.view.ports().filter(|port| port.matches(query));
        let has_source = |port: &&PortView| {
            port.transport == Transport::InfiniBand && port.state.gids.contains(&query.sgid)
        };
        if let Some(port) = ports.clone().find(has_source) {
            scope.device = port.device_serial;
            scope.port = port.number;
        } else if query.device.is_some() || query.port != 0 {
            let port = ports.next().ok_or(ENODEV)?;
            scope.device = query.device.map_or(0, |_| port.device_serial);
        }
        Ok(scope)
    }

    /// Finds the entry of a name or an address. These are never served stale.
    fn find_in_netns(&self, key: &Key, own_answers_only: bool) -> Option<Found<'a>> {
        let validity = |entry: &Entry| self.cache.validity(self.view, key, entry);
        let is_fresh = |entry: &Entry| entry.state(validity(entry)) == EntryState::Fresh;
        let node = self.cache.map.get(key, self.guard);
        let fresh = node.filter(|node| !own_answers_only && is_fresh(&node.value));
        self.choose(key, fresh.map(|node| (node, EntryState::Fresh)), validity)
    }

    fn path_to_address(&self, query: &Query, address: Gid) -> Result<Hit<'a>, WalkError> {
        let scope = self.scope(query)?;
        let ip = address.to_ip();
        let lacks_zone = address.is_link_local()
            && (scope.device, scope.ifindex, query.sgid) == (0, 0, Gid::ZERO);
        let is_special = ip.is_unspecified() || ip.is_loopback() || ip.is_multicast();
        if is_special || lacks_zone || !self.view.ports().any(|port| port.matches(query)) {
            return Err(ENETUNREACH.into());
        }
        let key = Key::scoped(Kind::Address, address, query.sgid, scope);
        let found = self.find_in_netns(&key, query.freshness == Freshness::Fabric);
        let found = found.ok_or(WalkError::Miss(key))?;
        if let Some(log) = self.log.filter(|log| log.is_watch) {
            log.hop.set(Some(found.entry.hop));
        }
        match &found.entry.value {
            Value::IpPath(port, sgid, details) => Ok(Hit {
                found,
                port: self.view.port(*port).ok_or(ENODEV)?,
                sgid,
                details,
                pkey: 0,
                expires: found.entry.expires,
                ipoib: None,
            }),
            Value::Gid(mapping) => {
                let mut hit =
                    self.path_to_gid_anywhere(&self.narrowed(query, mapping), mapping.dgid)?;
                let pkey = hit.path(&query.hints).record.pkey();
                if found.entry.source == Source::Neighbour && (mapping.pkey ^ pkey) & PARTITION == 0
                {
                    hit.ipoib = Some((found.key, found.entry));
                }
                Ok(hit.expiring_with(found))
            }
            _ => Err(found.entry.error().into()),
        }
    }

    /// The entry of a name, which holds the name's first address.
    fn find_name(&self, query: &Query, [first, second]: [Gid; 2]) -> Result<Found<'a>, WalkError> {
        let key = Key::scoped(Kind::Name, first, second, self.scope(query)?);
        let found = self.find_in_netns(&key, false);
        let found = found.ok_or(match self.view.netns(query.net) {
            Some(netns) if netns.resolver_answers(Topic::Names) => WalkError::Miss(key),
            _ => ESRCH.into(),
        })?;
        found.entry.result()?;
        Ok(found)
    }

    /// The query for the address with this `index` among those of the `name`.
    fn nth_address(&self, query: &Query, name: Found<'a>, index: u8) -> Result<Query, WalkError> {
        let found = match index {
            0 => Some(name),
            _ if index > name.entry.other_addresses => return Err(ENOENT.into()),
            // The address has to be from the same answer as the name's own entry.
            _ => self
                .find_in_netns(&name.key.nth(index), false)
                .filter(|found| found.entry.asked == name.entry.asked),
        };
        match found.map(|found| found.entry.value) {
            Some(Value::Gid(mapping)) => Ok(Query {
                dest: CompactDest::Gid(mapping.dgid),
                ..self.narrowed(query, &mapping)
            }),
            Some(Value::Address(address)) => Ok(Query {
                dest: CompactDest::Address(address),
                ..*query
            }),
            // The name has just been fetched, so the cache has no room for the address, and another
            // fetch would not help.
            _ if self.log.is_some_and(|log| log.has_answer(name.key)) => Err(ENETUNREACH.into()),
            _ => Err(WalkError::Miss(*name.key)),
        }
    }

    /// Returns the first of the name's addresses whose path is cached. Failing that, reports the
    /// first miss, so that the addresses are fetched in turn.
    fn path_to_name(&self, query: &Query, digest: [Gid; 2]) -> Result<Hit<'a>, WalkError> {
        let name = self.find_name(query, digest)?;
        let mut best = None;
        for index in 0..=name.entry.other_addresses {
            let address = self.nth_address(query, name, index);
            // This recurses only once, since an address is never a name.
            match address.and_then(|query| self.path(&query)) {
                Ok(hit) => return Ok(hit.expiring_with(name)),
                // An address that is off the fabric says least about why there is no path.
                Err(WalkError::Failed(error)) if error == ENETUNREACH => {}
                Err(error) => best = Some(self.more_promising(best, error)),
            }
        }
        Err(best.unwrap_or(ENETUNREACH.into()))
    }

    /// If `query` is about a name, the query for the name's address with this `index`.
    pub(crate) fn choose_address(&self, query: &Query, index: u8) -> Result<Query, WalkError> {
        let CompactDest::Name(digest) = query.dest else {
            return Ok(*query);
        };
        self.nth_address(query, self.find_name(query, digest)?, index)
    }

    /// The cached entry for the name in `query`, which holds the name's first address.
    pub(crate) fn name_entry(&self, query: &Query) -> Option<&'a Entry> {
        let CompactDest::Name(digest) = query.dest else {
            return None;
        };
        Some(self.find_name(query, digest).ok()?.entry)
    }

    /// `query`, with the choices that its caller has left open taken from `mapping`.
    fn narrowed(&self, query: &Query, mapping: &GidMapping) -> Query {
        let mut query = *query;
        let first_port = self.view.first_port_of(mapping.device);
        let device = first_port.map(|port| port.device.id());
        if query.sgid.is_zero() && query.device.is_none_or(|own| Some(own) == device) {
            query.device = device;
            if query.port == 0 {
                query.port = mapping.port;
            }
        }
        if !mapping.sgid.is_zero() {
            query.sgid = mapping.sgid;
        }
        if query.pkey == 0 {
            query.pkey = mapping.pkey;
        }
        query
    }
}
