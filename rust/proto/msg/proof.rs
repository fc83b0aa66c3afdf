// SPDX-License-Identifier: GPL-2.0

//! The four messages by which the ends of a new lane prove who they are.
//!
//! Each end proves that it has the secret behind its incarnation, and that it has its cluster keys.
//! The dialler proves first, so that a stranger who connects learns nothing that depends on a key.

use super::frame::{Challenge, Proof};
use super::hello::{Identity, HELLO_SIZE};
use super::ports::Endpoint;
use super::Error;
use crate::proto::gid::Gid;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// Cluster keys at once.
pub const KEYS_MAX: usize = 2;

/// A key, a digest or a point.
pub type Bytes32 = [u8; 32];

/// A machine's name, padded with NULs. It follows a [`Proof`], which does not vouch for it.
pub type PaddedHostName = [u8; 64];

/// The name after the proof in `message`. Anything but visible ASCII becomes `?`.
pub fn parse_host_name(message: &[u8]) -> PaddedHostName {
    let mut name = [0; size_of::<PaddedHostName>()];
    let said = message
        .iter()
        .skip(size_of::<Proof>())
        .take_while(|&&byte| byte != 0);
    for (to, &from) in name.iter_mut().zip(said) {
        *to = if from.is_ascii_graphic() { from } else { b'?' };
    }
    name
}

/// The cryptography that the host provides.
pub trait Crypto {
    /// SHA-256.
    fn digest(data: &[u8]) -> Bytes32;
    /// HMAC-SHA-256.
    fn mac(key: &Bytes32, data: &[u8]) -> Bytes32;
    /// Compares in constant time.
    fn equal(a: &Bytes32, b: &Bytes32) -> bool;
}

/// The incarnation that only the owner of an X25519 key can prove.
pub fn incarnation<C: Crypto>(node: u64, public: &Bytes32) -> u64 {
    let mut named = [0; 40];
    named[..8].copy_from_slice(&node.to_le_bytes());
    named[8..].copy_from_slice(public);
    u64::from_le_bytes(C::digest(&named).first_chunk().copied().unwrap_or_default())
}

/// What an end says of itself, and where its peer sees it.
#[derive(Clone, Copy, Default, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub struct Party {
    hello: [[u8; HELLO_SIZE / 2]; 2],
    address: Gid,
    challenge: Challenge,
}

impl Party {
    /// This end.
    pub fn own(
        hello: [u8; HELLO_SIZE],
        address: Gid,
        public: Bytes32,
        nonce: [u8; 16],
        port: &Endpoint,
        physical: u8,
    ) -> Self {
        Self {
            hello: zerocopy::transmute!(hello),
            address,
            challenge: Challenge {
                public,
                nonce,
                port: port.encode(0, physical),
            },
        }
    }

    /// The peer, from its first message. Its key has to be that of the identity in its Hello.
    pub fn peer<C: Crypto>(
        hello: [u8; HELLO_SIZE],
        identity: Identity,
        address: Gid,
        message: &[u8],
    ) -> Result<Self, Error> {
        let (challenge, _) = Challenge::read_from_prefix(message).map_err(|_| Error::Protocol)?;
        if incarnation::<C>(identity.node, &challenge.public) != identity.incarnation {
            return Err(Error::Impostor);
        }
        Ok(Self {
            hello: zerocopy::transmute!(hello),
            address,
            challenge,
        })
    }

    /// Its first message.
    pub fn challenge(&self) -> &[u8] {
        self.challenge.as_bytes()
    }

    /// Its X25519 key.
    pub fn public_key(&self) -> &Bytes32 {
        &self.challenge.public
    }

    /// The port by which it knows its end of the lane, and the number of the physical port.
    pub fn port(&self) -> (Endpoint, u8) {
        let port = &self.challenge.port;
        (Endpoint::decode(port), port.physical)
    }
}

/// All that a proof vouches for.
#[derive(Clone, Copy, Default, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub struct Transcript {
    /// Who proves, so that a proof cannot be sent back.
    label: [u8; 8],
    /// The end that dialled.
    pub dialler: Party,
    /// The other.
    pub acceptor: Party,
}

impl Transcript {
    fn mac<C: Crypto>(&mut self, key: &Bytes32, by_dialler: bool) -> Bytes32 {
        self.label = *if by_dialler { b"FRRYdial" } else { b"FRRYacpt" };
        C::mac(key, self.as_bytes())
    }

    /// The lane's name, which is the same at both ends.
    pub fn queue_name(&self) -> u64 {
        let start = |it: &Party| {
            it.challenge
                .nonce
                .first_chunk()
                .copied()
                .unwrap_or_default()
        };
        u64::from_le_bytes(start(&self.dialler)) ^ u64::from_le_bytes(start(&self.acceptor))
    }

    /// An end's second message. `shared` is what the two X25519 keys agree on.
    pub fn prove<'a, C: Crypto>(
        &mut self,
        by_dialler: bool,
        shared: &Bytes32,
        keys: impl Iterator<Item = &'a Bytes32>,
    ) -> Proof {
        let mut proof = Proof {
            identity: self.mac::<C>(shared, by_dialler),
            ..Proof::default()
        };
        for (mac, key) in proof.keys.iter_mut().zip(keys) {
            *mac = self.mac::<C>(key, by_dialler);
        }
        proof
    }

    /// Checks the peer's second message. Returns which of `keys` it has proved.
    pub fn verify<'a, C: Crypto>(
        &mut self,
        by_dialler: bool,
        shared: &Bytes32,
        keys: impl Iterator<Item = &'a Bytes32>,
        message: &[u8],
    ) -> Result<[bool; KEYS_MAX], Error> {
        let (proof, _) = Proof::read_from_prefix(message).map_err(|_| Error::Protocol)?;
        if let Some(refusal) = Error::from_code(proof.status.get()) {
            return Err(refusal);
        }
        if !C::equal(&proof.identity, &self.mac::<C>(shared, by_dialler)) {
            return Err(Error::Impostor);
        }
        let mut proved = [false; KEYS_MAX];
        for (proved, key) in proved.iter_mut().zip(keys) {
            let expected = self.mac::<C>(key, by_dialler);
            *proved = proof.keys.iter().any(|mac| C::equal(mac, &expected));
        }
        Ok(proved)
    }
}

/// The acceptor's second message, if it will not have the lane.
pub fn refusal(why: Error) -> Proof {
    Proof {
        status: why.code().into(),
        ..Proof::default()
    }
}
