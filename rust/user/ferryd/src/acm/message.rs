// SPDX-License-Identifier: GPL-2.0

//! The messages of ibacm's client protocol.
//!
//! A message is a 16-byte header, then for the most part entries of 72 bytes:
//! flags, a type, and a name, an IP address or a PathRecord.

use std::{io, net::IpAddr};

use ferry_netlink::{attributes::Payload, PathRecord};
use tokio::io::{AsyncRead, AsyncReadExt};

const VERSION: u8 = 1;
pub const HEADER_BYTES: usize = 16;
const BODY_BYTES: usize = 64;
const ENTRY_BYTES: usize = 8 + BODY_BYTES;
pub const MESSAGE_BYTES_MAX: usize = HEADER_BYTES + 8 * ENTRY_BYTES;
pub const NAME_BYTES_MAX: usize = BODY_BYTES - 1;
/// As many names as fit in a message after the endpoint's 80 bytes.
const ENDPOINT_NAMES_MAX: usize = 7;

const OP_MASK: u8 = 0x0f;
const OP_RESOLVE: u8 = 1;
const OP_COUNTERS: u8 = 2;
const OP_ENDPOINT: u8 = 3;
const OP_REPLY: u8 = 0x80;

const TYPE_NAME: u16 = 1;
const TYPE_IPV4: u16 = 2;
const TYPE_IPV6: u16 = 3;
const TYPE_PATH: u16 = 0x10;

const FLAG_SOURCE: u32 = 1 << 0;
const FLAG_DESTINATION: u32 = 1 << 1;
const FLAG_NO_DELAY: u32 = 1 << 30;
const FLAG_QUERY_SA: u32 = 1 << 31;
const PATH_OUTBOUND: u32 = 1 << 3;
const PATH_INBOUND: u32 = 1 << 4;
/// The flags of a path in a reply: GMP, primary and bidirectional. The kernel accepts a path from
/// librdmacm only with exactly these.
const PATH_FLAGS: u32 = 0x2b;

/// Why a request failed. The values are the protocol's; success is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcmStatus {
    NoMemory = 1,
    Invalid = 2,
    NoData = 3,
    NotConnected = 5,
    TimedOut = 6,
    SourceAddress = 7,
    SourceType = 8,
    DestinationAddress = 9,
    DestinationType = 10,
}

impl AcmStatus {
    fn from_code(code: u8) -> Self {
        use AcmStatus::*;
        [
            NoMemory,
            NoData,
            NotConnected,
            TimedOut,
            SourceAddress,
            SourceType,
            DestinationAddress,
            DestinationType,
        ]
        .into_iter()
        .find(|&status| status as u8 == code)
        .unwrap_or(Invalid)
    }
}

/// A source or a destination, as a client gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AcmAddress {
    Name(String),
    Ip(IpAddr),
}

/// A request for a path.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolve {
    pub source: Option<AcmAddress>,
    pub destination: Option<AcmAddress>,
    /// Without `destination`, this record says where the path ends; with it, the record only holds
    /// hints. A zero field means "any".
    pub path: Option<PathRecord>,
    /// On a cache miss, fail at once and resolve in the background.
    pub no_delay: bool,
    /// Ask the SA, whatever is cached.
    pub query_sa: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AcmRequest {
    Resolve(Resolve),
    /// The counters of the endpoint with this address or index. Index 0 asks for the totals.
    Counters {
        source: Option<AcmAddress>,
        index: u8,
    },
    /// The endpoint with this index, from 1, among those on ports with this number. Port 0 means
    /// any port.
    Endpoint {
        index: u8,
        port: u8,
    },
}

/// A port and partition, as `ib_acme -e` shows it.
#[derive(Debug)]
pub struct EndpointReply {
    pub node_guid: u64,
    pub port: u8,
    pub port_count: u8,
    pub pkey: u16,
    pub provider: String,
    pub names: Vec<String>,
}

/// A request or a reply, with its payload not yet parsed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AcmMessage {
    opcode: u8,
    status: u8,
    /// Three bytes whose meaning depends on the operation.
    data: [u8; 3],
    /// The client's ID for the request, which the reply repeats.
    transaction: [u8; 8],
    payload: Vec<u8>,
}

/// One entry of a payload: a name, an IP address or a PathRecord, as `kind` says.
struct AcmEntry<'a> {
    flags: u32,
    kind: u16,
    body: &'a [u8; BODY_BYTES],
}

impl AcmEntry<'_> {
    fn address(
        &self,
        bad_type: AcmStatus,
        bad_address: AcmStatus,
    ) -> Result<AcmAddress, AcmStatus> {
        let ip = |length| IpAddr::decode(&self.body[..length]).map(AcmAddress::Ip);
        let name = || {
            let name = self.body.split(|&byte| byte == 0).next()?;
            let name = String::from_utf8(name.into()).ok()?;
            (!name.is_empty()).then_some(AcmAddress::Name(name))
        };
        match self.kind {
            TYPE_NAME => name(),
            TYPE_IPV4 => ip(4),
            TYPE_IPV6 => ip(16),
            _ => return Err(bad_type),
        }
        .ok_or(bad_address)
    }

    fn source(&self) -> Result<AcmAddress, AcmStatus> {
        self.address(AcmStatus::SourceType, AcmStatus::SourceAddress)
    }
}

/// Pads or cuts a name so that it ends in a NUL.
fn name_field(name: &str) -> Vec<u8> {
    let mut field: Vec<u8> = name.bytes().take(NAME_BYTES_MAX).collect();
    field.resize(BODY_BYTES, 0);
    field
}

impl AcmMessage {
    /// The length of the message that has this header; `None` if the version or length is wrong.
    pub fn length(header: &[u8; HEADER_BYTES]) -> Option<usize> {
        let field = [header[6], header[7]];
        // The byte order of the length depends on the operation.
        let length = match header[1] & OP_MASK {
            OP_RESOLVE => u16::from_ne_bytes(field),
            _ => u16::from_be_bytes(field),
        };
        let length = usize::from(length);
        let is_valid = header[0] == VERSION && (HEADER_BYTES..=MESSAGE_BYTES_MAX).contains(&length);
        is_valid.then_some(length)
    }

    pub fn new(header: &[u8; HEADER_BYTES], payload: Vec<u8>) -> Self {
        let [_, opcode, status, a, b, c, _, _, transaction @ ..] = *header;
        Self {
            opcode,
            status,
            data: [a, b, c],
            transaction,
            payload,
        }
    }

    /// Fails with `InvalidData` on a bad header, after which the stream is of no use.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut header = [0; HEADER_BYTES];
        stream.read_exact(&mut header).await?;
        let cause = "a message has a wrong version or length";
        let invalid = || io::Error::new(io::ErrorKind::InvalidData, cause);
        let length = Self::length(&header).ok_or_else(invalid)?;
        let mut payload = vec![0; length - HEADER_BYTES];
        stream.read_exact(&mut payload).await?;
        Ok(Self::new(&header, payload))
    }

    pub fn encode(&self) -> Vec<u8> {
        let length = (HEADER_BYTES + self.payload.len()) as u16;
        let length = match self.opcode & OP_MASK {
            OP_RESOLVE => length.to_ne_bytes(),
            _ => length.to_be_bytes(),
        };
        let start = [VERSION, self.opcode, self.status];
        let header = [&start[..], &self.data, &length, &self.transaction].concat();
        [&header[..], &self.payload].concat()
    }

    fn entries(&self) -> Result<Vec<AcmEntry<'_>>, AcmStatus> {
        let entries = self.payload.chunks(ENTRY_BYTES).map(|entry| {
            let (&[a, b, c, d, e, f, _, _], body) = entry.split_first_chunk()?;
            let (flags, kind) = (u32::from_ne_bytes([a, b, c, d]), u16::from_ne_bytes([e, f]));
            let body = body.try_into().ok()?;
            Some(AcmEntry { flags, kind, body })
        });
        entries.collect::<Option<_>>().ok_or(AcmStatus::Invalid)
    }

    fn push_entry(&mut self, flags: u32, kind: u16, body: &[u8]) {
        let end = self.payload.len() + ENTRY_BYTES;
        self.payload
            .extend([&flags.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 2], body].concat());
        self.payload.resize(end, 0);
    }

    fn push_address(&mut self, flags: u32, address: &AcmAddress) {
        match address {
            AcmAddress::Name(name) => self.push_entry(flags, TYPE_NAME, &name_field(name)),
            AcmAddress::Ip(ip) if ip.is_ipv4() => self.push_entry(flags, TYPE_IPV4, &ip.encode()),
            AcmAddress::Ip(ip) => self.push_entry(flags, TYPE_IPV6, &ip.encode()),
        }
    }

    pub fn request(&self) -> Result<AcmRequest, AcmStatus> {
        let [first, second, _] = self.data;
        match self.opcode & OP_MASK {
            OP_RESOLVE => Resolve::parse(&self.entries()?).map(AcmRequest::Resolve),
            OP_COUNTERS => {
                let mut entries = self.entries()?.into_iter();
                let source = entries.find(|entry| entry.flags & FLAG_SOURCE != 0);
                let source = source.map(|entry| entry.source()).transpose()?;
                let index = second;
                Ok(AcmRequest::Counters { source, index })
            }
            OP_ENDPOINT => Ok(AcmRequest::Endpoint {
                index: first,
                port: second,
            }),
            _ => Err(AcmStatus::Invalid),
        }
    }

    /// Parses the reply to a [`Resolve`], and returns its paths to the destination: at least one.
    pub fn paths(&self) -> Result<Vec<PathRecord>, AcmStatus> {
        if self.status != 0 {
            return Err(AcmStatus::from_code(self.status));
        }
        let is_inbound_only =
            |entry: &AcmEntry| entry.flags & (PATH_INBOUND | PATH_OUTBOUND) == PATH_INBOUND;
        let records: Vec<_> = self
            .entries()?
            .into_iter()
            .filter(|entry| entry.kind == TYPE_PATH && !is_inbound_only(entry))
            .map(|entry| PathRecord::from_bytes(entry.body))
            .filter(|record| record.dgid.specified().is_some())
            .collect();
        if records.is_empty() {
            return Err(AcmStatus::NoData);
        }
        Ok(records)
    }

    fn reply(&self) -> Self {
        Self {
            opcode: self.opcode | OP_REPLY,
            transaction: self.transaction,
            ..Self::default()
        }
    }

    pub fn error_reply(&self, status: AcmStatus) -> Self {
        Self {
            status: status as u8,
            ..self.reply()
        }
    }

    /// `source` is the address that the daemon chose, if the request gave none.
    pub fn path_reply(&self, record: &PathRecord, source: Option<IpAddr>) -> Self {
        let mut reply = self.reply();
        reply.push_entry(PATH_FLAGS, TYPE_PATH, &record.to_bytes());
        if let Some(source) = source {
            reply.push_address(FLAG_SOURCE, &AcmAddress::Ip(source));
        }
        reply
    }

    pub fn counters_reply(&self, counters: &[u64]) -> Self {
        let bytes = counters.iter().flat_map(|counter| counter.to_be_bytes());
        Self {
            data: [counters.len() as u8, 0, 0],
            payload: bytes.collect(),
            ..self.reply()
        }
    }

    pub fn endpoint_reply(&self, endpoint: &EndpointReply) -> Self {
        let names = &endpoint.names[..endpoint.names.len().min(ENDPOINT_NAMES_MAX)];
        let mut payload = endpoint.node_guid.to_be_bytes().to_vec();
        payload.extend([endpoint.port, endpoint.port_count, 0, 0]);
        payload.extend(endpoint.pkey.to_be_bytes());
        payload.extend((names.len() as u16).to_be_bytes());
        payload.extend(name_field(&endpoint.provider));
        payload.extend(names.iter().flat_map(|name| name_field(name)));
        Self {
            payload,
            ..self.reply()
        }
    }
}

impl Resolve {
    fn parse(entries: &[AcmEntry]) -> Result<Self, AcmStatus> {
        let mut resolve = Self::default();
        for entry in entries {
            resolve.no_delay |= entry.flags & FLAG_NO_DELAY != 0;
            resolve.query_sa |= entry.flags & FLAG_QUERY_SA != 0;
            if entry.kind == TYPE_PATH {
                let record = PathRecord::from_bytes(entry.body);
                once(&mut resolve.path, record, AcmStatus::Invalid)?;
                continue;
            }
            if entry.flags & FLAG_SOURCE != 0 {
                let source = entry.source()?;
                once(&mut resolve.source, source, AcmStatus::SourceAddress)?;
            }
            if entry.flags & FLAG_DESTINATION != 0 {
                let bad_address = AcmStatus::DestinationAddress;
                let address = entry.address(AcmStatus::DestinationType, bad_address)?;
                once(&mut resolve.destination, address, bad_address)?;
            }
        }
        match (&resolve.destination, &resolve.path) {
            (None, None) => Err(AcmStatus::DestinationType),
            _ => Ok(resolve),
        }
    }

    pub fn to_message(&self) -> AcmMessage {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(self.no_delay, FLAG_NO_DELAY) | flag(self.query_sa, FLAG_QUERY_SA);
        let mut message = AcmMessage {
            opcode: OP_RESOLVE,
            ..AcmMessage::default()
        };
        if let Some(source) = &self.source {
            message.push_address(FLAG_SOURCE, source);
        }
        if let Some(destination) = &self.destination {
            message.push_address(FLAG_DESTINATION | flags, destination);
        }
        if let Some(path) = &self.path {
            let mut bytes = path.to_bytes();
            // Clear the selector of each MTU, rate or lifetime that is not set. With the selector
            // "exactly", the request would ask for the code 0.
            for (offset, code) in [(54, path.mtu), (55, path.rate), (56, path.packet_life)] {
                bytes[offset] *= u8::from(code != 0);
            }
            message.push_entry(flags, TYPE_PATH, &bytes);
        }
        message
    }
}

/// Fills `slot`, or fails with `repeated` if an earlier entry has filled it.
fn once<T>(slot: &mut Option<T>, value: T, repeated: AcmStatus) -> Result<(), AcmStatus> {
    slot.replace(value).map_or(Ok(()), |_| Err(repeated))
}
