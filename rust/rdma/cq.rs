// SPDX-License-Identifier: GPL-2.0

//! Completion queues that their owner polls, from a softirq or from a thread.
//!
//! `ib_alloc_cq()` and `wr_cqe` are not used. The core fixes such a CQ's polling context when it is
//! allocated: `IB_POLL_DIRECT` has no interrupts, and in the other contexts the core polls and arms
//! the CQ by itself. The core also calls `done` for every completion that it has polled. Ferry's
//! queues switch between interrupts and busy polling, take one lock for a whole batch, and stop in
//! the middle of a batch at a frame that needs a thread. The shared CQs of `ib_cq_pool_get()` are
//! of the same kind, and stopping one would hold up other queue pairs. A shared CQ also outlives
//! the queue pair, which would have to be drained before its `ib_cqe`s were freed. The price is a
//! CQ for each queue pair, and no adaptive moderation of interrupts.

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

/// The most completions that one `ib_poll_cq()` takes. It is also the weight of the `irq_poll`.
const BATCH: usize = 16;

/// One run of a completion queue's softirq.
///
/// # Invariants
///
/// The value exists only inside [`on_softirq`], so the `irq_poll` of `context` is scheduled.
pub(crate) struct SoftirqRun<'a> {
    context: &'a CqContext,
    budget: c_int,
}

/// Proof that a [`SoftirqRun`] has been rescheduled or completed. It holds the amount of work to
/// report to `irq_poll`.
pub(crate) struct SoftirqDone(c_int);

impl SoftirqRun<'_> {
    /// Has the softirq run again, once other queues have had their turn.
    pub(crate) fn reschedule(self) -> SoftirqDone {
        SoftirqDone(self.budget)
    }

    /// Lets the next interrupt schedule the softirq, and then calls `arm`. If `arm` returns `true`,
    /// it has missed a completion, and the softirq is scheduled again.
    ///
    /// An interrupt that comes before this call is lost. So the caller has to hold the lock that
    /// keeps a thread from arming the CQ.
    #[inline(always)]
    pub(crate) fn complete(self, arm: impl FnOnce() -> bool) -> SoftirqDone {
        let softirq = self.context.softirq.get();
        // SAFETY: By the type invariant, the `irq_poll` is scheduled and this is its handler. The
        // handler then reports less work than its budget, so the core does not complete it again.
        unsafe { bindings::irq_poll_complete(softirq) };
        if arm() {
            // SAFETY: The `irq_poll` is initialised by the invariant of `CqContext`.
            unsafe { bindings::irq_poll_sched(softirq) };
        }
        SoftirqDone(1)
    }
}

/// The owner of a queue pair, from the time that it takes completions in a softirq.
pub(crate) trait CqPoller: Send + Sync {
    /// Handles about one batch of completions, in the softirq.
    fn poll(self: ArcBorrow<'_, Self>, run: SoftirqRun<'_>) -> SoftirqDone;

    /// Has a thread take the completions and then arm the CQ. It must not sleep, because the driver
    /// may hold its locks.
    fn wake_thread(self: ArcBorrow<'_, Self>);
}

/// The context of the handlers of a CQ and its queue pair, which run in any context.
///
/// # Invariants
///
/// `softirq` is initialised, with [`on_softirq`] as its handler.
#[pin_data]
pub(super) struct CqContext {
    /// Woken for errors, and for completions until there is a `poller`.
    waker: Waker,
    pub(super) poller: SetOnce<Arc<dyn CqPoller>>,
    has_error: Atomic<u32>,
    #[pin]
    softirq: Opaque<bindings::irq_poll>,
    pub(super) domain: Arc<ProtectionDomain>,
}

// SAFETY: An `irq_poll` is not tied to a thread, and the other fields are `Send`.
unsafe impl Send for CqContext {}
// SAFETY: `irq_poll_sched()` and `irq_poll_disable()` synchronise by atomic bit operations, and the
// other fields are `Sync`.
unsafe impl Sync for CqContext {}

impl CqContext {
    /// Records an error for which there may be no completion, and wakes the owner. Any context.
    #[cold]
    pub(super) fn report_error(&self) {
        self.has_error.store(1, Relaxed);
        self.waker.as_arc_borrow().wake();
    }

    pub(super) fn has_error(&self) -> bool {
        self.has_error.load(Relaxed) != 0
    }
}

/// The part of a work completion that is valid for an RC queue pair.
#[derive(Clone, Copy)]
pub(super) struct WorkCompletion {
    pub(super) id: u64,
    pub(super) status: bindings::ib_wc_status,
    /// For a receive that succeeded: its length, and the rkey that it invalidated.
    pub(super) len: u32,
    pub(super) invalidated: Option<u32>,
}

/// The CQ of one queue pair, for both its sends and its receives. Creating or dropping it sleeps.
///
/// # Invariants
///
/// - `cq` is a valid CQ that this value owns, and its `cq_context` is `context`.
/// - A queue pair that completes to `cq` is destroyed before this value is dropped.
pub(super) struct CompletionQueue {
    cq: *mut bindings::ib_cq,
    pub(super) context: Arc<CqContext>,
    batch: KBox<[bindings::ib_wc; BATCH]>,
    /// The entries of `batch` that [`Self::next`] has yet to return.
    unread: Range<usize>,
}

// SAFETY: Any thread may poll or destroy a CQ. The pointers in `batch` are never dereferenced.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Creates an armed CQ. `vector` is taken modulo the device's number of vectors.
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        entries: u32,
        vector: u32,
        waker: Waker,
    ) -> Result<Self> {
        // INVARIANT: `softirq` is initialised here.
        let context = pin_init!(CqContext {
            waker,
            poller: SetOnce::new(),
            has_error: Atomic::new(0),
            // SAFETY: `ffi_init` passes a slot that is writable and pinned.
            softirq <- Opaque::ffi_init(|slot| unsafe {
                bindings::irq_poll_init(slot, BATCH as c_int, Some(on_softirq));
            }),
            domain: domain.clone(),
        });
        let context = Arc::pin_init(context, GFP_KERNEL)?;
        let blank = pin_init::init_array_from_fn(|_| bindings::ib_wc::default());
        let batch = KBox::init(blank, GFP_KERNEL)?;
        let attr = bindings::ib_cq_init_attr {
            cqe: entries,
            comp_vector: vector % domain.caps.vectors,
            flags: 0,
        };
        let device = domain.device();
        let raw = Arc::as_ptr(&context).cast_mut().cast();
        // SAFETY: The domain keeps the device valid. The handlers expect a `CqContext`, and
        // `context` is dropped only after the CQ has been destroyed.
        let cq = from_err_ptr(unsafe {
            bindings::ib_create_cq(device, Some(on_completion), Some(on_error), raw, &attr)
        })?;
        // INVARIANT: The CQ is new, and was created with this context.
        let mut this = Self {
            cq,
            context,
            batch,
            unread: 0..0,
        };
        this.arm();
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_cq {
        self.cq
    }

    /// Whether the latest batch was not full, and all of it has been read.
    pub(super) fn seems_drained(&self) -> bool {
        self.unread.is_empty() && self.unread.end < BATCH
    }

    pub(super) fn discard_batch(&mut self) {
        self.unread = 0..0;
    }

    /// Polls the device for a batch, unless the last batch has unread completions. Returns whether
    /// there is a completion to read.
    pub(super) fn poll_batch(&mut self) -> bool {
        if self.unread.is_empty() {
            // SAFETY: `cq` is valid by the type invariant, and `batch` has `BATCH` entries.
            let count =
                unsafe { bindings::ib_poll_cq(self.cq, BATCH as c_int, self.batch.as_mut_ptr()) };
            match usize::try_from(count) {
                Ok(count) => self.unread = 0..count,
                Err(_) => self.context.report_error(),
            }
        }
        !self.unread.is_empty()
    }

    /// Takes the batch's oldest completion.
    pub(super) fn next(&mut self) -> Option<WorkCompletion> {
        let wc = self.batch.get(self.unread.next()?)?;
        let invalidates = wc.wc_flags & bindings::IB_WC_WITH_INVALIDATE as c_int != 0;
        // SAFETY: The batch started as zeros, and both members of the union are 32-bit integers.
        let key = unsafe { *wc.ex.invalidate_rkey };
        Some(WorkCompletion {
            // SAFETY: The union is initialised, and all work requests for this CQ set `wr_id`.
            id: unsafe { *wc.__bindgen_anon_1.wr_id },
            status: wc.status,
            len: wc.byte_len,
            invalidated: invalidates.then_some(key),
        })
    }

    /// Asks for an interrupt on the next completion. Returns whether one may be waiting already.
    pub(super) fn arm(&mut self) -> bool {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: `cq` is valid by the type invariant.
        let missed = unsafe { bindings::ib_req_notify_cq(self.cq, flags) };
        if missed < 0 {
            self.context.report_error();
        }
        missed > 0 || !self.unread.is_empty()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // This waits until the softirq is not scheduled, and keeps it from being scheduled again.
        // SAFETY: The `irq_poll` is initialised by the invariant of `CqContext`.
        unsafe { bindings::irq_poll_disable(self.context.softirq.get()) };
        // The last run still uses the context after `irq_poll_complete()`. A softirq counts as an
        // RCU reader, so this waits for that run to return.
        rcu::synchronize_rcu();
        // SAFETY: By the type invariant, `self` owns the CQ, and its queue pair has been destroyed.
        // On return no handler runs or will run, so `context` may be dropped.
        unsafe { bindings::ib_destroy_cq(self.cq) };
    }
}

/// # Safety
///
/// Only the driver may call this, as the completion handler of a [`CompletionQueue`].
unsafe extern "C" fn on_completion(_cq: *mut bindings::ib_cq, context: *mut c_void) {
    // SAFETY: The invariant of `CompletionQueue` makes this a `CqContext` that outlives the CQ.
    let context = unsafe { &*context.cast::<CqContext>() };
    match context.poller.as_ref() {
        // rxe and siw call this from a task. Raising a softirq there wakes ksoftirqd, which costs
        // as much as waking the owner's thread. That thread would also count ksoftirqd as
        // contention for its CPU.
        Some(poller) if !cpu::is_in_interrupt() => poller.as_arc_borrow().wake_thread(),
        // SAFETY: The `irq_poll` is initialised by the invariant of `CqContext`. The call does
        // nothing once the CQ's drop has disabled the `irq_poll`.
        _ => unsafe { bindings::irq_poll_sched(context.softirq.get()) },
    }
}

/// # Safety
///
/// Only `irq_poll` may call this, with the `softirq` of a [`CqContext`].
unsafe extern "C" fn on_softirq(softirq: *mut bindings::irq_poll, budget: c_int) -> c_int {
    // SAFETY: The caller passes that field of a `CqContext`. The CQ's drop keeps the context until
    // the softirq is not scheduled, and for an RCU grace period after that.
    let context = unsafe { &*container_of!(Opaque::cast_from(softirq), CqContext, softirq) };
    // INVARIANT: The value is consumed before this function returns.
    let run = SoftirqRun { context, budget };
    let SoftirqDone(work) = match context.poller.as_ref() {
        Some(poller) => poller.as_arc_borrow().poll(run),
        None => run.complete(|| {
            context.waker.as_arc_borrow().wake();
            false
        }),
    };
    work
}

/// # Safety
///
/// Only the driver may call this, as the event handler of a [`CompletionQueue`].
unsafe extern "C" fn on_error(_event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: The invariant of `CompletionQueue` makes this a `CqContext` that outlives the CQ.
    unsafe { &*context.cast::<CqContext>() }.report_error();
}
