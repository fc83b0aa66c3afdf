// SPDX-License-Identifier: GPL-2.0

//! Reliable connected queue pairs.
//!
//! A [`QueuePair`] has a [`QpSender`] and a [`QpReceiver`], which its user may keep under different
//! locks. Between them they own all that its work requests name:
//!
//! | what | the device's from | until |
//! |---|---|---|
//! | a receive buffer | it is posted | it completes |
//! | a send buffer | `send`, unless inline | that or a later work request completes |
//! | a client's memory | `lend` or `transfer` | its token is reported |
//!
//! After an error nothing is given back until the queue pair is destroyed, by [`QueuePair::destroy`]
//! or the drop. From then on the device touches nothing, so there is no need to drain the queues,
//! and no completion or peer to wait for.

mod bulk;
mod fence;
mod pool;
mod receiver;
mod send_queue;
mod sender;
mod tag;

use core::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    ptr,
};

use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, UniqueArc},
};

pub(crate) use self::{
    bulk::BulkDevice,
    receiver::{QpCompletion, QpError, QpReceiver},
    sender::{QpSender, SendCompletion},
    tag::WrId,
};
use self::{
    bulk::SGE_MAX,
    fence::WriteFence,
    send_queue::{SendQueue, Verb},
    tag::WrTag,
};
use super::{
    budget::{NodeBudget, QpPriority},
    cm::{Binding, CmId},
    cq::{CompletionQueue, CqContext, CqPoller},
    pd::ProtectionDomain,
    Transport, Waker,
};
use crate::{bindings, proto::msg::device::RemoteRange};

/// Sizes of inline data to ask for. Devices do not say what they can do, but refuse too much.
const INLINE_SIZES: [u32; 5] = [256, 128, 96, 64, 0];

/// The size of a queue pair.
#[derive(Clone, Copy)]
pub(crate) struct QpSize {
    pub(crate) frame_size: u16,
    pub(crate) receive_frames: u16,
    pub(crate) send_frames: u8,
    /// Entries of the send queue. At least 16, so that a transfer and a frame always fit.
    pub(crate) send_depth: u16,
    /// The most entries in one work request.
    pub(crate) sges: u8,
    /// The most inline data. Each entry of the send queue has room for it.
    pub(crate) inline: u16,
}

/// What the two halves share. No reference to a half's cell is made but through that half.
///
/// # Invariants
///
/// Unless `is_destroyed`, the id of `domain` has a live queue pair, which the sender and the
/// receiver post to. It completes to the receiver's CQ, whose handlers are its context.
struct QpInner {
    sender: UnsafeCell<QpSender>,
    receiver: UnsafeCell<QpReceiver>,
    is_destroyed: bool,
    binding: Binding,
    domain: ProtectionDomain,
}

// SAFETY: Each cell is reached only through its one half, and its contents are `Send`.
unsafe impl Sync for QpInner {}

impl QpInner {
    fn destroy(&mut self) {
        if core::mem::replace(&mut self.is_destroyed, true) {
            return;
        }
        let id = self.domain.cm_id().as_ptr();
        // The IB CM sends a DREQ as the id is destroyed. One from `rdma_disconnect` would hold the
        // id until the port has sent it, which a sick port never does.
        if self.binding.transport == Transport::Iwarp {
            // SAFETY: The domain keeps the id. The call fails harmlessly if that is not connected.
            unsafe { bindings::rdma_disconnect(id) };
        }
        // SAFETY: By the invariant the id has a live queue pair, and no half is left to post to it.
        unsafe { bindings::rdma_destroy_qp(id) };
        // The MRs are still valid, but their domain has no queue pair through which to reach them.
        self.sender.get_mut().bulk.shut_down();
    }
}

impl Drop for QpInner {
    fn drop(&mut self) {
        self.destroy();
    }
}

macro_rules! half {
    ($(#[$doc:meta])* $half:ident($field:ident: $target:ty)) => {
        $(#[$doc])*
        ///
        /// # Invariants
        ///
        /// A queue pair has one. Dropping the last of its halves may sleep.
        pub(crate) struct $half(Arc<QpInner>);

        impl Deref for $half {
            type Target = $target;

            fn deref(&self) -> &$target {
                // SAFETY: Only this half reaches the cell, and it is borrowed.
                unsafe { &*self.0.$field.get() }
            }
        }

        impl DerefMut for $half {
            fn deref_mut(&mut self) -> &mut $target {
                // SAFETY: Only this half reaches the cell, and it is borrowed exclusively.
                unsafe { &mut *self.0.$field.get() }
            }
        }
    };
}

half!(
    /// The right to post to a queue pair's send queue.
    SendHalf(sender: QpSender)
);
half!(
    /// The right to poll a queue pair, and to post its receives.
    ReceiveHalf(receiver: QpReceiver)
);

/// A queue pair with its own protection domain, completion queue and buffers.
///
/// Its own methods may sleep. Those of its halves suit any context.
pub(crate) struct QueuePair {
    pub(crate) sender: SendHalf,
    pub(crate) receiver: ReceiveHalf,
}

impl QueuePair {
    /// Makes the queue pair of a bound id, with all receives posted and the completion queue armed.
    ///
    /// `vector` is taken modulo the device's number of completion vectors.
    pub(crate) fn new(
        id: &CmId,
        budget: &NodeBudget,
        need: QpPriority,
        mut size: QpSize,
        vector: u32,
        waker: Waker,
    ) -> Result<Self> {
        let (domain, binding) = ProtectionDomain::new(id, budget, need)?;
        let limits = domain.device_attr();
        let most = u16::try_from(limits.max_qp_wr.min(limits.max_cqe / 2)).unwrap_or(u16::MAX);
        size.send_depth = size.send_depth.min(most);
        size.receive_frames = size.receive_frames.min(most);
        size.sges = domain
            .caps()
            .sges_max
            .min(size.sges.into())
            .clamp(1, SGE_MAX as u32) as u8;

        let entries = u32::from(size.send_depth) + u32::from(size.receive_frames);
        let cq = CompletionQueue::new(&domain, entries, vector, waker)?;
        let send_queue = SendQueue::new(cq.context().clone(), size.send_depth)?;
        let fence = (binding.transport == Transport::Iwarp).then(|| WriteFence::new(&domain));
        let bulk = BulkDevice::new(&domain, send_queue, size.sges.into(), fence.transpose()?);
        let mut sender = QpSender::new(&domain, bulk, &size)?;
        let mut receiver = QpReceiver::new(cq, &size)?;
        let room = UniqueArc::new_uninit(GFP_KERNEL)?;

        // SAFETY: The domain is the id's only one and has no queue pair yet. Nothing fails from here
        // until `QpInner` owns the queue pair, which it destroys before it drops the CQ.
        let (qp, inline_max) = unsafe { create(receiver.cq(), &size) }?;
        // SAFETY: `QpInner` destroys the queue pair only once it has no half, and shuts the sender then.
        unsafe {
            sender.attach(qp, inline_max);
            receiver.attach(qp);
        }
        // INVARIANT: `create` made the queue pair so.
        let inner = Arc::from(room.write(QpInner {
            sender: UnsafeCell::new(sender),
            receiver: UnsafeCell::new(receiver),
            is_destroyed: false,
            binding,
            domain,
        }));
        // INVARIANT: These are the only halves that are made.
        let mut this = Self {
            sender: SendHalf(inner.clone()),
            receiver: ReceiveHalf(inner),
        };
        this.receiver.post_all()?;
        Ok(this)
    }

    fn domain(&self) -> &ProtectionDomain {
        &self.sender.0.domain
    }

    pub(crate) fn cm_id(&self) -> &CmId {
        self.domain().cm_id()
    }

    pub(crate) fn binding(&self) -> &Binding {
        &self.sender.0.binding
    }

    /// The NUMA node of its adapter, or a negative number.
    pub(crate) fn numa_node(&self) -> i32 {
        self.domain().caps().numa_node
    }

    /// The completion vectors of its device.
    pub(crate) fn vectors(&self) -> u32 {
        self.domain().caps().vectors
    }

    /// Whether a frame may invalidate a key, at either end.
    pub(crate) fn invalidates_remotely(&self) -> bool {
        self.domain().caps().invalidates_remotely
    }

    /// Whether its device has MRs, without which it cannot lend memory.
    pub(crate) fn has_mrs(&self) -> bool {
        self.domain().caps().mr_pages > 0
    }

    /// Has completions call `poller` from now on, in place of the waker. Only the first call counts.
    pub(crate) fn set_poller(&self, poller: Arc<dyn CqPoller>) {
        self.receiver.cq().context().poller.populate(poller);
    }

    /// Connects, or accepts if the id came from a request, with up to 56 bytes of private data.
    pub(crate) fn establish(&mut self, data: &[u8]) -> Result {
        let trailer = self.sender.bulk.fence.as_ref().map(WriteFence::trailer);
        let trailer = trailer.as_ref().map_or(&[][..], |trailer| trailer);
        // SAFETY: The halves keep the queue pair.
        unsafe { self.cm_id().establish(self.binding(), data, trailer) }
    }

    /// Takes what it needs from the private data of the peer's request or acceptance.
    pub(crate) fn handle_private_data(&mut self, data: &[u8]) {
        if let Some(fence) = &mut self.sender.bulk.fence {
            fence.handle_private_data(data);
        }
    }

    /// Sends the peer's device a packet that means nothing: an empty RDMA write.
    pub(crate) fn send_empty_write(&mut self) {
        let send_queue = &mut self.sender.bulk.send_queue;
        if send_queue.has_room(2) {
            send_queue.push(Verb::Write(RemoteRange::default()), &[], WrTag::Plain, true);
            send_queue.post();
        }
    }

    /// Destroys the queue pair and unmaps the clients' memory, without waiting for the IB CM.
    pub(crate) fn destroy(self) -> DeadQueuePair {
        drop(self.receiver);
        let mut inner = Arc::into_unique_or_drop(self.sender.0);
        if let Some(inner) = &mut inner {
            inner.destroy();
        }
        DeadQueuePair(inner)
    }
}

/// The MRs, completion queue, domain and CM ID of a queue pair that has been destroyed.
///
/// Dropping them may wait for the CM and the device, for as long as either is stuck.
pub(crate) struct DeadQueuePair(Option<Pin<UniqueArc<QpInner>>>);

impl DeadQueuePair {
    /// A device that refuses all work.
    pub(crate) fn bulk(&mut self) -> Option<&mut BulkDevice> {
        Some(&mut self.0.as_mut()?.sender.get_mut().bulk)
    }
}

/// Makes a queue pair that completes to `cq`, and returns it with its limit for inline data.
///
/// # Safety
///
/// The id of the queue's domain must have no queue pair. The caller must destroy the new one
/// before it drops `cq`.
unsafe fn create(cq: &CompletionQueue, size: &QpSize) -> Result<(*mut bindings::ib_qp, u32)> {
    let domain = &cq.context().domain;
    let (id, share) = (domain.cm_id().as_ptr(), domain.charge());
    let most = domain.caps().inline_max.min(size.inline.into());
    let may_work = |&it: &u32| it <= most && share.may_ask_inline(it);
    let (mut error, mut refused) = (EINVAL, None);
    for inline_size in INLINE_SIZES.into_iter().filter(may_work) {
        let mut attr = bindings::ib_qp_init_attr {
            event_handler: Some(on_event),
            qp_context: Arc::as_ptr(cq.context()).cast_mut().cast(),
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
            srq: ptr::null_mut(),
            cap: bindings::ib_qp_cap {
                max_send_wr: size.send_depth.into(),
                max_recv_wr: size.receive_frames.into(),
                max_send_sge: size.sges.into(),
                max_recv_sge: 1,
                max_inline_data: inline_size,
                ..Default::default()
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: bindings::IB_QPT_RC,
            ..Default::default()
        };
        // SAFETY: The id, domain and queue are live and on one device. The caller vouches for the
        // rest.
        match to_result(unsafe { bindings::rdma_create_qp(id, domain.as_ptr(), &mut attr) }) {
            // A lack of memory says nothing of the device's limits.
            Err(why) => (error, refused) = (why, Some(inline_size).filter(|_| why != ENOMEM)),
            Ok(()) => {
                if let Some(size) = refused {
                    share.note_refused_inline(size);
                }
                // SAFETY: The id is live, and only its owner changes this member.
                let qp = unsafe { (*id).qp };
                return Ok((qp, attr.cap.max_inline_data.min(inline_size)));
            }
        }
    }
    Err(error)
}

/// # Safety
///
/// Only the RDMA core may call this, with the context of a live [`QueuePair`].
unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the queue pair's invariant, and the event is valid during the call.
    let (handlers, event) = unsafe { (&*context.cast::<CqContext>(), (*event).event) };
    match event {
        // Data has overtaken the last message of the handshake, which may have been lost.
        bindings::IB_EVENT_COMM_EST => {
            // SAFETY: The domain keeps the id, and this call does not sleep.
            unsafe { bindings::rdma_notify(handlers.domain.cm_id().as_ptr(), event) };
        }
        bindings::IB_EVENT_QP_FATAL
        | bindings::IB_EVENT_QP_REQ_ERR
        | bindings::IB_EVENT_QP_ACCESS_ERR => handlers.report_error(),
        _ => {}
    }
}
