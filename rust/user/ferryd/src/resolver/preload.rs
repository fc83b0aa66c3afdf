// SPDX-License-Identifier: GPL-2.0

//! Preloading the providers' paths into the kernel's cache, port by port.
//!
//! Nothing is withdrawn here: the kernel drops a port's paths itself when an event makes them
//! doubtful. So after an event this module only decides which ports to preload again.

use std::{
    collections::hash_map::{Entry, HashMap},
    future::Future,
    sync::Arc,
};

use ferry_netlink::{Errno, Gid, Port, PUSH_RECORDS_MAX};
use tokio::task::{self, AbortHandle, JoinSet};

use super::{events::AffectedPorts, socket::ResolverSocket};
use crate::{daemon::Daemon, port_id::PortId, setup::Setup, stats::Stat};

/// Everything that decides which records a port gets. A port is preloaded again if its plan
/// changes.
#[derive(Clone, PartialEq)]
struct Plan {
    gid: Option<Gid>,
    lid: u32,
    subnet_timeout: u8,
    /// The index of each provider that has paths for the port, and the P_Key that they get.
    providers: Vec<(usize, Option<u16>)>,
}

impl Plan {
    /// `None` if the port is to get no paths.
    fn for_port(setup: &Setup, port: &Port) -> Option<Self> {
        let mut providers = Vec::new();
        for (index, configured) in setup.providers.iter().enumerate() {
            if configured.provider.has_paths() && configured.scope.covers(port) {
                providers.push((index, port.membership_or_first(configured.scope.pkey)));
            }
        }
        (port.active && port.is_infiniband() && !providers.is_empty()).then_some(Self {
            gid: port.gid(),
            lid: port.lid,
            subnet_timeout: port.subnet_timeout,
            providers,
        })
    }
}

/// A preload of one port, running or ended.
struct Job {
    plan: Plan,
    task: AbortHandle,
    has_succeeded: bool,
}

/// The latest preload of each port. The `Resolver` owns it, on the main thread. Dropping it aborts
/// the preloads that are running.
#[derive(Default)]
pub struct Preloads {
    jobs: HashMap<PortId, Job>,
    /// Each task returns whether its preload succeeded.
    tasks: JoinSet<bool>,
}

impl Preloads {
    /// Starts a preload for each port that lacks the paths which it should have now.
    pub fn update(
        &mut self,
        daemon: &Arc<Daemon>,
        socket: &Arc<ResolverSocket>,
        affected: &AffectedPorts,
    ) {
        let (setup, ports) = (daemon.setup(), daemon.kernel.ports());
        self.start_due(&setup, &ports, affected, |port, plan| {
            let (daemon, socket, setup) = (daemon.clone(), socket.clone(), setup.clone());
            preload(daemon, socket, setup, port.clone(), plan.clone())
        });
    }

    /// The logic of [`Self::update`], with `start` as a parameter for the tests.
    fn start_due<F: Future<Output = bool> + Send + 'static>(
        &mut self,
        setup: &Setup,
        ports: &[Port],
        affected: &AffectedPorts,
        mut start: impl FnMut(&Port, &Plan) -> F,
    ) {
        self.jobs.retain(|id, job| {
            let plan = id.find(ports).and_then(|port| Plan::for_port(setup, port));
            // The kernel refuses a push under a device's old name, or while the port is changing.
            // So a failed preload is tried again at the port's next event.
            let deserves_retry = !job.has_succeeded && affected.touched.contains(id);
            let is_current = plan.as_ref() == Some(&job.plan)
                && !affected.restarted.contains(id)
                && !deserves_retry;
            if !is_current {
                job.task.abort();
            }
            is_current
        });
        for port in ports {
            let entry = self.jobs.entry(PortId::of(port));
            if let (Entry::Vacant(entry), Some(plan)) = (entry, Plan::for_port(setup, port)) {
                entry.insert(Job {
                    task: self.tasks.spawn(start(port, &plan)),
                    plan,
                    has_succeeded: false,
                });
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Waits until a port's preload has ended; `None` if none is running.
    pub async fn join_next(&mut self) -> Option<()> {
        if let Ok((task, has_succeeded)) = self.tasks.join_next_with_id().await? {
            let jobs = self.jobs.values_mut().filter(|job| job.task.id() == task);
            jobs.for_each(|job| job.has_succeeded = has_succeeded);
        }
        Some(())
    }
}

/// The task that preloads one port. Returns whether every provider succeeded.
async fn preload(
    daemon: Arc<Daemon>,
    socket: Arc<ResolverSocket>,
    setup: Arc<Setup>,
    port: Port,
    plan: Plan,
) -> bool {
    let mut has_succeeded = true;
    // A push replaces earlier paths, so the provider with the highest priority goes last.
    for &(provider, _) in plan.providers.iter().rev() {
        if let Err(error) = push(&daemon, &socket, &setup, provider, &port).await {
            log::warn!("cannot preload {port}: {error:#}");
            has_succeeded = false;
        }
    }
    has_succeeded
}

/// Sends the kernel the paths that one provider has for `port`, yielding between batches.
async fn push(
    daemon: &Daemon,
    socket: &ResolverSocket,
    setup: &Arc<Setup>,
    provider: usize,
    port: &Port,
) -> anyhow::Result<()> {
    let (shared, copy) = (setup.clone(), port.clone());
    let reading = task::spawn_blocking(move || {
        let configured = &shared.providers[provider];
        configured.provider.preload(&copy, configured.scope.pkey)
    });
    let Some(preload) = reading.await?? else {
        return Ok(());
    };

    let lifetime = setup.providers[provider].lifetime;
    let mut taken = 0;
    for records in preload.records.chunks(PUSH_RECORDS_MAX) {
        let age = preload.written.elapsed().unwrap_or_default();
        match socket.call(|client| client.push(port, records, age, lifetime)) {
            Err(error) if error.is(Errno::ESTALE) => {
                anyhow::bail!(
                    "the fabric has changed since the paths were written, so the SA will be asked"
                )
            }
            count => taken += u64::from(count?),
        }
        task::yield_now().await;
    }
    daemon.stats.add(Stat::Preloaded, taken);
    let total = preload.records.len();
    log::info!("preloaded {taken} of {total} paths from {port}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use ferry_netlink::{uapi::*, Event};

    use super::*;
    use crate::testing::{event, infiniband, roce, ConfigDir};

    struct Node {
        setup: Setup,
        ports: Vec<Port>,
        preloads: Preloads,
        succeeds: bool,
    }

    impl Node {
        fn new(dir: &ConfigDir, scope: &str) -> Self {
            let config = format!("[[provider]]\ntype = 'routes'\nfile = 'dump'\n{scope}");
            Self {
                setup: dir.setup(&config),
                ports: vec![infiniband("a", 1), infiniband("b", 2), roce("r", 1)],
                preloads: Preloads::default(),
                succeeds: true,
            }
        }

        /// The devices that are preloaded after the change and its events.
        async fn after(&mut self, change: impl Fn(&mut [Port]), events: &[Event]) -> Vec<String> {
            let before = self.ports.clone();
            change(&mut self.ports);
            let affected = AffectedPorts::of(events, &before, &self.ports);
            let mut started = Vec::new();
            self.preloads
                .start_due(&self.setup, &self.ports, &affected, |port, _| {
                    started.push(port.device.clone());
                    ready(self.succeeds)
                });
            while self.preloads.join_next().await.is_some() {}
            started
        }

        /// The devices that are preloaded after the port at `index` is renamed to `c`.
        async fn after_rename(&mut self, index: usize) -> Vec<String> {
            let renamed = [event(FERRY_EVENT_PORT_RENAMED, "c")];
            let rename = |ports: &mut [Port]| ports[index].device = "c".into();
            self.after(rename, &renamed).await
        }
    }

    const NONE: [&str; 0] = [];

    #[tokio::test]
    async fn an_event_preloads_only_the_port_whose_paths_it_changes() {
        let dir = ConfigDir::new("preload-events", &[("dump", "")]);
        let mut node = Node::new(&dir, "");
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);

        let address = [event(FERRY_EVENT_GID_CHANGED, "r")];
        let started = node.after(|ports| ports[2] = roce("r", 2), &address);
        assert_eq!(started.await, NONE);
        let alias = [event(FERRY_EVENT_GID_CHANGED, "a")];
        let started = node.after(|ports| ports[0].gids.push(Gid::new(1, 9)), &alias);
        assert_eq!(started.await, NONE);
        assert_eq!(node.after_rename(0).await, NONE);
        let moved = [event(FERRY_EVENT_LID_CHANGED, "b")];
        assert_eq!(node.after(|ports| ports[1].lid = 9, &moved).await, ["b"]);
        let replaced =
            [FERRY_EVENT_PORT_REMOVED, FERRY_EVENT_PORT_ADDED].map(|kind| event(kind, "c"));
        assert_eq!(node.after(|_| {}, &replaced).await, ["c"]);
    }

    #[tokio::test]
    async fn a_device_is_preloaded_when_it_gets_the_providers_name() {
        let dir = ConfigDir::new("preload-rename", &[("dump", "")]);
        let mut node = Node::new(&dir, "device = 'c'");
        assert_eq!(node.after(|_| {}, &[]).await, NONE);
        assert_eq!(node.after_rename(1).await, ["c"]);
    }

    #[tokio::test]
    async fn a_failure_is_retried_at_the_ports_next_event() {
        let dir = ConfigDir::new("preload-retry", &[("dump", "")]);
        let mut node = Node::new(&dir, "");
        node.succeeds = false;
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);
        assert_eq!(node.after_rename(0).await, ["c"]);
    }

    #[tokio::test]
    async fn a_dump_that_comes_late_is_preloaded() {
        let dir = ConfigDir::new("preload-late", &[]);
        let mut node = Node::new(&dir, "");
        assert_eq!(node.after(|_| {}, &[]).await, NONE);
        dir.write("dump", "");
        let routes = &node.setup.providers[0].provider;
        routes.load_missing(&node.ports).unwrap();
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);
    }
}
