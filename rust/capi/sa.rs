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

type Function = unsafe extern "C" fn(c_int, *mut sa_path_rec, c_uint, *mut c_void);

/// # Invariants
///
/// It owns a count on the client, until which the function can be called with the context.
struct Callback {
    client: *mut ib_sa_client,
    function: Function,
    context: *mut c_void,
}

// SAFETY: As with ib_sa, callbacks come from any thread, and the count is atomic.
unsafe impl Send for Callback {}
// SAFETY: As above.
unsafe impl Sync for Callback {}

impl PathCallback for Callback {
    fn call(&self, answer: Result<&Path>) {
        let mut record = answer.map(|path| path.record);
        let (status, record, count) = match &mut record {
            Ok(record) => (0, ptr::from_mut(record).cast(), 1),
            // ib_sa has one errno for every status of the SA's.
            Err(error) if [EHOSTUNREACH, EIO, EADDRNOTAVAIL].contains(error) => {
                (EINVAL.to_errno(), ptr::null_mut(), 0)
            }
            Err(error) => (error.to_errno(), ptr::null_mut(), 0),
        };
        // SAFETY: By the invariant. Any record has C's layout, and outlives the call.
        unsafe { (self.function)(status, record, count, self.context) }
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        // SAFETY: This gives up the count of the invariant.
        unsafe { bindings::ib_sa_client_put(self.client) }
    }
}

/// The cookie is the ID of the call.
///
/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_rec_get(
    client: *mut ib_sa_client,
    device: *mut bindings::ib_device,
    port_num: u32,
    rec: *mut sa_path_rec,
    comp_mask: bindings::ib_sa_comp_mask,
    timeout_ms: c_ulong,
    gfp_mask: bindings::gfp_t,
    callback: Option<Function>,
    context: *mut c_void,
    query: *mut *mut ib_sa_query,
) -> c_int {
    from_result(|| {
        if client.is_null() || rec.is_null() || query.is_null() {
            return Err(EINVAL);
        }
        // SAFETY: The caller passes a valid record, and holds the module.
        let (record, services) = unsafe { (PathRecord::from_raw(rec), services()) };
        let translated = services.path.query_from_sa_record(
            DeviceId::of(device),
            port_num,
            &record,
            u64::from_be(comp_mask),
        )?;
        let function = callback.ok_or(EINVAL)?;
        // SAFETY: The client is registered.
        unsafe { bindings::ib_sa_client_get(client) };
        // INVARIANT: The count was just taken, and unregistering the client waits for it.
        let callback = Callback {
            client,
            function,
            context,
        };
        // SAFETY: The caller passes room for the cookie.
        let store_id = |id| unsafe { query.write(ptr::without_provenance_mut(id as usize)) };
        let timeout_ms = timeout_ms.clamp(1, u32::MAX as c_ulong) as u32;
        let id = with_gfp(gfp_mask, |gfp| {
            services.path_callbacks.submit(
                translated,
                timeout_ms,
                KBox::new(callback, gfp)?,
                gfp,
                store_id,
            )
        })?;
        Ok(id as c_int & c_int::MAX)
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_rec_cancel(id: c_int, query: *mut ib_sa_query) {
    if query.addr() as c_int & c_int::MAX == id {
        // SAFETY: The caller holds the module.
        unsafe { services() }
            .path_callbacks
            .abort(query.addr() as u64);
    }
}

check_signatures!(ferry_path_rec_get, ferry_path_rec_cancel);
