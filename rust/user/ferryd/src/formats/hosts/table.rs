// SPDX-License-Identifier: GPL-2.0

//! The entries of hosts files in memory. A file may have millions, so each takes only some tens of
//! bytes.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    iter,
    num::{NonZeroU16, NonZeroU32},
};

use ferry_netlink::{Gid, FULL_MEMBER};
use hashbrown::HashTable;

use super::Host;

/// Each new line is compared with the others of its name, so their number needs a bound.
const LISTINGS_PER_KEY_MAX: usize = 256;

/// What one line says of a name or an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listing {
    pub gid: Gid,
    /// The partition of the line's section. A line outside any section holds in every partition.
    pub partition: Option<u16>,
}

/// The outcome of [`Hosts::insert`].
pub(super) enum Insertion {
    /// The listing has been added, or was there already.
    Added,
    /// The address had this other GID in that partition.
    Replaced(Gid),
    /// The key has too many listings, and this one is left out.
    TooMany,
}

/// A [`Listing`] in compact form. The entries of one key form a linked list.
struct HostEntry {
    gid: Gid,
    partition: Option<NonZeroU16>,
    /// The key is at `start..start + length` in [`Hosts::keys`].
    start: u32,
    length: u8,
    /// The index of the key's next entry, which comes later and so is not 0.
    next: Option<NonZeroU32>,
}

impl HostEntry {
    fn key<'a>(&self, keys: &'a str) -> &'a str {
        &keys[self.start as usize..][..self.length.into()]
    }

    fn listing(&self) -> Listing {
        Listing {
            gid: self.gid,
            partition: self.partition.map(NonZeroU16::get),
        }
    }
}

/// A table from names and addresses, the keys, to their listings. Each hosts provider owns one. It
/// prints as a hosts file in canonical form.
#[derive(Default)]
pub struct Hosts {
    /// All keys, concatenated.
    keys: String,
    entries: Vec<HostEntry>,
    /// The index in `entries` of each key's first entry, by the hash of the key.
    index: HashTable<u32>,
    hasher: RandomState,
    has_addresses: bool,
}

fn too_many<E>(_: E) -> String {
    "there is not enough memory for so many hosts".into()
}

impl Hosts {
    /// Adds a line. A name may have many GIDs. An address is on one port, so in each partition its
    /// last line counts, as in ibacm.
    pub(super) fn insert(&mut self, host: &Host, listing: Listing) -> Result<Insertion, String> {
        let others: Vec<_> = self.indices(&host.key).collect();
        for &other in &others {
            let entry = &mut self.entries[other];
            if entry.listing() == listing {
                return Ok(Insertion::Added);
            }
            if host.is_address && entry.listing().partition == listing.partition {
                let old = std::mem::replace(&mut entry.gid, listing.gid);
                return Ok(Insertion::Replaced(old));
            }
        }
        if others.len() >= LISTINGS_PER_KEY_MAX {
            return Ok(Insertion::TooMany);
        }

        // A file that does not fit in memory must fail its reload, and not abort the daemon.
        self.entries.try_reserve(1).map_err(too_many)?;
        let index = u32::try_from(self.entries.len()).map_err(too_many)?;
        let length = host.key.len().try_into().map_err(too_many)?;
        let start = match others.last() {
            Some(&last) => {
                self.entries[last].next = NonZeroU32::new(index);
                self.entries[last].start
            }
            None => self.add_key(&host.key, index)?,
        };
        self.entries.push(HostEntry {
            gid: listing.gid,
            partition: listing.partition.and_then(NonZeroU16::new),
            start,
            length,
            next: None,
        });
        self.has_addresses |= host.is_address;
        Ok(Insertion::Added)
    }

    /// Stores and indexes a new key. Returns its offset in `keys`.
    fn add_key(&mut self, key: &str, first_entry: u32) -> Result<u32, String> {
        let start = self.keys.len().try_into().map_err(too_many)?;
        self.keys.try_reserve(key.len()).map_err(too_many)?;
        self.keys.push_str(key);
        let (keys, entries, hasher) = (&self.keys, &self.entries, &self.hasher);
        let rehash = |&other: &u32| hasher.hash_one(entries[other as usize].key(keys));
        self.index.try_reserve(1, rehash).map_err(too_many)?;
        self.index
            .insert_unique(hasher.hash_one(key), first_entry, rehash);
        Ok(start)
    }

    fn indices(&self, key: &str) -> impl Iterator<Item = usize> + '_ {
        let is_match = |&index: &u32| self.entries[index as usize].key(&self.keys) == key;
        let first = self.index.find(self.hasher.hash_one(key), is_match);
        let next = |&index: &usize| Some(self.entries[index].next?.get() as usize);
        iter::successors(first.map(|&index| index as usize), next)
    }

    /// The listings of `key`, which has to be in canonical form, in the order of the files.
    pub fn get(&self, key: &str) -> impl Iterator<Item = Listing> + '_ {
        self.indices(key).map(|index| self.entries[index].listing())
    }

    /// The entries in the order of the files, without repeats.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, Listing)> {
        let entries = self.entries.iter();
        entries.map(|entry| (entry.key(&self.keys), entry.listing()))
    }

    pub fn has_addresses(&self) -> bool {
        self.has_addresses
    }
}

impl fmt::Display for Hosts {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut section = None;
        for (key, Listing { gid, partition }) in self.iter() {
            match partition {
                _ if partition == section => {}
                Some(partition) => writeln!(out, "[pkey = {:#06x}]", partition | FULL_MEMBER)?,
                None => writeln!(out, "[]")?,
            }
            section = partition;
            writeln!(out, "{key} {gid}")?;
        }
        Ok(())
    }
}
