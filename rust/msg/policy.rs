// SPDX-License-Identifier: GPL-2.0

//! Who may have a lane with the nodes of this machine.
//!
//! Until the admin loads a key or sets a rule, the machine is *closed*: a peer has to prove the
//! machine key, which is made at load and never leaves the module. An address would not do, since
//! a program on this machine has the same addresses as its nodes.

use super::port_rules::PortRules;
use crate::{
    os::crypto::{self, Secret},
    os::serial::serial,
    proto::msg::{
        admission::{AddressPrefix, RemoteEnd},
        proof::{Bytes32, KEYS_MAX},
        Error as ProtoError,
    },
};
use kernel::prelude::*;

struct SecretKey {
    /// Names it, for as long as it stays loaded.
    serial: u64,
    secret: Secret,
}

impl SecretKey {
    fn random() -> Result<Self> {
        Ok(Self {
            serial: serial(),
            secret: Secret::generate()?.0,
        })
    }
}

/// What is known of the far end of a connection, to be checked again when the policy changes.
#[derive(Clone, Copy)]
pub(super) struct PeerProofs {
    remote_end: RemoteEnd,
    /// The serial numbers of the keys that it has proved, or 0.
    keys: [u64; KEYS_MAX],
}

impl PeerProofs {
    pub(super) fn new(origin: RemoteEnd) -> Self {
        let keys = [0; KEYS_MAX];
        Self {
            remote_end: origin,
            keys,
        }
    }
}

pub(crate) struct Policy {
    pub(crate) prefixes: KVec<AddressPrefix>,
    pub(crate) partitions: KVec<u16>,
    /// With no key, nobody is admitted.
    pub(crate) requires_key: bool,
    pub(crate) port_rules: PortRules,
    /// The cluster keys.
    keys: KVec<SecretKey>,
    machine_key: SecretKey,
}

impl Policy {
    pub(super) fn new(requires_key: bool, port_rules: PortRules) -> Result<Self> {
        Ok(Self {
            prefixes: KVec::new(),
            partitions: KVec::new(),
            requires_key,
            port_rules,
            keys: KVec::new(),
            machine_key: SecretKey::random()?,
        })
    }

    /// Whether only the nodes of this machine are admitted.
    pub(super) fn is_closed(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty() && self.partitions.is_empty()
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Replaces the keys. What has been proved with one that stays still counts.
    pub(crate) fn set_keys<'a>(&mut self, blocks: impl Iterator<Item = &'a Bytes32>) -> Result {
        let mut keys = KVec::with_capacity(KEYS_MAX, GFP_KERNEL)?;
        for block in blocks {
            if keys.len() == KEYS_MAX {
                return Err(E2BIG);
            }
            let mut old = self.keys.iter();
            let same = old.find(|key| crypto::equal(key.secret.expose(), block));
            let key = SecretKey {
                serial: same.map_or_else(serial, |key| key.serial),
                secret: Secret::copy_of(block)?,
            };
            keys.push(key, GFP_KERNEL)?;
        }
        self.keys = keys;
        Ok(())
    }

    /// The keys of a handshake. Nodes that share the machine key share any cluster keys too.
    fn keys_to_prove(&self) -> &[SecretKey] {
        match self.keys.is_empty() {
            true => core::slice::from_ref(&self.machine_key),
            false => &self.keys,
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Bytes32> {
        self.keys_to_prove().iter().map(|key| key.secret.expose())
    }

    /// Notes which of [`Self::keys`] a peer has proved.
    pub(super) fn record_proofs(&self, proofs: &mut PeerProofs, proved: [bool; KEYS_MAX]) {
        for ((serial, key), proved) in proofs.keys.iter_mut().zip(self.keys_to_prove()).zip(proved)
        {
            *serial = if proved { key.serial } else { 0 };
        }
    }

    pub(super) fn has_cluster_key(&self, proofs: &PeerProofs) -> bool {
        self.keys
            .iter()
            .any(|key| proofs.keys.contains(&key.serial))
    }

    /// Checks all that can be checked before the peer has proved anything.
    pub(super) fn check_remote_end(&self, origin: &RemoteEnd) -> Result<(), ProtoError> {
        if !origin.is_admitted(&self.prefixes, &self.partitions) {
            Err(ProtoError::NotAdmitted)
        } else if self.requires_key && self.keys.is_empty() {
            Err(ProtoError::WrongKey)
        } else {
            Ok(())
        }
    }

    pub(super) fn check(&self, proofs: &PeerProofs) -> Result<(), ProtoError> {
        self.check_remote_end(&proofs.remote_end)?;
        if self.is_closed() && !proofs.keys.contains(&self.machine_key.serial) {
            Err(ProtoError::NotAdmitted)
        } else if !self.keys.is_empty() && !self.has_cluster_key(proofs) {
            Err(ProtoError::WrongKey)
        } else {
            Ok(())
        }
    }

    /// Whether a peer that fails [`Self::check`] may pass once it has proved its keys again.
    pub(super) fn may_prove_again(&self, proofs: &PeerProofs) -> bool {
        self.check_remote_end(&proofs.remote_end) != Err(ProtoError::NotAdmitted)
    }
}
