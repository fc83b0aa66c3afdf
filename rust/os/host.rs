// SPDX-License-Identifier: GPL-2.0

//! The machine's host name.

use crate::bindings;

/// The host name of the initial UTS namespace, padded with NULs.
pub(crate) fn name() -> [u8; 65] {
    let mut name = [0; 65];
    // SAFETY: `name` is writable, and the helper writes no more than the length that it is given.
    unsafe { bindings::host_name(name.as_mut_ptr(), name.len()) };
    name
}
