// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_path.h>` that find paths.

use super::{
    args::{checked_size, read_sized, with_gfp},
    check_signatures, dest, handle, services, status,
};
use crate::{
    bindings::{self, ferry_path, ferry_path_fn, ferry_path_query, ferry_watch, ib_device},
    os::net::{Net, NetId},
    path::{Errand, Hints, Path, Query, Question, Receiver, Selection, Source, Subject},
    rdma::{DeviceId, Gid, PathRecord, Wire},
};
use core::{mem::MaybeUninit, ptr};
use kernel::{error::from_result, prelude::*};

#[inline]
pub(super) fn device_id(device: *mut ib_device) -> Option<DeviceId> {
    (!device.is_null()).then(|| DeviceId::of(device))
}

/// # Safety
///
/// `raw` must be null or a valid query, as the header describes it.
unsafe fn read_query(raw: *const ferry_path_query) -> Result<Query> {
    // SAFETY: By the contract. After the first call, `raw` is not null.
    unsafe {
        read_sized(raw)?;
        let dest = dest::read(&raw const (*raw).dest, (*raw).net)?;
        Ok(Query {
            ifindex: dest.zone(),
            ..read_rest(raw, Subject::of(&dest))?
        })
    }
}

/// # Safety
///
/// `raw` must be a valid query, whose size has been checked.
#[inline(always)]
unsafe fn read_rest(raw: *const ferry_path_query, subject: Subject) -> Result<Query> {
    // SAFETY: By the contract. A GID is any 16 bytes.
    let (query, sgid) = unsafe { (&*raw, (&raw const (*raw).sgid).cast::<Gid>().read()) };
    let unknown_flags = query.flags & !bindings::FERRY_QUERY_REVERSIBLE;
    if unknown_flags != 0 || query.reserved != [0; 3] || query.qos_class > Hints::QOS_CLASS_MAX {
        return Err(EINVAL);
    }
    Ok(Query {
        device: device_id(query.device),
        port: query.port,
        sgid,
        pkey: query.pkey,
        hints: Hints {
            service_id: Some(query.service_id).filter(|&it| it != 0),
            qos_class: Some(query.qos_class).filter(|&it| it != 0),
            traffic_class: Some(query.traffic_class).filter(|&it| it != 0),
        },
        reversible: query.flags != 0,
        // SAFETY: The caller holds any namespace that it names.
        ..Query::new(subject, unsafe { NetId::of(query.net) })
    })
}

/// # Safety
///
/// As for [`read_query`].
#[inline(never)]
unsafe fn read_question(raw: *const ferry_path_query) -> Result<Question> {
    // SAFETY: By the contract. After the first call, `raw` is not null.
    let (query, dest, net) = unsafe {
        (
            read_query(raw)?,
            dest::read(&raw const (*raw).dest, (*raw).net)?,
            Net::from_raw((*raw).net),
        )
    };
    let mut question = Question::new(dest, net);
    question.query = query;
    Ok(question)
}

/// Leaves the size as it is.
///
/// # Safety
///
/// `to` must be valid for writing.
unsafe fn write_path(to: *mut ferry_path, path: &Path) {
    // SAFETY: By the contract, and the two records have the same layout.
    unsafe {
        (&raw mut (*to).rec).cast::<PathRecord>().write(path.record);
        write_port(to, path.device, path.port, path.wire);
        (*to).ifindex = path.ifindex as c_int;
        (*to).source = path.source as u8;
        (*to).flags = u16::from(path.stale) * bindings::FERRY_PATH_STALE as u16;
    }
}

/// Writes all that follows the record, as for a fresh hit with no interface.
///
/// # Safety
///
/// As for [`write_path`].
#[inline(always)]
unsafe fn write_port(to: *mut ferry_path, device: DeviceId, port: u32, wire: Wire) {
    // SAFETY: By the contract.
    unsafe {
        (*to).device = device.as_ptr();
        (*to).port = port;
        (*to).ifindex = 0;
        (*to).wire = crate::control::wire_code(wire) as u8;
        (*to).source = Source::Cache as u8;
        (*to).flags = 0;
        (*to).reserved = 0;
    }
}

/// # Invariants
///
/// The function can be called with the context, for as long as the service calls the receiver.
struct Callback(
    unsafe extern "C" fn(c_int, *const ferry_path, *mut c_void),
    *mut c_void,
);

// SAFETY: The header tells ULPs that callbacks come from any thread.
unsafe impl Send for Callback {}
// SAFETY: As above.
unsafe impl Sync for Callback {}

impl Receiver for Callback {
    fn receive(&self, answer: Result<&Path>) {
        let mut room = MaybeUninit::<ferry_path>::zeroed();
        let raw = room.as_mut_ptr();
        // SAFETY: By the invariant. The path is ours, and outlives the call.
        unsafe {
            (*raw).size = size_of::<ferry_path>();
            match answer.map(|path| write_path(raw, path)) {
                Ok(()) => self.0(0, raw, self.1),
                Err(error) => self.0(error.to_errno(), ptr::null(), self.1),
            }
        }
    }
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_lookup(
    query: *const ferry_path_query,
    path: *mut ferry_path,
) -> c_int {
    // SAFETY: The caller passes a valid query and room for a path, and holds the module.
    unsafe { plain_hit(query, path).map_or_else(|| lookup(query, path), |()| 0) }
}

/// The common case, which keeps the query in registers.
///
/// # Safety
///
/// As for [`ferry_path_lookup`].
#[inline(always)]
unsafe fn plain_hit(raw: *const ferry_path_query, path: *mut ferry_path) -> Option<()> {
    // SAFETY: By the contract, and both sizes are checked first. The two records have the same
    // layout, and `write_port` does not touch that part.
    unsafe {
        checked_size(path).ok()?;
        checked_size(raw)
            .ok()
            .filter(|&size| size == size_of::<ferry_path_query>())?;
        let query = read_rest(raw, Subject::Gid(dest::read_gid(&raw const (*raw).dest)?)).ok()?;
        let record = &mut *(&raw mut (*path).rec).cast();
        services().path.plain_hit(&query, record, |port| {
            write_port(path, port.device.id(), port.number, Wire::InfiniBand)
        })
    }
}

/// # Safety
///
/// As for [`ferry_path_lookup`].
#[inline(never)]
unsafe fn lookup(query: *const ferry_path_query, path: *mut ferry_path) -> c_int {
    // SAFETY: By the contract.
    status(|| unsafe {
        checked_size(path)?;
        write_path(path, &services().path.lookup(&read_query(query)?)?);
        Ok(())
    })
}

/// # Safety
///
/// As the header says.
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
        // SAFETY: The caller passes a valid query, and holds the module.
        let (question, services) = unsafe { (read_question(query)?, services()) };
        // INVARIANT: The caller cancels before the callback's code or context goes.
        let callback = Callback(done.ok_or(EINVAL)?, context);
        let announce = |value| {
            if !id.is_null() {
                // SAFETY: The caller passes room for the ID.
                unsafe { id.write(value) };
            }
        };
        with_gfp(gfp, |gfp| {
            let errand = (Errand::Path(question), timeout_ms);
            services
                .path
                .call(errand, KBox::new(callback, gfp)?, gfp, announce)
                .map(drop)
        })
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_cancel(id: u64) -> bool {
    // SAFETY: The caller holds the module.
    unsafe { services() }.path.cancel(id)
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_resolve_sync(
    query: *const ferry_path_query,
    timeout_ms: c_uint,
    path: *mut ferry_path,
) -> c_int {
    // SAFETY: The caller passes a valid query and room for a path, and holds the module.
    status(|| unsafe {
        checked_size(path)?;
        let question = read_question(query)?;
        let found = with_gfp(bindings::GFP_KERNEL, |_| {
            services().path.resolve(question, timeout_ms)
        });
        write_path(path, &found?);
        Ok(())
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_failed(
    device: *mut ib_device,
    port: u32,
    rec: *const bindings::sa_path_rec,
) {
    if !rec.is_null() {
        // SAFETY: The caller passes a valid record, and holds the module.
        let (dgid, services) =
            unsafe { ((&raw const (*rec).dgid).cast::<Gid>().read(), services()) };
        services.path.failed(DeviceId::of(device), port, &dgid);
    }
}

/// The handle is the ID of the call.
///
/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_watch(
    query: *const ferry_path_query,
    changed: ferry_path_fn,
    context: *mut c_void,
) -> *mut ferry_watch {
    handle(|| {
        // SAFETY: The caller passes a valid query, and holds the module.
        let (question, services) = unsafe { (read_question(query)?, services()) };
        // INVARIANT: The caller unwatches before the callback's code or context goes.
        let callback = Callback(changed.ok_or(EINVAL)?, context);
        let id = with_gfp(bindings::GFP_KERNEL, |gfp| {
            services.path.call(
                (Errand::Follow(question), 0),
                KBox::new(callback, gfp)?,
                gfp,
                drop,
            )
        });
        Ok(ptr::without_provenance::<()>(id? as usize))
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_unwatch(watch: *mut ferry_watch) {
    // SAFETY: The caller holds the module.
    unsafe { services() }.path.cancel(watch.addr() as u64);
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_path_warm(
    device: *mut ib_device,
    port: u32,
    pkey: u16,
    timeout_ms: c_uint,
) -> c_int {
    let selection = Selection {
        net: NetId::initial(),
        device: device_id(device),
        port,
        infiniband: true,
    };
    // SAFETY: The caller holds the module.
    let count = unsafe { services() }
        .path
        .warm(&selection, pkey, timeout_ms);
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
