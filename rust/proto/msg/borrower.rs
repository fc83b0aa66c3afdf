// SPDX-License-Identifier: GPL-2.0

//! Borrowing the peer's memory: for reads and writes of its regions, and to fetch the bulk data
//! that it sends.
//!
//! On each lane, a transfer borrows an extent, checks it, moves what lies in it, and goes on to the
//! next. Loans of regions are kept, so that further reads and writes leave the peer's CPU alone.
//! While one record's bulk data is read the next one's is borrowed, which hides that round trip.

use super::channel::Route;
use super::dma::{Access, Command, Done, TRANSFERS};
use super::frame::{Lend, Writer};
use super::lane_set::{LaneSet, LANES_MAX};
use super::leases::{Leases, Track};
use super::transfer::{is_worth_striping, share, Place, Transfer};
use super::{Error, Host, Violation};
use core::ops::Range;

/// The next record with bulk data, after the one that is being read.
#[derive(Clone, Copy)]
pub(super) struct Upcoming {
    pub(super) key: u64,
    pub(super) len: u32,
}

pub(super) struct Borrower<H: Host> {
    /// By lane.
    leases: H::Array<Leases>,
    /// By track.
    transfers: H::Array<Option<Transfer<H::Memory>>>,
    upcoming: Option<Upcoming>,
    route: Route,
    /// The lanes that it has borrowed on, and those of them that have a chunk or command waiting.
    used: LaneSet,
    output: LaneSet,
    commands: LaneSet,
    /// The name of a dead lane that was writing. Regions wait until the peer has destroyed it too.
    fence: Option<u64>,
}

impl<H: Host> Borrower<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            leases: H::array(LANES_MAX, Leases::default)?,
            transfers: H::array(TRANSFERS, || None)?,
            upcoming: None,
            route: Route::default(),
            used: LaneSet::NONE,
            output: LaneSet::NONE,
            commands: LaneSet::NONE,
            fence: None,
        })
    }

    pub(super) fn transfer(&self, track: Track) -> Option<&Transfer<H::Memory>> {
        self.transfers.get(track as usize)?.as_ref()
    }

    pub(super) fn has_transfer(&self) -> bool {
        self.transfers.iter().any(Option::is_some)
    }

    pub(super) fn start(&mut self, track: Track, transfer: Transfer<H::Memory>) {
        self.transfers[track as usize] = Some(transfer);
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
        self.upcoming.take_if(|it| it.key <= key);
        self.clear(Track::Bulk);
    }

    /// Forgets a finished transfer.
    pub(super) fn clear(&mut self, track: Track) {
        self.transfers[track as usize] = None;
        if track == Track::Bulk {
            self.plan();
        }
    }

    /// Lets a transfer finish as soon as it can, whatever it has done so far.
    pub(super) fn abandon(&mut self, track: Track) {
        if let Some(transfer) = &mut self.transfers[track as usize] {
            transfer.result = Some(Err(Error::Cancelled));
            self.plan();
        }
    }

    /// Whether the memory of an operation belongs to an unfinished transfer.
    pub(super) fn holds(&self, op: u16) -> bool {
        let mut transfers = self.transfers.iter().flatten();
        transfers.any(|transfer| transfer.op == Some(op))
    }

    /// Whether no device touches any memory.
    pub(super) fn is_quiet(&self) -> bool {
        self.transfers.iter().flatten().all(Transfer::is_quiet)
    }

    /// The lanes on which the peer may have lent something.
    pub(super) fn lanes(&self) -> LaneSet {
        self.used
    }

    pub(super) fn set_route(&mut self, route: Route) {
        self.route = route;
        self.plan();
    }

    pub(super) fn lend(&mut self, lane: usize, chunk: &Lend) -> Result<(), Violation> {
        if let Some((asked, error)) = self.leases[lane].lend(chunk)? {
            self.refused(lane, Track::of_slot(chunk.slot.into()), asked, error);
        }
        self.plan();
        Ok(())
    }

    /// Fails the transfer that a refusal bears on. It may have been meant for another one.
    fn refused(&mut self, lane: usize, track: Track, asked: Place, error: Error) {
        if let Some(transfer) = &mut self.transfers[track as usize] {
            let is_meant = transfer.start.key == asked.key && transfer.assigned.has(lane);
            if is_meant && transfer.position(lane) >= asked.offset {
                transfer.result.get_or_insert(Err(error));
            }
        }
    }

    pub(super) fn recall(&mut self, lanes: LaneSet, slots: Range<usize>) {
        for lane in lanes & self.used {
            self.leases[lane].recall(slots.clone());
        }
        self.plan();
    }

    /// A lane is dead. `name` is given unless the peer's end of it is known to be dead too.
    pub(super) fn lane_down(&mut self, lane: usize, name: Option<u64>) {
        self.leases[lane] = Leases::default();
        for transfer in self.transfers.iter_mut().flatten() {
            if transfer.lane_down(lane) && name.is_some() {
                (transfer.doubtful, self.fence) = (true, name);
            }
        }
        self.plan();
        self.used.set(lane, false);
    }

    pub(super) fn fence(&self) -> Option<u64> {
        self.fence
    }

    /// Nothing can land any more from the lane of [`Self::fence`].
    pub(super) fn lift_fence(&mut self) {
        self.fence = None;
        for transfer in self.transfers.iter_mut().flatten() {
            transfer.doubtful = false;
        }
        self.plan();
    }

    /// Returns the lanes on which a piece that nobody wants has been in flight for too long.
    pub(super) fn tick(&mut self) -> LaneSet {
        let transfers = self.transfers.iter_mut().flatten();
        transfers.fold(LaneSet::NONE, |overdue, it| overdue | it.tick())
    }

    fn plan(&mut self) {
        self.commands = LaneSet::NONE;
        for track in Track::ALL {
            self.plan_transfer(track);
            let transfer = self.transfers[track as usize].as_ref();
            // Its `Return` waits to share a frame with the record's `Ack`.
            let read = transfer.filter(|it| it.result == Some(Ok(())));
            for lane in self.used {
                let in_use = transfer.and_then(|it| it.strips[lane].piece);
                let read = read.filter(|_| self.route.home.has(lane));
                let kept = [read.map(|it| it.start.key), self.upcoming.map(|it| it.key)];
                self.leases[lane].return_spent(track, in_use, kept);
            }
            self.commands = self.commands | transfer.map_or(LaneSet::NONE, |it| it.ready);
        }
        self.plan_upcoming();
        self.output = self.used.that(|lane| self.leases[lane].has_output());
    }

    /// Borrows on each lane from where its strip is likely to start.
    fn plan_upcoming(&mut self) {
        let Some(Upcoming { key, len }) = self.upcoming else {
            return;
        };
        let stripes = self.route.stripes.when(is_worth_striping::<H::Memory>(len));
        let sharers = (self.route.home | stripes) & self.route.running;
        let starts = (0..len).step_by(share::<H::Memory>(len, sharers.len()) as usize);
        for (lane, offset) in sharers.into_iter().zip(starts) {
            self.used.set(lane, true);
            self.leases[lane].ask_ahead(Place { key, offset });
        }
    }

    fn plan_transfer(&mut self, track: Track) {
        let Some(transfer) = &mut self.transfers[track as usize] else {
            return;
        };
        let Route { home, running, .. } = self.route;
        let sharers = home | self.route.stripes.when(transfer.is_striped());
        let is_fenced = track == Track::Region && self.fence.is_some();
        // A write is on one lane at a time, so that one fence covers it.
        let at_work = transfer.in_flight | (transfer.assigned & running);
        let may_spread = transfer.access == Access::READ || at_work.is_empty();
        if transfer.result.is_none() && !is_fenced && may_spread {
            for lane in sharers - transfer.assigned {
                transfer.claim(lane, running, sharers.len());
            }
        }
        self.used = self.used | (transfer.assigned & running);
        transfer.ready = LaneSet::NONE;
        for lane in self.used - transfer.in_flight {
            transfer.strips[lane].piece = None;
        }
        let slots = track.slots();
        let startable = (transfer.assigned & running) - transfer.in_flight;
        for lane in startable.when(transfer.result.is_none() && !is_fenced) {
            match self.leases[lane].find_piece((track, slots), transfer, lane) {
                Ok(piece) => {
                    transfer.strips[lane].piece = piece;
                    transfer.ready.set(lane, piece.is_some());
                }
                Err(error) => {
                    transfer.result = Some(Err(error));
                    for lane in core::mem::take(&mut transfer.ready) {
                        transfer.strips[lane].piece = None;
                    }
                    return;
                }
            }
        }
    }

    /// The lanes for whose frames it has something.
    pub(super) fn output(&self) -> LaneSet {
        self.output
    }

    pub(super) fn transmit(
        &mut self,
        lane: usize,
        channel: u32,
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        if !self.output.has(lane) {
            return Some(());
        }
        self.leases[lane].transmit(channel, frame)?;
        self.output.set(lane, false);
        Some(())
    }

    /// The lanes for whose devices it has something.
    pub(super) fn commands(&self) -> LaneSet {
        self.commands
    }

    /// The next work for a transfer's window.
    pub(super) fn command(&mut self, lane: usize) -> Option<(usize, Command<H::Memory>)> {
        let mut transfers = self.transfers.iter_mut().enumerate();
        let found = transfers.find_map(|(index, transfer)| {
            let transfer = transfer.as_mut().filter(|it| it.ready.has(lane))?;
            let command = Command::Move {
                memory: transfer.memory.clone(),
                offset: transfer.strips[lane].offset,
                remote: transfer.strips[lane].piece?.remote,
                access: transfer.access,
            };
            transfer.ready.set(lane, false);
            transfer.in_flight.set(lane, true);
            transfer.started = true;
            Some((index, command))
        });
        let more = self.transfers.iter().flatten().any(|it| it.ready.has(lane));
        self.commands.set(lane, more);
        found
    }

    pub(super) fn done(&mut self, lane: usize, index: usize, done: Done) {
        if let Some(Some(transfer)) = self.transfers.get_mut(index) {
            transfer.done(lane, done);
            self.plan();
        }
    }
}
