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
        proof::{self, Block},
        Name,
    },
};
use kernel::prelude::*;

pub(super) struct Crypto;

impl proof::Crypto for Crypto {
    fn digest(data: &[u8]) -> Block {
        crypto::sha256(data)
    }

    fn mac(key: &Block, data: &[u8]) -> Block {
        crypto::hmac_sha256(key, data)
    }

    fn equal(a: &Block, b: &Block) -> bool {
        crypto::equal(a, b)
    }
}

/// They last for one incarnation.
pub(super) struct Credentials {
    pub(super) identity: Identity,
    pub(super) public: Block,
    pub(super) secret: Secret,
}

impl Credentials {
    pub(super) fn new(net: &Net, name: Option<Name>) -> Result<Self> {
        let (node, (secret, public)) = (node_id(net, name), Secret::generate()?);
        let incarnation = proof::incarnation::<Crypto>(node, &public);
        Ok(Self {
            identity: Identity { node, incarnation },
            public,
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
