// SPDX-License-Identifier: GPL-2.0

//! Sending frames, and what the send queue's completions mean.

use kernel::prelude::*;

use super::{
    bulk::Bulk,
    chain::Verb,
    tag::{RequestId, Tag},
    Size,
};
use crate::{
    bindings,
    proto::msg::{
        device::{Done, Token},
        queue::{Outgoing, Receipt},
    },
    rdma::{
        dma::{Direction, DmaBuffer},
        pd::Domain,
    },
};

/// What a completion of the send queue has brought, beside room.
pub(crate) enum Finished {
    Nothing,
    Frame(Receipt),
    Bulk(Token, Done),
}

/// # Invariants
///
/// The device owns the `taken - returned` buffers before `next` in the ring, and no others.
pub(crate) struct Sender {
    pub(crate) bulk: Bulk,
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

impl Sender {
    pub(super) fn new(domain: &Domain, bulk: Bulk, size: &Size) -> Result<Self> {
        let count = size.send_frames.into();
        Ok(Self {
            bulk,
            ring: DmaBuffer::several(domain, count, size.frame_size, Direction::ToDevice)?,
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
    /// `qp` must be live until [`Bulk::shut`], and be destroyed before that and before the drop.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp, inline_max: u32) {
        self.inline_max = inline_max as usize;
        // SAFETY: By the contract. The ring and the pool keep what their requests name.
        unsafe { self.bulk.chain.attach(qp) };
    }

    /// Whether its device can lend memory that the CPU goes on using.
    pub(crate) fn is_coherent(&self) -> bool {
        self.ring.first().is_some_and(DmaBuffer::is_device_coherent)
    }

    /// The buffer in which to build the next frame, and the device for work that is to precede it.
    ///
    /// There is none while all are in flight, and then a completion will follow. On iWARP, the end
    /// that accepted must not send until a frame has arrived.
    pub(crate) fn next_frame(&mut self) -> Option<(&mut [u8], &mut Bulk)> {
        let in_flight = usize::from(self.taken.wrapping_sub(self.returned));
        if in_flight >= self.ring.len() || !self.bulk.chain.has_room(1) {
            return None;
        }
        let buffer = self.ring.get_mut(self.next)?;
        if !core::mem::replace(&mut self.is_open, true) {
            buffer.sync_for_cpu(usize::MAX);
        }
        Some((buffer.bytes_mut(), &mut self.bulk))
    }

    /// Sends the start of the buffer of [`Self::next_frame`], at the latest on [`Self::flush`].
    pub(crate) fn send(&mut self, frame: Outgoing) {
        let (count, receipt) = (self.ring.len(), frame.receipt);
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
            let (buffers, chain) = (self.taken, &mut self.bulk.chain);
            sge.addr = buffer.bytes().as_ptr() as u64;
            return chain.post_with(verb, sge, Tag::Send { buffers, receipt }, receipt.confirm);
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
        let signal = receipt.confirm || 2 * unsignalled >= count;
        if signal {
            self.signalled = buffers;
        }
        self.bulk
            .chain
            .push(verb, &[sge], Tag::Send { buffers, receipt }, signal);
    }

    /// Whether work requests wait for [`Self::flush`], or the pool has an order.
    pub(crate) fn has_work(&self) -> bool {
        !self.bulk.chain.is_empty() || self.bulk.bounced != 0 || self.bulk.pool.has_order()
    }

    /// Posts the work requests that have been queued.
    pub(crate) fn flush(&mut self) {
        self.bulk.chain.post();
    }

    /// Takes a completion of the send queue. [`Self::flush`] must follow.
    pub(crate) fn complete(&mut self, id: RequestId) -> Finished {
        self.bulk.chain.retire(id);
        self.bulk.invalidate_waiting();
        match id.tag() {
            Tag::Send { buffers, receipt } => {
                // An inline send may have been signalled for the send queue's sake.
                if buffers.wrapping_sub(self.returned) > self.signalled.wrapping_sub(self.returned)
                {
                    self.signalled = buffers;
                }
                self.returned = buffers;
                Finished::Frame(receipt)
            }
            Tag::Slot { index, last: true } => match self.bulk.pool.finish(index) {
                Some((token, done)) => Finished::Bulk(token, done),
                None => Finished::Nothing,
            },
            _ => Finished::Nothing,
        }
    }

    /// The token of the work that a request is part of.
    pub(crate) fn token_of(&self, id: RequestId) -> Option<Token> {
        match id.tag() {
            Tag::Slot { index, .. } => self.bulk.pool.token(index),
            _ => None,
        }
    }
}
