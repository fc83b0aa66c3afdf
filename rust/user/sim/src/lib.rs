// SPDX-License-Identifier: GPL-2.0

//! Runs the module's own message protocol between simulated nodes, in virtual time.
//!
//! A seed decides everything: the nodes' buffers, what their clients do, the faults, and the delay
//! of each wake-up and packet. Nothing runs unless the protocol asked for it to be woken, so a lost
//! wake-up is a hang. A broken contract is a panic.

mod client;
mod device;
mod fabric;
mod history;
pub mod host;
mod node;
mod queue;
pub mod scenario;
mod schedule;
mod setup;
mod workload;
mod world;

pub use schedule::{run, run_forged, Faults, Patch};
pub use world::Tally;
