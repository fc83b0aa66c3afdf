// SPDX-License-Identifier: GPL-2.0

//! Limits on the queue pairs and MRs that Ferry takes from each device.
//!
//! Some devices have few objects: ionic has 1,024 protection domains for the whole machine. Ferry
//! leaves a quarter of each kind to the device's other users. Half of its own queue pairs are kept
//! for [`QpPriority::Connectivity`]. The namespaces other than the initial one share half of each
//! limit, by [`share::allowance`].

use kernel::{
    new_spinlock,
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{Arc, SpinLock, SpinLockGuard},
};

use super::{caps, DeviceId};
use crate::{account::Account, bindings, os::net::NetId, proto::share, stats};

/// Each device may have one large queue pair for every so many bytes of the machine's memory, and
/// at least [`LARGE_MIN`].
const MEMORY_PER_LARGE: u64 = 32 << 20;
const LARGE_MIN: u64 = 16;

/// What a queue pair is needed for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QpPriority {
    /// A peer cannot be reached without the queue pair.
    Connectivity,
    /// The queue pair adds a lane to a peer that has one.
    Redundancy,
    /// The queue pair is a further queue of a lane. These are the large queue pairs.
    Speed,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    queue_pairs: u32,
    /// How many of the queue pairs are large.
    large: u32,
    mrs: u32,
    /// The smallest inline size that the device has refused, or 0. Only a device's total has this.
    refused_inline: u32,
}

/// A namespace's usage of a device. The key without a namespace has the device's total. An entry
/// exists while it counts a queue pair.
type Usages = RBTree<(DeviceId, Option<NetId>), Usage>;

/// Ferry's usage of all devices. The message service has one, and uses it in process context only.
#[pin_data]
pub(crate) struct DeviceBudgets {
    #[pin]
    usages: SpinLock<Usages>,
}

impl DeviceBudgets {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { usages <- new_spinlock!(RBTree::new()) });
        Arc::pin_init(init, GFP_KERNEL)
    }
}

fn three_quarters(limit: u32) -> u32 {
    limit - limit / 4
}

/// The locked usages, as one namespace sees them for one device.
struct LockedUsage<'a> {
    usages: SpinLockGuard<'a, Usages>,
    device: DeviceId,
    account: &'a Account,
}

impl LockedUsage<'_> {
    /// The keys of the device's total and of the namespace's usage.
    fn keys(&self) -> [(DeviceId, Option<NetId>); 2] {
        [(self.device, None), (self.device, Some(self.account.net))]
    }

    fn total(&mut self) -> Option<&mut Usage> {
        self.usages.get_mut(&(self.device, None))
    }

    /// Whether the namespace may have one more of the objects that `count` counts. `limit` is for
    /// all namespaces together.
    fn has_room(&self, limit: u32, count: impl Fn(&Usage) -> u32) -> bool {
        let used_by = |net| self.usages.get(&(self.device, net)).map_or(0, &count);
        let total = used_by(None);
        let own = used_by(Some(self.account.net));
        let non_initial = total.saturating_sub(used_by(Some(NetId::initial())));
        if self.account.is_host() {
            own + non_initial.min(limit / 2) < limit
        } else {
            total < limit && own < share::allowance(limit.div_ceil(2), non_initial)
        }
    }

    /// Applies `change` to the device's total and to the namespace's usage.
    fn update(&mut self, change: impl Fn(&mut Usage)) {
        for key in self.keys() {
            if let Some(usage) = self.usages.get_mut(&key) {
                change(usage);
                if usage.queue_pairs == 0 {
                    self.usages.remove(&key);
                }
            }
        }
    }
}

/// The budgets, with the account of the namespace to which a node's queue pairs are charged.
#[derive(Clone)]
pub(crate) struct NodeBudget {
    pub(crate) devices: Arc<DeviceBudgets>,
    pub(crate) account: Arc<Account>,
}

impl NodeBudget {
    fn lock(&self, device: DeviceId) -> LockedUsage<'_> {
        LockedUsage {
            usages: self.devices.usages.lock(),
            device,
            account: &self.account,
        }
    }

    /// Counts a queue pair with its CQ and protection domain, or fails with `EUSERS`. May sleep.
    pub(super) fn charge_qp(
        &self,
        device: DeviceId,
        attr: &bindings::ib_device_attr,
        priority: QpPriority,
    ) -> Result<QpCharge> {
        let mut qps_max =
            three_quarters(caps::limit(attr.max_pd.min(attr.max_qp).min(attr.max_cq)));
        if priority != QpPriority::Connectivity {
            qps_max /= 2;
        }
        // SAFETY: `totalram_pages()` only reads a global counter, and has no precondition.
        let memory = unsafe { bindings::totalram_pages() } as u64 * PAGE_SIZE as u64;
        let large_max = (memory / MEMORY_PER_LARGE).max(LARGE_MIN) as u32;
        let is_large = priority == QpPriority::Speed;
        let reserve = || RBTreeNodeReservation::new(GFP_KERNEL);
        let reservations = [reserve()?, reserve()?];

        let mut locked = self.lock(device);
        if !locked.has_room(qps_max.max(1), |usage| usage.queue_pairs)
            || (is_large && !locked.has_room(large_max, |usage| usage.large))
        {
            return Err(EUSERS);
        }
        for (key, node) in locked.keys().into_iter().zip(reservations) {
            if locked.usages.get(&key).is_none() {
                locked.usages.insert(node.into_node(key, Usage::default()));
            }
        }
        locked.update(|usage| {
            usage.queue_pairs += 1;
            usage.large += u32::from(is_large);
        });
        Ok(QpCharge {
            budget: self.clone(),
            device,
            is_large,
            mrs_max: three_quarters(caps::limit(attr.max_mr)),
        })
    }
}

/// Counts one queue pair against its device's budget until it is dropped.
///
/// The owner has to hold the device for that long, so that no other device gets its [`DeviceId`].
pub(super) struct QpCharge {
    budget: NodeBudget,
    device: DeviceId,
    is_large: bool,
    mrs_max: u32,
}

impl QpCharge {
    /// Counts an MR, or fails with `ENOSPC`.
    pub(super) fn charge_mr(&self) -> Result {
        let mut limit = self.mrs_max;
        // A large queue pair leaves some MRs, because its channels can use the first queue instead.
        if self.is_large {
            limit = three_quarters(limit);
        }
        let mut locked = self.budget.lock(self.device);
        if !locked.has_room(limit, |usage| usage.mrs) {
            return Err(ENOSPC);
        }
        locked.update(|usage| usage.mrs += 1);
        self.budget.account.inc(stats::MRS);
        Ok(())
    }

    pub(super) fn uncharge_mr(&self) {
        self.budget.lock(self.device).update(|usage| usage.mrs -= 1);
        self.budget.account.dec(stats::MRS);
    }

    /// Whether `size` is below every inline size that the device has refused. The refusals are
    /// remembered because a driver may log each one.
    pub(super) fn may_ask_inline(&self, size: u32) -> bool {
        let mut locked = self.budget.lock(self.device);
        let refused = locked.total().map_or(0, |total| total.refused_inline);
        refused == 0 || size < refused
    }

    pub(super) fn note_refused_inline(&self, size: u32) {
        if let Some(total) = self.budget.lock(self.device).total() {
            total.refused_inline = size;
        }
    }
}

impl Drop for QpCharge {
    fn drop(&mut self) {
        self.budget.lock(self.device).update(|usage| {
            usage.queue_pairs -= 1;
            usage.large -= u32::from(self.is_large);
        });
    }
}
