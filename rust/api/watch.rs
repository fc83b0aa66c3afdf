// SPDX-License-Identifier: GPL-2.0

//! Watches on peers and on their services.

use crate::{
    bindings::{self, ferry_dest, ferry_peer_event, ferry_peer_info, sized},
    client::Registration,
    Client, Peer, Target,
};
use core::ptr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// What has become of a peer, as in `enum ferry_peer_event`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// The peer is alive, and is new to the watch or has had no session for a while.
    Joined,
    /// The peer has announced that it is stopping.
    Left,
    /// The peer has been silent on every lane.
    Died,
    /// The peer is alive in a new incarnation.
    Restarted,
    /// The peer was reported dead, but is alive in the same incarnation.
    Returned,
}

/// A watch on peers or on a service. Dropping the watch ends it, and waits for its callback. The
/// callback of another watch must not drop it.
pub struct Watch {
    _registration: Registration,
}

/// Takes a reference to a watch's callback, which may drop its own watch while it runs.
///
/// # Safety
///
/// `context` must be from `Arc::as_ptr`, and that `Arc<F>` must be alive.
pub(crate) unsafe fn hold<F>(context: *mut c_void) -> Arc<F> {
    // SAFETY: The caller passes the data pointer of a live `Arc<F>`.
    unsafe { ArcBorrow::<F>::from_raw(context.cast()) }.into()
}

/// # Safety
///
/// Only Ferry may call this, for a watch whose context is an `F` in an `Arc`.
unsafe extern "C" fn peer_event<F: Fn(PeerEvent, &Peer)>(
    context: *mut c_void,
    event: ferry_peer_event,
    peer: *const ferry_peer_info,
) {
    let event = match event {
        bindings::FERRY_PEER_JOINED => PeerEvent::Joined,
        bindings::FERRY_PEER_LEFT => PeerEvent::Left,
        bindings::FERRY_PEER_DIED => PeerEvent::Died,
        bindings::FERRY_PEER_RESTARTED => PeerEvent::Restarted,
        bindings::FERRY_PEER_RETURNED => PeerEvent::Returned,
        _ => return,
    };
    // SAFETY: The registration keeps the context while callbacks can start. Ferry passes a peer.
    let (callback, peer) = unsafe { (hold::<F>(context), &*peer) };
    callback(event, &Peer::from_raw(peer));
}

/// # Safety
///
/// Only Ferry may call this, for a watch whose context is an `F` in an `Arc`.
unsafe extern "C" fn service_changed<F: Fn(Result<Peer>)>(
    context: *mut c_void,
    status: c_int,
    peer: *const ferry_peer_info,
) {
    // SAFETY: The registration keeps the context while callbacks can start, and Ferry passes a peer
    // or null.
    let (callback, peer) = unsafe { (hold::<F>(context), peer.as_ref()) };
    callback(to_result(status).and(peer.map(Peer::from_raw).ok_or(ENOENT)));
}

impl Client {
    /// Calls `event` when a peer joins, leaves, dies or restarts. Ferry keeps a session with
    /// `target`. With `None`, it watches every peer that has a session anyway.
    pub fn watch_peers<F>(&self, target: Option<&Target<'_>>, event: F) -> Result<Watch>
    where
        F: Fn(PeerEvent, &Peer) + Send + Sync + 'static,
    {
        let callback = Arc::new(event, GFP_KERNEL)?;
        let context = Arc::as_ptr(&callback).cast_mut().cast();
        let watch = |dest: *const ferry_dest, source| {
            let attr = sized!(ferry_peer_watch_attr {
                dest,
                source,
                event: Some(peer_event::<F>),
                context,
                port: target.map_or(0, |target| target.port.into()),
                pkey: target.map_or(0, |target| target.pkey),
                traffic_class: target.map_or(0, |target| target.traffic_class),
            });
            // SAFETY: The client is registered, and the call copies what `attr` borrows. The
            // registration below keeps the context.
            unsafe { bindings::ferry_peer_watch(self.raw, &attr) }.cast()
        };
        let start = || match target {
            Some(target) => target.with_raw(|dest, source| watch(dest, source)),
            None => watch(ptr::null(), ptr::null()),
        };
        // SAFETY: `start` makes a peer watch of this client, which `ferry_peer_unwatch()` ends.
        let _registration = unsafe {
            Registration::new(self, callback, start, |raw| {
                bindings::ferry_peer_unwatch(raw.cast())
            })
        }?;
        Ok(Watch { _registration })
    }

    /// Calls `changed` with the peer each time that `service` appears at `target`, and with an
    /// error when the service is not to be had.
    pub fn watch_service<F>(&self, target: &Target<'_>, service: &CStr, changed: F) -> Result<Watch>
    where
        F: Fn(Result<Peer>) + Send + Sync + 'static,
    {
        let callback = Arc::new(changed, GFP_KERNEL)?;
        let context = Arc::as_ptr(&callback).cast_mut().cast();
        let watch = |dest: &ferry_dest, source| {
            let attr = sized!(ferry_service_watch_attr {
                dest,
                source,
                service: service.as_char_ptr(),
                changed: Some(service_changed::<F>),
                context,
                port: target.port.into(),
                pkey: target.pkey,
                traffic_class: target.traffic_class,
            });
            // SAFETY: The client is registered, and the call copies what `attr` borrows. The
            // registration below keeps the context.
            unsafe { bindings::ferry_service_watch(self.raw, &attr) }.cast()
        };
        // SAFETY: `watch` makes a service watch of this client, which `ferry_service_unwatch()`
        // ends.
        let _registration = unsafe {
            let end = |raw: *mut c_void| bindings::ferry_service_unwatch(raw.cast());
            Registration::new(self, callback, || target.with_raw(watch), end)
        }?;
        Ok(Watch { _registration })
    }
}
