// SPDX-License-Identifier: GPL-2.0

//! The files of a partition: their names, the head that says which are current, and how they are
//! read and written.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
    time::{Duration, SystemTime},
};

use anyhow::{ensure, Context, Result};
use serde::{Deserialize, Serialize};

use super::{Class, FILE_BYTES_MAX};

/// The name of a fabric for which the admin has chosen none.
pub const DEFAULT_FABRIC: &str = "default";

/// The only file that ever changes. Its times are milliseconds of Unix time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// A random number for one run of a collector. Versions count within a series.
    pub series: u64,
    pub base: u64,
    pub version: u64,
    /// The version has every change that the collector could have known of by this time.
    pub as_of: u64,
    /// Later in each head than in the one before.
    pub written: u64,
    pub sm_lid: u16,
}

impl Head {
    /// The most deltas after a base. A node that starts has to fetch each of them.
    pub const DELTAS_MAX: u64 = 256;
}

/// The time now, as a head has it.
pub fn unix_ms() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis() as u64
}

/// A fabric's name becomes part of paths and URLs.
pub fn check_fabric_name(name: &str) -> Result<(), &'static str> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let is_valid = (1..=64).contains(&name.len()) && name.bytes().all(is_allowed);
    is_valid
        .then_some(())
        .ok_or("a fabric's name has 1 to 64 letters, digits, '-' and '_'")
}

/// The names of one partition's files, from the top of the directory that the collector writes.
#[derive(Clone)]
pub struct FileNames(String);

impl FileNames {
    pub fn new(fabric: &str, partition: u16) -> Self {
        Self(format!("{fabric}/{partition:04x}"))
    }

    pub fn directory(&self) -> &str {
        &self.0
    }

    pub fn head(&self) -> String {
        format!("{}/head", self.0)
    }

    pub fn hosts(&self, series: u64, version: u64) -> String {
        format!("{}/{series:016x}-{version}.hosts", self.0)
    }

    pub fn delta(&self, series: u64, version: u64) -> String {
        format!("{}/{series:016x}-{version}.delta", self.0)
    }

    pub fn table(&self, series: u64, version: u64, class: Class) -> String {
        format!("{}/{series:016x}-{version}-{class}.paths", self.0)
    }
}

/// Whether the name, without its directory, is that of an immutable file or of a file that was
/// being written. Nothing else is ever deleted.
pub fn is_disposable(name: &str) -> bool {
    name.starts_with(TEMPORARY)
        || [".hosts", ".delta", ".paths"]
            .iter()
            .any(|end| name.ends_with(end))
}

const TEMPORARY: &str = ".ferryd-";

/// Reads no more than a file may have.
pub fn read_all(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(FILE_BYTES_MAX as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= FILE_BYTES_MAX,
        "it has more than {} MiB",
        FILE_BYTES_MAX >> 20
    );
    Ok(bytes)
}

/// `None` if the file does not exist.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        file => read_all(file?).map(Some),
    }
}

/// Who may read what [`write`] creates, and how much the writer cares that it lasts.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// For a web server, with this time of modification. After a crash, the collector writes a new
    /// series anyway.
    Publish(SystemTime),
    /// For this daemon, after the next boot.
    Keep,
}

/// Replaces a file, so that a reader sees all of the old one or all of the new one.
pub fn write(path: &Path, bytes: &[u8], purpose: Purpose) -> Result<()> {
    let write = || -> io::Result<()> {
        let directory = path.parent().unwrap_or(Path::new("."));
        create_directory(directory, purpose)?;
        let mut file = tempfile::Builder::new()
            .prefix(TEMPORARY)
            .tempfile_in(directory)?;
        file.write_all(bytes)?;
        match purpose {
            Purpose::Publish(modified) => {
                file.as_file()
                    .set_permissions(Permissions::from_mode(0o644))?;
                file.as_file().set_modified(modified)?;
            }
            Purpose::Keep => file.as_file().sync_data()?,
        }
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A directory that exists keeps the mode that the admin has given it.
fn create_directory(path: &Path, purpose: Purpose) -> io::Result<()> {
    if purpose == Purpose::Keep {
        return DirBuilder::new().recursive(true).mode(0o700).create(path);
    }
    let is_missing = |path: &&Path| !path.as_os_str().is_empty() && !path.exists();
    let missing = Vec::from_iter(path.ancestors().take_while(is_missing));
    fs::create_dir_all(path)?;
    // The unit's umask would keep the web server out.
    missing
        .iter()
        .try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(0o755)))
}

/// Deletes the disposable files in `directory` that are at least `age` old, and that `keep` does
/// not want. A file that cannot be deleted only takes room.
pub fn prune(directory: &Path, age: Duration, keep: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let is_old = || {
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            modified.is_ok_and(|time| time.elapsed().unwrap_or_default() >= age)
        };
        if entry
            .file_name()
            .to_str()
            .is_some_and(|name| is_disposable(name) && !keep(name))
            && is_old()
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}
