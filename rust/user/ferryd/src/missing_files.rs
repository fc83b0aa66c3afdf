// SPDX-License-Identifier: GPL-2.0

//! Loading the data files that were missing at the start or the last reload. OpenSM's dump, for
//! example, is missing until OpenSM's first sweep.
//!
//! The files are polled, since inotify sees neither another machine's writes to a shared file
//! system nor a directory that is yet to be mounted.

use std::{
    fs,
    sync::Arc,
    time::{Duration, SystemTime},
};

use ferry_netlink::Port;
use tokio::{task, time::sleep};

use crate::{daemon::Daemon, dispatch::ConfiguredProvider, lock, setup::Setup};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The length and the modification time of each missing file of a provider that has appeared.
type FileStamps = Vec<(u64, SystemTime)>;

/// The polling state of one provider. [`load_all`] owns it, and lends it to the blocking pool.
#[derive(Clone, Default)]
struct FilePoller {
    /// The files as they were at the last poll.
    seen: FileStamps,
    /// The files as they were when loading last failed, so that a wrong file is reported once.
    tried: FileStamps,
}

impl FilePoller {
    /// Loads the provider's missing files once they have stopped changing. Returns whether it has
    /// loaded any. It may block.
    fn poll(&mut self, configured: &ConfiguredProvider, ports: &[Port]) -> bool {
        let stamp = |file| {
            let metadata = fs::metadata(file).ok()?;
            Some((metadata.len(), metadata.modified().ok()?))
        };
        let missing = configured.provider.missing_files();
        let now: FileStamps = missing.iter().filter_map(stamp).collect();
        // A file that has changed since the last poll may be half written.
        let is_settled = std::mem::replace(&mut self.seen, now) == self.seen;
        if !is_settled || self.seen.is_empty() || self.seen == self.tried {
            return false;
        }
        let problems = configured.provider.load_missing(ports).err();
        let problems = problems.map(|problems| problems.0).unwrap_or_default();
        problems.iter().for_each(|problem| log::error!("{problem}"));
        *lock(&configured.load_error) = problems.first().cloned();
        if problems.is_empty() {
            *self = Self::default()
        } else {
            self.tried.clone_from(&self.seen)
        }
        problems.is_empty()
    }
}

/// Polls for the missing files of the current setup, starting again after each reload. It never
/// returns.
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
    let mut pollers = vec![FilePoller::default(); setup.providers.len()];
    let lacks_files =
        |configured: &ConfiguredProvider| !configured.provider.missing_files().is_empty();
    while setup.providers.iter().any(lacks_files) {
        sleep(POLL_INTERVAL).await;
        let (setup, ports) = (setup.clone(), daemon.kernel.ports());
        let polling = task::spawn_blocking(move || {
            let mut has_read = false;
            for (poller, configured) in pollers.iter_mut().zip(&setup.providers) {
                has_read |= poller.poll(configured, &ports);
            }
            (pollers, has_read)
        });
        let Ok((polled, has_read)) = polling.await else {
            return;
        };
        pollers = polled;
        if has_read {
            daemon.data_changed.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{gids_of, infiniband, ConfigDir};

    #[tokio::test]
    async fn a_file_is_read_once_it_has_come_is_whole_and_is_right() {
        let dir = ConfigDir::new("late", &[("early", "a fe80::1")]);
        let setup = dir.setup("[[provider]]\ntype = 'hosts'\nfiles = ['late', 'early']");
        let (hosts, ports) = (&setup.providers[0], [infiniband("ib", 1)]);
        let mut poller = FilePoller::default();
        let mut polls = || [(); 3].map(|()| poller.poll(hosts, &ports));
        assert_eq!(polls(), [false; 3]);
        assert!(hosts.errors()[0].starts_with("the hosts provider waits for "));

        dir.write("late", "a fe80:");
        assert_eq!(polls(), [false; 3]);
        assert!(hosts.errors()[1].contains("late:1: 'fe80:' is not a GID"));
        assert_eq!(gids_of("a", &setup, &ports).await, [1]);

        dir.write("late", "a fe80::2");
        assert_eq!(polls(), [false, true, false]);
        assert_eq!(hosts.errors(), [""; 0]);
        assert_eq!(gids_of("a", &setup, &ports).await, [2, 1]);
    }
}
