// SPDX-License-Identifier: GPL-2.0

//! The cache's keys: every input that can change an answer, and no other.

use crate::proto::gid::Gid;
use zerocopy_derive::{Immutable, IntoBytes};

/// The bits of a P_Key that name its partition.
pub const PARTITION: u16 = 0x7fff;

/// What an SA with a QoS policy may choose a path by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// In host order.
    pub service_id: Option<u64>,
    /// 12 bits.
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
    /// A question to the SA that no key expresses. It is never merged or cached.
    Verbatim,
    /// What a name stands for.
    Name,
    /// The way to an IP address.
    Address,
    /// The GID that the resolver has for an IP address.
    Mapping,
    /// Whether a path still leads to its destination, which is asked. It is never cached.
    Confirmation,
    /// The next port of the peer that was last found at an address. Nobody is asked for it.
    PeerPort,
}

/// Where a question about a name or an address was asked, and how it was narrowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// The network namespace.
    pub net: u64,
    /// The device's serial number, or 0.
    pub device: u32,
    /// The port's number, or 0.
    pub port: u32,
    /// The P_Key, or 0.
    pub pkey: u16,
    /// The interface of a link-local address, or 0.
    pub ifindex: u32,
}

const HAS_SERVICE_ID: u8 = 1;
const HAS_QOS_CLASS: u8 = 2;
const HAS_TRAFFIC_CLASS: u8 = 4;
const REVERSIBLE: u8 = 8;

/// A key. It has no padding, so it can be hashed and compared as words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Immutable, IntoBytes)]
#[repr(C)]
pub struct Key {
    /// The destination, or the first half of a name's digest.
    pub dest: Gid,
    /// The source, or the second half of a name's digest.
    pub source: Gid,
    /// The service ID, the namespace, or the number of a verbatim question.
    tag: u64,
    device: u32,
    /// The port's serial number in a question to the SA, and otherwise the interface.
    port: u32,
    /// The P_Key, or 0 for any.
    pub pkey: u16,
    /// The QoS class in a question to the SA, and otherwise the port's number.
    qos_class: u16,
    /// What it stands for.
    pub kind: Kind,
    /// For a name, the position among its addresses instead.
    traffic_class: u8,
    flags: u8,
}

impl Key {
    /// The path from `sgid`, on the port with the serial number `port`.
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

    /// See [`Kind::Table`].
    pub fn table(port: u32, sgid: Gid, pkey: u16) -> Self {
        Self {
            kind: Kind::Table,
            ..Self::path(port, sgid, Gid::ZERO, pkey)
        }
    }

    /// See [`Kind::Verbatim`].
    pub fn verbatim(port: u32, number: u64) -> Self {
        Self {
            kind: Kind::Verbatim,
            tag: number,
            ..Self::path(port, Gid::ZERO, Gid::ZERO, 0)
        }
    }

    /// A name, an address or a mapping.
    pub fn scoped(kind: Kind, dest: Gid, source: Gid, scope: Scope) -> Self {
        Self {
            kind,
            tag: scope.net,
            device: scope.device,
            qos_class: scope.port.try_into().unwrap_or(u16::MAX),
            ..Self::path(scope.ifindex, source, dest, scope.pkey)
        }
    }

    /// The same name's address at this position. The name's own key is that of its first.
    pub fn nth(self, position: u8) -> Self {
        Self {
            traffic_class: position,
            ..self
        }
    }

    /// The same path, as a QoS policy would choose it.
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

    /// The same path, for an SA whose plain answer was not reversible.
    pub fn reversible(self) -> Self {
        Self {
            flags: self.flags | REVERSIBLE,
            ..self
        }
    }

    /// The confirmation of this path.
    pub fn confirmation(self) -> Self {
        Self {
            kind: Kind::Confirmation,
            ..self
        }
    }

    /// The path that this confirmation is about.
    pub fn to_confirm(self) -> Self {
        Self {
            kind: Kind::Path,
            ..self
        }
    }

    /// Whether it came from [`Self::reversible`].
    pub fn is_reversible(&self) -> bool {
        self.flags & REVERSIBLE != 0
    }

    /// The key of the table that has this path, if a table can. No table has a path with hints.
    pub fn containing_table(&self) -> Option<Self> {
        (self.kind == Kind::Path && self.flags == 0 && self.pkey != 0)
            .then(|| Self::table(self.port, self.source, self.pkey))
    }

    /// The hints that are part of it.
    pub fn hints(&self) -> Hints {
        let has = |flag| self.flags & flag != 0;
        Hints {
            service_id: has(HAS_SERVICE_ID).then_some(self.tag),
            qos_class: has(HAS_QOS_CLASS).then_some(self.qos_class),
            traffic_class: has(HAS_TRAFFIC_CLASS).then_some(self.traffic_class),
        }
    }

    /// The serial number of the InfiniBand port that it is a question for.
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
