// SPDX-License-Identifier: GPL-2.0

//! Host names from the SA's node descriptions.
//!
//! The SA cannot search for part of a description, so the whole table is
//! fetched: only when a name is asked for, and seldom.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::anyhow;
use ferry_netlink::{partition, Answer, Destination, Gid, Port, Target, Topic};
use serde::{de::IgnoredAny, Deserialize};
use tokio::{
    task,
    time::{sleep_until, timeout_at, Instant},
};

use super::{
    name_claims::{ClaimHistory, SeenClaim},
    LookupFuture, LookupRequest, Prediction, Provider,
};
use crate::{
    formats::{hosts::canonical_name, node_records::Nodes},
    lock,
    sa::{records::NodeRecord, Connection, Request},
};

/// The least time between two fetches through one port, whatever happens.
const FETCH_INTERVAL_MIN: Duration = Duration::from_secs(1);
/// How long a failed fetch is remembered.
const FAILURE_BACKOFF: Duration = Duration::from_secs(5);
/// How long the lookup of a name that some table already has waits for other or newer tables, whose
/// SA may be down.
const KNOWN_NAME_TIMEOUT: Duration = Duration::from_secs(2);
const SA_TIMEOUT: Duration = Duration::from_secs(4);
/// The SA sends no notice of a new description. So a name that no table has makes a table due once
/// the table is this old, or as old as it takes to keep within the rate.
const UNKNOWN_NAME_AGE: Duration = Duration::from_secs(2);
const UNKNOWN_NAME_RECORDS_PER_SECOND: u32 = 200;

/// A `nodes` provider. It asks the SA through each local InfiniBand port, and keeps the tables.
///
/// Only the main thread uses it. A table's asynchronous mutex is held for a whole fetch, so
/// concurrent lookups share the fetch. The other mutexes are never held across an await.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct NodeDescriptions {
    /// Format 1 of `ferryd.toml` has this key. It has no effect.
    #[serde(rename = "saquery")]
    _saquery: IgnoredAny,
    /// How long a table is used, if no event says that it has changed.
    refresh_s: u32,
    /// The table of each local port, by the port's GID.
    #[serde(skip)]
    tables: Mutex<HashMap<Gid, Arc<tokio::sync::Mutex<NodeTable>>>>,
    /// The latest contents of `tables`, readable while a fetch holds a table's lock.
    #[serde(skip)]
    last_used: Mutex<HashMap<Gid, Arc<Nodes>>>,
    #[serde(skip)]
    claims: ClaimHistory,
    /// [`fetch`], but in tests.
    #[serde(skip)]
    fetch: fn(&Port) -> anyhow::Result<Nodes>,
    /// The number of changes in each local port's subnet. A table from an earlier epoch is out of
    /// date.
    #[serde(skip)]
    epochs: Mutex<HashMap<Gid, u64>>,
}

impl Default for NodeDescriptions {
    fn default() -> Self {
        Self {
            _saquery: IgnoredAny,
            refresh_s: 300,
            tables: Mutex::default(),
            last_used: Mutex::default(),
            claims: ClaimHistory::default(),
            fetch,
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

/// A fetch that has ended.
struct Fetch {
    ended: Instant,
    took: Duration,
    epoch: u64,
    /// The name that the device had.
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
        let mut search = self.search(&name, &request.ports, false).await?;
        if search.seen_claims.is_empty() && search.failure.is_none() {
            search = self.search(&name, &request.ports, true).await?;
        }
        let gids = self
            .claims
            .choose(name, &search.seen_claims, &search.tables, request)?;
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
    async fn search(
        &self,
        name: &str,
        ports: &[&Port],
        is_unknown: bool,
    ) -> anyhow::Result<SearchResult> {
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
            // could time out, and the name would go to the next provider. A name that a table has
            // just lacked is probably for the next provider, and must not wait long either.
            let old = lock(&self.last_used).get(&gid).cloned().unwrap_or_default();
            if is_unknown || !seen_claims.is_empty() || !old.claims(name).is_empty() {
                deadline.get_or_insert(Instant::now() + KNOWN_NAME_TIMEOUT);
            }
            let table = self.table(port, gid, is_unknown);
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

    /// The port's table, fetched if that is due, and why the last fetch failed.
    async fn table(
        &self,
        port: &Port,
        gid: Gid,
        lacks_name: bool,
    ) -> anyhow::Result<(Arc<Nodes>, Option<String>)> {
        let table = lock(&self.tables).entry(gid).or_default().clone();
        let mut table = table.lock_owned().await;
        let epoch = lock(&self.epochs).get(&gid).copied().unwrap_or(0);
        let mut age_max = Duration::from_secs(self.refresh_s.into());
        if lacks_name {
            let size = Duration::from_secs(table.nodes.port_count() as u64);
            age_max = age_max.min(UNKNOWN_NAME_AGE.max(size / UNKNOWN_NAME_RECORDS_PER_SECOND));
        }
        let Some(start) = next_fetch(table.last_fetch.as_ref(), age_max, epoch, port) else {
            return Ok(table.view());
        };

        // A task of its own, so that a large table arrives even if this lookup gives up.
        let (fetch, port) = (self.fetch, port.clone());
        let fetching = tokio::spawn(async move {
            sleep_until(start).await;
            let began = Instant::now();
            let device = port.device.clone();
            let fetched = task::spawn_blocking(move || fetch(&port)).await;
            let fetched = fetched.unwrap_or_else(|error| Err(error.into()));
            let error = fetched.map(|nodes| table.nodes = Arc::new(nodes)).err();
            let error = error.map(|error| format!("{error:#}"));
            table.last_fetch = Some(Fetch {
                ended: Instant::now(),
                took: began.elapsed(),
                epoch,
                device,
                error,
            });
            table.view()
        });
        Ok(fetching.await?)
    }
}

/// When to start a fetch for a lookup that comes now; `None` to use the table as it is.
fn next_fetch(last: Option<&Fetch>, age_max: Duration, epoch: u64, port: &Port) -> Option<Instant> {
    let now = Instant::now();
    let Some(last) = last else { return Some(now) };
    let valid_for = match last.error {
        // The fetch may have failed because the device was being renamed.
        Some(_) if last.device != port.device => Duration::ZERO,
        Some(_) => FAILURE_BACKOFF,
        None => age_max,
    };
    if last.epoch == epoch && now < last.ended + valid_for {
        return None;
    }
    // While a large fabric boots, the table changes all the time and is slow to fetch. Back off
    // and use the old table, or every node would keep the SA busy.
    let earliest = last.ended + FETCH_INTERVAL_MIN.max(last.took.min(FAILURE_BACKOFF) * 2);
    (earliest <= now + FETCH_INTERVAL_MIN).then_some(earliest)
}

impl NodeTable {
    /// The nodes, and why the last fetch failed if it did.
    fn view(&self) -> (Arc<Nodes>, Option<String>) {
        let fetch = self.last_fetch.as_ref();
        let error = fetch.and_then(|fetch| fetch.error.clone());
        (self.nodes.clone(), error)
    }
}

fn fetch(port: &Port) -> anyhow::Result<Nodes> {
    let reply = Connection::open(port)?.ask(&Request::table::<NodeRecord>(), SA_TIMEOUT)?;
    log::debug!("fetched the node descriptions through {port}");
    Ok(Nodes::new(reply.records()?))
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
    use crate::{
        dispatch::ConfiguredProvider,
        testing::{gids_of, infiniband, ConfigDir},
    };

    #[tokio::test]
    async fn a_table_is_fetched_under_the_current_name_and_only_for_the_subnet_that_changed() {
        static FETCHES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let fetch = |port: &Port| {
            lock(&FETCHES).push(port.device.clone());
            anyhow::ensure!(port.device != "old");
            Ok(Nodes::new([10, 11].map(|guid| NodeRecord {
                is_adapter: true,
                port_guid: guid,
                description: format!("node mlx5_{guid}"),
                ..NodeRecord::default()
            })))
        };
        let mut setup = ConfigDir::new("nodes", &[]).setup("");
        let provider = NodeDescriptions {
            fetch,
            ..NodeDescriptions::default()
        };
        setup.providers = vec![ConfiguredProvider::new("nodes", Box::new(provider))];

        let ports = [infiniband("old", 1)];
        assert_eq!(gids_of("node", &setup, &ports).await, [0; 0]);
        let ports = [infiniband("new", 1), infiniband("other", 2)];
        assert_eq!(gids_of("node", &setup, &ports).await, [10, 11]);
        assert_eq!(*lock(&FETCHES), ["old", "new", "other"]);
        setup.providers[0].provider.subnet_changed(&ports[1]);
        // A slow fetch puts the next one off, and a name that is known does not wait for that.
        let deadline = Instant::now() + Duration::from_secs(30);
        while lock(&FETCHES).len() < 4 && Instant::now() < deadline {
            assert_eq!(gids_of("node", &setup, &ports).await, [10, 11]);
            task::yield_now().await;
        }
        assert_eq!(*lock(&FETCHES), ["old", "new", "other", "other"]);
    }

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
            .search("node", &[&ports[0], &ports[1]], false)
            .await
            .unwrap();
        assert!((20..300).contains(&search.age.as_secs()));
    }
}
