// SPDX-License-Identifier: GPL-2.0

//! Events, and who hears of them: the admin of all, ULPs of notices, and nodes of their ports.

use super::{port::Port, serial, Service};
use crate::{
    account::{Claim, Resource},
    bindings,
    os::{net::NetId, trace_path as trace, work::Kick},
    proto::msg::{self, hello::Identity},
    rdma::{client::PortEvent, Gid, Name, Waker},
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{atomic::Relaxed, rcu, Arc},
};

/// Notices that a ULP may be behind, and the host's events that may wait to be sent. As many again
/// are shared by the other namespaces.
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

/// What the SA has reported on the port with this serial number.
#[derive(Clone, Copy)]
pub(super) struct Report {
    pub(super) port: u32,
    pub(super) trap: u16,
    pub(super) gid: Gid,
}

/// Who is woken by what.
#[derive(Clone, Copy)]
enum Interest {
    /// Every event. There is one such listener, which takes them out of the outbox.
    All,
    Notices,
    Ports,
}

pub(super) struct Log {
    /// A ring of events for the admin. The claims keep it from overflowing.
    outbox: KVVec<Option<(Event, Claim)>>,
    queued: usize,
    sent: usize,
    /// A ring that each ULP reads at its own pace. No namespace can fill it.
    notices: KVVec<Option<Report>>,
    notice_count: usize,
    /// Counts the events that bear on a node's ports.
    port_changes: usize,
    /// By their [`Interest`].
    listeners: [RBTree<u64, Waker>; 3],
}

impl Log {
    pub(super) fn new() -> Result<Self> {
        let mut outbox = KVVec::with_capacity(2 * BACKLOG, GFP_KERNEL)?;
        (0..2 * BACKLOG).try_for_each(|_| outbox.push(None, GFP_KERNEL))?;
        Ok(Self {
            outbox,
            queued: 0,
            sent: 0,
            notices: KVVec::from_elem(None, BACKLOG, GFP_KERNEL)?,
            notice_count: 0,
            port_changes: 0,
            listeners: Default::default(),
        })
    }

    /// Returns whether there is anyone to wake.
    fn wake(&self, interest: Interest) -> bool {
        let listeners = &self.listeners[interest as usize];
        listeners
            .values()
            .for_each(|waker| waker.as_arc_borrow().wake());
        !listeners.is_empty()
    }
}

/// Keeps a waker among the listeners.
struct Listener {
    service: Arc<Service>,
    id: u64,
    interest: Interest,
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _waker =
            self.service.log.lock().listeners[self.interest as usize].remove_node(&self.id);
    }
}

/// A listener that only needs to know that a port has come, gone, or changed its state, GIDs or name.
pub(crate) struct PortChanges {
    listener: Listener,
    seen: usize,
}

impl PortChanges {
    /// Whether there has been a change since the last call.
    pub(crate) fn take(&mut self) -> bool {
        let count = self.listener.service.log.lock().port_changes;
        core::mem::replace(&mut self.seen, count) != count
    }
}

/// A listener was too far behind, and has missed notices.
pub(crate) struct Lost;

/// A ULP's place among the notices. After `None` there is more when it has been woken.
pub(super) struct Feed {
    listener: Listener,
    read: usize,
}

impl Iterator for Feed {
    type Item = Result<Report, Lost>;

    fn next(&mut self) -> Option<Self::Item> {
        let log = self.listener.service.log.lock();
        match log.notice_count.wrapping_sub(self.read) {
            0 => None,
            1..=BACKLOG => {
                let report = log.notices[self.read % BACKLOG];
                self.read = self.read.wrapping_add(1);
                report.map(Ok)
            }
            _ => {
                self.read = log.notice_count;
                Some(Err(Lost))
            }
        }
    }
}

/// The events that have yet to be sent to the admin. After `None` there is more when it is woken.
pub(crate) struct Outbox {
    listener: Listener,
    /// Whom to tell next that events have been dropped.
    has_lost: Option<Audience>,
}

impl Iterator for Outbox {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        if let Some(audience) = self.has_lost.take() {
            let trap = Some(bindings::FERRY_TRAP_LOST as u16);
            return Some(Event {
                audience,
                trap,
                ..Event::in_net(EventKind::Notice, NetId::initial())
            });
        }
        let log = &mut *self.listener.service.log.lock();
        let (event, claim) = log.outbox[log.sent % (2 * BACKLOG)].take()?;
        log.sent = log.sent.wrapping_add(1);
        let account = &claim.account;
        if account.has_lost_event.xchg(false, Relaxed) {
            self.has_lost = Some(if account.is_host() {
                Audience::All
            } else {
                Audience::Net(account.net)
            });
        }
        Some(event)
    }
}

impl Service {
    /// Any context.
    pub(crate) fn publish(&self, event: Event) {
        use EventKind::*;
        let origin = event.origin.as_ref();
        let (device, port) = origin.map_or((c"", 0), |it| (it.name.as_cstr(), it.number));
        trace::event(
            device,
            port,
            &event.gid.unwrap_or_default().0,
            event.kind.label(),
            Ok(()),
        );
        let guard = rcu::read_lock();
        let account = match event.audience {
            Audience::All => &self.readable.0.root.account,
            Audience::Net(net) => self.account_in(self.readable.0.view.read(&guard), net),
        };
        let log = &mut *self.log.lock();
        match (event.kind, origin.zip(event.trap.zip(event.gid))) {
            (Notice, Some((origin, (trap, gid)))) => {
                log.notices[log.notice_count % BACKLOG] = Some(Report {
                    port: origin.serial,
                    trap,
                    gid,
                });
                log.notice_count = log.notice_count.wrapping_add(1);
                log.wake(Interest::Notices);
            }
            (PortAdded | PortRemoved | PortActive | PortDown | GidChanged | PortRenamed, _) => {
                log.port_changes = log.port_changes.wrapping_add(1);
                log.wake(Interest::Ports);
            }
            (LidChanged | PkeyChanged | SmChanged | Reregister, _) => _ = log.wake(Interest::Ports),
            _ => {}
        }
        if !log.wake(Interest::All) {
            return;
        }
        let limit = if account.is_host() {
            BACKLOG
        } else {
            BACKLOG / 2
        };
        match account.claim(Resource::Events, limit as u32) {
            Some(claim) => {
                log.outbox[log.queued % (2 * BACKLOG)] = Some((event, claim));
                log.queued = log.queued.wrapping_add(1);
            }
            None => account.has_lost_event.store(true, Relaxed),
        }
    }

    /// Has every node look at its ports again, for a reason that is no event. Any context.
    pub(crate) fn review_ports(&self) {
        let mut log = self.log.lock();
        log.port_changes = log.port_changes.wrapping_add(1);
        log.wake(Interest::Ports);
    }

    /// Has `waker` woken for each event from now on. There can be only one at a time.
    pub(crate) fn outbox(self: &Arc<Self>, waker: Waker) -> Result<Outbox> {
        Ok(Outbox {
            listener: self.listen(Interest::All, waker)?,
            has_lost: None,
        })
    }

    /// Has `waker` woken for each notice from now on, and the ports subscribe to every trap.
    pub(super) fn feed(self: &Arc<Self>, waker: Waker) -> Result<Feed> {
        let read = self.log.lock().notice_count;
        let listener = self.listen(Interest::Notices, waker)?;
        self.kick();
        Ok(Feed { listener, read })
    }

    pub(super) fn has_subscriber(&self) -> bool {
        !self.log.lock().listeners[Interest::Notices as usize].is_empty()
    }

    /// Has `waker` woken for each event of a port.
    pub(crate) fn follow_ports(self: &Arc<Self>, waker: Waker) -> Result<PortChanges> {
        let listener = self.listen(Interest::Ports, waker)?;
        let seen = self.log.lock().port_changes;
        Ok(PortChanges { listener, seen })
    }

    fn listen(self: &Arc<Self>, interest: Interest, waker: Waker) -> Result<Listener> {
        let id = serial();
        let node = RBTreeNode::new(id, waker, GFP_KERNEL)?;
        self.log.lock().listeners[interest as usize].insert(node);
        Ok(Listener {
            service: self.clone(),
            id,
            interest,
        })
    }
}
