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
/// GMP, primary and both ways. The kernel takes nothing else from librdmacm.
const PATH_FLAGS: u32 = 0x2b;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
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

impl Status {
    fn from_code(code: u8) -> Self {
        use Status::*;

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Name(String),
    Ip(IpAddr),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resolve {
    pub source: Option<Address>,
    pub destination: Option<Address>,
    /// Without a destination, the question itself; with one, hints. Zero is "any".
    pub path: Option<PathRecord>,
    pub no_delay: bool,
    pub query_sa: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    Resolve(Resolve),
    /// The counters of the endpoint with this address, or this index; 0 is all.
    Counters {
        source: Option<Address>,
        index: u8,
    },
    /// An endpoint, counting from 1 among those on ports with this number; 0 is any.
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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    opcode: u8,
    status: u8,
    data: [u8; 3],
    transaction: [u8; 8],
    payload: Vec<u8>,
}

struct Entry<'a> {
    flags: u32,
    kind: u16,
    body: &'a [u8; BODY_BYTES],
}

impl Entry<'_> {
    fn address(&self, bad_type: Status, bad_address: Status) -> Result<Address, Status> {
        let ip = |length| IpAddr::decode(&self.body[..length]).map(Address::Ip);
        let name = || {
            let name = self
                .body
                .split(|&byte| byte == 0)
                .next()
                .filter(|name| !name.is_empty())?;
            String::from_utf8(name.into()).ok().map(Address::Name)
        };
        match self.kind {
            TYPE_NAME => name(),
            TYPE_IPV4 => ip(4),
            TYPE_IPV6 => ip(16),
            _ => return Err(bad_type),
        }
        .ok_or(bad_address)
    }

    fn source(&self) -> Result<Address, Status> {
        self.address(Status::SourceType, Status::SourceAddress)
    }
}

/// Pads or cuts a name so that it ends in a NUL.
fn name_field(name: &str) -> Vec<u8> {
    let mut field: Vec<u8> = name.bytes().take(NAME_BYTES_MAX).collect();
    field.resize(BODY_BYTES, 0);
    field
}

impl Message {
    /// The length of the message that has this header, unless it is not one of ours.
    pub fn length(header: &[u8; HEADER_BYTES]) -> Option<usize> {
        let field = [header[6], header[7]];
        // The byte order of the length depends on the operation.
        let length = match header[1] & OP_MASK {
            OP_RESOLVE => u16::from_ne_bytes(field),
            _ => u16::from_be_bytes(field),
        };
        let is_valid = |length: &usize| (HEADER_BYTES..=MESSAGE_BYTES_MAX).contains(length);
        Some(length.into())
            .filter(is_valid)
            .filter(|_| header[0] == VERSION)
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
        let length = Self::length(&header).ok_or_else(|| {
            io::Error::new(
                io::ErrorKind::InvalidData,
                "a message has a wrong version or length",
            )
        })?;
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
        [
            &start[..],
            &self.data,
            &length,
            &self.transaction,
            &self.payload,
        ]
        .concat()
    }

    fn entries(&self) -> Result<Vec<Entry<'_>>, Status> {
        let entries = self.payload.chunks(ENTRY_BYTES).map(|entry| {
            let (&[a, b, c, d, e, f, _, _], body) = entry.split_first_chunk()?;
            let (flags, kind) = (u32::from_ne_bytes([a, b, c, d]), u16::from_ne_bytes([e, f]));
            Some(Entry {
                flags,
                kind,
                body: body.try_into().ok()?,
            })
        });
        entries.collect::<Option<_>>().ok_or(Status::Invalid)
    }

    fn push_entry(&mut self, flags: u32, kind: u16, body: &[u8]) {
        let end = self.payload.len() + ENTRY_BYTES;
        self.payload
            .extend([&flags.to_ne_bytes()[..], &kind.to_ne_bytes(), &[0; 2], body].concat());
        self.payload.resize(end, 0);
    }

    fn push_address(&mut self, flags: u32, address: &Address) {
        match address {
            Address::Name(name) => self.push_entry(flags, TYPE_NAME, &name_field(name)),
            Address::Ip(ip) if ip.is_ipv4() => self.push_entry(flags, TYPE_IPV4, &ip.encode()),
            Address::Ip(ip) => self.push_entry(flags, TYPE_IPV6, &ip.encode()),
        }
    }

    pub fn request(&self) -> Result<Request, Status> {
        let [first, second, _] = self.data;
        match self.opcode & OP_MASK {
            OP_RESOLVE => Resolve::parse(&self.entries()?).map(Request::Resolve),
            OP_COUNTERS => {
                let source = self
                    .entries()?
                    .into_iter()
                    .find(|it| it.flags & FLAG_SOURCE != 0);
                let source = source.map(|entry| entry.source()).transpose()?;
                Ok(Request::Counters {
                    source,
                    index: second,
                })
            }
            OP_ENDPOINT => Ok(Request::Endpoint {
                index: first,
                port: second,
            }),
            _ => Err(Status::Invalid),
        }
    }

    /// Reads the reply to a [`Resolve`]: its paths to the destination, of which there is at least one.
    pub fn paths(&self) -> Result<Vec<PathRecord>, Status> {
        if self.status != 0 {
            return Err(Status::from_code(self.status));
        }
        let is_way_back = |it: &Entry| it.flags & (PATH_INBOUND | PATH_OUTBOUND) == PATH_INBOUND;
        let records: Vec<_> = self
            .entries()?
            .into_iter()
            .filter(|entry| entry.kind == TYPE_PATH && !is_way_back(entry))
            .map(|entry| PathRecord::from_wire(entry.body))
            .filter(|record| record.dgid.specified().is_some())
            .collect();
        match records.is_empty() {
            true => Err(Status::NoData),
            false => Ok(records),
        }
    }

    fn reply(&self) -> Self {
        Self {
            opcode: self.opcode | OP_REPLY,
            transaction: self.transaction,
            ..Self::default()
        }
    }

    pub fn error_reply(&self, status: Status) -> Self {
        Self {
            status: status as u8,
            ..self.reply()
        }
    }

    /// `source` is the address that the daemon chose, if the request gave none.
    pub fn path_reply(&self, record: &PathRecord, source: Option<IpAddr>) -> Self {
        let mut reply = self.reply();
        reply.push_entry(PATH_FLAGS, TYPE_PATH, &record.to_wire());
        if let Some(source) = source {
            reply.push_address(FLAG_SOURCE, &Address::Ip(source));
        }
        reply
    }

    pub fn counters_reply(&self, counters: &[u64]) -> Self {
        let payload = counters
            .iter()
            .flat_map(|counter| counter.to_be_bytes())
            .collect();
        Self {
            data: [counters.len() as u8, 0, 0],
            payload,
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
    fn parse(entries: &[Entry]) -> Result<Self, Status> {
        let mut resolve = Self::default();
        for entry in entries {
            resolve.no_delay |= entry.flags & FLAG_NO_DELAY != 0;
            resolve.query_sa |= entry.flags & FLAG_QUERY_SA != 0;
            if entry.kind == TYPE_PATH {
                once(
                    &mut resolve.path,
                    PathRecord::from_wire(entry.body),
                    Status::Invalid,
                )?;
                continue;
            }
            if entry.flags & FLAG_SOURCE != 0 {
                once(&mut resolve.source, entry.source()?, Status::SourceAddress)?;
            }
            if entry.flags & FLAG_DESTINATION != 0 {
                let address = entry.address(Status::DestinationType, Status::DestinationAddress)?;
                once(
                    &mut resolve.destination,
                    address,
                    Status::DestinationAddress,
                )?;
            }
        }
        match (&resolve.destination, &resolve.path) {
            (None, None) => Err(Status::DestinationType),
            _ => Ok(resolve),
        }
    }

    pub fn to_message(&self) -> Message {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(self.no_delay, FLAG_NO_DELAY) | flag(self.query_sa, FLAG_QUERY_SA);
        let mut message = Message {
            opcode: OP_RESOLVE,
            ..Message::default()
        };
        if let Some(source) = &self.source {
            message.push_address(FLAG_SOURCE, source);
        }
        if let Some(destination) = &self.destination {
            message.push_address(FLAG_DESTINATION | flags, destination);
        }
        if let Some(path) = &self.path {
            let mut wire = path.to_wire();
            // A selector beside a zero code would ask for exactly that.
            for (offset, code) in [(54, path.mtu), (55, path.rate), (56, path.packet_life)] {
                wire[offset] *= u8::from(code != 0);
            }
            message.push_entry(flags, TYPE_PATH, &wire);
        }
        message
    }
}

fn once<T>(slot: &mut Option<T>, value: T, repeated: Status) -> Result<(), Status> {
    slot.replace(value).map_or(Ok(()), |_| Err(repeated))
}
