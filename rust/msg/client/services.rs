// SPDX-License-Identifier: GPL-2.0

//! A client's statistics for each service.
//!
//! A message is counted only in its channel. The sums are computed when the admin asks for them,
//! and a channel that closes adds its counts to the client's [`ServiceTotals`].

use super::Client;
use crate::{
    os::task::{cond_resched, NoIo},
    proto::msg::{channel::ChannelStatus, Name},
};
use kernel::prelude::*;

/// The most services for which a client counts channels and messages.
const SERVICES_MAX: usize = 256;

/// The statistics of one service that a client uses or offers.
#[derive(Clone, Copy)]
pub(crate) struct ServiceStatus {
    pub(crate) name: Name,
    pub(crate) is_listening: bool,
    /// The open channels, and how many of them are stalled.
    pub(crate) channels: u32,
    pub(crate) stalled: u32,
    /// The messages of both open and closed channels.
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

#[derive(Default)]
pub(super) struct ServiceTotals(KVec<ServiceStatus>);

impl ServiceTotals {
    fn find(&mut self, name: Name) -> Option<&mut ServiceStatus> {
        self.0.iter_mut().find(|service| service.name == name)
    }

    fn find_or_add(&mut self, name: Name) -> Result<&mut ServiceStatus> {
        if self.find(name).is_none() {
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
        self.find(name).ok_or(ENOENT)
    }

    /// Makes room for the counts of a new channel, since closing it must not wait for memory.
    pub(super) fn reserve(&mut self, name: Name) -> Result {
        if self.0.len() < SERVICES_MAX {
            self.find_or_add(name)?;
        }
        Ok(())
    }

    /// Adds a channel's message counts to its service, if that service has an entry.
    pub(super) fn add_messages(&mut self, name: Name, channel: &ChannelStatus) {
        if let Some(service) = self.find(name) {
            service.sent += channel.sent;
            service.received += channel.received;
        }
    }
}

impl Client {
    /// The services that the client offers, or has had a channel for.
    pub(crate) fn services(&self) -> Result<KVec<ServiceStatus>> {
        let _no_io = NoIo::enter();
        let mut totals = ServiceTotals::default();
        // The lock keeps a channel from counting both as open and as closed.
        let closed = self.closed_totals.lock();
        totals.0.extend_from_slice(&closed.0, GFP_KERNEL)?;
        let mut serial = 0;
        while let Some(channel) = self.channel_from(serial) {
            let status = channel.status();
            totals.add_messages(channel.service, &status);
            if let Some(service) = totals.find(channel.service) {
                service.channels += 1;
                service.stalled += u32::from(status.stalled);
            }
            serial = channel.serial + 1;
            cond_resched();
        }
        drop(closed);
        self.node.listeners.for_each_of(self, |name| {
            totals.find_or_add(name)?.is_listening = true;
            Ok(())
        })?;
        Ok(totals.0)
    }

    /// The number of the client's channels, and the number of its watches.
    pub(crate) fn channel_and_watch_counts(&self) -> (u32, u32) {
        let owned = self.owned.lock();
        (owned.channel_count, owned.watch_count)
    }
}
