// SPDX-License-Identifier: GPL-2.0

use kernel::prelude::*;

pub fn probe(bytes: &mut KVVec<u8>) -> Result {
    Ok(bytes.shrink_to(0, GFP_KERNEL)?)
}
