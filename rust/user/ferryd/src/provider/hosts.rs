// SPDX-License-Identifier: GPL-2.0

//! Names and addresses from hosts files.

use std::path::PathBuf;

use ferry_netlink::{
    path::Destination,
    port::{partition, FULL_MEMBER},
    resolver::{Answer, Target, Topic},
};
use serde::Deserialize;

use super::{ready, Context, Lookup, Provider, Request};
use crate::formats::{
    hosts::{canonical_address, canonical_name, Hosts, Listing},
    Problems,
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostsFiles {
    file: Option<PathBuf>,
    #[serde(default)]
    files: Vec<PathBuf>,
    #[serde(skip)]
    hosts: Hosts,
}

impl HostsFiles {
    pub fn new(files: Vec<PathBuf>) -> Self {
        Self {
            files,
            ..Self::default()
        }
    }

    fn find(&self, request: &Request) -> Option<Answer> {
        let listings: Vec<_> = self.hosts.get(&key(&request.query.destination)?).collect();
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
        let files: Vec<_> = self
            .file
            .iter()
            .chain(&self.files)
            .map(|it| context.path(it))
            .collect();
        if files.is_empty() {
            return Err(context
                .place
                .problem("a hosts provider needs 'file' or 'files'"));
        }
        self.hosts = Hosts::load(&files)?;
        let names: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
        log::info!(
            "read {} hosts from {}",
            self.hosts.iter().len(),
            names.join(", ")
        );
        Ok(())
    }

    fn topics(&self) -> &[Topic] {
        // Spares each miss for an address a trip through the daemon.
        match self.hosts.has_addresses() {
            true => &[Topic::Names, Topic::Addresses],
            false => &[Topic::Names],
        }
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        ready(self.find(request))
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
