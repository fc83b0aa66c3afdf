// SPDX-License-Identifier: GPL-2.0

//! Who may have a lane with the nodes of this machine.

use super::serial;
use crate::{
    os::crypto::{self, Secret},
    proto::msg::{
        admission::{Origin, Prefix},
        proof::{Block, KEYS_MAX},
        Error as Failure,
    },
};
use kernel::prelude::*;

struct Key {
    /// Names it, for as long as it stays loaded.
    serial: u64,
    secret: Secret,
}

/// What is known of the far end of a connection, to be checked again when the policy changes.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    origin: Origin,
    /// The serial numbers of the keys that it has proved, or 0.
    keys: [u64; KEYS_MAX],
}

impl Pass {
    pub(super) fn new(origin: Origin) -> Self {
        let keys = [0; KEYS_MAX];
        Self { origin, keys }
    }
}

pub(crate) struct Policy {
    pub(crate) prefixes: KVec<Prefix>,
    pub(crate) partitions: KVec<u16>,
    /// With no key, nobody is admitted.
    pub(crate) requires_key: bool,
    keys: KVec<Key>,
}

impl Policy {
    pub(super) fn new(requires_key: bool) -> Self {
        Self {
            prefixes: KVec::new(),
            partitions: KVec::new(),
            requires_key,
            keys: KVec::new(),
        }
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Replaces the keys. What has been proved with one that stays still counts.
    pub(crate) fn set_keys<'a>(&mut self, blocks: impl Iterator<Item = &'a Block>) -> Result {
        let mut keys = KVec::with_capacity(KEYS_MAX, GFP_KERNEL)?;
        for block in blocks {
            if keys.len() == KEYS_MAX {
                return Err(E2BIG);
            }
            let mut old = self.keys.iter();
            let same = old.find(|key| crypto::equal(key.secret.expose(), block));
            let key = Key {
                serial: same.map_or_else(serial, |key| key.serial),
                secret: Secret::copy_of(block)?,
            };
            keys.push(key, GFP_KERNEL)?;
        }
        self.keys = keys;
        Ok(())
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Block> {
        self.keys.iter().map(|key| key.secret.expose())
    }

    /// Notes which of [`Self::keys`] a peer has proved.
    pub(super) fn stamp(&self, pass: &mut Pass, proved: [bool; KEYS_MAX]) {
        for ((serial, key), proved) in pass.keys.iter_mut().zip(&self.keys).zip(proved) {
            *serial = if proved { key.serial } else { 0 };
        }
    }

    /// Checks all that can be checked before the peer has proved anything.
    pub(super) fn check_origin(&self, origin: &Origin) -> Result<(), Failure> {
        if !origin.is_admitted(&self.prefixes, &self.partitions) {
            Err(Failure::NotAdmitted)
        } else if self.requires_key && self.keys.is_empty() {
            Err(Failure::WrongKey)
        } else {
            Ok(())
        }
    }

    pub(super) fn check(&self, pass: &Pass) -> Result<(), Failure> {
        self.check_origin(&pass.origin)?;
        let has_key = self.keys.iter().any(|key| pass.keys.contains(&key.serial));
        (has_key || self.keys.is_empty())
            .then_some(())
            .ok_or(Failure::WrongKey)
    }
}
