// SPDX-License-Identifier: GPL-2.0

//! `ibacm_hosts.data`: on each line a name or an IP address, then a GID.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    path::PathBuf,
};

use ferry_netlink::{uapi::FERRY_NAME_MAX, Gid};
use hashbrown::{hash_table::Entry as Slot, HashTable};

use super::{quoted, Input, Place, Problems};

pub const BYTES_MAX: u64 = 256 << 20;

/// As distributions have them in `/etc/hosts`.
const LOCALHOSTS: [&str; 5] = [
    "localhost",
    "localhost4",
    "localhost6",
    "ip6-localhost",
    "ip6-loopback",
];

/// The form in which a name is stored and compared.
pub fn canonical_name(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// The same for an address.
pub fn canonical_address(address: IpAddr) -> String {
    address.to_canonical().to_string()
}

/// A name or an address, checked and in canonical form.
pub(super) struct Host {
    pub key: String,
    pub is_address: bool,
}

impl Host {
    pub fn parse(word: &str) -> Result<Self, String> {
        if let Ok(address) = word.parse() {
            return Ok(Self {
                key: canonical_address(address),
                is_address: true,
            });
        }
        let key = canonical_name(word);
        let is_name_character = |it: &char| it.is_ascii_alphanumeric() || "-_.".contains(*it);
        let is_dotted_number = word.contains('.')
            && word
                .bytes()
                .all(|byte| byte == b'.' || byte.is_ascii_digit());
        if is_dotted_number || word.contains(':') {
            Err(format!("{} is not an IP address", quoted(word)))
        } else if let Some(character) = key.chars().find(|it| !is_name_character(it)) {
            Err(format!(
                "{} is not a name: it has {character:?}",
                quoted(word)
            ))
        } else if key.split('.').any(str::is_empty) {
            Err(format!(
                "{} is not a name: it has a stray dot",
                quoted(word)
            ))
        } else if key.len() > FERRY_NAME_MAX {
            Err(format!(
                "the name {} is longer than {FERRY_NAME_MAX} bytes",
                quoted(word)
            ))
        } else {
            Ok(Self {
                key,
                is_address: false,
            })
        }
    }

    /// Whether this is what every machine calls itself, and so is no name for a port of another.
    pub fn is_localhost(&self) -> bool {
        if let Ok(address) = self.key.parse::<IpAddr>() {
            return address.is_loopback();
        }
        let first = self.key.split('.').next().unwrap_or_default();
        LOCALHOSTS.contains(&first) || self.key.ends_with(".localhost")
    }
}

struct Entry {
    gid: Gid,
    /// The key is at `start..start + length` in [`Hosts::keys`].
    start: usize,
    length: u8,
    /// An index into [`Hosts::files`].
    file: u32,
    line: u32,
}

impl Entry {
    fn key<'a>(&self, keys: &'a str) -> &'a str {
        &keys[self.start..][..self.length.into()]
    }
}

/// The entries of one or more files. Its keys share one allocation, so that a
/// large fabric costs some tens of bytes for each host.
#[derive(Default)]
pub struct Hosts {
    keys: String,
    entries: Vec<Entry>,
    /// Indices into `entries`, by the hash of their keys.
    index: HashTable<usize>,
    hasher: RandomState,
    files: Vec<PathBuf>,
    has_addresses: bool,
}

impl Hosts {
    /// Reads files that must not contradict each other.
    pub fn load(files: &[PathBuf]) -> Result<Self, Problems> {
        let mut hosts = Self::default();
        let mut problems = Problems::default();
        for file in files {
            problems.absorb(Input::open(file).and_then(|input| hosts.read(input)));
        }
        problems.into_result().map(|()| hosts)
    }

    pub fn read(&mut self, input: Input) -> Result<(), Problems> {
        let file = self.files.len() as u32;
        self.files.push(input.name().into());
        input.lines(BYTES_MAX, |line, text| {
            let (host, gid) = parse_line(text)?;
            // A file that a script has made from the fabric has one for each host without a name.
            if host.is_localhost() {
                let place = Place::line(&self.files[file as usize], line);
                log::warn!("{place}: ignoring {}: every machine is that", host.key);
                return Ok(());
            }
            // BYTES_MAX keeps the line's number within 32 bits.
            self.insert(host, gid, file, line as u32)
        })
    }

    fn insert(&mut self, host: Host, gid: Gid, file: u32, line: u32) -> Result<(), String> {
        let Self {
            keys,
            entries,
            index,
            hasher,
            files,
            has_addresses,
        } = self;
        let key = host.key.as_str();
        let slot = index.entry(
            hasher.hash_one(key),
            |&other| entries[other].key(keys) == key,
            |&other| hasher.hash_one(entries[other].key(keys)),
        );
        match slot {
            Slot::Occupied(slot) => match &entries[*slot.get()] {
                first if first.gid == gid => Ok(()),
                first => {
                    let place = Place::line(&files[first.file as usize], first.line.into());
                    Err(format!(
                        "{key} is {gid} here, which conflicts with {} at {place}",
                        first.gid
                    ))
                }
            },
            Slot::Vacant(slot) => {
                slot.insert(entries.len());
                entries.push(Entry {
                    gid,
                    start: keys.len(),
                    length: key.len() as u8,
                    file,
                    line,
                });
                keys.push_str(key);
                *has_addresses |= host.is_address;
                Ok(())
            }
        }
    }

    /// Looks up a key in canonical form.
    pub fn get(&self, key: &str) -> Option<Gid> {
        let is_match = |&index: &usize| self.entries[index].key(&self.keys) == key;
        self.index
            .find(self.hasher.hash_one(key), is_match)
            .map(|&index| self.entries[index].gid)
    }

    /// The entries in the order of the files, without repeats.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Gid)> {
        self.entries
            .iter()
            .map(|entry| (entry.key(&self.keys), entry.gid))
    }

    pub fn has_addresses(&self) -> bool {
        self.has_addresses
    }
}

fn parse_line(text: &str) -> Result<(Host, Gid), String> {
    let (name, gid) = match text.split_whitespace().take(5).collect::<Vec<_>>()[..] {
        [name, gid] => (name, gid.to_owned()),
        // OpenSM logs a GID with spaces around the colon between its halves.
        [name, prefix, ":", guid] => (name, format!("{prefix}:{guid}")),
        [word] if word.contains([',', ';']) => {
            return Err("separate the name and the GID with a space or a tab".into());
        }
        [word] => {
            return Err(format!(
                "{} is alone: a line has a name, then a GID",
                quoted(word)
            ))
        }
        [_, _, extra, ..] => {
            let extra = quoted(extra);
            return Err(format!(
                "unexpected {extra}: a line has one name, then one GID"
            ));
        }
        [] => return Err("the line is empty".into()),
    };

    let host = Host::parse(name)?;
    match gid.parse::<Gid>() {
        Err(_) if name.contains(':') && Host::parse(&gid).is_ok_and(|it| !it.is_address) => {
            Err(format!(
                "{} is not a GID: the name comes first, then the GID",
                quoted(&gid)
            ))
        }
        Err(cause) => Err(format!("{} is not a GID: {cause}", quoted(&gid))),
        Ok(gid) if gid.specified().is_none() => Err("the GID is zero".into()),
        Ok(gid) if gid.is_multicast() => Err(format!("{gid} is a multicast GID, not a port's")),
        Ok(gid) => Ok((host, gid)),
    }
}
