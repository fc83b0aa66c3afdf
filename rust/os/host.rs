// SPDX-License-Identifier: GPL-2.0

//! This machine.

use crate::bindings;

/// The host name of the initial UTS namespace, padded with NULs.
pub(crate) fn name() -> [u8; 65] {
    let mut name = [0; 65];
    // SAFETY: The helper writes at most the size that it is given.
    unsafe { bindings::host_name(name.as_mut_ptr(), name.len()) };
    name
}
