// SPDX-License-Identifier: GPL-2.0

//! The two ways in which a C client describes memory for bulk data.

use crate::{
    bindings::{self, ferry_sg, ferry_vec},
    proto::msg::BULK_MAX,
    rdma::{ClientMemory, MemoryList},
};
use kernel::prelude::*;

/// Whichever of the two counts. A `ferry_sg` keeps the type `FERRY_VEC_NONE`.
pub(super) fn effective_vec(sg: &ferry_sg, vec: &ferry_vec) -> ferry_vec {
    match vec.type_ {
        bindings::FERRY_VEC_NONE => ferry_vec {
            entries: sg.sgl.cast_const().cast(),
            type_: bindings::FERRY_VEC_NONE,
            nents: sg.nents,
            offset: 0,
            len: sg.len,
        },
        _ => ferry_vec { ..*vec },
    }
}

/// The first `len` bytes of what [`effective_vec`] has given.
///
/// # Safety
///
/// The entries must be of the stated type. The rest is as for [`ClientMemory::new`].
pub(super) unsafe fn client_memory(vec: &ferry_vec, len: u32) -> Result<ClientMemory> {
    let list = match vec.type_ {
        bindings::FERRY_VEC_NONE | bindings::FERRY_VEC_SG => {
            MemoryList::Sg(vec.entries.cast_mut().cast())
        }
        bindings::FERRY_VEC_BVEC => MemoryList::Bvec(vec.entries.cast()),
        bindings::FERRY_VEC_KVEC => MemoryList::Kvec(vec.entries.cast()),
        _ => return Err(EINVAL),
    };
    match len {
        0 => Ok(ClientMemory::EMPTY),
        _ if len > BULK_MAX => Err(EMSGSIZE),
        // SAFETY: By the contract.
        _ => unsafe { ClientMemory::new(list, vec.nents, vec.offset, len) },
    }
}
