// SPDX-License-Identifier: GPL-2.0

//! Fuzz checks of what the module parses, from peers, the SA, the RDMA core and user space.

use ferry_proto::proto::{
    attributes::Attributes,
    msg::{
        frame::{
            Ack, Bulk, ChunkHeader, FrameReader, FrameWriter, Header, Key, RecallKeys, Release,
            ReturnKeys, Rewind, Speed,
        },
        hello::{Hello, Terms, Versions, FEATURES, QUEUES},
    },
    path::{
        dest::{Dest, NAME_MAX},
        ls::{LsReply, LsRequest},
        sa::{self, Mad, SaNotice, Status, HEADER_LEN, MAD_LEN, RECORD_LEN},
    },
};

fn attribute(kind: u16, payload: &[u8]) -> Vec<u8> {
    let length = 4 + payload.len() as u16;
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The module finds the same attributes as the tools' netlink library.
pub fn attributes(data: &[u8]) -> bool {
    let ours = Attributes(data);
    let taken: usize = ours.map(|(_, payload)| 4 + payload.len()).sum();
    assert!(taken <= data.len());
    let Ok(theirs) = ferry_netlink::attributes::Attributes::parse(data) else {
        return false;
    };
    for (kind, _) in ours {
        let payloads: Vec<Vec<u8>> = theirs.all(kind).unwrap();
        assert!(ours.all(kind).eq(payloads.iter().map(Vec::as_slice)));
        assert!(ours.text(kind).is_none_or(|text| !text.contains(&0)));
        let length = ours.bytes(kind).unwrap().len();
        assert_eq!(ours.uint(kind).is_some(), length >= 4);
    }
    taken > 0
}

pub fn attributes_sample() -> Vec<u8> {
    [
        attribute(1, b"node1\0"),
        attribute(2, &[7; 8]),
        attribute(3, &[]),
    ]
    .concat()
}

pub fn dest(data: &[u8]) -> bool {
    let dest = Dest::parse(data);
    assert!(dest == Dest::parse(&data.to_ascii_uppercase()));
    if let Some(Dest::Name(name)) = &dest {
        assert_eq!(name.as_bytes(), data.to_ascii_lowercase());
        assert!(data.len() <= NAME_MAX && data.iter().all(|&byte| byte > b' ' && byte != 0x7f));
    }
    dest.is_some()
}

/// Each chunk lies within the frame, after the previous chunk. The last chunk ends the frame.
pub fn frame(data: &[u8]) -> bool {
    let Ok((_, mut reader)) = FrameReader::new(data) else {
        return false;
    };
    let mut end = size_of::<Header>();
    loop {
        match reader.next_chunk() {
            Ok(Some(parsed)) => {
                let start = parsed.rest.as_ptr() as usize - data.as_ptr() as usize;
                assert!(start >= end + size_of::<ChunkHeader>());
                end = start + parsed.rest.len();
            }
            Ok(None) => {
                assert_eq!(end, data.len());
                return true;
            }
            Err(_) => return false,
        }
    }
}

pub fn frame_sample() -> Vec<u8> {
    let mut bytes = vec![0; 512];
    let mut writer = FrameWriter::new(&mut bytes);
    writer.put(1, &Ack::default()).unwrap();
    writer.put_data(2, 64, 16).unwrap().fill(7);
    writer.put(0, &Speed::default()).unwrap();
    writer.put(1, &Key::default()).unwrap();
    writer.put(1, &Release::default()).unwrap();
    writer.put(1, &RecallKeys::default()).unwrap();
    writer.put(1, &ReturnKeys::default()).unwrap();
    writer.put_with(1, &Bulk::default(), 8).unwrap().fill(7);
    writer.put(1, &Rewind::default()).unwrap();
    let length = writer.finish(Header::default());
    bytes.truncate(length);
    bytes
}

pub fn hello(data: &[u8]) -> bool {
    let Ok(Terms { peer, .. }) = Terms::negotiate(Versions::default(), data) else {
        return false;
    };
    assert!(usize::from(peer.frame_size) > size_of::<Header>() && peer.credits > 0);
    assert!(peer.queue == 0 || peer.features & QUEUES != 0);
    let again = Terms::negotiate(Versions::default(), &peer.encode());
    assert_eq!(again.map(|terms| terms.peer), Ok(peer));
    true
}

pub fn hello_sample() -> Vec<u8> {
    let hello = Hello {
        frame_size: 8192,
        credits: 64,
        features: FEATURES,
        queue: 3,
        ..Hello::default()
    };
    hello.encode().into()
}

pub fn ls(data: &[u8]) -> bool {
    let Some((sequence, request)) = LsRequest::parse(data) else {
        return false;
    };
    // The responder receives its own replies, and must not answer them.
    let reply = LsReply::hand_back(sequence);
    assert_eq!(reply.as_bytes()[8..12], data[8..12]);
    assert_eq!(LsRequest::parse(reply.as_bytes()), None);
    if let LsRequest::Path(query) = &request {
        assert!(!query.device.contains(&0) && query.sgid.0 != [0; 16]);
    }
    request != LsRequest::Unsupported
}

pub fn ls_sample() -> Vec<u8> {
    let mut body = b"mlx5_0".to_vec();
    body.resize(64, 0);
    body.extend([1, 0, 0, 0]);
    body.extend([attribute(0x2004, &[2; 16]), attribute(0x2005, &[1; 16])].concat());
    body.extend(attribute(0x2007, &[0xff; 2]));
    let length = 16 + body.len() as u32;
    let (resolve, request) = (0x1000u16.to_ne_bytes(), 1u16.to_ne_bytes());
    [
        &length.to_ne_bytes()[..],
        &resolve,
        &request,
        &[9; 8],
        &body,
    ]
    .concat()
}

/// The input is the length that the reply claims, then its segments.
pub fn sa(data: &[u8]) -> bool {
    let Some((&length, data)) = data.split_first_chunk() else {
        return false;
    };
    let length = usize::from(u16::from_be_bytes(length));
    let segments: Vec<Mad> = data
        .chunks_exact(MAD_LEN)
        .map(|segment| segment.try_into().unwrap())
        .collect();
    let count = sa::records(segments.iter(), length).count();
    assert!(count * RECORD_LEN <= segments.len() * (MAD_LEN - HEADER_LEN));
    assert!(count <= 1 || HEADER_LEN + count * RECORD_LEN <= length);
    for mad in &segments {
        assert_eq!(Status::of(mad) == Status::Success, mad[4..6] == [0, 0]);
        assert!(SaNotice::of(mad).is_none_or(|notice| (64..=67).contains(&notice.trap)));
        assert_eq!(SaNotice::of(&sa::report_response(mad)), None);
        sa::has_qos(mad);
    }
    count > 0
}

/// A table of four paths in two segments, then a report.
pub fn sa_sample() -> Vec<u8> {
    let (mut table, mut report) = ([0; MAD_LEN], [0; MAD_LEN]);
    (table[3], table[17], table[45]) = (0x92, 0x35, 8);
    (
        report[3],
        report[17],
        report[HEADER_LEN],
        report[HEADER_LEN + 5],
    ) = (6, 2, 0x80, 65);
    let length = (HEADER_LEN + 4 * RECORD_LEN) as u16;
    [&length.to_be_bytes()[..], &table, &table, &report].concat()
}
