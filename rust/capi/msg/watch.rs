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
/// The function can be called as the header describes, with `context`.
struct WatchCallback {
    event: unsafe extern "C" fn(*mut c_void, ferry_peer_event, *const ferry_peer_info),
    context: *mut c_void,
}

// SAFETY: The header tells clients that callbacks come from any thread.
unsafe impl Send for WatchCallback {}
// SAFETY: A watch makes one call at a time.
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
        // SAFETY: By the invariant. The description outlives the call.
        unsafe { (self.event)(self.context, event, &info) }
    }
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_peer_watch(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_peer_watch_attr,
) -> *mut bindings::ferry_peer_watch {
    handle(|| {
        let _no_io = NoIo::enter();
        let least = core::mem::offset_of!(bindings::ferry_peer_watch_attr, source);
        // SAFETY: The caller passes a client's handle and valid attributes.
        let (client, attr) = unsafe {
            (
                arc_from_handle::<Client, _>(client),
                read_grown(attr, least)?,
            )
        };
        let event = attr.event.filter(|_| attr.reserved == 0).ok_or(EINVAL)?;
        let port = port_number(attr.port)?;
        let net = &client.node.net;
        // SAFETY: It is a member of valid attributes.
        let source = unsafe { dest::read_source(attr.source, net) }?;
        // SAFETY: It is a member of valid attributes, and the node holds its namespace.
        let dest = (!attr.dest.is_null()).then(|| unsafe { dest::read(attr.dest, net.as_ptr()) });
        let target = dest.transpose()?.map(|dest| PeerTarget {
            dest,
            source,
            port,
            pkey: attr.pkey,
            traffic_class: attr.traffic_class,
        });
        // INVARIANT: The callback stays until the watch has ended.
        let context = attr.context;
        let callback = KBox::new(WatchCallback { event, context }, GFP_KERNEL)?;
        Ok(Arc::as_ptr(&PeerWatch::start(&client, target, callback)?))
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_peer_unwatch(watch: *mut bindings::ferry_peer_watch) {
    // SAFETY: The caller passes a watch's handle.
    unsafe { arc_from_handle::<PeerWatch, _>(watch) }.stop();
}

check_signatures!(ferry_peer_watch, ferry_peer_unwatch);
