// SPDX-License-Identifier: GPL-2.0

//! A queue pair's completions, and its receive buffers.

use core::{mem::ManuallyDrop, ptr};

use kernel::prelude::*;

use super::{
    tag::{WrId, WrTag},
    QpSize,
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
pub(crate) enum QpCompletion {
    /// [`QpReceiver::frame`] has arrived, and has perhaps invalidated a key.
    Frame { invalidated: Option<u32> },
    /// For [`QpSender::handle_completion`](super::QpSender::handle_completion).
    Sent(WrId),
}

/// Why a queue pair has stopped working.
#[derive(Clone, Copy)]
pub(crate) struct QpError {
    /// `ETIMEDOUT` if the peer's device does not answer, `ENOBUFS` if the peer had no receive
    /// posted, `EMSGSIZE` for too long a frame, `EACCES` for a refused access, `ECONNRESET` if the
    /// connection was taken down, or else `EIO`.
    pub(crate) error: Error,
    /// The work request whose access a device refused.
    pub(crate) refused: Option<WrId>,
}

/// A frame that the CPU has in hand.
#[derive(Clone, Copy)]
struct HeldFrame {
    index: u16,
    len: u32,
    invalidated: Option<u32>,
}

/// # Invariants
///
/// `qp` is live whenever a method is called after [`Self::attach`]. The device owns all buffers but
/// the one that is `held`.
pub(crate) struct QpReceiver {
    qp: *mut bindings::ib_qp,
    buffers: KVec<DmaBuffer>,
    held: Option<HeldFrame>,
    error: Option<QpError>,
    cq: CompletionQueue,
}

// SAFETY: Any thread may post to a queue pair.
unsafe impl Send for QpReceiver {}

impl QpReceiver {
    pub(super) fn new(cq: CompletionQueue, size: &QpSize) -> Result<Self> {
        let (domain, count) = (&cq.context().domain, size.receive_frames.into());
        Ok(Self {
            qp: ptr::null_mut(),
            buffers: DmaBuffer::new_array(domain, count, size.frame_size, Direction::FromDevice)?,
            held: None,
            error: None,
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
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(WrId::new(WrTag::Receive(index), 0).0);
        // SAFETY: By the invariant the queue pair is live, and the buffer outlasts it.
        match unsafe { bindings::ib_post_recv(self.qp, &wr) } {
            0 => Ok(()),
            errno => Err(Error::from_errno(errno)),
        }
    }

    /// The frame in hand, or no bytes. They are aligned as `kmalloc` aligns them.
    pub(crate) fn frame(&self) -> &[u8] {
        let bytes = |held: HeldFrame| {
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
    /// [`Self::next_completion`] has anything to say.
    pub(crate) fn poll_batch(&mut self) -> bool {
        if self.held.is_some() || self.error.is_some() {
            return true;
        }
        // A completion says more than an event does, so those that came first are taken first.
        let is_raised = self.cq.context().has_error();
        let has_any = self.cq.poll_batch();
        if is_raised && !has_any {
            self.diagnose(None);
        }
        has_any || is_raised
    }

    /// Takes the batch's oldest completion. A frame stays the oldest until it is reposted. A fault is
    /// final.
    pub(crate) fn next_completion(&mut self) -> Result<Option<QpCompletion>, QpError> {
        if let Some(HeldFrame { invalidated, .. }) = self.held {
            return Ok(Some(QpCompletion::Frame { invalidated }));
        }
        match self.cq.next() {
            Some(wc) if wc.status == bindings::IB_WC_SUCCESS => return Ok(Some(self.take(wc))),
            Some(failed) => self.diagnose(Some(failed)),
            None => {}
        }
        self.error.map_or(Ok(None), Err)
    }

    /// Both of those, for a caller that has no use for batches.
    pub(crate) fn poll_one(&mut self) -> Result<Option<QpCompletion>, QpError> {
        self.poll_batch();
        self.next_completion()
    }

    fn take(&mut self, wc: WorkCompletion) -> QpCompletion {
        let (id, len, invalidated) = (WrId(wc.id), wc.len, wc.invalidated);
        let WrTag::Receive(index) = id.tag() else {
            return QpCompletion::Sent(id);
        };
        if let Some(buffer) = self.buffers.get_mut(usize::from(index)) {
            buffer.sync_for_cpu(len as usize);
        }
        // INVARIANT: The device has finished with the buffer.
        self.held = Some(HeldFrame {
            index,
            len,
            invalidated,
        });
        QpCompletion::Frame { invalidated }
    }

    /// Finds the cause of a failure. The receive queue may be flushed before the request that failed
    /// is reported, so a flush is blamed only if nothing else follows.
    #[cold]
    fn diagnose(&mut self, first: Option<WorkCompletion>) {
        let is_cause = |wc: &WorkCompletion| {
            wc.status != bindings::IB_WC_SUCCESS && wc.status != bindings::IB_WC_WR_FLUSH_ERR
        };
        let mut all =
            core::iter::successors(first, |_| self.cq.poll_batch().then(|| self.cq.next())?);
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
        let refused = cause.filter(|_| error == EACCES).map(|wc| WrId(wc.id));
        self.error = Some(QpError { error, refused });
        self.cq.discard_batch();
    }

    /// Throws away what has completed, and returns the fault if there is one. Nothing is reposted.
    #[cold]
    pub(crate) fn drain_for_error(&mut self) -> Option<QpError> {
        loop {
            self.held = None;
            if let Err(fault) = self.poll_one().transpose()? {
                return Some(fault);
            }
        }
    }

    /// Whether [`Self::next_completion`] has given all that the device had when it was last asked.
    pub(crate) fn seems_drained(&self) -> bool {
        self.cq.seems_drained() && !self.cq.context().has_error()
    }

    /// Asks for an interrupt on the next completion. Returns true if the owner must poll again first.
    pub(crate) fn arm(&mut self) -> bool {
        self.cq.arm()
    }
}
