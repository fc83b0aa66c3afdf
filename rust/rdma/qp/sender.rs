// SPDX-License-Identifier: GPL-2.0

//! Sending frames, and handling the send queue's completions.

use kernel::{prelude::*, sync::Arc};

use super::{
    bulk::BulkDevice,
    send_queue::Verb,
    tag::{WrId, WrTag},
    QpSize,
};
use crate::{
    bindings,
    proto::msg::{
        device::{WorkResult, WorkToken},
        queue::{OutgoingFrame, SendContext},
    },
    rdma::{
        dma::{Direction, DmaBuffer},
        pd::ProtectionDomain,
    },
};

/// What a completion has finished, apart from making room in the send queue.
pub(crate) enum SendCompletion {
    Nothing,
    Frame(SendContext),
    Bulk(WorkToken, WorkResult),
}

/// The sending side of a queue pair: a ring of buffers for frames, and the [`BulkDevice`].
///
/// It is reached through the [`SendHalf`](super::SendHalf), which a running queue keeps under its
/// `sending` spinlock, with interrupts off.
///
/// # Invariants
///
/// The device owns the `taken - returned` buffers before `next` in the ring, and no others.
pub(crate) struct QpSender {
    pub(crate) bulk: BulkDevice,
    ring: KVec<DmaBuffer>,
    next: usize,
    /// Wrapping counts of buffers: all that the device was given, those up to the latest signalled
    /// send, and those whose sends have completed.
    taken: u8,
    signalled: u8,
    returned: u8,
    /// The buffer at `next` has been synced for the CPU.
    is_open: bool,
    inline_max: usize,
}

impl QpSender {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        bulk: BulkDevice,
        size: &QpSize,
    ) -> Result<Self> {
        let count = size.send_frames.into();
        Ok(Self {
            bulk,
            ring: DmaBuffer::new_array(domain, count, size.frame_size, Direction::DMA_TO_DEVICE)?,
            next: 0,
            taken: 0,
            signalled: 0,
            returned: 0,
            is_open: false,
            inline_max: 0,
        })
    }

    /// # Safety
    ///
    /// `qp` must be in the sender's domain, and be valid whenever a method is called, until
    /// [`BulkDevice::shut_down`]. It must be destroyed before that call and before the drop.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp, inline_max: u32) {
        self.inline_max = inline_max as usize;
        // SAFETY: The caller keeps `qp` valid while it is used. By their invariants, the ring and
        // the pool keep what a work request names until it completes. Otherwise they and the fence
        // keep it until `shut_down` or the drop, which the caller makes after destroying `qp`.
        unsafe { self.bulk.send_queue.attach(qp) };
    }

    /// Whether the device can lend memory that the CPU goes on using.
    pub(crate) fn is_coherent(&self) -> bool {
        self.ring.first().is_some_and(DmaBuffer::is_device_coherent)
    }

    /// Returns the buffer in which to build the next frame, and the device for the work requests
    /// that have to be posted ahead of the frame.
    ///
    /// Returns `None` while all buffers are in flight or the send queue is full, and then a
    /// completion will follow. On iWARP, the acceptor must not send until a frame has arrived.
    pub(crate) fn next_frame(&mut self) -> Option<(&mut [u8], &mut BulkDevice)> {
        let in_flight = usize::from(self.taken.wrapping_sub(self.returned));
        if in_flight >= self.ring.len() || !self.bulk.send_queue.has_room(1) {
            return None;
        }
        let buffer = self.ring.get_mut(self.next)?;
        if !core::mem::replace(&mut self.is_open, true) {
            buffer.sync_for_cpu(usize::MAX);
        }
        Some((buffer.bytes_mut(), &mut self.bulk))
    }

    /// Sends the frame in the buffer of [`Self::next_frame`], at the latest on [`Self::flush`].
    #[inline(always)]
    pub(crate) fn send(&mut self, frame: OutgoingFrame) {
        let count = self.ring.len();
        let buffer = match self.ring.get_mut(self.next) {
            Some(buffer) if self.is_open => buffer,
            _ => return,
        };
        let context = frame.context;
        let queue = &mut self.bulk.send_queue;
        let mut sge = buffer.sge(frame.len);
        let is_inline = frame.len <= self.inline_max;
        let verb = Verb::Send {
            is_inline,
            invalidate: frame.invalidate,
        };
        if is_inline {
            // The send is posted at once, because only posting copies inline data, and the next
            // frame is built in the same buffer.
            sge.addr = buffer.bytes().as_ptr() as u64;
            let buffers = self.taken;
            let tag = WrTag::Send { buffers, context };
            return queue.post_with(verb, sge, tag, context.needs_completion);
        }
        // INVARIANT: The buffer passes to the device.
        buffer.sync_for_device(frame.len);
        let buffers = self.taken.wrapping_add(1);
        self.taken = buffers;
        self.is_open = false;
        self.next += 1;
        if self.next == count {
            self.next = 0;
        }
        // A completion is needed for each half of the ring, to get the buffers back in time.
        let unsignalled = usize::from(buffers.wrapping_sub(self.signalled));
        let signal = context.needs_completion || 2 * unsignalled >= count;
        if signal {
            self.signalled = buffers;
        }
        queue.push(verb, &[sge], WrTag::Send { buffers, context }, signal);
    }

    /// Whether the owner has to call [`Self::flush`] or [`BulkDevice::take_bounce_limit_hit`], or
    /// to refill the pool.
    pub(crate) fn has_work(&self) -> bool {
        self.bulk.send_queue.has_unposted()
            || self.bulk.bounced_bytes != 0
            || self.bulk.pool.needs_refill()
    }

    /// Posts the work requests that have been queued.
    pub(crate) fn flush(&mut self) {
        self.bulk.send_queue.post();
    }

    /// Handles a completion of the send queue. Call [`Self::flush`] afterwards.
    pub(crate) fn handle_completion(&mut self, id: WrId) -> SendCompletion {
        self.bulk.send_queue.retire(id);
        self.bulk.invalidate_waiting();
        match id.tag() {
            WrTag::Send { buffers, context } => {
                // The send queue may have signalled a send that the ring had not asked it to.
                // `signalled` must not fall behind `returned`.
                if buffers.wrapping_sub(self.returned) > self.signalled.wrapping_sub(self.returned)
                {
                    self.signalled = buffers;
                }
                self.returned = buffers;
                SendCompletion::Frame(context)
            }
            WrTag::Slot { index, last: true } => match self.bulk.pool.finish(index) {
                Some((token, result)) => SendCompletion::Bulk(token, result),
                None => SendCompletion::Nothing,
            },
            _ => SendCompletion::Nothing,
        }
    }

    /// The token of the transfer or reclaim that a work request is part of.
    pub(crate) fn token_of(&self, id: WrId) -> Option<WorkToken> {
        match id.tag() {
            WrTag::Slot { index, .. } => self.bulk.pool.token(index),
            _ => None,
        }
    }
}
