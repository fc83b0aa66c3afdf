// SPDX-License-Identifier: GPL-2.0

//! A port with a snapshot of its state, and how a query maps to a cache key on that port.

use super::port::{Port, SaFlag};
use crate::{
    path::query::{Path, Query, Source},
    proto::path::key::{Key, PARTITION},
    rdma::{port::PortState, Gid, PathRecord, Transport},
};
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{atomic::Acquire, Arc},
};

/// The prefix by which every port can be named on its own subnet.
const LINK_LOCAL: u64 = 0xfe80 << 48;

/// `dgid`, with a link-local prefix replaced by that of `sgid`, which is how the SA writes it.
fn with_subnet_prefix(sgid: &Gid, dgid: Gid) -> Gid {
    let [own_prefix, _]: [u64; 2] = zerocopy::transmute!(*sgid);
    let [prefix, guid]: [u64; 2] = zerocopy::transmute!(dgid);
    let prefix = if prefix == LINK_LOCAL.to_be() {
        own_prefix
    } else {
        prefix
    };
    zerocopy::transmute!([prefix, guid])
}

/// A port, with its state at the time when a [`View`](super::View) was made.
#[derive(Clone)]
pub(crate) struct PortView {
    pub(in crate::path) port: Arc<Port>,
    pub(crate) state: Arc<PortState>,
    /// The value of [`Port::events`] when `state` was read.
    pub(in crate::path) events_seen: u32,
}

impl Deref for PortView {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.port
    }
}

impl PortView {
    /// Whether `state` shows the result of every event so far.
    pub(in crate::path) fn is_settled(&self) -> bool {
        self.events_seen == self.port.events.load(Acquire)
    }

    pub(in crate::path) fn has_sa(&self) -> bool {
        self.transport == Transport::InfiniBand && self.state.active
    }

    /// `dgid` in the form that it has in this port's cache keys.
    pub(in crate::path) fn key_form_of(&self, dgid: Gid) -> Gid {
        match self.state.gids.first() {
            Some(sgid) if self.transport == Transport::InfiniBand => with_subnet_prefix(sgid, dgid),
            _ => dgid,
        }
    }

    /// Whether the query's namespace, device and port number allow this port.
    #[inline(always)]
    pub(in crate::path) fn matches(&self, query: &Query) -> bool {
        query.device.is_none_or(|device| device == self.device.id())
            && (query.port == 0 || query.port == self.number)
            && (query.infiniband || self.transport != Transport::InfiniBand)
            && self.is_visible_in(query.net)
    }

    /// The P_Key to ask the SA with, for a query with `pkey`: the port's own P_Key in that
    /// partition, or `None` if the port is no member. For 0, it is the port's only P_Key, or 0 if
    /// the port has several and the SA has to choose.
    #[inline(always)]
    pub(in crate::path) fn own_pkey(&self, pkey: u16) -> Option<u16> {
        let table = &self.state.pkeys[..];
        match (pkey, table) {
            (0, &[only]) => Some(only),
            (0, _) => Some(0),
            _ => {
                // A port can be both a full and a limited member, so an exact match comes first.
                let find = |mask: u16| table.iter().find(move |&own| (own ^ pkey) & mask == 0);
                find(u16::MAX).or_else(|| find(PARTITION)).copied()
            }
        }
    }

    /// Whether a record from a resolver or from a table could be one of this port's paths.
    pub(in crate::path) fn accepts_record(&self, record: &PathRecord) -> bool {
        const FIRST_MULTICAST_LID: u16 = 0xc000;
        let state = &self.state;
        state.gids.contains(&record.sgid)
            && (record.slid() ^ state.lid) >> state.lmc.min(7) == 0
            && (1..FIRST_MULTICAST_LID).contains(&record.dlid())
            && !record.dgid.is_zero()
            && (1..=5).contains(&record.mtu)
            && record.pkey() != 0
            && self.own_pkey(record.pkey()).is_some()
    }

    fn is_on_subnet(&self, gid: &Gid) -> bool {
        let own = self.state.gids.first();
        gid.prefix() == LINK_LOCAL || own.is_some_and(|own| own.prefix() == gid.prefix())
    }

    /// Whether this is an InfiniBand port whose SA should be asked for `dgid`. The GID has to be on
    /// the port's subnet, unless `may_route` is set or the query has chosen the port.
    #[inline(always)]
    pub(super) fn may_reach(&self, query: &Query, dgid: &Gid, may_route: bool) -> bool {
        let has_source = !query.sgid.is_zero();
        self.transport == Transport::InfiniBand
            && self.matches(query)
            && (!has_source || self.state.gids.contains(&query.sgid))
            && (may_route || has_source || query.device.is_some() || self.is_on_subnet(dgid))
    }

    /// The key of the path from this InfiniBand port that would answer a query.
    #[inline(always)]
    pub(super) fn key_for(&self, query: &Query, dgid: Gid) -> Result<Key> {
        let first = self
            .state
            .gids
            .first()
            .filter(|_| self.state.active)
            .ok_or(ENETDOWN)?;
        let sgid = if query.sgid.is_zero() {
            *first
        } else {
            query.sgid
        };
        let pkey = self.own_pkey(query.pkey).ok_or(EADDRNOTAVAIL)?;
        let key = Key::path(self.serial, sgid, with_subnet_prefix(&sgid, dgid), pkey);
        // Without a QoS policy the hints cannot change the path, so all queries share one entry.
        if query.hints.is_empty() || self.has(SaFlag::QosOff) {
            Ok(key)
        } else {
            Ok(key.with_hints(&query.hints))
        }
    }

    /// Whether a stock ULP may have a stale path, provided that the destination confirms the path.
    ///
    /// An SM answers nothing during its first sweep, and that is just when IPoIB asks for all its
    /// paths again. The sweep may yet change them, so a ULP that would keep a path has to wait.
    pub(super) fn may_serve_stale_to_stock(&self, query: &Query) -> bool {
        self.has(SaFlag::Away)
            && self.is_settled()
            && (self.has(SaFlag::HasReplied) || !query.caller_keeps_path())
    }

    /// A fresh path from this port, with no interface and no lifetime.
    pub(in crate::path) fn path(&self, record: PathRecord, source: Source) -> Path {
        Path {
            record,
            device: self.device.id(),
            port: self.number,
            ifindex: 0,
            ipoib: None,
            transport: self.transport,
            source,
            stale: false,
            expires: 0,
        }
    }
}
