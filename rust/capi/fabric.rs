// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_path.h>` for notices and multicast.
//!
//! The handle that a ULP gets is a pointer from [`Arc::into_raw`], and owns that reference.

use super::{args::read_sized, check_signatures, handle, services};
use crate::{
    bindings::{self, ferry_mcast, ferry_notice, ferry_subscriber},
    path::{Membership, Notice, NoticesLost, Subscriber},
    rdma::{multicast::GroupRecord, DeviceId, Gid},
};
use core::ptr;
use kernel::{prelude::*, sync::Arc};

/// The context pointer that a ULP gives with a callback.
#[derive(Clone, Copy)]
struct UlpContext(*mut c_void);

// SAFETY: The module never dereferences the pointer. It only passes the pointer to the ULP's
// callback, which the header says runs on a workqueue.
unsafe impl Send for UlpContext {}
// SAFETY: A shared reference only lets the pointer be copied.
unsafe impl Sync for UlpContext {}

impl UlpContext {
    /// A closure that calls this captures the whole wrapper. With `.0` it would capture only the
    /// raw pointer, which is not `Send`.
    fn get(self) -> *mut c_void {
        self.0
    }
}

fn notice_for_c(notice: Result<&Notice, NoticesLost>) -> ferry_notice {
    let mut raw = ferry_notice {
        size: size_of::<ferry_notice>(),
        trap: bindings::FERRY_TRAP_LOST,
        ..Default::default()
    };
    if let Ok(notice) = notice {
        raw.device = notice.device.as_ptr();
        raw.port = notice.port;
        raw.trap = notice.trap.into();
        // SAFETY: `raw.gid` is a writable `union ib_gid`, which has the 16 bytes of a `Gid`.
        unsafe { (&raw mut raw.gid).cast::<Gid>().write(notice.gid) };
    }
    raw
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `notify` must be safe to call with `context` until
/// `ferry_notice_unsubscribe()` has returned. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_notice_subscribe(
    notify: Option<unsafe extern "C" fn(*const ferry_notice, *mut c_void)>,
    context: *mut c_void,
) -> *mut ferry_subscriber {
    handle(|| {
        let (notify, context) = (notify.ok_or(EINVAL)?, UlpContext(context));
        // SAFETY: The caller keeps `notify` and its context valid until it has unsubscribed, which
        // ends the calls of this closure. The notice outlives the call.
        let callback = move |notice: Result<&Notice, NoticesLost>| unsafe {
            notify(&notice_for_c(notice), context.get())
        };
        // SAFETY: The caller is a module that links to this symbol, and so depends on this module.
        let paths = &unsafe { services() }.path;
        Subscriber::new(paths, KBox::new(callback, GFP_KERNEL)?).map(Arc::into_raw)
    })
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `subscriber` must be a handle from `ferry_notice_subscribe()`,
/// and must not be used again. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_notice_unsubscribe(subscriber: *mut ferry_subscriber) {
    // SAFETY: The handle is from `Arc::into_raw` for a `Subscriber`, and the caller gives up its
    // reference.
    unsafe { Arc::<Subscriber>::from_raw(subscriber.cast()) }.stop();
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `attr` must be null or have as many bytes as its `size`, and its
/// `changed` must be safe to call with its `context` until `ferry_mcast_leave()` has returned.
/// Process context.
#[no_mangle]
unsafe extern "C" fn ferry_mcast_join(attr: *const bindings::ferry_mcast_attr) -> *mut ferry_mcast {
    handle(|| {
        // SAFETY: The caller passes null or a sized structure. It links to this symbol, and so
        // depends on this module.
        let (attr, services) = unsafe { (read_sized(attr)?, services()) };
        let changed = attr.changed.filter(|_| attr.reserved == 0).ok_or(EINVAL)?;
        let context = UlpContext(attr.context);
        let callback = move |outcome: Result<&GroupRecord>| {
            let (status, record) = outcome.map_or_else(
                |error| (error.to_errno(), ptr::null()),
                |record| (0, record.as_ptr()),
            );
            // SAFETY: The caller keeps `changed` and its context valid until it has left the group,
            // which ends the calls of this closure. The record is null or outlives the call.
            unsafe { changed(status, record, context.get()) }
        };
        // SAFETY: The record is a field of the local copy `attr`, and so is readable.
        let record = unsafe { GroupRecord::from_raw(&attr.rec) };
        let (groups, device) = (&services.groups, DeviceId::of(attr.device));
        let callback = KBox::new(callback, GFP_KERNEL)?;
        let membership = groups.join(device, attr.port, record, attr.comp_mask, callback)?;
        Ok(Arc::into_raw(membership))
    })
}

/// # Safety
///
/// As `<rdma/ferry_path.h>` says: `mcast` must be a handle from `ferry_mcast_join()`, and must not
/// be used again. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_mcast_leave(mcast: *mut ferry_mcast) {
    // SAFETY: The handle is from `Arc::into_raw` for a `Membership`, and the caller gives up its
    // reference.
    unsafe { Arc::<Membership>::from_raw(mcast.cast()) }.leave();
}

check_signatures!(
    ferry_notice_subscribe,
    ferry_notice_unsubscribe,
    ferry_mcast_join,
    ferry_mcast_leave
);
