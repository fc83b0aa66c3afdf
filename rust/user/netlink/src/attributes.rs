// SPDX-License-Identifier: GPL-2.0

//! Netlink attributes as Rust values.

use std::net::IpAddr;

use netlink_packet_core::{DefaultNla, Nla, NlasIterator};

use crate::{Error, Gid, PathRecord, Result};

/// A value that an attribute can hold.
pub trait Payload: Sized {
    fn encode(&self) -> Vec<u8>;
    fn decode(bytes: &[u8]) -> Option<Self>;
}

macro_rules! integer_payloads {
    ($($integer:ty),*) => {$(
        impl Payload for $integer {
            fn encode(&self) -> Vec<u8> {
                self.to_ne_bytes().into()
            }

            fn decode(bytes: &[u8]) -> Option<Self> {
                bytes.try_into().ok().map(Self::from_ne_bytes)
            }
        }
    )*};
}

integer_payloads!(u8, u16, u32);

impl Payload for u64 {
    fn encode(&self) -> Vec<u8> {
        self.to_ne_bytes().into()
    }

    /// Also reads the spec's `uint`, which is as short as its value allows.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let wide = bytes.try_into().ok().map(Self::from_ne_bytes);
        wide.or_else(|| u32::decode(bytes).map(Self::from))
    }
}

impl Payload for String {
    fn encode(&self) -> Vec<u8> {
        [self.as_bytes(), &[0]].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let text = bytes.split(|&byte| byte == 0).next()?;
        Some(Self::from_utf8_lossy(text).into_owned())
    }
}

impl Payload for Vec<u8> {
    fn encode(&self) -> Vec<u8> {
        self.clone()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Some(bytes.into())
    }
}

impl Payload for IpAddr {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::V4(address) => address.octets().into(),
            Self::V6(address) => address.octets().into(),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let v4 = <[u8; 4]>::try_from(bytes).map(Self::from);
        v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(Self::from))
            .ok()
    }
}

impl Payload for Gid {
    fn encode(&self) -> Vec<u8> {
        self.0.into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }
}

impl Payload for PathRecord {
    fn encode(&self) -> Vec<u8> {
        self.to_bytes().into()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self::from_bytes)
    }
}

/// The attributes of a message, to send or as received.
#[derive(Clone, Debug, Default)]
pub struct Attributes(pub(crate) Vec<DefaultNla>);

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let attributes = NlasIterator::new(bytes).map_err(Error::malformed)?;
        let owned = attributes.map(|nla| DefaultNla::new(nla.kind_bare(), nla.value().into()));
        Ok(Self(owned.collect()))
    }

    pub fn put(mut self, kind: u16, value: &impl Payload) -> Self {
        self.0.push(DefaultNla::new(kind, value.encode()));
        self
    }

    /// Adds the attribute if there is a value.
    pub fn put_some(self, kind: u16, value: &Option<impl Payload>) -> Self {
        match value {
            Some(value) => self.put(kind, value),
            None => self,
        }
    }

    /// Adds a `multi-attr` attribute, once for each value.
    pub fn put_all(self, kind: u16, values: &[impl Payload]) -> Self {
        values.iter().fold(self, |all, value| all.put(kind, value))
    }

    pub fn put_flag(self, kind: u16, set: bool) -> Self {
        self.put_some(kind, &set.then(Vec::new))
    }

    fn values(&self, kind: u16) -> impl Iterator<Item = &[u8]> {
        let of_kind = self.0.iter().filter(move |nla| nla.kind() == kind);
        of_kind.map(DefaultNla::value)
    }

    /// The first attribute of this kind, if there is one.
    pub fn get<T: Payload>(&self, kind: u16) -> Result<Option<T>> {
        let first = self.values(kind).next();
        first.map(|bytes| decode(kind, bytes)).transpose()
    }

    pub fn get_or_default<T: Payload + Default>(&self, kind: u16) -> Result<T> {
        Ok(self.get(kind)?.unwrap_or_default())
    }

    pub fn require<T: Payload>(&self, kind: u16) -> Result<T> {
        self.get(kind)?
            .ok_or_else(|| Error::malformed(format_args!("attribute {kind} is missing")))
    }

    /// All values of a `multi-attr` attribute.
    pub fn all<T: Payload>(&self, kind: u16) -> Result<Vec<T>> {
        self.values(kind).map(|bytes| decode(kind, bytes)).collect()
    }

    /// The contents of each nested attribute of this kind.
    pub fn nests(&self, kind: u16) -> Result<Vec<Self>> {
        self.values(kind).map(Self::parse).collect()
    }

    /// The members of an indexed array, whose kinds are their indices.
    pub(crate) fn members(&self) -> Result<Vec<Self>> {
        self.0.iter().map(|nla| Self::parse(nla.value())).collect()
    }

    pub fn flag(&self, kind: u16) -> bool {
        self.values(kind).next().is_some()
    }
}

fn decode<T: Payload>(kind: u16, bytes: &[u8]) -> Result<T> {
    let length = bytes.len();
    T::decode(bytes)
        .ok_or_else(|| Error::malformed(format_args!("attribute {kind} has {length} bytes")))
}
