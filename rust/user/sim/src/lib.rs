// SPDX-License-Identifier: GPL-2.0

//! Runs the module's own message protocol between simulated nodes, in virtual time.
//!
//! A seed decides everything: the nodes' buffers, what their clients do, the faults, and the delay
//! of each wake-up and packet. Nothing runs unless the protocol asked for it to be woken, so a lost
//! wake-up is a hang. A broken contract is a panic.
//!
//! One thread runs everything. `World` owns all objects, which refer to each other by their indices
//! in its tables. Most modules add methods to `World`.
//!
//! | module | simulates or checks |
//! |---|---|
//! | `world` | the clock, and the tasks that are due |
//! | `schedule`, `scenario` | whole runs: random with faults, or fixed and without |
//! | `workload`, `client` | the clients' calls, and their callbacks |
//! | `history` | that what was delivered agrees with what was sent |
//! | `node`, `setup`, `queue` | the host's work for sessions, new connections and queues |
//! | `device`, `fabric` | MRs and transfers, and the network |
//! | `host` | the types that the protocol is generic over |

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
