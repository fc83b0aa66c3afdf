// SPDX-License-Identifier: GPL-2.0

use kernel::prelude::*;

pub fn probe() -> Result<KVec<u8>> {
    Ok(KVec::zeroed(1, GFP_KERNEL)?)
}
