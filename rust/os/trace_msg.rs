// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `rust/bindings/trace_msg.h`. All may be called in any context.
//!
//! `kernel::declare_trace!` is not used because it finds tracepoints only in the `kernel` crate's
//! own bindings.

use crate::bindings;
use kernel::prelude::*;

fn errno(result: Result) -> c_int {
    result.map_or_else(Error::to_errno, |()| 0)
}

pub(crate) fn lane(session: u64, peer: u64, event: &CStr, result: Result) {
    // SAFETY: `event` is a C string, which the tracepoint copies during the call.
    unsafe { bindings::trace_lane(session, peer, event.as_char_ptr(), errno(result)) }
}

pub(crate) fn frame(session: u64, sent: bool, len: usize) {
    // SAFETY: The tracepoint takes no pointer, and records any values.
    unsafe { bindings::trace_frame(session, sent, len as u32) }
}

pub(crate) fn channel(channel: u64, event: &CStr, result: Result) {
    // SAFETY: `event` is a C string, which the tracepoint copies during the call.
    unsafe { bindings::trace_channel(channel, event.as_char_ptr(), errno(result)) }
}

pub(crate) fn message(channel: u64, sent: bool, len: usize, bulk_len: u32) {
    // SAFETY: The tracepoint takes no pointer, and records any values.
    unsafe { bindings::trace_message(channel, sent, len as u32, bulk_len) }
}

pub(crate) fn op_done(channel: u64, result: Result, outcome: u32) {
    // SAFETY: The tracepoint takes no pointer, and records any values.
    unsafe { bindings::trace_op_done(channel, errno(result), outcome) }
}
