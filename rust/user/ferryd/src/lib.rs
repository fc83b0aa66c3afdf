// SPDX-License-Identifier: GPL-2.0

//! `ferryd`, the resolver of the `rdma_ferry` module and a replacement for ibacm.
//!
//! The kernel holds the only cache of paths. The daemon has two sides, which meet in the kernel:
//! `resolver` answers the kernel's *questions* from the *providers*, and `server` turns the
//! *requests* of local clients into *queries* to the kernel.
//!
//! # Threads
//!
//! The main thread runs a single-threaded tokio runtime, which [`daemon`] starts. Its tasks share
//! one [`daemon::Daemon`], and none of them may block:
//!
//! - the main task accepts clients, handles signals and polls for missing files;
//! - each client's connection has a task;
//! - the resolver has a task, and spawns one for each question and for each port's preload.
//!
//! Whatever blocks runs in tokio's blocking pool: a query that waits in the kernel, a DNS lookup,
//! a request to the SA, a poll of a mirror, and the reading of files. All that comes from files is
//! in one [`setup::Setup`], which a reload replaces whole. The `collector` has a thread of its own.
//!
//! # A question from the kernel
//!
//! 1. A query misses the kernel's cache, and the module sends a question to the socket in
//!    `resolver/socket.rs`. `resolver.rs` reads the question and spawns a task for it.
//! 2. `resolver/answerer.rs` finds the client that waits for the destination, if there is one
//!    (`shares/waiters.rs`), so that the lookup counts against that client's share.
//! 3. [`dispatch::answer`] asks the providers that cover the port and partition, in order.
//! 4. The answer goes back on the same socket. `resolver/answer_table.rs` remembers the answers for
//!    names and addresses, so that they can be withdrawn if an event makes them wrong.
//!
//! # A request from librdmacm
//!
//! 1. `server.rs` accepts the connection. The socket tells the kind of client (`listeners.rs`),
//!    and `credentials.rs` tells the user.
//! 2. `acm/message.rs` parses a request, and `acm/service.rs` turns it into a query.
//! 3. `caller.rs` checks the [`access`] rules, and looks in the kernel's cache through `kernel.rs`.
//! 4. On a miss, `caller.rs` charges the user's [`shares`], registers a waiter, and lets the query
//!    wait in the kernel. The kernel may now send a question, as above, or ask the fabric.
//! 5. `acm/service.rs` turns the path into the reply.
//!
//! `ib_acme` goes the same way. `ferry` sends its query as JSON, and joins at step 3. So
//! does the library that `ferry run` preloads, through `server/preloaded.rs`.
//!
//! `Documentation/internals.rst` says how to add a provider.

pub mod access;
pub mod acm;
mod caller;
mod collector;
pub mod config;
pub mod credentials;
pub mod daemon;
pub mod dispatch;
pub mod formats;
mod interfaces;
mod kernel;
mod listeners;
pub mod logging;
pub mod look_up;
mod missing_files;
mod port_id;
pub mod provider;
mod resolver;
pub mod sa;
mod server;
pub mod setup;
pub mod shares;
pub mod snapshot;
mod stats;
mod systemd;
#[cfg(test)]
mod testing;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex, ignoring poison, so that a task that panics fails only its own request.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
