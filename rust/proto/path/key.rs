// SPDX-License-Identifier: GPL-2.0

//! The keys of cache entries and of fetches.
//!
//! A key holds every input that can change an answer, and no other. So two queries share an entry
//! or a fetch exactly when they would get the same answer.

use crate::proto::gid::Gid;
use zerocopy_derive::{Immutable, IntoBytes};

/// The bits of a P_Key that name its partition.
pub const PARTITION: u16 = 0x7fff;

/// The parts of a query by which an SA with a QoS policy may choose a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// The service ID, in host order.
    pub service_id: Option<u64>,
    /// The QoS class, which has 12 bits.
    pub qos_class: Option<u16>,
    /// The traffic class.
    pub traffic_class: Option<u8>,
}

impl Hints {
    /// The highest QoS class.
    pub const QOS_CLASS_MAX: u16 = 0xfff;

    /// Whether no hint is given.
    pub fn is_empty(&self) -> bool {
        self.service_id.is_none() && self.qos_class.is_none() && self.traffic_class.is_none()
    }
}

/// What a key stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Immutable, IntoBytes)]
#[repr(u16)]
pub enum Kind {
    /// An InfiniBand path.
    Path,
    /// Every path from one GID in one partition.
    Table,
    /// An SA request whose components no key can express. It is never shared or cached.
    Verbatim,
    /// One of the addresses or GIDs that a name stands for.
    Name,
    /// The route or the path to an IP address.
    Address,
    /// The GID that the resolver has for an IP address.
    Mapping,
    /// A check with a path's destination that the path still leads there: see
    /// [`confirm`](super::confirm). It is never cached.
    Confirmation,
    /// Another port of the peer that was last found at an address. The message service stores these
    /// entries, and they are never fetched.
    PeerPort,
}

/// The namespace of a query for a name or an address, and the source that the query insists on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// The cookie of the network namespace.
    pub net: u64,
    /// The device's serial number, or 0 for any.
    pub device: u32,
    /// The port's number on the device, or 0 for any.
    pub port: u32,
    /// The P_Key, or 0 for any.
    pub pkey: u16,
    /// The interface of a link-local address, or 0.
    pub ifindex: u32,
}

const HAS_SERVICE_ID: u8 = 1;
const HAS_QOS_CLASS: u8 = 2;
const HAS_TRAFFIC_CLASS: u8 = 4;
const REVERSIBLE: u8 = 8;

/// The key of a cache entry or a fetch.
///
/// It is 56 bytes with no padding, so that it can be hashed and compared as seven words. To fit
/// that size, the private fields mean different things in a key for the SA (see [`Key::sa_port`])
/// and in a key with a [`Scope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Immutable, IntoBytes)]
#[repr(C)]
pub struct Key {
    /// The destination, or the first half of a name's digest.
    pub dest: Gid,
    /// The source, or the second half of a name's digest.
    pub source: Gid,
    /// For the SA, the service ID or the number of a verbatim query. Otherwise [`Scope::net`].
    tag: u64,
    /// For the SA, 0. Otherwise [`Scope::device`].
    device: u32,
    /// For the SA, the port's serial number. Otherwise [`Scope::ifindex`].
    port: u32,
    /// The P_Key, or 0 for any.
    pub pkey: u16,
    /// For the SA, the QoS class. Otherwise [`Scope::port`].
    qos_class: u16,
    /// What the key stands for.
    pub kind: Kind,
    /// For the SA, the traffic class. For a name, the index among the name's addresses.
    traffic_class: u8,
    /// Which hints are set, and [`REVERSIBLE`].
    flags: u8,
}

impl Key {
    /// The key of the path from `sgid` to `dgid`, on the port with the serial number `port`.
    pub fn path(port: u32, sgid: Gid, dgid: Gid, pkey: u16) -> Self {
        Self {
            dest: dgid,
            source: sgid,
            tag: 0,
            device: 0,
            port,
            pkey,
            qos_class: 0,
            kind: Kind::Path,
            traffic_class: 0,
            flags: 0,
        }
    }

    /// The key of a [`Kind::Table`].
    pub fn table(port: u32, sgid: Gid, pkey: u16) -> Self {
        Self {
            kind: Kind::Table,
            ..Self::path(port, sgid, Gid::ZERO, pkey)
        }
    }

    /// The key of a [`Kind::Verbatim`] query. `number` must be unique, so that no fetch is shared.
    pub fn verbatim(port: u32, number: u64) -> Self {
        Self {
            kind: Kind::Verbatim,
            tag: number,
            ..Self::path(port, Gid::ZERO, Gid::ZERO, 0)
        }
    }

    /// The key of a name, an address, a mapping or a peer's port.
    pub fn scoped(kind: Kind, dest: Gid, source: Gid, scope: Scope) -> Self {
        Self {
            kind,
            tag: scope.net,
            device: scope.device,
            qos_class: scope.port.try_into().unwrap_or(u16::MAX),
            ..Self::path(scope.ifindex, source, dest, scope.pkey)
        }
    }

    /// The key of this name's address at `position`. The name's own key is that of its first
    /// address.
    pub fn nth(mut self, position: u8) -> Self {
        self.traffic_class = position;
        self
    }

    /// This path's key with `hints` added, for an SA that has a QoS policy.
    pub fn with_hints(self, hints: &Hints) -> Self {
        Self {
            tag: hints.service_id.unwrap_or(0),
            qos_class: hints.qos_class.unwrap_or(0),
            traffic_class: hints.traffic_class.unwrap_or(0),
            flags: self.flags
                | hints.service_id.map_or(0, |_| HAS_SERVICE_ID)
                | hints.qos_class.map_or(0, |_| HAS_QOS_CLASS)
                | hints.traffic_class.map_or(0, |_| HAS_TRAFFIC_CLASS),
            ..self
        }
    }

    /// The key that asks explicitly for a reversible path. It is used if the SA's answer for the
    /// plain key was not reversible.
    pub fn reversible(mut self) -> Self {
        self.flags |= REVERSIBLE;
        self
    }

    /// The key of this path's confirmation.
    pub fn confirmation(mut self) -> Self {
        self.kind = Kind::Confirmation;
        self
    }

    /// The key of the path that this confirmation is about.
    pub fn to_confirm(mut self) -> Self {
        self.kind = Kind::Path;
        self
    }

    /// Whether the key came from [`Self::reversible`].
    pub fn is_reversible(&self) -> bool {
        self.flags & REVERSIBLE != 0
    }

    /// The key of the table that would hold this path. `None` if the key has hints, insists on a
    /// reversible path or has no P_Key, because no table answers such a query.
    pub fn containing_table(&self) -> Option<Self> {
        (self.kind == Kind::Path && self.flags == 0 && self.pkey != 0)
            .then(|| Self::table(self.port, self.source, self.pkey))
    }

    /// The hints that [`Self::with_hints`] has added.
    pub fn hints(&self) -> Hints {
        let has = |flag| self.flags & flag != 0;
        Hints {
            service_id: has(HAS_SERVICE_ID).then_some(self.tag),
            qos_class: has(HAS_QOS_CLASS).then_some(self.qos_class),
            traffic_class: has(HAS_TRAFFIC_CLASS).then_some(self.traffic_class),
        }
    }

    /// The serial number of the InfiniBand port whose SA client fetches this key. `None` for a key
    /// with a [`Scope`].
    pub fn sa_port(&self) -> Option<u32> {
        use Kind::*;
        matches!(self.kind, Path | Table | Verbatim | Confirmation).then_some(self.port)
    }

    /// The scope of a key from [`Self::scoped`].
    pub fn scope(&self) -> Option<Scope> {
        self.sa_port().is_none().then_some(Scope {
            net: self.tag,
            device: self.device,
            port: self.qos_class.into(),
            pkey: self.pkey,
            ifindex: self.port,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hint_of_zero_is_not_a_missing_one() {
        let plain = Key::path(1, Gid([1; 16]), Gid([2; 16]), 0xffff);
        let hints = Hints {
            qos_class: Some(0),
            ..Hints::default()
        };
        assert_eq!(plain.with_hints(&Hints::default()), plain);
        assert_ne!(plain.with_hints(&hints), plain);
        assert_eq!(plain.with_hints(&hints).reversible().hints(), hints);
    }
}
