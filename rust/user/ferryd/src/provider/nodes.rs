// SPDX-License-Identifier: GPL-2.0

//! Host names from the SA's node descriptions.
//!
//! The SA cannot search for part of a description, so the whole table is
//! fetched: only when a name is asked for, and seldom.

mod name_claims;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{anyhow, bail, Context as _};
use ferry_netlink::{partition, Answer, Destination, Gid, Port, Target, Topic};
use serde::Deserialize;
use tokio::{
    process::Command,
    time::{sleep_until, timeout, timeout_at, Instant},
};

use self::name_claims::{NameClaims, SeenClaim};
use super::{Ambiguous, LookupFuture, LookupRequest, Prediction, Provider};
use crate::{
    formats::{hosts::canonical_name, node_records::Nodes},
    lock,
};

/// The least time between two fetches through one port, whatever happens.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(1);
/// How long a failed fetch is remembered.
const FAILURE_BACKOFF: Duration = Duration::from_secs(5);
/// How long the lookup of a name that some table already has waits for other or newer tables, whose
/// SA may be down.
const KNOWN_NAME_TIMEOUT: Duration = Duration::from_secs(2);
const SA_TIMEOUT_MS: &str = "4000";
const FETCH_TIME_MAX: Duration = Duration::from_secs(60);

/// A `nodes` provider. It runs saquery through each local InfiniBand port, and keeps the tables.
///
/// Only the main thread uses it. A table's asynchronous mutex is held for a whole fetch, so
/// concurrent lookups share the fetch. The other mutexes are never held across an await.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct NodeDescriptions {
    saquery: PathBuf,
    /// How long a table is used, if no event says that it has changed.
    refresh_s: u32,
    /// The table of each local port, by the port's GID.
    #[serde(skip)]
    tables: Mutex<HashMap<Gid, Arc<tokio::sync::Mutex<NodeTable>>>>,
    /// The latest contents of `tables`, readable while a fetch holds a table's lock.
    #[serde(skip)]
    last_used: Mutex<HashMap<Gid, Arc<Nodes>>>,
    /// The claims to each name that has been asked for.
    #[serde(skip)]
    claims: Mutex<HashMap<String, NameClaims>>,
    /// The number of changes in each local port's subnet. A table from an earlier epoch is out of
    /// date.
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
            claims: Mutex::default(),
            epochs: Mutex::default(),
        }
    }
}

/// The node records as one local port sees them.
#[derive(Default)]
struct NodeTable {
    /// The result of the last fetch that worked, so that names still resolve while the SA is down.
    nodes: Arc<Nodes>,
    last_fetch: Option<Fetch>,
}

/// A run of saquery that has ended.
struct Fetch {
    ended: Instant,
    took: Duration,
    epoch: u64,
    /// The device name that saquery was given.
    device: String,
    error: Option<String>,
}

/// What the tables of all subnets say about one name.
struct SearchResult {
    tables: Vec<Arc<Nodes>>,
    /// The age of the oldest of `tables`. An answer must not outlive any table that it rests on.
    age: Duration,
    seen_claims: Vec<SeenClaim>,
    /// Why a table is missing or out of date.
    failure: Option<anyhow::Error>,
}

impl NodeDescriptions {
    async fn find(
        &self,
        name: &str,
        request: &LookupRequest<'_>,
    ) -> anyhow::Result<Option<Answer>> {
        let name = canonical_name(name);
        let search = self.search(&name, &request.ports).await?;
        let gids = self.choose(name, &search, request)?;
        let Some(answer) = Answer::of(gids.into_iter().map(Target::Gid)) else {
            return search.failure.map_or(Ok(None), Err);
        };
        let lifetime = match search.failure {
            // The missing table may hold a conflicting claim.
            Some(_) => FAILURE_BACKOFF,
            None => Duration::from_secs(self.refresh_s.into())
                .saturating_sub(search.age)
                .max(FETCH_INTERVAL_MIN),
        };
        Ok(Some(Answer {
            lifetime: Some(lifetime),
            ..answer
        }))
    }

    /// `None` while the port's table is being fetched.
    fn age_of_table(&self, port: &Port) -> Option<Duration> {
        let tables = lock(&self.tables);
        let table = tables.get(&port.gid()?)?.try_lock().ok()?;
        Some(table.last_fetch.as_ref()?.ended.elapsed())
    }

    /// Searches the table of every port, since a conflicting claim may be on another subnet.
    async fn search(&self, name: &str, ports: &[&Port]) -> anyhow::Result<SearchResult> {
        let mut searched: Vec<(&Port, Arc<Nodes>)> = Vec::new();
        let (mut seen_claims, mut failure) = (Vec::new(), None);
        let mut deadline = None;
        for &port in ports.iter().filter(|port| port.is_infiniband()) {
            let Some(gid) = port.gid() else { continue };
            // The SA shows a port the nodes with which it shares a partition. So skip a port if one
            // that was searched is on the same subnet, and has all its P_Keys.
            let sees_no_more = |(other, nodes): &(&Port, Arc<Nodes>)| {
                nodes.has_port(gid.guid())
                    && port.pkeys.iter().all(|pkey| other.pkeys.contains(pkey))
            };
            if searched.iter().any(sees_no_more) {
                continue;
            }
            // If the name is already known, wait only briefly for this table. Otherwise the lookup
            // could time out, and the name would go to the next provider.
            let old = lock(&self.last_used).get(&gid).cloned().unwrap_or_default();
            if !seen_claims.is_empty() || !old.claims(name).is_empty() {
                deadline.get_or_insert(Instant::now() + KNOWN_NAME_TIMEOUT);
            }
            let table = self.table(port, gid);
            let timed_out = |_| Ok((old, Some("no answer in time".into())));
            let (nodes, error) = match deadline {
                Some(deadline) => timeout_at(deadline, table)
                    .await
                    .unwrap_or_else(timed_out)?,
                None => table.await?,
            };
            lock(&self.last_used).insert(gid, nodes.clone());
            seen_claims.extend(nodes.claims(name).iter().map(|claim| SeenClaim {
                claim: claim.clone(),
                local_gid: gid,
            }));
            failure = failure.or(error.map(|error| anyhow!("through {port}: {error}")));
            searched.push((port, nodes));
        }
        let ages = searched.iter().map(|(port, _)| self.age_of_table(port));
        Ok(SearchResult {
            // A table that is being fetched again has reached the end of its life.
            age: ages
                .map(|age| age.unwrap_or(Duration::MAX))
                .max()
                .unwrap_or_default(),
            tables: searched.into_iter().map(|(_, nodes)| nodes).collect(),
            seen_claims,
            failure,
        })
    }

    /// Updates the claims to `name`, and returns its GIDs unless the claims conflict.
    fn choose(
        &self,
        name: String,
        search: &SearchResult,
        request: &LookupRequest,
    ) -> Result<Vec<Gid>, Ambiguous> {
        let mut by_name = lock(&self.claims);
        let mut claims = by_name.remove(&name).unwrap_or_default();
        claims.update(&search.seen_claims, |guid| {
            search.tables.iter().any(|nodes| nodes.has_port(guid))
        });
        // A question that selects a port selects a subnet, so claims seen through other ports do
        // not count. Claims seen through a port that is merely down still do.
        let counts = |seen: &SeenClaim| {
            let mut ports = request.all_ports.iter();
            let local_port = ports.find(|port| port.gids.contains(&seen.local_gid));
            local_port.is_none_or(|port| request.query.allows(port))
        };
        let chosen = claims.choose(&search.seen_claims, counts);
        if !claims.is_empty() {
            by_name.insert(name, claims);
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

    /// When to start a fetch for a lookup that comes now; `None` to use the table as it is.
    fn next_fetch(&self, last: Option<&Fetch>, epoch: u64, port: &Port) -> Option<Instant> {
        let now = Instant::now();
        let Some(last) = last else { return Some(now) };
        let valid_for = match last.error {
            // saquery may have failed because the device was renamed while it ran.
            Some(_) if last.device != port.device => Duration::ZERO,
            Some(_) => FAILURE_BACKOFF,
            None => Duration::from_secs(self.refresh_s.into()),
        };
        if last.epoch == epoch && now < last.ended + valid_for {
            return None;
        }
        // While a large fabric boots, the table changes all the time and is slow to fetch. Back off
        // and use the old table, or every node would keep the SA busy.
        let earliest = last.ended + FETCH_INTERVAL_MIN.max(last.took.min(FAILURE_BACKOFF) * 2);
        (earliest <= now + FETCH_INTERVAL_MIN).then_some(earliest)
    }
}

impl NodeTable {
    /// The nodes, and why the last fetch failed if it did.
    fn view(&self) -> (Arc<Nodes>, Option<String>) {
        let fetch = self.last_fetch.as_ref();
        let error = fetch.and_then(|fetch| fetch.error.clone());
        (self.nodes.clone(), error)
    }
}

async fn fetch(saquery: &Path, port: &Port) -> anyhow::Result<Nodes> {
    let name = saquery.display();
    let output = Command::new(saquery)
        .args(["-C", &port.device, "-P", &port.number.to_string()])
        .args(["-t", SA_TIMEOUT_MS, "NodeRecord"])
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .output();
    let output = timeout(FETCH_TIME_MAX, output)
        .await
        .map_err(|_| anyhow!("{name} did not finish"))?
        .with_context(|| format!("cannot run {name}, which comes with infiniband-diags"))?;
    if !output.status.success() {
        let errors = String::from_utf8_lossy(&output.stderr);
        let cause = errors.lines().next().unwrap_or("it gave no cause");
        bail!("{name} failed: {cause}");
    }
    log::debug!("fetched the node descriptions through {port}");
    Ok(tokio::task::spawn_blocking(move || Nodes::parse(&output.stdout)).await?)
}

impl Provider for NodeDescriptions {
    fn topics(&self) -> &[Topic] {
        &[Topic::Names]
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        Box::pin(async move {
            match &request.query.destination {
                Destination::Name(name) => self.find(name, request).await,
                _ => Ok(None),
            }
        })
    }

    /// Names depend only on the subnets and partitions that are visible. So a second port on a
    /// subnet, or the loss of one of two, withdraws no answer.
    fn predict(&self, request: &LookupRequest) -> Prediction {
        let ports = request.ports.iter().filter(|port| port.is_infiniband());
        let partitions = ports.flat_map(|port| {
            let prefix = port.gid().map_or(0, Gid::prefix);
            let pkeys = port.pkeys.iter();
            pkeys.map(move |&pkey| (prefix, partition(pkey)))
        });
        Prediction::DependsOn(partitions.collect())
    }

    fn subnet_changed(&self, port: &Port) {
        if let Some(gid) = port.gid() {
            *lock(&self.epochs).entry(gid).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::infiniband;

    #[tokio::test]
    async fn a_search_is_as_old_as_the_oldest_table_of_two_subnets() {
        let provider = NodeDescriptions::default();
        let ports = [infiniband("a", 1), infiniband("b", 2)];
        for (port, age_s) in ports.iter().zip([0, 20]) {
            let last_fetch = Some(Fetch {
                ended: Instant::now() - Duration::from_secs(age_s),
                took: Duration::ZERO,
                epoch: 0,
                device: port.device.clone(),
                error: None,
            });
            let table = NodeTable {
                nodes: Arc::default(),
                last_fetch,
            };
            lock(&provider.tables).insert(port.gid().unwrap(), Arc::new(table.into()));
        }
        let search = provider
            .search("node", &[&ports[0], &ports[1]])
            .await
            .unwrap();
        assert!((20..300).contains(&search.age.as_secs()));
    }
}
