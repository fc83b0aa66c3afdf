// SPDX-License-Identifier: GPL-2.0

//! Sending and receiving frames.

use core::{mem::ManuallyDrop, ops::Deref};

use kernel::{error::to_result, prelude::*};

use super::{chain::Verb, tag::Tag, QueuePair};
use crate::{
    bindings,
    rdma::{
        dma::{Direction, DmaBuffer},
        pd::Domain,
    },
};

/// Sends in the send queue at once.
pub(super) const SEND_DEPTH: u16 = 24;

/// A frame that has arrived. Its bytes are aligned as `kmalloc` aligns them.
///
/// It holds a receive buffer until [`QueuePair::repost`], and keeps the device until it is dropped.
pub(crate) struct Frame {
    buffer: DmaBuffer,
    index: u16,
    len: usize,
}

impl Deref for Frame {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.bytes().get(..self.len).unwrap_or_default()
    }
}

/// Wrapping counts of a resource that sends take in order and give back in order.
#[derive(Default)]
struct Usage {
    taken: u16,
    /// The value of `taken` at the latest signalled send.
    signalled: u16,
    returned: u16,
}

impl Usage {
    fn in_flight(&self) -> u16 {
        self.taken.wrapping_sub(self.returned)
    }

    fn unsignalled(&self) -> u16 {
        self.taken.wrapping_sub(self.signalled)
    }
}

/// The buffers for sending.
///
/// # Invariants
///
/// The device owns the `buffers.in_flight()` buffers before `next` in the ring, and no others.
pub(super) struct SendRing {
    ring: KVec<DmaBuffer>,
    next: usize,
    sends: Usage,
    buffers: Usage,
    /// The buffer at `next` has been synced for the CPU.
    open: bool,
}

impl SendRing {
    pub(super) fn new(domain: &Domain, count: u16, size: u32) -> Result<Self> {
        let mut ring = KVec::with_capacity(count.into(), GFP_KERNEL)?;
        for _ in 0..count {
            ring.push(
                DmaBuffer::new(domain, size, Direction::ToDevice)?,
                GFP_KERNEL,
            )?;
        }
        Ok(Self {
            ring,
            next: 0,
            sends: Usage::default(),
            buffers: Usage::default(),
            open: false,
        })
    }

    /// Notes a completion, which stands for all earlier sends too.
    pub(super) fn complete(&mut self, sends: u16, buffers: u16) {
        self.sends.returned = sends;
        self.buffers.returned = buffers;
    }
}

impl QueuePair {
    /// Whether its device can lend memory for [`Purpose::Shared`](crate::rdma::Purpose::Shared).
    pub(crate) fn is_coherent(&self) -> bool {
        let buffer = self.sending.ring.first();
        buffer.is_some_and(DmaBuffer::is_device_coherent)
    }

    /// Allocates and posts the receive buffers.
    pub(super) fn fill_receive_queue(&mut self, count: u16, size: u32) -> Result {
        for index in 0..count {
            let buffer = DmaBuffer::new(self.domain(), size, Direction::FromDevice)?;
            self.receives.push(None, GFP_KERNEL)?;
            self.repost(Frame {
                buffer,
                index,
                len: 0,
            })?;
        }
        Ok(())
    }

    /// Takes the buffer of a receive that has completed.
    pub(super) fn take_frame(&mut self, index: u16, len: u32) -> Option<Frame> {
        let mut buffer = self.receives.get_mut(usize::from(index))?.take()?;
        let len = len as usize;
        buffer.sync_for_cpu(len);
        self.may_send = true;
        Some(Frame { buffer, index, len })
    }

    /// Posts a frame's buffer again. On success the peer may be told to use it.
    pub(crate) fn repost(&mut self, mut frame: Frame) -> Result {
        if !frame.buffer.belongs_to(self.domain()) {
            return Err(EINVAL);
        }
        frame.buffer.sync_for_device(frame.len);
        let mut sge = frame.buffer.sge(usize::MAX);
        *self
            .receives
            .get_mut(usize::from(frame.index))
            .ok_or(EINVAL)? = Some(frame.buffer);
        let mut wr = bindings::ib_recv_wr {
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(Tag::Receive(frame.index).into());
        // SAFETY: The queue pair is live, and the buffer stays in `receives` until it completes.
        let status = unsafe { bindings::ib_post_recv(self.qp, &wr) };
        self.check(to_result(status))
    }

    /// The buffer in which to build the next frame.
    ///
    /// There is none while all are in flight, and then a completion will follow. There is none on
    /// the passive side until a frame has arrived, since on iWARP the active side must send first.
    pub(crate) fn send_buffer(&mut self) -> Option<&mut [u8]> {
        let ring = &mut self.sending;
        if !self.may_send
            || ring.sends.in_flight() >= SEND_DEPTH
            || usize::from(ring.buffers.in_flight()) >= ring.ring.len()
        {
            return None;
        }
        let buffer = ring.ring.get_mut(ring.next)?;
        if !core::mem::replace(&mut ring.open, true) {
            buffer.sync_for_cpu(usize::MAX);
        }
        Some(buffer.bytes_mut())
    }

    /// Sends the first `len` bytes of [`Self::send_buffer`], at the latest on [`Self::flush`].
    ///
    /// With `signal`, the send has a completion of its own. Others get one as often as is needed
    /// to keep the queue and the buffers turning.
    pub(crate) fn send(&mut self, len: usize, signal: bool) -> Result {
        if !(1..=self.send_buffer().ok_or(EAGAIN)?.len()).contains(&len) {
            return Err(EMSGSIZE);
        }
        let ring = &mut self.sending;
        let count = ring.ring.len();
        let buffer = ring.ring.get_mut(ring.next).ok_or(EAGAIN)?;
        let mut sge = buffer.sge(len);
        let inline = len <= self.inline_max;
        if inline {
            sge.addr = buffer.bytes().as_ptr() as u64;
        } else {
            // INVARIANT: The buffer passes to the device.
            buffer.sync_for_device(len);
            ring.open = false;
            ring.next = (ring.next + 1) % count;
            ring.buffers.taken = ring.buffers.taken.wrapping_add(1);
        }
        ring.sends.taken = ring.sends.taken.wrapping_add(1);

        let signal = signal
            || ring.sends.unsignalled() >= SEND_DEPTH / 2
            || usize::from(ring.buffers.unsignalled()) >= count.div_ceil(2);
        let (sends, buffers) = (ring.sends.taken, ring.buffers.taken);
        if signal {
            (ring.sends.signalled, ring.buffers.signalled) = (sends, buffers);
        }
        let verb = if inline { Verb::SendInline } else { Verb::Send };
        self.queue(verb, &[sge], Tag::Send { sends, buffers }, signal)?;
        // Only posting copies inline data, and the next frame is built in the same buffer.
        if inline {
            self.flush()?;
        }
        Ok(())
    }

    /// Whether the latest signalled send, and so every frame before it, has completed.
    pub(crate) fn all_sent(&self) -> bool {
        self.sending.sends.returned == self.sending.sends.signalled
    }
}
