// SPDX-License-Identifier: GPL-2.0

//! One transfer to or from borrowed memory, and how it is divided among queues.
//!
//! A queue is assigned a *stripe*, which is a range of the transfer, and moves it one piece at a
//! time. It then gets the next stripe. If a queue stops, the rest of its stripe goes to the next
//! queue that has none.

use super::borrower_slots::{BorrowerSlots, Piece, WantedPiece};
use super::loan::{LoanAddress, LoanKind};
use crate::proto::msg::channel::{operations::PendingOp, OpKind, PostResult, QueueAssignment};
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrJob, QueueDevice, WorkResult,
};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{Error, Host, Memory, Operation as _, BULK_MAX, PEER_RESPONSE_TICKS};
use core::mem::take;
use core::ops::Range;

/// What is left of one queue's stripe.
#[derive(Clone, Copy, Default)]
pub(super) struct Stripe {
    /// Counted from the start of the local memory.
    offset: u32,
    len: u32,
    /// The piece that is ready to be posted, or is in flight.
    pub(super) piece: Option<Piece>,
}

/// The queues that share a read of `len` bytes.
pub(super) fn queues_for_read<M: Memory>(route: &QueueAssignment, len: u32) -> QueueSet {
    route.home | route.stripes.only_if(len >= 2 * M::STRIPE_MIN)
}

/// The length of a stripe when `queue_count` queues share `len` bytes. It is never 0.
pub(super) fn stripe_len<M: Memory>(len: u32, queue_count: u32) -> u32 {
    let even_share = match queue_count {
        0 | 1 => len,
        _ => (len / queue_count).next_multiple_of(M::STRIPE_MIN),
    };
    even_share.clamp(1, M::LOAN_MAX)
}

/// A read or write of a region, or a read of a record's bulk data.
///
/// A transfer is part of the borrower's state, and only the borrower uses it.
pub(super) struct Transfer<M> {
    kind: LoanKind,
    local: M,
    /// The peer's byte that corresponds to the first byte of `local`.
    pub(super) remote: LoanAddress,
    len: u32,
    access: Access,
    /// The operation that owns `local`, or `None` if `local` is a buffer for an incoming message.
    pub(super) op_index: Option<u16>,
    /// The bytes before this offset have been assigned to stripes.
    assigned_end: u32,
    bytes_moved: u32,
    /// Indexed by queue.
    pub(super) stripes: [Stripe; CHANNEL_QUEUES],
    /// The queues that have a stripe.
    pub(super) assigned: QueueSet,
    /// The queues that have a piece to post.
    pub(super) ready: QueueSet,
    /// The queues that have a piece in flight.
    pub(super) in_flight: QueueSet,
    /// Whether any piece has ever been posted.
    pub(super) has_started: bool,
    /// A write was in flight on a queue that died, and may still reach the peer's memory.
    pub(super) has_stale_write: bool,
    /// Once this is set, no further piece is posted.
    pub(super) result: Option<Result<(), Error>>,
    /// Ticks for which the transfer has had its result without being quiescent.
    drain_ticks: u8,
}

impl<M: Memory> Transfer<M> {
    /// Prepares to read `range` of the bulk data of the record at the offset `key` into `local`.
    /// Any bytes before `range` have already arrived eagerly.
    ///
    /// `range` is not empty, and its end is at most [`BULK_MAX`].
    pub(super) fn of_bulk(local: M, key: u64, range: Range<u32>, op_index: Option<u16>) -> Self {
        Self {
            kind: LoanKind::Bulk,
            local,
            remote: LoanAddress { key, offset: 0 },
            len: range.end,
            access: Access::READ,
            op_index,
            assigned_end: range.start,
            bytes_moved: range.start,
            stripes: Default::default(),
            assigned: QueueSet::NONE,
            ready: QueueSet::NONE,
            in_flight: QueueSet::NONE,
            has_started: false,
            has_stale_write: false,
            result: None,
            drain_ticks: 0,
        }
    }

    /// Prepares the transfer of a read or write operation.
    pub(super) fn of_region<H: Host<Memory = M>>(op: &PendingOp<H>) -> Self {
        let local = op.payload.bulk();
        let mut transfer = Self::of_bulk(local.clone(), op.id, 0..local.size(), Some(op.index));
        transfer.kind = LoanKind::Region;
        // No region is longer than `BULK_MAX`, so the peer refuses a clamped offset too. The sum of
        // a clamped offset and a length cannot overflow.
        transfer.remote.offset = op.offset.unwrap_or(0).min(BULK_MAX.into()) as u32;
        if op.kind == OpKind::Write {
            transfer.access = Access::WRITE;
        }
        transfer
    }

    pub(super) fn is_write(&self) -> bool {
        self.access == Access::WRITE
    }

    /// Whether no device accesses the local or the remote memory for this transfer.
    pub(super) fn is_quiescent(&self) -> bool {
        self.in_flight.is_empty() && !self.has_stale_write
    }

    /// The offset in the peer's memory at which a queue's stripe continues.
    fn remote_offset(&self, queue: usize) -> u32 {
        self.remote.offset + self.stripes[queue].offset
    }

    /// Gives a stripe to each queue that should have one and has none.
    ///
    /// A write keeps to one queue at a time. A later signal proves that the data has arrived only
    /// on the same queue, and after a failure there is then only one `Down` to wait for.
    pub(super) fn assign_stripes(&mut self, route: &QueueAssignment) {
        let active = self.in_flight | (self.assigned & route.running);
        if self.result.is_some() || (self.is_write() && !active.is_empty()) {
            return;
        }
        let queues = if self.is_write() {
            route.home
        } else {
            queues_for_read::<M>(route, self.len)
        };
        for queue in queues - self.assigned {
            self.assign_stripe(queue, route.running, queues.len());
        }
    }

    /// Gives `queue` the stripe of a queue that has stopped running, or else a new stripe.
    fn assign_stripe(&mut self, queue: usize, running: QueueSet, queue_count: u32) {
        if let Some(stopped) = (self.assigned - running - self.in_flight).first() {
            self.assigned.set(stopped, false);
            self.ready.set(stopped, false);
            let stripe = take(&mut self.stripes[stopped]);
            self.stripes[queue].offset = stripe.offset;
            self.stripes[queue].len = stripe.len;
        } else {
            let len = (self.len - self.assigned_end).min(stripe_len::<M>(self.len, queue_count));
            self.stripes[queue].offset = self.assigned_end;
            self.stripes[queue].len = len;
            self.assigned_end += len;
        }
        self.assigned.set(queue, self.stripes[queue].len > 0);
    }

    /// Discards the pieces that have not been posted on `queues`, since their loans may be gone.
    pub(super) fn discard_ready_pieces(&mut self, queues: QueueSet) {
        self.ready = QueueSet::NONE;
        for queue in queues - self.in_flight {
            self.stripes[queue].piece = None;
        }
    }

    /// Finds the next piece for each of the `running` queues that can post one, or else borrows
    /// the memory for the piece on that queue. `slots` is indexed by queue.
    pub(super) fn prepare_pieces(&mut self, running: QueueSet, slots: &mut [BorrowerSlots]) {
        if self.result.is_some() {
            return;
        }
        for queue in (self.assigned & running) - self.in_flight {
            let wanted = WantedPiece {
                kind: self.kind,
                start: LoanAddress {
                    key: self.remote.key,
                    offset: self.remote_offset(queue),
                },
                max_len: self.stripes[queue].len,
                access: self.access,
                transfer_end: self.remote.offset + self.len,
                is_first: self.bytes_moved == 0,
            };
            match slots[queue].find_or_borrow::<M>(&wanted) {
                Ok(piece) => {
                    self.stripes[queue].piece = piece;
                    self.ready.set(queue, piece.is_some());
                }
                Err(error) => {
                    self.result = Some(Err(error));
                    return self.discard_ready_pieces(self.ready);
                }
            }
        }
    }

    /// Posts the piece that is ready on the queue of `dma`, if there is one.
    pub(super) fn post<D: QueueDevice<M>>(&mut self, dma: &mut DmaContext<'_, D>) -> PostResult {
        let queue = dma.queue;
        let stripe = self.stripes[queue];
        let remote = match stripe.piece {
            Some(piece) if self.ready.contains(queue) => piece.remote,
            _ => return Ok(()),
        };
        let local = LocalRange {
            memory: &self.local,
            offset: stripe.offset,
            len: remote.len,
        };
        let token = dma.token(MrJob::Transfer(self.kind as u8));
        let device = &mut *dma.device;
        match device.transfer(local, remote, self.access, dma.priority, token) {
            Ok(_) => {
                self.in_flight.set(queue, true);
                self.has_started = true;
            }
            Err(DeviceRefusal::Permanent) => self.handle_completion(queue, WorkResult::AccessError),
            Err(refusal) => return Err(refusal),
        }
        Ok(())
    }

    /// Handles the end of the piece on a queue.
    pub(super) fn handle_completion(&mut self, queue: usize, result: WorkResult) {
        self.in_flight.set(queue, false);
        match result {
            WorkResult::Transferred(len) => {
                let stripe = &mut self.stripes[queue];
                let len = len.min(stripe.len);
                stripe.offset += len;
                stripe.len -= len;
                self.assigned.set(queue, stripe.len > 0);
                self.bytes_moved += len;
            }
            WorkResult::AccessError => _ = self.result.get_or_insert(Err(Error::Device)),
            WorkResult::Reclaimed => {}
        }
        if self.bytes_moved == self.len {
            self.result.get_or_insert(Ok(()));
        }
    }

    /// Fails the transfer if it depends on a loan that the peer has refused on a queue. The
    /// `Borrow` may instead have been sent for an earlier transfer, or for a later record.
    pub(super) fn handle_refused_loan(&mut self, queue: usize, refused: LoanAddress, error: Error) {
        if self.remote.key == refused.key
            && self.assigned.contains(queue)
            && self.remote_offset(queue) >= refused.offset
        {
            self.result.get_or_insert(Err(error));
        }
    }

    /// Handles the death of a queue, whose piece in flight has to be repeated. Returns whether that
    /// piece was a write.
    pub(super) fn handle_queue_down(&mut self, queue: usize) -> bool {
        let was_in_flight = self.in_flight.contains(queue);
        self.in_flight.set(queue, false);
        if was_in_flight {
            self.drain_ticks = 0;
        }
        was_in_flight && self.is_write()
    }

    /// Counts a tick. Returns the queues on which a piece has stayed in flight for too long after
    /// the transfer failed or was cancelled.
    pub(super) fn tick(&mut self) -> QueueSet {
        if self.result.is_some() && !self.is_quiescent() {
            self.drain_ticks = self.drain_ticks.saturating_add(1);
        }
        let is_overdue = self.drain_ticks > PEER_RESPONSE_TICKS;
        // No packet lives this long, and the client must not wait for a dead peer's `Down`.
        self.has_stale_write &= !is_overdue;
        self.in_flight.only_if(is_overdue)
    }
}
