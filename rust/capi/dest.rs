// SPDX-License-Identifier: GPL-2.0

//! `struct ferry_dest`.

use super::{check_signatures, status};
use crate::{
    bindings::{self, ferry_dest},
    os::net::Net,
    path::{dest_named, Dest},
    proto::path::dest::NAME_MAX,
    rdma::Gid,
};
use core::net::IpAddr;
use kernel::prelude::*;

static_assert!(NAME_MAX == bindings::FERRY_NAME_MAX as usize);

/// The start of the union, as a member of type `T`.
fn member<T>(dest: *const ferry_dest) -> *mut T {
    let offset = core::mem::offset_of!(ferry_dest, __bindgen_anon_1);
    dest.wrapping_byte_add(offset).cast_mut().cast()
}

/// # Safety
///
/// `text` must be null or a C string, which outlives the result.
unsafe fn bytes_of<'a>(text: *const c_char) -> Result<&'a [u8]> {
    if text.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: By the contract.
    Ok(unsafe { CStr::from_char_ptr(text) }.to_bytes())
}

/// # Safety
///
/// `dest` must be null, or valid with the member that its type names. `net` must be
/// null, or a namespace that the caller holds.
pub(super) unsafe fn read(dest: *const ferry_dest, net: *mut bindings::net) -> Result<Dest> {
    // SAFETY: By the contract.
    unsafe {
        Ok(match dest.as_ref().ok_or(EINVAL)?.type_ {
            bindings::FERRY_DEST_GID => Dest::Gid(*member(dest)),
            bindings::FERRY_DEST_IPV4 => Dest::Ip((*member::<[u8; 4]>(dest)).into()),
            bindings::FERRY_DEST_IPV6 => Dest::Ip(member::<Gid>(dest).read().to_ip()),
            bindings::FERRY_DEST_NAME => {
                dest_named(bytes_of(*member(dest))?, || Net::from_raw(net))?
            }
            _ => return Err(EINVAL),
        })
    }
}

/// A local GID or IP address, or zero if `source` is null.
///
/// # Safety
///
/// As for [`read`].
pub(super) unsafe fn read_source(source: *const ferry_dest, net: &Net) -> Result<Gid> {
    match source.is_null() {
        true => Ok(Gid::ZERO),
        // SAFETY: By the contract, and the reference holds the namespace.
        false => unsafe { read(source, net.as_ptr()) }?
            .address()
            .ok_or(EINVAL),
    }
}

/// `None` if the destination is not a GID.
///
/// # Safety
///
/// `dest` must have the member that its type names.
pub(super) unsafe fn read_gid(dest: &ferry_dest) -> Option<Gid> {
    // SAFETY: The union is read as a GID only if its type says so, which the caller vouches for.
    (dest.type_ == bindings::FERRY_DEST_GID).then(|| unsafe { *member(dest) })
}

/// `dest` for C. A name becomes a pointer to `name`.
pub(super) fn to_c(dest: &Dest, name: *const c_char) -> ferry_dest {
    let mut raw = ferry_dest::default();
    let at = &raw mut raw;
    // SAFETY: The union has room for each of these, and is aligned for a pointer.
    raw.type_ = unsafe {
        match dest {
            Dest::Gid(gid) => (member::<Gid>(at).write(*gid), bindings::FERRY_DEST_GID),
            Dest::Ip(IpAddr::V4(ip)) => (
                member::<[u8; 4]>(at).write(ip.octets()),
                bindings::FERRY_DEST_IPV4,
            ),
            Dest::Ip(IpAddr::V6(ip)) => (
                member::<[u8; 16]>(at).write(ip.octets()),
                bindings::FERRY_DEST_IPV6,
            ),
            Dest::LinkLocal(ip, _) => (member::<Gid>(at).write(*ip), bindings::FERRY_DEST_IPV6),
            Dest::Name(_) => (
                member::<*const c_char>(at).write(name),
                bindings::FERRY_DEST_NAME,
            ),
        }
    }
    .1;
    raw
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_dest_parse(text: *const c_char, dest: *mut ferry_dest) -> c_int {
    status(|| {
        // SAFETY: The caller passes a string.
        let parsed = Dest::parse(unsafe { bytes_of(text) }?);
        let parsed = parsed.filter(|_| !dest.is_null()).ok_or(EINVAL)?;
        // SAFETY: The caller passes room for a destination.
        unsafe { dest.write(to_c(&parsed, text)) };
        Ok(())
    })
}

check_signatures!(ferry_dest_parse);
