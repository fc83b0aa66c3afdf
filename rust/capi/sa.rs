// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_path.h>` that stand in for ib_sa's.

use super::{args::with_gfp, check_signatures, services};
use crate::{
    bindings::{self, ib_sa_client, ib_sa_query, sa_path_rec},
    path::{Path, PathCallback},
    rdma::{DeviceId, PathRecord},
};
use core::ptr;
use kernel::{error::from_result, prelude::*};

type SaCallbackFn = unsafe extern "C" fn(c_int, *mut sa_path_rec, c_uint, *mut c_void);

/// A ULP's callback for one `ferry_path_rec_get()`. The path service owns it until the query ends.
///
/// # Invariants
///
/// It owns a reference to `client`. Until that is dropped, `function` can be called with `context`.
struct SaCallback {
    client: *mut ib_sa_client,
    function: SaCallbackFn,
    context: *mut c_void,
}

// SAFETY: As with ib_sa, the ULP expects its callback on any thread. The client's refcount is
// atomic.
unsafe impl Send for SaCallback {}
// SAFETY: The fields never change, and a shared reference only allows calling the ULP's function.
unsafe impl Sync for SaCallback {}

impl PathCallback for SaCallback {
    fn call(&self, answer: Result<&Path>) {
        let mut record = answer.map(|path| path.record);
        let (status, record, count) = match &mut record {
            Ok(record) => (0, ptr::from_mut(record).cast(), 1),
            // ib_sa reports every bad status from the SA as `EINVAL`.
            Err(error) if [EHOSTUNREACH, EIO, EADDRNOTAVAIL].contains(error) => {
                (EINVAL.to_errno(), ptr::null_mut(), 0)
            }
            Err(error) => (error.to_errno(), ptr::null_mut(), 0),
        };
        // SAFETY: By the type invariant, `function` can be called with `context`. `record` is null,
        // or points to a local copy that has the layout of `sa_path_rec` and that the ULP may
        // change.
        unsafe { (self.function)(status, record, count, self.context) }
    }
}

impl Drop for SaCallback {
    fn drop(&mut self) {
        // SAFETY: This drops the reference that `self` owns by the type invariant. The client is
        // valid until then, because `ib_sa_unregister_client()` waits for its references.
        unsafe { bindings::ib_sa_client_put(self.client) }
    }
}

/// The cookie in `*query` is the query's 64-bit ID, and the return value is its low 31 bits.
///
/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `client` must be registered with ib_sa, `rec` must be readable
/// and `query` writable, unless they are null. All of `rec` is read, as `ib_sa_path_rec_get()`
/// reads it, so it must be initialised. `callback` must be safe to call with `context` until it has
/// run. The calling context must suit `gfp_mask`.
#[no_mangle]
unsafe extern "C" fn ferry_path_rec_get(
    client: *mut ib_sa_client,
    device: *mut bindings::ib_device,
    port_num: u32,
    rec: *mut sa_path_rec,
    comp_mask: bindings::ib_sa_comp_mask,
    timeout_ms: c_ulong,
    gfp_mask: bindings::gfp_t,
    callback: Option<SaCallbackFn>,
    context: *mut c_void,
    query: *mut *mut ib_sa_query,
) -> c_int {
    from_result(|| {
        if client.is_null() || rec.is_null() || query.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: `rec` is not null, so the caller guarantees that it is readable and
        // initialised. The caller links to this symbol, and so depends on this module.
        let (record, services) = unsafe { (PathRecord::from_raw(rec), services()) };
        let (paths, callbacks) = (&services.path, &services.path_callbacks);
        let (device, mask) = (DeviceId::of(device), u64::from_be(comp_mask));
        let translated = paths.query_from_sa_record(device, port_num, &record, mask)?;
        let function = callback.ok_or(EINVAL)?;
        // SAFETY: `client` is not null, so the caller guarantees that it is registered.
        unsafe { bindings::ib_sa_client_get(client) };
        // INVARIANT: The reference has just been taken. The ULP unregisters its client before its
        // callback goes away, and that waits for the reference.
        let callback = SaCallback {
            client,
            function,
            context,
        };
        // SAFETY: `query` is not null, so the caller guarantees that it is writable. `submit` calls
        // this closure before it returns.
        let store_id = |id| unsafe { query.write(ptr::without_provenance_mut(id as usize)) };
        let timeout_ms = timeout_ms.clamp(1, u32::MAX as c_ulong) as u32;
        let id = with_gfp(gfp_mask, |gfp| {
            let callback = KBox::new(callback, gfp)?;
            callbacks.submit(translated, timeout_ms, callback, gfp, store_id)
        })?;
        Ok(id as c_int & c_int::MAX)
    })
}

/// # Safety
///
/// The caller must be a module that depends on this module. `query` is only a cookie, and is never
/// dereferenced.
#[no_mangle]
unsafe extern "C" fn ferry_path_rec_cancel(id: c_int, query: *mut ib_sa_query) {
    if query.addr() as c_int & c_int::MAX == id {
        // SAFETY: The caller links to this symbol, and so depends on this module.
        let callbacks = &unsafe { services() }.path_callbacks;
        callbacks.abort(query.addr() as u64);
    }
}

check_signatures!(ferry_path_rec_get, ferry_path_rec_cancel);
