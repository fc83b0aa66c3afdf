// SPDX-License-Identifier: GPL-2.0

//! Changes of a namespace's routes.
//!
//! The kernel announces some route changes before it makes them. So each change is stamped twice:
//! at once, and again when the change must be visible, which invalidates whatever was looked up in
//! between. Waiting for the change to be visible takes the RTNL, so a work item does that, and
//! never the engine.

use crate::{
    os::{
        net::Net,
        route,
        route_watch::RouteListener,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::{
        cache::{DependencyNode, Netns},
        context::Context,
    },
    proto::path::routes::{Change, Prefix},
    rdma::Gid,
    settings,
};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Full, Relaxed, Release},
        Arc, ArcBorrow,
    },
};

/// The addresses that are tracked singly in the initial namespace, and in any other.
const HOST_DEPENDENCIES_MAX: usize = 1 << 17;
const DEPENDENCIES_MAX: usize = 1 << 13;
/// Longer than resolving an address can take.
const RESOLUTION_MS: u64 = 60_000;

/// Starts to track a namespace's routes, unless that has been done. Returns whether they are
/// tracked already; until then none may be cached. Only the engine calls this.
pub(crate) fn track(cx: &Context, netns: &Arc<Netns>) -> Result<bool> {
    if !netns.route_tracking_started.load(Relaxed) {
        let tracker = RouteTracker::new(cx, netns, true)?;
        netns.route_tracking_started.store(true, Relaxed);
        tracker.kick();
    }
    Ok(netns.routes_tracked.load(Acquire))
}

/// Notes that an entry is about to depend on the route to `address`, or on `address` as a
/// neighbour.
pub(crate) fn add_dependency(cx: &Context, netns: &Arc<Netns>, address: Gid) -> Result {
    let negative_ttl = settings::PATH_NEGATIVE_TTL_MS.get();
    let ttl = settings::PATH_TTL_MS.get().max(negative_ttl);
    let until = now_ms() + RESOLUTION_MS + u64::from(ttl);
    let charging = netns.account.charge_allocations();
    let node = DependencyNode::new(netns.account.flags_under_shared_lock()).ok();
    drop(charging);
    let limit = if netns.account.is_host() {
        HOST_DEPENDENCIES_MAX
    } else {
        DEPENDENCIES_MAX
    };
    let ignored = netns.dependencies.lock().add(address, until, node, limit);
    if let Some(prefix) = ignored {
        let tracker = RouteTracker::new(cx, netns, false)?;
        tracker.as_arc_borrow().invalidate([prefix]);
    }
    Ok(())
}

/// Listens to one namespace's route changes, and is the work item that stamps them the second time.
///
/// The namespace's rtnetlink socket owns it. [`add_dependency`] makes further, short-lived ones,
/// which do not listen.
#[pin_data]
struct RouteTracker {
    cx: Context,
    netns: Arc<Netns>,
    /// The next run has to open the socket.
    must_listen: Atomic<bool>,
    /// The socket has overflowed.
    has_lost_messages: Atomic<bool>,
    #[pin]
    work: Work<Self>,
}

impl RouteTracker {
    fn new(cx: &Context, netns: &Arc<Netns>, must_listen: bool) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            cx: cx.clone(),
            netns: netns.clone(),
            must_listen: Atomic::new(must_listen),
            has_lost_messages: Atomic::new(false),
            work <- new_work!(&cx.workqueue),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Stamps the prefixes for the first time. Any context.
    fn invalidate(self: ArcBorrow<'_, Self>, prefixes: impl IntoIterator<Item = Prefix>) {
        for Prefix { start, bits } in prefixes {
            let stamp = self.cx.cache.stamp();
            self.netns
                .invalidations
                .route_announced(&start, bits, stamp);
            self.kick();
        }
    }
}

impl RouteListener for RouteTracker {
    fn routes_change(self: ArcBorrow<'_, Self>, change: Change) {
        let dependencies = &self.netns.dependencies;
        let prefixes = dependencies.lock().on_route_change(change, now_ms());
        self.invalidate(prefixes.into_iter().flatten());
    }

    fn messages_lost(self: ArcBorrow<'_, Self>) {
        self.has_lost_messages.store(true, Release);
        self.invalidate(Prefix::ALL);
    }
}

impl Task for RouteTracker {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let (cx, netns) = (&this.cx, &this.netns);
        if this.must_listen.xchg(false, Relaxed) {
            let net = Net::find(netns.net).ok_or(ENODEV);
            let watched = net.and_then(|net| cx.routes.watch(&net, this.clone()));
            let is_listening = watched.is_ok();
            // A change that was announced just before the socket opened may not have been made yet.
            route::synchronize();
            netns.routes_tracked.store(is_listening, Release);
            netns.route_tracking_started.store(is_listening, Relaxed);
            return;
        }
        if this.has_lost_messages.xchg(false, Full) {
            cx.routes.resume(netns.net);
            // More messages may have been lost until the socket resumed.
            this.as_arc_borrow().invalidate(Prefix::ALL);
        }
        let announced = cx.cache.stamp();
        route::synchronize();
        let settled = cx.cache.stamp();
        netns.invalidations.routes_settled(announced, settled);
        cx.report_in(netns, None);
    }
}
