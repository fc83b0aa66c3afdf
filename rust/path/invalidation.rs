// SPDX-License-Identifier: GPL-2.0

//! What each event does to the cache.
//!
//! Each event's handler does the same three things, in this order, without the engine's mutex:
//!
//! 1. It records a stamp, which at once invalidates the entries and the outstanding fetches that
//!    were asked for earlier.
//! 2. It may request a sweep, which frees those entries later.
//! 3. It reports the change, which has the waiters and watches concerned walk again.
//!
//! | module | events |
//! |---|---|
//! | [`port`] | the RDMA core's port events, and the SA's notices |
//! | [`net`] | interfaces and neighbours |
//! | [`routes`] | routes, rules and next hops |
//! | [`topology`] | the engine's side of port events: reading a port again, and publishing a view |

pub(super) mod net;
pub(super) mod port;
pub(super) mod routes;
pub(super) mod topology;
