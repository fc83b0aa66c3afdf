// SPDX-License-Identifier: GPL-2.0

//! The messages of RDMA_NL_LS, by which the RDMA core asks a local service before it asks the SA.
//!
//! The constants are those of `<uapi/rdma/rdma_netlink.h>`. They are repeated here because this
//! file is also built on the host, with no bindings.

use super::{key::Hints, sa::PackedRecord};
use crate::proto::{attributes::Attributes, gid::Gid};
use core::net::IpAddr;

// The netlink message types, and then the flags.
const RESOLVE: u16 = 0x1000;
const IP_RESOLVE: u16 = 0x1002;
const REQUEST: u16 = 0x0001;
const ERROR: u16 = 0x0100;

/// The size of `struct nlmsghdr`.
const HEADER_LEN: usize = 16;
// `RDMA_NLA_F_MANDATORY`, a flag in an attribute's type, and then the `LS_NLA_TYPE_*` values.
const MANDATORY: u16 = 0x2000;
const PATH_RECORD: u16 = 1;
const SERVICE_ID: u16 = 3;
const DGID: u16 = 4;
const SGID: u16 = 5;
const TRAFFIC_CLASS: u16 = 6;
const PKEY: u16 = 7;
const QOS_CLASS: u16 = 8;
const IPV4: u16 = 9;
const IPV6: u16 = 10;

/// A path query that a stock ULP has made through ib_sa.
#[derive(Debug, PartialEq, Eq)]
pub struct PathQuery<'a> {
    /// The device's name.
    pub device: &'a [u8],
    /// The port's number on the device.
    pub port: u8,
    /// The source GID.
    pub sgid: Gid,
    /// The destination GID.
    pub dgid: Gid,
    /// The P_Key, or 0 for any.
    pub pkey: u16,
    /// The inputs to the SA's QoS policy.
    pub hints: Hints,
    /// Whether the path must be reversible.
    pub reversible: bool,
}

/// A request of the RDMA core's to the local service.
#[derive(Debug, PartialEq, Eq)]
pub enum LsRequest<'a> {
    /// A path.
    Path(PathQuery<'a>),
    /// A path, by a query that only the SA can answer.
    Unsupported,
    /// The GID of an address beyond an InfiniBand router.
    Address(IpAddr),
}

impl<'a> LsRequest<'a> {
    /// Parses a netlink message into its sequence number and its request. `None` if the message is
    /// malformed or is not a request.
    pub fn parse(message: &'a [u8]) -> Option<(u32, Self)> {
        let u32_at = |at: usize| Some(u32::from_ne_bytes(*message.get(at..)?.first_chunk()?));
        let u16_at = |at: usize| Some(u16::from_ne_bytes(*message.get(at..)?.first_chunk()?));
        let body = message.get(HEADER_LEN..u32_at(0)? as usize)?;
        let request = match (u16_at(4)?, u16_at(6)? & REQUEST) {
            (RESOLVE, REQUEST) => Self::path(body).map_or(Self::Unsupported, Self::Path),
            (IP_RESOLVE, REQUEST) => {
                // The attributes come after a `struct rdma_ls_ip_resolve_header`.
                let attributes = Attributes(body.get(4..)?);
                let v4 = attributes.value::<[u8; 4]>(MANDATORY | IPV4);
                let v6 = attributes.value::<[u8; 16]>(MANDATORY | IPV6);
                Self::Address(v4.map(IpAddr::from).or(v6.map(IpAddr::from))?)
            }
            _ => return None,
        };
        Some((u32_at(8)?, request))
    }

    /// Parses a `struct rdma_ls_resolve_header` and its attributes. `None` if the query lacks a
    /// GID, has a P_Key of 0, or has a mandatory attribute that is not known.
    fn path(body: &'a [u8]) -> Option<PathQuery<'a>> {
        const ALL_DIRECTIONS: u8 = 0;
        let (name, rest) = body.split_first_chunk::<64>()?;
        let (&[port, usage, ..], rest) = rest.split_first_chunk::<4>()?;
        let attributes = Attributes(rest);
        let known = MANDATORY | SERVICE_ID..=MANDATORY | QOS_CLASS;
        let pkey = attributes.value(MANDATORY | PKEY);
        let unknown = |(kind, _)| kind & MANDATORY != 0 && !known.contains(&kind);
        if pkey == Some(0) || { attributes }.any(unknown) {
            return None;
        }
        let sgid = attributes.value(MANDATORY | SGID);
        Some(PathQuery {
            device: name.split(|&byte| byte == 0).next()?,
            port,
            sgid: sgid.filter(|sgid| *sgid != Gid::ZERO)?,
            dgid: attributes.value(MANDATORY | DGID)?,
            pkey: pkey.unwrap_or(0),
            hints: Hints {
                service_id: attributes.value(MANDATORY | SERVICE_ID),
                qos_class: attributes.value(MANDATORY | QOS_CLASS),
                traffic_class: attributes.value(MANDATORY | TRAFFIC_CLASS),
            },
            reversible: usage == ALL_DIRECTIONS,
        })
    }
}

/// An answer to a [`LsRequest`].
pub struct LsReply {
    len: usize,
    bytes: [u8; 96],
}

impl LsReply {
    /// Builds a message with one attribute, whose payload is `parts` joined, or with no attribute
    /// if `parts` is empty.
    fn new(kind: u16, flags: u16, sequence: u32, attribute: u16, parts: &[&[u8]]) -> Self {
        let mut this = Self {
            len: 0,
            bytes: [0; 96],
        };
        let payload: usize = parts.iter().map(|part| part.len()).sum();
        let attribute_len = if parts.is_empty() { 0 } else { 4 + payload };
        this.push(&((HEADER_LEN + attribute_len) as u32).to_ne_bytes());
        this.push(&kind.to_ne_bytes());
        this.push(&flags.to_ne_bytes());
        this.push(&sequence.to_ne_bytes());
        this.push(&[0; 4]);
        if !parts.is_empty() {
            this.push(&(attribute_len as u16).to_ne_bytes());
            this.push(&attribute.to_ne_bytes());
            parts.iter().for_each(|part| this.push(part));
        }
        this
    }

    fn push(&mut self, part: &[u8]) {
        self.bytes[self.len..][..part.len()].copy_from_slice(part);
        self.len += part.len();
    }

    /// The reply that gives ib_sa a path.
    pub fn path(sequence: u32, record: &PackedRecord) -> Self {
        /// `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL`, which satisfies every query.
        const PATH_FLAGS: u32 = 0x2b;
        // A `struct ib_path_rec_data`.
        let parts = [&PATH_FLAGS.to_ne_bytes(), &[0; 4], &record[..]];
        Self::new(RESOLVE, 0, sequence, PATH_RECORD, &parts)
    }

    /// The reply that makes ib_sa ask the SA itself, without waiting for its timeout.
    pub fn hand_back(sequence: u32) -> Self {
        Self::new(RESOLVE, ERROR, sequence, 0, &[])
    }

    /// The reply that gives the GID of an address.
    pub fn address(sequence: u32, gid: &Gid) -> Self {
        Self::new(IP_RESOLVE, 0, sequence, DGID, &[&gid.0])
    }

    /// The netlink message.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(attributes: &[(u16, &[u8])]) -> Vec<u8> {
        let mut bytes = vec![0; HEADER_LEN + 68];
        bytes[4..6].copy_from_slice(&RESOLVE.to_ne_bytes());
        bytes[6..8].copy_from_slice(&REQUEST.to_ne_bytes());
        bytes[HEADER_LEN..][..3].copy_from_slice(b"ib0");
        for (kind, payload) in attributes {
            bytes.extend((4 + payload.len() as u16).to_ne_bytes());
            bytes.extend((MANDATORY | kind).to_ne_bytes());
            bytes.extend(*payload);
            bytes.resize(bytes.len().next_multiple_of(4), 0);
        }
        let len = bytes.len() as u32;
        bytes[..4].copy_from_slice(&len.to_ne_bytes());
        bytes
    }

    #[test]
    fn what_the_key_cannot_express_is_left_to_the_sa() {
        let (from, to) = ((SGID, &[1; 16][..]), (DGID, &[2; 16][..]));
        let good = message(&[to, from, (TRAFFIC_CLASS, &[3])]);
        let Some((0, LsRequest::Path(query))) = LsRequest::parse(&good) else {
            panic!("not a path");
        };
        assert_eq!(
            (query.device, query.hints.traffic_class),
            (&b"ib0"[..], Some(3))
        );
        for odd in [
            &[to][..],
            &[to, from, (99, &[])],
            &[to, from, (PKEY, &[0; 2])],
        ] {
            assert_eq!(
                LsRequest::parse(&message(odd)),
                Some((0, LsRequest::Unsupported))
            );
        }
        assert!((0..good.len()).all(|len| LsRequest::parse(&good[..len]).is_none()));
    }
}
