// SPDX-License-Identifier: GPL-2.0

//! What a node takes from its mirrors, and what it refuses.

use std::fs;

use ferry_netlink::{Hints, PathRecord, Query};

use super::*;
use crate::{
    dispatch,
    setup::Setup,
    snapshot::{files::unix_ms, Head, Host, Publisher, Route, Selector, SigningKey, Table},
    testing::{gid, gids_of, infiniband, ConfigDir},
};

/// The public half of the key with the seed `[1; 32]`, as a mail program might have left it.
const PUBLIC_KEY: &str = "\u{feff}  -----BEGIN PUBLIC KEY-----\r
  MCowBQYDK2VwAyEAiojj3XQJ8ZX9UtstPLpdcspnCb8dlBIb83SIAbQPb1w= \r
  -----END PUBLIC KEY-----";

struct Bed {
    dir: ConfigDir,
    setup: Setup,
    port: Port,
}

/// Hosts 1 and 2, of which the second has `lid`.
fn snapshot(lid: u16) -> Snapshot {
    let mut snapshot = Snapshot {
        prefix: gid(0).prefix(),
        ..Snapshot::default()
    };
    for (slot, lid) in [(1, 1), (2, lid)] {
        let host = Host {
            guid: slot.into(),
            lid,
            description: format!("node{slot} mlx5_0"),
            ..Host::default()
        };
        Arc::make_mut(&mut snapshot.hosts).insert(slot, host);
    }
    let mut table = Table::new(&[0xffff]);
    table.set(
        Selector {
            pkey: 0xffff,
            profile: 0,
        },
        2,
        Some(Route::of(&PathRecord::default(), 0, 0)),
    );
    snapshot.tables.insert(0, Arc::new(table));
    snapshot
}

impl Bed {
    fn new(test: &str) -> Self {
        let dir = ConfigDir::new(test, &[("key.pem", PUBLIC_KEY)]);
        let port = Port {
            sm_lid: 9,
            ..infiniband("ib", 1)
        };
        Self {
            setup: Self::boot(&dir),
            dir,
            port,
        }
    }

    fn boot(dir: &ConfigDir) -> Setup {
        dir.setup("[[provider]]\ntype = 'snapshots'\nmirrors = ['a', 'b']\npublic-key = 'key.pem'\ncache-dir = 'cache'")
    }

    fn publisher(&self, mirror: &str, fabric: &str, seed: u8) -> Publisher {
        let key = Arc::new(SigningKey::from_seed(&[seed; 32]).unwrap());
        Publisher::new(
            self.dir.0.join(mirror),
            FileNames::new(fabric, 0x7fff),
            key,
            fastrand::u64(..),
        )
    }

    fn file(&self, mirror: &str, end: &str) -> PathBuf {
        let files = fs::read_dir(self.dir.0.join(mirror).join("default/7fff")).unwrap();
        files
            .flatten()
            .map(|file| file.path())
            .find(|path| path.to_string_lossy().ends_with(end))
            .unwrap()
    }

    /// Signs the mirror's head again, with other times.
    fn redate(&self, mirror: &str, change: impl Fn(&mut Head)) {
        let (key, name) = (
            SigningKey::from_seed(&[1; 32]).unwrap(),
            "default/7fff/head",
        );
        let file = self.file(mirror, "head");
        let mut head = key.public().open(name, &fs::read(&file).unwrap()).unwrap();
        change(&mut head);
        fs::write(file, key.seal(name, &head).unwrap()).unwrap();
    }

    /// Polls. Returns the LID that the node would get for host 2, and the problems.
    async fn poll(&self) -> (Option<u16>, String) {
        let ports = [self.port.clone()];
        let polled = self.setup.providers[0].provider.poll(&ports, None);
        let query = Query {
            hints: Hints {
                pkey: Some(0xffff),
                ..Hints::default()
            },
            ..Query::new(Destination::Gid(gid(2)))
        };
        let lid = match dispatch::answer(&self.setup.providers, &ports, &query, None).await {
            Ok(Answer {
                target: Target::Record(record),
                age: Some(_),
                ..
            }) => Some(record.dlid),
            _ => None,
        };
        (lid, polled.problems.join("\n"))
    }

    async fn assert_poll(&self, lid: Option<u16>, problem: &str) {
        let polled = self.poll().await;
        assert!(
            polled.0 == lid
                && polled.1.contains(problem)
                && polled.1.is_empty() == problem.is_empty(),
            "{polled:?}"
        );
    }
}

#[tokio::test]
async fn a_change_is_reported_for_its_destination_alone() {
    let bed = Bed::new("change");
    let mut publisher = bed.publisher("a", "default", 1);
    publisher.publish(&snapshot(2), unix_ms(), 9).unwrap();
    bed.assert_poll(Some(2), "").await;
    assert_eq!(gids_of("NODE2", &bed.setup, &[bed.port.clone()]).await, [2]);
    publisher.publish(&snapshot(7), unix_ms(), 9).unwrap();
    let changed = || {
        bed.setup.providers[0]
            .provider
            .poll(&[bed.port.clone()], None)
            .changed_paths
    };
    assert_eq!([changed(), changed()], [vec![gid(2)], vec![]]);
    bed.assert_poll(Some(7), "").await;
}

#[tokio::test]
async fn a_forged_snapshot_and_another_fabrics_are_refused() {
    let bed = Bed::new("forged");
    bed.publisher("a", "default", 2)
        .publish(&snapshot(2), unix_ms(), 9)
        .unwrap();
    bed.assert_poll(None, "is signed with another key").await;
    bed.publisher("b", "other", 1)
        .publish(&snapshot(2), unix_ms(), 9)
        .unwrap();
    fs::rename(bed.dir.0.join("b/other"), bed.dir.0.join("b/default")).unwrap();
    bed.assert_poll(None, "it was written as other/7fff/head")
        .await;
}

#[tokio::test]
async fn a_truncated_file_stops_the_answers_until_some_mirror_has_it_whole() {
    let mut bed = Bed::new("truncated");
    let mut publisher = bed.publisher("a", "default", 1);
    publisher.publish(&snapshot(2), unix_ms(), 9).unwrap();
    bed.assert_poll(Some(2), "").await;
    publisher.publish(&snapshot(7), unix_ms(), 9).unwrap();
    let delta = bed.file("a", ".delta");
    let whole = fs::read(&delta).unwrap();
    fs::write(&delta, &whole[..whole.len() - 1]).unwrap();
    bed.assert_poll(None, "a newer one cannot be fetched").await;
    let (head, newest) = (
        bed.file("a", "head"),
        fs::read(bed.file("a", "head")).unwrap(),
    );
    fs::remove_file(&head).unwrap();
    bed.setup = Bed::boot(&bed.dir);
    bed.assert_poll(None, "a newer one cannot be fetched").await;
    fs::write(head, newest).unwrap();
    let other = bed.dir.0.join("b/default/7fff");
    fs::create_dir_all(&other).unwrap();
    fs::write(other.join(delta.file_name().unwrap()), whole).unwrap();
    bed.assert_poll(Some(7), "").await;
}

#[tokio::test]
async fn a_version_that_cannot_be_written_leaves_no_file() {
    let bed = Bed::new("unwritten");
    let (mut publisher, directory) = (
        bed.publisher("a", "default", 1),
        bed.dir.0.join("a/default/7fff"),
    );
    fs::create_dir_all(directory.join("head")).unwrap();
    publisher.publish(&snapshot(2), unix_ms(), 9).unwrap_err();
    fs::remove_dir(directory.join("head")).unwrap();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    publisher.publish(&snapshot(2), unix_ms(), 9).unwrap();
    bed.assert_poll(Some(2), "").await;
}

#[tokio::test]
async fn a_snapshot_outlasts_a_reboot_and_so_does_the_refusal_of_a_replay() {
    let mut bed = Bed::new("replay");
    let mut publisher = bed.publisher("a", "default", 1);
    publisher.publish(&snapshot(2), unix_ms(), 9).unwrap();
    let (head, old) = (
        bed.file("a", "head"),
        fs::read(bed.file("a", "head")).unwrap(),
    );
    publisher.publish(&snapshot(7), unix_ms(), 9).unwrap();
    bed.assert_poll(Some(7), "").await;
    fs::write(head, old).unwrap();
    bed.assert_poll(Some(7), "it is older than a head that this node has had")
        .await;
    bed.setup = Bed::boot(&bed.dir);
    bed.assert_poll(Some(7), "it is older than a head that this node has had")
        .await;
}

#[tokio::test]
async fn a_snapshot_is_not_used_for_a_port_that_it_does_not_describe() {
    let mut bed = Bed::new("port");
    bed.publisher("a", "default", 1)
        .publish(&snapshot(2), unix_ms(), 9)
        .unwrap();
    let port = bed.port.clone();
    for (changed, problem) in [
        (
            Port {
                lid: 5,
                ..port.clone()
            },
            "another LID",
        ),
        (
            Port {
                sm_lid: 5,
                ..port.clone()
            },
            "another SM",
        ),
        (
            Port {
                pkeys: vec![0xffff, 0x7fff],
                ..port.clone()
            },
            "other P_Keys",
        ),
        (
            Port {
                gids: vec![Gid::new(1, 1)],
                ..port.clone()
            },
            "not in it",
        ),
    ] {
        bed.port = changed;
        bed.assert_poll(None, problem).await;
    }
    bed.port = port;
    bed.assert_poll(Some(2), "").await;
}

#[tokio::test]
async fn time_decides_between_collectors() {
    let bed = Bed::new("times");
    bed.publisher("a", "default", 1)
        .publish(&snapshot(2), 0, 9)
        .unwrap();
    bed.redate("a", |head| head.written += 3_600_000);
    bed.assert_poll(None, "from the future").await;
    bed.redate("a", |head| head.written -= 2 * 3_600_000);
    bed.assert_poll(None, "older than max-age-s").await;
    bed.redate("a", |head| {
        (head.as_of, head.written) = (unix_ms() - 60_000, unix_ms() - 60_000)
    });
    bed.assert_poll(Some(2), "its collector has stopped").await;
    bed.publisher("b", "default", 1)
        .publish(&snapshot(7), unix_ms(), 9)
        .unwrap();
    bed.assert_poll(Some(7), "").await;
}
