// SPDX-License-Identifier: GPL-2.0

//! The peer's presence, the ports that the two nodes announce, and `Goodbye`.
//!
//! Any frame on any queue makes the peer [`Presence::Alive`]. Too many ticks without a frame make
//! it [`Presence::Dead`], and its `Goodbye` makes it [`Presence::Left`]. While the peer is alive,
//! the session mostly learns of frames from the reports that it collects at ticks. In any other
//! state, and during a probe, the first queues report their next frame at once.

use super::addresses::AddressRotation;
use super::Session;
use crate::proto::gid::Gid;
use crate::proto::msg::dial_timer::DialTimer;
use crate::proto::msg::frame::{Goodbye, IDLE, LANE, QUEUE};
use crate::proto::msg::handshake::Handshake;
use crate::proto::msg::hello::CHECKS_ADDRESS;
use crate::proto::msg::lane::QueueId;
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::queue::{Queue, QueueHandle, StopReason};
use crate::proto::msg::set::LaneSet;
use crate::proto::msg::{Error, Time};
use core::mem::{replace, take};

/// Whether a session's peer is alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presence {
    /// No frame has arrived yet, or the session was closed while the peer was alive.
    #[default]
    Unknown,
    /// A frame has arrived recently.
    Alive,
    /// The peer has been silent for too long.
    Dead,
    /// The peer's node has stopped, and has sent `Goodbye`.
    Left,
}

/// A `Goodbye` that this end has sent, and that the peer answers by destroying its queues.
#[derive(Clone, Copy)]
pub(super) struct PendingGoodbye {
    flags: u32,
    /// Ticks since the `Goodbye` was sent.
    pub(super) ticks: u8,
}

/// What a session knows of its peer, apart from lanes and channels.
#[derive(Default)]
pub(super) struct PeerState {
    pub(super) presence: Presence,
    /// See [`Session::take_presence_changed`].
    has_presence_changed: bool,
    /// Ticks since the last frame on any queue.
    pub(super) silent_ticks: u32,
    /// No frame has arrived since [`Session::check_alive_urgently`] sent a probe.
    pub(super) awaits_urgent_probe: bool,
    /// No frame has arrived since [`Session::check_alive`] sent a probe.
    awaits_probe: bool,
    /// When a lane that had received a frame last existed, or else when the session was made.
    pub(super) down_since: Time,
    pub(super) watches: u32,
    pub(super) goodbye: Option<PendingGoodbye>,

    /// The features that both nodes have. `None` until the first lane is added.
    pub(super) features: Option<u64>,
    /// The peer is this node, for which one lane is enough.
    pub(super) is_self: bool,
    /// This end's identity is greater than the peer's.
    pub(super) is_greater: bool,

    pub(super) own_ports: Announcement,
    pub(super) peer_ports: Announcement,
    /// The pair table has to be updated from `own_ports` and `peer_ports`.
    pub(super) are_pairs_stale: bool,
    /// After the next tick, the host has to choose the addresses to announce again.
    pub(super) is_announcement_stale: bool,
    pub(super) rotation: AddressRotation,

    /// This end dialled the oldest of the session's present run of lanes, so it dials new pairs
    /// of ports before the peer does.
    pub(super) dials_first: bool,
    /// Why the latest dial failed. A new lane's first frame clears it.
    pub(super) error: Option<Error>,
    /// When to start the next [`DialKind::Destination`](super::DialKind::Destination).
    pub(super) dial_timer: DialTimer,
    pub(super) is_dialling_destination: bool,
    /// Since when those dials have all failed with [`Error::RejectedWithoutReason`].
    pub(super) rejected_since: Option<Time>,
}

impl PeerState {
    pub(super) fn new(now: Time, seed: u32) -> Self {
        Self {
            down_since: now,
            dial_timer: DialTimer::new(now, seed),
            ..Self::default()
        }
    }

    /// Whether both nodes are known to have a feature.
    pub(super) fn has_feature(&self, feature: u64) -> bool {
        self.features.unwrap_or(0) & feature != 0
    }

    /// Records what a new lane's handshake says of the peer.
    pub(super) fn handle_lane_added(&mut self, handshake: &Handshake, is_only_lane: bool) {
        self.features = Some(handshake.features());
        self.is_greater = handshake.own.identity > handshake.terms.peer.identity;
        self.is_self = handshake.terms.peer.identity == handshake.own.identity;
        if is_only_lane {
            self.dials_first = handshake.is_dialler;
        }
    }

    pub(super) fn handle_last_lane_down(&mut self) {
        self.peer_ports.is_watching = false;
        if self.goodbye.take().is_some() {
            self.reset_presence();
        }
    }

    /// Forgets that the peer is alive, so that it no longer keeps the session wanted. The host is
    /// not told of this change.
    pub(super) fn reset_presence(&mut self) {
        if self.presence == Presence::Alive {
            self.presence = Presence::Unknown;
            self.silent_ticks = 0;
        }
        self.awaits_urgent_probe = false;
    }
}
impl<Q: QueueHandle> Session<Q> {
    pub(super) fn set_presence(&mut self, presence: Presence) {
        self.peer.presence = presence;
        self.peer.awaits_urgent_probe = false;
        self.peer.awaits_probe = false;
        self.peer.has_presence_changed = true;
        self.timers.is_due_now = true;
        if presence != Presence::Alive {
            self.for_each_first_queue(Queue::report_next_frame);
        }
    }

    pub(super) fn handle_frame_received(&mut self) {
        self.peer.silent_ticks = 0;
        if self.peer.presence != Presence::Alive
            || self.peer.awaits_urgent_probe
            || self.peer.awaits_probe
        {
            self.set_presence(Presence::Alive);
        }
    }

    /// Whether the peer's presence has changed, or a probe has ended, since the last call.
    pub fn take_presence_changed(&mut self) -> bool {
        take(&mut self.peer.has_presence_changed)
    }

    /// Returns whether an urgent probe awaits its answer. With `start`, first sends such a probe.
    ///
    /// This is for when another node seems to be the peer's next incarnation. The peer is dead
    /// unless it answers within `SILENT_TICKS_MIN` ticks.
    pub fn check_alive_urgently(&mut self, start: bool) -> bool {
        if start && !self.peer.awaits_urgent_probe {
            self.probe();
            self.peer.awaits_urgent_probe = true;
            self.peer.silent_ticks = 0;
        }
        self.peer.awaits_urgent_probe
    }

    /// Does what [`Self::check_alive_urgently`] does, but keeps the usual limit on silence.
    pub fn check_alive(&mut self, start: bool) -> bool {
        if start && !self.peer.awaits_probe {
            self.probe();
            self.peer.awaits_probe = true;
        }
        self.peer.awaits_probe
    }

    fn probe(&mut self) {
        // Frames that arrived before the probe must not count as its answer.
        self.collect_all_reports();
        self.for_each_first_queue(Queue::probe);
    }

    /// Whether the peer checks the address in an `Open`; see [`Channel::expect_address`].
    ///
    /// [`Channel::expect_address`]: crate::proto::msg::channel::Channel::expect_address
    pub fn peer_checks_address(&self) -> bool {
        self.peer.has_feature(CHECKS_ADDRESS)
    }

    /// Whether the peer announces this address.
    pub fn peer_announces(&self, address: &Gid) -> bool {
        let mut ports = self.peer.peer_ports.ports().iter();
        ports.any(|port| port.endpoint.address == *address)
    }

    /// Whether the peer announces an active port at any other address.
    pub fn peer_announces_other(&self, address: &Gid) -> bool {
        let mut ports = self.peer.peer_ports.ports().iter();
        ports.any(|port| port.active && port.endpoint.address != *address)
    }

    /// Sets this node's ports, and announces them if they have changed.
    pub fn set_own_ports(&mut self, mut ports: Announcement) {
        ports.is_watching = self.peer.watches > 0;
        if replace(&mut self.peer.own_ports, ports) != ports {
            self.announce_ports();
            self.peer.are_pairs_stale = true;
            self.timers.is_due_now = true;
        }
    }

    pub(super) fn announce_ports(&self) {
        self.for_each_first_queue(|queue| queue.standalone.send_ports(self.peer.own_ports));
    }

    /// Sets the number of watches. A watch keeps the session, and has an absent peer dialled.
    pub fn set_watches(&mut self, watches: u32) {
        self.peer.watches = watches;
        self.timers.is_due_now = true;
        // The announcement tells the peer whether it is watched.
        self.set_own_ports(self.peer.own_ports);
    }

    pub(super) fn handle_peer_ports(&mut self, ports: Announcement) {
        if replace(&mut self.peer.peer_ports, ports) != ports {
            self.peer.is_announcement_stale = true;
            self.peer.are_pairs_stale = true;
            self.timers.is_due_now = true;
        }
    }

    /// Tells the peer that this node stops. Call it repeatedly: once no lane is running, a call
    /// ends the channels.
    pub fn leave(&mut self) {
        let is_sent = self.peer.goodbye.is_some_and(|goodbye| goodbye.flags == 0);
        if !is_sent || self.running.is_empty() {
            self.send_goodbye(0);
        }
    }

    /// Asks the peer to destroy all lanes. Without a running lane, ends the session at once.
    pub(super) fn send_goodbye(&mut self, flags: u32) {
        if self.running.is_empty() {
            self.stop_lanes(self.existing, StopReason::Goodbye);
            return self.terminate(Error::Reset);
        }
        self.peer.goodbye = Some(PendingGoodbye { flags, ticks: 0 });
        self.for_each_first_queue(|queue| queue.standalone.send_goodbye(flags));
    }

    pub(super) fn handle_goodbye(&mut self, id: QueueId, goodbye: &Goodbye) {
        let flags = goodbye.flags.get();
        if flags & QUEUE != 0 && id.number != 0 {
            return self.stop_further_queue(id, StopReason::Goodbye);
        }
        if flags & LANE != 0 {
            return self.stop_lanes(LaneSet::of(id.lane.into()), StopReason::Disabled);
        }
        self.stop_lanes(self.existing, StopReason::Goodbye);
        if flags & IDLE != 0 {
            // The peer's node keeps running, so a channel that has just been added dials it again.
            return self.peer.reset_presence();
        }
        self.terminate(Error::Reset);
        self.set_presence(Presence::Left);
    }

    /// Whether the session needs a lane: for a channel, for a watch, or to find out whether a peer
    /// that was alive has died.
    pub fn is_wanted(&self) -> bool {
        self.table.len() > 0 || self.peer.watches > 0 || self.peer.presence == Presence::Alive
    }
}
