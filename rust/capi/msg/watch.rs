// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` that watch peers.

use super::{arc_from_handle, callbacks::peer_info, port_number};
use crate::{
    bindings::{self, ferry_peer_event, ferry_peer_info},
    capi::{args::read_grown, check_signatures, dest, handle},
    msg::{Client, Member, PeerEvent, PeerTarget, PeerWatch, WatchHandler},
    os::task::NoIo,
};
use kernel::{prelude::*, sync::Arc};

/// # Invariants
///
/// Until the watch has ended, `event` can be called with `context`, as the header describes.
struct WatchCallback {
    event: unsafe extern "C" fn(*mut c_void, ferry_peer_event, *const ferry_peer_info),
    context: *mut c_void,
}

// SAFETY: The module never dereferences `context`, and only passes it to the callback, which the
// header does not tie to a thread.
unsafe impl Send for WatchCallback {}
// SAFETY: A shared reference only allows `on_event`. Only the watch's work item calls that, and its
// runs never overlap.
unsafe impl Sync for WatchCallback {}

impl WatchHandler for WatchCallback {
    fn on_event(&self, member: &Member) {
        let event = match member.event {
            PeerEvent::Joined => bindings::FERRY_PEER_JOINED,
            PeerEvent::Left => bindings::FERRY_PEER_LEFT,
            PeerEvent::Died => bindings::FERRY_PEER_DIED,
            PeerEvent::Restarted => bindings::FERRY_PEER_RESTARTED,
            PeerEvent::Returned => bindings::FERRY_PEER_RETURNED,
        };
        let info = peer_info(member.identity, &member.addr(), member.has_key);
        // SAFETY: A watch calls its handler only until it has ended, so by the type invariant the
        // function can be called with `context`. `info` outlives the call.
        unsafe { (self.event)(self.context, event, &info) }
    }
}

/// # Safety
///
/// `client` must be a valid handle, and `attr` [valid attributes](super). The callback must stay
/// callable until the watch has ended. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_peer_watch(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_peer_watch_attr,
) -> *mut bindings::ferry_peer_watch {
    handle(|| {
        let _no_io = NoIo::enter();
        let oldest_size = core::mem::offset_of!(bindings::ferry_peer_watch_attr, source);
        // SAFETY: The caller passes a valid handle of a `Client`.
        let client = unsafe { arc_from_handle::<Client, _>(client) };
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_grown(attr, oldest_size) }?;
        let (Some(event), 0) = (attr.event, attr.reserved) else {
            return Err(EINVAL);
        };
        let port = port_number(attr.port)?;
        let net = &client.node.net;
        // SAFETY: In valid attributes, this is null or a valid destination.
        let source = unsafe { dest::read_source(attr.source, net) }?;
        // SAFETY: In valid attributes, this is a valid destination unless it is null. The client's
        // node holds its namespace.
        let dest = (!attr.dest.is_null()).then(|| unsafe { dest::read(attr.dest, net.as_ptr()) });
        let target = dest.transpose()?.map(|dest| PeerTarget {
            dest,
            source,
            port,
            pkey: attr.pkey,
            traffic_class: attr.traffic_class,
        });
        let context = attr.context;
        // INVARIANT: The caller keeps the callback callable until the watch has ended.
        let callback = KBox::new(WatchCallback { event, context }, GFP_KERNEL)?;
        Ok(Arc::as_ptr(&PeerWatch::start(&client, target, callback)?))
    })
}

/// # Safety
///
/// `watch` must be a valid handle from `ferry_peer_watch()`, and must not be used again. Process
/// context.
#[no_mangle]
unsafe extern "C" fn ferry_peer_unwatch(watch: *mut bindings::ferry_peer_watch) {
    // SAFETY: The caller passes a valid handle of a `PeerWatch`.
    unsafe { arc_from_handle::<PeerWatch, _>(watch) }.stop();
}

check_signatures!(ferry_peer_watch, ferry_peer_unwatch);
