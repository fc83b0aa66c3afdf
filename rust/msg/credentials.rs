// SPDX-License-Identifier: GPL-2.0

//! Who a node is, and the secret by which it proves that.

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

/// They last for one incarnation.
pub(super) struct Credentials {
    pub(super) identity: Identity,
    pub(super) public_key: Bytes32,
    pub(super) secret: Secret,
}

impl Credentials {
    pub(super) fn new(net: &Net, name: Option<Name>) -> Result<Self> {
        let (node, (secret, public)) = (node_id(net, name), Secret::generate()?);
        let incarnation = proof::incarnation::<KernelCrypto>(node, &public);
        Ok(Self {
            identity: Identity { node, incarnation },
            public_key: public,
            secret,
        })
    }
}

/// An ID that is the same at each start: FNV-1a of the host's name, the namespace and the name.
pub(crate) fn node_id(net: &Net, name: Option<Name>) -> u64 {
    let (host, net) = (host::name(), net.id().0.to_le_bytes());
    let name = name.as_ref().map_or(&[][..], Name::as_bytes);
    let bytes = [&host[..], &net, name].into_iter().flatten();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}
