// SPDX-License-Identifier: GPL-2.0

//! The collector: asks the SA for a whole fabric, and publishes the answers as snapshots.
//!
//! The collector has a thread of its own, on which everything blocks. `rounds.rs` is that thread's
//! loop, and `collection.rs` decides what to ask in each round. Hosts are known from
//! `inventory.rs`, and the SM's sweeps from `sm_watch.rs`. `tables.rs` and `paths.rs` fetch the
//! paths into the `model.rs`, and `checks.rs` compares samples with the SA. `client.rs` keeps all
//! of them within the admin's rate.

mod checks;
mod client;
mod collection;
pub mod config;
mod inventory;
mod model;
mod partitions;
mod paths;
mod rounds;
mod sm_watch;
mod standby;
mod tables;

use std::{
    sync::{mpsc, Arc, Mutex},
    thread,
};

use ferry_netlink::Event;

use self::config::CollectorSetup;
use crate::{daemon::Daemon, lock};

/// The lines for `ferry doctor`, which the thread writes.
type Report = Arc<Mutex<Vec<String>>>;

/// A thread that collects. Dropping the value makes the thread end after its current request.
struct Running {
    setup: Arc<CollectorSetup>,
    events: mpsc::Sender<Event>,
    report: Report,
}

/// The collectors, one for each fabric, as the main thread sees them. The `Daemon` owns the only
/// instance.
#[derive(Default)]
pub struct Collectors(Mutex<Vec<Running>>);

impl Collectors {
    /// Starts and stops threads, as the configuration says. A collection takes long, so a thread
    /// whose table is unchanged goes on.
    pub fn configure(&self, daemon: &Arc<Daemon>) -> std::io::Result<()> {
        let (mut running, wanted) = (lock(&self.0), &daemon.setup().collectors);
        running.retain(|running| wanted.contains(&running.setup));
        for setup in wanted.iter().cloned() {
            if running.iter().all(|running| running.setup != setup) {
                let ((events, receiver), report) = (mpsc::channel(), Report::default());
                let rounds =
                    rounds::Rounds::new(daemon.clone(), setup.clone(), receiver, report.clone())?;
                thread::Builder::new()
                    .name("collector".into())
                    .spawn(|| rounds.run())?;
                running.push(Running {
                    setup,
                    events,
                    report,
                });
            }
        }
        Ok(())
    }

    pub fn handle_events(&self, events: &[Event]) {
        for running in lock(&self.0).iter() {
            events
                .iter()
                .for_each(|event| drop(running.events.send(event.clone())));
        }
    }

    pub fn errors(&self) -> Vec<String> {
        let lines = |running: &Running| {
            let (fabric, report) = (&running.setup.fabric, lock(&running.report));
            Vec::from_iter(
                report
                    .iter()
                    .map(|line| format!("the collector of {fabric}: {line}")),
            )
        };
        lock(&self.0).iter().flat_map(lines).collect()
    }
}
