// SPDX-License-Identifier: GPL-2.0

//! The MADs that are exchanged with the subnet administrator (IBA, volume 1, chapter 15).

use super::key::{Hints, Key, Kind};
use crate::proto::gid::Gid;

/// Bytes in a MAD.
pub const MAD_LEN: usize = 256;
/// Bytes before the data of an SA MAD, or of each of its segments.
pub const HEADER_LEN: usize = 56;
/// Bytes in a PathRecord.
pub const RECORD_LEN: usize = 64;

/// One MAD.
pub type Mad = [u8; MAD_LEN];
/// A PathRecord.
pub type PackedRecord = [u8; RECORD_LEN];

// The offsets of fields in the header of an SA MAD.
const METHOD_AT: usize = 3;
const STATUS_AT: usize = 4;
const ATTRIBUTE_ID_AT: usize = 16;
const RMPP_HEADER_AT: usize = 24;
/// AttributeOffset: the distance between the records of a table, in units of 8 bytes.
const STRIDE_AT: usize = 44;
const COMPONENT_MASK_AT: usize = 48;

// Methods.
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const REPORT: u8 = 0x06;
const GET_TABLE: u8 = 0x12;
const RESPONSE: u8 = 0x80;

// Attribute IDs.
const CLASS_PORT_INFO: u16 = 0x01;
const NOTICE: u16 = 0x02;
const INFORM_INFO: u16 = 0x03;
const PATH_RECORD: u16 = 0x35;

/// The bits of a PathRecord's component mask, in host order.
#[allow(missing_docs, reason = "named as in the specification")]
pub mod component {
    pub const SERVICE_ID: u64 = 0b11;
    pub const DGID: u64 = 1 << 2;
    pub const SGID: u64 = 1 << 3;
    pub const DLID: u64 = 1 << 4;
    pub const TRAFFIC_CLASS: u64 = 1 << 10;
    pub const REVERSIBLE: u64 = 1 << 11;
    pub const NUMB_PATH: u64 = 1 << 12;
    pub const PKEY: u64 = 1 << 13;
    pub const QOS_CLASS: u64 = 1 << 14;
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

fn u16_at(mad: &Mad, offset: usize) -> u16 {
    u16::from_be_bytes([mad[offset], mad[offset + 1]])
}

/// Builds an SA request. The MAD agent fills in the transaction ID.
fn request(method: u8, attribute: u16, mask: u64, data: &[u8]) -> Mad {
    const BASE_VERSION: u8 = 1;
    const SA_CLASS: u8 = 0x03;
    const SA_VERSION: u8 = 2;
    let mut mad = [0; MAD_LEN];
    put(&mut mad, 0, &[BASE_VERSION, SA_CLASS, SA_VERSION, method]);
    put(&mut mad, ATTRIBUTE_ID_AT, &attribute.to_be_bytes());
    put(&mut mad, COMPONENT_MASK_AT, &mask.to_be_bytes());
    put(&mut mad, HEADER_LEN, data);
    mad
}

/// The components of a PathRecord that an answer must match.
#[derive(Clone, Copy)]
pub struct Pattern {
    /// Which components are set, as bits from [`component`].
    pub mask: u64,
    /// The values of those components.
    pub record: PackedRecord,
}

impl Pattern {
    /// The pattern for the key of a path or a table.
    pub fn of(key: &Key, hints: &Hints) -> Self {
        let mut this = Self {
            mask: 0,
            record: [0; RECORD_LEN],
        };
        this.add(component::SGID, 24, &key.source.0);
        this.add(component::NUMB_PATH, 49, &[1]);
        if key.is_reversible() {
            // Reversible is the top bit of the byte that holds NumbPath, which stays 1.
            this.add(component::REVERSIBLE, 49, &[0x81]);
        }
        if key.kind == Kind::Path {
            this.add(component::DGID, 8, &key.dest.0);
        }
        if key.pkey != 0 {
            this.add(component::PKEY, 50, &key.pkey.to_be_bytes());
        }
        if let Some(id) = hints.service_id {
            this.add(component::SERVICE_ID, 0, &id.to_be_bytes());
        }
        if let Some(class) = hints.qos_class {
            this.add(component::QOS_CLASS, 52, &(class << 4).to_be_bytes());
        }
        if let Some(class) = hints.traffic_class {
            this.add(component::TRAFFIC_CLASS, 48, &[class]);
        }
        this
    }

    /// This pattern with a destination LID in place of its destination GID.
    pub fn to_lid(mut self, dlid: u16) -> Self {
        self.mask &= !component::DGID;
        self.add(component::DLID, 40, &dlid.to_be_bytes());
        self
    }

    /// Sets a component, whose field is at `offset` in the PathRecord.
    fn add(&mut self, component: u64, offset: usize, value: &[u8]) {
        self.mask |= component;
        put(&mut self.record, offset, value);
    }

    /// Builds a Get for one path or, with `table`, a GetTable for all matching paths.
    pub fn request(&self, table: bool) -> Mad {
        let method = if table { GET_TABLE } else { GET };
        request(method, PATH_RECORD, self.mask, &self.record)
    }
}

/// Builds the request for the SA's ClassPortInfo, which has its capabilities.
pub fn class_port_info_request() -> Mad {
    request(GET, CLASS_PORT_INFO, 0, &[])
}

/// Whether the reply to [`class_port_info_request`] says that the SA has a QoS policy.
pub fn has_qos(reply: &Mad) -> bool {
    /// A bit in the low half of the word that holds CapabilityMask2 and RespTimeValue.
    const QOS_SUPPORTED: u16 = 1 << 6;
    u16_at(reply, HEADER_LEN + 6) & QOS_SUPPORTED != 0
}

/// Builds the InformInfo request that starts or ends a subscription to one of the SM's traps.
pub fn subscription_request(trap: u16, subscribe: bool) -> Mad {
    const ALL: [u8; 2] = [0xff; 2];
    /// Reports go to queue pair 1, and are answered within about two seconds.
    const QPN_AND_TIME: u32 = (1 << 8) | 19;
    const CLASS_MANAGER: u32 = 4;
    let mut info = [0; 36];
    put(&mut info, 16, &ALL); // LIDRangeBegin
    put(&mut info, 22, &[1, subscribe.into()]); // IsGeneric, Subscribe
    put(&mut info, 24, &ALL); // Type
    put(&mut info, 26, &trap.to_be_bytes()); // TrapNumber
    put(&mut info, 28, &QPN_AND_TIME.to_be_bytes()); // QPN, RespTimeValue
    put(&mut info, 32, &CLASS_MANAGER.to_be_bytes()); // ProducerType
    request(SET, INFORM_INFO, 0, &info)
}

/// What a reply says of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The reply has what was asked for.
    Success,
    /// The SA has no matching record.
    Absent,
    /// The SA is busy or short of resources. The request may be sent again later.
    Busy,
    /// The SA has rejected the request for any other reason.
    Refused,
}

impl Status {
    /// The status of a reply.
    pub fn of(reply: &Mad) -> Self {
        const BUSY: u16 = 0x0001;
        const NO_RESOURCES: u16 = 0x0100;
        const NO_RECORDS: u16 = 0x0300;
        const INVALID_GID: u16 = 0x0500;
        match u16_at(reply, STATUS_AT) {
            0 => Self::Success,
            status if status & BUSY != 0 => Self::Busy,
            NO_RESOURCES => Self::Busy,
            NO_RECORDS | INVALID_GID => Self::Absent,
            _ => Self::Refused,
        }
    }
}

/// The PathRecords in a reply. `len` is the length of the reassembled reply: one header, and the
/// data of all `segments`. A record may span two segments.
///
/// A reply that is malformed yields fewer records, or none.
pub fn records<'a>(
    segments: impl Iterator<Item = &'a Mad> + 'a,
    len: usize,
) -> impl Iterator<Item = PackedRecord> + 'a {
    let mut segments = segments.peekable();
    let (stride, count) = match segments.peek() {
        Some(first) if u16_at(first, ATTRIBUTE_ID_AT) != PATH_RECORD => (0, 0),
        Some(first) if first[METHOD_AT] == GET | RESPONSE => (RECORD_LEN, 1),
        Some(first) => {
            let stride = usize::from(u16_at(first, STRIDE_AT)) * 8;
            if stride < RECORD_LEN {
                (0, 0)
            } else {
                (stride, len.saturating_sub(HEADER_LEN) / stride)
            }
        }
        None => (0, 0),
    };
    let mut bytes = segments.flat_map(|segment| &segment[HEADER_LEN..]);
    (0..count).map_while(move |_| {
        let mut record = [0; RECORD_LEN];
        for byte in &mut record {
            *byte = *bytes.next()?;
        }
        bytes.by_ref().take(stride - RECORD_LEN).for_each(drop);
        Some(record)
    })
}

/// What the SA has reported about a port or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SaNotice {
    /// One of [`TRAPS`](super::notices::TRAPS).
    pub trap: u16,
    /// The port or group.
    pub gid: Gid,
}

impl SaNotice {
    /// The notice in a Report. `None` if the MAD is no Report, or is about another trap.
    pub fn of(report: &Mad) -> Option<Self> {
        let is_generic = report[HEADER_LEN] & 0x80 != 0;
        let trap = u16_at(report, HEADER_LEN + 4);
        let known =
            u16_at(report, ATTRIBUTE_ID_AT) == NOTICE && is_generic && (64..=67).contains(&trap);
        // For these traps, the GID is 6 bytes into DataDetails, which starts at byte 10 of the
        // Notice.
        let gid = Gid(*report[HEADER_LEN + 16..].first_chunk()?);
        (report[METHOD_AT] == REPORT && known).then_some(Self { trap, gid })
    }

    /// Whether the notice is about a port and not a multicast group. Such a notice invalidates the
    /// paths to that port.
    pub fn is_about_port(&self) -> bool {
        self.trap <= 65
    }
}

/// Builds the ReportResp, which echoes the Report.
pub fn report_response(report: &Mad) -> Mad {
    let mut response = *report;
    response[METHOD_AT] = REPORT | RESPONSE;
    // Clears the RMPP header and the SM_Key, which must not be echoed.
    response[RMPP_HEADER_AT..STRIDE_AT].fill(0);
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_are_joined_across_segments() {
        for stride in [64, 72] {
            let data: Vec<u8> = (0..7).flat_map(|record| vec![record; stride]).collect();
            let segment = |part| {
                let mut mad = request(GET_TABLE | RESPONSE, PATH_RECORD, 0, part);
                mad[45] = stride as u8 / 8;
                mad
            };
            let segments: Vec<_> = data.chunks(MAD_LEN - HEADER_LEN).map(segment).collect();
            let found: Vec<_> = records(segments.iter(), HEADER_LEN + data.len()).collect();
            assert_eq!(found, Vec::from_iter((0..7).map(|byte| [byte; RECORD_LEN])));
        }
    }

    #[test]
    fn a_random_reply_gives_no_more_than_it_holds() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let mut mad = request(random.u8(..), PATH_RECORD, 0, &[]);
            mad[44] = random.u8(..2);
            mad[45] = random.u8(..16);
            assert!(records([mad; 2].iter(), random.usize(..2000)).count() <= 6);
        }
    }

    #[test]
    fn busy_is_never_taken_for_absent() {
        let status = |code: u16| {
            let mut mad = [0; MAD_LEN];
            put(&mut mad, 4, &code.to_be_bytes());
            Status::of(&mad)
        };
        let expected = [Status::Busy, Status::Busy, Status::Absent, Status::Refused];
        assert_eq!([0x0301, 0x0100, 0x0300, 0x0200].map(status), expected);
    }
}
