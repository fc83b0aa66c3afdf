// SPDX-License-Identifier: GPL-2.0

//! Changes of interfaces and neighbours. The handlers run in the kernel's notifier chains, and do
//! not sleep.

use crate::{
    os::{net::NetId, net_events::Neighbour, time::now_ms},
    path::{
        cache::{Changed, Netns},
        context::Context,
    },
    proto::path::invalidation::Hop,
    rdma::Gid,
};
use kernel::sync::{atomic::Relaxed, rcu};

/// A namespace that has no [`Netns`] has no entries either, so its events are ignored.
fn with_netns(cx: &Context, net: NetId, f: impl FnOnce(&Netns)) {
    let guard = rcu::read_lock();
    if let Some(netns) = cx.cache.view_rcu(&guard).netns(net) {
        f(netns);
    }
}

pub(crate) fn interface_changed(cx: &Context, net: NetId, ifindex: u32) {
    with_netns(cx, net, |netns| {
        let stamp = cx.cache.stamp();
        netns.invalidations.interface_changed(ifindex, stamp);
        if netns.routes_tracked.load(Relaxed) {
            cx.report_in(netns, None);
        }
    });
}

pub(crate) fn all_routes_changed(cx: &Context, net: NetId) {
    with_netns(cx, net, |netns| {
        netns.invalidations.all_routes_changed(cx.cache.stamp());
        cx.report_in(netns, None);
    });
}

/// The part of a neighbour's link address that a path depends on: all of a MAC address, or the GID
/// at the end of an IPoIB address, which starts with a queue pair number.
fn path_part_of(link: &[u8]) -> &[u8] {
    &link[link.len().saturating_sub(size_of::<Gid>())..]
}

pub(crate) fn neighbour_updated(cx: &Context, neighbour: &Neighbour<'_>) {
    with_netns(cx, neighbour.net, |netns| {
        // The neighbour is read under the lock, so that of two racing events the later state wins.
        let mut dependencies = netns.dependencies.lock();
        let hop = neighbour.with_link_address(|link| {
            Hop::neighbour(neighbour.ifindex, &neighbour.address, path_part_of(link))
        });
        let invalidations = &netns.invalidations;
        let has_changed = dependencies.on_neighbour_update(&neighbour.address, hop, now_ms())
            && invalidations.neighbour_updated(&hop, cx.cache.stamp());
        drop(dependencies);
        if has_changed && netns.routes_tracked.load(Relaxed) {
            cx.report_in(netns, Some(Changed::neighbour(neighbour.net, &hop)));
        }
    });
}
