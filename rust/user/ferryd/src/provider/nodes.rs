// SPDX-License-Identifier: GPL-2.0

//! Host names from the SA's node descriptions.
//!
//! The SA cannot search for part of a description, so the whole table is
//! fetched: only when a name is asked for, and seldom.

mod claimants;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{anyhow, bail, Context as _};
use ferry_netlink::{
    path::Destination,
    port::{partition, Port},
    resolver::{Answer, Target, Topic},
    Gid,
};
use serde::Deserialize;
use tokio::{
    process::Command,
    time::{sleep_until, timeout, timeout_at, Instant},
};

use self::claimants::{Claimants, Sighting};
use super::{Ambiguous, Forecast, Lookup, Provider, Request};
use crate::{
    formats::{hosts::canonical_name, node_records::Nodes},
    lock,
};

/// The least time between two fetches through one port, whatever happens.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(1);
/// How long a failed fetch is remembered.
const FAILURE_PAUSE: Duration = Duration::from_secs(5);
/// How long a name that some table has waits for other or newer tables, whose SA may be down.
const KNOWN_NAME_PATIENCE: Duration = Duration::from_secs(2);
const SA_TIMEOUT_MS: &str = "4000";
const FETCH_TIME_MAX: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct NodeDescriptions {
    saquery: PathBuf,
    /// How long a table is believed, if no event says that it has changed.
    refresh_s: u32,
    /// By the GID of the port through which they were fetched.
    #[serde(skip)]
    tables: Mutex<HashMap<Gid, Arc<tokio::sync::Mutex<Table>>>>,
    /// The same tables, within reach while a fetch holds their locks.
    #[serde(skip)]
    last_used: Mutex<HashMap<Gid, Arc<Nodes>>>,
    /// Of the names that have been asked for.
    #[serde(skip)]
    claimants: Mutex<HashMap<String, Claimants>>,
    /// Counts the changes of each local port's subnet.
    #[serde(skip)]
    epochs: Mutex<HashMap<Gid, u64>>,
}

impl Default for NodeDescriptions {
    fn default() -> Self {
        Self {
            saquery: "saquery".into(),
            refresh_s: 300,
            tables: Mutex::default(),
            last_used: Mutex::default(),
            claimants: Mutex::default(),
            epochs: Mutex::default(),
        }
    }
}

#[derive(Default)]
struct Table {
    /// From the last fetch that worked: while the SA is away, names still resolve.
    nodes: Arc<Nodes>,
    last_fetch: Option<Fetch>,
}

struct Fetch {
    ended: Instant,
    took: Duration,
    epoch: u64,
    /// The name that saquery was given.
    device: String,
    error: Option<String>,
}

/// What the subnets say of a name.
struct Survey {
    tables: Vec<Arc<Nodes>>,
    sightings: Vec<Sighting>,
    /// Why a table is missing or old.
    failure: Option<anyhow::Error>,
}

impl NodeDescriptions {
    async fn find(&self, name: &str, request: &Request<'_>) -> anyhow::Result<Option<Answer>> {
        let name = canonical_name(name);
        let survey = self.survey(&name, &request.ports).await?;
        let gids = self.choose(name, &survey, request)?;
        let Some(answer) = Answer::of(gids.into_iter().map(Target::Gid)) else {
            return survey.failure.map_or(Ok(None), Err);
        };
        let lifetime = match survey.failure {
            // The missing table may hold a rival.
            Some(_) => FAILURE_PAUSE,
            None => Duration::from_secs(self.refresh_s.into())
                .saturating_sub(self.age_of_tables(&request.ports))
                .max(FETCH_INTERVAL_MIN),
        };
        Ok(Some(Answer {
            lifetime: Some(lifetime),
            ..answer
        }))
    }

    /// An answer must not outlive the table that it came from.
    fn age_of_tables(&self, ports: &[&Port]) -> Duration {
        let tables = lock(&self.tables);
        let age = |port: &&Port| {
            let table = tables.get(&port.gid()?)?.try_lock().ok()?;
            Some(table.last_fetch.as_ref()?.ended.elapsed())
        };
        ports.iter().filter_map(age).min().unwrap_or_default()
    }

    /// Looks through every port, since a name's rival may be on another subnet.
    async fn survey(&self, name: &str, ports: &[&Port]) -> anyhow::Result<Survey> {
        let mut searched: Vec<(&Port, Arc<Nodes>)> = Vec::new();
        let (mut sightings, mut failure) = (Vec::new(), None);
        let mut deadline = None;
        for &port in ports.iter().filter(|port| port.is_infiniband()) {
            let Some(gid) = port.gid() else { continue };
            // The SA shows a port the nodes with which it shares a partition.
            let sees_no_more = |(other, nodes): &(&Port, Arc<Nodes>)| {
                nodes.has_port(gid.guid()) && port.pkeys.iter().all(|it| other.pkeys.contains(it))
            };
            if searched.iter().any(sees_no_more) {
                continue;
            }
            // A name that is known must not time out here, and go on to the next provider.
            let old = lock(&self.last_used).get(&gid).cloned().unwrap_or_default();
            if !sightings.is_empty() || !old.claims(name).is_empty() {
                deadline.get_or_insert(Instant::now() + KNOWN_NAME_PATIENCE);
            }
            let table = self.table(port, gid);
            let late = |_| Ok((old, Some("no answer in time".into())));
            let (nodes, error) = match deadline {
                Some(deadline) => timeout_at(deadline, table).await.unwrap_or_else(late)?,
                None => table.await?,
            };
            lock(&self.last_used).insert(gid, nodes.clone());
            sightings.extend(nodes.claims(name).iter().map(|claim| Sighting {
                claim: claim.clone(),
                through: gid,
            }));
            failure = failure.or(error.map(|error| anyhow!("through {port}: {error}")));
            searched.push((port, nodes));
        }
        Ok(Survey {
            tables: searched.into_iter().map(|(_, nodes)| nodes).collect(),
            sightings,
            failure,
        })
    }

    fn choose(
        &self,
        name: String,
        survey: &Survey,
        request: &Request,
    ) -> Result<Vec<Gid>, Ambiguous> {
        let mut by_name = lock(&self.claimants);
        let mut claimants = by_name.remove(&name).unwrap_or_default();
        claimants.update(&survey.sightings, |guid| {
            survey.tables.iter().any(|nodes| nodes.has_port(guid))
        });
        // An asker who chooses a port chooses a subnet. A port that is down has not been chosen
        // against, so what it has seen still counts.
        let counts = |sighting: &Sighting| {
            let mut ports = request.all_ports.iter();
            let through = ports.find(|port| port.gids.contains(&sighting.through));
            through.is_none_or(|port| request.query.allows(port))
        };
        let chosen = claimants.choose(&survey.sightings, counts);
        if !claimants.is_empty() {
            by_name.insert(name, claimants);
        }
        chosen
    }

    /// The port's table, fetched if that is due, and why the last fetch failed.
    async fn table(&self, port: &Port, gid: Gid) -> anyhow::Result<(Arc<Nodes>, Option<String>)> {
        let table = lock(&self.tables).entry(gid).or_default().clone();
        let mut table = table.lock_owned().await;
        let epoch = lock(&self.epochs).get(&gid).copied().unwrap_or(0);
        let Some(start) = self.next_fetch(table.last_fetch.as_ref(), epoch, port) else {
            return Ok(table.view());
        };

        // A task of its own, so that a large table arrives even if this lookup gives up.
        let (saquery, port) = (self.saquery.clone(), port.clone());
        let fetching = tokio::spawn(async move {
            sleep_until(start).await;
            let began = Instant::now();
            let fetched = fetch(&saquery, &port).await;
            let error = fetched.map(|nodes| table.nodes = Arc::new(nodes)).err();
            let error = error.map(|error| format!("{error:#}"));
            table.last_fetch = Some(Fetch {
                ended: Instant::now(),
                took: began.elapsed(),
                epoch,
                device: port.device,
                error,
            });
            table.view()
        });
        Ok(fetching.await?)
    }

    /// When to fetch for a lookup that comes now; `None` to use what there is.
    fn next_fetch(&self, last: Option<&Fetch>, epoch: u64, port: &Port) -> Option<Instant> {
        let now = Instant::now();
        let Some(last) = last else { return Some(now) };
        let believed = match last.error {
            // The device may have been renamed under saquery.
            Some(_) if last.device != port.device => Duration::ZERO,
            Some(_) => FAILURE_PAUSE,
            None => Duration::from_secs(self.refresh_s.into()),
        };
        if last.epoch == epoch && now < last.ended + believed {
            return None;
        }
        // While a large fabric boots, the table changes all the time and is slow
        // to get. The old one has to do, or every node would keep the SA busy.
        let earliest = last.ended + FETCH_INTERVAL_MIN.max(last.took.min(FAILURE_PAUSE) * 2);
        (earliest <= now + FETCH_INTERVAL_MIN).then_some(earliest)
    }
}

impl Table {
    fn view(&self) -> (Arc<Nodes>, Option<String>) {
        (
            self.nodes.clone(),
            self.last_fetch
                .as_ref()
                .and_then(|fetch| fetch.error.clone()),
        )
    }
}

async fn fetch(saquery: &Path, port: &Port) -> anyhow::Result<Nodes> {
    let name = saquery.display();
    let output = Command::new(saquery)
        .args([
            "-C",
            &port.device,
            "-P",
            &port.number.to_string(),
            "-t",
            SA_TIMEOUT_MS,
            "NodeRecord",
        ])
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = timeout(FETCH_TIME_MAX, output)
        .await
        .map_err(|_| anyhow!("{name} did not finish"))?
        .with_context(|| format!("cannot run {name}, which comes with infiniband-diags"))?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        bail!(
            "{name} failed: {}",
            errors.lines().next().unwrap_or("it gave no cause")
        );
    }
    log::debug!("fetched the node descriptions through {port}");
    Ok(tokio::task::spawn_blocking(move || Nodes::parse(&output.stdout)).await?)
}

impl Provider for NodeDescriptions {
    fn topics(&self) -> &[Topic] {
        &[Topic::Names]
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        Box::pin(async move {
            match &request.query.destination {
                Destination::Name(name) => self.find(name, request).await,
                _ => Ok(None),
            }
        })
    }

    /// A second port on a subnet, or the loss of one of two, changes no name.
    fn forecast(&self, request: &Request) -> Forecast {
        let ports = request.ports.iter().filter(|port| port.is_infiniband());
        let partitions = ports.flat_map(|port| {
            let prefix = port.gid().map_or(0, Gid::prefix);
            port.pkeys
                .iter()
                .map(move |&pkey| (prefix, partition(pkey)))
        });
        Forecast::DependsOn(partitions.collect())
    }

    fn subnet_changed(&self, port: &Port) {
        if let Some(gid) = port.gid() {
            *lock(&self.epochs).entry(gid).or_default() += 1;
        }
    }
}
