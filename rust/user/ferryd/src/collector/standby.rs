// SPDX-License-Identifier: GPL-2.0

//! Whether a standby has to collect: it does while no other collector writes heads.

use std::{
    io,
    sync::{
        atomic::{AtomicU64, Ordering},
        Arc, Weak,
    },
    thread,
    time::Duration,
};

use super::config::CollectorSetup;
use crate::snapshot::{
    files::{unix_ms, FileNames},
    mirrors::{Fetched, Mirror},
    Head,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Every collector is in the default partition, since the SA is.
const DEFAULT_PARTITION: u16 = 0x7fff;

/// The upper half of each series that one collector writes.
pub fn writer_of(series: u64) -> u32 {
    (series >> 32) as u32
}

pub struct Standby {
    /// When another collector last wrote a head, or else when this one started.
    heard: Arc<AtomicU64>,
    takeover_ms: u64,
}

impl Standby {
    /// Each mirror gets a thread, since a dead machine keeps a request waiting. `writer` tells this
    /// collector's own heads from others in a directory that they share.
    pub fn start(setup: &Arc<CollectorSetup>, writer: u32) -> io::Result<Self> {
        let heard = Arc::new(AtomicU64::new(unix_ms()));
        for mirror in setup.standby_for.clone() {
            let (setup, heard) = (setup.clone(), Arc::downgrade(&heard));
            let listen = move || listen(&setup, &mirror, writer, &heard);
            thread::Builder::new()
                .name("standby".into())
                .spawn(listen)?;
        }
        Ok(Self {
            heard,
            takeover_ms: setup.takeover.as_millis() as u64,
        })
    }

    pub fn is_needed(&self) -> bool {
        unix_ms() > self.heard.load(Ordering::Relaxed) + self.takeover_ms
    }
}

/// Runs until the [`Standby`] is dropped.
fn listen(setup: &CollectorSetup, mirror: &Mirror, writer: u32, heard: &Weak<AtomicU64>) {
    let (name, keys) = (
        FileNames::new(&setup.fabric, DEFAULT_PARTITION).head(),
        setup.key.public(),
    );
    let mut last_written = 0;
    while let Some(heard) = heard.upgrade() {
        if let Ok(Fetched::File(bytes, _)) = mirror.fetch(&name, None) {
            let head = keys.open::<Head>(&name, &bytes).ok();
            if let Some(head) =
                head.filter(|head| writer_of(head.series) != writer && head.written > last_written)
            {
                last_written = head.written;
                heard.fetch_max(head.written.min(unix_ms()), Ordering::Relaxed);
            }
        }
        drop(heard);
        thread::sleep(POLL_INTERVAL);
    }
}
