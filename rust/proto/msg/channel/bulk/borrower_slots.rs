// SPDX-License-Identifier: GPL-2.0

//! The borrower's slots on one queue: which loans it holds there, and which it has asked for.

use super::loan::{LoanAddress, LoanKind};
use crate::proto::msg::channel::ChunkWriter;
use crate::proto::msg::device::{Access, RemoteRange, LOAN_SLOTS};
use crate::proto::msg::frame::{Borrow, Lend, Return};
use crate::proto::msg::{require, Error, Memory, Violation, BULK_MAX};
use core::ops::Range;

/// The part of a transfer that one RDMA READ or WRITE moves. It lies within one loan.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    /// The slot of that loan.
    pub(super) slot: u8,
    pub(super) remote: RemoteRange,
}

/// Describes the next piece that a transfer wants to move on a queue.
pub(super) struct WantedPiece {
    pub(super) kind: LoanKind,
    pub(super) start: LoanAddress,
    pub(super) max_len: u32,
    pub(super) access: Access,
    /// The offset in the peer's memory at which the whole transfer ends.
    pub(super) transfer_end: u32,
    /// The transfer has moved no byte yet.
    pub(super) is_first: bool,
}

/// A loan that the peer has granted.
#[derive(Clone, Copy)]
struct Loan {
    start: LoanAddress,
    range: RemoteRange,
    /// The length of the whole region or bulk data, of which the loan may cover only a part.
    size: u32,
    access: Access,
    is_recalled: bool,
}

impl Loan {
    /// Checks the whole transfer against the memory that this loan is a part of. If the check were
    /// left to the peer's device, a failure would end the lane for every channel.
    fn check(&self, wanted: &WantedPiece) -> Result<(), Error> {
        if !self.access.allows(wanted.access) {
            Err(Error::Denied)
        } else if wanted.transfer_end > self.size {
            Err(Error::Range)
        } else {
            Ok(())
        }
    }
}

/// One slot, as the borrower sees it.
#[derive(Clone, Copy, Default)]
enum BorrowerSlot {
    #[default]
    Empty,
    BorrowDue(LoanAddress),
    AwaitingLend(LoanAddress),
    Borrowed(Loan),
    ReturnDue,
}

/// The borrower's slots on one queue. The region slots act as a cache of loans.
#[derive(Default)]
pub(super) struct BorrowerSlots {
    slots: [BorrowerSlot; LOAN_SLOTS],
    /// Counts evictions, in order to choose the region slots in turn.
    evictions: usize,
    /// The record for which [`Self::borrow_ahead`] has last asked. It asks only once for each
    /// record, so that a refusal does not lead to an endless series of `Borrow`s.
    last_borrowed_ahead: Option<u64>,
}

impl BorrowerSlots {
    /// Returns the wanted piece if a loan covers its start. Otherwise asks for such a loan, unless
    /// a `Borrow` is already outstanding or no slot is available.
    pub(super) fn find_or_borrow<M: Memory>(
        &mut self,
        wanted: &WantedPiece,
    ) -> Result<Option<Piece>, Error> {
        let LoanAddress { key, offset } = wanted.start;
        let is_bulk = wanted.kind == LoanKind::Bulk;
        // A loan of a region is more likely to serve later transfers if its start is aligned.
        let aligned = offset - offset % M::LOAN_MAX;
        let mut should_align = !is_bulk && wanted.is_first;
        let mut is_borrowing = false;
        let mut available = None;
        for &slot in wanted.kind.slots() {
            match self.slots[slot] {
                BorrowerSlot::Borrowed(loan) if loan.start.key == key && !loan.is_recalled => {
                    loan.check(wanted)?;
                    let skip = offset.checked_sub(loan.start.offset);
                    let covered = skip.and_then(|skip| loan.range.subrange(skip, wanted.max_len));
                    if let Some(remote) = covered {
                        let slot = slot as u8;
                        return Ok(Some(Piece { slot, remote }));
                    }
                    // The lender's loan from the aligned offset was too short to reach the piece.
                    if loan.start.offset == aligned {
                        should_align = false;
                    }
                    if is_bulk {
                        available = Some(slot);
                    }
                }
                // Bulk data is read in the order of the stream, so this loan is no longer needed.
                BorrowerSlot::Borrowed(loan) if is_bulk && loan.start.key <= key => {
                    available = Some(slot);
                }
                BorrowerSlot::Borrowed(_) => {}
                BorrowerSlot::BorrowDue(address) | BorrowerSlot::AwaitingLend(address) => {
                    is_borrowing |= !is_bulk || address.key == key;
                }
                BorrowerSlot::Empty | BorrowerSlot::ReturnDue => {
                    available = available.or(Some(slot));
                }
            }
        }
        if is_borrowing {
            return Ok(None);
        }
        // The region slots are evicted in turn. The `Borrow` for a slot returns its old loan.
        if !is_bulk && available.is_none() {
            let slots = LoanKind::Region.slots();
            self.evictions = self.evictions.wrapping_add(1);
            available = Some(slots[self.evictions % slots.len()]);
        }
        if let Some(slot) = available {
            let offset = if should_align { aligned } else { offset };
            self.slots[slot] = BorrowerSlot::BorrowDue(LoanAddress { key, offset });
        }
        Ok(None)
    }

    /// Asks for the bulk data of a record after the head, if a bulk slot is free.
    pub(super) fn borrow_ahead(&mut self, address: LoanAddress) {
        if self.last_borrowed_ahead == Some(address.key) {
            return;
        }
        for &slot in LoanKind::Bulk.slots() {
            if let BorrowerSlot::Empty | BorrowerSlot::ReturnDue = self.slots[slot] {
                self.slots[slot] = BorrowerSlot::BorrowDue(address);
                self.last_borrowed_ahead = Some(address.key);
                return;
            }
        }
    }

    /// Schedules a `Return` for the unneeded loans of one kind: those that are recalled, and those
    /// of bulk data whose record is not in `kept_records`. The loan of `current_piece` stays.
    pub(super) fn return_unneeded(
        &mut self,
        kind: LoanKind,
        current_piece: Option<Piece>,
        kept_records: [Option<u64>; 2],
    ) {
        for &slot in kind.slots() {
            if let BorrowerSlot::Borrowed(loan) = self.slots[slot] {
                let is_kept =
                    kind == LoanKind::Region || kept_records.contains(&Some(loan.start.key));
                let is_in_use = current_piece.is_some_and(|piece| usize::from(piece.slot) == slot);
                if !is_in_use && (loan.is_recalled || !is_kept) {
                    self.slots[slot] = BorrowerSlot::ReturnDue;
                }
            }
        }
    }

    /// Handles the answer to a `Borrow`. If that is a refusal, returns what was refused and why.
    pub(super) fn handle_lend(
        &mut self,
        lend: &Lend,
    ) -> Result<Option<(LoanAddress, Error)>, Violation> {
        let slot = usize::from(lend.slot);
        let Some(&BorrowerSlot::AwaitingLend(start)) = self.slots.get(slot) else {
            return Err(Violation("loan that was not asked for"));
        };
        if let Some(error) = Error::from_code(lend.status.get()) {
            self.slots[slot] = BorrowerSlot::Empty;
            return Ok(Some((start, error)));
        }
        let len = lend.len.get();
        let size = lend.size.get();
        let left = size.saturating_sub(start.offset);
        require(size <= BULK_MAX && (1..=left).contains(&len), "bad loan")?;
        self.slots[slot] = BorrowerSlot::Borrowed(Loan {
            start,
            range: RemoteRange {
                addr: lend.addr.get(),
                rkey: lend.rkey.get(),
                len,
            },
            size,
            access: Access(lend.access),
            is_recalled: false,
        });
        Ok(None)
    }

    /// Marks the loans in `slots` to be returned. A slot without a loan is not an error, since the
    /// peer's `Recall` may have crossed this end's `Return`.
    pub(super) fn mark_recalled(&mut self, slots: Range<usize>) {
        for slot in self.slots.get_mut(slots).into_iter().flatten() {
            if let BorrowerSlot::Borrowed(loan) = slot {
                loan.is_recalled = true;
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        let mut slots = self.slots.iter();
        slots.all(|slot| matches!(slot, BorrowerSlot::Empty))
    }

    pub(super) fn has_chunks(&self) -> bool {
        let mut slots = self.slots.iter();
        slots.any(|slot| matches!(slot, BorrowerSlot::BorrowDue(_) | BorrowerSlot::ReturnDue))
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        for (number, slot) in (0u32..).zip(&mut self.slots) {
            match *slot {
                BorrowerSlot::BorrowDue(address) => {
                    out.put(&Borrow {
                        key: address.key.into(),
                        offset: address.offset.into(),
                        slot: number.into(),
                    })?;
                    *slot = BorrowerSlot::AwaitingLend(address);
                }
                BorrowerSlot::ReturnDue => {
                    out.put(&Return {
                        slot: number.into(),
                        reserved: 0.into(),
                    })?;
                    *slot = BorrowerSlot::Empty;
                }
                _ => {}
            }
        }
        Some(())
    }
}
