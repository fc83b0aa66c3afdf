// SPDX-License-Identifier: GPL-2.0

//! The admission policy: which peers may have lanes with the nodes of this machine.
//!
//! Until the admin loads a key or sets a rule, the machine is *closed*: a peer has to prove the
//! machine key, which is made at load and never leaves the module. Checking the peer's address
//! would not do, since a program on this machine has the same addresses as the machine's nodes.

use super::port_rules::PortRules;
use crate::{
    os::{
        crypto::{self, Secret},
        serial::serial,
    },
    proto::msg::{
        admission::{AddressPrefix, RemoteEnd},
        proof::{Bytes32, KEYS_MAX},
        Error as ProtoError,
    },
};
use kernel::prelude::*;

struct SecretKey {
    /// Identifies the key for as long as the key stays loaded. It is never 0.
    serial: u64,
    secret: Secret,
}

/// A peer's address and the keys that it has proved. A queue keeps them, so that they can be
/// checked again when the policy changes.
#[derive(Clone, Copy)]
pub(super) struct PeerProofs {
    remote_end: RemoteEnd,
    /// The serial numbers of the proved keys. Unused elements are 0.
    keys: [u64; KEYS_MAX],
}

impl PeerProofs {
    pub(super) fn new(remote_end: RemoteEnd) -> Self {
        let keys = [0; KEYS_MAX];
        Self { remote_end, keys }
    }
}

/// The admin's rules and keys. The module has one policy, under a mutex of its context.
pub(crate) struct Policy {
    /// The admitted addresses.
    pub(crate) prefixes: KVec<AddressPrefix>,
    /// The P_Keys of the admitted InfiniBand partitions.
    pub(crate) partitions: KVec<u16>,
    /// If this is set, no peer is admitted while there is no cluster key.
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
            machine_key: SecretKey {
                serial: serial(),
                secret: Secret::generate()?.0,
            },
        })
    }

    /// Whether only the nodes of this machine are admitted.
    pub(super) fn is_closed(&self) -> bool {
        self.keys.is_empty() && self.prefixes.is_empty() && self.partitions.is_empty()
    }

    pub(crate) fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Replaces the cluster keys. A key that stays keeps its serial number, so its proofs stay
    /// valid.
    pub(crate) fn set_keys<'a>(&mut self, secrets: impl Iterator<Item = &'a Bytes32>) -> Result {
        let mut keys = KVec::with_capacity(KEYS_MAX, GFP_KERNEL)?;
        for secret in secrets {
            if keys.len() == KEYS_MAX {
                return Err(E2BIG);
            }
            let mut old = self.keys.iter();
            let same = old.find(|key| crypto::equal(key.secret.expose(), secret));
            let key = SecretKey {
                serial: same.map_or_else(serial, |key| key.serial),
                secret: Secret::copy_of(secret)?,
            };
            keys.push(key, GFP_KERNEL)?;
        }
        self.keys = keys;
        Ok(())
    }

    /// The keys that a proof exchange uses. The machine key is needed only without cluster keys,
    /// since the nodes of one machine share those too.
    fn keys_to_prove(&self) -> &[SecretKey] {
        if self.keys.is_empty() {
            core::slice::from_ref(&self.machine_key)
        } else {
            &self.keys
        }
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &Bytes32> {
        self.keys_to_prove().iter().map(|key| key.secret.expose())
    }

    /// Records which of [`Self::keys`] a peer has proved.
    pub(super) fn record_proofs(&self, proofs: &mut PeerProofs, proved: [bool; KEYS_MAX]) {
        let keys = self.keys_to_prove().iter().zip(proved);
        for (serial, (key, is_proved)) in proofs.keys.iter_mut().zip(keys) {
            *serial = if is_proved { key.serial } else { 0 };
        }
    }

    pub(super) fn has_cluster_key(&self, proofs: &PeerProofs) -> bool {
        self.keys
            .iter()
            .any(|key| proofs.keys.contains(&key.serial))
    }

    /// The part of [`Self::check`] that can be made before the peer has proved anything.
    pub(super) fn check_remote_end(&self, remote_end: &RemoteEnd) -> Result<(), ProtoError> {
        if !remote_end.is_admitted(&self.prefixes, &self.partitions) {
            Err(ProtoError::NotAdmitted)
        } else if self.requires_key && self.keys.is_empty() {
            Err(ProtoError::WrongKey)
        } else {
            Ok(())
        }
    }

    /// Fails unless the peer is admitted.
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
