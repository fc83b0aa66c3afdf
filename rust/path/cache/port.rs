// SPDX-License-Identifier: GPL-2.0

//! One port of an RDMA device, and what has been learnt about the port's SA.

use super::stamps::{self, PortInvalidations};
use crate::{
    bindings,
    events::{Audience, Event, EventKind, EventPort},
    os::net::NetId,
    proto::path::key::Hints,
    rdma::{Device, Gid, PathRecord, Transport},
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

/// Whether a port receives the SA's notices.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(crate) enum Subscription {
    /// The port has no SA.
    None = bindings::FERRY_SUBSCRIPTION_NONE,
    Pending = bindings::FERRY_SUBSCRIPTION_PENDING,
    Active = bindings::FERRY_SUBSCRIPTION_ACTIVE,
    /// Another MAD agent receives the port's Reports.
    Taken = bindings::FERRY_SUBSCRIPTION_TAKEN,
    Unwanted = bindings::FERRY_SUBSCRIPTION_UNWANTED,
}

/// Facts about a port's SA, as bits of one word.
#[derive(Clone, Copy)]
pub(crate) enum SaFlag {
    /// The SA has said that it has no QoS policy. Until it has said either, neither flag is set.
    QosOff = 1,
    QosOn = 2,
    /// The SA has not replied for `SaSilence::SILENT_AFTER_MS`.
    Silent = 4,
    /// The SA has not replied for `SaSilence::AWAY_AFTER_MS`, by when a stock ULP would give up.
    Away = 8,
    /// The SA has replied since the SM last set the port up, so that SM's first sweep is over.
    HasReplied = 16,
    /// The SA copies this field of a request into its answer.
    EchoesServiceId = 32,
    EchoesQosClass = 64,
    EchoesTrafficClass = 128,
}

/// There is one for each port of each device. Views share it, and any context may read it.
///
/// The port's GIDs, P_Keys and state are not here, but in each [`PortView`](super::PortView).
pub(crate) struct Port {
    pub(crate) device: Device,
    pub(crate) number: u32,
    pub(crate) transport: Transport,
    /// The device's namespace.
    pub(crate) net: NetId,
    /// Names the port in cache keys. A device that is removed and added again gets new numbers.
    pub(crate) serial: u32,
    pub(in crate::path) device_serial: u32,
    pub(in crate::path) invalidations: PortInvalidations,
    /// Counts the port's events. A view is behind if it was made at a lower count.
    pub(in crate::path) events: Atomic<u32>,
    /// Counts those events after which the SM may have forgotten the port.
    pub(in crate::path) subnet_events: Atomic<u32>,
    /// Until the port has once been active, its events are only the SM setting it up.
    pub(in crate::path) was_active: Atomic<bool>,
    pub(in crate::path) removed: Atomic<bool>,
    /// The only LID from which the port accepts the SA's Reports.
    pub(in crate::path) sm_lid: Atomic<u32>,
    /// A set of [`SaFlag`]s. This and the next field are written only under the engine's mutex.
    sa_flags: Atomic<u32>,
    subscription: Atomic<u32>,
}

impl Port {
    /// The ports of a device that has been added in the namespace `net`.
    pub(in crate::path) fn all_of(device: &Device, net: NetId) -> Result<KVec<Arc<Self>>> {
        // The module's serial numbers are too wide for a key, and run too fast to be cut short.
        static LAST: Atomic<u32> = Atomic::new(0);
        let next_serial = || LAST.fetch_add(1, Relaxed).wrapping_add(1);

        let device_serial = next_serial();
        let mut ports = KVec::new();
        for number in device.ports() {
            let Some(transport) = device.transport(number) else {
                continue;
            };
            // An SA sends notices about every port of its subnet, so more slots avoid collisions.
            let (event_slots, flush_slots) = match transport {
                Transport::InfiniBand => (4096, 4096),
                Transport::Roce | Transport::Iwarp => (256, 1),
            };
            let port = Self {
                device: device.clone(),
                number,
                transport,
                net,
                serial: next_serial(),
                device_serial,
                invalidations: PortInvalidations::new(
                    stamps::new_table(event_slots)?,
                    stamps::new_table(flush_slots)?,
                ),
                // The first view of the port is made at 0, and so has to be read from the device.
                events: Atomic::new(1),
                subnet_events: Atomic::new(0),
                was_active: Atomic::new(false),
                removed: Atomic::new(false),
                sm_lid: Atomic::new(0),
                sa_flags: Atomic::new(0),
                subscription: Atomic::new(Subscription::None as u32),
            };
            ports.push(Arc::new(port, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(ports)
    }

    pub(crate) fn is_visible_in(&self, net: NetId) -> bool {
        self.net == net || self.device.is_shared()
    }

    pub(in crate::path) fn has(&self, flag: SaFlag) -> bool {
        self.sa_flags.load(Relaxed) & flag as u32 != 0
    }

    /// Sets or clears a flag, and returns whether that is a change.
    pub(in crate::path) fn assign(&self, flag: SaFlag, is_set: bool) -> bool {
        let flags = self.sa_flags.load(Relaxed);
        let is_change = self.has(flag) != is_set;
        if is_change {
            self.sa_flags.store(flags ^ flag as u32, Relaxed);
        }
        is_change
    }

    /// Whether the SA has a QoS policy, once the SA has said.
    pub(crate) fn qos(&self) -> Option<bool> {
        (self.has(SaFlag::QosOn) || self.has(SaFlag::QosOff)).then(|| self.has(SaFlag::QosOn))
    }

    pub(crate) fn is_sa_silent(&self) -> bool {
        self.has(SaFlag::Silent)
    }

    pub(crate) fn subscription(&self) -> Subscription {
        use Subscription::{Active, Pending, Taken, Unwanted};
        let code = self.subscription.load(Relaxed);
        [Pending, Active, Taken, Unwanted]
            .into_iter()
            .find(|&subscription| subscription as u32 == code)
            .unwrap_or(Subscription::None)
    }

    pub(in crate::path) fn set_subscription(&self, subscription: Subscription) {
        self.subscription.store(subscription as u32, Relaxed);
    }

    /// Learns from the SA's `record` which of the request's `hints` the SA copies into its answers,
    /// and takes those out. Without QoS, queries with different hints share the cached record.
    pub(in crate::path) fn strip_echoed_hints(&self, hints: &Hints, record: &mut PathRecord) {
        use SaFlag::{EchoesQosClass, EchoesServiceId, EchoesTrafficClass};
        let is_echoed = |flag, asked: Option<u64>, answered: u64| {
            // A field that was asked as 0 proves nothing either way.
            let Some(asked) = asked.filter(|&asked| asked != 0) else {
                return false;
            };
            self.assign(flag, asked == answered);
            asked == answered
        };
        // The cache does not keep a record's service ID, so there is nothing to take out.
        is_echoed(EchoesServiceId, hints.service_id, record.service_id());
        let class = hints.qos_class.map(u64::from);
        if is_echoed(EchoesQosClass, class, record.qos_class().into()) {
            record.set_qos_class(0);
        }
        let class = hints.traffic_class.map(u64::from);
        if is_echoed(EchoesTrafficClass, class, record.traffic_class.into()) {
            record.traffic_class = 0;
        }
    }

    /// Puts into a cached `record` those of a query's `hints` that the SA would have copied.
    #[inline(always)]
    pub(super) fn echo_hints(&self, hints: &Hints, record: &mut PathRecord) {
        if let Some(id) = hints
            .service_id
            .filter(|_| self.has(SaFlag::EchoesServiceId))
        {
            record.set_service_id(id);
        }
        if let Some(class) = hints.qos_class.filter(|_| self.has(SaFlag::EchoesQosClass)) {
            record.set_qos_class(class);
        }
        if let Some(class) = hints
            .traffic_class
            .filter(|_| self.has(SaFlag::EchoesTrafficClass))
        {
            record.traffic_class = class;
        }
    }

    /// An event about the port, for every namespace that can see the port.
    pub(in crate::path) fn event(&self, kind: EventKind) -> Event {
        let mut event = Event::in_net(kind, self.net);
        event.port = Some(EventPort {
            device: self.device.name(),
            number: self.number,
        });
        if self.device.is_shared() {
            event.audience = Audience::All;
        }
        event
    }

    /// An event about a remote GID. Only the device's own namespace may learn of its peers.
    pub(in crate::path) fn event_about(&self, kind: EventKind, gid: Gid) -> Event {
        Event {
            audience: Audience::Net(self.net),
            gid: Some(gid),
            ..self.event(kind)
        }
    }
}
