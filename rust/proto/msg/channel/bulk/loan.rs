// SPDX-License-Identifier: GPL-2.0

//! What the lender and the borrower of a loan both know: its kind, its slot and its address.
//!
//! On each queue, each end of a channel lends through [`LOAN_SLOTS`] numbered slots. A slot holds
//! one loan at a time, and the borrower chooses which.

use crate::proto::msg::device::LOAN_SLOTS;

/// Two slots, so that the next record's bulk data can be borrowed while the head's is read.
const BULK_SLOTS: [usize; 2] = [0, 8];
const REGION_SLOTS: [usize; LOAN_SLOTS - BULK_SLOTS.len()] = [1, 2, 3, 4, 5, 6, 7];

/// What a loan covers. The number of the loan's slot implies it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LoanKind {
    /// The bulk data of a record.
    Bulk,
    /// A region that the lender's client has exported.
    Region,
}

impl LoanKind {
    pub(super) const ALL: [Self; 2] = [Self::Bulk, Self::Region];

    pub(super) fn of_slot(slot: usize) -> Self {
        if BULK_SLOTS.contains(&slot) {
            Self::Bulk
        } else {
            Self::Region
        }
    }

    pub(super) fn slots(self) -> &'static [usize] {
        match self {
            Self::Bulk => &BULK_SLOTS,
            Self::Region => &REGION_SLOTS,
        }
    }
}

/// A byte of the lender's memory, as a `Borrow` chunk names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct LoanAddress {
    /// The region's key, or for bulk data the offset of its record. This is not an rkey.
    pub(super) key: u64,
    /// The offset in that region or bulk data.
    pub(super) offset: u32,
}
