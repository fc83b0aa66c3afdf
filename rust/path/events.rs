// SPDX-License-Identifier: GPL-2.0

//! One log of events, which each listener reads at its own pace.

use super::{port::Port, serial, Service};
use crate::{
    bindings,
    os::{net::NetId, trace_path as trace},
    proto::msg::{self, hello::Identity},
    rdma::{client::PortEvent, Gid, Name, Waker},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::Arc,
};

/// Events that a listener may be behind.
const BACKLOG: usize = 1024;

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

/// The namespaces that may hear of an event.
#[derive(Clone, Copy)]
pub(crate) enum Audience {
    All,
    Net(NetId),
}

/// The port that an event is about. It may be gone by the time that this is read.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub(crate) name: Name,
    pub(crate) number: u32,
    /// 0 in an event of the message service.
    pub(crate) serial: u32,
}

/// The peer that an event of the message service is about.
#[derive(Clone, Copy)]
pub(crate) struct PeerNote {
    pub(crate) identity: Identity,
    /// The local node, unless it is the default one.
    pub(crate) seen_by: Option<msg::Name>,
    pub(crate) error: Option<Error>,
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) kind: EventKind,
    pub(crate) audience: Audience,
    pub(crate) origin: Option<Origin>,
    pub(crate) gid: Option<Gid>,
    pub(crate) trap: Option<u16>,
    pub(crate) peer: Option<PeerNote>,
}

impl Event {
    pub(crate) fn in_net(kind: EventKind, net: NetId) -> Self {
        Self {
            kind,
            audience: Audience::Net(net),
            origin: None,
            gid: None,
            trap: None,
            peer: None,
        }
    }

    pub(super) fn at(kind: EventKind, port: &Port) -> Self {
        let mut this = Self::in_net(kind, port.home);
        this.origin = Some(Origin {
            name: port.device.name(),
            number: port.number,
            serial: port.serial,
        });
        if port.device.is_shared() {
            this.audience = Audience::All;
        }
        this
    }

    /// An event that names a peer, which is not for every namespace to know.
    pub(super) fn at_gid(kind: EventKind, port: &Port, gid: Gid) -> Self {
        Self {
            audience: Audience::Net(port.home),
            gid: Some(gid),
            ..Self::at(kind, port)
        }
    }
}

pub(super) struct Log {
    ring: KVVec<Option<Event>>,
    /// Events so far.
    count: usize,
    /// Those of them that changed a port.
    port_changes: usize,
    /// Listeners to every event, and to those that change a port.
    listeners: [RBTree<u64, Waker>; 2],
}

impl Log {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            ring: KVVec::from_elem(None, BACKLOG, GFP_KERNEL)?,
            count: 0,
            port_changes: 0,
            listeners: Default::default(),
        })
    }
}

impl EventKind {
    fn changes_port(self) -> bool {
        use EventKind::{GidChanged, PortActive, PortAdded, PortDown, PortRemoved};
        matches!(
            self,
            PortAdded | PortRemoved | PortActive | PortDown | GidChanged
        )
    }
}

/// Which events wake a listener.
#[derive(Clone, Copy)]
enum Interest {
    All,
    Ports,
}

/// A listener that only needs to know that a port has come, gone, or changed its state or GIDs.
pub(crate) struct PortChanges {
    feed: Feed,
    seen: usize,
}

impl PortChanges {
    /// Whether there has been a change since the last call.
    pub(crate) fn take(&mut self) -> bool {
        let count = self.feed.service.log.lock().port_changes;
        core::mem::replace(&mut self.seen, count) != count
    }
}

/// A listener was too far behind, and has missed events.
pub(crate) struct Lost;

/// A listener's place in the log.
pub(crate) struct Feed {
    service: Arc<Service>,
    id: u64,
    interest: Interest,
    read: usize,
}

impl Iterator for Feed {
    type Item = Result<Event, Lost>;

    /// After `None` there is more when the listener has been woken.
    fn next(&mut self) -> Option<Self::Item> {
        let log = self.service.log.lock();
        match log.count.wrapping_sub(self.read) {
            0 => None,
            1..=BACKLOG => {
                let event = log.ring[self.read % BACKLOG];
                self.read = self.read.wrapping_add(1);
                event.map(Ok)
            }
            _ => {
                self.read = log.count;
                Some(Err(Lost))
            }
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let _listener =
            self.service.log.lock().listeners[self.interest as usize].remove_node(&self.id);
    }
}

impl Service {
    /// Any context.
    pub(crate) fn publish(&self, event: Event) {
        let origin = event.origin.as_ref();
        let (device, port) = origin.map_or((c"", 0), |it| (it.name.as_cstr(), it.number));
        trace::event(
            device,
            port,
            &event.gid.unwrap_or_default().0,
            event.kind.label(),
            Ok(()),
        );

        let mut log = self.log.lock();
        let count = log.count;
        log.ring[count % BACKLOG] = Some(event);
        log.count = count.wrapping_add(1);
        let [of_all, of_ports] = &log.listeners;
        let wake = |waker: &Waker| waker.as_arc_borrow().wake();
        of_all.values().for_each(wake);
        if event.kind.changes_port() {
            of_ports.values().for_each(wake);
            log.port_changes = log.port_changes.wrapping_add(1);
        }
    }

    /// Has `waker` woken for each event from now on, until the result is dropped.
    pub(crate) fn feed(self: &Arc<Self>, waker: Waker) -> Result<Feed> {
        self.subscribe(Interest::All, waker)
    }

    /// As [`Self::feed`], for a listener that need not be woken for the events of every peer.
    pub(crate) fn follow_ports(self: &Arc<Self>, waker: Waker) -> Result<PortChanges> {
        let feed = self.subscribe(Interest::Ports, waker)?;
        let seen = self.log.lock().port_changes;
        Ok(PortChanges { feed, seen })
    }

    fn subscribe(self: &Arc<Self>, interest: Interest, waker: Waker) -> Result<Feed> {
        let id = serial();
        let listener = RBTreeNode::new(id, waker, GFP_KERNEL)?;
        let mut log = self.log.lock();
        log.listeners[interest as usize].insert(listener);
        Ok(Feed {
            service: self.clone(),
            id,
            interest,
            read: log.count,
        })
    }
}
