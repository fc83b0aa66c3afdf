// SPDX-License-Identifier: GPL-2.0

//! Publishes generated records of 40,000 hosts into a directory, and prints what a node downloads.
//! `selftests/bench/snapshots.sh` runs it.
//!
//! The records are made hard to compress. GUIDs are random within three makers' ranges, and LIDs,
//! names and switches are unrelated to the GUIDs and to each other's order.

use std::{env, fs, path::PathBuf, sync::Arc};

use anyhow::{ensure, Context, Result};
use fastrand::Rng;
use ferry_netlink::{Gid, Hints, PathRecord};
use ferryd::snapshot::{
    codec::{Base, Content},
    files::{unix_ms, FileNames},
    Axis, Delta, Head, Host, PublicKeys, Publisher, Qos, Replica, Route, Selector, SigningKey,
    Slot, Snapshot, Source, Table,
};

const HOSTS: u16 = 40_000;
const HOSTS_PER_SWITCH: u16 = 32;
const PREFIX: u64 = 0xfe80 << 48;
/// The profile of most queries, and that of one range of service IDs.
const SELECTORS: [Selector; 2] = [
    Selector {
        pkey: 0xffff,
        profile: 0,
    },
    Selector {
        pkey: 0xffff,
        profile: 1,
    },
];

/// A node that counts what it reads.
struct Node {
    directory: PathBuf,
    keys: PublicKeys,
    bytes: usize,
}

impl Source for Node {
    fn get<T: Content>(&mut self, name: &str) -> Result<T> {
        let file = fs::read(self.directory.join(name))?;
        self.bytes += file.len();
        self.keys.open(name, &file)
    }
}

fn route(sl: u8, is_slow: bool) -> Option<Route> {
    let rate = if is_slow { 16 } else { 17 };
    Some(Route::of(
        &PathRecord {
            sl,
            mtu: 5,
            rate,
            pkey: 0xffff,
            packet_life: 18,
            reversible: true,
            ..PathRecord::default()
        },
        0,
        0,
    ))
}

/// Gives the class a path to each of `slots`, with one of 8 SLs as on a 3D torus. One host in a
/// hundred has a slower link.
fn fill(rng: &mut Rng, table: &mut Table, slots: impl Iterator<Item = Slot>) {
    for slot in slots {
        let sl = rng.u8(..8);
        for selector in SELECTORS {
            table.set(
                selector,
                slot,
                route(sl + 8 * selector.profile, slot % 100 == 0),
            );
        }
    }
}

fn hosts(rng: &mut Rng) -> Vec<Host> {
    let mut lids = Vec::from_iter(1..=HOSTS + 3500);
    rng.shuffle(&mut lids);
    let host = |(number, lid): (u16, u16)| {
        let vendor: u64 = [0x0002_c903, 0xb859_9f03, 0x0c42_a103][rng.usize(..3)];
        let guid = (vendor << 32) | u64::from(rng.u32(..) & !1);
        Host {
            guid,
            node_guid: guid,
            system_guid: guid,
            lid,
            class: (number / HOSTS_PER_SWITCH).into(),
            description: format!("cn{number:05}.hpc.example.org mlx5_0"),
        }
    };
    let mut hosts = Vec::from_iter((0..HOSTS).zip(lids).map(host));
    hosts.sort_unstable_by_key(|host| host.guid);
    hosts
}

fn main() -> Result<()> {
    let directory = PathBuf::from(env::args_os().nth(1).context("name a directory")?);
    let (mut rng, key) = (
        Rng::with_seed(1),
        Arc::new(SigningKey::from_seed(&[1; 32])?),
    );
    let mut snapshot = Snapshot {
        prefix: PREFIX,
        ..Snapshot::default()
    };
    snapshot.coverage.qos = Qos::Declared([
        Axis::new(&[0x0106_0016..=0x0106_0020]).context("axis")?,
        Axis::default(),
        Axis::default(),
    ]);
    let hosts = hosts(&mut rng);
    for (slot, host) in (1..).zip(&hosts[..hosts.len() - 1]) {
        Arc::make_mut(&mut snapshot.hosts).insert(slot, host.clone());
    }
    for class in 0..u32::from(HOSTS / HOSTS_PER_SWITCH) {
        let mut table = Table::new(&[0xffff]);
        fill(&mut rng, &mut table, 0..HOSTS);
        snapshot.tables.insert(class, Arc::new(table));
    }

    let names = FileNames::new("default", 0x7fff);
    let mut publisher = Publisher::new(directory.clone(), names.clone(), key.clone(), 1);
    let [sgid, dgid] = [&hosts[0], &hosts[hosts.len() - 1]].map(|host| Gid::new(PREFIX, host.guid));
    let mut replica = None;
    let mut download = |snapshot: &Snapshot| {
        publisher.publish(snapshot, unix_ms(), 1)?;
        let mut node = Node {
            directory: directory.clone(),
            keys: key.public(),
            bytes: 0,
        };
        let head: Head = node.get(&names.head())?;
        let new = Replica::fetch(replica.as_ref(), head, &[sgid], &names, &mut node)?;
        let hints = Hints {
            pkey: Some(0xffff),
            ..Hints::default()
        };
        ensure!(
            new.snapshot.hosts == snapshot.hosts
                && new.snapshot.table(sgid) == snapshot.table(sgid)
        );
        ensure!(new.snapshot.path(sgid, dgid, &hints) == snapshot.path(sgid, dgid, &hints));
        replica = Some(new);
        Ok(node.bytes)
    };
    println!(
        "snapshot_kib_per_node_40k {}",
        download(&snapshot)?.div_ceil(1024)
    );

    // The dearest change of one host is its joining, which adds a path to every table.
    let joined = hosts[hosts.len() - 1].clone();
    Arc::make_mut(&mut snapshot.hosts).insert(HOSTS, joined.clone());
    for table in snapshot.tables.values_mut() {
        fill(&mut rng, Arc::make_mut(table), HOSTS..=HOSTS);
    }
    println!("snapshot_delta_bytes_40k {}", download(&snapshot)?);
    Arc::make_mut(&mut snapshot.hosts).insert(
        HOSTS,
        Host {
            lid: 0xbfff,
            ..joined.clone()
        },
    );
    println!("snapshot_delta_bytes_40k_new_lid {}", download(&snapshot)?);

    // With a table for each port, only the files that one node reads are made.
    let own = snapshot.tables.values().next().context("no table")?.clone();
    let mut base = Base {
        snapshot: Snapshot {
            tables: Default::default(),
            ..snapshot
        },
        written: Vec::from_iter(1..=HOSTS.into()),
    };
    for (slot, host) in (1..).zip(&hosts) {
        Arc::make_mut(&mut base.snapshot.hosts).insert(
            slot,
            Host {
                class: slot.into(),
                ..host.clone()
            },
        );
    }
    let size =
        key.seal(&names.hosts(1, 1), &base)?.len() + key.seal(&names.table(1, 1, 1), &*own)?.len();
    println!("snapshot_kib_per_node_40k_unshared {}", size.div_ceil(1024));
    let cells = |class| {
        let sl = rng.u8(..8);
        (
            class,
            SELECTORS
                .map(|selector| (selector, HOSTS, route(sl + 8 * selector.profile, false)))
                .into(),
        )
    };
    let delta = Delta {
        hosts: vec![(HOSTS, joined)],
        cells: base.written.into_iter().map(cells).collect(),
        ..Delta::default()
    };
    println!(
        "snapshot_delta_bytes_40k_unshared {}",
        key.seal(&names.delta(1, 2), &delta)?.len()
    );
    Ok(())
}
