// SPDX-License-Identifier: GPL-2.0

//! A port as readers see it, and what it makes of a query.

use super::{
    entry::Entry,
    port::{Port, Trait},
    Path, Query, Source,
};
use crate::{
    proto::path::key::{Key, PARTITION},
    rdma::{port::PortState, Gid, PathRecord, Wire},
};
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{atomic::Acquire, Arc},
};

/// The prefix by which every port can be named on its own subnet.
const LINK_LOCAL: u64 = 0xfe80 << 48;

/// `dgid` as the SA of the subnet of `sgid` writes it.
#[inline(always)]
fn as_seen_from(sgid: &Gid, dgid: Gid) -> Gid {
    let ([own, _], [prefix, guid]): ([u64; 2], [u64; 2]) =
        (zerocopy::transmute!(*sgid), zerocopy::transmute!(dgid));
    zerocopy::transmute!([
        if prefix == LINK_LOCAL.to_be() {
            own
        } else {
            prefix
        },
        guid
    ])
}

/// A port, with its state when the view was made.
#[derive(Clone)]
pub(crate) struct PortView {
    pub(super) port: Arc<Port>,
    pub(crate) state: Arc<PortState>,
    /// How many of the port's events the state shows.
    pub(super) changes: u32,
}

impl Deref for PortView {
    type Target = Port;

    #[inline(always)]
    fn deref(&self) -> &Port {
        &self.port
    }
}

impl PortView {
    /// Whether it shows every event so far.
    pub(super) fn is_settled(&self) -> bool {
        self.changes == self.port.changes.load(Acquire)
    }

    /// `dgid` as it is in the keys of its paths.
    pub(super) fn own_form_of(&self, dgid: Gid) -> Gid {
        let first = self
            .state
            .gids
            .first()
            .filter(|_| self.wire == Wire::InfiniBand);
        first.map_or(dgid, |sgid| as_seen_from(sgid, dgid))
    }

    /// Whether the query's namespace, device and port number allow it.
    #[inline(always)]
    pub(super) fn suits(&self, query: &Query) -> bool {
        query.device.is_none_or(|device| device == self.device.id())
            && (query.port == 0 || query.port == self.number)
            && (query.infiniband || self.wire != Wire::InfiniBand)
            && self.is_visible_in(query.net)
    }

    /// The P_Key to ask the SA with: the port's own for that partition, or for its only one. It is
    /// 0 if the SA has to choose.
    #[inline(always)]
    pub(super) fn partition(&self, pkey: u16) -> Option<u16> {
        let own = &self.state.pkeys[..];
        match (pkey, own) {
            (0, &[only]) => Some(only),
            (0, _) => Some(0),
            _ => {
                let find = |mask: u16| own.iter().find(move |&it| (it ^ pkey) & mask == 0);
                find(u16::MAX).or_else(|| find(PARTITION)).copied()
            }
        }
    }

    /// Whether a record that others have made could be one of this port's paths.
    pub(super) fn fits(&self, record: &PathRecord) -> bool {
        const MULTICAST_LIDS: u16 = 0xc000;
        let state = &self.state;
        state.gids.contains(&record.sgid)
            && (record.slid() ^ state.lid) >> state.lmc.min(7) == 0
            && (1..MULTICAST_LIDS).contains(&record.dlid())
            && !record.dgid.is_zero()
            && (1..=5).contains(&record.mtu)
            && record.pkey() != 0
            && self.partition(record.pkey()).is_some()
    }

    /// Whether `gid` is on the port's own subnet.
    #[inline(always)]
    fn is_near(&self, gid: &Gid) -> bool {
        let own = self.state.gids.first();
        gid.prefix() == LINK_LOCAL || own.is_some_and(|own| own.prefix() == gid.prefix())
    }

    /// Whether it is an InfiniBand port to ask for `dgid`, which with `anywhere` may be behind a
    /// router.
    #[inline(always)]
    pub(super) fn may_reach(&self, query: &Query, dgid: &Gid, anywhere: bool) -> bool {
        let has_source = !query.sgid.is_zero();
        self.suits(query)
            && self.wire == Wire::InfiniBand
            && (!has_source || self.state.gids.contains(&query.sgid))
            && (anywhere || has_source || query.device.is_some() || self.is_near(dgid))
    }

    /// The key of the path that a query would get from it.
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
        let pkey = self.partition(query.pkey).ok_or(EADDRNOTAVAIL)?;
        let key = Key::path(self.serial, sgid, as_seen_from(&sgid, dgid), pkey);
        Ok(match self.has(Trait::QosOff) {
            true => key,
            false => key.with_hints(&query.hints),
        })
    }

    /// Whether a stock ULP may have a stale path, provided that its destination confirms it.
    ///
    /// An SM answers nothing during its first sweep, and that is when IPoIB asks for all its paths
    /// again. The sweep may yet change them, so a ULP that would keep one has to wait for it.
    pub(super) fn is_without_sa(&self, query: &Query) -> bool {
        self.has(Trait::Away) && self.is_settled() && (self.has(Trait::Heard) || !query.is_kept())
    }

    /// Makes a cached record the one that the SA would give for `query`.
    #[inline(always)]
    pub(super) fn adapt(&self, query: &Query, record: &mut PathRecord) {
        if query.pkey != 0 {
            record.set_pkey(query.pkey);
        }
        self.echo(&query.hints, record);
    }

    pub(super) fn path(
        &self,
        record: PathRecord,
        entry: &Entry,
        source: Source,
        stale: bool,
    ) -> Path {
        Path {
            record,
            device: self.device.id(),
            port: self.number,
            ifindex: entry.hop.ifindex,
            ipoib: None,
            wire: self.wire,
            source,
            stale,
            expires: entry.expires,
        }
    }
}
