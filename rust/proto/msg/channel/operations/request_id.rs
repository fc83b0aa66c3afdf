// SPDX-License-Identifier: GPL-2.0

//! The layout of a request's ID.
//!
//! | bits | content |
//! |---|---|
//! | 0 to 10 | the index of the request in the requester's table of operations |
//! | 11 to 38 | a counter, so that a late reply does not match the next request at that index |
//! | 39 to 63 | the most bulk bytes that the reply may carry |
//!
//! The protocol fixes only the last field. A replier uses the index just as a hash.

use crate::proto::msg::BULK_MAX;

const INDEX_BITS: u32 = 11;
const ROOM_SHIFT: u32 = 39;

/// Makes the ID of a request. The counter starts at 1, so the ID is never 0.
pub(super) fn new_request_id(index: u16, serial: u64, reply_room: u32) -> u64 {
    let counter = 1 + serial % ((1 << (ROOM_SHIFT - INDEX_BITS)) - 1);
    (u64::from(reply_room) << ROOM_SHIFT) | (counter << INDEX_BITS) | u64::from(index)
}

/// The most bulk bytes that the reply to a request may carry.
pub(crate) fn reply_room(request: u64) -> u32 {
    ((request >> ROOM_SHIFT) as u32).min(BULK_MAX)
}

/// The index of a request in the requester's table of operations.
pub(crate) fn operation_index(request: u64) -> u16 {
    (request % (1 << INDEX_BITS)) as u16
}
