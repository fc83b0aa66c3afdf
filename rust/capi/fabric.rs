// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_path.h>` for notices and multicast. A handle owns a reference.

use super::{args::read_sized, check_signatures, handle, services};
use crate::{
    bindings::{self, ferry_mcast, ferry_notice, ferry_subscriber},
    path::{Membership, Notice, NoticesLost, Subscriber},
    rdma::{multicast::GroupRecord, DeviceId, Gid},
};
use core::ptr;
use kernel::{prelude::*, sync::Arc};

/// A ULP's pointer, which the header tells it is used on any thread.
#[derive(Clone, Copy)]
struct Context(*mut c_void);

// SAFETY: It is only handed back.
unsafe impl Send for Context {}
// SAFETY: As above.
unsafe impl Sync for Context {}

impl Context {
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
        (raw.device, raw.port, raw.trap) =
            (notice.device.as_ptr(), notice.port, notice.trap.into());
        // SAFETY: C's GID is 16 bytes too.
        unsafe { (&raw mut raw.gid).cast::<Gid>().write(notice.gid) };
    }
    raw
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_notice_subscribe(
    notify: Option<unsafe extern "C" fn(*const ferry_notice, *mut c_void)>,
    context: *mut c_void,
) -> *mut ferry_subscriber {
    handle(|| {
        let (notify, context) = (notify.ok_or(EINVAL)?, Context(context));
        // SAFETY: The caller unsubscribes before the callback's code or context goes.
        let callback = move |notice: Result<&Notice, NoticesLost>| unsafe {
            notify(&notice_for_c(notice), context.get())
        };
        // SAFETY: The caller holds the module.
        let paths = &unsafe { services() }.path;
        Subscriber::new(paths, KBox::new(callback, GFP_KERNEL)?).map(Arc::into_raw)
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_notice_unsubscribe(subscriber: *mut ferry_subscriber) {
    // SAFETY: The caller gives up the handle with its reference.
    unsafe { Arc::<Subscriber>::from_raw(subscriber.cast()) }.stop();
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_mcast_join(attr: *const bindings::ferry_mcast_attr) -> *mut ferry_mcast {
    handle(|| {
        // SAFETY: The caller passes valid attributes, and holds the module.
        let (attr, services) = unsafe { (read_sized(attr)?, services()) };
        let changed = attr.changed.filter(|_| attr.reserved == 0).ok_or(EINVAL)?;
        let context = Context(attr.context);
        let callback = move |outcome: Result<&GroupRecord>| {
            let (status, record) = outcome.map_or_else(
                |error| (error.to_errno(), ptr::null()),
                |it| (0, it.as_ptr()),
            );
            // SAFETY: The caller leaves before the callback's code or context goes.
            unsafe { changed(status, record, context.get()) }
        };
        // SAFETY: It is part of our copy.
        let record = unsafe { GroupRecord::from_raw(&attr.rec) };
        services
            .groups
            .join(
                DeviceId::of(attr.device),
                attr.port,
                record,
                attr.comp_mask,
                KBox::new(callback, GFP_KERNEL)?,
            )
            .map(Arc::into_raw)
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_mcast_leave(mcast: *mut ferry_mcast) {
    // SAFETY: The caller gives up the handle with its reference.
    unsafe { Arc::<Membership>::from_raw(mcast.cast()) }.leave();
}

check_signatures!(
    ferry_notice_subscribe,
    ferry_notice_unsubscribe,
    ferry_mcast_join,
    ferry_mcast_leave
);
