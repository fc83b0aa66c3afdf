// SPDX-License-Identifier: GPL-2.0

//! How a connection tells its owner that there is something to poll.

use kernel::sync::Arc;

/// The owner of a CM id or a queue pair.
pub(crate) trait Wake: Send + Sync {
    /// Schedules the owner.
    ///
    /// Runs in any context and under the driver's locks, so it must not sleep or use verbs.
    fn wake(&self);
}

/// A shared handle to a [`Wake`].
pub(crate) type Waker = Arc<dyn Wake>;
