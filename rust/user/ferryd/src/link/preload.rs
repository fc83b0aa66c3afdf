// SPDX-License-Identifier: GPL-2.0

//! Putting the providers' paths into the kernel, port by port.
//!
//! Nothing is withdrawn here: the kernel drops a port's paths itself when an event makes them
//! doubtful. So an event only raises the question whether a port has paths to gain.

use std::{
    collections::hash_map::{Entry, HashMap},
    future::Future,
    sync::Arc,
};

use ferry_netlink::{port::Port, resolver::PUSH_RECORDS_MAX, Errno, Gid};
use tokio::task::{self, AbortHandle, JoinSet};

use super::{channel::Channel, events::Impact};
use crate::{daemon::Daemon, port_id::PortId, setup::Setup, stats::Stat};

/// All that decides which records a port gets.
#[derive(Clone, PartialEq)]
struct Plan {
    gid: Option<Gid>,
    lid: u32,
    subnet_timeout: u8,
    /// The index of each provider that has paths for the port, and the P_Key that they get.
    providers: Vec<(usize, Option<u16>)>,
}

impl Plan {
    fn for_port(setup: &Setup, port: &Port) -> Option<Self> {
        let providers: Vec<_> = setup
            .providers
            .iter()
            .enumerate()
            .filter(|(_, it)| it.provider.has_paths() && it.scope.covers(port))
            .map(|(index, it)| {
                let pkey = it.scope.pkey.or(port.pkeys.first().copied());
                (index, pkey.and_then(|pkey| port.membership(pkey)))
            })
            .collect();
        (port.active && port.is_infiniband() && !providers.is_empty()).then_some(Self {
            gid: port.gid(),
            lid: port.lid,
            subnet_timeout: port.subnet_timeout,
            providers,
        })
    }
}

struct Job {
    plan: Plan,
    task: AbortHandle,
    has_succeeded: bool,
}

/// The last preload of each port. Dropping it ends those that are running.
#[derive(Default)]
pub struct Preloads {
    jobs: HashMap<PortId, Job>,
    /// Each tells whether it succeeded.
    tasks: JoinSet<bool>,
}

impl Preloads {
    /// Preloads the ports that lack the paths which they should have now.
    pub fn update(&mut self, daemon: &Arc<Daemon>, channel: &Arc<Channel>, impact: &Impact) {
        let (setup, ports) = (daemon.setup(), daemon.kernel.ports());
        self.start_due(&setup, &ports, impact, |port, plan| {
            preload(
                daemon.clone(),
                channel.clone(),
                setup.clone(),
                port.clone(),
                plan.clone(),
            )
        });
    }

    fn start_due<F: Future<Output = bool> + Send + 'static>(
        &mut self,
        setup: &Setup,
        ports: &[Port],
        impact: &Impact,
        mut start: impl FnMut(&Port, &Plan) -> F,
    ) {
        self.jobs.retain(|id, job| {
            let plan = id.find(ports).and_then(|port| Plan::for_port(setup, port));
            // The kernel refuses a push under an old name, or while the port is changing.
            let deserves_retry = !job.has_succeeded && impact.touched.contains(id);
            let stands = plan.as_ref() == Some(&job.plan)
                && !impact.restarted.contains(id)
                && !deserves_retry;
            if !stands {
                job.task.abort();
            }
            stands
        });
        for port in ports {
            if let (Entry::Vacant(entry), Some(plan)) = (
                self.jobs.entry(PortId::of(port)),
                Plan::for_port(setup, port),
            ) {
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

async fn preload(
    daemon: Arc<Daemon>,
    channel: Arc<Channel>,
    setup: Arc<Setup>,
    port: Port,
    plan: Plan,
) -> bool {
    let mut has_succeeded = true;
    // A push replaces earlier ones, so the first provider goes last.
    for &(provider, _) in plan.providers.iter().rev() {
        if let Err(error) = push(&daemon, &channel, &setup, provider, &port).await {
            log::warn!("cannot preload {port}: {error:#}");
            has_succeeded = false;
        }
    }
    has_succeeded
}

async fn push(
    daemon: &Daemon,
    channel: &Channel,
    setup: &Arc<Setup>,
    provider: usize,
    port: &Port,
) -> anyhow::Result<()> {
    let (shared, copy) = (setup.clone(), port.clone());
    let reading = task::spawn_blocking(move || {
        let assignment = &shared.providers[provider];
        assignment.provider.preload(&copy, assignment.scope.pkey)
    });
    let Some(preload) = reading.await?? else {
        return Ok(());
    };

    let lifetime = setup.providers[provider].lifetime;
    let mut taken = 0;
    for records in preload.records.chunks(PUSH_RECORDS_MAX) {
        let age = preload.written.elapsed().unwrap_or_default();
        match channel.call(|client| client.push(port, records, age, lifetime)) {
            Err(error) if error.errno() == Errno::ESTALE => {
                anyhow::bail!(
                    "the fabric has changed since the paths were written, so the SA will be asked"
                )
            }
            count => taken += u64::from(count?),
        }
        task::yield_now().await;
    }
    daemon.stats.add(Stat::Preloaded, taken);
    log::info!(
        "preloaded {taken} of {} paths from {port}",
        preload.records.len()
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use ferry_netlink::{event::Event, uapi::*};

    use super::*;
    use crate::testing::{event, infiniband, roce, Site};

    struct Node {
        setup: Setup,
        ports: Vec<Port>,
        preloads: Preloads,
        succeeds: bool,
    }

    impl Node {
        fn new(site: &Site, scope: &str) -> Self {
            Self {
                setup: site.setup(&format!(
                    "[[provider]]\ntype = 'routes'\nfile = 'dump'\n{scope}"
                )),
                ports: vec![infiniband("a", 1), infiniband("b", 2), roce("r", 1)],
                preloads: Preloads::default(),
                succeeds: true,
            }
        }

        /// The devices that are preloaded after the change and its events.
        async fn after(&mut self, change: impl Fn(&mut [Port]), events: &[Event]) -> Vec<String> {
            let before = self.ports.clone();
            change(&mut self.ports);
            let (impact, mut started) = (Impact::of(events, &before, &self.ports), Vec::new());
            self.preloads
                .start_due(&self.setup, &self.ports, &impact, |port, _| {
                    started.push(port.device.clone());
                    ready(self.succeeds)
                });
            while self.preloads.join_next().await.is_some() {}
            started
        }
    }

    const NONE: [&str; 0] = [];

    #[tokio::test]
    async fn an_event_preloads_only_the_port_whose_paths_it_changes() {
        let site = Site::new("preload-events", &[("dump", "")]);
        let mut node = Node::new(&site, "");
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);

        let address = [event(FERRY_EVENT_GID_CHANGED, "r")];
        assert_eq!(node.after(|it| it[2] = roce("r", 2), &address).await, NONE);
        let alias = [event(FERRY_EVENT_GID_CHANGED, "a")];
        assert_eq!(
            node.after(|it| it[0].gids.push(Gid::new(1, 9)), &alias)
                .await,
            NONE
        );
        let renamed = [event(FERRY_EVENT_PORT_RENAMED, "c")];
        assert_eq!(
            node.after(|it| it[0].device = "c".into(), &renamed).await,
            NONE
        );
        let moved = [event(FERRY_EVENT_LID_CHANGED, "b")];
        assert_eq!(node.after(|it| it[1].lid = 9, &moved).await, ["b"]);
        let replaced = [FERRY_EVENT_PORT_REMOVED, FERRY_EVENT_PORT_ADDED].map(|it| event(it, "c"));
        assert_eq!(node.after(|_| {}, &replaced).await, ["c"]);
    }

    #[tokio::test]
    async fn a_device_is_preloaded_when_it_gets_the_providers_name() {
        let site = Site::new("preload-rename", &[("dump", "")]);
        let mut node = Node::new(&site, "device = 'c'");
        assert_eq!(node.after(|_| {}, &[]).await, NONE);
        let renamed = [event(FERRY_EVENT_PORT_RENAMED, "c")];
        assert_eq!(
            node.after(|it| it[1].device = "c".into(), &renamed).await,
            ["c"]
        );
    }

    #[tokio::test]
    async fn a_failure_is_retried_at_the_ports_next_event() {
        let site = Site::new("preload-retry", &[("dump", "")]);
        let mut node = Node::new(&site, "");
        node.succeeds = false;
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);
        let renamed = [event(FERRY_EVENT_PORT_RENAMED, "c")];
        assert_eq!(
            node.after(|it| it[0].device = "c".into(), &renamed).await,
            ["c"]
        );
    }

    #[tokio::test]
    async fn a_dump_that_comes_late_is_preloaded() {
        let site = Site::new("preload-late", &[]);
        let mut node = Node::new(&site, "");
        assert_eq!(node.after(|_| {}, &[]).await, NONE);
        site.write("dump", "");
        node.setup.providers[0]
            .provider
            .load_missing(&node.ports)
            .unwrap();
        assert_eq!(node.after(|_| {}, &[]).await, ["a", "b"]);
    }
}
