// SPDX-License-Identifier: GPL-2.0

//! The ports and namespaces, as readers see them under RCU.

use super::{realm::Realm, PortView, Query};
use crate::{
    os::{net::NetId, once::ReadOnce},
    rdma::{DeviceId, Gid},
};
use kernel::{
    prelude::*,
    sync::{atomic::Acquire, Arc},
};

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
        self.ports.iter().filter(|port| !port.removed.read_once())
    }

    /// A plain loop, because the compiler leaves an iterator's search out of line.
    #[inline(always)]
    #[expect(clippy::manual_find)]
    pub(super) fn first_to_reach(&self, query: &Query, dgid: &Gid) -> Option<&PortView> {
        for port in &self.ports {
            if port.may_reach(query, dgid, false) && !port.removed.read_once() {
                return Some(port);
            }
        }
        None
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
        self.ports().all(PortView::is_settled)
    }
}
