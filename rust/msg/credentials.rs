// SPDX-License-Identifier: GPL-2.0

//! A node's identity, and the key pair by which the node proves it.

use crate::{
    os::{
        crypto::{self, Secret},
        host,
        net::Net,
    },
    proto::msg::{
        hello::Identity,
        proof::{self, Bytes32},
        Name,
    },
};
use kernel::prelude::*;

/// Gives the protocol's proofs the kernel's crypto library.
pub(super) struct KernelCrypto;

impl proof::Crypto for KernelCrypto {
    fn digest(data: &[u8]) -> Bytes32 {
        crypto::sha256(data)
    }

    fn mac(key: &Bytes32, data: &[u8]) -> Bytes32 {
        crypto::hmac_sha256(key, data)
    }

    fn equal(a: &Bytes32, b: &Bytes32) -> bool {
        crypto::equal(a, b)
    }
}

/// The identity and X25519 key pair of one incarnation. A node makes them once, when it is created.
pub(super) struct Credentials {
    pub(super) identity: Identity,
    pub(super) public_key: Bytes32,
    pub(super) secret: Secret,
}

impl Credentials {
    pub(super) fn new(net: &Net, name: Option<Name>) -> Result<Self> {
        let node = node_id(net, name);
        let (secret, public_key) = Secret::generate()?;
        let incarnation = proof::incarnation::<KernelCrypto>(node, &public_key);
        Ok(Self {
            identity: Identity { node, incarnation },
            public_key,
            secret,
        })
    }
}

/// A node's ID, which is the same at each start: the FNV-1a hash of the host name, the namespace's
/// ID and the node's name.
pub(crate) fn node_id(net: &Net, name: Option<Name>) -> u64 {
    let host = host::name();
    let net = net.id().0.to_le_bytes();
    let name = name.as_ref().map_or(&[][..], Name::as_bytes);
    let bytes = [&host[..], &net, name].into_iter().flatten();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
