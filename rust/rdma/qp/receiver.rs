// SPDX-License-Identifier: GPL-2.0

//! A queue pair's completions, and its receive buffers.

use core::{mem::ManuallyDrop, ptr};

use kernel::prelude::*;

use super::{
    tag::{RequestId, Tag},
    Size,
};
use crate::{
    bindings,
    rdma::{
        cq::{CompletionQueue, WorkCompletion},
        dma::{Direction, DmaBuffer},
    },
};

/// Work that has finished.
#[derive(Clone, Copy)]
pub(crate) enum Completion {
    /// [`Receiver::frame`] has arrived, and has perhaps invalidated a key.
    Frame { invalidated: Option<u32> },
    /// For [`Sender::complete`](super::Sender::complete).
    Sent(RequestId),
}

/// Why a queue pair has stopped working.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    /// `ETIMEDOUT` if the peer's device does not answer, `ENOBUFS` if the peer had no receive
    /// posted, `EMSGSIZE` for too long a frame, `EACCES` for a refused access, `ECONNRESET` if the
    /// connection was taken down, or else `EIO`.
    pub(crate) error: Error,
    /// The work request whose access a device refused.
    pub(crate) refused: Option<RequestId>,
}

/// A frame that the CPU has in hand.
#[derive(Clone, Copy)]
struct Held {
    index: u16,
    len: u32,
    invalidated: Option<u32>,
}

/// # Invariants
///
/// `qp` is live whenever a method is called after [`Self::attach`]. The device owns all buffers but
/// the one that is `held`.
pub(crate) struct Receiver {
    qp: *mut bindings::ib_qp,
    buffers: KVec<DmaBuffer>,
    held: Option<Held>,
    fault: Option<Fault>,
    cq: CompletionQueue,
}

// SAFETY: Any thread may post to a queue pair.
unsafe impl Send for Receiver {}

impl Receiver {
    pub(super) fn new(cq: CompletionQueue, size: &Size) -> Result<Self> {
        let (domain, count) = (&cq.handlers().domain, size.receive_frames.into());
        Ok(Self {
            qp: ptr::null_mut(),
            buffers: DmaBuffer::several(domain, count, size.frame_size, Direction::FromDevice)?,
            held: None,
            fault: None,
            cq,
        })
    }

    /// # Safety
    ///
    /// `qp` must complete to this receiver's CQ. It must be live whenever a method is called, and
    /// be destroyed before the receiver is dropped.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp) {
        self.qp = qp;
    }

    pub(super) fn cq(&self) -> &CompletionQueue {
        &self.cq
    }

    /// The number of its buffers.
    pub(crate) fn capacity(&self) -> u16 {
        self.buffers.len() as u16
    }

    pub(super) fn post_all(&mut self) -> Result {
        (0..self.capacity()).try_for_each(|index| self.post(index, 0))
    }

    /// Posts a buffer, of which the CPU has seen `len` bytes.
    fn post(&mut self, index: u16, len: u32) -> Result {
        let buffer = self.buffers.get_mut(usize::from(index)).ok_or(EINVAL)?;
        buffer.sync_for_device(len as usize);
        let mut sge = buffer.sge(usize::MAX);
        let mut wr = bindings::ib_recv_wr {
            sg_list: &mut sge,
            num_sge: 1,
            ..Default::default()
        };
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(RequestId::new(Tag::Receive(index), 0).0);
        // SAFETY: By the invariant the queue pair is live, and the buffer outlasts it.
        match unsafe { bindings::ib_post_recv(self.qp, &wr) } {
            0 => Ok(()),
            errno => Err(Error::from_errno(errno)),
        }
    }

    /// The frame in hand, or no bytes. They are aligned as `kmalloc` aligns them.
    pub(crate) fn frame(&self) -> &[u8] {
        let bytes = |held: Held| {
            let buffer = self.buffers.get(usize::from(held.index))?;
            buffer.bytes().get(..held.len as usize)
        };
        self.held.and_then(bytes).unwrap_or_default()
    }

    /// Gives the frame in hand back to the device. On success the peer may be told to send another.
    pub(crate) fn repost(&mut self) -> Result {
        let held = self.held.take().ok_or(EINVAL)?;
        self.post(held.index, held.len)
    }

    /// Asks the device for a batch of completions, unless some are left. Returns whether
    /// [`Self::next`] has anything to say.
    pub(crate) fn fetch(&mut self) -> bool {
        if self.held.is_some() || self.fault.is_some() {
            return true;
        }
        // A completion says more than an event does, so those that came first are taken first.
        let is_raised = self.cq.handlers().is_raised();
        let has_any = self.cq.fetch();
        if is_raised && !has_any {
            self.diagnose(None);
        }
        has_any || is_raised
    }

    /// Takes the batch's oldest completion. A frame stays the oldest until it is reposted. A fault is
    /// final.
    pub(crate) fn next(&mut self) -> Result<Option<Completion>, Fault> {
        if let Some(Held { invalidated, .. }) = self.held {
            return Ok(Some(Completion::Frame { invalidated }));
        }
        match self.cq.next() {
            Some(wc) if wc.status == bindings::IB_WC_SUCCESS => return Ok(Some(self.take(wc))),
            Some(failed) => self.diagnose(Some(failed)),
            None => {}
        }
        self.fault.map_or(Ok(None), Err)
    }

    /// Both of those, for a caller that has no use for batches.
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>, Fault> {
        self.fetch();
        self.next()
    }

    fn take(&mut self, wc: WorkCompletion) -> Completion {
        let (id, len, invalidated) = (RequestId(wc.id), wc.len, wc.invalidated);
        let Tag::Receive(index) = id.tag() else {
            return Completion::Sent(id);
        };
        if let Some(buffer) = self.buffers.get_mut(usize::from(index)) {
            buffer.sync_for_cpu(len as usize);
        }
        // INVARIANT: The device has finished with the buffer.
        self.held = Some(Held {
            index,
            len,
            invalidated,
        });
        Completion::Frame { invalidated }
    }

    /// Finds the cause of a failure. The receive queue may be flushed before the request that failed
    /// is reported, so a flush is blamed only if nothing else follows.
    #[cold]
    fn diagnose(&mut self, first: Option<WorkCompletion>) {
        let is_cause = |wc: &WorkCompletion| {
            wc.status != bindings::IB_WC_SUCCESS && wc.status != bindings::IB_WC_WR_FLUSH_ERR
        };
        let mut all = core::iter::successors(first, |_| self.cq.fetch().then(|| self.cq.next())?);
        let cause = all.find(is_cause).or(first);
        let error = match cause.map(|wc| wc.status) {
            Some(bindings::IB_WC_WR_FLUSH_ERR) => ECONNRESET,
            Some(bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RESP_TIMEOUT_ERR) => ETIMEDOUT,
            Some(bindings::IB_WC_RNR_RETRY_EXC_ERR) => ENOBUFS,
            Some(bindings::IB_WC_LOC_LEN_ERR) => EMSGSIZE,
            Some(
                bindings::IB_WC_REM_ACCESS_ERR
                | bindings::IB_WC_LOC_ACCESS_ERR
                | bindings::IB_WC_LOC_PROT_ERR,
            ) => EACCES,
            _ => EIO,
        };
        let refused = cause.filter(|_| error == EACCES).map(|wc| RequestId(wc.id));
        self.fault = Some(Fault { error, refused });
        self.cq.discard_batch();
    }

    /// Throws away what has completed, and returns the fault if there is one. Nothing is reposted.
    #[cold]
    pub(crate) fn find_fault(&mut self) -> Option<Fault> {
        loop {
            self.held = None;
            if let Err(fault) = self.poll().transpose()? {
                return Some(fault);
            }
        }
    }

    /// Whether [`Self::next`] has given all that the device had when it was last asked.
    pub(crate) fn seems_drained(&self) -> bool {
        self.cq.seems_drained() && !self.cq.handlers().is_raised()
    }

    /// Asks for an interrupt on the next completion. Returns true if the owner must poll again first.
    pub(crate) fn arm(&mut self) -> bool {
        self.cq.arm()
    }
}
