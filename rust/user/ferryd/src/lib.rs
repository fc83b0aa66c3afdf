// SPDX-License-Identifier: GPL-2.0

//! `ferryd`, the resolver of the `rdma_ferry` module and a replacement for ibacm.
//!
//! The kernel holds the only cache. `link` takes the kernel's questions through
//! [`steering`] to the [`provider`]s; `server` takes clients' requests through
//! `caller` to the kernel. [`fair`] divides the daemon among those clients.

pub mod access;
pub mod acm;
mod caller;
pub mod config;
pub mod daemon;
pub mod fair;
pub mod formats;
mod interfaces;
mod kernel;
mod late_files;
mod link;
mod listeners;
pub mod logging;
pub mod peer;
mod port_id;
pub mod provider;
mod server;
pub mod setup;
mod stats;
pub mod steering;
mod systemd;
#[cfg(test)]
mod testing;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A task that panicked takes only its own request with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
