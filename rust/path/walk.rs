// SPDX-License-Identifier: GPL-2.0

//! Answering a query from the cache, under RCU.

use super::{
    entry::{Alias, Entry, Finding, Node, HOT},
    port::Trait,
    view::View,
    Freshness, Path, PortView, Query, Readable, Service, Source, Subject, Topic,
};
use crate::{
    os::time::now_ms,
    proto::path::{
        key::{Key, Kind, Scope, PARTITION},
        ledger::{Hop, Standing},
        life::Age,
    },
    rdma::{Gid, PathDetails, PathRecord, Wire},
};
use core::cell::Cell;
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, rcu},
};

/// Why a walk has not ended in a path.
#[derive(Clone, Copy)]
pub(super) enum Stop {
    Failed(Error),
    Needs(Key),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// An entry that may be served.
#[derive(Clone, Copy)]
struct Found<'a> {
    entry: &'a Entry,
    stale: bool,
}

/// An InfiniBand path that a walk has ended in, and that the SA has not just given to its asker.
#[derive(Clone, Copy)]
pub(super) struct Hearsay {
    pub(super) key: Key,
    pub(super) details: PathDetails,
}

/// The keys of the old or negative entries that a walk in the background has used, one for each port.
pub(super) type OldKeys = [Cell<Option<Key>>; 8];

pub(super) struct Walk<'a> {
    service: &'a Service,
    guard: &'a rcu::Guard,
    pub(super) view: &'a View,
    /// Answers that came for this asker. They count even if the cache has not kept them.
    pub(super) memo: &'a [(Key, Entry)],
    /// Whether using the memo also counts as using the cache.
    pub(super) following: bool,
    /// Who gave the last of them that was used.
    source: Cell<Source>,
    /// The last node that was found.
    node: Cell<Option<&'a Node>>,
    /// What the memo had in its place.
    recalled: Cell<Option<&'a (Key, Entry)>>,
    /// The next hop towards the last IP address that was found.
    pub(super) hop: Cell<Option<Hop>>,
    /// A stale path has been passed over, which would do if the SA were away.
    pub(super) has_reserve: Cell<bool>,
    pub(super) old_keys: &'a [Cell<Option<Key>>],
}

/// Of two reasons why ports have failed, the one that came closer to a path.
fn more_telling(a: Error, b: Error) -> Error {
    let order = [ENODEV, ENETDOWN, EADDRNOTAVAIL, EHOSTUNREACH];
    let rank = |error| {
        order
            .iter()
            .position(|&it| it == error)
            .unwrap_or(order.len())
    };
    core::cmp::max_by_key(a, b, |&error| rank(error))
}

#[inline]
fn heat(node: &Node) {
    let flags = node.flags.load(Relaxed);
    // A race can only lose a hint.
    if flags & HOT == 0 {
        node.flags.store(flags | HOT, Relaxed);
    }
}

impl<'a> Walk<'a> {
    #[inline]
    pub(super) fn new(service: &'a Service, guard: &'a rcu::Guard) -> Self {
        Self {
            service,
            guard,
            view: service.readable.0.view.read(guard),
            memo: &[],
            following: false,
            source: Cell::new(Source::Cache),
            node: Cell::new(None),
            recalled: Cell::new(None),
            hop: Cell::new(None),
            has_reserve: Cell::new(false),
            old_keys: &[],
        }
    }

    #[inline]
    fn readable(&self) -> &'a Readable {
        &self.service.readable.0
    }

    pub(super) fn path(&self, query: &Query) -> Result<Path, Stop> {
        match query.subject {
            Subject::Name(digest) => self.to_name(query, digest),
            _ => self.to_port(query),
        }
    }

    fn to_port(&self, query: &Query) -> Result<Path, Stop> {
        match query.subject {
            Subject::Gid(dgid) => self.to_gid(query, dgid),
            Subject::Address(address) => self.to_address(query, address),
            Subject::Name(_) => Err(EINVAL.into()),
        }
    }

    fn find(
        &self,
        key: &Key,
        standing: impl Fn(&Entry) -> Standing,
        accepts: impl Fn(Age) -> bool,
    ) -> Option<Found<'a>> {
        let node = self.readable().cache.get(key, self.guard);
        self.node.set(node);
        let cached = node.and_then(|node| {
            let entry = &node.value;
            let age = Age::of(standing(entry), entry.expires, || entry.grace(), now_ms());
            let stale = age != Age::Fresh;
            accepts(age).then_some(Found { entry, stale })
        });
        let recalled = self.memo.iter().find(|(known, entry)| {
            known == key
                && cached.is_none_or(|cached| cached.entry.asked <= entry.asked)
                && standing(entry) == Standing::Current
        });
        if cached.is_some() && (recalled.is_none() || self.following) {
            node.inspect(|node| heat(node));
        }
        self.recalled.set(recalled);
        let Some((_, entry)) = recalled else {
            return cached;
        };
        self.source.set(entry.source);
        Some(Found {
            entry,
            stale: false,
        })
    }

    fn to_gid(&self, query: &Query, dgid: Gid) -> Result<Path, Stop> {
        match self.on_infiniband(query, dgid, false) {
            Some(result) => result,
            None => self.to_foreign_gid(query, dgid),
        }
    }

    /// What is on no local subnet is an IP address, or else is behind an InfiniBand router.
    fn to_foreign_gid(&self, query: &Query, dgid: Gid) -> Result<Path, Stop> {
        match self.to_address(query, dgid) {
            Err(Stop::Failed(error)) if error == ENETUNREACH && dgid.to_ip().is_ipv6() => self
                .on_infiniband(query, dgid, true)
                .unwrap_or(Err(error.into())),
            result => result,
        }
    }

    /// `None` if no InfiniBand port is in question.
    fn on_infiniband(
        &self,
        query: &Query,
        dgid: Gid,
        anywhere: bool,
    ) -> Option<Result<Path, Stop>> {
        let mut best = None;
        for port in self
            .view
            .ports()
            .filter(|port| port.may_reach(query, &dgid, anywhere))
        {
            match self.through(port, query, dgid) {
                Ok(path) => return Some(Ok(path)),
                Err(stop) => best = Some(self.more_hopeful(best, stop)),
            }
        }
        best.map(Err)
    }

    /// Prefers the first port that has yet to ask an SA that answers.
    fn more_hopeful(&self, first: Option<Stop>, second: Stop) -> Stop {
        let is_silent = |key: &Key| {
            let port = key.sa_port().and_then(|serial| self.view.port(serial));
            port.is_some_and(|port| port.is_silent())
        };
        match (first, second) {
            (Some(Stop::Failed(a)), Stop::Failed(b)) => Stop::Failed(more_telling(a, b)),
            (Some(Stop::Needs(a)), Stop::Needs(b)) if is_silent(&a) && !is_silent(&b) => second,
            (Some(first @ Stop::Needs(_)), _) => first,
            _ => second,
        }
    }

    fn through(&self, port: &PortView, query: &Query, dgid: Gid) -> Result<Path, Stop> {
        let key = port.key_for(query, dgid)?;
        let found = match self.find_path(port, &key, query) {
            Some(found) if !query.reversible || is_reversible(found.entry) => found,
            found => self.find_other_path(port, key, query, found.is_some())?,
        };
        let Finding::InfiniBand(details) = found.entry.finding else {
            return Err(found.entry.error().err().unwrap_or(EIO).into());
        };
        let mut record = PathRecord::from_parts(key.subject, key.source, details);
        port.adapt(query, &mut record);
        Ok(self.finish(port, record, found))
    }

    fn find_path(&self, port: &PortView, key: &Key, query: &Query) -> Option<Found<'a>> {
        let (freshness, is_denial) = (query.freshness, Cell::new(false));
        let is_background = freshness == Freshness::Background;
        let accepts = |age| match age {
            _ if freshness == Freshness::Fabric => false,
            Age::Fresh => true,
            Age::Doubted | Age::Lapsed if is_background => true,
            Age::Expired if is_background => is_denial.get() || !port.is_silent(),
            // A new SM may know better.
            _ if is_denial.get() => false,
            Age::Doubted | Age::Lapsed if freshness.needs_confirmation() => {
                self.has_reserve.set(true);
                port.is_without_sa(query)
            }
            Age::Doubted => true,
            Age::Lapsed => port.is_silent(),
            Age::Expired | Age::Void => false,
        };
        let standing = |entry: &Entry| {
            is_denial.set(entry.error().is_err());
            match (freshness, entry.source) {
                (Freshness::Fabric, Source::Resolver) => Standing::Void,
                _ => self.readable().path_standing(port, key, entry),
            }
        };
        let found = self.find(key, standing, accepts)?;
        if found.stale || found.entry.error().is_err() {
            let mut places = self.old_keys.iter();
            places
                .find(|it| it.get().is_none_or(|it| it == *key))
                .inspect(|it| it.set(Some(*key)));
        }
        Some(found)
    }

    /// For when there is no entry for `key`, or one that is `irreversible` and must not be.
    fn find_other_path(
        &self,
        port: &PortView,
        key: Key,
        query: &Query,
        irreversible: bool,
    ) -> Result<Found<'a>, Stop> {
        if irreversible {
            let key = key.reversible();
            return self.find_path(port, &key, query).ok_or(Stop::Needs(key));
        }
        let found = self.in_first_partition(port, &key, query);
        let found = found.filter(|found| !query.reversible || is_reversible(found.entry));
        found.ok_or(Stop::Needs(key))
    }

    /// Left to choose, OpenSM takes the lowest partition that both ends share. That is known if each
    /// lower one is known to lack the destination. OpenSM compares P_Keys in network order, so which
    /// is lower can depend on its CPU, and then only the SA can tell.
    fn in_first_partition(&self, port: &PortView, key: &Key, query: &Query) -> Option<Found<'a>> {
        if key.pkey != 0 || !port.has(Trait::QosOff) {
            return None;
        }
        let mut floor = 0;
        loop {
            let higher = port.state.pkeys.iter().filter(|&it| it & PARTITION > floor);
            let pkey = *higher.clone().min_by_key(|&it| it & PARTITION)?;
            if higher.min_by_key(|&it| (it & PARTITION).swap_bytes()) != Some(&pkey) {
                return None;
            }
            floor = pkey & PARTITION;
            let key = Key::path(port.serial, key.source, key.subject, pkey);
            match self.find_path(port, &key, query) {
                Some(found) if found.entry.error().is_ok() => return Some(found),
                Some(_) => {}
                None if self.node.get().is_none() && self.has_table(port, &key) => {}
                None => return None,
            }
        }
    }

    /// Whether the cache still has every path in the partition of `key`.
    fn has_table(&self, port: &PortView, key: &Key) -> bool {
        let key = Key::table(port.serial, key.source, key.pkey);
        self.readable()
            .cache
            .get(&key, self.guard)
            .is_some_and(|Node { value, .. }| {
                matches!(value.finding, Finding::Table(_))
                    && now_ms() < value.expires
                    && port.ledger.is_quiet_since(value.asked)
                    && !self.service.evicted.is_after(value.asked)
            })
    }

    fn finish(&self, port: &PortView, record: PathRecord, found: Found<'_>) -> Path {
        port.path(record, found.entry, self.source.get(), found.stale)
    }

    /// Fails if no port suits the query.
    fn scope(&self, query: &Query) -> Result<Scope> {
        let mut scope = Scope {
            net: query.net.0,
            device: 0,
            port: query.port,
            pkey: query.pkey,
            ifindex: query.ifindex,
        };
        let mut ports = self.view.ports().filter(|port| port.suits(query));
        let owns_source = |port: &&PortView| {
            port.wire == Wire::InfiniBand && port.state.gids.contains(&query.sgid)
        };
        if let Some(port) = ports.clone().find(owns_source) {
            (scope.device, scope.port) = (port.device_serial, port.number);
        } else if query.device.is_some() || query.port != 0 {
            let port = ports.next().ok_or(ENODEV)?;
            scope.device = query.device.map_or(0, |_| port.device_serial);
        }
        Ok(scope)
    }

    fn find_scoped(&self, key: &Key, skip_cache: bool) -> Option<Found<'a>> {
        let standing = |entry: &Entry| self.readable().standing(self.view, key, entry);
        self.find(key, standing, |age| age == Age::Fresh && !skip_cache)
    }

    fn to_address(&self, query: &Query, address: Gid) -> Result<Path, Stop> {
        let scope = self.scope(query)?;
        let ip = address.to_ip();
        let unscoped = address.is_link_local()
            && (scope.device, scope.ifindex, query.sgid) == (0, 0, Gid::ZERO);
        let is_special = ip.is_unspecified() || ip.is_loopback() || ip.is_multicast();
        if is_special || unscoped || !self.view.ports().any(|port| port.suits(query)) {
            return Err(ENETUNREACH.into());
        }
        let key = Key::scoped(Kind::Address, address, query.sgid, scope);
        let found = self.find_scoped(&key, query.freshness == Freshness::Fabric);
        let found = found.ok_or(Stop::Needs(key))?;
        if self.following {
            self.hop.set(Some(found.entry.hop));
        }
        match found.entry.finding {
            Finding::Ip {
                port,
                sgid,
                details,
            } => {
                let port = self.view.port(port).ok_or(ENODEV)?;
                Ok(self.finish(port, PathRecord::from_parts(address, sgid, details), found))
            }
            Finding::Gid(alias) => {
                let query = self.narrowed(query, &alias);
                let path = self
                    .on_infiniband(&query, alias.dgid, true)
                    .unwrap_or(Err(ENETUNREACH.into()))?;
                let by_ipoib = found.entry.source == Source::Neighbour
                    && (alias.pkey ^ path.record.pkey()) & PARTITION == 0;
                let ipoib = by_ipoib.then_some((address, found.entry.hop.ifindex));
                Ok(until(Path { ipoib, ..path }, found))
            }
            _ => Err(found.entry.error().err().unwrap_or(EIO).into()),
        }
    }

    fn find_name(
        &self,
        query: &Query,
        [first, second]: [Gid; 2],
    ) -> Result<(Key, Found<'a>), Stop> {
        let key = Key::scoped(Kind::Name, first, second, self.scope(query)?);
        let realm = self.view.realm(query.net);
        let found = self.find_scoped(&key, false).ok_or(match realm {
            Some(realm) if realm.is_asked_about(Topic::Names) => Stop::Needs(key),
            _ => ESRCH.into(),
        })?;
        found.entry.error()?;
        Ok((key, found))
    }

    /// The query for a name's address at one position.
    fn member(
        &self,
        query: &Query,
        (key, first): (Key, Found<'a>),
        position: u8,
    ) -> Result<Query, Stop> {
        let found = match position {
            0 => Some(first),
            _ if position > first.entry.others => return Err(ENOENT.into()),
            _ => self
                .find_scoped(&key.nth(position), false)
                .filter(|it| it.entry.asked == first.entry.asked),
        };
        match found.map(|it| it.entry.finding) {
            Some(Finding::Gid(alias)) => Ok(Query {
                subject: Subject::Gid(alias.dgid),
                ..self.narrowed(query, &alias)
            }),
            Some(Finding::Address(address)) => Ok(Query {
                subject: Subject::Address(address),
                ..*query
            }),
            // The cache has no room for it, so asking again would be no use.
            _ if self.memo.iter().any(|(known, _)| *known == key) => Err(ENETUNREACH.into()),
            _ => Err(Stop::Needs(key)),
        }
    }

    /// An address whose path is cached comes first. Otherwise the addresses are tried in turn.
    fn to_name(&self, query: &Query, digest: [Gid; 2]) -> Result<Path, Stop> {
        let name = self.find_name(query, digest)?;
        // An address that is off the fabric says least about why there is no path.
        let mut best = None;
        for position in 0..=name.1.entry.others {
            match self
                .member(query, name, position)
                .and_then(|it| self.to_port(&it))
            {
                Ok(path) => return Ok(until(path, name.1)),
                Err(Stop::Failed(error)) if error == ENETUNREACH => {}
                Err(stop) => best = Some(self.more_hopeful(best, stop)),
            }
        }
        Err(best.unwrap_or(ENETUNREACH.into()))
    }

    /// `query`, for the address at one position if it is about a name.
    pub(super) fn choose(&self, query: &Query, position: u8) -> Result<Query, Stop> {
        match query.subject {
            Subject::Name(digest) => self.member(query, self.find_name(query, digest)?, position),
            _ => Ok(*query),
        }
    }

    /// The cached entry for the name in `query`, which has its first address.
    pub(super) fn name_entry(&self, query: &Query) -> Option<&'a Entry> {
        let Subject::Name(digest) = query.subject else {
            return None;
        };
        Some(self.find_name(query, digest).ok()?.1.entry)
    }

    /// `query`, with what its asker has left open filled in from `alias`.
    fn narrowed(&self, query: &Query, alias: &Alias) -> Query {
        let mut query = *query;
        let device = self.view.device(alias.device).map(|port| port.device.id());
        if query.sgid.is_zero() && query.device.is_none_or(|own| Some(own) == device) {
            query.device = device;
            query.port = if query.port == 0 {
                alias.port
            } else {
                query.port
            };
        }
        if !alias.sgid.is_zero() {
            query.sgid = alias.sgid;
        }
        query.pkey = if query.pkey == 0 {
            alias.pkey
        } else {
            query.pkey
        };
        query
    }

    /// The entry that the last successful walk took its path from, unless the SA has vouched for it.
    pub(super) fn hearsay(&self) -> Option<Hearsay> {
        let (key, entry) = match self.recalled.get() {
            Some((_, entry)) if entry.source == Source::Sa => return None,
            Some((key, entry)) => (key, entry),
            None => self.node.get().map(|node| (node.key(), &node.value))?,
        };
        match entry.finding {
            Finding::InfiniBand(details) => Some(Hearsay { key: *key, details }),
            _ => None,
        }
    }

    /// The cache's node for the path that the last successful walk ended in.
    pub(super) fn node(&self) -> Option<&'a Node> {
        self.node.get()
    }
}

/// A path lasts no longer than the name or address that led to it.
fn until(path: Path, alias: Found<'_>) -> Path {
    Path {
        expires: path.expires.min(alias.entry.expires),
        ..path
    }
}

/// True also of the lack of a path, which then has no reversible one either.
#[inline]
pub(super) fn is_reversible(entry: &Entry) -> bool {
    match entry.finding {
        Finding::InfiniBand(details) => {
            PathRecord::from_parts(Gid::ZERO, Gid::ZERO, details).reversible != 0
        }
        _ => true,
    }
}
