// SPDX-License-Identifier: GPL-2.0

//! Writing the versions of one partition into a directory.
//!
//! The head is written last, so a collector that dies at any point leaves a whole version.

use std::{
    collections::HashMap,
    fs, mem,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;

use super::{
    codec::{Base, Content},
    files::{self, unix_ms, FileNames, Purpose},
    Delta, Head, SigningKey, Snapshot,
};

/// How often the head is written if nothing has changed. After an event, a node can use the
/// snapshot again only when it has a head that is newer than the event.
const HEAD_INTERVAL: Duration = Duration::from_secs(3);
/// How long a file stays once no head names it, for the nodes that are still reading.
const RETENTION: Duration = Duration::from_secs(300);
/// Deltas may always add up to this much before a new base is written.
const DELTA_BYTES_MIN: usize = 64 << 10;

/// The collector has one for each partition.
pub struct Publisher {
    directory: PathBuf,
    names: FileNames,
    key: Arc<SigningKey>,
    head: Head,
    /// What `head` names. `None` before the first base, and after a failed write.
    published: Option<Snapshot>,
    /// The bytes that deltas may still take before a base is cheaper for a node that starts.
    delta_allowance: usize,
    /// The files that have been written, each with the time at which a newer base replaced it.
    files: HashMap<String, Option<Instant>>,
    /// The files of the version that is being written, which no head names yet.
    unnamed_files: Vec<String>,
    head_written: Option<Instant>,
    head_modified: SystemTime,
    next_pruning: Option<Instant>,
}

impl Publisher {
    pub fn new(directory: PathBuf, names: FileNames, key: Arc<SigningKey>, series: u64) -> Self {
        Self {
            directory,
            names,
            key,
            head: Head {
                series,
                ..Head::default()
            },
            published: None,
            delta_allowance: 0,
            files: HashMap::new(),
            unnamed_files: Vec::new(),
            head_written: None,
            head_modified: SystemTime::UNIX_EPOCH,
            next_pruning: None,
        }
    }

    /// Writes a new version if `snapshot` differs from the last one, and returns whether it did.
    pub fn publish(&mut self, snapshot: &Snapshot, as_of: u64, sm_lid: u16) -> Result<bool> {
        let outcome = self.write_version(snapshot, as_of, sm_lid);
        let written = mem::take(&mut self.unnamed_files);
        if outcome.is_err() {
            // On a full disk, each attempt would otherwise take whatever room has come free.
            written
                .iter()
                .for_each(|name| drop(fs::remove_file(self.directory.join(name))));
        } else {
            if !written.is_empty() && self.head.base == self.head.version {
                for replaced in self.files.values_mut() {
                    replaced.get_or_insert_with(Instant::now);
                }
            }
            self.files
                .extend(written.into_iter().map(|name| (name, None)));
        }
        if self.head_written.is_some() {
            self.prune();
        }
        outcome
    }

    fn write_version(&mut self, snapshot: &Snapshot, as_of: u64, sm_lid: u16) -> Result<bool> {
        let version = self.head.version;
        let is_alike =
            |old: &Snapshot| (old.prefix, &old.coverage) == (snapshot.prefix, &snapshot.coverage);
        let old = self.published.take().filter(is_alike);
        let delta = old.map(|old| Delta::between(&old, snapshot));
        if delta.as_ref() != Some(&Delta::default()) {
            self.head.version += 1;
            if !delta.map_or(Ok(false), |delta| self.write_delta(&delta, snapshot))? {
                self.write_base(snapshot)?;
            }
        }
        let is_new = self.head.version != version;
        if is_new
            || self
                .head_written
                .is_none_or(|time| time.elapsed() >= HEAD_INTERVAL)
        {
            self.write_head(as_of, sm_lid)?;
        }
        self.published = Some(snapshot.clone());
        Ok(is_new)
    }

    fn write(&mut self, name: String, bytes: &[u8]) -> Result<()> {
        files::write(
            &self.directory.join(&name),
            bytes,
            Purpose::Publish(SystemTime::now()),
        )?;
        self.unnamed_files.push(name);
        Ok(())
    }

    /// Returns the size of the file.
    fn seal_and_write(&mut self, name: String, content: &impl Content) -> Result<usize> {
        let bytes = self.key.seal(&name, content)?;
        self.write(name, &bytes).map(|()| bytes.len())
    }

    fn write_tables(&mut self, snapshot: &Snapshot, classes: &[super::Class]) -> Result<()> {
        for (class, table) in classes
            .iter()
            .filter_map(|class| snapshot.tables.get_key_value(class))
        {
            let name = self
                .names
                .table(self.head.series, self.head.version, *class);
            self.seal_and_write(name, &**table)?;
        }
        Ok(())
    }

    /// Returns false, and writes nothing, if it is time for a base.
    fn write_delta(&mut self, delta: &Delta, snapshot: &Snapshot) -> Result<bool> {
        let name = self.names.delta(self.head.series, self.head.version);
        let has_room = self.head.version - self.head.base <= Head::DELTAS_MAX;
        let bytes = self.key.seal(&name, delta).ok();
        let Some(bytes) = bytes.filter(|bytes| has_room && bytes.len() <= self.delta_allowance)
        else {
            return Ok(false);
        };
        self.delta_allowance -= bytes.len();
        self.write_tables(snapshot, &delta.written)?;
        self.write(name, &bytes).map(|()| true)
    }

    fn write_base(&mut self, snapshot: &Snapshot) -> Result<()> {
        let mut base = Base {
            snapshot: snapshot.clone(),
            written: Vec::new(),
        };
        base.written
            .extend(mem::take(&mut base.snapshot.tables).keys());
        self.write_tables(snapshot, &base.written)?;
        let size =
            self.seal_and_write(self.names.hosts(self.head.series, self.head.version), &base)?;
        self.delta_allowance = DELTA_BYTES_MIN.max(size / 2);
        self.head.base = self.head.version;
        Ok(())
    }

    fn write_head(&mut self, as_of: u64, sm_lid: u16) -> Result<()> {
        let written = unix_ms().max(self.head.written + 1);
        self.head = Head {
            as_of,
            written,
            sm_lid,
            ..self.head
        };
        // Web servers make a file's ETag of its size and of its time in whole seconds. So no two
        // heads may have the same second.
        self.head_modified = SystemTime::now().max(self.head_modified + Duration::from_secs(1));
        let name = self.names.head();
        let bytes = self.key.seal(&name, &self.head)?;
        files::write(
            &self.directory.join(name),
            &bytes,
            Purpose::Publish(self.head_modified),
        )?;
        self.head_written = Some(Instant::now());
        Ok(())
    }

    /// Deletes this series' old files, and those of earlier series. The first time is one
    /// [`RETENTION`] after the first head, by when no node reads an earlier series any more.
    fn prune(&mut self) {
        let now = Instant::now();
        if now < *self.next_pruning.get_or_insert(now + RETENTION) {
            return;
        }
        self.next_pruning = Some(now + RETENTION);
        self.files
            .retain(|_, replaced| replaced.is_none_or(|time| now < time + RETENTION));
        let directory = self.names.directory();
        let keep = |name: &str| self.files.contains_key(&format!("{directory}/{name}"));
        files::prune(&self.directory.join(directory), RETENTION, keep);
    }
}
