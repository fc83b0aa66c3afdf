// SPDX-License-Identifier: GPL-2.0

//! Resolving, listing, flushing and warming paths.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
};

use nix::net::if_::{if_indextoname, if_nametoindex};
use serde::{Deserialize, Serialize};

use crate::{uapi::*, Attributes, Client, Errno, Error, Gid, PathRecord, Port, Result, Transport};

/// Where a path is to end.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Destination {
    /// A host name, or a [link-local address](Self::link_local) with its interface.
    Name(String),
    Address(IpAddr),
    Gid(Gid),
    Lid(u16),
}

impl Destination {
    /// The two parts of `ADDRESS%INTERFACE`.
    pub fn link_local(&self) -> Option<(Ipv6Addr, &str)> {
        let Self::Name(name) = self else {
            return None;
        };
        let (address, interface) = name.split_once('%')?;
        Some((address.parse().ok()?, interface))
    }

    /// Whether this is a name that only a resolver can resolve.
    pub fn is_host_name(&self) -> bool {
        matches!(self, Self::Name(_)) && self.link_local().is_none()
    }

    /// The destination's GID, or its IP address in the form of a GID.
    pub fn gid(&self) -> Option<Gid> {
        match self {
            Self::Gid(gid) => Some(*gid),
            Self::Address(address) => Some((*address).into()),
            _ => self.link_local().map(|(address, _)| Gid(address.octets())),
        }
    }

    /// Fails for a name that netlink cannot carry.
    pub(crate) fn check(&self) -> Result<()> {
        match self {
            Self::Name(name) if name.len() > FERRY_NAME_MAX || name.contains('\0') => {
                let limit = format!("a name has at most {FERRY_NAME_MAX} bytes, and no NUL");
                Err(Error::new(Errno::EINVAL, limit))
            }
            _ => Ok(()),
        }
    }

    /// Adds the destination to a netlink request, as the `path` attribute for its kind.
    pub(crate) fn encode(&self, request: Attributes) -> Attributes {
        match self {
            Self::Name(name) => request.put(FERRY_A_PATH_NAME, name),
            Self::Address(address) => request.put(FERRY_A_PATH_ADDRESS, address),
            Self::Gid(gid) => request.put(FERRY_A_PATH_DGID, gid),
            Self::Lid(lid) => request.put(FERRY_A_PATH_DLID, &u32::from(*lid)),
        }
    }

    /// The kernel gives ENODEV both for a missing interface and for a missing RDMA port. If the
    /// interface of a link-local destination is missing, this says so in the error.
    pub(crate) fn explain_missing_interface(&self, error: Error) -> Error {
        let exists = |interface: &str| {
            let is_index = |index| if_indextoname(index).is_ok_and(|name| !name.is_empty());
            if_nametoindex(interface).is_ok() || interface.parse().is_ok_and(is_index)
        };
        match self.link_local() {
            Some((_, interface)) if error.is(Errno::ENODEV) && !exists(interface) => {
                Error::new(Errno::ENODEV, format!("there is no interface {interface}"))
            }
            _ => error,
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
            Self::Gid(gid) => gid.fmt(formatter),
            Self::Lid(lid) => write!(formatter, "LID {lid}"),
        }
    }
}

/// Which local ports a request is about; by default, all.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Selection {
    pub device: Option<String>,
    pub port: Option<u32>,
}

impl Selection {
    pub fn includes(&self, port: &Port) -> bool {
        port.matches(self.device.as_deref(), self.port)
    }

    pub(crate) fn encode(&self) -> Attributes {
        Attributes::new()
            .put_some(FERRY_A_PATH_DEVICE, &self.device)
            .put_some(FERRY_A_PATH_PORT, &self.port)
    }
}

impl From<&Port> for Selection {
    fn from(port: &Port) -> Self {
        Self {
            device: Some(port.device.clone()),
            port: Some(port.number),
        }
    }
}

/// What, besides its ends, can change a path.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
pub struct Hints {
    pub pkey: Option<u16>,
    pub service_id: Option<u64>,
    pub qos_class: Option<u16>,
    pub traffic_class: Option<u8>,
}

/// Where the answer to a query may come from.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Freshness {
    /// From the cache, or else from the resolver or the fabric.
    #[default]
    Any,
    /// As `Any`, but the destination has to confirm a cached path.
    Confirmed,
    /// From the cache, or else EAGAIN.
    CacheOnly,
    /// From the fabric, whatever is cached or preloaded.
    Fresh,
}

/// A query to the path service. It is also the content of the kernel's question to a resolver.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Query {
    pub destination: Destination,
    pub from: Selection,
    pub sgid: Option<Gid>,
    pub hints: Hints,
    pub reversible: bool,
    pub freshness: Freshness,
    pub timeout_ms: Option<u32>,
}

impl Query {
    /// Asks for a path that a connection can use, from any port.
    pub fn new(destination: Destination) -> Self {
        Self {
            destination,
            from: Selection::default(),
            sgid: None,
            hints: Hints::default(),
            reversible: true,
            freshness: Freshness::Any,
            timeout_ms: None,
        }
    }

    fn encode(&self) -> Result<Attributes> {
        self.destination.check()?;
        let is = |freshness| self.freshness == freshness;
        let request = self.destination.encode(self.from.encode());
        Ok(request
            .put_some(FERRY_A_PATH_SGID, &self.sgid)
            .put_some(FERRY_A_PATH_PKEY, &self.hints.pkey)
            .put_some(FERRY_A_PATH_SERVICE_ID, &self.hints.service_id)
            .put_some(FERRY_A_PATH_QOS_CLASS, &self.hints.qos_class)
            .put_some(FERRY_A_PATH_TRAFFIC_CLASS, &self.hints.traffic_class)
            .put_flag(FERRY_A_PATH_REVERSIBLE, self.reversible)
            .put_flag(FERRY_A_PATH_CACHE_ONLY, is(Freshness::CacheOnly))
            .put_flag(FERRY_A_PATH_CONFIRMED, is(Freshness::Confirmed))
            .put_flag(FERRY_A_PATH_FRESH, is(Freshness::Fresh))
            .put_some(FERRY_A_PATH_TIMEOUT_MS, &self.timeout_ms))
    }

    /// Decodes the query in a question from the kernel.
    pub(crate) fn decode(question: &Attributes) -> Result<Self> {
        let destination = if let Some(name) = question.get(FERRY_A_PATH_NAME)? {
            Destination::Name(name)
        } else if let Some(address) = question.get(FERRY_A_PATH_ADDRESS)? {
            Destination::Address(address)
        } else {
            Destination::Gid(question.require(FERRY_A_PATH_DGID)?)
        };
        Ok(Self {
            from: Selection {
                device: question.get(FERRY_A_PATH_DEVICE)?,
                port: question.get(FERRY_A_PATH_PORT)?,
            },
            sgid: question.get(FERRY_A_PATH_SGID)?,
            hints: Hints {
                pkey: question.get(FERRY_A_PATH_PKEY)?,
                service_id: question.get(FERRY_A_PATH_SERVICE_ID)?,
                qos_class: question.get(FERRY_A_PATH_QOS_CLASS)?,
                traffic_class: question.get(FERRY_A_PATH_TRAFFIC_CLASS)?,
            },
            timeout_ms: question.get(FERRY_A_PATH_TIMEOUT_MS)?,
            ..Self::new(destination)
        })
    }

    /// Whether a path from this port could answer the query.
    pub fn allows(&self, port: &Port) -> bool {
        let is_member = |pkey| port.membership(pkey).is_some();
        self.from.includes(port)
            && self.sgid.is_none_or(|sgid| port.gids.contains(&sgid))
            && self.hints.pkey.is_none_or(is_member)
    }
}

/// A path, as the module reports it.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Path {
    pub device: String,
    pub port: u32,
    /// The transport, under its netlink name, which the JSON between `ferry` and `ferryd` also has.
    pub wire: Transport,
    /// One of `FERRY_SOURCE_*`.
    pub source: u32,
    /// The path may be out of date.
    pub stale: bool,
    pub record: PathRecord,
    /// The address that the destination's name stands for.
    pub address: Option<IpAddr>,
    pub dmac: Option<Vec<u8>>,
    pub ifindex: Option<u32>,
    pub expires_ms: Option<u32>,
}

impl Path {
    fn decode(path: &Attributes) -> Result<Self> {
        Ok(Self {
            device: path.require(FERRY_A_PATH_DEVICE)?,
            port: path.require(FERRY_A_PATH_PORT)?,
            wire: Transport::from_code(path.require(FERRY_A_PATH_WIRE)?)?,
            source: path.require(FERRY_A_PATH_SOURCE)?,
            stale: path.flag(FERRY_A_PATH_STALE),
            record: match path.get(FERRY_A_PATH_RECORD)? {
                Some(record) => record,
                None => record_from_fields(path)?,
            },
            address: path.get(FERRY_A_PATH_ADDRESS)?,
            dmac: path.get(FERRY_A_PATH_DMAC)?,
            ifindex: path.get(FERRY_A_PATH_IFINDEX)?,
            expires_ms: path.get(FERRY_A_PATH_EXPIRES_MS)?,
        })
    }

    pub fn source_name(&self) -> &'static str {
        label(FERRY_SOURCE_LABELS, self.source)
    }

    pub fn is_from(&self, port: &Port) -> bool {
        port.matches(Some(&self.device), Some(self.port))
    }
}

/// Builds a record from single attributes. RoCE and iWARP paths have only some of the fields.
fn record_from_fields(path: &Attributes) -> Result<PathRecord> {
    Ok(PathRecord {
        service_id: path.get_or_default(FERRY_A_PATH_SERVICE_ID)?,
        dgid: path.require(FERRY_A_PATH_DGID)?,
        sgid: path.require(FERRY_A_PATH_SGID)?,
        flow_label: path.get_or_default(FERRY_A_PATH_FLOW_LABEL)?,
        hop_limit: path.get_or_default(FERRY_A_PATH_HOP_LIMIT)?,
        traffic_class: path.get_or_default(FERRY_A_PATH_TRAFFIC_CLASS)?,
        reversible: path.flag(FERRY_A_PATH_REVERSIBLE),
        pkey: path.get_or_default(FERRY_A_PATH_PKEY)?,
        qos_class: path.get_or_default(FERRY_A_PATH_QOS_CLASS)?,
        sl: path.get_or_default(FERRY_A_PATH_SL)?,
        mtu: path.get_or_default(FERRY_A_PATH_MTU)?,
        rate: path.get_or_default(FERRY_A_PATH_RATE)?,
        packet_life: path.get_or_default(FERRY_A_PATH_PACKET_LIFE_TIME)?,
        ..PathRecord::default()
    })
}

/// The result of a query that has not failed.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resolution {
    Path(Path),
    /// The name has this address, which no RDMA port reaches.
    OffFabric(IpAddr),
}

/// What an errno means in the reply to a query.
fn explain(errno: Errno) -> Option<&'static str> {
    Some(match errno {
        Errno::EAGAIN => "not in the cache",
        Errno::ENODEV => "no RDMA port matches",
        Errno::ENETDOWN => "no port is active",
        Errno::ENETUNREACH => "no RDMA port reaches it",
        Errno::EHOSTUNREACH => "there is no path to it",
        Errno::ENOENT => "the name is unknown",
        Errno::ENOTUNIQ => "several machines claim that name",
        Errno::ESRCH => "names need a resolver, and ferryd is not running",
        Errno::EADDRNOTAVAIL => "no port has that source address or P_Key",
        Errno::ETIMEDOUT => "the SA or the resolver did not answer in time",
        Errno::EIO => "the SA refused the query",
        Errno::EBUSY => "too many queries are waiting",
        _ => return None,
    })
}

impl Client {
    /// Waits for the answer, unless the query is for the cache only.
    pub fn resolve(&mut self, query: &Query) -> Result<Resolution> {
        let reply = match query.freshness {
            Freshness::CacheOnly => self.call(FERRY_CMD_PATH_RESOLVE, &query.encode()?),
            _ => self.call_and_wait(FERRY_CMD_PATH_RESOLVE, &query.encode()?),
        };
        let reply = reply
            .map_err(|error| error.or_explain(explain))
            .map_err(|error| query.destination.explain_missing_interface(error))?;
        if reply.flag(FERRY_A_PATH_ERROR) {
            Ok(Resolution::OffFabric(reply.require(FERRY_A_PATH_ADDRESS)?))
        } else {
            Ok(Resolution::Path(Path::decode(&reply)?))
        }
    }

    pub fn paths(&mut self, from: &Selection) -> Result<Vec<Path>> {
        self.dump(FERRY_CMD_PATH_GET, &from.encode(), Path::decode)
    }

    pub fn flush(&mut self, from: &Selection, dgid: Option<Gid>) -> Result<()> {
        let request = from.encode().put_some(FERRY_A_PATH_DGID, &dgid);
        self.call(FERRY_CMD_PATH_FLUSH, &request).map(drop)
    }

    /// Fills the cache from the SA, and returns the number of paths.
    pub fn warm(
        &mut self,
        from: &Selection,
        pkey: Option<u16>,
        timeout_ms: Option<u32>,
    ) -> Result<u32> {
        let request = from
            .encode()
            .put_some(FERRY_A_PATH_PKEY, &pkey)
            .put_some(FERRY_A_PATH_TIMEOUT_MS, &timeout_ms);
        let reply = self.call_and_wait(FERRY_CMD_PATH_WARM, &request);
        let reply = reply.map_err(|error| error.or_explain(explain))?;
        reply.require(FERRY_A_PATH_COUNT)
    }
}
