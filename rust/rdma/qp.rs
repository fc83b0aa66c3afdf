// SPDX-License-Identifier: GPL-2.0

//! Reliable connected queue pairs.
//!
//! A [`QueuePair`] has a [`QpSender`] and a [`QpReceiver`], which its user may keep under different
//! locks. Between them they own all that its work requests name:
//!
//! | memory | the device owns it from | until |
//! |---|---|---|
//! | a receive buffer | its posting | its completion |
//! | a send buffer | `send`, unless that is inline | its completion, or a later one |
//! | a client's memory | `lend` or `transfer` | `reclaim` returns `true`, or a token completes |
//!
//! After an error nothing is given back until the queue pair is destroyed, by
//! [`QueuePair::destroy`] or by dropping both halves. From then on the device touches nothing, so
//! there is no need to drain the queues, and no completion or peer to wait for.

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

/// The sizes of inline data to ask for, in turn. A device does not report its limit, but refuses to
/// create a queue pair that exceeds it.
const INLINE_SIZES: [u32; 5] = [256, 128, 96, 64, 0];

/// The sizes to ask for. [`QueuePair::new`] lowers them to the device's limits.
#[derive(Clone, Copy)]
pub(crate) struct QpSize {
    pub(crate) frame_size: u16,
    pub(crate) receive_frames: u16,
    pub(crate) send_frames: u8,
    /// Entries of the send queue. At least 16, so that a transfer and a frame always fit.
    pub(crate) send_depth: u16,
    /// The most SGEs in one work request.
    pub(crate) sges: u8,
    /// The most inline data. Each entry of the send queue has room for it.
    pub(crate) inline: u16,
}

/// What the two halves of a queue pair share.
///
/// # Invariants
///
/// - Unless `is_destroyed`, the CM ID of `domain` has a valid queue pair, to which the sender and
///   the receiver are attached. It completes to the receiver's CQ, and has that CQ's context.
/// - While a half exists, its cell is reached only through that half.
struct QpInner {
    sender: UnsafeCell<QpSender>,
    receiver: UnsafeCell<QpReceiver>,
    is_destroyed: bool,
    binding: Binding,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: By the type invariant, each cell is reached only through its one half. The cells'
// contents are `Send`, and the other fields are `Sync`.
unsafe impl Sync for QpInner {}

impl QpInner {
    fn destroy(&mut self) {
        if core::mem::replace(&mut self.is_destroyed, true) {
            return;
        }
        let id = self.domain.cm_id.as_ptr();
        // Only iWARP needs the call, because the IB CM sends a DREQ as the ID is destroyed. A DREQ
        // from `rdma_disconnect()` would hold the ID until it is sent, which on a stuck port is
        // never.
        if self.binding.transport == Transport::Iwarp {
            // SAFETY: The domain keeps the ID valid. The call only fails if it is not connected.
            unsafe { bindings::rdma_disconnect(id) };
        }
        // SAFETY: `is_destroyed` was not set, so by the type invariant the ID has a queue pair.
        // `&mut self` shows that no half is left to post to the queue pair.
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
        /// A queue pair has exactly one value of this type.
        pub(crate) struct $half(Arc<QpInner>);

        impl Deref for $half {
            type Target = $target;

            fn deref(&self) -> &$target {
                // SAFETY: Only this half reaches the cell, by the invariant of `QpInner`. The
                // result borrows the half, so no mutable reference can be made meanwhile.
                unsafe { &*self.0.$field.get() }
            }
        }

        impl DerefMut for $half {
            fn deref_mut(&mut self) -> &mut $target {
                // SAFETY: Only this half reaches the cell, by the invariant of `QpInner`. The
                // result borrows the half exclusively.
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
/// Each connection has one. Creating, establishing and destroying it sleep, as does dropping the
/// last of its halves. The methods of the halves do not sleep.
pub(crate) struct QueuePair {
    pub(crate) sender: SendHalf,
    pub(crate) receiver: ReceiveHalf,
}

impl QueuePair {
    /// Creates the queue pair of a bound ID, with all receives posted and the CQ armed.
    ///
    /// `vector` is taken modulo the device's number of completion vectors.
    pub(crate) fn new(
        id: &CmId,
        budget: &NodeBudget,
        priority: QpPriority,
        mut size: QpSize,
        vector: u32,
        waker: Waker,
    ) -> Result<Self> {
        let (domain, binding) = ProtectionDomain::new(id, budget, priority)?;
        let attr = domain.device_attr();
        // One CQ takes the completions of both queues.
        let depth_max = u16::try_from(attr.max_qp_wr.min(attr.max_cqe / 2)).unwrap_or(u16::MAX);
        size.send_depth = size.send_depth.min(depth_max);
        size.receive_frames = size.receive_frames.min(depth_max);
        let sges = domain.caps.sges_max.min(size.sges.into());
        size.sges = sges.clamp(1, SGE_MAX as u32) as u8;

        let entries = u32::from(size.send_depth) + u32::from(size.receive_frames);
        let cq = CompletionQueue::new(&domain, entries, vector, waker)?;
        let send_queue = SendQueue::new(cq.context.clone(), size.send_depth)?;
        let fence = (binding.transport == Transport::Iwarp).then(|| WriteFence::new(&domain));
        let bulk = BulkDevice::new(&domain, send_queue, size.sges.into(), fence.transpose()?);
        let mut sender = QpSender::new(&domain, bulk, &size)?;
        let mut receiver = QpReceiver::new(cq, &size)?;
        let inner = UniqueArc::new_uninit(GFP_KERNEL)?;

        // SAFETY: An ID can have only one domain, and this one is new, so the ID has no queue pair.
        // Nothing fails until `QpInner` owns the queue pair, and it destroys that before the CQ.
        let (qp, inline_max) = unsafe { create(&receiver.cq, &size) }?;
        // SAFETY: The queue pair is in this domain, and completes to the receiver's CQ. `QpInner`
        // destroys it only once no half is left to call a method, then shuts the sender down, and
        // only then drops the sender and the receiver.
        unsafe {
            sender.attach(qp, inline_max);
            receiver.attach(qp);
        }
        // INVARIANT: `create` has made the queue pair with this CQ and context.
        let inner = Arc::from(inner.write(QpInner {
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

    /// The adapter's NUMA node, or a negative number.
    pub(crate) fn numa_node(&self) -> i32 {
        self.domain().caps.numa_node
    }

    /// The number of the device's completion vectors.
    pub(crate) fn vectors(&self) -> u32 {
        self.domain().caps.vectors
    }

    /// Whether the device can be trusted with a SEND that invalidates a key, in either direction.
    pub(crate) fn invalidates_remotely(&self) -> bool {
        self.domain().caps.invalidates_remotely
    }

    /// Whether the device has fast-registration MRs, without which it cannot lend memory.
    pub(crate) fn has_mrs(&self) -> bool {
        self.domain().caps.mr_pages > 0
    }

    /// Makes later completions call `poller` in place of the waker. Only the first call counts.
    pub(crate) fn set_poller(&self, poller: Arc<dyn CqPoller>) {
        self.receiver.cq.context.poller.populate(poller);
    }

    /// Connects, or accepts if the ID came from a request. `data` is the private data, of at
    /// most 56 bytes.
    pub(crate) fn establish(&mut self, data: &[u8]) -> Result {
        let trailer = self.sender.bulk.fence.as_ref().map(WriteFence::trailer);
        let trailer = trailer.as_ref().map_or(&[][..], |trailer| trailer);
        let inner = &self.sender.0;
        // SAFETY: `QpInner` has a queue pair by its invariant, and keeps it while a half exists.
        unsafe { inner.domain.cm_id.establish(&inner.binding, data, trailer) }
    }

    /// On iWARP, reads the peer's fence from the private data of its connection request or accept.
    pub(crate) fn handle_private_data(&mut self, data: &[u8]) {
        if let Some(fence) = &mut self.sender.bulk.fence {
            fence.handle_private_data(data);
        }
    }

    /// Posts an empty RDMA WRITE, if that leaves room for a frame. siw can overlook the first
    /// message of a connection until more data arrives.
    pub(crate) fn send_empty_write(&mut self) {
        let send_queue = &mut self.sender.bulk.send_queue;
        if send_queue.has_room(2) {
            send_queue.push(Verb::Write(RemoteRange::default()), &[], WrTag::Plain, true);
            send_queue.post();
        }
    }

    /// Destroys the queue pair and unmaps the clients' memory, without waiting for the IB CM.
    /// Both halves must be of the same queue pair.
    pub(crate) fn destroy(self) -> DeadQueuePair {
        drop(self.receiver);
        let mut inner = Arc::into_unique_or_drop(self.sender.0);
        if let Some(inner) = &mut inner {
            inner.destroy();
        }
        DeadQueuePair(inner)
    }
}

/// The MRs, CQ, protection domain and CM ID of a queue pair that has been destroyed.
///
/// Dropping them may wait for the CM and the device, for as long as either is stuck.
pub(crate) struct DeadQueuePair(Option<Pin<UniqueArc<QpInner>>>);

impl DeadQueuePair {
    /// The queue pair's [`BulkDevice`], which refuses all work.
    pub(crate) fn bulk(&mut self) -> Option<&mut BulkDevice> {
        Some(&mut self.0.as_mut()?.sender.get_mut().bulk)
    }
}

/// Creates a queue pair that completes to `cq`, and returns it with its limit for inline data.
///
/// # Safety
///
/// The CM ID of the CQ's domain must have no queue pair. The caller must destroy the new queue pair
/// before it drops `cq`.
unsafe fn create(cq: &CompletionQueue, size: &QpSize) -> Result<(*mut bindings::ib_qp, u32)> {
    let domain = &cq.context.domain;
    let id = domain.cm_id.as_ptr();
    let inline_max = domain.caps.inline_max.min(size.inline.into());
    let may_work = |&inline: &u32| inline <= inline_max && domain.charge.may_ask_inline(inline);
    let mut last_error = EINVAL;
    let mut refused = None;
    for inline_size in INLINE_SIZES.into_iter().filter(may_work) {
        let mut attr = bindings::ib_qp_init_attr {
            event_handler: Some(on_event),
            qp_context: Arc::as_ptr(&cq.context).cast_mut().cast(),
            send_cq: cq.as_ptr(),
            recv_cq: cq.as_ptr(),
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
        // SAFETY: By their invariants, the ID, the domain and the CQ are valid and on one device.
        // The caller guarantees that the ID has no queue pair, and that the CQ's context, which
        // `on_event` uses, outlives the new one.
        let status = unsafe { bindings::rdma_create_qp(id, domain.as_ptr(), &mut attr) };
        if let Err(error) = to_result(status) {
            last_error = error;
            // A lack of memory says nothing about the device's limits.
            refused = (error != ENOMEM).then_some(inline_size);
            continue;
        }
        // Only this success shows that the inline size was the reason for the refusal.
        if let Some(size) = refused {
            domain.charge.note_refused_inline(size);
        }
        // SAFETY: The ID is valid, and only creating or destroying its queue pair writes `qp`.
        let qp = unsafe { (*id).qp };
        return Ok((qp, attr.cap.max_inline_data.min(inline_size)));
    }
    Err(last_error)
}

/// # Safety
///
/// Only the RDMA core may call this, as the event handler of a queue pair from [`create`].
unsafe extern "C" fn on_event(event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: `create` has set the context to the CQ's `CqContext`, which outlives the queue pair.
    // The event is valid during the call.
    let (context, event) = unsafe { (&*context.cast::<CqContext>(), (*event).event) };
    match event {
        // Data has arrived before the CM's RTU, which may have been lost.
        bindings::IB_EVENT_COMM_EST => {
            // SAFETY: The domain keeps the ID valid, and `rdma_notify()` does not sleep.
            unsafe { bindings::rdma_notify(context.domain.cm_id.as_ptr(), event) };
        }
        bindings::IB_EVENT_QP_FATAL
        | bindings::IB_EVENT_QP_REQ_ERR
        | bindings::IB_EVENT_QP_ACCESS_ERR => context.report_error(),
        _ => {}
    }
}
