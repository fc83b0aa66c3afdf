// SPDX-License-Identifier: GPL-2.0

//! Names and addresses from hosts files.

use std::{path::PathBuf, sync::Mutex};

use ferry_netlink::{
    path::Destination,
    port::{partition, Port, FULL_MEMBER},
    resolver::{Answer, Target, Topic},
};
use serde::Deserialize;

use super::{is_missing, ready, Context, Forecast, Lookup, Provider, Request};
use crate::{
    formats::{
        hosts::{canonical_address, canonical_name, Hosts, Listing},
        Problems,
    },
    lock,
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostsFiles {
    file: Option<PathBuf>,
    #[serde(default)]
    files: Vec<PathBuf>,
    #[serde(skip)]
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    hosts: Hosts,
    missing: Vec<PathBuf>,
}

impl HostsFiles {
    pub fn new(files: Vec<PathBuf>) -> Self {
        Self {
            files,
            ..Self::default()
        }
    }

    /// Reads all the files that there are, since their order counts.
    fn read(&self) -> Result<(), Problems> {
        let (missing, present): (Vec<_>, Vec<_>) =
            self.files.iter().cloned().partition(|it| is_missing(it));
        let hosts = Hosts::load(&present)?;
        if !present.is_empty() {
            let names: Vec<_> = present.iter().map(|file| file.to_string_lossy()).collect();
            log::info!(
                "read {} hosts from {}",
                hosts.iter().len(),
                names.join(", ")
            );
        }
        *lock(&self.loaded) = Loaded { hosts, missing };
        Ok(())
    }

    fn find(&self, request: &Request) -> Option<Answer> {
        let key = key(&request.query.destination)?;
        let listings: Vec<_> = lock(&self.loaded).hosts.get(&key).collect();
        let is_reachable = |listing: &&Listing| {
            let is_member = |wanted| {
                request
                    .ports
                    .iter()
                    .any(|it| it.membership(wanted).is_some())
            };
            listing.partition.is_none_or(is_member)
        };
        // An answer has one P_Key, so one section gives it.
        let first = match request.query.hints.pkey.map(partition) {
            None => listings.iter().find(is_reachable),
            wanted => {
                let in_section = |section| listings.iter().find(|it| it.partition == section);
                in_section(wanted).or(in_section(None))
            }
        }?;
        let section = listings.iter().filter(|it| it.partition == first.partition);
        Some(Answer {
            pkey: first.partition.map(|it| it | FULL_MEMBER),
            ..Answer::of(section.map(|it| Target::Gid(it.gid)))?
        })
    }
}

impl Provider for HostsFiles {
    fn load(&mut self, context: &Context) -> Result<(), Problems> {
        let files = self.file.iter().chain(&self.files);
        self.files = files.map(|it| context.path(it)).collect();
        if self.files.is_empty() {
            return Err(context
                .place
                .problem("a hosts provider needs 'file' or 'files'"));
        }
        self.read()
    }

    fn missing_files(&self) -> Vec<PathBuf> {
        lock(&self.loaded).missing.clone()
    }

    fn load_missing(&self, _ports: &[Port]) -> Result<(), Problems> {
        self.read()
    }

    fn topics(&self) -> &[Topic] {
        // Spares each miss for an address a trip through the daemon. A file that is yet to come
        // may have some, and to attach again then would drop all preloaded paths.
        let loaded = lock(&self.loaded);
        match loaded.hosts.has_addresses() || !loaded.missing.is_empty() {
            true => &[Topic::Names, Topic::Addresses],
            false => &[Topic::Names],
        }
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        ready(self.find(request))
    }

    fn forecast(&self, request: &Request) -> Forecast {
        Forecast::Certain(self.find(request))
    }
}

/// The form in which files hold a name or an address.
pub fn key(destination: &Destination) -> Option<String> {
    match destination {
        Destination::Name(name) => Some(
            name.parse()
                .map_or_else(|_| canonical_name(name), canonical_address),
        ),
        Destination::Address(address) => Some(canonical_address(*address)),
        Destination::Gid(_) | Destination::Lid(_) => None,
    }
}
