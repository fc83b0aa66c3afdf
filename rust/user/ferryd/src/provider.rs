// SPDX-License-Identifier: GPL-2.0

//! Providers: the places where `ferryd` looks for answers.
//!
//! A provider is one file in `provider/`. It has a struct that deserialises
//! from its `[[provider]]` table and implements [`Provider`], and a line in
//! [`KINDS`].

pub mod dns;
pub mod endpoints;
pub mod external;
pub mod hosts;
pub mod nodes;
pub mod routes;

use std::{
    collections::BTreeSet,
    fmt,
    future::{self, Future},
    path::{Path, PathBuf},
    pin::Pin,
    time::SystemTime,
};

use ferry_netlink::{
    path::Query,
    port::Port,
    resolver::{Answer, Topic},
    PathRecord,
};
use serde::de::DeserializeOwned;
use toml::de::ValueDeserializer;

use crate::{
    fair::Sponsor,
    formats::{Place, Problems},
};

/// A value of `type` in the configuration.
pub struct Kind {
    pub name: &'static str,
    pub parse: fn(ValueDeserializer) -> Result<Box<dyn Provider>, toml::de::Error>,
}

pub const KINDS: &[Kind] = &[
    kind::<hosts::HostsFiles>("hosts"),
    kind::<routes::RouteDump>("routes"),
    kind::<nodes::NodeDescriptions>("nodes"),
    kind::<external::External>("external"),
    kind::<dns::Dns>("dns"),
];

const fn kind<P: Provider + DeserializeOwned + 'static>(name: &'static str) -> Kind {
    Kind {
        name,
        parse: |options| Ok(Box::new(P::deserialize(options)?)),
    }
}

/// An answer; `None` if the provider has none; or why it could not tell.
pub type Lookup<'a> = Pin<Box<dyn Future<Output = anyhow::Result<Option<Answer>>> + Send + 'a>>;

/// The error of a [`Lookup`] that has found several machines, and the message that lists them.
/// No later provider is asked.
#[derive(Debug)]
pub struct Ambiguous(pub String);

impl fmt::Display for Ambiguous {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0)
    }
}

impl std::error::Error for Ambiguous {}

/// A lookup that did not have to wait.
pub fn ready(answer: Option<Answer>) -> Lookup<'static> {
    Box::pin(future::ready(Ok(answer)))
}

pub trait Provider: Send + Sync {
    /// Reads the provider's files, once. It may block. A reload makes a new provider.
    fn load(&mut self, _context: &Context) -> Result<(), Problems> {
        Ok(())
    }

    /// The files that [`Self::load`] did not find, and that the provider goes without for now.
    fn missing_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Reads those of [`Self::missing_files`] that have come. It may block.
    fn load_missing(&self, _ports: &[Port]) -> Result<(), Problems> {
        Ok(())
    }

    /// What the provider is to be asked about. Called after [`Self::load`].
    fn topics(&self) -> &[Topic] {
        &[]
    }

    /// Must not block: all clients share the thread. It is dropped if it takes too long.
    fn lookup<'a>(&'a self, _request: &'a Request) -> Lookup<'a> {
        ready(None)
    }

    /// What [`Self::lookup`] would give, as far as that can be told without asking anybody. When
    /// this changes, the kernel's copy of the answer is withdrawn.
    fn forecast(&self, _request: &Request) -> Forecast {
        Forecast::DependsOn(BTreeSet::new())
    }

    /// Whether it is asked only after all the others, wherever it is in the file.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Whether [`Self::preload`] is worth a call. Must not block.
    fn has_paths(&self) -> bool {
        false
    }

    /// The paths to put in the kernel's cache for an active InfiniBand port, in
    /// the partition that the provider is assigned to, if any. It may block.
    fn preload(&self, _port: &Port, _pkey: Option<u16>) -> anyhow::Result<Option<Preload>> {
        Ok(None)
    }

    /// This InfiniBand port has changed, or another has joined or left its subnet.
    fn subnet_changed(&self, _port: &Port) {}
}

pub enum Forecast {
    Certain(Option<Answer>),
    /// The subnet prefixes and partitions in which the provider would look.
    DependsOn(BTreeSet<(u64, u16)>),
}

/// Whether the file is not there, as opposed to there and unreadable.
fn is_missing(file: &Path) -> bool {
    matches!(file.try_exists(), Ok(false))
}

pub struct Context<'a> {
    /// Where the provider is configured.
    pub place: &'a Place,
    /// The local ports; none if the module is not loaded.
    pub ports: &'a [Port],
    /// Where `ferryd` has its own sockets.
    pub socket_dir: &'a Path,
}

impl Context<'_> {
    /// A relative path starts from the file that names it.
    pub fn path(&self, path: &Path) -> PathBuf {
        self.place
            .file
            .parent()
            .map_or_else(|| path.into(), |directory| directory.join(path))
    }
}

pub struct Request<'a> {
    /// The kernel's question, with the P_Key of the provider's partition if it had none.
    pub query: Query,
    /// The active ports that the question allows and the provider is assigned to.
    pub ports: Vec<&'a Port>,
    /// Every local port, for a provider that knows names for them.
    pub all_ports: &'a [Port],
    /// The client that waits for the answer; `None` if the kernel asks for somebody else. A
    /// provider that needs a thread or a connection takes a [`crate::fair::Slot`] with it.
    pub sponsor: Option<&'a Sponsor>,
}

pub struct Preload {
    pub records: Vec<PathRecord>,
    /// When the records were true.
    pub written: SystemTime,
}
