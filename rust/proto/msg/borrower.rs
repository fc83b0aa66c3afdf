// SPDX-License-Identifier: GPL-2.0

//! Transfers to and from the peer's memory: reads and writes of its regions, and the fetching of
//! the bulk data that it sends.
//!
//! A transfer borrows an extent, checks it, moves what lies in it, and goes on to the next. Loans
//! of regions are kept, so that further reads and writes leave the peer's CPU alone.

use super::dma::{Access, Command, Done, Extent, EXTENT_MAX, SLOTS, TRANSFERS};
use super::frame::{Borrow, Lend, Return, Writer};
use super::lender::BULK_SLOT;
use super::{require, Error, Violation, BULK_MAX, HANDSHAKE_TICKS};
use core::ops::Range;

/// What a transfer is for. There is at most one of each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Track {
    Bulk,
    Region,
}

impl Track {
    pub(super) const ALL: [Self; TRANSFERS] = [Self::Bulk, Self::Region];

    fn slots(self) -> Range<usize> {
        match self {
            Self::Bulk => BULK_SLOT..BULK_SLOT + 1,
            Self::Region => BULK_SLOT + 1..SLOTS,
        }
    }
}

/// A place in the peer's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) key: u64,
    pub(super) offset: u32,
}

#[derive(Clone, Copy)]
struct Held {
    start: Place,
    extent: Extent,
    size: u32,
    access: Access,
    recalled: bool,
}

#[derive(Clone, Copy, Default)]
enum Lease {
    #[default]
    Empty,
    /// A `Borrow` is to be sent.
    Wanted(Place),
    Asked(Place),
    Held(Held),
    /// A `Return` is to be sent.
    Returning,
}

/// The next piece of a transfer, within the lease in `slot`.
#[derive(Clone, Copy)]
struct Piece {
    slot: usize,
    remote: Extent,
}

pub(super) struct Transfer<M> {
    memory: M,
    start: Place,
    len: u32,
    access: Access,
    /// The operation whose memory it is, if any.
    pub(super) op: Option<u16>,
    moved: u32,
    piece: Option<Piece>,
    in_flight: bool,
    /// Whether a piece has ever been in flight.
    pub(super) started: bool,
    result: Option<Result<(), Error>>,
    /// Ticks for which an unwanted piece has been in flight.
    overdue: u8,
}

impl<M> Transfer<M> {
    /// `start.offset` and `len` are each at most [`BULK_MAX`], and `len` is not 0.
    pub(super) fn new(memory: M, start: Place, len: u32, access: Access, op: Option<u16>) -> Self {
        Self {
            memory,
            start,
            len,
            access,
            op,
            moved: 0,
            piece: None,
            in_flight: false,
            started: false,
            result: None,
            overdue: 0,
        }
    }

    /// Its result, once no device touches its memory.
    pub(super) fn finished(&self) -> Option<Result<(), Error>> {
        self.result.filter(|_| !self.in_flight)
    }

    fn position(&self) -> u32 {
        self.start.offset + self.moved
    }

    fn is_ready(&self) -> bool {
        self.piece.is_some() && !self.in_flight
    }

    /// Checks the whole transfer against a loan of its key, so that the peer's device never has to.
    fn check(&self, held: &Held) -> Result<(), Error> {
        if !held.access.allows(self.access) {
            Err(Error::Denied)
        } else if self.start.offset + self.len > held.size {
            Err(Error::Range)
        } else {
            Ok(())
        }
    }

    fn part_within(&self, held: &Held) -> Option<Extent> {
        let skip = self.position().checked_sub(held.start.offset)?;
        let left = held.extent.len.checked_sub(skip).filter(|&left| left > 0)?;
        Some(Extent {
            addr: held.extent.addr.wrapping_add(skip.into()),
            rkey: held.extent.rkey,
            len: left.min(self.len - self.moved).min(EXTENT_MAX),
        })
    }
}

pub(super) struct Borrower<M> {
    leases: [Lease; SLOTS],
    transfers: [Option<Transfer<M>>; TRANSFERS],
    /// Counts the region leases that were pushed out.
    evictions: usize,
    /// Whether there has ever been a transfer, which spares most channels any search.
    used: bool,
}

impl<M: Clone> Borrower<M> {
    pub(super) fn new() -> Self {
        Self {
            leases: Default::default(),
            transfers: Default::default(),
            evictions: 0,
            used: false,
        }
    }

    pub(super) fn transfer(&self, track: Track) -> Option<&Transfer<M>> {
        self.transfers[track as usize].as_ref()
    }

    pub(super) fn start(&mut self, track: Track, transfer: Transfer<M>) {
        self.transfers[track as usize] = Some(transfer);
        self.used = true;
        self.plan();
    }

    /// Forgets a finished transfer.
    pub(super) fn clear(&mut self, track: Track) {
        self.transfers[track as usize] = None;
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
        let mut transfers = self.transfers.iter().flatten();
        transfers.all(|transfer| !transfer.in_flight)
    }

    pub(super) fn lend(&mut self, chunk: &Lend) -> Result<(), Violation> {
        let slot = usize::from(chunk.slot);
        let Some(&Lease::Asked(start)) = self.leases.get(slot) else {
            return Err(Violation("loan that was not asked for"));
        };
        if let Some(error) = Error::from_code(chunk.status.get()) {
            self.leases[slot] = Lease::Empty;
            self.refused(slot, start, error);
        } else {
            let (len, size) = (chunk.len.get(), chunk.size.get());
            let left = size.saturating_sub(start.offset);
            require(size <= BULK_MAX && (1..=left).contains(&len), "bad loan")?;
            self.leases[slot] = Lease::Held(Held {
                start,
                extent: Extent {
                    addr: chunk.addr.get(),
                    rkey: chunk.rkey.get(),
                    len,
                },
                size,
                access: Access(chunk.access),
                recalled: false,
            });
        }
        self.plan();
        Ok(())
    }

    /// Fails the transfer that a refusal bears on. It may have been meant for an earlier one.
    fn refused(&mut self, slot: usize, asked: Place, error: Error) {
        if let Some(transfer) = &mut self.transfers[usize::from(slot != BULK_SLOT)] {
            if transfer.start.key == asked.key && transfer.position() >= asked.offset {
                transfer.result.get_or_insert(Err(error));
            }
        }
    }

    /// A recall that finds no loan has crossed its return.
    pub(super) fn recall(&mut self, slots: Range<usize>) {
        for lease in self.leases.get_mut(slots).into_iter().flatten() {
            if let Lease::Held(held) = lease {
                held.recalled = true;
            }
        }
        self.plan();
    }

    /// The lane is dead. What was in flight is done again on the next one.
    pub(super) fn lane_down(&mut self) {
        self.leases = Default::default();
        for transfer in self.transfers.iter_mut().flatten() {
            (transfer.in_flight, transfer.overdue) = (false, 0);
        }
        self.plan();
    }

    /// Returns whether a piece that nobody wants has been in flight for too long.
    pub(super) fn tick(&mut self) -> bool {
        let mut overdue = false;
        for transfer in self.transfers.iter_mut().flatten() {
            if transfer.in_flight && transfer.result.is_some() {
                transfer.overdue = transfer.overdue.saturating_add(1);
                overdue |= transfer.overdue > HANDSHAKE_TICKS;
            }
        }
        overdue
    }

    fn plan(&mut self) {
        for track in Track::ALL {
            let mut transfer = self.transfers[track as usize].take();
            if let Some(transfer) = transfer.as_mut().filter(|transfer| !transfer.in_flight) {
                transfer.piece = None;
                if transfer.result.is_none() {
                    self.find_piece(track, transfer);
                }
            }
            let in_use = transfer.as_ref().and_then(|transfer| transfer.piece);
            for slot in track.slots() {
                if let Lease::Held(held) = self.leases[slot] {
                    let spent = held.recalled || track == Track::Bulk;
                    if spent && in_use.is_none_or(|piece| piece.slot != slot) {
                        self.leases[slot] = Lease::Returning;
                    }
                }
            }
            self.transfers[track as usize] = transfer;
        }
    }

    /// Finds the lease for the next piece, or else asks for one.
    fn find_piece(&mut self, track: Track, transfer: &mut Transfer<M>) {
        let key = transfer.start.key;
        let position = transfer.position();
        // A loan from a round offset is the most likely to serve later transfers too.
        let round = position - position % EXTENT_MAX;
        let mut offset = if transfer.moved == 0 { round } else { position };
        let (mut asking, mut empty) = (false, None);
        for slot in track.slots() {
            match self.leases[slot] {
                Lease::Held(held) if held.start.key == key && !held.recalled => {
                    if let Err(error) = transfer.check(&held) {
                        transfer.result = Some(Err(error));
                        return;
                    }
                    if let Some(remote) = transfer.part_within(&held) {
                        transfer.piece = Some(Piece { slot, remote });
                        return;
                    }
                    if held.start.offset == round {
                        offset = position;
                    }
                }
                Lease::Held(_) => {}
                Lease::Wanted(_) | Lease::Asked(_) => asking = true,
                Lease::Empty | Lease::Returning => empty = empty.or(Some(slot)),
            }
        }
        if !asking {
            let slot = empty.unwrap_or_else(|| self.evict(track));
            self.leases[slot] = Lease::Wanted(Place { key, offset });
        }
    }

    fn evict(&mut self, track: Track) -> usize {
        if track == Track::Region {
            self.evictions = self.evictions.wrapping_add(1);
        }
        track.slots().start + self.evictions % track.slots().len()
    }

    pub(super) fn has_output(&self) -> bool {
        let due = |lease: &Lease| matches!(lease, Lease::Wanted(_) | Lease::Returning);
        self.used && self.leases.iter().any(due)
    }

    pub(super) fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        if !self.used {
            return Some(());
        }
        for (slot, lease) in (0u32..).zip(&mut self.leases) {
            let slot = slot.into();
            match *lease {
                Lease::Wanted(place) => {
                    let (key, offset) = (place.key.into(), place.offset.into());
                    frame.put(channel, &Borrow { key, offset, slot })?;
                    *lease = Lease::Asked(place);
                }
                Lease::Returning => {
                    let reserved = 0.into();
                    frame.put(channel, &Return { slot, reserved })?;
                    *lease = Lease::Empty;
                }
                _ => {}
            }
        }
        Some(())
    }

    pub(super) fn has_command(&self) -> bool {
        self.transfers.iter().flatten().any(Transfer::is_ready)
    }

    /// The next work for a transfer's window.
    pub(super) fn command(&mut self) -> Option<(usize, Command<M>)> {
        let mut transfers = self.transfers.iter_mut().enumerate();
        transfers.find_map(|(index, transfer)| {
            let transfer = transfer.as_mut().filter(|transfer| transfer.is_ready())?;
            let command = Command::Move {
                memory: transfer.memory.clone(),
                offset: transfer.moved,
                remote: transfer.piece?.remote,
                access: transfer.access,
            };
            (transfer.in_flight, transfer.started) = (true, true);
            Some((index, command))
        })
    }

    pub(super) fn done(&mut self, index: usize, done: Done) {
        if let Some(Some(transfer)) = self.transfers.get_mut(index) {
            transfer.in_flight = false;
            match done {
                Done::Moved(len) => transfer.moved += len,
                Done::Refused => _ = transfer.result.get_or_insert(Err(Error::Device)),
                _ => {}
            }
            if transfer.moved >= transfer.len {
                transfer.result.get_or_insert(Ok(()));
            }
            self.plan();
        }
    }
}
