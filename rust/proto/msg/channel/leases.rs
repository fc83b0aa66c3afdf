// SPDX-License-Identifier: GPL-2.0

//! What one end of a channel has borrowed on one queue, and which slot holds what.

use super::transfer::{Piece, Place, Transfer};
use crate::proto::msg::device::{Access, Extent, SLOTS};
use crate::proto::msg::frame::{Borrow, Lend, Return, Writer};
use crate::proto::msg::{require, Error, Memory, Violation, BULK_MAX};
use core::ops::Range;

/// The slots for bulk data. The rest are for regions.
const BULK_SLOTS: [usize; 2] = [0, 8];
const REGION_SLOTS: [usize; SLOTS - BULK_SLOTS.len()] = [1, 2, 3, 4, 5, 6, 7];

/// What a transfer is for. There is at most one of each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Track {
    Bulk,
    Region,
}

impl Track {
    pub(super) const ALL: [Self; 2] = [Self::Bulk, Self::Region];

    pub(super) fn of_slot(slot: usize) -> Self {
        match BULK_SLOTS.contains(&slot) {
            true => Self::Bulk,
            false => Self::Region,
        }
    }

    pub(super) fn slots(self) -> &'static [usize] {
        match self {
            Self::Bulk => &BULK_SLOTS,
            Self::Region => &REGION_SLOTS,
        }
    }
}

#[derive(Clone, Copy)]
struct Held {
    start: Place,
    extent: Extent,
    size: u32,
    access: Access,
    recalled: bool,
}

impl Held {
    /// Checks a whole transfer against a loan of its key, so that the peer's device never has to.
    fn check<M>(&self, transfer: &Transfer<M>) -> Result<(), Error> {
        if !self.access.allows(transfer.access) {
            Err(Error::Denied)
        } else if transfer.start.offset + transfer.len > self.size {
            Err(Error::Range)
        } else {
            Ok(())
        }
    }

    /// As much as it covers of `len` bytes at `position`.
    fn part(&self, position: u32, len: u32) -> Option<Extent> {
        self.extent
            .part(position.checked_sub(self.start.offset)?, len)
    }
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

#[derive(Default)]
pub(super) struct Leases {
    slots: [Lease; SLOTS],
    /// Counts the region leases that were pushed out.
    evictions: usize,
    /// The last key that was asked for ahead, so that a refusal is not asked for again.
    asked_ahead: Option<u64>,
}

impl Leases {
    /// Finds the lease for the next piece of a queue's strip, or else asks for one in `slots`.
    pub(super) fn find_piece<M: Memory>(
        &mut self,
        (track, slots): (Track, &[usize]),
        transfer: &Transfer<M>,
        queue: usize,
    ) -> Result<Option<Piece>, Error> {
        let (key, position) = (transfer.start.key, transfer.position(queue));
        let is_bulk = track == Track::Bulk;
        // A loan from a round offset is the most likely to serve later transfers too.
        let round = position - position % M::EXTENT_MAX;
        let is_fresh = !is_bulk && transfer.moved == 0;
        let mut offset = if is_fresh { round } else { position };
        let (mut asking, mut free) = (false, None);
        for &slot in slots {
            match self.slots[slot] {
                Lease::Held(held) if held.start.key == key && !held.recalled => {
                    held.check(transfer)?;
                    if let Some(remote) = held.part(position, transfer.strips[queue].len) {
                        let slot = slot as u8;
                        return Ok(Some(Piece { slot, remote }));
                    }
                    if held.start.offset == round {
                        offset = position;
                    }
                    if is_bulk {
                        free = Some(slot);
                    }
                }
                // The keys of records ascend.
                Lease::Held(held) if is_bulk && held.start.key <= key => free = Some(slot),
                Lease::Held(_) => {}
                Lease::Wanted(place) | Lease::Asked(place) => {
                    asking |= !is_bulk || place.key == key
                }
                Lease::Empty | Lease::Returning => free = free.or(Some(slot)),
            }
        }
        if !asking {
            if let Some(slot) = free.or_else(|| (!is_bulk).then(|| self.evict())) {
                self.slots[slot] = Lease::Wanted(Place { key, offset });
            }
        }
        Ok(None)
    }

    fn evict(&mut self) -> usize {
        self.evictions = self.evictions.wrapping_add(1);
        REGION_SLOTS[self.evictions % REGION_SLOTS.len()]
    }

    /// Asks for the bulk data of a later record, once, if a slot is free.
    pub(super) fn ask_ahead(&mut self, place: Place) {
        let is_free = |&slot: &usize| matches!(self.slots[slot], Lease::Empty | Lease::Returning);
        let free = BULK_SLOTS.into_iter().find(is_free);
        if let Some(slot) = free.filter(|_| self.asked_ahead != Some(place.key)) {
            (self.slots[slot], self.asked_ahead) = (Lease::Wanted(place), Some(place.key));
        }
    }

    /// Gives back what is recalled, and bulk data whose key is not `kept`, unless it is in use.
    pub(super) fn return_spent(
        &mut self,
        track: Track,
        in_use: Option<Piece>,
        kept: [Option<u64>; 2],
    ) {
        for &slot in track.slots() {
            if let Lease::Held(held) = self.slots[slot] {
                let is_kept = track == Track::Region || kept.contains(&Some(held.start.key));
                let is_used = in_use.is_some_and(|piece| usize::from(piece.slot) == slot);
                if !is_used && (held.recalled || !is_kept) {
                    self.slots[slot] = Lease::Returning;
                }
            }
        }
    }

    /// Takes the answer to a `Borrow`. Returns what was refused, and why, if it is a refusal.
    pub(super) fn lend(&mut self, chunk: &Lend) -> Result<Option<(Place, Error)>, Violation> {
        let slot = usize::from(chunk.slot);
        let Some(&Lease::Asked(start)) = self.slots.get(slot) else {
            return Err(Violation("loan that was not asked for"));
        };
        if let Some(error) = Error::from_code(chunk.status.get()) {
            self.slots[slot] = Lease::Empty;
            return Ok(Some((start, error)));
        }
        let (len, size) = (chunk.len.get(), chunk.size.get());
        let left = size.saturating_sub(start.offset);
        require(size <= BULK_MAX && (1..=left).contains(&len), "bad loan")?;
        self.slots[slot] = Lease::Held(Held {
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
        Ok(None)
    }

    /// A recall that finds no loan has crossed its return.
    pub(super) fn recall(&mut self, slots: Range<usize>) {
        for lease in self.slots.get_mut(slots).into_iter().flatten() {
            if let Lease::Held(held) = lease {
                held.recalled = true;
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.iter().all(|lease| matches!(lease, Lease::Empty))
    }

    pub(super) fn has_output(&self) -> bool {
        let due = |lease: &Lease| matches!(lease, Lease::Wanted(_) | Lease::Returning);
        self.slots.iter().any(due)
    }

    pub(super) fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        for (slot, lease) in (0u32..).zip(&mut self.slots) {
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
}
