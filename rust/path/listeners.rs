// SPDX-License-Identifier: GPL-2.0

//! Who in the kernel is told of ports' events and of the SA's notices.
//!
//! Nodes of the message service and multicast memberships listen to ports. ULPs listen to notices.
//! An event only wakes a listener, which then looks for itself, in its own work item.

use crate::{
    os::serial::serial,
    rdma::{Gid, Waker},
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLockIrq},
};

/// The notices by which a ULP may fall behind before it loses any.
const NOTICE_BACKLOG: usize = 1024;

/// A notice that the SA has sent to the port with this serial number.
#[derive(Clone, Copy)]
pub(super) struct PortNotice {
    pub(super) port: u32,
    pub(super) trap: u16,
    pub(super) gid: Gid,
}

/// Wakers, by the serial numbers of their listeners.
type Wakers = RBTree<u64, Waker>;

fn wake_all(wakers: &Wakers) {
    wakers
        .values()
        .for_each(|waker| waker.as_arc_borrow().wake());
}

#[derive(Default)]
struct ListenerLists {
    of_ports: Wakers,
    /// Counts the changes that can alter which ports and addresses a node has.
    port_changes: usize,
    of_notices: Wakers,
    /// A ring that each ULP reads at its own pace.
    notices: KVVec<Option<PortNotice>>,
    notice_count: usize,
}

/// The path service has one set of listeners. Any context may notify them.
#[pin_data]
pub(super) struct Listeners {
    #[pin]
    lists: SpinLockIrq<ListenerLists>,
}

impl Listeners {
    pub(super) fn new() -> Result<Arc<Self>> {
        let lists = ListenerLists {
            notices: KVVec::from_elem(None, NOTICE_BACKLOG, GFP_KERNEL)?,
            ..ListenerLists::default()
        };
        let init = pin_init!(Self { lists <- new_spinlock_irq!(lists) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// A port has come or gone, or has changed its state, its GIDs or its name.
    pub(super) fn ports_changed(&self) {
        let mut lists = self.lists.lock();
        lists.port_changes = lists.port_changes.wrapping_add(1);
        wake_all(&lists.of_ports);
    }

    /// A port has a new LID, P_Key table or SM. That wakes listeners, but does not count for
    /// [`PortListener::take_change`].
    pub(super) fn subnet_changed(&self) {
        wake_all(&self.lists.lock().of_ports);
    }

    pub(super) fn add_notice(&self, notice: PortNotice) {
        let lists = &mut *self.lists.lock();
        lists.notices[lists.notice_count % NOTICE_BACKLOG] = Some(notice);
        lists.notice_count = lists.notice_count.wrapping_add(1);
        wake_all(&lists.of_notices);
    }

    pub(super) fn has_notice_listener(&self) -> bool {
        !self.lists.lock().of_notices.is_empty()
    }

    /// Has `waker` woken for each event of a port from now on.
    pub(super) fn listen_to_ports(self: &Arc<Self>, waker: Waker) -> Result<PortListener> {
        let id = serial();
        let node = RBTreeNode::new(id, waker, GFP_KERNEL)?;
        let mut lists = self.lists.lock();
        lists.of_ports.insert(node);
        Ok(PortListener {
            listeners: self.clone(),
            id,
            changes_seen: lists.port_changes,
        })
    }

    /// Has `waker` woken for each notice from now on.
    pub(super) fn listen_to_notices(self: &Arc<Self>, waker: Waker) -> Result<NoticeListener> {
        let id = serial();
        let node = RBTreeNode::new(id, waker, GFP_KERNEL)?;
        let mut lists = self.lists.lock();
        lists.of_notices.insert(node);
        Ok(NoticeListener {
            listeners: self.clone(),
            id,
            notices_read: lists.notice_count,
        })
    }
}

/// Keeps a waker listening to ports, until dropped.
pub(crate) struct PortListener {
    listeners: Arc<Listeners>,
    id: u64,
    changes_seen: usize,
}

impl PortListener {
    /// Whether a port has come, gone, or changed its state, GIDs or name, since the last call.
    pub(crate) fn take_change(&mut self) -> bool {
        let count = self.listeners.lists.lock().port_changes;
        core::mem::replace(&mut self.changes_seen, count) != count
    }
}

impl Drop for PortListener {
    fn drop(&mut self) {
        // The binding keeps the waker until the lock has been released.
        let _waker = self.listeners.lists.lock().of_ports.remove_node(&self.id);
    }
}

/// A listener has fallen too far behind, and has missed notices.
pub(crate) struct NoticesLost;

/// One ULP's position in the ring of notices. After `None`, there are more once it has been woken.
pub(super) struct NoticeListener {
    listeners: Arc<Listeners>,
    id: u64,
    notices_read: usize,
}

impl Iterator for NoticeListener {
    type Item = Result<PortNotice, NoticesLost>;

    fn next(&mut self) -> Option<Self::Item> {
        let lists = self.listeners.lists.lock();
        match lists.notice_count.wrapping_sub(self.notices_read) {
            0 => None,
            1..=NOTICE_BACKLOG => {
                let notice = lists.notices[self.notices_read % NOTICE_BACKLOG];
                self.notices_read = self.notices_read.wrapping_add(1);
                notice.map(Ok)
            }
            _ => {
                self.notices_read = lists.notice_count;
                Some(Err(NoticesLost))
            }
        }
    }
}

impl Drop for NoticeListener {
    fn drop(&mut self) {
        // The binding keeps the waker until the lock has been released.
        let _waker = self.listeners.lists.lock().of_notices.remove_node(&self.id);
    }
}
