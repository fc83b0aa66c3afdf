// SPDX-License-Identifier: GPL-2.0

//! Names and addresses from hosts files.

use std::{path::PathBuf, sync::Mutex};

use ferry_netlink::{partition, Answer, Destination, Port, Target, Topic, FULL_MEMBER};
use serde::Deserialize;

use super::{is_missing, ready, LoadContext, LookupFuture, LookupRequest, Prediction, Provider};
use crate::{
    formats::{
        hosts::{canonical_address, canonical_name, Hosts, Listing},
        Problems,
    },
    lock,
};

/// A `hosts` provider: one table, read from one or more files.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostsFiles {
    file: Option<PathBuf>,
    #[serde(default)]
    files: Vec<PathBuf>,
    /// Replaced from the blocking pool when a missing file appears.
    #[serde(skip)]
    loaded: Mutex<LoadedHosts>,
}

#[derive(Default)]
struct LoadedHosts {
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

    /// Reads all the files that exist, even those read before, since the order of their lines
    /// counts.
    fn read(&self) -> Result<(), Problems> {
        let files = self.files.iter().cloned();
        let (missing, present): (Vec<_>, Vec<_>) = files.partition(|file| is_missing(file));
        let hosts = Hosts::load(&present)?;
        if !present.is_empty() {
            let names: Vec<_> = present.iter().map(|file| file.to_string_lossy()).collect();
            let count = hosts.iter().len();
            log::info!("read {count} hosts from {}", names.join(", "));
        }
        *lock(&self.loaded) = LoadedHosts { hosts, missing };
        Ok(())
    }

    fn find(&self, request: &LookupRequest) -> Option<Answer> {
        let key = key(&request.query.destination)?;
        let listings: Vec<_> = lock(&self.loaded).hosts.get(&key).collect();
        let ports = &request.ports;
        let is_member = |pkey| ports.iter().any(|port| port.membership(pkey).is_some());
        let is_reachable = |listing: &&Listing| listing.partition.is_none_or(is_member);
        // An answer has one P_Key, so all its GIDs come from one section.
        let first = match request.query.hints.pkey.map(partition) {
            None => listings.iter().find(is_reachable),
            wanted => {
                let in_section =
                    |section| listings.iter().find(|listing| listing.partition == section);
                in_section(wanted).or(in_section(None))
            }
        }?;
        let is_in_section = |listing: &&Listing| listing.partition == first.partition;
        let section = listings.iter().filter(is_in_section);
        Some(Answer {
            pkey: first.partition.map(|partition| partition | FULL_MEMBER),
            ..Answer::of(section.map(|listing| Target::Gid(listing.gid)))?
        })
    }
}

impl Provider for HostsFiles {
    fn load(&mut self, context: &LoadContext) -> Result<(), Problems> {
        let files = self.file.iter().chain(&self.files);
        self.files = files.map(|file| context.path(file)).collect();
        if self.files.is_empty() {
            let cause = "a hosts provider needs 'file' or 'files'";
            return Err(context.position.problem(cause));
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
        // Without addresses in the files, the kernel is spared a question for each address that it
        // misses. But a missing file may turn out to have addresses, and attaching again for the
        // new topic would drop all preloaded paths.
        let loaded = lock(&self.loaded);
        if loaded.hosts.has_addresses() || !loaded.missing.is_empty() {
            &[Topic::Names, Topic::Addresses]
        } else {
            &[Topic::Names]
        }
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        ready(self.find(request))
    }

    fn predict(&self, request: &LookupRequest) -> Prediction {
        Prediction::Certain(self.find(request))
    }
}

/// The key of a name or an address in a table of hosts; `None` for a GID or a LID.
pub fn key(destination: &Destination) -> Option<String> {
    match destination {
        Destination::Name(name) => {
            Some(name.parse().map_or(canonical_name(name), canonical_address))
        }
        Destination::Address(address) => Some(canonical_address(*address)),
        Destination::Gid(_) | Destination::Lid(_) => None,
    }
}
