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

/// A successful completion.
#[derive(Clone, Copy)]
pub(crate) enum QpCompletion {
    /// A frame has arrived, and has perhaps invalidated an rkey. [`QpReceiver::frame`] returns it.
    Frame { invalidated: Option<u32> },
    /// Pass this to [`QpSender::handle_completion`](super::QpSender::handle_completion).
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

/// A received frame whose buffer has not been posted again.
#[derive(Clone, Copy)]
struct HeldFrame {
    index: u16,
    len: u32,
    invalidated: Option<u32>,
}

/// The CQ and the receive buffers of a queue pair.
///
/// It is reached through the [`ReceiveHalf`](super::ReceiveHalf), which a running queue polls under
/// its `receiving` spinlock, with softirqs off.
///
/// # Invariants
///
/// After [`Self::attach`], `qp` is valid whenever a method is called, and is destroyed before the
/// buffers are dropped. The buffer that is `held` is not posted.
pub(crate) struct QpReceiver {
    qp: *mut bindings::ib_qp,
    buffers: KVec<DmaBuffer>,
    held: Option<HeldFrame>,
    /// The first error, which is final.
    error: Option<QpError>,
    pub(super) cq: CompletionQueue,
}

// SAFETY: An `ib_qp` is not tied to a thread, and the other fields are `Send`.
unsafe impl Send for QpReceiver {}

impl QpReceiver {
    pub(super) fn new(cq: CompletionQueue, size: &QpSize) -> Result<Self> {
        let domain = &cq.context.domain;
        let count = size.receive_frames.into();
        Ok(Self {
            qp: ptr::null_mut(),
            buffers: DmaBuffer::new_array(
                domain,
                count,
                size.frame_size,
                Direction::DMA_FROM_DEVICE,
            )?,
            held: None,
            error: None,
            cq,
        })
    }

    /// # Safety
    ///
    /// `qp` must complete to this receiver's CQ. It must be valid whenever a method is called, and
    /// be destroyed before the receiver is dropped.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp) {
        self.qp = qp;
    }

    /// The number of receive buffers.
    pub(crate) fn capacity(&self) -> u16 {
        self.buffers.len() as u16
    }

    /// Call once, after [`Self::attach`].
    pub(super) fn post_all(&mut self) -> Result {
        (0..self.capacity()).try_for_each(|index| self.post(index, 0))
    }

    /// Posts a buffer, of which `len` bytes were synced for the CPU.
    #[inline(always)]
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
        // SAFETY: Buffers are posted only after `attach`, so by the type invariant `qp` is valid
        // and the buffer outlives it. The driver copies `wr` and `sge` during the call.
        match unsafe { bindings::ib_post_recv(self.qp, &wr) } {
            0 => Ok(()),
            errno => Err(Error::from_errno(errno)),
        }
    }

    /// The bytes of the held frame, with `kmalloc()`'s alignment. Empty if no frame is held.
    pub(crate) fn frame(&self) -> &[u8] {
        let bytes = |held: HeldFrame| {
            let buffer = self.buffers.get(usize::from(held.index))?;
            buffer.bytes().get(..held.len as usize)
        };
        self.held.and_then(bytes).unwrap_or_default()
    }

    /// Posts the held frame's buffer again. On success, a credit may be returned to the peer.
    #[inline(always)]
    pub(crate) fn repost(&mut self) -> Result {
        let held = self.held.take().ok_or(EINVAL)?;
        self.post(held.index, held.len)
    }

    /// Polls the device for a batch of completions, unless some are unread. Returns whether
    /// [`Self::next_completion`] has a completion or an error.
    #[inline(always)]
    pub(crate) fn poll_batch(&mut self) -> bool {
        if self.held.is_some() || self.error.is_some() {
            return true;
        }
        // A completion has more detail than an error event. So the event is reported only once the
        // completions that came before it have been read.
        let has_error = self.cq.context.has_error();
        let has_completions = self.cq.poll_batch();
        if has_error && !has_completions {
            self.diagnose(None);
        }
        has_completions || has_error
    }

    /// Takes the batch's oldest completion. A frame is returned again until [`Self::repost`] is
    /// called. An error is final.
    #[inline(always)]
    pub(crate) fn next_completion(&mut self) -> Result<Option<QpCompletion>, QpError> {
        if let Some(HeldFrame { invalidated, .. }) = self.held {
            return Ok(Some(QpCompletion::Frame { invalidated }));
        }
        match self.cq.next() {
            Some(wc) if wc.status == bindings::IB_WC_SUCCESS => return Ok(Some(self.decode(wc))),
            Some(failed) => self.diagnose(Some(failed)),
            None => {}
        }
        self.error.map_or(Ok(None), Err)
    }

    /// Polls the device if necessary, and takes one completion.
    pub(crate) fn poll_one(&mut self) -> Result<Option<QpCompletion>, QpError> {
        self.poll_batch();
        self.next_completion()
    }

    /// Decodes a successful completion, and holds the frame of a receive.
    fn decode(&mut self, wc: WorkCompletion) -> QpCompletion {
        let id = WrId(wc.id);
        let (len, invalidated) = (wc.len, wc.invalidated);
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

    /// Sets `error` from the `first` failed completion and those behind it. The receive queue may
    /// be flushed before the work request that failed is reported, so a flush counts as the cause
    /// only if no other error follows.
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

    /// Discards all completions, and returns the error if there is one. Nothing is posted again.
    #[cold]
    pub(crate) fn drain_for_error(&mut self) -> Option<QpError> {
        loop {
            self.held = None;
            if let Err(error) = self.poll_one().transpose()? {
                return Some(error);
            }
        }
    }

    /// Whether [`Self::next_completion`] has returned all that the device had at the last poll.
    pub(crate) fn seems_drained(&self) -> bool {
        self.cq.seems_drained() && !self.cq.context.has_error()
    }

    /// Asks for an interrupt on the next completion. Returns whether the owner has to poll again.
    pub(crate) fn arm(&mut self) -> bool {
        self.cq.arm()
    }
}
