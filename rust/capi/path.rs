// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_path.h>` that find paths.

use super::{
    args::{borrow_sized, checked_size, with_gfp},
    check_signatures, dest, handle, services, status,
};
use crate::{
    bindings::{self, ferry_path, ferry_path_fn, ferry_path_query, ferry_watch, ib_device},
    os::net::{Net, NetId},
    path::{AsyncQuery, CompactDest, Hints, OwnedQuery, Path, PathCallback, PortSelection, Query},
    rdma::{DeviceId, Gid, PathRecord},
};
use core::{mem::MaybeUninit, ptr};
use kernel::{error::from_result, prelude::*};

pub(super) fn device_id(device: *mut ib_device) -> Option<DeviceId> {
    (!device.is_null()).then(|| DeviceId::of(device))
}

/// Checks a ULP's query and converts it. The result holds no reference to the namespace.
///
/// # Safety
///
/// `raw` must be null or a *valid query*, which does not change during the call. That is, it must
/// have as many bytes as its `size`, and its `dest` and `net` must meet the requirements of
/// [`dest::read`].
unsafe fn read_query(raw: *const ferry_path_query) -> Result<Query> {
    // SAFETY: The caller passes null or a query, which starts with its size. Once that has been
    // checked, the whole structure may be read.
    let query = unsafe { borrow_sized(raw) }?;
    // SAFETY: In a valid query, the destination has the member that its type names, and the
    // namespace is null or is held by the caller.
    unsafe {
        let dest = dest::read(&query.dest, query.net)?;
        Ok(Query {
            ifindex: dest.zone(),
            ..convert_query(query, CompactDest::of(&dest))?
        })
    }
}

/// Checks and converts all of a query but its destination.
///
/// # Safety
///
/// The query's namespace must be null, or be held by the caller.
#[inline(always)]
unsafe fn convert_query(query: &ferry_path_query, dest: CompactDest) -> Result<Query> {
    let unknown_flags = query.flags & !bindings::FERRY_QUERY_REVERSIBLE;
    if unknown_flags != 0 || query.reserved != [0; 3] || query.qos_class > Hints::QOS_CLASS_MAX {
        return Err(EINVAL);
    }
    Ok(Query {
        device: device_id(query.device),
        port: query.port,
        // SAFETY: `union ib_gid` is 16 bytes, and any 16 bytes are a valid `Gid`.
        sgid: unsafe { (&raw const query.sgid).cast::<Gid>().read() },
        pkey: query.pkey,
        hints: Hints {
            service_id: Some(query.service_id).filter(|&id| id != 0),
            qos_class: Some(query.qos_class).filter(|&class| class != 0),
            traffic_class: Some(query.traffic_class).filter(|&class| class != 0),
        },
        reversible: query.flags != 0,
        // SAFETY: The caller vouches for the namespace.
        ..Query::new(dest, unsafe { NetId::of(query.net) })
    })
}

/// As [`read_query`], for a query that outlives the call. The result holds the whole name and a
/// reference to the namespace.
///
/// # Safety
///
/// `raw` must be null or a valid query, as [`read_query`] defines it.
unsafe fn read_owned_query(raw: *const ferry_path_query) -> Result<OwnedQuery> {
    // SAFETY: The caller passes null or a valid query.
    let query = unsafe { read_query(raw) }?;
    // SAFETY: `read_query` has refused null and a short structure, so `raw` is a valid query. Its
    // destination is valid, and its namespace is null or is held by the caller.
    let mut owned = unsafe {
        let dest = dest::read(&raw const (*raw).dest, (*raw).net)?;
        OwnedQuery::new(dest, Net::from_raw((*raw).net))
    };
    owned.query = query;
    Ok(owned)
}

/// Fills in every member of `to` but `size`, which is the caller's.
///
/// # Safety
///
/// `to` must be valid for writing a `ferry_path`.
unsafe fn write_path(to: *mut ferry_path, path: &Path) {
    // SAFETY: The caller guarantees that `to` is writable, and `PathRecord` has the layout of
    // `sa_path_rec`.
    unsafe {
        (&raw mut (*to).rec).cast::<PathRecord>().write(path.record);
        write_all_but_record(to, path);
    }
}

/// # Safety
///
/// `to` must be valid for writing.
#[inline(always)]
unsafe fn write_all_but_record(to: *mut ferry_path, path: &Path) {
    // SAFETY: The caller vouches for `to`, and only integers and a pointer are written.
    unsafe {
        (*to).device = path.device.as_ptr();
        (*to).port = path.port;
        (*to).ifindex = path.ifindex as c_int;
        (*to).wire = path.transport as u8;
        (*to).source = path.source as u8;
        (*to).flags = u16::from(path.stale) * bindings::FERRY_PATH_STALE as u16;
        (*to).reserved = 0;
    }
}

/// A ULP's `ferry_path_fn`, for one query or watch. The path service owns it until that ends.
///
/// # Invariants
///
/// `function` can be called with `context` until the query or watch has completed or is cancelled.
struct UlpCallback {
    function: unsafe extern "C" fn(c_int, *const ferry_path, *mut c_void),
    context: *mut c_void,
}

// SAFETY: The module never dereferences `context`, and the header tells ULPs that callbacks run on
// a workqueue.
unsafe impl Send for UlpCallback {}
// SAFETY: The fields never change, and a shared reference only allows calling the ULP's function.
unsafe impl Sync for UlpCallback {}

impl PathCallback for UlpCallback {
    fn call(&self, answer: Result<&Path>) {
        let mut room = MaybeUninit::<ferry_path>::zeroed();
        let raw = room.as_mut_ptr();
        // SAFETY: `raw` points to a zeroed local, which outlives the call. The service makes no
        // call after a completion or a cancel, so by the type invariant `function` can be called
        // with `context`.
        unsafe {
            (*raw).size = size_of::<ferry_path>();
            match answer.map(|path| write_path(raw, path)) {
                Ok(()) => (self.function)(0, raw, self.context),
                Err(error) => (self.function)(error.to_errno(), ptr::null(), self.context),
            }
        }
    }
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `query` must be null or valid (see [`read_query`]), and `path`
/// must be null or be writable for as many bytes as its `size`.
#[no_mangle]
unsafe extern "C" fn ferry_path_lookup(
    query: *const ferry_path_query,
    path: *mut ferry_path,
) -> c_int {
    // SAFETY: Both functions have the requirements of this one.
    unsafe { lookup_first_step(query, path).map_or_else(|| lookup(query, path), |()| 0) }
}

/// Answers the usual hit on a GID. `None` leaves all else, errors included, to [`lookup`].
///
/// # Safety
///
/// As for [`ferry_path_lookup`].
unsafe fn lookup_first_step(query: *const ferry_path_query, path: *mut ferry_path) -> Option<()> {
    // SAFETY: The caller passes null or a valid query, null or room for a path, and holds the
    // module. Each pointer is used only after its size has been checked. The two records have one
    // layout.
    unsafe {
        checked_size(path).ok()?;
        let raw = borrow_sized(query).ok()?;
        let query = convert_query(raw, CompactDest::Gid(dest::read_gid(&raw.dest)?)).ok()?;
        let record = &mut *(&raw mut (*path).rec).cast();
        write_all_but_record(path, &services().path.lookup_first_step(&query, record)?);
        Some(())
    }
}

/// # Safety
///
/// As for [`ferry_path_lookup`].
#[inline(never)]
unsafe fn lookup(query: *const ferry_path_query, path: *mut ferry_path) -> c_int {
    // SAFETY: The caller passes null or a valid query, null or room for a path, and holds the
    // module. `path` is written only after its size has been checked.
    status(|| unsafe {
        checked_size(path)?;
        write_path(path, &services().path.lookup(&read_query(query)?)?);
        Ok(())
    })
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `query` must be null or valid (see [`read_query`]), and `id` must
/// be null or writable. `done` must be safe to call with `context` until it has run or the query
/// has been cancelled. The calling context must suit `gfp`.
#[no_mangle]
unsafe extern "C" fn ferry_path_resolve(
    query: *const ferry_path_query,
    timeout_ms: c_uint,
    gfp: bindings::gfp_t,
    done: ferry_path_fn,
    context: *mut c_void,
    id: *mut u64,
) -> c_int {
    status(|| {
        // SAFETY: The caller passes null or a valid query. It links to this symbol, and so depends
        // on this module.
        let (owned, services) = unsafe { (read_owned_query(query)?, services()) };
        // INVARIANT: The caller keeps `done` and `context` valid until the query completes or is
        // cancelled.
        let callback = UlpCallback {
            function: done.ok_or(EINVAL)?,
            context,
        };
        let store_id = |value| {
            if !id.is_null() {
                // SAFETY: `id` is not null, so the caller guarantees that it is writable. `submit`
                // calls this closure before it returns.
                unsafe { id.write(value) };
            }
        };
        let callbacks = &services.path_callbacks;
        with_gfp(gfp, |gfp| {
            let callback = KBox::new(callback, gfp)?;
            callbacks.submit(AsyncQuery::Path(owned), timeout_ms, callback, gfp, store_id)
        })
        .map(drop)
    })
}

/// # Safety
///
/// The caller must be a module that depends on this module, in process context. Any `id` is safe.
#[no_mangle]
unsafe extern "C" fn ferry_path_cancel(id: u64) -> bool {
    // SAFETY: The caller links to this symbol, and so depends on this module.
    unsafe { services() }.path_callbacks.cancel(id)
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `query` must be null or valid (see [`read_query`]), and `path`
/// must be null or be writable for as many bytes as its `size`. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_path_resolve_sync(
    query: *const ferry_path_query,
    timeout_ms: c_uint,
    path: *mut ferry_path,
) -> c_int {
    // SAFETY: The caller passes null or a valid query, and depends on this module. `path` is
    // written only after `checked_size` has found that it is not null and has room for a
    // `ferry_path`.
    status(|| unsafe {
        checked_size(path)?;
        let owned = read_owned_query(query)?;
        // Only for the scope in which allocations start no I/O.
        let found = with_gfp(bindings::GFP_KERNEL, |_| {
            services().path.resolve(owned, timeout_ms)
        });
        write_path(path, &found?);
        Ok(())
    })
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `rec` must be null or readable. `device` is only compared, and
/// need not be valid.
#[no_mangle]
unsafe extern "C" fn ferry_path_failed(
    device: *mut ib_device,
    port: u32,
    rec: *const bindings::sa_path_rec,
) {
    if !rec.is_null() {
        // SAFETY: `rec` is not null, so the caller guarantees that it is readable, and its `dgid`
        // has the 16 bytes of a `Gid`. The caller depends on this module.
        let (dgid, services) =
            unsafe { ((&raw const (*rec).dgid).cast::<Gid>().read(), services()) };
        let device = DeviceId::of(device);
        services.path.report_failure(device, port, &dgid);
    }
}

/// The handle is the watch's ID, and not a real pointer.
///
/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `query` must be null or valid (see [`read_query`]), and `changed`
/// must be safe to call with `context` until `ferry_path_unwatch()` has returned. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_path_watch(
    query: *const ferry_path_query,
    changed: ferry_path_fn,
    context: *mut c_void,
) -> *mut ferry_watch {
    handle(|| {
        // SAFETY: The caller passes null or a valid query. It links to this symbol, and so depends
        // on this module.
        let (owned, services) = unsafe { (read_owned_query(query)?, services()) };
        // INVARIANT: The caller keeps `changed` and `context` valid until it has ended the watch.
        let callback = UlpCallback {
            function: changed.ok_or(EINVAL)?,
            context,
        };
        let callbacks = &services.path_callbacks;
        let id = with_gfp(bindings::GFP_KERNEL, |gfp| {
            let callback = KBox::new(callback, gfp)?;
            callbacks.submit(AsyncQuery::Watch(owned), 0, callback, gfp, drop)
        });
        Ok(ptr::without_provenance::<()>(id? as usize))
    })
}

/// # Safety
///
/// The caller must be a module that depends on this module, in process context. `watch` is only an
/// ID, and is never dereferenced.
#[no_mangle]
unsafe extern "C" fn ferry_path_unwatch(watch: *mut ferry_watch) {
    // SAFETY: The caller links to this symbol, and so depends on this module.
    let callbacks = &unsafe { services() }.path_callbacks;
    callbacks.cancel(watch.addr() as u64);
}

/// # Safety
///
/// The caller must be a module that depends on this module, in process context. `device` is only
/// compared, and need not be valid.
#[no_mangle]
unsafe extern "C" fn ferry_path_warm(
    device: *mut ib_device,
    port: u32,
    pkey: u16,
    timeout_ms: c_uint,
) -> c_int {
    let selection = PortSelection {
        net: NetId::initial(),
        device: device_id(device),
        port,
        infiniband: true,
    };
    // SAFETY: The caller links to this symbol, and so depends on this module.
    let paths = &unsafe { services() }.path;
    let count = paths.warm(&selection, pkey, timeout_ms);
    from_result(|| Ok(count?.try_into().unwrap_or(c_int::MAX)))
}

check_signatures!(
    ferry_path_lookup,
    ferry_path_resolve,
    ferry_path_cancel,
    ferry_path_resolve_sync,
    ferry_path_failed,
    ferry_path_watch,
    ferry_path_unwatch,
    ferry_path_warm,
);
