// SPDX-License-Identifier: GPL-2.0

//! The log of events for the admin, which `ferry monitor` shows.
//!
//! The path service and the message service publish events, in any context. The netlink family's
//! work item is the only reader, and sends each event to the sockets that listen.

use crate::{
    account::{Account, Claim, Resource},
    bindings,
    os::{net::NetId, trace_path as trace},
    proto::msg::{self, hello::Identity},
    rdma::{client::PortEvent, DeviceName, Gid, Waker},
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{atomic::Relaxed, Arc, SpinLockIrq},
};

/// The most events of the initial namespace that may wait to be sent. All other namespaces share a
/// second quota of this size.
const BACKLOG: usize = 1024;
const RING_LEN: usize = 2 * BACKLOG;

/// Declares [`EventKind`], with each kind's netlink code and its label in the tracepoint.
macro_rules! kinds {
    ($($kind:ident = $code:ident $label:literal,)*) => {
        #[derive(Clone, Copy, PartialEq)]
        #[repr(u32)]
        pub(crate) enum EventKind { $($kind = bindings::$code),* }

        impl EventKind {
            fn label(self) -> &'static CStr {
                match self { $(Self::$kind => $label),* }
            }
        }
    };
}

kinds! {
    PortAdded = FERRY_EVENT_PORT_ADDED c"port-added",
    PortRemoved = FERRY_EVENT_PORT_REMOVED c"port-removed",
    PortActive = FERRY_EVENT_PORT_ACTIVE c"port-active",
    PortDown = FERRY_EVENT_PORT_DOWN c"port-down",
    LidChanged = FERRY_EVENT_LID_CHANGED c"lid-changed",
    GidChanged = FERRY_EVENT_GID_CHANGED c"gid-changed",
    PkeyChanged = FERRY_EVENT_PKEY_CHANGED c"pkey-changed",
    SmChanged = FERRY_EVENT_SM_CHANGED c"sm-changed",
    Reregister = FERRY_EVENT_REREGISTER c"reregister",
    Notice = FERRY_EVENT_NOTICE c"notice",
    SaSilent = FERRY_EVENT_SA_SILENT c"sa-silent",
    SaAnswering = FERRY_EVENT_SA_ANSWERING c"sa-answering",
    ResolverAttached = FERRY_EVENT_RESOLVER_ATTACHED c"resolver-attached",
    ResolverDetached = FERRY_EVENT_RESOLVER_DETACHED c"resolver-detached",
    PathChanged = FERRY_EVENT_PATH_CHANGED c"path-changed",
    PathFailed = FERRY_EVENT_PATH_FAILED c"path-failed",
    Flushed = FERRY_EVENT_FLUSHED c"flushed",
    PeerJoined = FERRY_EVENT_PEER_JOINED c"peer-joined",
    PeerLeft = FERRY_EVENT_PEER_LEFT c"peer-left",
    PeerDied = FERRY_EVENT_PEER_DIED c"peer-died",
    PeerRestarted = FERRY_EVENT_PEER_RESTARTED c"peer-restarted",
    PeerReturned = FERRY_EVENT_PEER_RETURNED c"peer-returned",
    LaneUp = FERRY_EVENT_LANE_UP c"lane-up",
    LaneDown = FERRY_EVENT_LANE_DOWN c"lane-down",
    PortRenamed = FERRY_EVENT_PORT_RENAMED c"port-renamed",
}

impl From<PortEvent> for EventKind {
    fn from(event: PortEvent) -> Self {
        match event {
            PortEvent::Active => Self::PortActive,
            PortEvent::Down => Self::PortDown,
            PortEvent::LidChanged => Self::LidChanged,
            PortEvent::GidChanged => Self::GidChanged,
            PortEvent::PkeyChanged => Self::PkeyChanged,
            PortEvent::SmChanged => Self::SmChanged,
            PortEvent::Reregister => Self::Reregister,
        }
    }
}

/// The namespaces to which an event is sent.
#[derive(Clone, Copy)]
pub(crate) enum Audience {
    All,
    Net(NetId),
}

/// The port that an event is about. The port may be gone by the time that the event is sent.
#[derive(Clone, Copy)]
pub(crate) struct EventPort {
    pub(crate) device: DeviceName,
    pub(crate) number: u32,
}

/// The peer that an event of the message service is about.
#[derive(Clone, Copy)]
pub(crate) struct EventPeer {
    pub(crate) identity: Identity,
    /// The name of the local node, or `None` for the namespace's default node.
    pub(crate) seen_by: Option<msg::Name>,
    pub(crate) error: Option<Error>,
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) kind: EventKind,
    pub(crate) audience: Audience,
    pub(crate) port: Option<EventPort>,
    pub(crate) gid: Option<Gid>,
    /// The trap number of one of the SA's notices.
    pub(crate) trap: Option<u16>,
    pub(crate) peer: Option<EventPeer>,
}

impl Event {
    pub(crate) fn in_net(kind: EventKind, net: NetId) -> Self {
        Self {
            kind,
            audience: Audience::Net(net),
            port: None,
            gid: None,
            trap: None,
            peer: None,
        }
    }
}

struct Ring {
    /// Each event holds a claim on its namespace's quota, and the quotas add up to the ring's size.
    events: KVVec<Option<(Event, Claim)>>,
    /// The number of events that have been put in. It wraps.
    head: usize,
    /// The number of events that have been taken out. It wraps.
    tail: usize,
    /// Wakes the reader. While there is no reader, events are only traced.
    reader: Option<Waker>,
}

/// The events that wait to be sent. The module has one log, which the two services and the
/// [`EventReader`] share. Its lock disables interrupts.
#[pin_data]
pub(crate) struct EventLog {
    #[pin]
    ring: SpinLockIrq<Ring>,
}

impl EventLog {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let mut events = KVVec::with_capacity(RING_LEN, GFP_KERNEL)?;
        (0..RING_LEN).try_for_each(|_| events.push(None, GFP_KERNEL))?;
        let ring = Ring {
            events,
            head: 0,
            tail: 0,
            reader: None,
        };
        let init = pin_init!(Self { ring <- new_spinlock_irq!(ring) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Traces an event, and queues it against the quota of `account`. Any context.
    pub(crate) fn publish(&self, event: Event, account: &Arc<Account>) {
        let port = event.port.as_ref();
        let (device, number) = port.map_or((c"", 0), |port| (port.device.as_cstr(), port.number));
        let gid = event.gid.unwrap_or_default();
        trace::event(device, number, &gid.0, event.kind.label(), Ok(()));

        let ring = &mut *self.ring.lock();
        let Some(reader) = &ring.reader else {
            return;
        };
        reader.as_arc_borrow().wake();
        // The other namespaces draw on one pool, whose size is twice their limit.
        let limit = if account.is_host() {
            BACKLOG
        } else {
            BACKLOG / 2
        };
        match account.claim(Resource::Events, limit as u32) {
            Some(claim) => {
                ring.events[ring.head % RING_LEN] = Some((event, claim));
                ring.head = ring.head.wrapping_add(1);
            }
            None => account.has_lost_event.store(true, Relaxed),
        }
    }

    /// Starts to queue events, each of which wakes `waker`. There can be only one reader at a time.
    pub(crate) fn reader(self: &Arc<Self>, waker: Waker) -> EventReader {
        self.ring.lock().reader = Some(waker);
        EventReader {
            log: self.clone(),
            report_loss_to: None,
        }
    }
}

/// Takes events out of the log. After `None`, call `next` again once the waker has been woken.
pub(crate) struct EventReader {
    log: Arc<EventLog>,
    /// If set, the next event is a notice to these namespaces that events have been dropped.
    report_loss_to: Option<Audience>,
}

impl Iterator for EventReader {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        if let Some(audience) = self.report_loss_to.take() {
            return Some(Event {
                audience,
                trap: Some(bindings::FERRY_TRAP_LOST as u16),
                ..Event::in_net(EventKind::Notice, NetId::initial())
            });
        }
        let ring = &mut *self.log.ring.lock();
        let (event, claim) = ring.events[ring.tail % RING_LEN].take()?;
        ring.tail = ring.tail.wrapping_add(1);
        let account = &claim.account;
        if account.has_lost_event.xchg(false, Relaxed) {
            // Events for all namespaces count against the initial namespace's quota, so any
            // namespace may have missed the lost event.
            self.report_loss_to = Some(if account.is_host() {
                Audience::All
            } else {
                Audience::Net(account.net)
            });
        }
        Some(event)
    }
}

impl Drop for EventReader {
    fn drop(&mut self) {
        // The binding keeps the waker until the lock has been released.
        let _waker = self.log.ring.lock().reader.take();
    }
}
