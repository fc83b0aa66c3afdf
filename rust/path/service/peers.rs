// SPDX-License-Identifier: GPL-2.0

//! What the message service asks about peers besides paths: a name's addresses, and the other ports
//! of a peer that has gone.
//!
//! The ports of such a peer are kept in the cache as a ring of entries, each of which leads to the
//! next. So they have the cache's lifetime and limits, go with their namespace, and outlast the
//! node that has found them.

use super::Service;
use crate::{
    os::net::NetId,
    path::{
        cache::{Entry, Value, Walk},
        location::{PeerLocation, RememberedPorts},
        query::{Path, Query, Source},
    },
    proto::path::{
        dest::{Dest, ADDRESSES_MAX},
        expiry::EntryState,
        key::{Key, Kind, Scope},
    },
    rdma::Gid,
};
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

fn port_key(net: NetId, address: Gid, ifindex: u32) -> Key {
    let scope = Scope {
        net: net.0,
        ifindex,
        ..Scope::default()
    };
    Key::scoped(Kind::PeerPort, address, Gid::ZERO, scope)
}

impl Service {
    /// The first address of the name in `query`, and the number of its addresses, if the name is
    /// cached.
    pub(crate) fn addresses_of_name(&self, query: &Query) -> Option<(Dest, u8)> {
        let guard = rcu::read_lock();
        let entry = Walk::new(self.cache(), &guard, None).name_entry(query)?;
        let first = match entry.value {
            Value::Address(address) => Dest::Ip(address.to_ip()),
            Value::Gid(mapping) => Dest::Gid(mapping.dgid),
            _ => return None,
        };
        Some((first, entry.other_addresses + 1))
    }

    /// The first address of the name in `query`, if the name is cached and that is an IP address.
    pub(crate) fn ip_address_of_name(&self, query: &Query) -> Option<Gid> {
        match self.addresses_of_name(query)? {
            (Dest::Ip(address), _) => Some(address.into()),
            _ => None,
        }
    }

    /// The cached path to the address with this `index` among those of the name in `query`.
    pub(crate) fn path_to_nth_address(&self, query: &Query, index: u8) -> Option<Path> {
        let guard = rcu::read_lock();
        let walk = Walk::new(self.cache(), &guard, None);
        let hit = walk.path(&walk.choose_address(query, index).ok()?).ok()?;
        Some(hit.path(&query.hints))
    }

    /// Remembers that one node was at all of `locations`, which must be distinct. That lasts as
    /// long as the entry for a table: seven eighths of `path_ttl_ms`.
    pub(crate) fn remember_ports(
        self: &Arc<Self>,
        net: NetId,
        node: u64,
        locations: &[PeerLocation],
    ) {
        let locations = locations.get(..ADDRESSES_MAX).unwrap_or(locations);
        let netns = self.view().netns(net).cloned();
        let Some(netns) = netns.filter(|_| locations.len() > 1) else {
            return;
        };
        // The ring is of use only while it is whole, so all its entries are copies of this one.
        let entry = Entry::new(Value::Table(0), Source::Cache, self.cache().stamp());
        for (location, &next) in locations.iter().zip(locations.iter().cycle().skip(1)) {
            let key = port_key(net, location.address, location.zone);
            let value = Value::PeerPort { node, next };
            // Without the entry, the peer can only be dialled where a client says.
            let _ = self.cache().install(&key, Entry { value, ..entry });
        }
        self.with_engine(|engine, _| engine.pending.refresher.plan_sweep(&netns.store));
    }

    /// The peer that was found at `dest` is there no more.
    pub(crate) fn forget_ports(&self, net: NetId, dest: &Dest) {
        if let Some((netns, address)) = self.view().netns(net).zip(dest.address()) {
            let key = port_key(net, address, dest.zone());
            netns.store.with(|entries| entries.remove(&key));
        }
    }

    /// One step round a ring: the node's ID, and the location of its next port.
    fn next_port(&self, key: &Key) -> Option<(u64, PeerLocation)> {
        let (cache, guard) = (self.cache(), rcu::read_lock());
        let entry = cache.with_node(key, |node| node.value)?;
        let state = cache.state(cache.view_rcu(&guard), key, &entry);
        match (entry.value, state) {
            (Value::PeerPort { node, next }, EntryState::Fresh) => Some((node, next)),
            _ => None,
        }
    }

    /// What [`Self::remember_ports`] was told about the peer at `dest`, if all of it is still
    /// cached.
    pub(crate) fn remembered_ports(&self, net: NetId, dest: &Dest) -> Option<RememberedPorts> {
        let first = port_key(net, dest.address()?, dest.zone());
        let (node, mut location) = self.next_port(&first)?;
        let mut others = KVec::new();
        for _ in 0..ADDRESSES_MAX {
            let key = port_key(net, location.address, location.zone);
            if key == first {
                return Some(RememberedPorts {
                    node,
                    location,
                    others,
                });
            }
            others.push(location, GFP_KERNEL).ok()?;
            (_, location) = self.next_port(&key).filter(|(owner, _)| *owner == node)?;
        }
        None
    }
}
