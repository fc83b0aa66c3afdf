// SPDX-License-Identifier: GPL-2.0

//! Fuzz checks of what clients and external providers send to `ferryd`.

use ferry_netlink::{
    daemon,
    path::{Destination, Query},
    PathRecord,
};
use ferryd::acm::message::{
    AcmAddress, AcmMessage, AcmRequest, AcmStatus, Resolve, HEADER_BYTES, NAME_BYTES_MAX,
};

fn message(data: &[u8]) -> Option<AcmMessage> {
    let header = data.first_chunk()?;
    let payload = data.get(HEADER_BYTES..AcmMessage::length(header)?)?;
    Some(AcmMessage::new(header, payload.into()))
}

/// An ACM message encodes back to its bytes, and its paths and request survive a round trip.
pub fn acm(data: &[u8]) -> bool {
    let Some(received) = message(data) else {
        return false;
    };
    assert!(data.starts_with(&received.encode()));
    let refusal = message(&received.error_reply(AcmStatus::NoData).encode()).unwrap();
    assert_eq!(refusal.paths(), Err(AcmStatus::NoData));
    for record in received.paths().unwrap_or_default() {
        assert_eq!(received.path_reply(&record, None).paths(), Ok(vec![record]));
    }

    let request = received.request();
    if let Ok(AcmRequest::Resolve(resolve)) = &request {
        // A name that is received may fill its field, but one that is sent is cut to end in a NUL.
        let is_cut = |address: &_| match address {
            Some(AcmAddress::Name(name)) => name.len() > NAME_BYTES_MAX,
            _ => false,
        };
        if !is_cut(&resolve.source) && !is_cut(&resolve.destination) {
            assert_eq!(resolve.to_message().request(), request);
        }
    }
    request.is_ok()
}

pub fn acm_sample() -> Vec<u8> {
    let resolve = Resolve {
        source: Some(AcmAddress::Ip([10, 0, 0, 1].into())),
        destination: Some(AcmAddress::Name("node1".into())),
        path: Some(PathRecord::from_bytes(&[1; PathRecord::LENGTH])),
        no_delay: true,
        query_sa: false,
    };
    resolve.to_message().encode()
}

/// A JSON request from `ferry` survives a round trip, as one line.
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
