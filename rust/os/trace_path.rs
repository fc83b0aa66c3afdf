// SPDX-License-Identifier: GPL-2.0

//! The tracepoints of `rust/bindings/trace_path.h`. All may be called in any context.
//!
//! [`super::trace_msg`] says why they go through C helpers.

use crate::bindings;
use kernel::prelude::*;

macro_rules! tracepoints {
    ($($name:ident = $helper:ident,)*) => {$(
        pub(crate) fn $name(device: &CStr, port: u32, gid: &[u8; 16], what: &CStr, result: Result) {
            let (device, what) = (device.as_char_ptr(), what.as_char_ptr());
            let errno = result.map_or_else(Error::to_errno, |()| 0);
            // SAFETY: `device` and `what` are C strings, and `gid` has the 16 bytes that the
            // tracepoint reads. All are copied during the call.
            unsafe { bindings::$helper(device, port, gid.as_ptr(), what, errno) }
        }
    )*};
}

tracepoints! {
    ask = trace_path_ask,
    answer = trace_path_answer,
    event = trace_path_event,
}
