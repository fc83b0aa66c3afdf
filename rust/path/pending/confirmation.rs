// SPDX-License-Identifier: GPL-2.0

//! Checking a cached path before a stock ULP gets it.
//!
//! A stock ULP never reports a failure, and recovers by asking again, if at all. So each time the
//! destination has to *confirm* the path, by answering a MAD that is sent along it. That shows that
//! the LIDs, the P_Key and the SL still work. If the destination does not answer, the SA is asked.
//! The entry stays meanwhile, because a destination that is briefly out of reach must not cost a
//! path while the SA is away.
//!
//! Only the SA knows whether the MTU, the rate and the choice of SL still hold. So the SA
//! *rechecks* a path when a ULP comes back for one that it has had before.

use super::{
    fetches::{Fetch, Fetches},
    refresh::{may_be_rechecked, Refresher},
    waiter::Waiter,
};
use crate::{
    os::time::now_ms,
    path::{
        cache::{Cache, CachedPath, Node, NodeFlags, PortView, SaFlag, Value},
        context::Context,
    },
    proto::path::{key::Key, sa_load::SaSilence},
    rdma::PathDetails,
    settings, stats,
};

/// Returns the key of the fetch that `waiter` has to wait for before it gets `path`, or `None` if
/// it may have the path now. That key is the path's own, to ask the SA, or that of its
/// confirmation.
pub(super) fn needed_fetch(
    cx: &Context,
    waiter: &mut Waiter,
    path: &CachedPath,
    fetches: &mut Fetches,
    refresher: &mut Refresher,
) -> Option<Key> {
    let (cache, key, now) = (&cx.cache, path.key, now_ms());
    let previous = waiter.confirmation.path.replace(path.details);
    if previous != Some(path.details) {
        waiter.confirmation.is_confirmed = None;
    }
    match waiter.confirmation.is_confirmed {
        Some(true) => {
            cache.with_node(&key, NodeFlags::note_given_to_stock);
            return None;
        }
        Some(false) => return Some(key),
        None => {}
    }

    let view = cache.view();
    let port = key.sa_port().and_then(|serial| view.port(serial));
    if previous.is_none() && port.is_some_and(PortView::has_sa) {
        recheck(cache, waiter, &key, fetches, refresher);
    }
    let sa_is = |flag| port.is_none_or(|port| port.has(flag));
    if now < waiter.confirmation.recheck_ends && !sa_is(SaFlag::Away) {
        return Some(key);
    }
    // A destination that never confirms must not delay every query, so these go straight to the SA.
    let has_failed_before = |node: &Node| NodeFlags::of(node).has(NodeFlags::UNCONFIRMED);
    if !sa_is(SaFlag::Silent) && cache.with_node(&key, has_failed_before) == Some(true) {
        // The destination is still asked, in the background, in case it was only away for a while.
        if fetches.get(&key.confirmation()).is_none() {
            let mut fetch = Fetch::new(&key);
            fetch.path_to_confirm = Some(path.details);
            // If that cannot be done, the SA's answer is enough.
            let _ = fetches.start(&key.confirmation(), fetch, &cache.initial_netns.account);
        }
        return Some(key);
    }
    Some(key.confirmation())
}

/// Whether a ULP that asks for the path in `node` may have seen that path fail. A burst of
/// connections, as at the start of a job, is no sign of that.
fn is_asked_again(cache: &Cache, node: &Node, caller_keeps_path: bool, now: u64) -> bool {
    let flags = NodeFlags::of(node);
    let since_given = (now as u32).wrapping_sub(flags.given_at());
    flags.has(NodeFlags::GIVEN_TO_STOCK)
        && may_be_rechecked(cache, &node.value, now)
        && (caller_keeps_path || since_given >= settings::PATH_RECHECK_MS.get())
}

/// Has the SA recheck a path, if the path is being asked for again. A ULP that would keep the path
/// waits for the SA, as it would without Ferry. For any other, the recheck is a background refresh.
fn recheck(
    cache: &Cache,
    waiter: &mut Waiter,
    key: &Key,
    fetches: &mut Fetches,
    refresher: &mut Refresher,
) {
    let now = now_ms();
    let owned = waiter.query.walked();
    let keeps_path = owned.is_some_and(|owned| owned.query.caller_keeps_path());
    if cache.with_node(key, |node| is_asked_again(cache, node, keeps_path, now)) != Some(true) {
        return;
    }
    if !keeps_path {
        return refresher.recheck(cache, fetches, key);
    }
    if fetches.get(key).is_none() {
        let mut fetch = Fetch::new(key);
        fetch.skips_resolver = true;
        let account = &cache.initial_netns.account;
        if fetches.start(key, fetch, account).is_err() {
            return;
        }
        stats::PATH_REFRESHED.inc();
    }
    // Half of the caller's time is kept for the confirmation, in case the SA does not answer.
    let ends = now + SaSilence::AWAY_AFTER_MS.min(waiter.deadline.saturating_sub(now) / 2);
    waiter.confirmation.recheck_ends = ends;
    waiter.next_walk = ends;
}

/// Counts the outcome of the confirmation with `key`, and notes it in the entry of `path`.
pub(super) fn record(cache: &Cache, key: &Key, path: Option<PathDetails>, is_confirmed: bool) {
    if is_confirmed {
        stats::PATH_CONFIRMED.inc();
    } else {
        stats::PATH_UNCONFIRMED.inc();
    }
    cache.with_node(&key.to_confirm(), |node| {
        // The entry may have been replaced by another path since.
        if Some(node.value.value) == path.map(Value::InfiniBandPath) {
            NodeFlags::assign(node, NodeFlags::UNCONFIRMED, !is_confirmed);
        }
    });
}
