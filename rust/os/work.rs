// SPDX-License-Identifier: GPL-2.0

//! Workqueues that the module owns, and work items that can be timed and stopped.
//!
//! `kernel::workqueue` is not used because it cannot create or destroy a workqueue, cancel a work
//! item, bring a timer forward, or queue an item on a chosen CPU. The module needs workqueues with
//! `WQ_MEM_RECLAIM`, since I/O may depend on its work, and has to stop all work before it unloads.
//!
//! An object that has work to do embeds a [`Work`] and implements [`Task`]. Others make the object
//! run through [`Kick`] or [`Wake`].
//!
//! C header: [`include/linux/workqueue.h`](srctree/include/linux/workqueue.h)

mod deferred;

pub(crate) use self::deferred::{DeferredDrop, Disposal};
use super::{time::now_ms, wait};
use crate::bindings;
use core::{
    marker::PhantomData,
    ptr::{self, NonNull},
};
use kernel::{
    container_of, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed},
        Arc, ArcBorrow, LockClassKey, SpinLockIrq, UniqueArc,
    },
    types::Opaque,
};

const MEM_RECLAIM: u32 = bindings::wq_flags_WQ_MEM_RECLAIM;

/// What a [`WorkqueueOwner`] and its [`Workqueue`] handles share.
struct RawWorkqueue {
    raw: NonNull<bindings::workqueue_struct>,
    is_per_cpu: bool,
    /// The number of [`Workqueue`] handles. Each [`Work`] holds a handle.
    handles: Atomic<usize>,
}

// SAFETY: A `workqueue_struct` is not tied to the thread that allocated it.
unsafe impl Send for RawWorkqueue {}
// SAFETY: The functions that queue work take the workqueue's own locks, and may run concurrently.
unsafe impl Sync for RawWorkqueue {}

/// Owns a workqueue. There is one owner for each workqueue.
///
/// Dropping the owner sleeps until every [`Workqueue`] handle and every [`Work`] on the workqueue
/// has been dropped, and then destroys the workqueue. After that, none of the module's code runs
/// there.
pub(crate) struct WorkqueueOwner(Arc<RawWorkqueue>);

impl Drop for WorkqueueOwner {
    fn drop(&mut self) {
        wait::until(&*self.0, || self.0.handles.load(Acquire) == 0);
        // SAFETY: `raw` is from `alloc_workqueue()`, and only this owner destroys it. No handle is
        // left, so nothing can queue more work.
        unsafe { bindings::destroy_workqueue(self.0.raw.as_ptr()) }
    }
}

/// A handle to a workqueue, which may be cloned and dropped in any context.
///
/// Every workqueue but a [`Self::without_reclaim`] one has `WQ_MEM_RECLAIM`, and so makes progress
/// under memory pressure.
///
/// # Invariants
///
/// The handle is counted in `handles`, so the owner has not destroyed the workqueue.
pub(crate) struct Workqueue(Arc<RawWorkqueue>);

impl Workqueue {
    /// Creates a workqueue whose items run on any CPU, and so may take long.
    pub(crate) fn unbound(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        Self::new(name, bindings::wq_flags_WQ_UNBOUND | MEM_RECLAIM)
    }

    /// Creates an unbound workqueue without `WQ_MEM_RECLAIM`. No I/O may depend on its items, which
    /// in return may wait for anything.
    pub(crate) fn without_reclaim(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        Self::new(name, bindings::wq_flags_WQ_UNBOUND)
    }

    /// Creates a per-CPU workqueue of high priority. An item runs on the CPU that kicked it, unless
    /// [`Work::prefer`] has chosen another CPU.
    pub(crate) fn per_cpu(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        let flags = bindings::wq_flags_WQ_PERCPU | bindings::wq_flags_WQ_HIGHPRI;
        Self::new(name, flags | MEM_RECLAIM)
    }

    fn new(name: &CStr, flags: u32) -> Result<(WorkqueueOwner, Self)> {
        // Allocated first, so that no failure can leak the workqueue.
        let shared = UniqueArc::new_uninit(GFP_KERNEL)?;
        // SAFETY: `name` is a C string, which the helper passes as the argument of a `"%s"` format.
        let raw = unsafe { bindings::alloc_workqueue(name.as_char_ptr(), flags) };
        // INVARIANT: The count starts with the handle that is returned.
        let shared = Arc::from(shared.write(RawWorkqueue {
            raw: NonNull::new(raw).ok_or(ENOMEM)?,
            is_per_cpu: flags & bindings::wq_flags_WQ_PERCPU != 0,
            handles: Atomic::new(1),
        }));
        Ok((WorkqueueOwner(shared.clone()), Self(shared)))
    }

    fn as_ptr(&self) -> *mut bindings::workqueue_struct {
        self.0.raw.as_ptr()
    }
}

impl Clone for Workqueue {
    fn clone(&self) -> Self {
        // INVARIANT: The new handle is counted.
        self.0.handles.add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Workqueue {
    fn drop(&mut self) {
        if self.0.handles.fetch_sub(1, Full) == 1 {
            wait::wake(&*self.0);
        }
    }
}

/// An object that does its work on a [`Workqueue`], in process context. Its runs never overlap.
pub(crate) trait Task: Send + Sync + Sized + 'static {
    /// Returns the field that holds the task's work item.
    fn work(&self) -> &Work<Self>;

    /// Does whatever work is pending. Several kicks may cause one run, and a run may find no work.
    fn run(this: &Arc<Self>);
}

/// The [`Work::id`] of the work item that the current thread is running, whichever module queued
/// the item. Returns 0 outside a work item.
pub(crate) fn current_id() -> usize {
    // SAFETY: `current_work()` may be called in any context, and the result is not dereferenced.
    unsafe { bindings::current_work() as usize }
}

/// The ways to make a [`Task`] run. Both may be used in any context.
pub(crate) trait Kick {
    /// Queues the task. A task that is already running runs once more.
    fn kick(&self);

    /// Queues the task in `ms` milliseconds, or sooner. Only the earliest deadline is kept, so each
    /// run has to set the timer again for any later deadline.
    fn kick_in(&self, ms: u64);
}

impl<T: Task> Kick for ArcBorrow<'_, T> {
    fn kick(&self) {
        self.work().queue_now(*self);
    }

    fn kick_in(&self, ms: u64) {
        self.work().queue_later(*self, ms);
    }
}

impl<T: Task> Kick for Arc<T> {
    fn kick(&self) {
        self.as_arc_borrow().kick();
    }

    fn kick_in(&self, ms: u64) {
        self.as_arc_borrow().kick_in(ms);
    }
}

/// An object that can be told, from any context, that it has an event to handle.
///
/// Every [`Task`] implements this. It lets a lower layer kick a task without knowing its type.
pub(crate) trait Wake: Send + Sync {
    fn wake(self: ArcBorrow<'_, Self>);
}

impl<T: Task> Wake for T {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.kick();
    }
}

/// The value of `Work::cpu` for no preference: the item runs on the CPU that kicks it.
const ANY_CPU: u32 = u32::MAX;

/// The work item of a [`Task`], with its timer.
///
/// A pending item or timer keeps the task alive, so a task that uses [`Kick::kick_in`] has to be
/// ended with [`Work::stop`].
///
/// # Invariants
///
/// - `now` and `later` are initialised, with `on_work` and `on_timer` as their functions.
/// - `owner` is set once, to the task whose [`Task::work`] returns this item.
/// - Each time that `now` or `later` becomes pending, it is given one reference to that task.
#[pin_data]
pub(crate) struct Work<T> {
    /// Runs the task.
    #[pin]
    now: Opaque<bindings::work_struct>,
    /// The timer. It only queues `now`, so that a timed run cannot overlap another run.
    #[pin]
    later: Opaque<bindings::delayed_work>,
    /// Keeps `due` in step with `later`.
    #[pin]
    timer_lock: SpinLockIrq<()>,
    /// When the timer fires, by [`now_ms`], or `u64::MAX`. It is written under `timer_lock`.
    due: Atomic<u64>,
    /// A run sets `running` and then reads `stopped`, and [`Work::stop`] sets `stopped` and then
    /// reads `running`. Both use a full barrier, so at least one sees the other's flag.
    running: Atomic<u32>,
    stopped: Atomic<u32>,
    /// The preferred CPU, or [`ANY_CPU`].
    cpu: Atomic<u32>,
    /// See [`Work::position`]. The C helper that queues the item writes this.
    position: Atomic<u32>,
    owner: Atomic<*mut c_void>,
    queue: Workqueue,
    _task: PhantomData<fn(T)>,
}

// SAFETY: The C work items are not tied to a thread. `owner` points to a `Task`, which is `Send`
// and `Sync`.
unsafe impl<T> Send for Work<T> {}
// SAFETY: The workqueue functions may be called concurrently on one item, and all other fields are
// `Sync`.
unsafe impl<T> Sync for Work<T> {}

/// Initialises a [`Work`] on a `&Workqueue`, with a lock class of its own.
macro_rules! new_work {
    ($queue:expr) => {
        $crate::os::work::Work::new($queue, ::kernel::static_lock_class!())
    };
}
pub(crate) use new_work;

impl<T: Task> Work<T> {
    pub(crate) fn new(queue: &Workqueue, key: Pin<&'static LockClassKey>) -> impl PinInit<Self> {
        let queue = queue.clone();
        pin_init!(Self {
            // SAFETY: `ffi_init` passes a slot that is writable and pinned. The key is static, as
            // lockdep requires.
            now <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_work(slot, Some(Self::on_work), key.as_ptr())
            }),
            // SAFETY: `ffi_init` passes a slot that is writable and pinned.
            later <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_delayed_work(slot, Some(Self::on_timer))
            }),
            timer_lock <- new_spinlock_irq!(()),
            due: Atomic::new(u64::MAX),
            running: Atomic::new(0),
            stopped: Atomic::new(0),
            cpu: Atomic::new(ANY_CPU),
            position: Atomic::new(0),
            owner: Atomic::new(ptr::null_mut()),
            queue,
            _task: PhantomData,
        })
    }

    /// Stops the task permanently. On return, [`Task::run`] will not be called again, and is not
    /// running unless it made this call. Process context.
    pub(crate) fn stop(&self) {
        // Under the lock, so that the timer is not set again.
        let timer = self.timer_lock.lock();
        self.stopped.xchg(1, Full);
        drop(timer);
        // SAFETY: `later` is initialised by the type invariant.
        if unsafe { bindings::cancel_delayed_work(self.later.get()) } {
            // SAFETY: `later` was pending and `on_timer` will not run for it, so its reference
            // passes to this call.
            drop(unsafe { self.take_reference() });
        }
        // A pending `now` is not cancelled. It will see `stopped`, and only drop its reference.
        if !self.is_current() {
            wait::until(self, || self.running.load(Acquire) == 0);
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed) != 0
    }

    /// Chooses the CPU for later runs on a [`Workqueue::per_cpu`]. With `None`, or while that CPU
    /// is offline, the task runs on the CPU that kicks it.
    pub(crate) fn prefer(&self, cpu: Option<u32>) {
        self.cpu.store(cpu.unwrap_or(ANY_CPU), Relaxed);
    }

    /// Whether the caller is on another CPU than the preferred one.
    ///
    /// A running task that calls [`Kick::kick`] stays on its CPU, because a workqueue never runs an
    /// item on two CPUs at once. To move, the task calls [`Kick::kick_in`], whose timer queues the
    /// task from outside its run.
    pub(crate) fn is_on_wrong_cpu(&self) -> bool {
        // SAFETY: The helper compares the number with `nr_cpu_ids` before it uses it as an index.
        unsafe { bindings::cpu_is_elsewhere(self.cpu.load(Relaxed)) }
    }

    /// How many of the module's items had been queued on this item's CPU when this item was queued.
    /// [`contention`](super::cpu::contention) uses it to tell whether another item has come since.
    pub(crate) fn position(&self) -> u32 {
        self.position.load(Relaxed)
    }

    /// A number that no other work item has while this item exists.
    pub(crate) fn id(&self) -> usize {
        self.now.get() as usize
    }

    /// Whether the caller is this task's [`Task::run`].
    pub(crate) fn is_current(&self) -> bool {
        self.id() == current_id()
    }

    /// Makes `task` the owner if there is none yet, and returns whether `task` is the owner.
    ///
    /// The owner cannot be set in [`Work::new`], which runs before the task's `Arc` exists.
    fn claim_for(&self, task: &Arc<T>) -> bool {
        let raw = Arc::as_ptr(task).cast_mut().cast();
        // INVARIANT: Only a null `owner` is replaced.
        // The last load covers a race with another CPU that has just set the same owner.
        self.owner.load(Relaxed) == raw
            || self.owner.cmpxchg(ptr::null_mut(), raw, Full).is_ok()
            || self.owner.load(Relaxed) == raw
    }

    /// Hands the last reference to a task to the task's own work item, which drops the task in
    /// process context without running it.
    fn drop_on_workqueue(task: Pin<UniqueArc<T>>) {
        let task = Arc::from(task);
        let work = task.work();
        work.stopped.store(1, Relaxed);
        if work.claim_for(&task) {
            let (queue, now) = (work.queue.as_ptr(), work.now.get());
            // INVARIANT: The item gets this reference. The item cannot be pending already, because
            // it would then hold a second reference.
            core::mem::forget(task);
            // SAFETY: `now` is initialised and pinned. The forgotten reference keeps the task alive
            // until `on_work` runs, and with it the item and its handle to the workqueue.
            unsafe { bindings::queue_work(queue, now) };
        }
    }

    /// Takes a reference to `task` and calls `queue`. If `queue` returns `true`, it has made `now`
    /// or `later` pending, and that item keeps the reference.
    fn queue_with_reference(&self, task: ArcBorrow<'_, T>, queue: impl FnOnce() -> bool) {
        let task = Arc::from(task);
        if self.claim_for(&task) && queue() {
            // INVARIANT: The pending item keeps the reference.
            core::mem::forget(task);
        }
    }

    fn queue_now(&self, task: ArcBorrow<'_, T>) {
        // SAFETY: The handle keeps the workqueue valid. `now` is initialised and pinned, and gets a
        // reference that keeps it alive while it is pending. The helper checks the CPU's number,
        // and writes `position` with `WRITE_ONCE()`.
        self.queue_with_reference(task, || unsafe {
            let (queue, now) = (self.queue.as_ptr(), self.now.get());
            if self.queue.0.is_per_cpu {
                bindings::queue_work_on(self.cpu.load(Relaxed), queue, now, self.position.as_ptr())
            } else {
                bindings::queue_work(queue, now)
            }
        });
    }

    fn queue_later(&self, task: ArcBorrow<'_, T>, ms: u64) {
        // A task may be woken early, so the delay can be cut to fit the helper's `unsigned int`.
        let ms = ms.min(1 << 30);
        let due = now_ms() + ms;
        // A timer that fires no later than `due` is enough, even if it is firing at this moment: it
        // kicks the task, which sets the timer again. A delay of 0 is the exception, because a
        // timer that is already due may still be waiting for the next tick.
        let is_covered = || ms > 0 && self.due.load(Relaxed) <= due;
        if is_covered() {
            return;
        }
        let _timer = self.timer_lock.lock();
        if self.is_stopped() || is_covered() {
            return;
        }
        self.due.store(due, Relaxed);
        // SAFETY: The handle keeps the workqueue valid. `later` is initialised and pinned, and gets
        // a reference unless it was pending already, which is what the call returns.
        self.queue_with_reference(task, || unsafe {
            !bindings::mod_delayed_work(self.queue.as_ptr(), self.later.get(), ms as u32)
        });
    }

    /// Takes over the reference that a pending item held.
    ///
    /// # Safety
    ///
    /// `now` or `later` must have just ceased to be pending, by starting to run or by being
    /// cancelled. Only one call may be made for each such occasion.
    unsafe fn take_reference(&self) -> Arc<T> {
        // SAFETY: By the type invariant, the item held a reference to the task at `owner`. The
        // caller guarantees that nothing else takes that reference.
        unsafe { Arc::from_raw(self.owner.load(Relaxed).cast_const().cast()) }
    }

    /// # Safety
    ///
    /// Only the workqueue may call this, to run the `now` of a `Work<T>`.
    unsafe extern "C" fn on_work(now: *mut bindings::work_struct) {
        // SAFETY: `now` is that field of a `Work<T>`, which the item's reference keeps alive. The
        // item was pending until this run, and the workqueue makes one call for each queueing.
        let task = unsafe { (*container_of!(Opaque::cast_from(now), Self, now)).take_reference() };
        let work = task.work();
        work.running.xchg(1, Full);
        if !work.is_stopped() {
            T::run(&task);
        }
        work.running.xchg(0, Full);
        if work.is_stopped() {
            wait::wake(work);
        }
    }

    /// # Safety
    ///
    /// Only the workqueue may call this, to run the `later` of a `Work<T>`.
    unsafe extern "C" fn on_timer(item: *mut bindings::work_struct) {
        // SAFETY: `item` is inside the `later` of a `Work<T>`, which the item's reference keeps
        // alive. The item was pending until this run, and the workqueue makes one call for each
        // queueing.
        let task = unsafe {
            let later = container_of!(item, bindings::delayed_work, work);
            (*container_of!(Opaque::cast_from(later), Self, later)).take_reference()
        };
        let timer = task.work().timer_lock.lock();
        task.work().due.store(u64::MAX, Relaxed);
        drop(timer);
        task.kick();
    }
}
