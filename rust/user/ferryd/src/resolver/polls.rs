// SPDX-License-Identifier: GPL-2.0

//! Polling the providers whose data changes by itself, and telling the kernel what has changed.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    sync::{watch, Notify},
    task::{self, JoinSet},
    time::{timeout, timeout_at, Instant},
};

use super::socket::ResolverSocket;
use crate::{daemon::Daemon, lock, setup::Setup, stats::Stat};

/// How long the daemon puts off saying that it is ready, for a collector to learn of a port that
/// has just come up. What is started after the daemon would otherwise ask the SA.
const CATCH_UP_TIME_MAX: Duration = Duration::from_secs(10);

/// A task for each provider that is polled. The `Resolver` owns the only instance. Dropping it
/// aborts the tasks.
#[derive(Default)]
pub struct Polls {
    setup: Weak<Setup>,
    tasks: JoinSet<()>,
    /// Has the tasks poll at once. Each holds a receiver.
    wake: watch::Sender<()>,
    /// Each task holds a receiver until its provider has caught up.
    starting: watch::Sender<()>,
}

impl Polls {
    /// Polls the providers of the daemon's setup. If that is being done, the tasks go on: a poll
    /// that is cut off would never report what it has changed.
    pub fn start(&mut self, daemon: &Arc<Daemon>, socket: &Arc<ResolverSocket>) {
        let setup = daemon.setup();
        if self.setup.ptr_eq(&Arc::downgrade(&setup)) {
            return;
        }
        let mut polls = Self {
            setup: Arc::downgrade(&setup),
            ..Self::default()
        };
        for (index, configured) in setup.providers.iter().enumerate() {
            if let Some(interval) = configured.provider.poll_interval() {
                let poller = Poller {
                    daemon: daemon.clone(),
                    socket: socket.clone(),
                    setup: setup.clone(),
                    index,
                };
                polls.tasks.spawn(poller.run(
                    interval,
                    polls.wake.subscribe(),
                    polls.starting.subscribe(),
                ));
            }
        }
        *self = polls;
    }

    /// The ports have changed.
    pub fn wake(&self) {
        self.wake.send_replace(());
    }

    pub fn have_caught_up(&self) -> bool {
        self.starting.is_closed()
    }
}

struct Poller {
    daemon: Arc<Daemon>,
    socket: Arc<ResolverSocket>,
    setup: Arc<Setup>,
    /// The provider's index in `setup`.
    index: usize,
}

impl Poller {
    async fn run(
        self,
        interval: Duration,
        mut wake: watch::Receiver<()>,
        starting: watch::Receiver<()>,
    ) {
        let caught_up = Notify::new();
        let polling = async {
            loop {
                let next = Instant::now() + interval;
                if !self.poll().await {
                    caught_up.notify_one();
                }
                timeout_at(next, wake.changed()).await.ok();
            }
        };
        // A single poll may take longer than that, if the mirrors do not answer.
        let start = async {
            timeout(CATCH_UP_TIME_MAX, caught_up.notified()).await.ok();
            drop(starting);
            self.socket.has_work.notify_one();
        };
        tokio::join!(polling, start);
    }

    /// Returns whether the provider is still catching up.
    async fn poll(&self) -> bool {
        let (daemon, configured) = (&self.daemon, &self.setup.providers[self.index]);
        let mut ports = daemon.kernel.ports().to_vec();
        ports.retain(|port| configured.scope.covers(port));
        let (setup, index, pkey) = (self.setup.clone(), self.index, configured.scope.pkey);
        let polling =
            task::spawn_blocking(move || setup.providers[index].provider.poll(&ports, pkey));
        let polled = polling.await.unwrap_or_default();

        if !polled.changed_paths.is_empty() {
            // After an overrun, the resolver attaches again, and that withdraws everything.
            let dropped = self
                .socket
                .call(|client| client.drop_changed_paths(&polled.changed_paths));
            dropped.unwrap_or_else(|error| log::warn!("cannot withdraw changed paths: {error}"));
        }
        if polled.has_new_names {
            daemon.data_changed.notify_one();
        }
        daemon.stats.add(Stat::SnapshotBytes, polled.bytes);
        daemon.stats.add(Stat::SnapshotUpdates, polled.versions);
        daemon.stats.add(Stat::SnapshotRefusals, polled.refusals);

        let (kind, mut known) = (configured.kind, lock(&configured.poll_problems));
        for problem in polled
            .problems
            .iter()
            .filter(|problem| !known.contains(problem))
        {
            configured
                .log
                .warn(format_args!("the {kind} provider: {problem}"));
        }
        if polled.problems.is_empty() && !known.is_empty() {
            configured.log.log(
                log::Level::Info,
                format_args!("the {kind} provider works again"),
            );
        }
        *known = polled.problems;
        polled.is_catching_up
    }
}
