// SPDX-License-Identifier: GPL-2.0

//! Keeping the cache's view in step with the machine's ports and namespaces.

use crate::{
    os::{net::NetId, time::now_ms},
    path::{
        cache::{Changed, Netns, Port, PortView, View},
        context::Context,
    },
    proto::path::routes::Prefix,
    rdma::{port::PortState, Gid, Transport},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed, Release},
        Arc,
    },
};

struct TrackedPort {
    view: PortView,
    /// The value of [`Port::subnet_events`] when the port was last read.
    subnet_events_seen: u32,
}

/// The only writer of the [`View`]. The engine owns it, so it is under the engine's mutex.
#[derive(Default)]
pub(crate) struct Topology {
    /// Sorted by serial number, which netlink dumps rely on to resume.
    ports: KVec<TrackedPort>,
    /// A new view has to be published. This stays set for longer only when memory is short.
    is_view_outdated: bool,
    /// The new view may change any answer, and not merely add a RoCE address.
    changes_everything: bool,
}

impl Topology {
    pub(crate) fn is_view_outdated(&self) -> bool {
        self.is_view_outdated
    }

    /// Whether the published view shows the result of every event so far.
    pub(crate) fn is_settled(&self) -> bool {
        !self.is_view_outdated && self.ports.iter().all(|port| port.view.is_settled())
    }

    /// Adds a port with an empty state, which the next [`Self::update`] reads from the device.
    pub(crate) fn add_port(&mut self, port: &Arc<Port>) -> Result<PortView> {
        let view = PortView {
            port: port.clone(),
            state: Arc::new(PortState::default(), GFP_KERNEL)?,
            events_seen: 0,
        };
        let tracked = TrackedPort {
            view: view.clone(),
            subnet_events_seen: 0,
        };
        let is_older = |other: &TrackedPort| other.view.serial < port.serial;
        let position = self.ports.partition_point(is_older);
        self.ports.reserve(1, GFP_KERNEL)?;
        self.ports.insert_within_capacity(position, tracked)?;
        self.is_view_outdated = true;
        self.changes_everything = true;
        Ok(view)
    }

    /// Hides ports from readers at once. It needs no memory, and so cannot fail.
    pub(crate) fn remove_ports(&mut self, cx: &Context, ports: &[Arc<Port>]) {
        for port in ports {
            port.invalidations.port_removed();
            port.removed.store(true, Release);
        }
        // Whatever the ports were, this invalidates all entries that could depend on them.
        cx.cache.invalidate_port_choices(Transport::InfiniBand);
        self.ports.retain(|port| !port.view.removed.load(Relaxed));
        self.is_view_outdated = true;
        self.changes_everything = true;
    }

    /// The namespace's [`Netns`], which is made if there is none. The caller holds the namespace.
    pub(crate) fn ensure_netns(&mut self, cx: &Context, net: NetId) -> Result<Arc<Netns>> {
        if let Some(netns) = cx.cache.view().netns(net) {
            return Ok(netns.clone());
        }
        let netns = cx.cache.new_netns(net)?;
        self.publish_view(cx, Some(&netns))?;
        Ok(netns)
    }

    /// No query can be waiting in a namespace that exits, since each query holds its namespace.
    pub(crate) fn remove_netns(&mut self, netns: &Netns) {
        netns.removed.store(true, Release);
        self.is_view_outdated = true;
    }

    /// Reads each port that has had an event, and publishes a new view. After an error the caller
    /// has to try again.
    ///
    /// `on_port` is called for each port that has been read, with whether its SA client has to be
    /// reset: the port or its SM has changed so that the SA may have forgotten the port's
    /// subscriptions, or may not answer its outstanding requests.
    pub(crate) fn update(
        &mut self,
        cx: &Context,
        mut on_port: impl FnMut(&PortView, bool),
    ) -> Result {
        let mut result = Ok(());
        for index in 0..self.ports.len() {
            result = self.read_port(cx, index, &mut on_port).and(result);
        }
        if self.is_view_outdated {
            self.publish_view(cx, None)?;
        }
        result
    }

    fn read_port(
        &mut self,
        cx: &Context,
        index: usize,
        on_port: impl FnOnce(&PortView, bool),
    ) -> Result {
        let tracked = &mut self.ports[index];
        let port = &mut tracked.view;
        // The counts are read before the state, so an event in between causes another reading.
        let events = port.events.load(Acquire);
        if events == port.events_seen {
            return Ok(());
        }
        let subnet_events = port.subnet_events.load(Acquire);
        let new = PortState::read(&port.device.registered().ok_or(ENODEV)?, port.number)?;
        let new = Arc::new(new, GFP_KERNEL)?;
        let old = core::mem::replace(&mut port.state, new.clone());
        port.events_seen = events;
        self.is_view_outdated = true;

        // Adding a port counts as two events. A port that becomes active later has a real event for
        // that, which has to find the flag still clear.
        if events <= 2 && new.active {
            port.was_active.store(true, Relaxed);
        }
        if port.transport == Transport::Roce {
            for gid in old.gids.iter().filter(|gid| !new.gids.contains(gid)) {
                port.invalidations.gid_changed(gid, cx.cache.stamp());
                report_lost_address(cx, *gid);
            }
        }
        self.changes_everything |= port.transport == Transport::InfiniBand
            || (old.active, old.interface) != (new.active, new.interface);
        // The event has stamped this too, but a fetch may since have chosen a port by the old view.
        if (old.active, &old.gids, &old.pkeys) != (new.active, &new.gids, &new.pkeys) {
            cx.cache.invalidate_port_choices(port.transport);
        }
        let seen_before = core::mem::replace(&mut tracked.subnet_events_seen, subnet_events);
        let sa_differs = (old.active, old.sa) != (new.active, new.sa);
        on_port(port, seen_before != subnet_events || sa_differs);
        Ok(())
    }

    fn publish_view(&mut self, cx: &Context, added: Option<&Arc<Netns>>) -> Result {
        let old = cx.cache.view();
        let ports = self.ports.iter().map(|port| &port.view);
        cx.cache
            .replace_view(View::new(ports, Iterator::chain(old.namespaces(), added))?);
        self.is_view_outdated = false;
        if core::mem::take(&mut self.changes_everything) {
            cx.report_everything();
        } else {
            // A new address can only help watches that have no path, and those walk on any change.
            cx.report(Changed::dest(Gid::ZERO));
        }
        Ok(())
    }
}

/// Tells the namespaces that have used an address, and no others, that a RoCE port has lost it.
fn report_lost_address(cx: &Context, address: Gid) {
    let prefix = Prefix {
        start: address,
        bits: 128,
    };
    for netns in cx.cache.view().namespaces() {
        if netns.dependencies.lock().has_any_in(&prefix, now_ms()) {
            cx.request_sweep(&netns.store);
            cx.report_in(netns, None);
        }
    }
}
