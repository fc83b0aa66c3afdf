// SPDX-License-Identifier: GPL-2.0

//! A port, and what its events and its SA's notices do to the cache.

use super::{new_marks, Event, EventKind, Hints, Mark, Service};
use crate::{
    bindings,
    os::{net::NetId, once::ReadOnce, time::now_ms, word::Word, work::Kick},
    proto::path::{
        ledger::PortLedger,
        routes::Prefix,
        sa::{self, Mad, Notice},
    },
    rdma::{
        client::{Client, PortEvent, Tenant},
        mad::ReportHandler,
        Device, Gid, PathRecord, Wire,
    },
    stats,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc,
    },
};

/// Whether a port receives the SA's notices.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Subscription {
    None = bindings::FERRY_SUBSCRIPTION_NONE,
    Pending = bindings::FERRY_SUBSCRIPTION_PENDING,
    Active = bindings::FERRY_SUBSCRIPTION_ACTIVE,
    Taken = bindings::FERRY_SUBSCRIPTION_TAKEN,
    Unwanted = bindings::FERRY_SUBSCRIPTION_UNWANTED,
}

impl Subscription {
    pub(super) fn may_be_known_to_sa(self) -> bool {
        matches!(self, Self::Pending | Self::Active)
    }
}

/// What has been learnt of a port's SA.
#[derive(Clone, Copy)]
pub(super) enum Trait {
    QosOff = 1,
    QosOn = 2,
    Silent = 4,
    EchoesServiceId = 8,
    EchoesQosClass = 16,
    EchoesTrafficClass = 32,
    /// It has been silent for longer than a stock ULP would wait.
    Away = 64,
    /// It has answered since the SM last set the port up, so that SM's first sweep is over.
    Heard = 128,
}

pub(crate) struct Port {
    pub(crate) device: Device,
    pub(crate) number: u32,
    pub(crate) wire: Wire,
    /// The device's namespace.
    pub(crate) home: NetId,
    pub(crate) serial: u32,
    pub(super) device_serial: u32,
    pub(super) ledger: PortLedger<Word, KVVec<Mark>>,
    /// Counts its events.
    pub(super) changes: Atomic<u32>,
    /// Counts the events after which the SM may have forgotten it.
    pub(super) subnet_changes: Atomic<u32>,
    /// Until it has been, its events are only the SM setting it up.
    pub(super) was_active: Atomic<bool>,
    pub(super) removed: Atomic<bool>,
    pub(super) sm_lid: Atomic<u32>,
    /// Only the engine writes these two.
    traits: Atomic<u32>,
    subscription: Atomic<u32>,
}

impl Port {
    fn new(
        device: &Device,
        device_serial: u32,
        number: u32,
        wire: Wire,
        home: NetId,
    ) -> Result<Arc<Self>> {
        let marks = new_marks(match wire {
            Wire::InfiniBand => 4096,
            Wire::Roce | Wire::Iwarp => 256,
        })?;
        let this = Self {
            device: device.clone(),
            number,
            wire,
            home,
            serial: short_serial(),
            device_serial,
            ledger: PortLedger::new(marks),
            changes: Atomic::new(1),
            subnet_changes: Atomic::new(0),
            was_active: Atomic::new(false),
            removed: Atomic::new(false),
            sm_lid: Atomic::new(0),
            traits: Atomic::new(0),
            subscription: Atomic::new(Subscription::None as u32),
        };
        Ok(Arc::new(this, GFP_KERNEL)?)
    }

    #[inline]
    pub(crate) fn is_visible_in(&self, net: NetId) -> bool {
        self.home == net || self.device.is_shared()
    }

    #[inline]
    pub(super) fn has(&self, it: Trait) -> bool {
        self.traits.read_once() & it as u32 != 0
    }

    /// Returns whether that is a change.
    pub(super) fn learn(&self, it: Trait, holds: bool) -> bool {
        let changed = self.has(it) != holds;
        if changed {
            self.traits
                .store(self.traits.load(Relaxed) ^ it as u32, Relaxed);
        }
        changed
    }

    /// Whether the SA has a QoS policy, once it has said.
    pub(crate) fn qos(&self) -> Option<bool> {
        (self.has(Trait::QosOn) || self.has(Trait::QosOff)).then(|| self.has(Trait::QosOn))
    }

    pub(crate) fn is_silent(&self) -> bool {
        self.has(Trait::Silent)
    }

    pub(crate) fn subscription(&self) -> Subscription {
        let code = self.subscription.load(Relaxed);
        let known = [
            Subscription::Pending,
            Subscription::Active,
            Subscription::Taken,
            Subscription::Unwanted,
        ];
        known
            .into_iter()
            .find(|&it| it as u32 == code)
            .unwrap_or(Subscription::None)
    }

    pub(super) fn set_subscription(&self, subscription: Subscription) {
        self.subscription.store(subscription as u32, Relaxed);
    }

    /// Learns from `record` which of `hints` the SA copies into its answers, and takes them out.
    pub(super) fn strip_echo(&self, hints: &Hints, record: &mut PathRecord) {
        let learn = |it, asked: Option<u64>, answered: u64| {
            let echoed = asked
                .filter(|&asked| asked != 0)
                .map(|asked| asked == answered);
            echoed.inspect(|&echoed| _ = self.learn(it, echoed)) == Some(true)
        };
        learn(
            Trait::EchoesServiceId,
            hints.service_id,
            record.service_id(),
        );
        if learn(
            Trait::EchoesQosClass,
            hints.qos_class.map(u64::from),
            record.qos_class().into(),
        ) {
            record.set_qos_class(0);
        }
        let class = hints.traffic_class.map(u64::from);
        if learn(
            Trait::EchoesTrafficClass,
            class,
            record.traffic_class.into(),
        ) {
            record.traffic_class = 0;
        }
    }

    /// Puts into `record` what the SA would copy from `hints`.
    #[inline(always)]
    pub(super) fn echo(&self, hints: &Hints, record: &mut PathRecord) {
        if let Some(id) = hints
            .service_id
            .filter(|_| self.has(Trait::EchoesServiceId))
        {
            record.set_service_id(id);
        }
        if let Some(class) = hints.qos_class.filter(|_| self.has(Trait::EchoesQosClass)) {
            record.set_qos_class(class);
        }
        if let Some(class) = hints
            .traffic_class
            .filter(|_| self.has(Trait::EchoesTrafficClass))
        {
            record.traffic_class = class;
        }
    }
}

/// Serial numbers of devices and ports have to fit a key.
fn short_serial() -> u32 {
    static LAST: Atomic<u32> = Atomic::new(0);
    LAST.fetch_add(1, Relaxed).wrapping_add(1)
}

impl Service {
    /// Voids the answers that depend on which ports there are, and on what they have.
    pub(super) fn ports_changed(&self, wire: Wire) {
        self.readable.0.ports_changed.raise(self.stamp());
        if wire == Wire::InfiniBand {
            self.readable.0.subnets_changed.raise(self.stamp());
        }
    }

    /// Follows the mark for an address that a RoCE port no longer has.
    pub(super) fn address_lost(self: &Arc<Self>, start: Gid) {
        for realm in self.view().realms() {
            if realm
                .interests
                .lock()
                .has_any_in(&Prefix { start, bits: 128 }, now_ms())
            {
                self.litter(&realm.store);
                self.spread_news_in(realm, None);
            }
        }
    }
}

/// The ports of one device.
struct Adapter {
    service: Arc<Service>,
    ports: KVec<Arc<Port>>,
}

impl Client for Service {
    fn add(self: Arc<Self>, device: &Device, home: NetId) -> Result<KBox<dyn Tenant>> {
        let (mut ports, serial) = (KVec::new(), short_serial());
        for number in device.ports() {
            if let Some(wire) = device.wire(number) {
                ports.push(Port::new(device, serial, number, wire, home)?, GFP_KERNEL)?;
            }
        }
        let adapter = KBox::new(
            Adapter {
                service: self,
                ports,
            },
            GFP_KERNEL,
        )?;
        adapter
            .service
            .with_engine(|engine| engine.add_ports(&adapter.ports))?;
        Ok(adapter)
    }
}

impl Tenant for Adapter {
    fn start(&self) {
        for port in &self.ports {
            // Whatever happened before now was not announced.
            port.changes.fetch_add(1, Full);
        }
        self.service
            .with_engine(|engine| engine.follow_ports(&self.service));
        // Only now, so that whoever hears of a port finds it in the view.
        for port in &self.ports {
            self.service.publish(Event::at(EventKind::PortAdded, port));
        }
    }

    fn port_event(&self, number: u32, event: PortEvent) {
        let Some(port) = self.ports.iter().find(|port| port.number == number) else {
            return;
        };
        let (service, on_subnet) = (&self.service, port.wire == Wire::InfiniBand);
        let stamp = service.stamp();
        let was_active = port.was_active.load(Relaxed);
        match event {
            // RoCE GIDs come and go with every address, so the engine works out which has.
            PortEvent::GidChanged if !on_subnet => {}
            _ if !was_active => port.ledger.flush(stamp),
            PortEvent::SmChanged | PortEvent::Reregister => port.ledger.doubt(stamp),
            _ => port.ledger.change(stamp),
        }
        if event == PortEvent::Active {
            port.was_active.store(true, Relaxed);
        }
        if !matches!(
            event,
            PortEvent::SmChanged | PortEvent::Reregister | PortEvent::LidChanged
        ) {
            service.ports_changed(port.wire);
        }
        if !matches!(event, PortEvent::GidChanged | PortEvent::PkeyChanged) {
            port.subnet_changes.fetch_add(1, Full);
        }
        port.changes.fetch_add(1, Full);
        match event {
            _ if on_subnet => service.invalidated(),
            PortEvent::GidChanged => service.kick(),
            _ => service.addresses_invalidated(),
        }
        service.publish(Event::at(event.into(), port));
    }

    fn renamed(&self) {
        for port in &self.ports {
            self.service
                .publish(Event::at(EventKind::PortRenamed, port));
        }
    }

    fn remove(&self) {
        let service = &self.service;
        service.with_engine(|engine| engine.remove_ports(service, &self.ports));
        for port in &self.ports {
            service.end_memberships(port);
            service.publish(Event::at(EventKind::PortRemoved, port));
        }
    }
}

/// Takes the Reports of one port.
pub(super) struct Notices {
    pub(super) service: Arc<Service>,
    pub(super) port: Arc<Port>,
}

impl ReportHandler for Notices {
    fn report(&self, lid: u16, mad: &Mad) -> Option<Mad> {
        let Self { service, port } = self;
        if u32::from(lid) != port.sm_lid.load(Relaxed) {
            return None;
        }
        if let Some(notice) = Notice::of(mad) {
            if notice.is_about_port() {
                port.ledger.change_at(&notice.gid, service.stamp());
                service.litter(&service.store);
                service.spread_news_at(port.serial, notice.gid);
            }
            stats::SA_NOTICES.inc();
            service.publish(Event {
                trap: Some(notice.trap),
                ..Event::at_gid(EventKind::Notice, port, notice.gid)
            });
        }
        Some(sa::report_response(mad))
    }
}
