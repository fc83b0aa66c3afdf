// SPDX-License-Identifier: GPL-2.0

//! Two ways to move a drop that may sleep out of the caller's context and onto a workqueue.

use super::{new_work, Kick, Task, Work, Workqueue};
use crate::os::task::NoIo;
use core::{mem::ManuallyDrop, ops::Deref};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, ArcBorrow, Mutex},
};

/// A reference to a task that may be dropped in any context, and under any lock.
///
/// If this is the last reference, the task's own work item drops the task.
pub(crate) struct DeferredDrop<T: Task>(ManuallyDrop<Arc<T>>);

impl<T: Task> From<ArcBorrow<'_, T>> for DeferredDrop<T> {
    fn from(task: ArcBorrow<'_, T>) -> Self {
        Self(ManuallyDrop::new(task.into()))
    }
}

impl<T: Task> Clone for DeferredDrop<T> {
    fn clone(&self) -> Self {
        self.as_arc_borrow().into()
    }
}

impl<T: Task> Deref for DeferredDrop<T> {
    type Target = Arc<T>;

    fn deref(&self) -> &Arc<T> {
        &self.0
    }
}

impl<T: Task> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        // SAFETY: This is the destructor, so the field is not used again.
        let task = unsafe { ManuallyDrop::take(&mut self.0) };
        if let Some(last) = Arc::into_unique_or_drop(task) {
            Work::drop_on_workqueue(last);
        }
    }
}

/// Drops one value on a workqueue.
///
/// The value's owner allocates this in advance, so that teardown needs no memory and cannot fail.
#[pin_data]
pub(crate) struct Disposal<T: Send + Unpin + 'static> {
    #[pin]
    value: Mutex<Option<T>>,
    #[pin]
    work: Work<Self>,
}

impl<T: Send + Unpin + 'static> Disposal<T> {
    pub(crate) fn new(queue: &Workqueue) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            value <- new_mutex!(None),
            work <- new_work!(queue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Takes `value`, and has the workqueue drop it. Process context.
    ///
    /// Call this only once: a second call might drop the first value in the caller's context.
    pub(crate) fn take(self: &Arc<Self>, value: T) {
        *self.value.lock() = Some(value);
        self.kick();
    }
}

impl<T: Send + Unpin + 'static> Task for Disposal<T> {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let _value = this.value.lock().take();
    }
}
