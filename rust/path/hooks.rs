// SPDX-License-Identifier: GPL-2.0

//! How the kernel calls into the path service: as an RDMA client, from the network's notifier
//! chains, and as a shrinker.

use super::{
    cache::{Entries, Port},
    context::Context,
    invalidation,
    service::Service,
    ulp::Groups,
};
use crate::{
    events::EventKind,
    os::{
        net::NetId,
        net_events::{Neighbour, NetListener, NetWatch},
        shrinker::{Shrink, Shrinker},
    },
    rdma::{
        client::{self, DeviceClient, IbClient, PortEvent},
        Device,
    },
};
use kernel::{
    prelude::*,
    sync::{atomic::Full, Arc, MutexGuard},
};

/// Keeps the hooks registered. Dropping it removes every device, and then the other hooks.
pub(super) struct Hooks {
    _devices: client::RegisteredClient,
    _nets: NetWatch,
    _shrinker: Shrinker<Target>,
}

impl Hooks {
    pub(super) fn register(service: &Arc<Service>, groups: &Arc<Groups>) -> Result<Self> {
        let target = Target {
            cx: service.context(),
            service: service.clone(),
            groups: groups.clone(),
        };
        let target = Arc::new(target, GFP_KERNEL)?;
        let shrinker = Shrinker::new(c"ferry-paths", target.clone())?;
        let nets = NetWatch::new(target.clone(), target.cx.routes.clone())?;
        Ok(Self {
            _devices: client::RegisteredClient::new(c"rdma_ferry", target)?,
            _nets: nets,
            _shrinker: shrinker,
        })
    }
}

/// What the hooks act on. They share one.
struct Target {
    cx: Context,
    service: Arc<Service>,
    groups: Arc<Groups>,
}

/// The client data of one RDMA device. The RDMA core calls it in process context.
struct DevicePorts {
    target: Arc<Target>,
    ports: KVec<Arc<Port>>,
}

impl IbClient for Target {
    fn add(self: Arc<Self>, device: &Device, net: NetId) -> Result<KBox<dyn DeviceClient>> {
        let (ports, target) = (Port::all_of(device, net)?, self);
        let device = KBox::new(DevicePorts { target, ports }, GFP_KERNEL)?;
        let service = &device.target.service;
        service.with_engine(|engine, cx| engine.add_ports(cx, &device.ports))?;
        Ok(device)
    }
}

impl DevicePorts {
    /// Tells the admin and the listeners of something that has happened to all the ports.
    fn announce(&self, kind: EventKind) {
        let cx = &self.target.cx;
        self.ports
            .iter()
            .for_each(|port| cx.publish(port.event(kind)));
        cx.listeners.ports_changed();
    }
}

impl DeviceClient for DevicePorts {
    fn start(&self) {
        for port in &self.ports {
            // The port may have changed before the event handler was registered, so it is read
            // again.
            port.events.fetch_add(1, Full);
        }
        self.target.service.try_settle();
        // Only now, so that whoever hears of a port finds it in the view.
        self.announce(EventKind::PortAdded);
    }

    fn port_event(&self, number: u32, event: PortEvent) {
        if let Some(port) = self.ports.iter().find(|port| port.number == number) {
            invalidation::port::handle_event(&self.target.cx, port, event);
        }
    }

    fn renamed(&self) {
        self.announce(EventKind::PortRenamed);
    }

    fn remove(&self) {
        let (service, groups) = (&self.target.service, &self.target.groups);
        service.with_engine(|engine, cx| engine.remove_ports(cx, &self.ports));
        self.ports.iter().for_each(|port| groups.remove_port(port));
        self.announce(EventKind::PortRemoved);
    }
}

impl NetListener for Target {
    fn interface_changed(&self, net: NetId, ifindex: u32) {
        invalidation::net::interface_changed(&self.cx, net, ifindex);
    }

    fn carrier_reroutes(&self, net: NetId) {
        invalidation::net::all_routes_changed(&self.cx, net);
    }

    fn interface_renamed(&self) {
        // The admin's rules for ports may name interfaces.
        self.cx.listeners.ports_changed();
    }

    fn neighbour_updated(&self, neighbour: &Neighbour<'_>) {
        invalidation::net::neighbour_updated(&self.cx, neighbour);
    }

    fn net_exits(&self, net: NetId) {
        if let Some(netns) = self.service.view().netns(net) {
            self.service
                .with_engine(|engine, _| engine.topology.remove_netns(netns));
            netns.store.with(|entries| entries.retain(|_| false));
        }
    }
}

impl Target {
    /// The stores that can be shrunk just now. Those of other namespaces than the initial one are
    /// left alone: they are small, and their cgroups pay for them.
    fn shrinkable(&self) -> impl Iterator<Item = MutexGuard<'_, Entries>> {
        let cache = &self.cx.cache;
        let stores = [&*cache.paths, &cache.initial_netns.store];
        stores.into_iter().filter_map(|store| store.try_lock())
    }
}

impl Shrink for Target {
    fn count(&self) -> usize {
        self.shrinkable().map(|entries| entries.len()).sum()
    }

    fn shrink(&self, count: usize) -> Option<usize> {
        let mut entries = self.shrinkable().max_by_key(|entries| entries.len())?;
        let evictions = (0..count).filter(|_| entries.evict_next(&self.cx.cache, true));
        Some(evictions.count())
    }
}
