// SPDX-License-Identifier: GPL-2.0

//! What clients and external providers send to `ferryd`.

use ferry_netlink::{
    daemon,
    path::{Destination, Query},
    PathRecord,
};
use ferryd::acm::wire::{Address, Message, Request, Resolve, Status, HEADER_BYTES, NAME_BYTES_MAX};

fn message(data: &[u8]) -> Option<Message> {
    let header = data.first_chunk()?;
    let payload = data.get(HEADER_BYTES..Message::length(header)?)?;
    Some(Message::new(header, payload.into()))
}

pub fn acm(data: &[u8]) -> bool {
    let Some(received) = message(data) else {
        return false;
    };
    assert!(data.starts_with(&received.encode()));
    let refusal = message(&received.error_reply(Status::NoData).encode()).unwrap();
    assert_eq!(refusal.paths(), Err(Status::NoData));
    for record in received.paths().unwrap_or_default() {
        assert_eq!(received.path_reply(&record, None).paths(), Ok(vec![record]));
    }

    let request = received.request();
    if let Ok(Request::Resolve(resolve)) = &request {
        // A name may fill its field, but is sent with a NUL.
        let is_cut = |it: &_| matches!(it, Some(Address::Name(it)) if it.len() > NAME_BYTES_MAX);
        if !is_cut(&resolve.source) && !is_cut(&resolve.destination) {
            assert_eq!(resolve.to_message().request(), request);
        }
    }
    request.is_ok()
}

pub fn acm_sample() -> Vec<u8> {
    let resolve = Resolve {
        source: Some(Address::Ip([10, 0, 0, 1].into())),
        destination: Some(Address::Name("node1".into())),
        path: Some(PathRecord::from_wire(&[1; PathRecord::LENGTH])),
        no_delay: true,
        query_sa: false,
    };
    resolve.to_message().encode()
}

pub fn request(data: &[u8]) -> bool {
    let Ok(request) = serde_json::from_slice::<daemon::Request>(data) else {
        return false;
    };
    let line = serde_json::to_string(&request).unwrap();
    assert!(!line.contains('\n'));
    assert_eq!(serde_json::from_str(&line).ok(), Some(request));
    true
}

pub fn request_sample() -> Vec<u8> {
    let query = Query::new(Destination::Name("node1".into()));
    serde_json::to_vec(&daemon::Request::Resolve(query)).unwrap()
}
