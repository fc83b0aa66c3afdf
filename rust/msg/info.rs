// SPDX-License-Identifier: GPL-2.0

//! The facts about a session that its queues and channels read without the session's lock.

use super::poll_policy::PollMode;
use crate::{
    account::Account,
    os::serial::serial,
    path::Dest,
    proto::msg::{hello::Identity, proof::PaddedHostName},
    rdma, settings,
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
    /// The local device and its port.
    pub(crate) device: rdma::DeviceId,
    pub(crate) port: u32,
    pub(crate) transport: rdma::Transport,
}

/// One for each session, shared with its queues and its inbox. It may be read and dropped in any
/// context. No message writes to it.
#[pin_data]
pub(super) struct SessionInfo {
    pub(super) serial: u64,
    pub(super) account: Arc<Account>,
    /// `None` until the first lane is connected.
    #[pin]
    pub(super) peer: SpinLockIrq<Option<PeerInfo>>,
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
            is_coherent: Atomic::new(true),
            poll_mode,
            poll_hint: Atomic::new(0),
        });
        Arc::pin_init(init, GFP_KERNEL)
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
