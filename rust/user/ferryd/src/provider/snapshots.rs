// SPDX-License-Identifier: GPL-2.0

//! Paths and names from a collector's snapshots.
//!
//! The kernel asks for each path when it needs the path. Preloading would cost every node some
//! 10 MiB of kernel memory for each partition and profile of 40,000 hosts, nearly all of it unused.

mod follower;
#[cfg(test)]
mod tests;

use std::{
    collections::{btree_map::Entry, BTreeMap, BTreeSet},
    num::NonZeroU32,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::anyhow;
use ferry_netlink::{partition, Answer, Destination, Gid, Port, Target, Topic};
use serde::Deserialize;

use self::follower::{AsOf, Follower, Origin, Tally};
use super::{
    name_claims::{ClaimHistory, SeenClaim},
    ready, Ambiguous, LoadContext, LookupFuture, LookupRequest, Polled, Prediction, Provider,
};
use crate::{
    formats::{hosts::canonical_name, node_records::Nodes, Problems},
    lock,
    sa::records::NodeRecord,
    snapshot::{
        files::{check_fabric_name, FileNames, DEFAULT_FABRIC},
        mirrors::{Mirror, TlsFiles},
        pkeys_digest, HostList, PublicKeys, Snapshot,
    },
};

const CACHE_DIR: &str = "/var/lib/ferryd/cache";
const POLL_MS: u32 = 1000;
/// The default of `path_ttl_ms`: a snapshot is no staler than the kernel's own cache may be.
const MAX_AGE_S: u32 = 900;

/// A `snapshots` provider.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Snapshots {
    mirrors: Vec<String>,
    public_key: PathBuf,
    fabric: Option<String>,
    cache_dir: Option<PathBuf>,
    poll_ms: Option<NonZeroU32>,
    max_age_s: Option<NonZeroU32>,
    ca_file: Option<PathBuf>,
    client_certificate: Option<PathBuf>,
    #[serde(skip)]
    origin: Origin,
    /// By partition. Only a poll takes this lock, and holds it while it waits for the mirrors.
    #[serde(skip)]
    followers: Mutex<BTreeMap<u16, Follower>>,
    /// What the last poll has left, for the main thread.
    #[serde(skip)]
    copies: Mutex<BTreeMap<u16, Arc<PartitionCopy>>>,
    #[serde(skip)]
    claims: ClaimHistory,
}

/// The version of one partition that answers come from.
struct PartitionCopy {
    snapshot: Snapshot,
    nodes: Arc<Nodes>,
    sm_lid: u16,
    as_of: AsOf,
    is_behind: bool,
}

fn nodes_of(hosts: &HostList) -> Nodes {
    Nodes::new(hosts.iter().map(|(_, host)| NodeRecord {
        is_adapter: true,
        port_guid: host.guid,
        node_guid: host.node_guid,
        system_guid: host.system_guid,
        description: host.description.clone(),
        ..NodeRecord::default()
    }))
}

impl PartitionCopy {
    /// Says why the copy does not describe the fabric that `port` is on, if it does not. The events
    /// that the port has seen are for the kernel to judge.
    fn check_fabric(&self, port: &Port, max_age: Duration) -> Result<Gid, &'static str> {
        let sgid = port.gid().ok_or("the port has no GID")?;
        let (_, host) = self.snapshot.host(sgid).ok_or("the port is not in it")?;
        match () {
            () if self.is_behind => Err("a newer one cannot be fetched"),
            () if self.as_of.age() >= max_age => Err("it is older than max-age-s"),
            () if u32::from(host.lid) != port.lid => Err("it gives the port another LID"),
            () => Ok(sgid),
        }
    }

    fn check_paths(&self, port: &Port, max_age: Duration) -> Result<Gid, &'static str> {
        let sgid = self.check_fabric(port, max_age)?;
        let table = self
            .snapshot
            .table(sgid)
            .ok_or("it has no paths from the port yet")?;
        match () {
            () if u32::from(self.sm_lid) != port.sm_lid => Err("it is from another SM"),
            () if table.pkeys != pkeys_digest(&port.pkeys) => Err("it gives the port other P_Keys"),
            () => Ok(sgid),
        }
    }
}

/// The port's partitions, or only that of `pkey`.
fn partitions(port: &Port, pkey: Option<u16>) -> BTreeSet<u16> {
    let own = port.pkeys.iter().map(|&pkey| partition(pkey));
    own.filter(|&own| port.is_infiniband() && pkey.is_none_or(|pkey| partition(pkey) == own))
        .collect()
}

impl Snapshots {
    fn max_age(&self) -> Duration {
        Duration::from_secs(self.max_age_s.map_or(MAX_AGE_S, u32::from).into())
    }

    fn names(&self, partition: u16) -> FileNames {
        FileNames::new(self.fabric.as_deref().unwrap_or(DEFAULT_FABRIC), partition)
    }

    /// Each port of the request, with the copy of each of its partitions that may be used.
    fn copies_for<'a>(&self, request: &LookupRequest<'a>) -> Vec<(&'a Port, Arc<PartitionCopy>)> {
        let copies = lock(&self.copies);
        let of_port = |&port: &&'a Port| {
            let partitions = partitions(port, request.query.hints.pkey).into_iter();
            Vec::from_iter(
                partitions.filter_map(|partition| Some((port, copies.get(&partition)?.clone()))),
            )
        };
        request.ports.iter().flat_map(of_port).collect()
    }

    fn find_path(&self, dgid: Gid, request: &LookupRequest) -> Option<Answer> {
        self.copies_for(request)
            .into_iter()
            .find_map(|(port, copy)| {
                let sgid = copy.check_paths(port, self.max_age()).ok()?;
                let record = copy.snapshot.path(
                    request.query.sgid.unwrap_or(sgid),
                    dgid,
                    &request.own_hints,
                )?;
                let age = copy.as_of.age();
                Some(Answer {
                    age: Some(age),
                    lifetime: Some(self.max_age().saturating_sub(age)),
                    ..Target::Record(record).into()
                })
            })
    }

    fn find_name(&self, name: &str, request: &LookupRequest) -> Result<Option<Answer>, Ambiguous> {
        let name = canonical_name(name);
        let (mut seen, mut tables, mut age) = (Vec::new(), Vec::new(), Duration::ZERO);
        for (port, copy) in self.copies_for(request) {
            let Ok(local_gid) = copy.check_fabric(port, self.max_age()) else {
                continue;
            };
            let claims = copy.nodes.claims(&name).iter().cloned();
            seen.extend(claims.map(|claim| SeenClaim { claim, local_gid }));
            age = age.max(copy.as_of.age());
            tables.push(copy.nodes.clone());
        }
        seen.sort_by(|a, b| (a.local_gid, &a.claim).cmp(&(b.local_gid, &b.claim)));
        seen.dedup();
        let gids = self.claims.choose(name, &seen, &tables, request)?;
        Ok(
            Answer::of(gids.into_iter().map(Target::Gid)).map(|answer| Answer {
                lifetime: Some(self.max_age().saturating_sub(age)),
                ..answer
            }),
        )
    }

    /// Makes the follower's replica the one that answers come from, and notes what that changes.
    fn adopt(
        &self,
        partition: u16,
        follower: &Follower,
        sgids: &[Gid],
        polled: &mut Polled,
    ) -> Option<Arc<PartitionCopy>> {
        let (replica, as_of) = follower.replica.as_ref()?;
        let (old, new) = (
            lock(&self.copies).get(&partition).cloned(),
            &replica.snapshot,
        );
        let nodes = match &old {
            Some(old) if Arc::ptr_eq(&old.snapshot.hosts, &new.hosts) => old.nodes.clone(),
            _ => {
                polled.has_new_names = true;
                Arc::new(nodes_of(&new.hosts))
            }
        };
        if let Some(old) = old.filter(|old| !old.snapshot.is_same_version(new)) {
            polled.versions += 1;
            for &sgid in sgids {
                polled
                    .changed_paths
                    .extend(new.changed_since(&old.snapshot, sgid));
            }
        }
        let copy = Arc::new(PartitionCopy {
            snapshot: new.clone(),
            nodes,
            sm_lid: replica.head.sm_lid,
            as_of: *as_of,
            is_behind: follower.is_behind || follower.is_forbidden(),
        });
        lock(&self.copies).insert(partition, copy.clone());
        Some(copy)
    }
}

impl Provider for Snapshots {
    fn load(&mut self, context: &LoadContext) -> Result<(), Problems> {
        let locate = |file: &Option<PathBuf>| file.as_ref().map(|file| context.path(file));
        let fabric = self.fabric.as_deref().map_or(Ok(()), check_fabric_name);
        fabric.map_err(|cause| context.position.problem(cause))?;
        if self.mirrors.is_empty() {
            return Err(context.position.problem("name at least one mirror"));
        }
        let tls = TlsFiles {
            authorities: locate(&self.ca_file),
            client: locate(&self.client_certificate),
        };
        self.origin = Origin {
            mirrors: Mirror::parse_all(&self.mirrors, &tls, context.position, |path| {
                context.path(path)
            })?,
            keys: PublicKeys::read(&context.path(&self.public_key))?,
            cache: Some(locate(&self.cache_dir).unwrap_or(CACHE_DIR.into())),
        };
        Ok(())
    }

    fn topics(&self) -> &[Topic] {
        &[Topic::Names, Topic::Paths, Topic::DatedPaths]
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        match &request.query.destination {
            Destination::Gid(dgid) => ready(self.find_path(*dgid, request)),
            Destination::Name(name) => Box::pin(async move { Ok(self.find_name(name, request)?) }),
            _ => ready(None),
        }
    }

    fn predict(&self, request: &LookupRequest) -> Prediction {
        match &request.query.destination {
            Destination::Name(name) => match self.find_name(name, request) {
                Ok(answer) => Prediction::Certain(answer),
                Err(Ambiguous(_)) => Prediction::DependsOn(BTreeSet::new()),
            },
            _ => Prediction::Certain(None),
        }
    }

    fn poll_interval(&self) -> Option<Duration> {
        Some(Duration::from_millis(
            self.poll_ms.map_or(POLL_MS, u32::from).into(),
        ))
    }

    fn poll(&self, ports: &[Port], pkey: Option<u16>) -> Polled {
        let mut members: BTreeMap<u16, Vec<&Port>> = BTreeMap::new();
        for port in ports {
            for partition in partitions(port, pkey) {
                members.entry(partition).or_default().push(port);
            }
        }
        let mut followers = lock(&self.followers);
        followers.retain(|partition, _| members.contains_key(partition));
        lock(&self.copies).retain(|partition, _| members.contains_key(partition));

        let (mut polled, mut tally) = (Polled::default(), Tally::default());
        let sgids_of = |ports: &[&Port]| Vec::from_iter(ports.iter().filter_map(|port| port.gid()));
        // What the cache has is of use even while a mirror keeps the poll waiting.
        for (&partition, ports) in &members {
            if let Entry::Vacant(place) = followers.entry(partition) {
                let sgids = sgids_of(ports);
                let follower =
                    place.insert(Follower::new(self.names(partition), &self.origin, &sgids));
                self.adopt(partition, follower, &sgids, &mut polled);
            }
        }
        for ((&partition, follower), ports) in followers.iter_mut().zip(members.values()) {
            let sgids = sgids_of(ports);
            follower.poll(&self.origin, &sgids, &mut tally);
            let copy = self.adopt(partition, follower, &sgids, &mut polled);

            polled.problems.extend(follower.problem.clone());
            let active = ports
                .iter()
                .filter(|port| port.active && !follower.is_forbidden());
            for (port, copy) in active.zip(copy.iter().cycle()) {
                if let Err(cause) = copy.check_paths(port, self.max_age()) {
                    polled.is_catching_up |= follower.is_live();
                    polled.problems.push(format!(
                        "{port} does not use the snapshot of partition {partition:#06x}: {cause}"
                    ));
                }
            }
        }
        if !followers.is_empty() && followers.values().all(Follower::is_forbidden) {
            polled
                .problems
                .push("the mirrors forbid all of this node's partitions (HTTP 401 or 403)".into());
        }
        polled.changed_paths.sort_unstable();
        polled.changed_paths.dedup();
        Polled {
            bytes: tally.bytes,
            refusals: tally.refusals,
            ..polled
        }
    }

    fn snapshot(&self, partition: u16, sgids: &[Gid]) -> Option<anyhow::Result<Snapshot>> {
        let origin = Origin {
            mirrors: self.origin.mirrors.clone(),
            keys: self.origin.keys.clone(),
            cache: None,
        };
        let mut follower = Follower::new(self.names(partition), &origin, sgids);
        follower.poll(&origin, sgids, &mut Tally::default());
        let problem = follower
            .problem
            .unwrap_or_else(|| format!("partition {partition:#06x} is forbidden"));
        Some(match follower.replica {
            Some((_, as_of)) if as_of.age() >= self.max_age() => Err(anyhow!(
                "the snapshot of partition {partition:#06x} is older than max-age-s"
            )),
            Some((replica, _)) => Ok(replica.snapshot),
            None => Err(anyhow!(problem)),
        })
    }
}
