// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` that watch a peer's service.

use super::{arc_from_handle, callbacks::peer_info, port_number, read_name};
use crate::{
    bindings::{self, ferry_peer_info},
    capi::{args::read_sized, check_signatures, dest, handle},
    msg::{Client, PeerInfo, PeerTarget, ServiceHandler, ServiceWatch},
    os::task::NoIo,
};
use core::ptr;
use kernel::{prelude::*, sync::Arc};

/// # Invariants
///
/// Until the watch has ended, `changed` can be called with `context`, as the header describes.
struct ChangedCallback {
    changed: unsafe extern "C" fn(*mut c_void, c_int, *const ferry_peer_info),
    context: *mut c_void,
}

// SAFETY: The module never dereferences `context`, and only passes it to the callback, which the
// header does not tie to a thread.
unsafe impl Send for ChangedCallback {}
// SAFETY: A shared reference only allows `on_changed`. Only the watch's work item calls that, and
// its runs never overlap.
unsafe impl Sync for ChangedCallback {}

impl ServiceHandler for ChangedCallback {
    fn on_changed(&self, status: Result<&PeerInfo>) {
        let info = status.map(|peer| peer_info(peer.identity, &peer.addr, peer.has_key));
        let (errno, peer) = match &info {
            Ok(info) => (0, ptr::from_ref(info)),
            Err(error) => (error.to_errno(), ptr::null()),
        };
        // SAFETY: A watch calls its handler only until it has ended, so by the type invariant the
        // function can be called with `context`. `info` outlives the call.
        unsafe { (self.changed)(self.context, errno, peer) }
    }
}

/// # Safety
///
/// `client` must be a valid handle, and `attr` [valid attributes](super). The callback must stay
/// callable until the watch has ended. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_service_watch(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_service_watch_attr,
) -> *mut bindings::ferry_service_watch {
    handle(|| {
        let _no_io = NoIo::enter();
        // SAFETY: The caller passes a valid handle of a `Client`.
        let client = unsafe { arc_from_handle::<Client, _>(client) };
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_sized(attr) }?;
        let (Some(changed), 0) = (attr.changed, attr.reserved) else {
            return Err(EINVAL);
        };
        // SAFETY: In valid attributes, the name is null or a C string.
        let service = unsafe { read_name(attr.service) }?;
        let net = &client.node.net;
        let target = PeerTarget {
            // SAFETY: In valid attributes, this is null or a valid destination. The client's node
            // holds its namespace.
            dest: unsafe { dest::read(attr.dest, net.as_ptr()) }?,
            // SAFETY: In valid attributes, this is null or a valid destination.
            source: unsafe { dest::read_source(attr.source, net) }?,
            port: port_number(attr.port)?,
            pkey: attr.pkey,
            traffic_class: attr.traffic_class,
        };
        let context = attr.context;
        // INVARIANT: The caller keeps the callback callable until the watch has ended.
        let callback = KBox::new(ChangedCallback { changed, context }, GFP_KERNEL)?;
        let watch = ServiceWatch::start(&client, target, service, callback)?;
        Ok(Arc::as_ptr(&watch))
    })
}

/// # Safety
///
/// `watch` must be a valid handle from `ferry_service_watch()`, and must not be used again. Process
/// context.
#[no_mangle]
unsafe extern "C" fn ferry_service_unwatch(watch: *mut bindings::ferry_service_watch) {
    // SAFETY: The caller passes a valid handle of a `ServiceWatch`.
    unsafe { arc_from_handle::<ServiceWatch, _>(watch) }.stop();
}

check_signatures!(ferry_service_watch, ferry_service_unwatch);
