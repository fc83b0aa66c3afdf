// SPDX-License-Identifier: GPL-2.0

//! Reliable connected queue pairs.
//!
//! A [`QueuePair`] owns all that its work requests name:
//!
//! | what | the device's from | until |
//! |---|---|---|
//! | a receive buffer | it is posted | it completes, and becomes a [`Frame`] |
//! | a send buffer | `send`, unless inline | that or a later send completes |
//! | a window | `lend`, `read` or `write` | its token is reported |
//!
//! After an error nothing is given back until the queue pair is destroyed, by [`QueuePair::kill`]
//! or the drop. From then on the device touches nothing, so there is no need to drain the queues,
//! and no completion or peer to wait for.

mod chain;
mod fence;
mod frames;
mod tag;
mod windows;

use core::ptr;

use kernel::{error::to_result, prelude::*};

use self::{
    chain::{Chain, Verb},
    fence::Fence,
    frames::{SendRing, SEND_DEPTH},
    tag::Tag,
    windows::{Window, SGE_MAX, WINDOW_DEPTH},
};
pub(crate) use self::{
    frames::Frame,
    windows::{Access, WindowId},
};
use super::{
    cm::{Binding, CmId},
    cq::{Alarm, CompletionQueue, WorkCompletion},
    dma::DmaBuffer,
    pd::Domain,
    Extent, Waker, Wire,
};
use crate::bindings;

/// Sizes of inline data to ask for. Devices do not say what they can do, but refuse too much.
const INLINE_SIZES: [u32; 3] = [256, 64, 0];

/// The size of a queue pair.
pub(crate) struct QpConfig {
    pub(crate) frame_size: u32,
    pub(crate) receive_frames: u16,
    pub(crate) send_frames: u16,
    /// Chooses the completion vector, modulo their number.
    pub(crate) vector: u32,
}

/// Work that has finished.
pub(crate) enum Completion {
    Received(Frame),
    /// There is more room to send.
    Sent,
    /// A read, a write or a reclaim has ended, and its window is idle.
    Window {
        token: u32,
    },
}

/// Why a queue pair has stopped working.
#[derive(Clone, Copy)]
pub(crate) struct Fault {
    /// `ETIMEDOUT` if the peer's device does not answer, `ENOBUFS` if the peer had no receive
    /// posted, `EMSGSIZE` for too long a frame, `EACCES` for a refused access, `ECONNRESET` if the
    /// connection was taken down, or else `EIO`.
    pub(crate) error: Error,
    /// The token of the read or write that a device refused.
    pub(crate) refused: Option<u32>,
}

/// A queue pair with its own protection domain, completion queue and buffers.
///
/// Only making and dropping it, [`Self::establish`], and adding windows may sleep.
///
/// # Invariants
///
/// `qp` is the live queue pair of the domain's id. It completes to `cq`, and its context is the
/// alarm of `cq`. Only inside a [`DeadQueuePair`], which has no methods, is `qp` null.
pub(crate) struct QueuePair {
    qp: *mut bindings::ib_qp,
    binding: Binding,
    chain: Chain,
    sending: SendRing,
    /// The buffers that are posted.
    receives: KVec<Option<DmaBuffer>>,
    windows: KVec<Window>,
    /// Only on iWARP.
    fence: Option<Fence>,
    /// Work requests of windows that are in the send queue.
    window_requests: u16,
    inline_max: usize,
    write_sges: usize,
    read_sges: usize,
    may_send: bool,
    fault: Option<Fault>,
    cq: CompletionQueue,
}

// SAFETY: Any thread may use or destroy a queue pair.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Makes the queue pair of a bound id, with all receives posted and the completion queue armed.
    pub(crate) fn new(id: &CmId, config: &QpConfig, waker: Waker) -> Result<Self> {
        let (domain, binding) = Domain::new(id)?;
        let limits = domain.limits();
        let write_sges = (limits.max_send_sge as usize).clamp(1, SGE_MAX);
        let mut cap = bindings::ib_qp_cap {
            // One more registers the fence.
            max_send_wr: (SEND_DEPTH + WINDOW_DEPTH + 1).into(),
            max_recv_wr: config.receive_frames.into(),
            max_send_sge: write_sges as u32,
            max_recv_sge: 1,
            ..Default::default()
        };
        let mut chain = Chain::new()?;
        let fence = (binding.wire == Wire::Iwarp)
            .then(|| Fence::new(&domain))
            .transpose()?;
        if let Some(fence) = &fence {
            chain.push(fence.register(), &[], Tag::Fence.into(), false)?;
        }
        let sending = SendRing::new(&domain, config.send_frames, config.frame_size)?;
        let receives = KVec::with_capacity(config.receive_frames.into(), GFP_KERNEL)?;
        let entries = cap.max_send_wr + cap.max_recv_wr;
        let cq = CompletionQueue::new(&domain, entries, config.vector, waker)?;

        let mut created = Err(EINVAL);
        for size in INLINE_SIZES {
            cap.max_inline_data = size;
            // SAFETY: The domain is the id's only one and has no queue pair yet. `Self` destroys
            // the new one before it drops `cq`.
            created = unsafe { create(&cq, bindings::ib_qp_cap { ..cap }) };
            if created.is_ok() {
                break;
            }
        }
        let (qp, granted) = created?;
        // INVARIANT: `create` made the queue pair so.
        let mut this = Self {
            qp,
            may_send: !binding.passive,
            binding,
            chain,
            sending,
            receives,
            windows: KVec::new(),
            fence,
            window_requests: 0,
            inline_max: granted.min(cap.max_inline_data) as usize,
            write_sges,
            read_sges: (limits.max_sge_rd as usize).clamp(1, write_sges),
            fault: None,
            cq,
        };
        this.fill_receive_queue(config.receive_frames, config.frame_size)?;
        Ok(this)
    }

    fn domain(&self) -> &Domain {
        &self.cq.alarm().domain
    }

    pub(crate) fn id(&self) -> &CmId {
        self.domain().id()
    }

    pub(crate) fn binding(&self) -> &Binding {
        &self.binding
    }

    /// The NUMA node of its adapter, or a negative number.
    pub(crate) fn numa_node(&self) -> i32 {
        // SAFETY: The domain keeps the device registered, and so its parent.
        unsafe { bindings::ibdev_to_node(self.domain().device()) }
    }

    /// Connects, or accepts if the id came from a request, with up to 56 bytes of private data.
    pub(crate) fn establish(&mut self, data: &[u8]) -> Result {
        let trailer = self.fence.as_ref().map(Fence::trailer);
        let trailer = trailer.as_ref().map_or(&[][..], |trailer| trailer);
        // SAFETY: By the invariant.
        unsafe { self.id().establish(&self.binding, data, trailer) }
    }

    /// Takes what it needs from the private data of the peer's request or acceptance.
    pub(crate) fn meet(&mut self, data: &[u8]) {
        if let Some(fence) = &mut self.fence {
            fence.meet(data);
        }
    }

    /// Sends the peer's device a packet that means nothing: an empty RDMA write.
    pub(crate) fn prod(&mut self) -> Result {
        let nowhere = Extent {
            addr: 0,
            rkey: 0,
            len: 0,
        };
        self.queue(Verb::Write(nowhere), &[], Tag::Fence, true)?;
        self.flush()
    }

    /// Whether [`Self::poll`] has given all that the device had when it was last asked.
    #[inline]
    pub(crate) fn seems_drained(&self) -> bool {
        self.cq.seems_drained() && !self.is_faulted()
    }

    /// Takes the oldest completion. A fault is final.
    #[inline]
    pub(crate) fn poll(&mut self) -> Result<Option<Completion>, Fault> {
        if self.fault.is_none() {
            // A completion says more than the alarm does, so those that came first are taken first.
            let raised = self.cq.alarm().is_raised();
            match self.cq.next() {
                Some(wc) if wc.status == bindings::IB_WC_SUCCESS => {
                    return Ok(Some(self.complete(wc)));
                }
                Some(wc) => self.fault = Some(self.diagnose(wc)),
                None if raised => {
                    self.fault = Some(Fault {
                        error: EIO,
                        refused: None,
                    });
                }
                None => {}
            }
        }
        self.fault.map_or(Ok(None), Err)
    }

    fn complete(&mut self, wc: WorkCompletion) -> Completion {
        match wc.id.into() {
            Tag::Receive(index) => self.take_frame(index, wc.len).map(Completion::Received),
            Tag::Fence => None,
            Tag::Send { sends, buffers } => {
                self.sending.complete(sends, buffers);
                None
            }
            Tag::Window {
                index,
                requests,
                last,
            } => {
                self.window_requests = self.window_requests.saturating_sub(requests);
                let token = last.then(|| self.finish_window(index)).flatten();
                token.map(|token| Completion::Window { token })
            }
        }
        .unwrap_or(Completion::Sent)
    }

    /// Finds the cause of a failed completion. The receive queue may be flushed before the request
    /// that failed is reported, so a flush is blamed only if nothing else follows.
    #[cold]
    fn diagnose(&mut self, first: WorkCompletion) -> Fault {
        let is_cause = |wc: &WorkCompletion| {
            wc.status != bindings::IB_WC_SUCCESS && wc.status != bindings::IB_WC_WR_FLUSH_ERR
        };
        let mut all = core::iter::successors(Some(first), |_| self.cq.next());
        let cause = all.find(is_cause).unwrap_or(first);
        let error = match cause.status {
            bindings::IB_WC_WR_FLUSH_ERR => ECONNRESET,
            bindings::IB_WC_RETRY_EXC_ERR | bindings::IB_WC_RESP_TIMEOUT_ERR => ETIMEDOUT,
            bindings::IB_WC_RNR_RETRY_EXC_ERR => ENOBUFS,
            bindings::IB_WC_LOC_LEN_ERR => EMSGSIZE,
            bindings::IB_WC_REM_ACCESS_ERR
            | bindings::IB_WC_LOC_ACCESS_ERR
            | bindings::IB_WC_LOC_PROT_ERR => EACCES,
            _ => EIO,
        };
        let refused = match cause.id.into() {
            Tag::Window { index, .. } if error == EACCES => self.token(index),
            _ => None,
        };
        Fault { error, refused }
    }

    /// Whether it has stopped working, even if [`Self::poll`] has not said so yet.
    pub(crate) fn is_faulted(&self) -> bool {
        self.fault.is_some() || self.cq.alarm().is_raised()
    }

    /// Asks to be woken by the next completion. Returns true if the owner must poll again first.
    pub(crate) fn arm(&mut self) -> bool {
        self.cq.arm()
    }

    /// When the device last reported a completion, by [`clock_ns`](crate::os::cpu::clock_ns).
    pub(crate) fn last_interrupt_ns(&self) -> u64 {
        self.cq.alarm().rang_at()
    }

    /// Posts the work requests that have been queued.
    #[inline]
    pub(crate) fn flush(&mut self) -> Result {
        if self.chain.is_empty() {
            return Ok(());
        }
        // SAFETY: The queue pair is live, and `self` keeps what the requests name until they have
        // completed or it is destroyed.
        let posted = unsafe { self.chain.post(self.qp) };
        self.check(posted)
    }

    fn queue(&mut self, verb: Verb, sges: &[bindings::ib_sge], tag: Tag, signal: bool) -> Result {
        // A completion after a request that was lost would be taken to stand for it.
        if self.fault.is_some() || self.cq.alarm().is_raised() {
            return Err(EIO);
        }
        if !self.chain.has_room(sges.len()) {
            self.flush()?;
        }
        let queued = self.chain.push(verb, sges, tag.into(), signal);
        self.check(queued)
    }

    /// Makes a failure to post final, since it leaves a hole in the stream.
    fn check(&self, posted: Result) -> Result {
        posted.inspect_err(|_| self.cq.alarm().raise())
    }

    /// Destroys the queue pair and unmaps the clients' memory, without waiting for the IB CM.
    pub(crate) fn kill(mut self) -> DeadQueuePair {
        self.destroy();
        // The MRs are still valid, but their domain has no queue pair through which to reach them.
        self.unmap_windows();
        // INVARIANT: The null pointer is inside a `DeadQueuePair`.
        DeadQueuePair { _resources: self }
    }

    fn destroy(&mut self) {
        if core::mem::replace(&mut self.qp, ptr::null_mut()).is_null() {
            return;
        }
        let id = self.id().as_ptr();
        // The IB CM sends a DREQ as the id is destroyed. One from `rdma_disconnect` would hold the
        // id until the port has sent it, which a sick port never does.
        if self.binding.wire == Wire::Iwarp {
            // SAFETY: The domain keeps the id. The call fails harmlessly if that is not connected.
            unsafe { bindings::rdma_disconnect(id) };
        }
        // SAFETY: The pointer was not null, so by the invariant the id has a live queue pair.
        unsafe { bindings::rdma_destroy_qp(id) };
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// The MRs, completion queue, domain and CM ID of a queue pair that has been destroyed.
///
/// Dropping them may wait for the CM and the device, for as long as either is stuck.
pub(crate) struct DeadQueuePair {
    _resources: QueuePair,
}

/// Makes a queue pair that completes to `cq`, and returns it with its limit for inline data.
///
/// # Safety
///
/// The id of the queue's domain must have no queue pair. The caller must destroy the new one
/// before it drops `cq`.
unsafe fn create(
    cq: &CompletionQueue,
    cap: bindings::ib_qp_cap,
) -> Result<(*mut bindings::ib_qp, u32)> {
    let domain = &cq.alarm().domain;
    let id = domain.id().as_ptr();
    let mut attr = bindings::ib_qp_init_attr {
        event_handler: Some(on_event),
        qp_context: ptr::from_ref(cq.alarm()).cast_mut().cast(),
        send_cq: cq.as_ptr(),
        recv_cq: cq.as_ptr(),
        cap,
        sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
        qp_type: bindings::IB_QPT_RC,
        ..Default::default()
    };
    // SAFETY: The id, domain and queue are live and on one device. The caller vouches for the rest.
    to_result(unsafe { bindings::rdma_create_qp(id, domain.as_ptr(), &mut attr) })?;
    // SAFETY: The id is live, and only its owner changes this member.
    Ok((unsafe { (*id).qp }, attr.cap.max_inline_data))
}

/// # Safety
///
/// Only the RDMA core may call this, with the context of a live [`QueuePair`].
unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the queue pair's invariant, and the event is valid during the call.
    let (alarm, event) = unsafe { (&*context.cast::<Alarm>(), (*event).event) };
    match event {
        // Data has overtaken the last message of the handshake, which may have been lost.
        bindings::IB_EVENT_COMM_EST => {
            // SAFETY: The domain keeps the id, and this call does not sleep.
            unsafe { bindings::rdma_notify(alarm.domain.id().as_ptr(), event) };
        }
        bindings::IB_EVENT_QP_FATAL
        | bindings::IB_EVENT_QP_REQ_ERR
        | bindings::IB_EVENT_QP_ACCESS_ERR => alarm.raise(),
        _ => {}
    }
}
