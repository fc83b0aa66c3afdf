// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `rust/bindings/trace_msg.h`. All suit any context.

use crate::bindings;
use kernel::prelude::*;

fn errno(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

pub(crate) fn lane(session: u64, peer: u64, event: &CStr, result: Result) {
    // SAFETY: The string is valid, and is copied during the call.
    unsafe { bindings::trace_lane(session, peer, event.as_char_ptr(), errno(result)) }
}

pub(crate) fn frame(session: u64, sent: bool, len: usize) {
    // SAFETY: It takes only numbers.
    unsafe { bindings::trace_frame(session, sent, len as u32) }
}

pub(crate) fn channel(channel: u64, event: &CStr, result: Result) {
    // SAFETY: The string is valid, and is copied during the call.
    unsafe { bindings::trace_channel(channel, event.as_char_ptr(), errno(result)) }
}

pub(crate) fn message(channel: u64, sent: bool, len: usize, bulk_len: u32) {
    // SAFETY: It takes only numbers.
    unsafe { bindings::trace_message(channel, sent, len as u32, bulk_len) }
}

pub(crate) fn op_done(channel: u64, result: Result, outcome: u32) {
    // SAFETY: It takes only numbers.
    unsafe { bindings::trace_op_done(channel, errno(result), outcome) }
}
