// SPDX-License-Identifier: GPL-2.0

//! Data files that were not there at the start or the last reload, as OpenSM's dump is not
//! until its first sweep.
//!
//! They are polled, since inotify sees neither another machine's writes to a shared file system
//! nor a directory that is yet to be mounted.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ferry_netlink::port::Port;
use tokio::{task, time::sleep};

use crate::{daemon::Daemon, lock, setup::Setup, steering::Assignment};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The length and the modification time of each of a provider's missing files that has come.
type Sighting = Vec<(u64, SystemTime)>;

#[derive(Clone, Default)]
struct Watch {
    seen: Sighting,
    /// What was last read, so that a wrong file is reported once.
    tried: Sighting,
}

impl Watch {
    /// Returns whether the provider has read something. It may block.
    fn poll(&mut self, assignment: &Assignment, ports: &[Port]) -> bool {
        let look = |file| {
            let metadata = fs::metadata(file).ok()?;
            Some((metadata.len(), metadata.modified().ok()?))
        };
        let missing = assignment.provider.missing_files();
        let now: Sighting = missing.iter().filter_map(look).collect();
        // A file that has changed since the last look may be half written.
        let is_settled = std::mem::replace(&mut self.seen, now) == self.seen;
        if !is_settled || self.seen.is_empty() || self.seen == self.tried {
            return false;
        }
        let problems = assignment.provider.load_missing(ports).err();
        let problems = problems.map(|it| it.0).unwrap_or_default();
        problems.iter().for_each(|problem| log::error!("{problem}"));
        *lock(&assignment.late_error) = problems.first().cloned();
        match problems.is_empty() {
            true => *self = Self::default(),
            false => self.tried.clone_from(&self.seen),
        }
        problems.is_empty()
    }
}

/// Serves each setup in turn, for as long as the daemon runs.
pub async fn run(daemon: &Daemon) {
    let mut setups = daemon.setups.subscribe();
    loop {
        let setup = setups.borrow_and_update().clone();
        tokio::select! {
            _ = setups.changed() => {}
            () = load_all(daemon, setup) => drop(setups.changed().await),
        }
    }
}

/// Returns when no file is missing.
async fn load_all(daemon: &Daemon, setup: Arc<Setup>) {
    let mut watches = vec![Watch::default(); setup.providers.len()];
    let lacks_files = |it: &Assignment| !it.provider.missing_files().is_empty();
    while setup.providers.iter().any(lacks_files) {
        sleep(POLL_INTERVAL).await;
        let (setup, ports) = (setup.clone(), daemon.kernel.ports());
        let polling = task::spawn_blocking(move || {
            let mut has_read = false;
            for (watch, assignment) in watches.iter_mut().zip(&setup.providers) {
                has_read |= watch.poll(assignment, &ports);
            }
            (watches, has_read)
        });
        let Ok((polled, has_read)) = polling.await else {
            return;
        };
        watches = polled;
        if has_read {
            daemon.file_read.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{gids_of, infiniband, Site};

    #[tokio::test]
    async fn a_file_is_read_once_it_has_come_is_whole_and_is_right() {
        let site = Site::new("late", &[("early", "a fe80::1")]);
        let setup = site.setup("[[provider]]\ntype = 'hosts'\nfiles = ['late', 'early']");
        let (hosts, ports) = (&setup.providers[0], [infiniband("ib", 1)]);
        let mut watch = Watch::default();
        let mut polls = || [(); 3].map(|()| watch.poll(hosts, &ports));
        assert_eq!(polls(), [false; 3]);
        assert!(hosts.troubles()[0].starts_with("the hosts provider waits for "));

        site.write("late", "a fe80:");
        assert_eq!(polls(), [false; 3]);
        assert!(hosts.troubles()[1].contains("late:1: 'fe80:' is not a GID"));
        assert_eq!(gids_of("a", &setup, &ports).await, [1]);

        site.write("late", "a fe80::2");
        assert_eq!(polls(), [false, true, false]);
        assert_eq!(hosts.troubles(), [""; 0]);
        assert_eq!(gids_of("a", &setup, &ports).await, [2, 1]);
    }
}
