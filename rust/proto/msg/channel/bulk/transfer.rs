// SPDX-License-Identifier: GPL-2.0

//! One transfer to or from borrowed memory, and how it is divided among queues.
//!
//! A queue is assigned a *stripe*, which is a range of the transfer, and moves it one piece at a
//! time. It then gets the next stripe. If a queue stops, the rest of its stripe goes to the next
//! queue that has none.

use super::borrower_slots::{BorrowerSlots, Piece, WantedPiece};
use super::loan::{LoanAddress, LoanKind};
use crate::proto::msg::channel::bindings::QueueAssignment;
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrJob, QueueDevice, WorkResult,
};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{Error, Memory, PEER_RESPONSE_TICKS};
use core::mem::take;
use core::ops::Range;

/// What is left of one queue's stripe.
#[derive(Clone, Copy, Default)]
struct Stripe {
    /// Counted from the start of the local memory.
    offset: u32,
    len: u32,
    /// The piece that is ready to be posted, or is in flight.
    piece: Option<Piece>,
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
pub(super) struct Transfer<M> {
    local: M,
    /// The peer's byte that corresponds to the first byte of `local`.
    remote: LoanAddress,
    len: u32,
    access: Access,
    /// The operation that owns `local`, or `None` if `local` is a buffer for an incoming message.
    op_index: Option<u16>,
    /// The bytes before this offset have been assigned to stripes.
    assigned_end: u32,
    bytes_moved: u32,
    /// Indexed by queue.
    stripes: [Stripe; CHANNEL_QUEUES],
    /// The queues that have a stripe.
    assigned: QueueSet,
    /// The queues that have a piece to post.
    ready: QueueSet,
    /// The queues that have a piece in flight.
    in_flight: QueueSet,
    /// Whether any piece has ever been posted.
    has_started: bool,
    /// A write was in flight on a queue that died, and may still reach the peer's memory.
    has_stale_write: bool,
    result: Option<Result<(), Error>>,
    /// Ticks for which the transfer has had its result without being quiescent.
    drain_ticks: u8,
}

impl<M: Memory> Transfer<M> {
    /// Prepares to move the bytes in `range` of `local`. Any bytes before `range` have already
    /// arrived eagerly.
    ///
    /// `range` is not empty. Its end and `remote.offset` are each at most
    /// [`BULK_MAX`](crate::proto::msg::BULK_MAX), so their sum cannot overflow.
    pub(super) fn new(
        local: M,
        remote: LoanAddress,
        range: Range<u32>,
        access: Access,
        op_index: Option<u16>,
    ) -> Self {
        Self {
            local,
            remote,
            len: range.end,
            access,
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

    pub(super) fn op_index(&self) -> Option<u16> {
        self.op_index
    }

    pub(super) fn is_write(&self) -> bool {
        self.access == Access::WRITE
    }

    pub(super) fn has_started(&self) -> bool {
        self.has_started
    }

    pub(super) fn assigned(&self) -> QueueSet {
        self.assigned
    }

    pub(super) fn ready(&self) -> QueueSet {
        self.ready
    }

    pub(super) fn current_piece(&self, queue: usize) -> Option<Piece> {
        self.stripes[queue].piece
    }

    /// The key of the peer's memory, once the transfer has succeeded.
    pub(super) fn key_if_succeeded(&self) -> Option<u64> {
        (self.result == Some(Ok(()))).then_some(self.remote.key)
    }

    /// Whether no device accesses the local or the remote memory for this transfer.
    pub(super) fn is_quiescent(&self) -> bool {
        self.in_flight.is_empty() && !self.has_stale_write
    }

    /// The transfer's result, once the transfer is quiescent too.
    pub(super) fn final_result(&self) -> Option<Result<(), Error>> {
        self.result.filter(|_| self.is_quiescent())
    }

    /// Replaces any result with [`Error::Cancelled`], so that no further piece is posted.
    pub(super) fn cancel(&mut self) {
        self.result = Some(Err(Error::Cancelled));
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
        let (offset, len) = match (self.assigned - running - self.in_flight).first() {
            Some(stopped) => {
                self.assigned.set(stopped, false);
                self.ready.set(stopped, false);
                let stripe = take(&mut self.stripes[stopped]);
                (stripe.offset, stripe.len)
            }
            None => {
                let offset = self.assigned_end;
                let len = (self.len - offset).min(stripe_len::<M>(self.len, queue_count));
                self.assigned_end += len;
                (offset, len)
            }
        };
        self.stripes[queue].offset = offset;
        self.stripes[queue].len = len;
        self.assigned.set(queue, len > 0);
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
    pub(super) fn prepare_pieces(
        &mut self,
        kind: LoanKind,
        running: QueueSet,
        slots: &mut [BorrowerSlots],
    ) {
        if self.result.is_some() {
            return;
        }
        for queue in (self.assigned & running) - self.in_flight {
            let wanted = WantedPiece {
                kind,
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
    pub(super) fn post_piece<D: QueueDevice<M>>(
        &mut self,
        job: MrJob,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<(), DeviceRefusal> {
        let queue = dma.queue;
        let stripe = self.stripes[queue];
        let Some(Piece { remote, .. }) = stripe.piece.filter(|_| self.ready.contains(queue)) else {
            return Ok(());
        };
        let span = LocalRange {
            memory: &self.local,
            offset: stripe.offset,
            len: remote.len,
        };
        let token = dma.token(job);
        match dma
            .device
            .transfer(span, remote, self.access, dma.priority, token)
        {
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
    pub(super) fn handle_completion(&mut self, queue: usize, done: WorkResult) {
        self.in_flight.set(queue, false);
        match done {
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

    pub(super) fn set_stale_write(&mut self, has_stale_write: bool) {
        self.has_stale_write = has_stale_write;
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
