// SPDX-License-Identifier: GPL-2.0

//! The ports and namespaces, as readers see them under RCU.

use super::{port::Port, realm::Realm, Query};
use crate::{
    os::net::NetId,
    proto::path::key::PARTITION,
    rdma::{port::PortState, DeviceId, Gid, PathRecord, Wire},
};
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{atomic::Acquire, Arc},
};

/// The prefix by which every port can be named on its own subnet.
const LINK_LOCAL: u64 = 0xfe80 << 48;

/// `dgid` as the SA of the subnet of `sgid` writes it.
#[inline]
pub(super) fn as_seen_from(sgid: &Gid, mut dgid: Gid) -> Gid {
    if dgid.prefix() == LINK_LOCAL {
        dgid.0[..8].copy_from_slice(&sgid.0[..8]);
    }
    dgid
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

    #[inline]
    fn deref(&self) -> &Port {
        &self.port
    }
}

impl PortView {
    /// Whether the query's namespace, device and port number allow it.
    #[inline]
    pub(super) fn suits(&self, query: &Query) -> bool {
        query.device.is_none_or(|device| device == self.device.id())
            && (query.port == 0 || query.port == self.number)
            && (query.infiniband || self.wire != Wire::InfiniBand)
            && self.is_visible_in(query.net)
    }

    /// The P_Key to ask the SA with: the port's own for that partition, or for its only one. It is
    /// 0 if the SA has to choose.
    #[inline]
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
    #[inline]
    pub(super) fn is_near(&self, gid: &Gid) -> bool {
        let own = self.state.gids.first();
        gid.prefix() == LINK_LOCAL || own.is_some_and(|own| own.prefix() == gid.prefix())
    }
}

pub(crate) struct View {
    /// Oldest first. A removed port stays until a view can be allocated without it.
    ports: KVec<PortView>,
    /// Sorted.
    realms: KVVec<Arc<Realm>>,
}

impl View {
    pub(super) fn new(root: &Arc<Realm>) -> Result<Arc<Self>> {
        Self::of([].into_iter(), [root].into_iter())
    }

    pub(super) fn of<'a>(
        ports: impl Iterator<Item = &'a PortView>,
        realms: impl Iterator<Item = &'a Arc<Realm>>,
    ) -> Result<Arc<Self>> {
        let mut this = Self {
            ports: KVec::new(),
            realms: KVVec::new(),
        };
        for port in ports {
            this.ports.push(port.clone(), GFP_KERNEL)?;
        }
        for realm in realms {
            let position = this.realms.partition_point(|other| other.net < realm.net);
            this.realms.reserve(1, GFP_KERNEL)?;
            this.realms
                .insert_within_capacity(position, realm.clone())?;
        }
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn ports(&self) -> impl Iterator<Item = &PortView> + Clone {
        self.ports.iter().filter(|port| !port.removed.load(Acquire))
    }

    pub(super) fn realms(&self) -> impl Iterator<Item = &Arc<Realm>> {
        self.realms
            .iter()
            .filter(|realm| !realm.removed.load(Acquire))
    }

    pub(super) fn port(&self, serial: u32) -> Option<&PortView> {
        self.ports().find(|port| port.serial == serial)
    }

    pub(crate) fn port_at(&self, device: DeviceId, number: u32) -> Option<&PortView> {
        self.ports()
            .find(|port| port.device.id() == device && port.number == number)
    }

    /// The first port of the device with this serial number.
    pub(super) fn device(&self, serial: u32) -> Option<&PortView> {
        self.ports().find(|port| port.device_serial == serial)
    }

    pub(super) fn realm(&self, net: NetId) -> Option<&Arc<Realm>> {
        let position = self.realms.binary_search_by_key(&net, |realm| realm.net);
        self.realms
            .get(position.ok()?)
            .filter(|realm| !realm.removed.load(Acquire))
    }

    /// Whether it shows every event so far.
    pub(super) fn is_settled(&self) -> bool {
        self.ports()
            .all(|port| port.changes == port.port.changes.load(Acquire))
    }
}
