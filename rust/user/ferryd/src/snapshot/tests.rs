// SPDX-License-Identifier: GPL-2.0

//! Seeded histories of a partition, from the publisher through the files to replicas.

use std::{fs, path::Path};

use fastrand::Rng;

use super::{codec::Content, files::FileNames, *};
use crate::testing::{gid, ConfigDir};

const SELECTORS: [Selector; 2] = [
    Selector {
        pkey: 0xffff,
        profile: 0,
    },
    Selector {
        pkey: 0,
        profile: 0,
    },
];

struct Directory<'a>(&'a Path, PublicKeys, Vec<String>);

impl Source for Directory<'_> {
    fn get<T: Content>(&mut self, name: &str) -> anyhow::Result<T> {
        self.2.push(name.into());
        self.1.open(name, &fs::read(self.0.join(name))?)
    }
}

fn route(packet_life: u8, sl: u8) -> Route {
    Route::of(
        &PathRecord {
            packet_life,
            sl,
            ..PathRecord::default()
        },
        0,
        0,
    )
}

fn change(rng: &mut Rng, snapshot: &mut Snapshot) {
    let (slot, class) = (rng.u16(1..12), rng.u32(..4));
    let kind = rng.u8(..20);
    let mut set_cells = |count| {
        let table = Arc::make_mut(snapshot.tables.entry(class).or_default());
        for _ in 0..count {
            // More routes than a row can have.
            let route = (rng.u8(..8) != 0).then(|| route(rng.u8(..64), rng.u8(..16)));
            table.set(SELECTORS[rng.usize(..2)], rng.u16(..12.max(count)), route);
        }
    };
    match kind {
        0..=7 => set_cells(3),
        8 => set_cells(1500),
        9 => drop(snapshot.tables.remove(&class)),
        10..=12 => Arc::make_mut(&mut snapshot.hosts).remove(slot),
        _ => {
            let host = Host {
                guid: rng.u64(1..12),
                node_guid: rng.u64(..),
                system_guid: rng.u64(..),
                lid: rng.u16(SLOTS),
                class,
                description: "n\u{e9} ".repeat(rng.usize(..4)),
            };
            Arc::make_mut(&mut snapshot.hosts).insert(slot, host);
        }
    }
}

fn paths_from(snapshot: &Snapshot, sgid: Gid, dgid: Gid) -> [Option<PathRecord>; 2] {
    [Some(0xffff), None].map(|pkey| {
        snapshot.path(
            sgid,
            dgid,
            &Hints {
                pkey,
                ..Hints::default()
            },
        )
    })
}

#[test]
fn a_replica_gives_the_publishers_paths_whichever_versions_it_has_seen() {
    let (key, names) = (
        Arc::new(SigningKey::from_seed(&[1; 32]).unwrap()),
        FileNames::new("f", 0x7fff),
    );
    let (mut paths, mut bases) = (0, 0);
    for seed in 0..8 {
        let (mut rng, dir) = (
            Rng::with_seed(seed),
            ConfigDir::new(&format!("history-{seed}"), &[]),
        );
        let mut publisher = Publisher::new(dir.0.clone(), names.clone(), key.clone(), seed);
        let mut snapshot = Snapshot {
            prefix: gid(0).prefix(),
            ..Snapshot::default()
        };
        let mut replicas: [Option<Replica>; 3] = Default::default();
        for _ in 0..if seed == 0 { 300 } else { 60 } {
            (0..rng.u8(1..4)).for_each(|_| change(&mut rng, &mut snapshot));
            publisher.publish(&snapshot, 0, 1).unwrap();
            // The replicas look at every version, at some, and seldom.
            for (replica, odds) in replicas.iter_mut().zip([1, 4, 20]) {
                if rng.u8(..odds) != 0 {
                    continue;
                }
                let (sgid, mut files) = (
                    gid(odds.min(9).into()),
                    Directory(&dir.0, key.public(), Vec::new()),
                );
                let head: Head = files.get(&names.head()).unwrap();
                let new =
                    Replica::fetch(replica.as_ref(), head, &[sgid], &names, &mut files).unwrap();
                assert_eq!(new.snapshot.hosts, snapshot.hosts, "seed {seed}");
                assert!(new.snapshot.tables.len() <= 1, "seed {seed}");
                assert!(
                    files.2[1..]
                        .iter()
                        .all(|name| new.files(&names).contains(name)),
                    "seed {seed}"
                );
                let old = replica
                    .replace(new.clone())
                    .map_or_else(|| snapshot.clone(), |old| old.snapshot);
                let changed = new.snapshot.changed_since(&old, sgid);
                for dgid in (1..12).map(gid) {
                    let found = paths_from(&new.snapshot, sgid, dgid);
                    assert_eq!(found, paths_from(&snapshot, sgid, dgid), "seed {seed}");
                    assert!(
                        found == paths_from(&old, sgid, dgid) || changed.contains(&dgid),
                        "seed {seed}"
                    );
                    paths += found.iter().flatten().count();
                }
                bases = bases.max(head.base);
            }
        }
    }
    assert!(
        paths > 1000 && bases > 1,
        "{paths} paths, last base {bases}"
    );
}

#[test]
fn no_change_to_a_file_goes_unnoticed() {
    let key = SigningKey::from_seed(&[1; 32]).unwrap();
    let head = Head {
        series: 7,
        base: 1,
        version: 2,
        ..Head::default()
    };
    let file = key.seal("f/7fff/head", &head).unwrap();
    let open = |name, file: &[u8]| {
        key.public()
            .open::<Head>(name, file)
            .map_err(|error| error.to_string())
    };
    assert_eq!(open("f/7fff/head", &file), Ok(head));
    for index in 0..file.len() {
        let mut flipped = file.clone();
        flipped[index] ^= 1 << (index % 8);
        assert!(
            open("f/7fff/head", &flipped).is_err() && open("f/7fff/head", &file[..index]).is_err()
        );
    }
    assert_eq!(
        open("g/7fff/head", &file),
        Err("it was written as f/7fff/head".into())
    );
}

/// Files that a node has kept have to open after an upgrade, and collectors and nodes are upgraded
/// at different times.
#[test]
fn format_1_is_still_read() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    let keys = PublicKeys::read(&directory.join("public.pem")).unwrap();
    let (mut files, names) = (
        Directory(&directory, keys, Vec::new()),
        FileNames::new("default", 0x7fff),
    );
    let (sgid, dgid) = (gid(0x0200_0000_0000_0201), gid(0x0002_c903_0000_0101));
    let replica = Replica::fetch(
        None,
        files.get(&names.head()).unwrap(),
        &[sgid],
        &names,
        &mut files,
    )
    .unwrap();
    let hints = Hints {
        pkey: Some(0xffff),
        service_id: Some(0x0106_0016),
        ..Hints::default()
    };
    let path = replica.snapshot.path(sgid, dgid, &hints).unwrap();
    assert_eq!((path.sl, path.mtu, path.packet_life), (8, 4, 12));
    assert_eq!(
        replica.snapshot.host(dgid).unwrap().1.description,
        "node16 mlx5_0"
    );
    assert!(files.2.iter().any(|name| name.ends_with(".delta")));
}
