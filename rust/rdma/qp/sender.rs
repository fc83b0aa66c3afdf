// SPDX-License-Identifier: GPL-2.0

//! Sending frames, and what the send queue's completions mean.

use kernel::prelude::*;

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

/// What a completion of the send queue has brought, beside room.
pub(crate) enum SendCompletion {
    Nothing,
    Frame(SendContext),
    Bulk(WorkToken, WorkResult),
}

/// # Invariants
///
/// The device owns the `taken - returned` buffers before `next` in the ring, and no others.
pub(crate) struct QpSender {
    pub(crate) bulk: BulkDevice,
    ring: KVec<DmaBuffer>,
    next: usize,
    /// Wrapping counts of buffers: all, up to the latest signalled send, and those that are back.
    taken: u8,
    signalled: u8,
    returned: u8,
    /// The buffer at `next` has been synced for the CPU.
    is_open: bool,
    inline_max: usize,
}

impl QpSender {
    pub(super) fn new(domain: &ProtectionDomain, bulk: BulkDevice, size: &QpSize) -> Result<Self> {
        let count = size.send_frames.into();
        Ok(Self {
            bulk,
            ring: DmaBuffer::new_array(domain, count, size.frame_size, Direction::ToDevice)?,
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
    /// `qp` must be live until [`BulkDevice::shut_down`], and be destroyed before that and before the drop.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp, inline_max: u32) {
        self.inline_max = inline_max as usize;
        // SAFETY: By the contract. The ring and the pool keep what their requests name.
        unsafe { self.bulk.send_queue.attach(qp) };
    }

    /// Whether its device can lend memory that the CPU goes on using.
    pub(crate) fn is_coherent(&self) -> bool {
        self.ring.first().is_some_and(DmaBuffer::is_device_coherent)
    }

    /// The buffer in which to build the next frame, and the device for work that is to precede it.
    ///
    /// There is none while all are in flight, and then a completion will follow. On iWARP, the end
    /// that accepted must not send until a frame has arrived.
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

    /// Sends the start of the buffer of [`Self::next_frame`], at the latest on [`Self::flush`].
    pub(crate) fn send(&mut self, frame: OutgoingFrame) {
        let (count, receipt) = (self.ring.len(), frame.context);
        let Some(buffer) = self.ring.get_mut(self.next).filter(|_| self.is_open) else {
            return;
        };
        let (mut sge, is_inline) = (buffer.sge(frame.len), frame.len <= self.inline_max);
        let verb = Verb::Send {
            is_inline,
            invalidate: frame.invalidate,
        };
        if is_inline {
            // Only posting copies inline data, and the next frame is built in the same buffer.
            let (buffers, send_queue) = (self.taken, &mut self.bulk.send_queue);
            sge.addr = buffer.bytes().as_ptr() as u64;
            return send_queue.post_with(
                verb,
                sge,
                WrTag::Send { buffers, receipt },
                receipt.needs_completion,
            );
        }
        // INVARIANT: The buffer passes to the device.
        buffer.sync_for_device(frame.len);
        let buffers = self.taken.wrapping_add(1);
        (self.taken, self.is_open) = (buffers, false);
        self.next = if self.next + 1 < count {
            self.next + 1
        } else {
            0
        };
        let unsignalled = usize::from(buffers.wrapping_sub(self.signalled));
        let signal = receipt.needs_completion || 2 * unsignalled >= count;
        if signal {
            self.signalled = buffers;
        }
        self.bulk
            .send_queue
            .push(verb, &[sge], WrTag::Send { buffers, receipt }, signal);
    }

    /// Whether work requests wait for [`Self::flush`], or the pool has an order.
    pub(crate) fn has_work(&self) -> bool {
        !self.bulk.send_queue.is_empty()
            || self.bulk.bounced_bytes != 0
            || self.bulk.pool.needs_refill()
    }

    /// Posts the work requests that have been queued.
    pub(crate) fn flush(&mut self) {
        self.bulk.send_queue.post();
    }

    /// Takes a completion of the send queue. [`Self::flush`] must follow.
    pub(crate) fn handle_completion(&mut self, id: WrId) -> SendCompletion {
        self.bulk.send_queue.retire(id);
        self.bulk.invalidate_waiting();
        match id.tag() {
            WrTag::Send { buffers, receipt } => {
                // An inline send may have been signalled for the send queue's sake.
                if buffers.wrapping_sub(self.returned) > self.signalled.wrapping_sub(self.returned)
                {
                    self.signalled = buffers;
                }
                self.returned = buffers;
                SendCompletion::Frame(receipt)
            }
            WrTag::Slot { index, last: true } => match self.bulk.pool.finish(index) {
                Some((token, done)) => SendCompletion::Bulk(token, done),
                None => SendCompletion::Nothing,
            },
            _ => SendCompletion::Nothing,
        }
    }

    /// The token of the work that a request is part of.
    pub(crate) fn token_of(&self, id: WrId) -> Option<WorkToken> {
        match id.tag() {
            WrTag::Slot { index, .. } => self.bulk.pool.token(index),
            _ => None,
        }
    }
}
