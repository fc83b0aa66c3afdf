// SPDX-License-Identifier: GPL-2.0

//! Borrowing the peer's memory: for reads and writes of its regions, and to fetch the bulk data
//! that it sends.
//!
//! On each queue, a transfer borrows an extent, checks it, moves what lies in it, and goes on to the
//! next. Loans of regions are kept, so that further reads and writes leave the peer's CPU alone.
//! While one record's bulk data is read the next one's is borrowed, which hides that round trip.

use super::leases::{Leases, Track};
use super::transfer::{is_worth_striping, share, Piece, Place, Transfer};
use crate::proto::msg::device::{Access, Device, Dma, Done, Job, Refusal, Span, SLOTS};
use crate::proto::msg::frame::{Lend, Writer};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{Error, Host, Violation};
use core::ops::Range;

/// The queues that a channel may use.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Route {
    /// The one for its stream, if there is one.
    pub(crate) home: QueueSet,
    /// Those to which an acceptor follows its opener's stream.
    pub(crate) usable: QueueSet,
    /// Those over which it may spread a large read.
    pub(crate) stripes: QueueSet,
    /// All that work.
    pub(crate) running: QueueSet,
}

/// The next record with bulk data, after the one that is being read.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    pub(super) key: u64,
    pub(super) len: u32,
}

pub(super) struct Borrower<H: Host> {
    /// By queue.
    leases: H::Array<Leases>,
    /// By track.
    transfers: H::Array<Option<Transfer<H::Memory>>>,
    has_transfer: bool,
    upcoming: Option<Upcoming>,
    route: Route,
    /// The queues that it has borrowed on, and those of them that have a chunk or command waiting.
    used: QueueSet,
    output: QueueSet,
    commands: QueueSet,
    /// The name of a dead queue that was writing. Regions wait until the peer has destroyed it too.
    fence: Option<u64>,
}

/// One that has no room to borrow in, as suits an idle elastic channel.
impl<H: Host> Default for Borrower<H> {
    fn default() -> Self {
        Self {
            leases: Default::default(),
            transfers: Default::default(),
            has_transfer: false,
            upcoming: None,
            route: Route::default(),
            used: QueueSet::NONE,
            output: QueueSet::NONE,
            commands: QueueSet::NONE,
            fence: None,
        }
    }
}

impl<H: Host> Borrower<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            leases: H::array(CHANNEL_QUEUES, Leases::default)?,
            transfers: H::array(Track::ALL.len(), || None)?,
            ..Self::default()
        })
    }

    pub(super) fn transfer(&self, track: Track) -> Option<&Transfer<H::Memory>> {
        self.transfers.get(track as usize)?.as_ref()
    }

    pub(super) fn has_transfer(&self) -> bool {
        self.has_transfer
    }

    fn set(&mut self, track: Track, transfer: Option<Transfer<H::Memory>>) {
        if let Some(place) = self.transfers.get_mut(track as usize) {
            *place = transfer;
        }
        self.has_transfer = self.transfers.iter().any(Option::is_some);
    }

    pub(super) fn start(&mut self, track: Track, transfer: Transfer<H::Memory>) {
        self.set(track, Some(transfer));
        self.upcoming.take_if(|_| track == Track::Bulk);
        self.plan();
    }

    /// Whether it reads one record's bulk data, and would borrow the next one's if it knew of it.
    pub(super) fn wants_upcoming(&self) -> bool {
        self.upcoming.is_none() && self.transfer(Track::Bulk).is_some()
    }

    pub(super) fn expect(&mut self, upcoming: Option<Upcoming>) {
        self.upcoming = upcoming;
        self.plan();
    }

    /// The record at `key`, which had bulk data, has been taken or skipped.
    #[inline(never)]
    pub(super) fn pass(&mut self, key: u64) {
        if !self.has_transfer && self.upcoming.is_none() {
            return;
        }
        self.upcoming.take_if(|it| it.key <= key);
        self.clear(Track::Bulk);
    }

    /// Forgets a finished transfer.
    pub(super) fn clear(&mut self, track: Track) {
        self.set(track, None);
        if track == Track::Bulk {
            self.plan();
        }
    }

    /// Lets a transfer finish as soon as it can, whatever it has done so far.
    pub(super) fn abandon(&mut self, track: Track) {
        if let Some(Some(transfer)) = self.transfers.get_mut(track as usize) {
            transfer.result = Some(Err(Error::Cancelled));
            self.plan();
        }
    }

    /// Whether the peer may hold nothing for it, and it has no transfer.
    pub(super) fn is_idle(&self) -> bool {
        let has_leases = |queue: usize| !self.leases[queue].is_empty();
        !self.has_transfer() && self.fence.is_none() && self.used.that(has_leases).is_empty()
    }

    /// Whether the memory of an operation belongs to an unfinished transfer.
    pub(super) fn holds(&self, op: u16) -> bool {
        let mut transfers = self.transfers.iter().flatten();
        self.has_transfer && transfers.any(|transfer| transfer.op == Some(op))
    }

    /// Whether no device touches any memory.
    pub(super) fn is_quiet(&self) -> bool {
        self.transfers.iter().flatten().all(Transfer::is_quiet)
    }

    /// The queues on which the peer may have lent something.
    pub(super) fn queues(&self) -> QueueSet {
        self.used
    }

    pub(super) fn set_route(&mut self, route: Route) {
        self.route = route;
        self.plan();
    }

    pub(super) fn lend(&mut self, queue: usize, chunk: &Lend) -> Result<(), Violation> {
        let leases = self.leases.get_mut(queue);
        let leases = leases.ok_or(Violation("loan that was not asked for"))?;
        if let Some((asked, error)) = leases.lend(chunk)? {
            self.refused(queue, Track::of_slot(chunk.slot.into()), asked, error);
        }
        self.plan();
        Ok(())
    }

    /// Fails the transfer that a refusal bears on. It may have been meant for another one.
    fn refused(&mut self, queue: usize, track: Track, asked: Place, error: Error) {
        if let Some(Some(transfer)) = self.transfers.get_mut(track as usize) {
            let is_meant = transfer.start.key == asked.key && transfer.assigned.has(queue);
            if is_meant && transfer.position(queue) >= asked.offset {
                transfer.result.get_or_insert(Err(error));
            }
        }
    }

    pub(super) fn recall(&mut self, queues: QueueSet, slots: Range<usize>) {
        for queue in queues & self.used {
            self.leases[queue].recall(slots.clone());
        }
        self.plan();
    }

    /// Gives back all that it holds.
    pub(super) fn return_all(&mut self) {
        self.recall(self.used, 0..SLOTS);
    }

    /// A queue is dead. `name` is given unless the peer's end of it is known to be dead too.
    pub(super) fn queue_down(&mut self, queue: usize, name: Option<u64>) {
        if !self.used.has(queue) {
            return;
        }
        self.leases[queue] = Leases::default();
        for transfer in self.transfers.iter_mut().flatten() {
            if transfer.queue_down(queue) && name.is_some() {
                (transfer.doubtful, self.fence) = (true, name);
            }
        }
        self.plan();
        self.used.set(queue, false);
    }

    pub(super) fn fence(&self) -> Option<u64> {
        self.fence
    }

    /// Nothing can land any more from the queue of [`Self::fence`].
    pub(super) fn lift_fence(&mut self) {
        self.fence = None;
        for transfer in self.transfers.iter_mut().flatten() {
            transfer.doubtful = false;
        }
        self.plan();
    }

    /// Returns the queues on which a piece that nobody wants has been in flight for too long.
    pub(super) fn tick(&mut self) -> QueueSet {
        let transfers = self.transfers.iter_mut().flatten();
        transfers.fold(QueueSet::NONE, |overdue, it| overdue | it.tick())
    }

    fn plan(&mut self) {
        self.commands = QueueSet::NONE;
        for track in Track::ALL {
            self.plan_transfer(track);
            let transfer = self.transfers.get(track as usize).and_then(Option::as_ref);
            // Its `Return` waits to share a frame with the record's `Ack`.
            let read = transfer.filter(|it| it.result == Some(Ok(())));
            for queue in self.used {
                let in_use = transfer.and_then(|it| it.strips[queue].piece);
                let read = read.filter(|_| self.route.home.has(queue));
                let kept = [read.map(|it| it.start.key), self.upcoming.map(|it| it.key)];
                self.leases[queue].return_spent(track, in_use, kept);
            }
            self.commands = self.commands | transfer.map_or(QueueSet::NONE, |it| it.ready);
        }
        self.plan_upcoming();
        self.output = self.used.that(|queue| self.leases[queue].has_output());
    }

    /// Borrows on each queue from where its strip is likely to start.
    fn plan_upcoming(&mut self) {
        let Some(Upcoming { key, len }) = self.upcoming else {
            return;
        };
        let stripes = self.route.stripes.when(is_worth_striping::<H::Memory>(len));
        let sharers = (self.route.home | stripes) & self.route.running;
        let starts = (0..len).step_by(share::<H::Memory>(len, sharers.len()) as usize);
        for (queue, offset) in sharers.into_iter().zip(starts) {
            self.used.set(queue, true);
            self.leases[queue].ask_ahead(Place { key, offset });
        }
    }

    fn plan_transfer(&mut self, track: Track) {
        let Some(Some(transfer)) = self.transfers.get_mut(track as usize) else {
            return;
        };
        let Route { home, running, .. } = self.route;
        let sharers = home | self.route.stripes.when(transfer.is_striped());
        let is_fenced = track == Track::Region && self.fence.is_some();
        // A write is on one queue at a time, so that one fence covers it.
        let at_work = transfer.in_flight | (transfer.assigned & running);
        let may_spread = transfer.access == Access::READ || at_work.is_empty();
        if transfer.result.is_none() && !is_fenced && may_spread {
            for queue in sharers - transfer.assigned {
                transfer.claim(queue, running, sharers.len());
            }
        }
        self.used = self.used | (transfer.assigned & running);
        transfer.ready = QueueSet::NONE;
        for queue in self.used - transfer.in_flight {
            transfer.strips[queue].piece = None;
        }
        let slots = track.slots();
        let startable = (transfer.assigned & running) - transfer.in_flight;
        for queue in startable.when(transfer.result.is_none() && !is_fenced) {
            match self.leases[queue].find_piece((track, slots), transfer, queue) {
                Ok(piece) => {
                    transfer.strips[queue].piece = piece;
                    transfer.ready.set(queue, piece.is_some());
                }
                Err(error) => {
                    transfer.result = Some(Err(error));
                    for queue in core::mem::take(&mut transfer.ready) {
                        transfer.strips[queue].piece = None;
                    }
                    return;
                }
            }
        }
    }

    /// The queues for whose frames it has something.
    pub(super) fn output(&self) -> QueueSet {
        self.output
    }

    pub(super) fn transmit(
        &mut self,
        queue: usize,
        channel: u32,
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        if !self.output.has(queue) {
            return Some(());
        }
        self.leases[queue].transmit(channel, frame)?;
        self.output.set(queue, false);
        Some(())
    }

    /// The queues for whose devices it has something.
    pub(super) fn commands(&self) -> QueueSet {
        self.commands
    }

    /// Starts the pieces that are ready for a queue.
    pub(super) fn work<D: Device<H::Memory>>(
        &mut self,
        dma: &mut Dma<'_, D>,
    ) -> Result<(), Refusal> {
        let (queue, mut result) = (dma.queue, Ok(()));
        if !self.commands.has(queue) {
            return result;
        }
        for (track, transfer) in (0..).zip(self.transfers.iter_mut()) {
            let Some(transfer) = transfer.as_mut().filter(|it| it.ready.has(queue)) else {
                continue;
            };
            let strip = transfer.strips[queue];
            let Some(Piece { remote, .. }) = strip.piece else {
                continue;
            };
            let span = Span {
                memory: &transfer.memory,
                offset: strip.offset,
                len: remote.len,
            };
            let (access, token) = (transfer.access, dma.token(Job::Transfer(track)));
            match dma.device.transfer(span, remote, access, dma.claim, token) {
                Ok(_) => {
                    transfer.in_flight.set(queue, true);
                    transfer.started = true;
                }
                Err(Refusal::Permanent) => transfer.done(queue, Done::Refused),
                Err(refusal) => result = Err(refusal),
            }
        }
        self.plan();
        result
    }

    pub(super) fn done(&mut self, queue: usize, index: usize, done: Done) {
        if let Some(Some(transfer)) = self.transfers.get_mut(index) {
            transfer.done(queue, done);
            self.plan();
        }
    }
}
