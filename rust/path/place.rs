// SPDX-License-Identifier: GPL-2.0

//! Where peers have been found, and remembering the other ports of a peer that has gone.
//!
//! A peer's places are a ring of entries in the cache, each of which leads to the next. So they have
//! the cache's lifetime and limits, go with their namespace, and outlast the node that found them.

use super::{
    entry::{Entry, Finding},
    Dest, Path, Service, Source,
};
use crate::{
    os::net::NetId,
    proto::path::{
        dest::ADDRESSES_MAX,
        key::{Key, Kind, Scope},
        life::Age,
    },
    rdma::{Gid, PathRecord, Wire},
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

/// The far end of a path or a connection.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Place {
    /// An IP address, unless the port is reached by its InfiniBand GID alone.
    pub(crate) address: Gid,
    pub(crate) is_ip: bool,
    /// The interface of a link-local address, or 0.
    pub(crate) zone: u32,
    /// Where packets go first: a MAC address or a LID. On iWARP, zeros.
    link: [u8; 6],
}

impl Place {
    /// `ip` is the address with the interface by which it is reached.
    pub(crate) fn new(ip: Option<(Gid, u32)>, gid: Gid, record: Option<&PathRecord>) -> Self {
        let link = record.map(|record| {
            let [high, low] = record.dlid().to_be_bytes();
            record.dmac().unwrap_or([0, 0, 0, 0, high, low])
        });
        Self {
            address: ip.map_or(gid, |(ip, _)| ip),
            is_ip: ip.is_some(),
            zone: ip
                .filter(|(ip, _)| ip.is_link_local())
                .map_or(0, |(_, ifindex)| ifindex),
            link: link.unwrap_or_default(),
        }
    }

    pub(crate) fn of_path(path: &Path) -> Self {
        let (gid, record) = (path.record.dgid, Some(&path.record));
        match path.wire {
            Wire::InfiniBand => Self::new(path.ipoib, gid, record),
            Wire::Roce => Self::new(Some((gid, path.ifindex)), gid, record),
            Wire::Iwarp => Self::new(Some((gid, path.ifindex)), gid, None),
        }
    }

    /// How to dial it.
    pub(crate) fn dest(&self) -> Dest {
        match self.is_ip {
            true => Dest::ip(self.address, self.zone),
            false => Dest::Gid(self.address),
        }
    }
}

/// What is remembered of the peer that was last found at an address.
pub(crate) struct OtherPorts {
    pub(crate) node: u64,
    /// How it was found at that address.
    pub(crate) place: Place,
    pub(crate) others: KVec<Place>,
}

fn key_of(net: NetId, address: Gid, ifindex: u32) -> Key {
    Key::scoped(
        Kind::Sibling,
        address,
        Gid::ZERO,
        Scope {
            net: net.0,
            ifindex,
            ..Scope::default()
        },
    )
}

impl Service {
    /// Remembers for `path_ttl_ms` that one node was at all of `places`, which are distinct.
    pub(crate) fn remember_ports(self: &Arc<Self>, net: NetId, node: u64, places: &[Place]) {
        let places = places.get(..ADDRESSES_MAX).unwrap_or(places);
        let Some(realm) = self.view().realm(net).filter(|_| places.len() > 1).cloned() else {
            return;
        };
        let entry = Entry::new(Finding::Table(0), Source::Cache, self.stamp());
        for (place, &next) in places.iter().zip(places.iter().cycle().skip(1)) {
            let finding = Finding::Sibling { node, next };
            // Without the entry, the peer can only be dialled where a client says.
            let _ = self.install(
                &key_of(net, place.address, place.zone),
                Entry { finding, ..entry },
            );
        }
        self.with_engine(|engine| engine.plan_scan(&realm.store));
    }

    /// The peer that was found at `dest` is there no more.
    pub(crate) fn forget_ports(&self, net: NetId, dest: &Dest) {
        if let Some((realm, address)) = self.view().realm(net).zip(dest.address()) {
            realm
                .store
                .with(|entries| entries.remove(&key_of(net, address, dest.zone())));
        }
    }

    fn sibling_of(&self, key: &Key) -> Option<(u64, Place)> {
        let (readable, guard) = (&self.readable.0, rcu::read_lock());
        let entry = &readable.cache.get(key, &guard)?.value;
        match (
            entry.finding,
            readable.age(readable.view.read(&guard), key, entry),
        ) {
            (Finding::Sibling { node, next }, Age::Fresh) => Some((node, next)),
            _ => None,
        }
    }

    /// What [`Self::remember_ports`] was told about `dest`, if all of that is still there.
    pub(crate) fn other_ports(&self, net: NetId, dest: &Dest) -> Option<OtherPorts> {
        let first = key_of(net, dest.address()?, dest.zone());
        let ((node, mut place), mut others) = (self.sibling_of(&first)?, KVec::new());
        for _ in 0..ADDRESSES_MAX {
            let key = key_of(net, place.address, place.zone);
            if key == first {
                return Some(OtherPorts {
                    node,
                    place,
                    others,
                });
            }
            others.push(place, GFP_KERNEL).ok()?;
            (_, place) = self
                .sibling_of(&key)
                .filter(|(its_node, _)| *its_node == node)?;
        }
        None
    }
}
