// SPDX-License-Identifier: GPL-2.0

//! Keeping the stations and the view in step with ports and namespaces.

use super::{
    flights::{Flight, Stage},
    station::Station,
    Engine,
};
use crate::{
    os::net::NetId,
    path::{news::NewsSubject, port::Port, realm::Realm, view::View, PortView, Service},
    proto::path::key::Key,
    rdma::{port::PortState, Gid, Wire},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Relaxed, Release},
        Arc,
    },
};

impl Engine {
    fn publish_view(&mut self, service: &Arc<Service>, new_realm: Option<&Arc<Realm>>) -> Result {
        let old = service.view();
        let ports = self.stations.iter().map(|station| &station.port);
        let view = View::of(ports, Iterator::chain(old.realms(), new_realm))?;
        service.readable.0.view.replace(view);
        self.view_is_old = false;
        match core::mem::take(&mut self.ports_have_news) {
            true => service.spread_news(),
            // A new address can only help those that have failed, who walk on any news.
            false => service.spread_news_of(NewsSubject::destination(Gid::ZERO)),
        }
        Ok(())
    }

    pub(in crate::path) fn add_ports(&mut self, ports: &[Arc<Port>]) -> Result {
        let state = Arc::new(PortState::default(), GFP_KERNEL)?;
        self.stations.reserve(ports.len(), GFP_KERNEL)?;
        for port in ports {
            let port = PortView {
                port: port.clone(),
                state: state.clone(),
                changes: 0,
            };
            // Dumps go by serial numbers.
            let position = self
                .stations
                .partition_point(|it| it.port.serial < port.serial);
            self.stations
                .insert_within_capacity(position, Station::new(port))?;
        }
        (self.view_is_old, self.ports_have_news) = (true, true);
        Ok(())
    }

    pub(in crate::path) fn remove_ports(&mut self, service: &Arc<Service>, ports: &[Arc<Port>]) {
        ports
            .iter()
            .for_each(|port| port.removed.store(true, Release));
        service.ports_changed(Wire::InfiniBand);
        self.stations
            .retain(|station| !station.port.removed.load(Relaxed));
        (self.view_is_old, self.ports_have_news) = (true, true);
        self.follow_ports(service);
        for port in ports {
            self.recall_flights(port.serial);
            self.recall_probes(port.serial);
        }
        service.invalidated();
    }

    /// Has the flights that a station has lost start again.
    fn recall_flights(&mut self, serial: u32) {
        let is_lost = |key: &Key, flight: &Flight| {
            key.sa_port() == Some(serial) && matches!(flight.stage, Stage::Queued | Stage::Sent)
        };
        self.each_flight(is_lost, Self::restart);
    }

    /// Reads the ports that have had events.
    pub(in crate::path) fn follow_ports(&mut self, service: &Arc<Service>) {
        for index in 0..self.stations.len() {
            if self.follow_port(service, index).is_err() {
                self.retry_soon();
            }
        }
        if self.view_is_old && self.publish_view(service, None).is_err() {
            self.retry_soon();
        }
    }

    /// Whether a port has changed since the view was published.
    pub(in crate::path) fn is_behind(&self) -> bool {
        self.view_is_old || !self.stations.iter().all(|it| it.port.is_settled())
    }

    fn follow_port(&mut self, service: &Arc<Service>, index: usize) -> Result {
        let station = &mut self.stations[index];
        let port = station.port.port.clone();
        let changes = port.changes.load(Acquire);
        if changes == station.port.changes {
            return Ok(());
        }
        let subnet_changes = port.subnet_changes.load(Acquire);
        let state = PortState::read(&port.device.registered().ok_or(ENODEV)?, port.number)?;
        let state = Arc::new(state, GFP_KERNEL)?;
        let old = core::mem::replace(&mut station.port.state, state.clone());
        station.port.changes = changes;
        self.view_is_old = true;

        // Two changes are counted as a port is added. After those, its event has to say so.
        if changes <= 2 && state.active {
            port.was_active.store(true, Relaxed);
        }
        if port.wire == Wire::Roce {
            for gid in old.gids.iter().filter(|gid| !state.gids.contains(gid)) {
                port.ledger.change_at(gid, service.stamp());
                service.address_lost(*gid);
            }
        }
        self.ports_have_news |= port.wire == Wire::InfiniBand
            || (old.active, old.interface) != (state.active, state.interface);
        // A probe may have judged by the old state since the event.
        if (old.active, &old.gids, &old.pkeys) != (state.active, &state.gids, &state.pkeys) {
            service.ports_changed(port.wire);
        }
        let is_new_subnet =
            core::mem::replace(&mut station.subnet_changes, subnet_changes) != subnet_changes;
        if port.wire == Wire::InfiniBand
            && (is_new_subnet || (old.active, old.sa) != (state.active, state.sa))
        {
            station.hang_up(service);
            self.recall_flights(port.serial);
        }
        Ok(())
    }

    /// The namespace must be alive.
    pub(in crate::path) fn ensure_realm(
        &mut self,
        service: &Arc<Service>,
        net: u64,
    ) -> Result<Arc<Realm>> {
        if let Some(realm) = service.view().realm(NetId(net)) {
            return Ok(realm.clone());
        }
        let realm = Realm::new(NetId(net), &service.readable.0.cache)?;
        self.publish_view(service, Some(&realm))?;
        Ok(realm)
    }

    /// No question can be waiting in it, since each holds its namespace.
    pub(in crate::path) fn remove_realm(&mut self, realm: &Realm) {
        realm.removed.store(true, Release);
        self.view_is_old = true;
    }

    /// Precedes the unloading of the module.
    pub(in crate::path) fn unsubscribe(&mut self) {
        self.stations
            .iter_mut()
            .for_each(|station| station.is_leaving = true);
    }
}
