// SPDX-License-Identifier: GPL-2.0

//! Converting between `struct ferry_dest` and [`Dest`], and between a destination and text.

use super::{check_signatures, status};
use crate::{
    bindings::{self, ferry_dest},
    os::net::Net,
    path::{dest_named, Dest},
    proto::path::dest::{HostName, NAME_MAX},
    rdma::Gid,
};
use core::{
    fmt::{self, Write as _},
    net::{IpAddr, Ipv6Addr},
};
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

/// `None` unless the destination is a GID or an IP address. Any context.
///
/// # Safety
///
/// `dest` must be null, or valid with the member of the union that its type names.
pub(super) unsafe fn read_address(dest: *const ferry_dest) -> Option<Dest> {
    // SAFETY: The caller passes null, which `as_ref` handles, or a valid destination. Only a name
    // would make `read` use the namespace.
    unsafe {
        let is_name = dest.as_ref()?.type_ == bindings::FERRY_DEST_NAME;
        (!is_name).then(|| read(dest, core::ptr::null_mut()).ok())?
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

/// Writes text to a C caller's buffer, and drops what does not fit.
///
/// # Invariants
///
/// `room` bytes at `next` are writable.
struct Truncating {
    next: *mut u8,
    room: usize,
}

impl Truncating {
    fn write(&mut self, bytes: &[u8]) {
        let len = bytes.len().min(self.room);
        // SAFETY: By the type invariant, `len` bytes at `next` are writable.
        unsafe { self.next.copy_from(bytes.as_ptr(), len) };
        // INVARIANT: The room shrinks by as much as the pointer moves.
        self.next = self.next.wrapping_add(len);
        self.room -= len;
    }
}

impl fmt::Write for Truncating {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.write(text.as_bytes());
        Ok(())
    }
}

/// Returns `None`, and writes nothing, if the destination is not valid.
///
/// # Safety
///
/// `dest` must meet the requirement of [`read`].
unsafe fn print(dest: *const ferry_dest, out: &mut Truncating) -> Option<()> {
    // SAFETY: The caller passes null, which `as_ref` handles, or a valid destination.
    if unsafe { dest.as_ref() }?.type_ == bindings::FERRY_DEST_NAME {
        // SAFETY: The type says that the union holds a name, which is null or a C string.
        let name = unsafe { bytes_of(*member(dest)) }.ok()?;
        return HostName::allows(name).then(|| out.write(name));
    }
    // SAFETY: The caller passes a valid destination.
    match unsafe { read_address(dest) }? {
        // A GID's own `Display` would write a mapped address as IPv4, which is not parsed as a GID.
        Dest::Gid(gid) => write!(out, "{}", Ipv6Addr::from(gid.0)).ok(),
        other => write!(out, "{}", other.address()?).ok(),
    }
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `dest` must be null or a valid destination, and `buffer` must be
/// null or have `size` writable bytes.
#[no_mangle]
unsafe extern "C" fn ferry_dest_print(
    dest: *const ferry_dest,
    buffer: *mut c_char,
    size: usize,
) -> *mut c_char {
    let Some(room) = size.checked_sub(1).filter(|_| !buffer.is_null()) else {
        return buffer;
    };
    // INVARIANT: The caller guarantees one writable byte more than `room`.
    let mut out = Truncating {
        next: buffer.cast(),
        room,
    };
    // SAFETY: The caller passes null or a valid destination.
    if unsafe { print(dest, &mut out) }.is_none() {
        out.write(b"(invalid)");
    }
    // SAFETY: `next` has moved by at most `room`, so it is still within the `size` bytes.
    unsafe { out.next.write(0) };
    buffer
}

check_signatures!(ferry_dest_parse, ferry_dest_print);
