// SPDX-License-Identifier: GPL-2.0

//! Converts a C client's `ferry_sg` or `ferry_vec` to a [`ClientMemory`].

use crate::{
    bindings::{self, ferry_sg, ferry_vec},
    proto::msg::BULK_MAX,
    rdma::{ClientMemory, MemoryList},
};
use kernel::prelude::*;

/// Returns `vec` if it is set, and otherwise `sg` as a `ferry_vec`. In that case the type stays
/// `FERRY_VEC_NONE`, which records that the client used a `ferry_sg`.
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

/// Converts the first `len` bytes of a result of [`effective_vec`].
///
/// # Safety
///
/// `vec.entries` must be null, or a list of `vec.nents` entries of the type that `vec` states. The
/// list and its pages must stay valid for as long as [`ClientMemory::new`] requires.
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
        // SAFETY: `list` has the type that `vec` states, and the caller guarantees the number of
        // its entries and their lifetime.
        _ => unsafe { ClientMemory::new(list, vec.nents, vec.offset, len) },
    }
}
