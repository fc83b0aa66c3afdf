// SPDX-License-Identifier: GPL-2.0

//! Who pays for a connection: a user's limits, which hold across namespaces, and a cgroup.

use crate::os::{self, Cgroup};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sizes::{SZ_1M, SZ_64K},
    sync::{
        atomic::{Acquire, Atomic, Relaxed, Release},
        Arc, Mutex,
    },
};

/// What one user holds.
struct User {
    sockets: Atomic<usize>,
    bytes: Atomic<usize>,
}

/// Adds `amount` to `counter`, unless the sum would exceed `limit`.
fn try_add(counter: &Atomic<usize>, amount: usize, limit: usize) -> bool {
    let fits = counter.fetch_add(amount, Relaxed).saturating_add(amount) <= limit;
    if !fits {
        counter.fetch_sub(amount, Relaxed);
    }
    fits
}

/// The users who have sockets on Ferry. The module has one.
#[pin_data]
pub(crate) struct Users {
    #[pin]
    table: Mutex<RBTree<u32, Arc<User>>>,
}

impl Users {
    pub(crate) fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { table <- new_mutex!(RBTree::new()) }),
            GFP_KERNEL,
        )
    }

    /// Counts a socket against the current task's user. Fails with `ENOBUFS` at the limit.
    pub(crate) fn charge_socket(&self) -> Result<Payer> {
        let cgroup = Arc::new(Cgroup::current(), GFP_KERNEL_ACCOUNT)?;
        let Some(uid) = os::limited_user() else {
            return Payer::new(None, cgroup);
        };
        let mut table = self.table.lock();
        if table.get(&uid).is_none() {
            forget_idle_users(&mut table);
            let user = User {
                sockets: Atomic::new(0),
                bytes: Atomic::new(0),
            };
            table.try_create_and_insert(uid, Arc::new(user, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Payer::new(table.get(&uid).cloned(), cgroup)
    }
}

/// A user with no socket can get one only under the table's lock.
fn forget_idle_users(table: &mut RBTree<u32, Arc<User>>) {
    let mut next = table.cursor_front_mut();
    while let Some(cursor) = next {
        let user = cursor.current().1;
        next = if user.sockets.load(Acquire) == 0 && user.bytes.load(Relaxed) == 0 {
            cursor.remove_current().0
        } else {
            cursor.move_next()
        };
    }
}

/// One socket's place within its user's limit, and the cgroup for its memory.
pub(crate) struct Payer {
    /// `None` for the host's root.
    user: Option<Arc<User>>,
    pub(crate) cgroup: Arc<Cgroup>,
}

impl Payer {
    fn new(user: Option<Arc<User>>, cgroup: Arc<Cgroup>) -> Result<Self> {
        let limit = os::parameters().user_max_sockets as usize;
        if user
            .as_ref()
            .is_some_and(|user| !try_add(&user.sockets, 1, limit))
        {
            return Err(ENOBUFS);
        }
        Ok(Self { user, cgroup })
    }

    /// Counts another socket against the same user. Fails with `ENOBUFS` at the limit.
    pub(crate) fn charge_socket(&self) -> Result<Self> {
        Self::new(self.user.clone(), self.cgroup.clone())
    }

    pub(crate) fn empty_charge(&self) -> Charge {
        Charge {
            user: self.user.clone(),
            bytes: 0,
        }
    }
}

impl Drop for Payer {
    fn drop(&mut self) {
        if let Some(user) = &self.user {
            // Whoever sees no socket left must also see the bytes that the sockets have charged.
            user.sockets.fetch_sub(1, Release);
        }
    }
}

/// Bytes that count against a user's limit until this is dropped. Any context.
pub(crate) struct Charge {
    user: Option<Arc<User>>,
    bytes: usize,
}

impl Charge {
    /// Changes the amount, unless the user's total would grow beyond `limit`.
    fn resize(&mut self, bytes: usize, limit: usize) -> bool {
        if let Some(user) = &self.user {
            if bytes < self.bytes {
                user.bytes.fetch_sub(self.bytes - bytes, Relaxed);
            } else if bytes > self.bytes && !try_add(&user.bytes, bytes - self.bytes, limit) {
                return false;
            }
        }
        self.bytes = bytes;
        true
    }

    /// Fails with `ENOBUFS` at the user's limit.
    pub(crate) fn set(&mut self, bytes: usize) -> Result {
        let limit = (os::parameters().user_max_mib as usize).saturating_mul(SZ_1M);
        if self.resize(bytes, limit) {
            Ok(())
        } else {
            Err(ENOBUFS)
        }
    }

    fn force(&mut self, bytes: usize) {
        self.resize(bytes, usize::MAX);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.force(0);
    }
}

/// The memory that one direction of a connection has buffered.
///
/// The first [`Self::FREE`] bytes do not count against the user, whose limit on sockets bounds
/// them. Light traffic therefore writes to nothing that the user's sockets share.
pub(crate) struct Buffered {
    used: usize,
    charge: Charge,
}

impl Buffered {
    const FREE: usize = SZ_64K;

    pub(crate) fn new(payer: &Payer) -> Self {
        Self {
            used: 0,
            charge: payer.empty_charge(),
        }
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    /// Adds `bytes`, unless `limit` has been reached or the user is at the limit.
    pub(crate) fn try_add(&mut self, bytes: usize, limit: usize) -> bool {
        let charged = (self.used + bytes).saturating_sub(Self::FREE);
        let fits = self.used < limit && (charged == 0 || self.charge.set(charged).is_ok());
        if fits {
            self.used += bytes;
        }
        fits
    }

    /// Adds `bytes` whatever the limits, for a connection that could not make progress otherwise.
    pub(crate) fn force_add(&mut self, bytes: usize) {
        self.used += bytes;
        self.charge.force(self.used.saturating_sub(Self::FREE));
    }

    pub(crate) fn remove(&mut self, bytes: usize) {
        self.used = self.used.saturating_sub(bytes);
        self.charge.force(self.used.saturating_sub(Self::FREE));
    }
}
