// SPDX-License-Identifier: GPL-2.0

//! The facts about a session that its queues and channels read without the session's lock.

use super::poll_policy::PollMode;
use crate::{
    account::Account,
    os::serial::serial,
    path::Dest,
    proto::msg::{hello::Identity, proof::PaddedHostName, set::LANES_MAX},
    rdma::{self, Gid},
    settings,
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, SpinLockIrq,
    },
};

/// A session's peer, and the path of the lane that was connected last.
#[derive(Clone)]
pub(crate) struct PeerInfo {
    pub(crate) identity: Identity,
    pub(crate) version: u8,
    pub(crate) features: u64,
    pub(crate) host_name: PaddedHostName,
    /// The peer has proved that it has a cluster key.
    pub(crate) has_key: bool,
    pub(crate) addr: Dest,
    /// The local address, and the local device and its port.
    pub(crate) source: Gid,
    pub(crate) device: rdma::DeviceId,
    pub(crate) port: u32,
    pub(crate) transport: rdma::Transport,
}

/// The most addresses of its peer that a session remembers. A lane has up to two, so this is twice
/// what all of a session's lanes need.
const REACHED_MAX: usize = 4 * LANES_MAX;

/// One for each session, shared with its queues and its inbox. It may be read and dropped in any
/// context. No message writes to it.
#[pin_data]
pub(super) struct SessionInfo {
    pub(super) serial: u64,
    pub(super) account: Arc<Account>,
    /// `None` until the first lane is connected.
    #[pin]
    pub(super) peer: SpinLockIrq<Option<PeerInfo>>,
    /// The addresses at which lanes have reached the peer, latest first, and then zeros.
    #[pin]
    reached: SpinLockIrq<[Gid; REACHED_MAX]>,
    /// Cleared once a lane has had a device that bounces DMA or does not snoop the CPU's caches.
    /// Regions cannot be exported after that.
    pub(super) is_coherent: Atomic<bool>,
    /// The node's mode, or `None` to follow the `poll_mode` setting.
    poll_mode: Option<PollMode>,
    /// The [`PollMode::code`] of the mode that the clients of the session's channels ask for.
    poll_hint: Atomic<u32>,
}

impl SessionInfo {
    pub(super) fn new(account: &Arc<Account>, poll_mode: Option<PollMode>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            serial: serial(),
            account: account.clone(),
            peer <- new_spinlock_irq!(None),
            reached <- new_spinlock_irq!([Gid::ZERO; REACHED_MAX]),
            is_coherent: Atomic::new(true),
            poll_mode,
            poll_hint: Atomic::new(0),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Remembers that a lane has reached the peer at `address`, in place of the oldest address.
    pub(super) fn add_reached(&self, address: Gid) {
        let mut reached = self.reached.lock();
        let mut moved = address;
        for known in reached.iter_mut() {
            core::mem::swap(known, &mut moved);
            if moved == address {
                break;
            }
        }
    }

    pub(super) fn has_reached(&self, address: Gid) -> bool {
        !address.is_zero() && self.reached.lock().contains(&address)
    }

    /// The node's mode, or if that is adaptive, what the clients ask for.
    pub(super) fn poll_mode(&self) -> PollMode {
        let from_setting = || PollMode::from_code(settings::POLL_MODE.get());
        match self.poll_mode.unwrap_or_else(from_setting) {
            PollMode::Adaptive => PollMode::from_code(self.poll_hint.load(Relaxed)),
            mode => mode,
        }
    }

    pub(super) fn set_poll_hint(&self, hint: PollMode) {
        // A needless store would take the cache line from the queues that read it.
        if self.poll_hint.load(Relaxed) != hint.code() {
            self.poll_hint.store(hint.code(), Relaxed);
        }
    }
}
