// SPDX-License-Identifier: GPL-2.0

//! Converting between `struct ferry_dest` and [`Dest`], and `ferry_dest_parse()`.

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

/// A pointer to the union in `dest`, as its member of type `T`.
fn member<T>(dest: *const ferry_dest) -> *mut T {
    let offset = core::mem::offset_of!(ferry_dest, __bindgen_anon_1);
    dest.wrapping_byte_add(offset).cast_mut().cast()
}

/// The bytes of a C string. Fails with `EINVAL` if `text` is null.
///
/// # Safety
///
/// `text` must be null, or a C string that stays valid and unchanged during `'a`.
unsafe fn bytes_of<'a>(text: *const c_char) -> Result<&'a [u8]> {
    if text.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: `text` is not null, so the caller guarantees that it is a C string during `'a`.
    Ok(unsafe { CStr::from_char_ptr(text) }.to_bytes())
}

/// Reads a ULP's destination. `net` is the namespace in which the interface of a name such as
/// `fe80::1%eth0` is looked up.
///
/// # Safety
///
/// - `dest` must be null, or valid with the member of the union that its type names. A name must be
///   null or a C string.
/// - `net` must be null, or a namespace to which the caller holds a reference.
pub(super) unsafe fn read(dest: *const ferry_dest, net: *mut bindings::net) -> Result<Dest> {
    // SAFETY: `as_ref` handles null. Each arm reads only the member that the type names, which the
    // caller guarantees to be set. The caller holds `net` unless it is null.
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

/// Reads a source, which must be a GID or an IP address. Returns zero if `source` is null.
///
/// # Safety
///
/// `source` must meet the requirement of [`read`] for `dest`.
pub(super) unsafe fn read_source(source: *const ferry_dest, net: &Net) -> Result<Gid> {
    if source.is_null() {
        return Ok(Gid::ZERO);
    }
    // SAFETY: The caller passes a valid destination, and `net` holds a reference to the namespace.
    let source = unsafe { read(source, net.as_ptr()) }?;
    source.address().ok_or(EINVAL)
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

/// Converts `dest` for a ULP. A name is not copied: the result points to `name`, which the caller
/// supplies.
pub(super) fn to_c(dest: &Dest, name: *const c_char) -> ferry_dest {
    let mut raw = ferry_dest::default();
    let at = &raw mut raw;
    // SAFETY: `at` points to a local `ferry_dest`, whose union has the size and the alignment for
    // each of the types that are written.
    raw.type_ = unsafe {
        match dest {
            Dest::Gid(gid) => {
                member::<Gid>(at).write(*gid);
                bindings::FERRY_DEST_GID
            }
            Dest::Ip(IpAddr::V4(ip)) => {
                member::<[u8; 4]>(at).write(ip.octets());
                bindings::FERRY_DEST_IPV4
            }
            Dest::Ip(IpAddr::V6(ip)) => {
                member::<[u8; 16]>(at).write(ip.octets());
                bindings::FERRY_DEST_IPV6
            }
            Dest::LinkLocal(ip, _) => {
                member::<Gid>(at).write(*ip);
                bindings::FERRY_DEST_IPV6
            }
            Dest::Name(_) => {
                member::<*const c_char>(at).write(name);
                bindings::FERRY_DEST_NAME
            }
        }
    };
    raw
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `text` must be null or a C string, and `dest` must be null or
/// writable.
#[no_mangle]
unsafe extern "C" fn ferry_dest_parse(text: *const c_char, dest: *mut ferry_dest) -> c_int {
    status(|| {
        // SAFETY: The caller passes null or a C string, which is borrowed only during this call.
        let parsed = Dest::parse(unsafe { bytes_of(text) }?);
        let parsed = parsed.filter(|_| !dest.is_null()).ok_or(EINVAL)?;
        // SAFETY: `dest` is not null, so the caller guarantees that it is writable.
        unsafe { dest.write(to_c(&parsed, text)) };
        Ok(())
    })
}

check_signatures!(ferry_dest_parse);
