// SPDX-License-Identifier: GPL-2.0

//! Completion queues that their owner polls, from a softirq or from a thread.
//!
//! The core's `ib_alloc_cq` and its pools fix the context for good and call back for each
//! completion. An owner that changes between interrupts and polling, stops at a frame that needs a
//! thread, and takes one lock for a batch, needs a queue of its own.

use core::ops::Range;

use kernel::{
    container_of,
    error::from_err_ptr,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu, Arc, ArcBorrow, SetOnce,
    },
    types::Opaque,
};

use super::{pd::ProtectionDomain, Waker};
use crate::{bindings, os::cpu};

/// Completions taken from the device in one call.
const BATCH: usize = 16;

/// One run of a completion queue's softirq.
pub(crate) struct SoftirqRun<'a> {
    context: &'a CqContext,
    budget: c_int,
}

/// Proof that a [`SoftirqRun`] has been ended in one way or the other.
pub(crate) struct SoftirqDone(c_int);

impl SoftirqRun<'_> {
    /// Has the softirq run again, once other queues have had their turn.
    pub(crate) fn reschedule(self) -> SoftirqDone {
        SoftirqDone(self.budget)
    }

    /// Lets the next interrupt schedule the softirq, and then calls `arm`, which says whether it has
    /// missed a completion.
    ///
    /// Until then interrupts are lost. So the caller has to hold whatever lock keeps a thread from
    /// arming the queue.
    pub(crate) fn complete(self, arm: impl FnOnce() -> bool) -> SoftirqDone {
        let softirq = self.context.softirq.get();
        // SAFETY: A turn exists only in the softirq's own function, which then returns less than its
        // budget.
        unsafe { bindings::irq_poll_complete(softirq) };
        if arm() {
            // SAFETY: The softirq lives as long as the handlers.
            unsafe { bindings::irq_poll_sched(softirq) };
        }
        SoftirqDone(1)
    }
}

/// The owner of a queue pair, once it takes completions in a softirq.
pub(crate) trait CqPoller: Send + Sync {
    /// Takes about one batch.
    fn poll(self: ArcBorrow<'_, Self>, run: SoftirqRun<'_>) -> SoftirqDone;

    /// Has a thread take the completions, and arm the queue after them. The caller may hold the
    /// device's locks.
    fn wake_thread(self: ArcBorrow<'_, Self>);
}

/// What the device's handlers share with the owner of a queue pair and its completion queue.
#[pin_data]
pub(super) struct CqContext {
    /// Told of errors, and of completions until there is a `poller`.
    waker: Waker,
    pub(super) poller: SetOnce<Arc<dyn CqPoller>>,
    is_broken: Atomic<u32>,
    #[pin]
    softirq: Opaque<bindings::irq_poll>,
    pub(super) domain: ProtectionDomain,
}

// SAFETY: `irq_poll` belongs to no thread.
unsafe impl Send for CqContext {}
// SAFETY: `irq_poll` does its own locking, and the other fields are `Sync`.
unsafe impl Sync for CqContext {}

impl CqContext {
    /// Reports an error that no completion may tell of. Any context.
    #[cold]
    pub(super) fn report_error(&self) {
        self.is_broken.store(1, Relaxed);
        self.waker.as_arc_borrow().wake();
    }

    pub(super) fn has_error(&self) -> bool {
        self.is_broken.load(Relaxed) != 0
    }
}

/// The part of a work completion that is valid for an RC queue pair.
#[derive(Clone, Copy)]
pub(super) struct WorkCompletion {
    pub(super) id: u64,
    pub(super) status: bindings::ib_wc_status,
    /// For a receive that succeeded: its bytes, and the key that it invalidated.
    pub(super) len: u32,
    pub(super) invalidated: Option<u32>,
}

/// # Invariants
///
/// `cq` is a live queue whose context is `context`.
pub(super) struct CompletionQueue {
    cq: *mut bindings::ib_cq,
    context: Arc<CqContext>,
    batch: KBox<[bindings::ib_wc; BATCH]>,
    unread: Range<usize>,
}

// SAFETY: Any thread may poll or destroy the queue. The pointers in `batch` are never followed.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Makes an armed queue. `vector` is taken modulo the device's number of vectors.
    pub(super) fn new(
        domain: &ProtectionDomain,
        entries: u32,
        vector: u32,
        waker: Waker,
    ) -> Result<Self> {
        let handlers = pin_init!(CqContext {
            waker,
            poller: SetOnce::new(),
            is_broken: Atomic::new(0),
            // SAFETY: The slot is writable and pinned.
            softirq <- Opaque::ffi_init(|slot| unsafe {
                bindings::irq_poll_init(slot, BATCH as c_int, Some(on_softirq));
            }),
            domain: domain.clone(),
        });
        let handlers = Arc::pin_init(handlers, GFP_KERNEL)?;
        let blank = pin_init::init_array_from_fn(|_| bindings::ib_wc::default());
        let batch = KBox::init(blank, GFP_KERNEL)?;
        let attr = bindings::ib_cq_init_attr {
            cqe: entries,
            comp_vector: vector % domain.caps().vectors,
            flags: 0,
        };
        // SAFETY: The device is live, and `context` is dropped only after the queue is destroyed.
        let cq = from_err_ptr(unsafe {
            bindings::ib_create_cq(
                domain.device(),
                Some(on_completion),
                Some(on_error),
                Arc::as_ptr(&handlers).cast_mut().cast(),
                &attr,
            )
        })?;
        // INVARIANT: The queue was made with this context.
        let mut this = Self {
            cq,
            context: handlers,
            batch,
            unread: 0..0,
        };
        this.arm();
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_cq {
        self.cq
    }

    pub(super) fn context(&self) -> &Arc<CqContext> {
        &self.context
    }

    /// Whether completions of the latest batch are left.
    fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Whether the latest batch was short, and has all been taken.
    pub(super) fn seems_drained(&self) -> bool {
        !self.has_unread() && self.unread.end < BATCH
    }

    pub(super) fn discard_batch(&mut self) {
        self.unread = 0..0;
    }

    /// Asks the device for a batch, unless some of the last is left. Returns whether there is any.
    pub(super) fn poll_batch(&mut self) -> bool {
        if self.unread.is_empty() {
            // SAFETY: The queue is live, and `batch` has room for this many.
            let count =
                unsafe { bindings::ib_poll_cq(self.cq, BATCH as c_int, self.batch.as_mut_ptr()) };
            match usize::try_from(count) {
                Ok(count) => self.unread = 0..count,
                Err(_) => self.context.report_error(),
            }
        }
        self.has_unread()
    }

    /// Takes the batch's oldest completion.
    pub(super) fn next(&mut self) -> Option<WorkCompletion> {
        let wc = self.batch.get(self.unread.next()?)?;
        let invalidates = wc.wc_flags & bindings::IB_WC_WITH_INVALIDATE as c_int != 0;
        // SAFETY: Both members of the union are integers of one size.
        let key = unsafe { *wc.ex.invalidate_rkey };
        Some(WorkCompletion {
            // SAFETY: Work requests on this queue are posted with `wr_id`.
            id: unsafe { *wc.__bindgen_anon_1.wr_id },
            status: wc.status,
            len: wc.byte_len,
            invalidated: invalidates.then_some(key),
        })
    }

    /// Asks for an interrupt on the next completion. Returns true if some may be waiting already.
    pub(super) fn arm(&mut self) -> bool {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The queue is live.
        let missed = unsafe { bindings::ib_req_notify_cq(self.cq, flags) };
        if missed < 0 {
            self.context.report_error();
        }
        missed > 0 || self.has_unread()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: The softirq was set up with the handlers. From here on it cannot be scheduled.
        unsafe { bindings::irq_poll_disable(self.context.softirq.get()) };
        // Its last run uses the handlers after it has said that it is complete.
        rcu::synchronize_rcu();
        // SAFETY: The queue is live, and its queue pair has been destroyed. On return no handler
        // runs or will run.
        unsafe { bindings::ib_destroy_cq(self.cq) };
    }
}

/// # Safety
///
/// `context` must be that of a live [`CompletionQueue`].
unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: By the queue's invariant.
    let handlers = unsafe { &*context.cast::<CqContext>() };
    // rxe and siw call from a task. A softirq would then wake ksoftirqd, which costs as much as the
    // owner's thread, and which that thread would take for a task that wants its CPU.
    match handlers.poller.as_ref().filter(|_| !cpu::is_in_interrupt()) {
        Some(poller) => poller.as_arc_borrow().wake_thread(),
        // SAFETY: The softirq was set up with the handlers. The call does nothing once the queue is
        // being dropped.
        None => unsafe { bindings::irq_poll_sched(handlers.softirq.get()) },
    }
}

/// # Safety
///
/// Only `irq_poll` may call this, with the `softirq` of a [`CqContext`].
unsafe extern "C" fn on_softirq(softirq: *mut bindings::irq_poll, budget: c_int) -> c_int {
    // SAFETY: The pointer is to that field. The queue's drop keeps the handlers for as
    // long as the softirq is scheduled, and for an RCU grace period more.
    let handlers = unsafe { &*container_of!(Opaque::cast_from(softirq), CqContext, softirq) };
    let run = SoftirqRun {
        context: handlers,
        budget,
    };
    let SoftirqDone(work) = match handlers.poller.as_ref() {
        Some(poller) => poller.as_arc_borrow().poll(run),
        None => run.complete(|| {
            handlers.waker.as_arc_borrow().wake();
            false
        }),
    };
    work
}

/// # Safety
///
/// `context` must be that of a live [`CompletionQueue`].
unsafe extern "C" fn on_error(_event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the queue's invariant.
    unsafe { &*context.cast::<CqContext>() }.report_error();
}
