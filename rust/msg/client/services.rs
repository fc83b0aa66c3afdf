// SPDX-License-Identifier: GPL-2.0

//! A client's traffic, by service.
//!
//! A message counts only in its channel. The sums are made when the admin asks, and a channel that
//! closes leaves its counts here.

use super::Client;
use crate::{
    msg::Channel,
    os::task::{cond_resched, NoIo},
    proto::msg::Name,
};
use kernel::prelude::*;

/// Services whose closed channels are remembered.
const SERVICES_MAX: usize = 256;

/// One service, as one client uses or offers it.
#[derive(Clone, Copy)]
pub(crate) struct ServiceStatus {
    pub(crate) name: Name,
    pub(crate) is_listening: bool,
    pub(crate) channels: u32,
    pub(crate) stalled: u32,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

#[derive(Default)]
pub(super) struct ServiceTotals(KVec<ServiceStatus>);

impl ServiceTotals {
    fn entry(&mut self, name: Name) -> Result<&mut ServiceStatus> {
        if !self.0.iter().any(|it| it.name == name) {
            let status = ServiceStatus {
                name,
                is_listening: false,
                channels: 0,
                stalled: 0,
                sent: 0,
                received: 0,
            };
            self.0.push(status, GFP_KERNEL)?;
        }
        self.0.iter_mut().find(|it| it.name == name).ok_or(ENOENT)
    }

    /// Makes room for the counts of a new channel, since closing it must not wait for memory.
    pub(super) fn prepare(&mut self, name: Name) -> Result {
        match self.0.len() < SERVICES_MAX {
            true => self.entry(name).map(drop),
            false => Ok(()),
        }
    }

    /// Adds a channel's counts, and with `is_open` the channel itself.
    pub(super) fn add(&mut self, channel: &Channel, is_open: bool) {
        let status = channel.status();
        if let Some(service) = self.0.iter_mut().find(|it| it.name == channel.service) {
            service.sent += status.sent;
            service.received += status.received;
            service.channels += u32::from(is_open);
            service.stalled += u32::from(is_open && status.stalled);
        }
    }
}

impl Client {
    /// The services that it offers, or has had a channel for.
    pub(crate) fn services(&self) -> Result<KVec<ServiceStatus>> {
        let (_no_io, mut all, mut serial) = (NoIo::enter(), ServiceTotals::default(), 0);
        // The lock keeps a channel from counting both as open and as closed.
        let closed = self.closed_totals.lock();
        all.0.extend_from_slice(&closed.0, GFP_KERNEL)?;
        while let Some(channel) = self.channel_from(serial) {
            all.add(&channel, true);
            serial = channel.serial + 1;
            cond_resched();
        }
        drop(closed);
        self.node.listeners.for_each_of(self, |name| {
            all.entry(name).map(|it| it.is_listening = true)
        })?;
        Ok(all.0)
    }

    /// How many channels and watches it has.
    pub(crate) fn counts(&self) -> (u32, u32) {
        let owned = self.owned.lock();
        (owned.channel_count, owned.watch_count)
    }
}
