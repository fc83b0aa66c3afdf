// SPDX-License-Identifier: GPL-2.0

//! Ferry's part of each device's objects.
//!
//! Some devices have few: ionic has 1,024 protection domains for the whole machine. Ferry leaves a
//! quarter of each kind to others, and keeps half of its own part for reaching further peers.

use kernel::{
    new_spinlock,
    page::PAGE_SIZE,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, SpinLock},
};

use super::DeviceId;
use crate::{bindings, stats};

/// The machine has a large queue pair on each device for every so many bytes of its memory.
const MEMORY_PER_LARGE: u64 = 32 << 20;
const LARGE_MIN: u64 = 16;

/// How much depends on a queue pair.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// A peer cannot be reached without it.
    Reach,
    /// It adds a way to a peer.
    Redundancy,
    /// It adds speed, and is large.
    Speed,
}

#[derive(Default)]
struct Usage {
    queue_pairs: u32,
    large: u32,
    mrs: u32,
    /// The least inline size that the device has been seen to refuse, or 0.
    refused_inline: u32,
}

/// What Ferry has of each device on which it has anything. There is one for the module.
#[pin_data]
pub(crate) struct Budgets {
    #[pin]
    devices: SpinLock<RBTree<DeviceId, Usage>>,
}

/// Three quarters of a limit of a device.
fn part_of(limit: u32) -> u32 {
    limit - limit / 4
}

impl Budgets {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self { devices <- new_spinlock!(RBTree::new()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Counts a queue pair with its CQ and domain, or fails with `EUSERS`.
    pub(super) fn share(
        self: &Arc<Self>,
        device: DeviceId,
        limits: &bindings::ib_device_attr,
        need: Need,
    ) -> Result<Share> {
        let all = part_of(limits.max_pd.min(limits.max_qp).min(limits.max_cq));
        // SAFETY: The helper only reads a counter.
        let memory = unsafe { bindings::totalram_pages() } as u64 * PAGE_SIZE as u64;
        let large_max = (memory / MEMORY_PER_LARGE).max(LARGE_MIN);
        let node = RBTreeNode::new(device, Usage::default(), GFP_KERNEL)?;
        let mut devices = self.devices.lock();
        let has_room = devices.get(&device).is_none_or(|usage| match need {
            Need::Reach => usage.queue_pairs < all,
            Need::Redundancy => usage.queue_pairs < all / 2,
            Need::Speed => usage.queue_pairs < all / 2 && u64::from(usage.large) < large_max,
        });
        if !has_room {
            return Err(EUSERS);
        }
        if devices.get(&device).is_none() {
            devices.insert(node);
        }
        let usage = devices.get_mut(&device).ok_or(ENOMEM)?;
        usage.queue_pairs += 1;
        usage.large += u32::from(need == Need::Speed);
        Ok(Share {
            budgets: self.clone(),
            device,
            need,
            mrs_max: part_of(limits.max_mr),
        })
    }
}

/// One queue pair's place in its device's budget. Its owner keeps the device.
pub(super) struct Share {
    budgets: Arc<Budgets>,
    device: DeviceId,
    need: Need,
    mrs_max: u32,
}

impl Share {
    fn with<R>(&self, f: impl FnOnce(&mut Usage) -> R) -> Option<R> {
        self.budgets.devices.lock().get_mut(&self.device).map(f)
    }

    /// Counts an MR. A large queue pair leaves some, since its channels can do without it.
    pub(super) fn take_mr(&self) -> Result {
        let most = match self.need {
            Need::Speed => part_of(self.mrs_max),
            Need::Reach | Need::Redundancy => self.mrs_max,
        };
        let taken = self.with(|usage| (usage.mrs < most).then(|| usage.mrs += 1));
        taken.flatten().ok_or(ENOSPC)?;
        stats::MRS.inc();
        Ok(())
    }

    pub(super) fn return_mr(&self) {
        self.with(|usage| usage.mrs -= 1);
        stats::MRS.dec();
    }

    /// Whether an inline size is worth asking for. A driver may log each refusal.
    pub(super) fn may_ask_inline(&self, size: u32) -> bool {
        self.with(|usage| usage.refused_inline == 0 || size < usage.refused_inline) != Some(false)
    }

    pub(super) fn note_refused_inline(&self, size: u32) {
        self.with(|usage| usage.refused_inline = size);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut devices = self.budgets.devices.lock();
        let Some(usage) = devices.get_mut(&self.device) else {
            return;
        };
        usage.queue_pairs -= 1;
        usage.large -= u32::from(self.need == Need::Speed);
        if usage.queue_pairs == 0 {
            devices.remove(&self.device);
        }
    }
}
