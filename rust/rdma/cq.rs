// SPDX-License-Identifier: GPL-2.0

//! Completion queues that their owner polls.
//!
//! The handler only wakes the owner: rxe calls it under the queue's lock, and an owner that polls
//! by itself can choose between polling again and sleeping.

use core::{ops::Range, ptr};

use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
};

use super::{pd::Domain, Waker};
use crate::{
    bindings,
    os::{
        cpu,
        once::{ReadOnce, WriteOnce},
    },
};

/// Completions taken from the device in one call.
const BATCH: usize = 16;

/// What the device's handlers share with the owner of a queue pair and its completion queue.
pub(super) struct Alarm {
    waker: Waker,
    broken: Atomic<u32>,
    rang_at: Atomic<u64>,
    pub(super) domain: Domain,
}

impl Alarm {
    /// Reports an error that no completion may tell of.
    pub(super) fn raise(&self) {
        self.broken.store(1, Relaxed);
        self.waker.as_arc_borrow().wake();
    }

    pub(super) fn is_raised(&self) -> bool {
        self.broken.read_once() != 0
    }

    pub(super) fn rang_at(&self) -> u64 {
        self.rang_at.read_once()
    }
}

/// The part of a work completion that is valid for an RC queue pair.
#[derive(Clone, Copy)]
pub(super) struct WorkCompletion {
    pub(super) id: u64,
    pub(super) status: bindings::ib_wc_status,
    /// Bytes received, for a receive that succeeded.
    pub(super) len: u32,
}

/// # Invariants
///
/// `cq` is a live queue whose context is `alarm`.
pub(super) struct CompletionQueue {
    cq: *mut bindings::ib_cq,
    alarm: Arc<Alarm>,
    batch: KBox<[bindings::ib_wc; BATCH]>,
    unread: Range<usize>,
}

// SAFETY: Any thread may poll or destroy the queue. The pointers in `batch` are never followed.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// Makes an armed queue. `vector` is taken modulo the device's number of vectors.
    pub(super) fn new(domain: &Domain, entries: u32, vector: u32, waker: Waker) -> Result<Self> {
        let alarm = Alarm {
            waker,
            broken: Atomic::new(0),
            rang_at: Atomic::new(0),
            domain: domain.clone(),
        };
        let alarm = Arc::new(alarm, GFP_KERNEL)?;
        let blank = pin_init::init_array_from_fn(|_| bindings::ib_wc::default());
        let batch = KBox::init(blank, GFP_KERNEL)?;
        // SAFETY: The domain keeps the device, and this member is constant.
        let vectors = unsafe { (*domain.device()).num_comp_vectors };
        let attr = bindings::ib_cq_init_attr {
            cqe: entries,
            comp_vector: vector % vectors.max(1) as u32,
            flags: 0,
        };
        // SAFETY: The device is live, and `alarm` is dropped only after the queue is destroyed.
        let cq = from_err_ptr(unsafe {
            bindings::ib_create_cq(
                domain.device(),
                Some(on_completion),
                Some(on_error),
                ptr::from_ref::<Alarm>(&alarm).cast_mut().cast(),
                &attr,
            )
        })?;
        // INVARIANT: The queue was made with this context.
        let mut this = Self {
            cq,
            alarm,
            batch,
            unread: 0..0,
        };
        this.arm();
        Ok(this)
    }

    pub(super) fn as_ptr(&self) -> *mut bindings::ib_cq {
        self.cq
    }

    pub(super) fn alarm(&self) -> &Alarm {
        &self.alarm
    }

    /// Whether the latest batch was short, and has all been taken.
    pub(super) fn seems_drained(&self) -> bool {
        self.unread.is_empty() && self.unread.end < BATCH
    }

    /// Takes the oldest completion.
    #[inline]
    pub(super) fn next(&mut self) -> Option<WorkCompletion> {
        if self.unread.is_empty() {
            // SAFETY: The queue is live, and `batch` has room for this many.
            let count =
                unsafe { bindings::ib_poll_cq(self.cq, BATCH as c_int, self.batch.as_mut_ptr()) };
            match usize::try_from(count) {
                Ok(count) => self.unread = 0..count,
                Err(_) => self.alarm.raise(),
            }
        }
        let wc = self.batch.get(self.unread.next()?)?;
        Some(WorkCompletion {
            // SAFETY: Work requests on this queue are posted with `wr_id`.
            id: unsafe { *wc.__bindgen_anon_1.wr_id },
            status: wc.status,
            len: wc.byte_len,
        })
    }

    /// Asks to be woken by the next completion. Returns true if some may be waiting already.
    pub(super) fn arm(&mut self) -> bool {
        let flags = bindings::IB_CQ_NEXT_COMP | bindings::IB_CQ_REPORT_MISSED_EVENTS;
        // SAFETY: The queue is live.
        let missed = unsafe { bindings::ib_req_notify_cq(self.cq, flags) };
        if missed < 0 {
            self.alarm.raise();
        }
        missed != 0 || !self.unread.is_empty()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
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
    let alarm = unsafe { &*context.cast::<Alarm>() };
    alarm.rang_at.write_once(cpu::clock_ns());
    alarm.waker.as_arc_borrow().wake();
}

/// # Safety
///
/// `context` must be that of a live [`CompletionQueue`].
unsafe extern "C" fn on_error(_event: *mut bindings::ib_event, context: *mut c_void) {
    // SAFETY: By the queue's invariant.
    unsafe { &*context.cast::<Alarm>() }.raise();
}
