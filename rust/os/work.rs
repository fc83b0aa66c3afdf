// SPDX-License-Identifier: GPL-2.0

//! Owned workqueues, and work items that can be timed and stopped.

mod deferred;

pub(crate) use self::deferred::{Deferred, Disposal};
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

const RESCUED: u32 = bindings::wq_flags_WQ_MEM_RECLAIM;

struct Shared {
    raw: NonNull<bindings::workqueue_struct>,
    is_per_cpu: bool,
    handles: Atomic<usize>,
}

// SAFETY: A workqueue may be used and destroyed from any thread.
unsafe impl Send for Shared {}
// SAFETY: A workqueue does its own locking.
unsafe impl Sync for Shared {}

/// Destroys a workqueue when dropped, after waiting for every [`Workqueue`] and [`Work`] of it to go.
///
/// From then on none of the module's code runs on it.
pub(crate) struct WorkqueueOwner(Arc<Shared>);

impl Drop for WorkqueueOwner {
    fn drop(&mut self) {
        wait::until(&*self.0, || self.0.handles.load(Acquire) == 0);
        // SAFETY: The workqueue is valid until here, and with no handle nothing can queue on it.
        unsafe { bindings::destroy_workqueue(self.0.raw.as_ptr()) }
    }
}

/// A handle to a workqueue. All but an ordinary one make progress under memory pressure.
///
/// # Invariants
///
/// It is counted in `handles`, so the workqueue is valid.
pub(crate) struct Workqueue(Arc<Shared>);

impl Workqueue {
    /// A queue whose items run on any CPU, so that they may take long.
    pub(crate) fn unbound(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        Self::new(name, bindings::wq_flags_WQ_UNBOUND | RESCUED)
    }

    /// As [`Self::unbound`], for items that no I/O waits for, and that may wait for anything.
    pub(crate) fn ordinary(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        Self::new(name, bindings::wq_flags_WQ_UNBOUND)
    }

    /// A queue whose items run ahead of ordinary tasks, by default on the CPU that kicked them.
    pub(crate) fn urgent(name: &CStr) -> Result<(WorkqueueOwner, Self)> {
        let flags = bindings::wq_flags_WQ_PERCPU | bindings::wq_flags_WQ_HIGHPRI;
        Self::new(name, flags | RESCUED)
    }

    fn new(name: &CStr, flags: u32) -> Result<(WorkqueueOwner, Self)> {
        let shared = UniqueArc::new_uninit(GFP_KERNEL)?;
        // SAFETY: `name` is a C string, which is copied.
        let raw = unsafe { bindings::alloc_workqueue(name.as_char_ptr(), flags) };
        // INVARIANT: The count starts with the handle that is returned.
        let shared = Arc::from(shared.write(Shared {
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

/// An object that does its work on a [`Workqueue`], in process context, one run at a time.
pub(crate) trait Task: Send + Sync + Sized + 'static {
    /// The field that holds its work item.
    fn work(&self) -> &Work<Self>;

    /// Does what there is to do. It may be called with nothing to do.
    fn run(this: &Arc<Self>);
}

/// The [`Work::id`] of the work item that is calling, of whichever module, or 0.
pub(crate) fn current_id() -> usize {
    // SAFETY: It only looks at the current task.
    unsafe { bindings::current_work() as usize }
}

/// The ways to make a [`Task`] run. All suit any context.
pub(crate) trait Kick {
    /// Has it run soon. If it is running, it runs again.
    fn kick(&self);

    /// Has it run within `ms`. Only the earliest deadline is kept, so each run has to ask again
    /// for the next.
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

/// Something to tell that there is news, from any context.
pub(crate) trait Wake: Send + Sync {
    fn wake(self: ArcBorrow<'_, Self>);
}

impl<T: Task> Wake for T {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.kick();
    }
}

/// Stands for the CPU of whoever kicks.
const ANY_CPU: u32 = u32::MAX;

/// The work item of a [`Task`]. While it is pending it keeps the task alive, so a task that uses
/// [`Kick::kick_in`] has to be stopped.
///
/// # Invariants
///
/// `owner` is set once, to the task whose [`Task::work`] is this. Each time that `now` or `later`
/// becomes pending, it is given one reference to that task.
#[pin_data]
pub(crate) struct Work<T> {
    #[pin]
    now: Opaque<bindings::work_struct>,
    #[pin]
    later: Opaque<bindings::delayed_work>,
    #[pin]
    timer_lock: SpinLockIrq<()>,
    /// When the timer fires, or `u64::MAX`. It is written under that lock.
    due: Atomic<u64>,
    /// Each is set with a full barrier before the other is read.
    running: Atomic<u32>,
    stopped: Atomic<u32>,
    cpu: Atomic<u32>,
    position: Atomic<u32>,
    owner: Atomic<*mut c_void>,
    queue: Workqueue,
    _task: PhantomData<fn(T)>,
}

// SAFETY: Work items are not tied to a thread, and `Task` requires `Send` of the owner.
unsafe impl<T> Send for Work<T> {}
// SAFETY: The workqueue functions do their own locking, and the other fields are `Sync`.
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
            // SAFETY: The slot is writable and pinned, and the key is static.
            now <- Opaque::ffi_init(|slot| unsafe {
                bindings::init_work(slot, Some(Self::on_work), key.as_ptr())
            }),
            // SAFETY: The slot is writable and pinned.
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

    /// Ends the task for good, in process context. On return it is not running, unless it is the
    /// caller, and will not run.
    pub(crate) fn stop(&self) {
        // Under the lock, so that the timer is not set again.
        let timer = self.timer_lock.lock();
        self.stopped.xchg(1, Full);
        drop(timer);
        // SAFETY: The item is initialised.
        if unsafe { bindings::cancel_delayed_work(self.later.get()) } {
            // SAFETY: The item was pending and will not run, so its reference is ours.
            drop(unsafe { self.take_reference() });
        }
        if !self.is_current() {
            wait::until(self, || self.running.load(Acquire) == 0);
        }
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.stopped.load(Relaxed) != 0
    }

    /// Has later runs on a [`Workqueue::urgent`] take place on this CPU, while that is online.
    pub(crate) fn prefer(&self, cpu: Option<u32>) {
        self.cpu.store(cpu.unwrap_or(ANY_CPU), Relaxed);
    }

    /// Whether it runs on another CPU than it prefers. A [`Kick::kick`] would keep it there, but
    /// not a [`Kick::kick_in`].
    pub(crate) fn is_on_wrong_cpu(&self) -> bool {
        // SAFETY: The helper checks the number.
        unsafe { bindings::cpu_is_elsewhere(self.cpu.load(Relaxed)) }
    }

    /// Its place among the items that have been queued on its CPU.
    pub(crate) fn position(&self) -> u32 {
        self.position.load(Relaxed)
    }

    /// Tells it from every other work item that exists.
    pub(crate) fn id(&self) -> usize {
        self.now.get() as usize
    }

    /// Whether the caller is this task's [`Task::run`].
    pub(crate) fn is_current(&self) -> bool {
        // SAFETY: No requirements.
        self.now.get() == unsafe { bindings::current_work() }
    }

    /// Whether this is the item of `task`. The first task to ask becomes its owner.
    fn belongs_to(&self, task: &Arc<T>) -> bool {
        let raw = Arc::as_ptr(task).cast_mut().cast();
        // INVARIANT: A second task that claims this work item is ignored.
        self.owner.load(Relaxed) == raw
            || self.owner.cmpxchg(ptr::null_mut(), raw, Full).is_ok()
            || self.owner.load(Relaxed) == raw
    }

    /// Has the item of a task that nothing else refers to drop the task, without running it.
    fn bury(task: Pin<UniqueArc<T>>) {
        let task = Arc::from(task);
        let work = task.work();
        work.stopped.store(1, Relaxed);
        if work.belongs_to(&task) {
            let (queue, now) = (work.queue.as_ptr(), work.now.get());
            // INVARIANT: The item is not pending, or it would have a reference. It gets this one.
            core::mem::forget(task);
            // SAFETY: That reference keeps the item and the workqueue until the item has run.
            unsafe { bindings::queue_work(queue, now) };
        }
    }

    /// Calls `queue`, which says whether it made an item pending, with a reference for that item.
    fn lend(&self, task: ArcBorrow<'_, T>, queue: impl FnOnce() -> bool) {
        let task = Arc::from(task);
        if self.belongs_to(&task) && queue() {
            // INVARIANT: The pending item keeps the reference.
            core::mem::forget(task);
        }
    }

    fn queue_now(&self, task: ArcBorrow<'_, T>) {
        // SAFETY: The queue is valid, and the item is initialised, pinned and kept alive by the
        // reference that `lend` gives it.
        self.lend(task, || unsafe {
            let (queue, now) = (self.queue.as_ptr(), self.now.get());
            match self.queue.0.is_per_cpu {
                true => bindings::queue_work_on(
                    self.cpu.load(Relaxed),
                    queue,
                    now,
                    self.position.as_ptr(),
                ),
                false => bindings::queue_work(queue, now),
            }
        });
    }

    fn queue_later(&self, task: ArcBorrow<'_, T>, ms: u64) {
        // Waking early is allowed, and keeps the value within what the helper takes.
        let ms = ms.min(1 << 30);
        let due = now_ms() + ms;
        // A timer that is due may still be waiting for its tick. One that is firing now kicks the
        // task, which then asks again.
        let is_covered = || ms > 0 && self.due.load(Relaxed) <= due;
        if is_covered() {
            return;
        }
        let _timer = self.timer_lock.lock();
        if self.is_stopped() || is_covered() {
            return;
        }
        self.due.store(due, Relaxed);
        // SAFETY: As in `queue_now`. The call returns whether the item was pending already.
        self.lend(task, || unsafe {
            !bindings::mod_delayed_work(self.queue.as_ptr(), self.later.get(), ms as u32)
        });
    }

    /// # Safety
    ///
    /// The caller must be taking over the reference of an item that was pending.
    unsafe fn take_reference(&self) -> Arc<T> {
        // SAFETY: By the type invariant, `owner` is the task that the reference is to.
        unsafe { Arc::from_raw(self.owner.load(Relaxed).cast_const().cast()) }
    }

    /// # Safety
    ///
    /// Only for the workqueue to call, with the `now` of a `Work<T>`.
    unsafe extern "C" fn on_work(now: *mut bindings::work_struct) {
        // SAFETY: The item is that field, it was pending, and its reference keeps it alive.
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
    /// Only for the workqueue to call, with the work item in the `later` of a `Work<T>`.
    unsafe extern "C" fn on_timer(item: *mut bindings::work_struct) {
        // SAFETY: The item is in that field, it was pending, and its reference keeps it alive.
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
