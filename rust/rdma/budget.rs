// SPDX-License-Identifier: GPL-2.0

//! Ferry's part of each device's objects.
//!
//! Some devices have few: ionic has 1,024 protection domains for the whole machine. Ferry leaves a
//! quarter of each kind to others, and keeps half of its own part for reaching further peers.
//! Any namespace but the initial one gets a [`charge_qp`] of that.

use kernel::{
    new_spinlock,
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNodeReservation},
    sync::{Arc, SpinLock},
};

use super::DeviceId;
use crate::{account::Account, bindings, os::net::NetId, proto::share, stats};

/// The machine has a large queue pair on each device for every so many bytes of its memory.
const MEMORY_PER_LARGE: u64 = 32 << 20;
const LARGE_MIN: u64 = 16;

/// How much depends on a queue pair.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QpPriority {
    /// A peer cannot be reached without it.
    Connectivity,
    /// It adds a way to a peer.
    Redundancy,
    /// It adds speed, and is large.
    Speed,
}

#[derive(Clone, Copy, Default)]
struct Usage {
    queue_pairs: u32,
    large: u32,
    mrs: u32,
    /// The least inline size that the device has been seen to refuse, or 0.
    refused_inline: u32,
}

/// By device, and by namespace or with none in all.
type Usages = RBTree<(DeviceId, Option<NetId>), Usage>;

/// What Ferry has of each device on which it has anything. There is one for the module.
#[pin_data]
pub(crate) struct DeviceBudgets {
    #[pin]
    devices: SpinLock<Usages>,
}

/// Three quarters of a limit of a device.
fn part_of(limit: u32) -> u32 {
    limit - limit / 4
}

impl DeviceBudgets {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { devices <- new_spinlock!(RBTree::new()) });
        Arc::pin_init(init, GFP_KERNEL)
    }
}

/// A node's access to the budgets.
#[derive(Clone)]
pub(crate) struct NodeBudget {
    pub(crate) devices: Arc<DeviceBudgets>,
    pub(crate) account: Arc<Account>,
}

impl NodeBudget {
    fn keys(&self, device: DeviceId) -> [(DeviceId, Option<NetId>); 2] {
        [(device, None), (device, Some(self.account.net))]
    }

    /// Whether the namespace may have one more of what `count` gives, of which the device has `most`.
    fn has_room(
        &self,
        (usages, device): (&Usages, DeviceId),
        most: u32,
        count: impl Fn(&Usage) -> u32,
    ) -> bool {
        let [used, hosts, own] = [None, Some(NetId::initial()), Some(self.account.net)]
            .map(|net| usages.get(&(device, net)).map_or(0, &count));
        let (pool, pooled) = (most.div_ceil(2), used.saturating_sub(hosts));
        match self.account.is_host() {
            true => own + pooled.min(most / 2) < most,
            false => used < most && own < share::allowance(pool, pooled),
        }
    }

    fn change(&self, usages: &mut Usages, device: DeviceId, change: impl Fn(&mut Usage)) {
        for key in self.keys(device) {
            usages.get_mut(&key).map(&change);
            if usages.get(&key).is_some_and(|it| it.queue_pairs == 0) {
                usages.remove(&key);
            }
        }
    }

    /// Counts a queue pair with its CQ and domain, or fails with `EUSERS`.
    pub(super) fn charge_qp(
        &self,
        device: DeviceId,
        limits: &bindings::ib_device_attr,
        need: QpPriority,
    ) -> Result<QpCharge> {
        let all = part_of(limits.max_pd.min(limits.max_qp).min(limits.max_cq));
        // SAFETY: The helper only reads a counter.
        let memory = unsafe { bindings::totalram_pages() } as u64 * PAGE_SIZE as u64;
        let large_max = (memory / MEMORY_PER_LARGE).max(LARGE_MIN) as u32;
        let rooms = [
            RBTreeNodeReservation::new(GFP_KERNEL)?,
            RBTreeNodeReservation::new(GFP_KERNEL)?,
        ];
        let usages = &mut *self.devices.devices.lock();
        let most = if need == QpPriority::Connectivity {
            all
        } else {
            all / 2
        };
        let has_room = self.has_room((usages, device), most.max(1), |it| it.queue_pairs)
            && (need != QpPriority::Speed
                || self.has_room((usages, device), large_max, |it| it.large));
        if !has_room {
            return Err(EUSERS);
        }
        for (key, room) in self.keys(device).into_iter().zip(rooms) {
            if usages.get(&key).is_none() {
                usages.insert(room.into_node(key, Usage::default()));
            }
        }
        self.change(usages, device, |usage| {
            usage.queue_pairs += 1;
            usage.large += u32::from(need == QpPriority::Speed);
        });
        Ok(QpCharge {
            budget: self.clone(),
            device,
            priority: need,
            mrs_max: part_of(limits.max_mr),
        })
    }
}

/// One queue pair's place in its device's budget. Its owner keeps the device.
pub(super) struct QpCharge {
    budget: NodeBudget,
    device: DeviceId,
    priority: QpPriority,
    mrs_max: u32,
}

impl QpCharge {
    pub(super) fn account(&self) -> &Account {
        &self.budget.account
    }

    fn with<R>(&self, f: impl FnOnce(&mut Usage) -> R) -> Option<R> {
        self.budget
            .devices
            .devices
            .lock()
            .get_mut(&(self.device, None))
            .map(f)
    }

    /// Counts an MR. A large queue pair leaves some, since its channels can do without it.
    pub(super) fn charge_mr(&self) -> Result {
        let most = match self.priority {
            QpPriority::Speed => part_of(self.mrs_max),
            QpPriority::Connectivity | QpPriority::Redundancy => self.mrs_max,
        };
        let usages = &mut *self.budget.devices.devices.lock();
        if !self
            .budget
            .has_room((usages, self.device), most, |it| it.mrs)
        {
            return Err(ENOSPC);
        }
        self.budget
            .change(usages, self.device, |usage| usage.mrs += 1);
        self.account().inc(stats::MRS);
        Ok(())
    }

    pub(super) fn uncharge_mr(&self) {
        self.budget.change(
            &mut self.budget.devices.devices.lock(),
            self.device,
            |usage| usage.mrs -= 1,
        );
        self.account().dec(stats::MRS);
    }

    /// Whether an inline size is worth asking for. A driver may log each refusal.
    pub(super) fn may_ask_inline(&self, size: u32) -> bool {
        self.with(|usage| usage.refused_inline == 0 || size < usage.refused_inline) != Some(false)
    }

    pub(super) fn note_refused_inline(&self, size: u32) {
        self.with(|usage| usage.refused_inline = size);
    }
}

impl Drop for QpCharge {
    fn drop(&mut self) {
        self.budget.change(
            &mut self.budget.devices.devices.lock(),
            self.device,
            |usage| {
                usage.queue_pairs -= 1;
                usage.large -= u32::from(self.priority == QpPriority::Speed);
            },
        );
    }
}
