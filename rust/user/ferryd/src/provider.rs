// SPDX-License-Identifier: GPL-2.0

//! Providers: the sources from which `ferryd` answers the kernel's questions.
//!
//! A provider is one file in `provider/`. It has a struct that deserialises from its `[[provider]]`
//! table and implements [`Provider`], and a line in [`KINDS`]. `Documentation/internals.rst` lists
//! the steps.

pub mod dns;
pub mod endpoints;
pub mod external;
pub mod hosts;
mod name_claims;
pub mod nodes;
pub mod routes;
pub mod snapshots;

use std::{
    collections::BTreeSet,
    fmt,
    future::{self, Future},
    path::{Path, PathBuf},
    pin::Pin,
    time::{Duration, SystemTime},
};

use ferry_netlink::{Answer, Gid, Hints, PathRecord, Port, Query, Topic};
use serde::de::DeserializeOwned;
use toml::de::ValueDeserializer;

use crate::{
    formats::{FilePosition, Problems},
    shares::Waiter,
    snapshot::Snapshot,
};

/// A value of `type` in a `[[provider]]` table, and the parser of that type's own keys.
pub struct ProviderKind {
    pub name: &'static str,
    pub parse: fn(ValueDeserializer) -> Result<Box<dyn Provider>, toml::de::Error>,
}

/// The provider types that `ferryd.toml` can name. The endpoints provider is not among them, since
/// `Setup::load` adds it for `ibacm_addr.cfg`.
pub const KINDS: &[ProviderKind] = &[
    kind::<hosts::HostsFiles>("hosts"),
    kind::<routes::RouteDump>("routes"),
    kind::<snapshots::Snapshots>("snapshots"),
    kind::<nodes::NodeDescriptions>("nodes"),
    kind::<external::External>("external"),
    kind::<dns::Dns>("dns"),
];

const fn kind<P: Provider + DeserializeOwned + 'static>(name: &'static str) -> ProviderKind {
    ProviderKind {
        name,
        parse: |options| Ok(Box::new(P::deserialize(options)?)),
    }
}

/// Yields an answer, `None` if the provider has no answer, or an error if it could not find out.
pub type LookupFuture<'a> =
    Pin<Box<dyn Future<Output = anyhow::Result<Option<Answer>>> + Send + 'a>>;

/// The error of a lookup that has found several machines for a name, with the message that lists
/// them. No later provider is asked.
#[derive(Debug)]
pub struct Ambiguous(pub String);

impl fmt::Display for Ambiguous {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Ambiguous {}

/// The future of a lookup that does not have to wait.
pub fn ready(answer: Option<Answer>) -> LookupFuture<'static> {
    Box::pin(future::ready(Ok(answer)))
}

/// A source of answers, of paths to preload, or of both.
///
/// A `ConfiguredProvider` in the `Setup` owns each instance, and a reload makes new instances. The
/// methods that "may block" run in the blocking pool, or before the daemon serves anything. The
/// main thread may call the other methods at the same time, so a provider keeps whatever changes
/// under its own locks.
pub trait Provider: Send + Sync {
    /// Reads the provider's files. It is called once, before any method but
    /// [`Self::is_last_resort`], and may block.
    fn load(&mut self, _context: &LoadContext) -> Result<(), Problems> {
        Ok(())
    }

    /// The files that [`Self::load`] did not find, and that the provider goes without for now.
    fn missing_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Reads those of [`Self::missing_files`] that have appeared. It may block.
    fn load_missing(&self, _ports: &[Port]) -> Result<(), Problems> {
        Ok(())
    }

    /// The kinds of destination that the provider is to be asked about.
    fn topics(&self) -> &[Topic] {
        &[]
    }

    /// Answers one question. Neither the call nor the future may block, since all clients share the
    /// main thread. The future is dropped if it takes too long.
    fn lookup<'a>(&'a self, _request: &'a LookupRequest) -> LookupFuture<'a> {
        ready(None)
    }

    /// What [`Self::lookup`] would give, as far as that is known without any I/O. It is called
    /// again when a port changes or a missing file appears. If the prediction then differs, the
    /// kernel's copy of the answer is withdrawn. The default never differs.
    fn predict(&self, _request: &LookupRequest) -> Prediction {
        Prediction::DependsOn(BTreeSet::new())
    }

    /// Whether the provider is asked only after all others, wherever it is in `ferryd.toml`.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Whether [`Self::preload`] is worth calling. It must not block.
    fn has_paths(&self) -> bool {
        false
    }

    /// The paths to put in the kernel's cache for an active InfiniBand port. `pkey` is the
    /// partition that the provider is configured for, if any. It may block.
    fn preload(&self, _port: &Port, _pkey: Option<u16>) -> anyhow::Result<Option<Preload>> {
        Ok(None)
    }

    /// Called when this InfiniBand port has changed, or another port has joined or left its subnet.
    fn subnet_changed(&self, _port: &Port) {}

    /// How often to call [`Self::poll`], if at all.
    fn poll_interval(&self) -> Option<Duration> {
        None
    }

    /// Brings the provider's data up to date, for the ports and any partition that the provider is
    /// configured for. It is also called when a port changes, and may block.
    fn poll(&self, _ports: &[Port], _pkey: Option<u16>) -> Polled {
        Polled::default()
    }

    /// For `--look-up`: fetches a partition with the tables of any hosts, if the provider reads
    /// snapshots. It may block.
    fn snapshot(&self, _partition: u16, _sgids: &[Gid]) -> Option<anyhow::Result<Snapshot>> {
        None
    }
}

/// The result of [`Provider::poll`].
#[derive(Default)]
pub struct Polled {
    /// The destinations to which a path is no longer what the provider may have said.
    pub changed_paths: Vec<Gid>,
    /// [`Provider::predict`] may now give something else for a name.
    pub has_new_names: bool,
    /// The provider lacks a local port's paths, and expects them in a moment.
    pub is_catching_up: bool,
    /// What keeps the provider from answering. A line stays the same for as long as its cause does.
    pub problems: Vec<String>,
    /// For the daemon's counters.
    pub bytes: u64,
    pub versions: u64,
    pub refusals: u64,
}

/// The result of [`Provider::predict`].
pub enum Prediction {
    /// The lookup would give exactly this.
    Certain(Option<Answer>),
    /// The answer is not known, but holds while the provider would look in these subnets: pairs of
    /// a subnet prefix and a partition.
    DependsOn(BTreeSet<(u64, u16)>),
}

/// Whether the file is not there, as opposed to there and unreadable.
fn is_missing(file: &Path) -> bool {
    matches!(file.try_exists(), Ok(false))
}

/// What [`Provider::load`] may need to know.
pub struct LoadContext<'a> {
    /// Where the provider is configured.
    pub position: &'a FilePosition,
    /// The local ports; none if the module is not loaded.
    pub ports: &'a [Port],
    /// Where `ferryd` has its own sockets.
    pub socket_dir: &'a Path,
}

impl LoadContext<'_> {
    /// Resolves a relative path from the directory of the file that configures the provider.
    pub fn path(&self, path: &Path) -> PathBuf {
        let directory = self.position.file.parent();
        directory.map_or_else(|| path.into(), |directory| directory.join(path))
    }
}

/// A question from the kernel, narrowed to one provider's scope.
pub struct LookupRequest<'a> {
    /// The kernel's question, with the P_Key of the provider's partition if it had none.
    pub query: Query,
    /// The question's hints as the kernel sent them.
    pub own_hints: Hints,
    /// The active ports that the question allows and the provider's scope covers.
    pub ports: Vec<&'a Port>,
    /// Every local port, for a provider that knows names for them.
    pub all_ports: &'a [Port],
    /// The client's query that waits for the answer; `None` if the kernel asks for another user,
    /// such as a ULP. A provider that needs a thread or a connection first takes a
    /// [`crate::shares::LookupPermit`] with it.
    pub waiter: Option<&'a Waiter>,
}

/// The result of [`Provider::preload`].
pub struct Preload {
    pub records: Vec<PathRecord>,
    /// When the records were written. The kernel refuses them if the fabric has changed since.
    pub written: SystemTime,
}
