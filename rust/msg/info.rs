// SPDX-License-Identifier: GPL-2.0

//! What a session's queues and channels may know of it without its lock.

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

/// Who is at the other end, and how the latest lane got there.
#[derive(Clone)]
pub(crate) struct PeerInfo {
    pub(crate) identity: Identity,
    pub(crate) version: u8,
    pub(crate) features: u64,
    pub(crate) host_name: PaddedHostName,
    /// The peer has proved a cluster key.
    pub(crate) has_key: bool,
    pub(crate) addr: Dest,
    /// The local device and its port.
    pub(crate) device: rdma::DeviceId,
    pub(crate) port: u32,
    pub(crate) transport: rdma::Transport,
}

/// One for each session. It may be read and dropped in any context, and a message writes none of it.
#[pin_data]
pub(super) struct SessionInfo {
    pub(super) serial: u64,
    pub(super) account: Arc<Account>,
    /// Nothing until the first lane is connected.
    #[pin]
    pub(super) peer: SpinLockIrq<Option<PeerInfo>>,
    /// None of its lanes has had a device that bounces DMA, or does not snoop the CPU's caches.
    pub(super) is_coherent: Atomic<bool>,
    /// That of its node, or none for the module's.
    poll_mode: Option<PollMode>,
    /// What the clients of its channels ask for, as in the `poll_mode` setting.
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
        let of_module = || PollMode::from_code(settings::POLL_MODE.get());
        match self.poll_mode.unwrap_or_else(of_module) {
            PollMode::Adaptive => PollMode::from_code(self.poll_hint.load(Relaxed)),
            mode => mode,
        }
    }

    pub(super) fn set_poll_hint(&self, hint: PollMode) {
        if self.poll_hint.load(Relaxed) != hint.code() {
            self.poll_hint.store(hint.code(), Relaxed);
        }
    }
}
