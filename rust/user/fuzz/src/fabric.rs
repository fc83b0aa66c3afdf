// SPDX-License-Identifier: GPL-2.0

//! What `ferryd` reads from the SA, and from a collector.

use std::{fmt::Debug, sync::Arc};

use ferry_netlink::{Gid, Hints, PathRecord};
use ferryd::{
    formats::node_records::Nodes,
    sa::{records::NodeRecord, Reply},
    snapshot::{
        codec::{Base, Content},
        Axis, Delta, Head, Host, Qos, Route, Selector, Snapshot, Table,
    },
};

pub fn node_records_sample() -> Vec<u8> {
    let mut reply = vec![0; 56 + 112];
    (reply[3], reply[45], reply[56 + 6], reply[56 + 31]) = (0x92, 14, 1, 9);
    reply[56 + 44..][..20].copy_from_slice(b"node1.example mlx5_0");
    reply
}

pub fn node_records(data: &[u8]) -> bool {
    let records: Vec<NodeRecord> = Reply::new(data.into())
        .and_then(|reply| reply.records())
        .unwrap_or_default();
    let nodes = Nodes::new(records.clone());
    assert_eq!([nodes.claims(""), nodes.claims("localhost")], [[], []]);
    let words = records
        .iter()
        .flat_map(|record| record.description.split([' ', '.']));
    let guids = Vec::from_iter(
        words
            .flat_map(|word| nodes.claims(word))
            .map(|claim| claim.port_guid),
    );
    assert!(guids.iter().all(|&guid| nodes.has_port(guid)));
    !guids.is_empty()
}

/// Separates the contents of a head, a base, a table and a delta. The signature is left out, since
/// no mutation would get past it.
const SEPARATOR: u8 = 0xa5;
const SELECTOR: Selector = Selector {
    pkey: 0xffff,
    profile: 0,
};

pub fn snapshot_sample() -> Vec<u8> {
    let host = |guid: u64| Host {
        guid,
        lid: guid as u16,
        class: 1,
        description: format!("n{guid} mlx5_0"),
        ..Host::default()
    };
    let route = |sl| {
        Some(Route::of(
            &PathRecord {
                sl,
                ..PathRecord::default()
            },
            0,
            0,
        ))
    };
    let mut snapshot = Snapshot::default();
    snapshot.coverage.qos =
        Qos::Declared([5..=9, 1..=1, 2..=3].map(|range| Axis::new(&[range]).unwrap()));
    let mut table = Table::new(&[0xffff]);
    for slot in 1..4 {
        Arc::make_mut(&mut snapshot.hosts).insert(slot, host(slot.into()));
        table.set(SELECTOR, slot, route(slot as u8 % 2));
    }
    let delta = Delta {
        left: vec![2],
        hosts: vec![(4, host(7))],
        cells: [(1, vec![(SELECTOR, 4, route(3))])].into(),
        ..Delta::default()
    };
    let head = Head {
        base: 1,
        version: 2,
        ..Head::default()
    };
    let base = Base {
        snapshot,
        written: vec![1],
    };
    [head.encode(), base.encode(), table.encode(), delta.encode()]
        .map(Result::unwrap)
        .join(&SEPARATOR)
}

/// What is accepted has to mean the same once it has been written again.
fn decode<T: Content + PartialEq + Debug>(bytes: Option<&[u8]>) -> Option<T> {
    let content = T::decode(bytes?).ok()?;
    assert_eq!(T::decode(&content.encode().unwrap()).unwrap(), content);
    Some(content)
}

pub fn snapshot(data: &[u8]) -> bool {
    let mut parts = data.split(|&byte| byte == SEPARATOR);
    let (head, base) = (decode::<Head>(parts.next()), decode::<Base>(parts.next()));
    let (table, delta) = (decode::<Table>(parts.next()), decode::<Delta>(parts.next()));
    let (
        Some(head),
        Some(Base {
            snapshot: mut old, ..
        }),
        Some(table),
        Some(delta),
    ) = (head, base, table, delta)
    else {
        return false;
    };
    assert!(head.version - head.base <= Head::DELTAS_MAX);
    old.tables.insert(1, Arc::new(table));
    let mut new = old.clone();
    delta.apply_to_hosts(&mut new.hosts);
    new.tables
        .values_mut()
        .for_each(|table| delta.apply_to_table(1, table));

    // A path has the ends that were asked for, and none changes without being reported.
    let gids = Vec::from_iter(
        new.hosts
            .iter()
            .take(8)
            .map(|(_, host)| Gid::new(new.prefix, host.guid)),
    );
    let hints = Hints {
        pkey: Some(SELECTOR.pkey),
        service_id: Some(4),
        ..Hints::default()
    };
    for &sgid in &gids {
        let changed = new.changed_since(&old, sgid);
        for &dgid in &gids {
            let path = new.path(sgid, dgid, &hints);
            assert!(path.is_none_or(|path| (path.sgid, path.dgid) == (sgid, dgid)));
            assert!(path == old.path(sgid, dgid, &hints) || changed.contains(&dgid));
        }
    }
    true
}
