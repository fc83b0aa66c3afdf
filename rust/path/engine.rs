// SPDX-License-Identifier: GPL-2.0

//! The engine: the one work item that turns misses into entries.

use super::{
    cache::Port,
    context::Context,
    invalidation::topology::Topology,
    pending::{Deadline, Inbox, Pending},
    sources::Sources,
};
use crate::rdma::Transport;
use kernel::{prelude::*, sync::Arc};

/// The three parts of the engine, and the order in which they work.
///
/// The [`Service`](super::Service) has one engine, under a mutex. The service's work item calls
/// [`Self::run`]. Other tasks take the mutex for single steps, such as adding a port, and then wake
/// the work item. The engine may sleep for memory, but never waits for the fabric.
#[derive(Default)]
pub(super) struct Engine {
    pub(super) topology: Topology,
    pub(super) pending: Pending,
    pub(super) sources: Sources,
}

impl Engine {
    /// Does all that there is to do, and returns the time at which there will be more.
    pub(super) fn run(&mut self, cx: &Context, inbox: &Inbox) -> u64 {
        let mut next_run = Deadline::default();
        // The flag is taken before the ports are read, so that the walks below see the ports as
        // they were after the change. A later change sets the flag again, and brings another run.
        let everything_changed = cx.take_everything_changed();
        if self.update_ports(cx).is_err() {
            next_run.retry_soon();
        }
        let (pending, sources) = (&mut self.pending, &mut self.sources);

        // Answers come first, so that a waiter does not time out while its answer is at hand.
        sources.sa.handle_completions(cx, pending);
        sources.routing.handle_completions(cx, pending);

        if pending.handle_inbox(cx, inbox) {
            next_run.lower_to(0);
        }
        pending.handle_changes(cx, everything_changed);
        pending.handle_timers(cx);
        sources.handle_timers(cx, &self.topology, pending);
        pending.refresher.run(cx, &mut pending.fetches);

        // Last, so that whatever the steps above have started goes out in this run.
        sources.send(cx, &mut self.topology, pending, &mut next_run);
        next_run.time().min(pending.next_due())
    }

    /// Reads the ports that have had events, and publishes a new view. A port that has lost its SA
    /// or has a new one cancels its requests, and their fetches start again.
    pub(super) fn update_ports(&mut self, cx: &Context) -> Result {
        let fetches = &mut self.pending.fetches;
        self.topology.update(cx, |port, must_reset_sa| {
            self.sources
                .sa
                .update_port(cx, fetches, port, must_reset_sa);
        })
    }

    /// Adds all of a device's ports, or none.
    pub(super) fn add_ports(&mut self, cx: &Context, ports: &[Arc<Port>]) -> Result {
        let added = ports.iter().try_for_each(|port| {
            let view = self.topology.add_port(port)?;
            if port.transport == Transport::InfiniBand {
                self.sources.sa.add_port(view)?;
                self.pending.refresher.add_port(port.serial)?;
            }
            Ok(())
        });
        added.inspect_err(|_| self.remove_ports(cx, ports))
    }

    /// On return the engine has no MAD agent or rdma_cm ID on the ports.
    pub(super) fn remove_ports(&mut self, cx: &Context, ports: &[Arc<Port>]) {
        self.topology.remove_ports(cx, ports);
        let fetches = &mut self.pending.fetches;
        for port in ports {
            self.sources.sa.remove_port(fetches, port.serial);
            self.sources.routing.remove_port(fetches, port.serial);
            self.pending.refresher.remove_port(port.serial);
        }
        // Without memory for a new view the ports stay hidden in the old, and the next run retries.
        let _ = self.update_ports(cx);
        cx.report_all_invalidated();
    }
}
