// SPDX-License-Identifier: GPL-2.0

//! Keeping one partition's replica current: which mirror to ask, which head to believe, and what
//! to keep for the next boot. Everything here may block.

use std::{
    mem,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{anyhow, bail, ensure, Context, Result};
use ferry_netlink::Gid;

use crate::logging::Throttle;
use crate::snapshot::{
    codec::Content,
    files::{self, unix_ms, FileNames, Purpose},
    mirrors::{Condition, Fetched, Mirror},
    Head, PublicKeys, Replica, Source,
};

/// How far the clocks of the collector and of this node may differ. Each age is taken to be
/// greater by this much.
const CLOCK_ERROR_MS: u64 = 1000;
/// A head that is further in the future would outrank the genuine heads that follow it.
const FUTURE_MS_MAX: u64 = 5000;
/// A collector writes a head every few seconds. If the newest is older than this, the mirror or its
/// collector has stopped, and the other mirrors are asked too.
const SILENCE_MS_MAX: u64 = 10_000;
/// How often a head that names no new version is kept on the disk.
const KEEP_INTERVAL: Duration = Duration::from_secs(30);
/// How long to leave a partition alone that every mirror has forbidden.
const FORBIDDEN_PAUSE: Duration = Duration::from_secs(30);

/// What all partitions' followers have in common.
#[derive(Default)]
pub struct Origin {
    pub mirrors: Vec<Mirror>,
    pub keys: PublicKeys,
    /// A mirror of the files in use, on this node.
    pub cache: Option<PathBuf>,
}

/// What one poll has done.
#[derive(Default)]
pub struct Tally {
    pub bytes: u64,
    pub refusals: u64,
}

/// When a replica surely held.
#[derive(Clone, Copy)]
pub struct AsOf {
    seen: Instant,
    age_then: Duration,
}

impl AsOf {
    fn of(head: &Head) -> Self {
        let age_ms = unix_ms()
            .saturating_sub(head.as_of)
            .saturating_add(CLOCK_ERROR_MS);
        Self {
            seen: Instant::now(),
            age_then: Duration::from_millis(age_ms),
        }
    }

    pub fn age(&self) -> Duration {
        self.age_then.saturating_add(self.seen.elapsed())
    }
}

pub struct Follower {
    names: FileNames,
    pub replica: Option<(Replica, AsOf)>,
    /// The collector has written a newer version than `replica`, which could not be fetched.
    pub is_behind: bool,
    /// Why the last poll has brought no current head.
    pub problem: Option<String>,
    /// The time of the newest genuine head. An older one is a replay.
    newest: u64,
    /// The mirror that has worked last, and the condition with which to ask it for the head.
    mirror: usize,
    condition: Option<Condition>,
    sgids: Vec<Gid>,
    kept: Option<Instant>,
    forbidden: Option<Instant>,
}

/// The source of one update: the cache, and then each mirror in turn.
struct Download<'a> {
    origin: &'a Origin,
    mirrors: Vec<&'a Mirror>,
    tally: &'a mut Tally,
    /// Why a file could not be put into the cache.
    cache_error: Option<anyhow::Error>,
}

impl Download<'_> {
    fn keep(&mut self, name: &str, bytes: &[u8]) {
        let written = self
            .origin
            .cache
            .as_ref()
            .map(|cache| files::write(&cache.join(name), bytes, Purpose::Keep));
        self.cache_error = written.and_then(Result::err).or(self.cache_error.take());
    }

    fn get_from<T: Content>(&mut self, mirror: &Mirror, name: &str) -> Result<T> {
        let Fetched::File(bytes, _) = mirror.fetch(name, None)? else {
            bail!("it is not there");
        };
        let content = self.origin.open(name, &bytes, self.tally)?;
        self.keep(name, &bytes);
        Ok(content)
    }
}

impl Source for Download<'_> {
    fn get<T: Content>(&mut self, name: &str) -> Result<T> {
        let mut outcome = self
            .origin
            .cached(name)
            .ok_or_else(|| anyhow!("{name} is not in the cache"));
        for mirror in self.mirrors.clone() {
            outcome = outcome.or_else(|_| {
                self.get_from(mirror, name)
                    .with_context(|| format!("{mirror}/{name}"))
            });
        }
        outcome
    }
}

impl Origin {
    fn open<T: Content>(&self, name: &str, bytes: &[u8], tally: &mut Tally) -> Result<T> {
        tally.bytes += bytes.len() as u64;
        self.keys
            .open(name, bytes)
            .inspect_err(|_| tally.refusals += 1)
    }

    fn cached<T: Content>(&self, name: &str) -> Option<T> {
        self.cached_as(name, name)
    }

    fn cached_as<T: Content>(&self, file: &str, name: &str) -> Option<T> {
        let bytes = files::read(&self.cache.as_ref()?.join(file)).ok()??;
        self.keys.open(name, &bytes).ok()
    }
}

fn is_from_the_future(head: &Head) -> bool {
    head.written > unix_ms() + FUTURE_MS_MAX
}

/// The cache's file for a head whose version could not be fetched.
fn missed_head(names: &FileNames) -> String {
    format!("{}.missed", names.head())
}

impl Follower {
    /// Starts from what the cache has, if that is whole.
    pub fn new(names: FileNames, origin: &Origin, sgids: &[Gid]) -> Self {
        let head = origin
            .cached(&names.head())
            .filter(|head| !is_from_the_future(head));
        let written = |head: Option<Head>| {
            head.filter(|head| !is_from_the_future(head))
                .map_or(0, |head| head.written)
        };
        let missed = written(origin.cached_as(&missed_head(&names), &names.head()));
        let mut cache = Download {
            origin,
            mirrors: Vec::new(),
            tally: &mut Tally::default(),
            cache_error: None,
        };
        let replica =
            head.and_then(|head| Replica::fetch(None, head, sgids, &names, &mut cache).ok());
        Self {
            names,
            replica: replica.zip(head.as_ref().map(AsOf::of)),
            is_behind: missed > written(head),
            problem: None,
            newest: missed.max(written(head)),
            mirror: 0,
            condition: None,
            sgids: sgids.into(),
            kept: None,
            forbidden: None,
        }
    }

    /// Whether a collector is writing heads, and they arrive.
    pub fn is_live(&self) -> bool {
        let is_recent =
            |(replica, _): &(Replica, _)| unix_ms() <= replica.head.written + SILENCE_MS_MAX;
        !self.is_behind && self.replica.as_ref().is_some_and(is_recent)
    }

    /// Whether the admin keeps this partition from this node.
    pub fn is_forbidden(&self) -> bool {
        self.forbidden.is_some()
    }

    pub fn poll(&mut self, origin: &Origin, sgids: &[Gid], tally: &mut Tally) {
        if self
            .forbidden
            .is_some_and(|since| since.elapsed() < FORBIDDEN_PAUSE)
        {
            return;
        }
        if self.sgids != sgids {
            (self.sgids, self.condition) = (sgids.into(), None);
        }
        let (count, first) = (origin.mirrors.len(), self.mirror);
        let (mut problems, mut forbidden) = (Vec::new(), 0);
        for index in (first..first + count).map(|index| index % count) {
            match self.poll_mirror(origin, index, tally) {
                Ok(true) if self.is_live() => {
                    problems.clear();
                    break;
                }
                Ok(true) => problems.push(format!(
                    "{}: its collector has stopped",
                    origin.mirrors[index]
                )),
                Ok(false) => forbidden += 1,
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        self.forbidden = (forbidden == count).then(Instant::now);
        problems.sort_unstable();
        self.problem = (!problems.is_empty()).then(|| problems.join("; "));
    }

    /// Returns false if the mirror forbids the partition.
    fn poll_mirror(&mut self, origin: &Origin, index: usize, tally: &mut Tally) -> Result<bool> {
        let (mirror, name) = (&origin.mirrors[index], self.names.head());
        let place = || format!("{mirror}/{name}");
        let condition = self.condition.as_ref().filter(|_| index == self.mirror);
        let (bytes, condition) = match mirror.fetch(&name, condition).with_context(place)? {
            Fetched::File(bytes, condition) => (bytes, condition),
            Fetched::Unchanged => return Ok(true),
            Fetched::Forbidden => return Ok(false),
            Fetched::Absent => bail!("{}: it is not there", place()),
        };
        let head = origin.open(&name, &bytes, tally).with_context(place)?;
        self.check(&head)
            .inspect_err(|_| tally.refusals += 1)
            .with_context(place)?;
        self.newest = head.written;

        let (later, earlier) = (&origin.mirrors[index..], &origin.mirrors[..index]);
        let mirrors = later.iter().chain(earlier).collect();
        let mut download = Download {
            origin,
            mirrors,
            tally,
            cache_error: None,
        };
        let old = self.replica.as_ref().map(|(replica, _)| replica);
        let fetched = Replica::fetch(old, head, &self.sgids, &self.names, &mut download);
        let was_behind = mem::replace(&mut self.is_behind, fetched.is_err());
        if self.is_behind && !was_behind {
            download.keep(&missed_head(&self.names), &bytes);
        }
        let replica = fetched?;

        let is_new = old
            .is_none_or(|old| (old.head.series, old.head.version) != (head.series, head.version));
        if was_behind || is_new || self.kept.is_none_or(|time| time.elapsed() >= KEEP_INTERVAL) {
            self.keep(&mut download, &replica, &bytes);
        }
        self.replica = Some((replica, AsOf::of(&head)));
        (self.mirror, self.condition) = (index, condition);
        Ok(true)
    }

    fn check(&self, head: &Head) -> Result<()> {
        ensure!(
            !is_from_the_future(head),
            "it is from the future; set the clocks of this node and of the collector"
        );
        ensure!(
            head.written >= self.newest,
            "it is older than a head that this node has had"
        );
        Ok(())
    }

    /// Puts the head into the cache, which has the files that the head names by now.
    fn keep(&mut self, download: &mut Download, replica: &Replica, head: &[u8]) {
        static FAILURES: Throttle = Throttle::new(1);
        let Some(cache) = &download.origin.cache else {
            return;
        };
        self.kept = Some(Instant::now());
        download.keep(&self.names.head(), head);
        if let Some(error) = &download.cache_error {
            FAILURES.warn(format_args!(
                "the snapshot will not outlast a reboot: {error:#}"
            ));
        }
        let (directory, in_use) = (self.names.directory(), replica.files(&self.names));
        let is_in_use = |name: &str| in_use.contains(&format!("{directory}/{name}"));
        files::prune(&cache.join(directory), Duration::ZERO, is_in_use);
    }
}
