// SPDX-License-Identifier: GPL-2.0

//! Detection of a dead queue whose device reports no error.
//!
//! A queue counts how long the peer has been silent on it, and is *suspect* beyond either of two
//! limits:
//!
//! - The long limit is in ticks, and always applies. Only a frame ends this silence. An idle queue
//!   sends keepalives, so a live peer is never silent for long.
//! - The short limit is in probe ticks, which run while a session with several lanes has traffic.
//!   Any *response* ends this silence: a frame, a completed transfer, or a send that the peer's
//!   device has acknowledged. Time alone cannot tell a dead lane from a busy or paused node. So the
//!   queue also needs enough probe ticks at which it awaited a response while another lane
//!   responded.
//!
//! A silent queue asks for a response. On InfiniBand and RoCE it sends a signalled frame, which the
//! peer's device acknowledges without the peer's CPU. On iWARP a send's completion proves nothing,
//! so the queue sends a `PROBE` frame, which the peer has to answer.
//!
//! The response may be waiting in the CQ because this node's CPU is behind. A suspect queue
//! therefore fails only after the host has emptied the CQ. Its lane fails with it.

use super::StopReason;
use core::mem::take;

/// Probe ticks without a response after which a queue may be suspect.
pub(crate) const PROBE_TICKS: u8 = 8;
/// How many of those must have awaited a response while another lane responded.
const UNANSWERED_PROBE_TICKS: u8 = 6;
/// Silent probe ticks for which a queue still counts as responsive. An idle queue asks for a
/// response at the first, and the response has until the second to arrive.
const RESPONSIVE_PROBE_TICKS: u8 = 2;

/// One queue's failure detector, under the queue's lock.
#[derive(Default)]
pub(super) struct Liveness {
    /// A completed send shows that the peer's device has the frame.
    has_transport_acks: bool,
    /// Ticks since the last frame arrived.
    pub(super) silent_ticks: u32,
    /// `silent_ticks` is beyond the long limit.
    is_overdue: bool,
    /// There has been a response since the last probe tick.
    has_response: bool,
    /// Probe ticks since the last response.
    silent_probe_ticks: u8,
    /// Those of them at which the queue awaited a response while another lane responded.
    unanswered_probe_ticks: u8,
    /// A frame has been sent since the last tick.
    has_sent: bool,
    /// A frame has to be sent, even an empty one.
    pub(super) keepalive_due: bool,
    /// The next frame has to be signalled, so that its send has a completion.
    pub(super) signalled_send_due: bool,
    /// The next frame has to carry `PROBE`.
    probe_due: bool,
    /// The number of sends whose completion the queue awaits.
    awaited_sends: u16,
    /// No frame has arrived since a `PROBE` frame was sent.
    awaits_answer: bool,
}

impl Liveness {
    pub(super) fn new(has_transport_acks: bool) -> Self {
        Self {
            has_transport_acks,
            // Each end waits for a first frame before it relies on the queue.
            keepalive_due: true,
            ..Self::default()
        }
    }

    /// Records that the peer or its device has shown that the queue works.
    pub(super) fn handle_response(&mut self) {
        self.has_response = true;
        self.silent_probe_ticks = 0;
        self.unanswered_probe_ticks = 0;
    }

    pub(super) fn handle_frame_received(&mut self, is_probe: bool) {
        self.handle_response();
        self.keepalive_due |= is_probe;
        self.silent_ticks = 0;
        self.is_overdue = false;
        self.awaits_answer = false;
    }

    /// Records a frame that is about to be sent. Returns whether it has to carry `PROBE`.
    pub(super) fn handle_frame_sent(&mut self, is_awaited: bool) -> bool {
        self.keepalive_due = false;
        self.signalled_send_due = false;
        self.has_sent = true;
        self.awaited_sends += u16::from(is_awaited);
        self.awaits_answer |= self.probe_due;
        take(&mut self.probe_due)
    }

    /// Returns whether no awaited send is left in flight.
    pub(super) fn handle_send_completed(&mut self, was_awaited: bool) -> bool {
        if self.has_transport_acks {
            self.handle_response();
        }
        self.awaited_sends = self.awaited_sends.saturating_sub(was_awaited.into());
        self.awaited_sends == 0
    }

    /// Schedules a `PROBE` frame.
    pub(super) fn probe(&mut self) {
        self.keepalive_due = true;
        self.probe_due = true;
    }

    pub(super) fn is_responsive(&self) -> bool {
        self.silent_probe_ticks <= RESPONSIVE_PROBE_TICKS
    }

    pub(super) fn handle_tick(&mut self, silent_ticks_max: u32) {
        self.keepalive_due |= !take(&mut self.has_sent);
        self.silent_ticks = self.silent_ticks.saturating_add(1);
        self.is_overdue = self.silent_ticks > silent_ticks_max;
    }

    pub(super) fn handle_probe_tick(&mut self, other_lane_responds: bool, has_credits: bool) {
        if take(&mut self.has_response) {
            return;
        }
        let awaits_response = if self.has_transport_acks {
            self.awaited_sends > 0
        } else {
            // Without credits the queue cannot probe, but then the peer owes it a frame anyway.
            self.awaits_answer || !has_credits
        };
        self.silent_probe_ticks = self.silent_probe_ticks.saturating_add(1);
        if awaits_response && other_lane_responds {
            self.unanswered_probe_ticks = self.unanswered_probe_ticks.saturating_add(1);
        }
        // Ask at every other probe tick. If a packet was lost, the next packet makes the peer's
        // device report the gap, so the loss is repaired before the ACK timeout.
        if self.silent_probe_ticks % 2 == 1 && self.silent_probe_ticks < PROBE_TICKS {
            if self.has_transport_acks {
                self.keepalive_due = true;
                self.signalled_send_due = true;
            } else {
                self.probe();
            }
        }
    }

    pub(super) fn stop_probe_ticks(&mut self) {
        self.has_response = false;
        self.silent_probe_ticks = 0;
        self.unanswered_probe_ticks = 0;
    }

    /// The limit that the queue has passed, if any.
    pub(super) fn suspected_failure(&self) -> Option<StopReason> {
        if self.is_overdue {
            return Some(StopReason::Silent);
        }
        let is_unresponsive = self.silent_probe_ticks >= PROBE_TICKS
            && self.unanswered_probe_ticks >= UNANSWERED_PROBE_TICKS;
        is_unresponsive.then_some(StopReason::Unresponsive)
    }
}
