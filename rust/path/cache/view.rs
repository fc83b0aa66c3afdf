// SPDX-License-Identifier: GPL-2.0

//! The list of ports and namespaces that readers see.

use super::{netns::Netns, port_view::PortView};
use crate::{os::net::NetId, rdma::DeviceId};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed},
        Arc,
    },
};

/// A snapshot, which never changes. The engine publishes a new view by RCU after each change.
///
/// Removal must not depend on allocating a new view, so a port or a namespace that has gone is
/// first flagged as removed, and all methods here skip it.
#[derive(Default)]
pub(crate) struct View {
    /// Oldest first.
    ports: KVec<PortView>,
    /// Sorted by ID.
    namespaces: KVVec<Arc<Netns>>,
}

impl View {
    pub(in crate::path) fn new<'a>(
        ports: impl Iterator<Item = &'a PortView>,
        namespaces: impl Iterator<Item = &'a Arc<Netns>>,
    ) -> Result<Arc<Self>> {
        let mut this = Self::default();
        for port in ports {
            this.ports.push(port.clone(), GFP_KERNEL)?;
        }
        let sorted = &mut this.namespaces;
        for netns in namespaces {
            let position = sorted.partition_point(|other| other.net < netns.net);
            sorted.reserve(1, GFP_KERNEL)?;
            sorted.insert_within_capacity(position, netns.clone())?;
        }
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = &PortView> + Clone {
        self.ports.iter().filter(|port| !port.removed.load(Relaxed))
    }

    pub(super) fn ports_even_if_removed(&self) -> &[PortView] {
        &self.ports
    }

    pub(in crate::path) fn port(&self, serial: u32) -> Option<&PortView> {
        self.ports().find(|port| port.serial == serial)
    }

    pub(crate) fn port_at(&self, device: DeviceId, number: u32) -> Option<&PortView> {
        self.ports()
            .find(|port| port.device.id() == device && port.number == number)
    }

    /// The first port of the device with this serial number.
    pub(in crate::path) fn first_port_of(&self, device: u32) -> Option<&PortView> {
        self.ports().find(|port| port.device_serial == device)
    }

    pub(in crate::path) fn namespaces(&self) -> impl Iterator<Item = &Arc<Netns>> {
        let all = self.namespaces.iter();
        all.filter(|netns| !netns.removed.load(Acquire))
    }

    pub(in crate::path) fn netns(&self, net: NetId) -> Option<&Arc<Netns>> {
        let position = self
            .namespaces
            .binary_search_by_key(&net, |netns| netns.net);
        self.namespaces
            .get(position.ok()?)
            .filter(|netns| !netns.removed.load(Acquire))
    }

    /// Whether the view shows the result of every port event so far.
    pub(in crate::path) fn is_settled(&self) -> bool {
        self.ports().all(PortView::is_settled)
    }
}
