// SPDX-License-Identifier: GPL-2.0

//! A channel as its session sees it: its queues, the passing of time, and when it is busy.

use super::leases::Track;
use super::{Channel, Phase, Route, Urgency};
use crate::proto::msg::device::Access;
use crate::proto::msg::hello::KEYS;
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{Error, Host, HANDSHAKE_TICKS};
use core::mem::{replace, take};

/// Traffic is counted in records plus KiB. From this much on, the session's ticks measure its rate.
const NOTICEABLE: u32 = 16;
/// So much between two ticks is worth a queue.
const BUSY: u32 = 256;

/// What a channel wants of its session, which otherwise leaves it alone.
pub(super) struct Upkeep {
    /// Since the last tick.
    traffic: u32,
    /// The value of that at which there is news.
    threshold: u32,
    is_ticking: bool,
    is_busy: bool,
    wants_reconnect: bool,
    /// Ticks for which reads by key have outlasted the channel.
    reading_ticks: u8,
}

impl Default for Upkeep {
    fn default() -> Self {
        Self {
            traffic: 0,
            threshold: NOTICEABLE,
            is_ticking: false,
            is_busy: false,
            wants_reconnect: false,
            reading_ticks: 0,
        }
    }
}

/// Why a channel has woken its session.
pub(crate) struct News {
    pub(crate) is_finished: bool,
    pub(crate) wants_ticks: bool,
    pub(crate) is_busy: bool,
    /// It keeps to the queues that have its reserve, and there may be another now.
    pub(crate) has_reserve: bool,
    /// The queue whose lane the client distrusts.
    pub(crate) distrusted: QueueSet,
}

/// What a tick has shown.
pub(crate) struct Tick {
    /// The queues that must be reset to get memory back.
    pub(crate) overdue: QueueSet,
    pub(crate) wants_another: bool,
}

impl<H: Host> Channel<H> {
    /// Takes a place in a session.
    pub(crate) fn join(&mut self, id: u32) {
        self.local = id;
        self.due.open = self.phase == Phase::Opening;
        self.wakes.session |= self.upkeep.is_ticking;
    }

    /// Gives that place up. Returns the queues on which to say that the channel is no more.
    pub(crate) fn leave(&mut self) -> QueueSet {
        let queues = self.route.home | self.bulk.borrower.queues() | self.recalls.seen;
        self.set_route(Route::default());
        (self.queues, self.scheduled) = Default::default();
        (self.local, self.blocked) = (0, QueueSet::NONE);
        queues.when(self.phase == Phase::Gone && !self.ending.peer_forgot)
    }

    /// The peer's ID for the channel, or 0.
    pub(crate) fn remote(&self) -> u32 {
        self.remote
    }

    pub(crate) fn is_opener(&self) -> bool {
        self.opener
    }

    /// The queue of its stream, if there is one.
    pub(crate) fn home(&self) -> QueueSet {
        self.route.home
    }

    /// The same, for a host that polls where the answer to a message will come.
    pub fn home_queue(&self) -> Option<&H::QueueRef> {
        self.queues[self.route.home.first()?].as_ref()
    }

    /// The queues that have set MRs aside for it.
    pub(crate) fn reserved(&self) -> QueueSet {
        self.reserved
    }

    /// Whether its stream may leave a queue that works. A signal must follow its writes.
    pub(crate) fn may_move(&self) -> bool {
        let transfer = self.bulk.borrower.transfer(Track::Region);
        self.phase == Phase::Open && transfer.is_none_or(|it| it.access == Access::READ)
    }

    /// Those of the `usable` queues that have all that the channel was promised. If none has, waiting
    /// on any is better than having no queue.
    pub(crate) fn ready_among(&self, usable: QueueSet) -> QueueSet {
        match (usable & self.reserved).is_empty() {
            true => usable,
            false => usable & self.reserved,
        }
    }

    /// Whether what was to be reserved before the channel connects has been.
    pub(super) fn is_provided(&self) -> bool {
        let is_reserved = !self.config.reserve || self.was_reserved;
        (is_reserved && self.has_buffers()) || self.phase != Phase::Open
    }

    /// A queue has made the channel a member. `features` are what both nodes have.
    pub(crate) fn bind(&mut self, index: usize, queue: H::QueueRef, features: u64) {
        (self.queues[index], self.scheduled[index]) = (Some(queue), Urgency::None);
        // A channel that was accepted while no lane worked is open before it has any queue.
        self.features = features;
        if self.features & KEYS == 0 {
            self.stop_being_elastic();
        }
    }

    /// Takes the queues that it may use, all of which it is bound to.
    pub(crate) fn set_route(&mut self, route: Route) {
        let has_moved = route.home != self.route.home && !route.home.is_empty();
        self.route = route;
        self.route_loans();
        self.advance();
        if has_moved {
            self.due.open = self.phase == Phase::Opening;
            self.due.accept = !self.opener && self.client.owns();
            self.poke();
            self.signals.repeat();
            self.rewind(0);
        }
    }

    pub(super) fn rewind(&mut self, offset: u64) {
        let repeated = self.outbound.rewind(offset) as u32;
        self.wakes.replayed = self.wakes.replayed.saturating_add(repeated);
    }

    pub(super) fn route_loans(&mut self) {
        let mut route = self.route;
        route.stripes = route.stripes.when(self.peer_is_open);
        self.bulk.borrower.set_route(route);
    }

    /// Names the channel to the peer. If that has forgotten it, this draws a `Reset`.
    fn poke(&mut self) {
        if self.phase != Phase::Offered {
            self.due.ack = self.due.ack.max(Urgency::Packed);
        }
        self.due.rewind |= self.inbound.lacking().is_some();
        self.due.close = self.phase == Phase::Closing;
    }

    /// Sends whatever the peer has not been told of what was taken.
    pub(super) fn hurry_ack(&mut self) {
        if self.inbound.taken() != self.told {
            self.due.ack = Urgency::Packed;
        }
    }

    /// A queue pair is dead, and its MRs are gone. With a `name`, the peer's may not be.
    pub(crate) fn queue_down(&mut self, queue: usize, name: Option<u64>) {
        self.bulk.lender.queue_down(queue);
        self.wakes.revokers = true;
        let is_lost = self.phase == Phase::Gone && !self.ending.peer_closed;
        self.bulk
            .borrower
            .queue_down(queue, name.filter(|_| !is_lost));
        self.eager_queue_down(queue);
        self.reserved.set(queue, false);
        self.blocked.set(queue, false);
        self.queues[queue] = None;
        self.poke();
        self.advance();
    }

    /// The name of the queue that the peer has to destroy before a write can be repeated.
    pub(crate) fn fence(&self) -> Option<u64> {
        self.bulk.borrower.fence()
    }

    /// The peer has destroyed a queue, and may have lost a `Reset` with it. Its name may be unknown.
    pub(crate) fn peer_dropped(&mut self, name: Option<u64>) {
        if name.is_some() && self.fence() == name {
            self.bulk.borrower.lift_fence();
        }
        self.poke();
        self.advance();
    }

    /// Has the session replace the lane on which the channel sends.
    pub fn reconnect(&mut self) {
        if self.phase != Phase::Opening {
            (self.upkeep.wants_reconnect, self.wakes.session) = (true, true);
        }
    }

    pub(super) fn want_ticks(&mut self) {
        self.wakes.session |= !replace(&mut self.upkeep.is_ticking, true);
    }

    /// A record or a transfer of `len` bytes has been accepted or delivered.
    #[inline(always)]
    pub(super) fn note_traffic(&mut self, len: u32) {
        self.upkeep.traffic = self.upkeep.traffic.wrapping_add(1 + (len >> 10));
        if self.upkeep.traffic >= self.upkeep.threshold {
            self.pass_threshold();
        }
    }

    #[cold]
    fn pass_threshold(&mut self) {
        let upkeep = &mut self.upkeep;
        match upkeep.threshold {
            // Only the opener chooses the queue.
            _ if !self.opener => upkeep.threshold = u32::MAX,
            NOTICEABLE => {
                (upkeep.traffic, upkeep.threshold) = (1, BUSY);
                self.want_ticks();
            }
            _ => (upkeep.threshold, upkeep.is_busy, self.wakes.session) = (u32::MAX, true, true),
        }
    }

    pub(crate) fn take_news(&mut self) -> News {
        News {
            is_finished: self.is_finished(),
            wants_ticks: self.upkeep.is_ticking,
            is_busy: take(&mut self.upkeep.is_busy),
            has_reserve: self.config.reserve,
            distrusted: self.route.home.when(take(&mut self.upkeep.wants_reconnect)),
        }
    }

    /// Lets a tick pass, which it gets only for as long as it wants them.
    pub(crate) fn tick(&mut self) -> Tick {
        if self.phase == Phase::Closing {
            self.ending.ticks += 1;
            if self.ending.ticks > HANDSHAKE_TICKS {
                self.lose(Error::TimedOut);
            }
        }
        let (holding, mut overdue) = self.tick_eager();
        overdue = overdue | self.bulk.lender.tick() | self.bulk.borrower.tick();
        if self.phase > Phase::Open {
            self.upkeep.reading_ticks = self.upkeep.reading_ticks.saturating_add(1);
            let is_overdue = self.upkeep.reading_ticks > HANDSHAKE_TICKS;
            overdue = overdue | self.bulk.fetches.reading().when(is_overdue);
        }
        self.advance();

        let traffic = take(&mut self.upkeep.traffic);
        let is_noticeable = self.opener && traffic >= NOTICEABLE;
        self.upkeep.threshold = if is_noticeable { BUSY } else { NOTICEABLE };
        let is_resizing = self.phase <= Phase::Open && self.tick_buffers(traffic > 0);
        let has_loans_due = self.bulk.lender.is_recalling() || !holding.is_empty();
        let has_transfer = self.bulk.borrower.has_transfer() || self.fence().is_some();
        self.upkeep.is_ticking = self.phase > Phase::Open
            || is_noticeable
            || is_resizing
            || has_loans_due
            || has_transfer;
        Tick {
            overdue,
            wants_another: self.upkeep.is_ticking,
        }
    }
}
