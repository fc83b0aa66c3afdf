// SPDX-License-Identifier: GPL-2.0

//! The proof exchange: four messages by which the ends of a new queue prove who they are.
//!
//! Each end sends a [`Challenge`], and then a [`Proof`]. The proof shows that the end has the
//! X25519 private key from which its incarnation is derived, and that it has its cluster keys. The
//! dialler proves first, so that a stranger who connects learns nothing that depends on a key.
//!
//! This module builds and checks the messages. The host sends them, and provides the cryptography.

use super::frame::{Challenge, Proof};
use super::hello::{Identity, HELLO_SIZE};
use super::ports::Endpoint;
use super::Error;
use crate::proto::gid::Gid;
use zerocopy::{FromBytes as _, IntoBytes as _};

/// The most cluster keys that a node has at once.
pub const KEYS_MAX: usize = 2;

/// A key, a digest or an X25519 point.
pub type Bytes32 = [u8; 32];

/// A host name, padded with NULs. It is sent after a [`Proof`], whose MACs do not cover it.
pub type PaddedHostName = [u8; 64];

/// Reads the host name after the proof in `message`. Anything but visible ASCII becomes `?`.
pub fn parse_host_name(message: &[u8]) -> PaddedHostName {
    let mut name = [0; size_of::<PaddedHostName>()];
    let padded = message.iter().skip(size_of::<Proof>());
    for (to, &from) in name.iter_mut().zip(padded.take_while(|&&byte| byte != 0)) {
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

/// Derives a node's incarnation from its ID and its X25519 public key, so that only the owner of
/// the private key can prove the incarnation.
pub fn incarnation<C: Crypto>(node: u64, public: &Bytes32) -> u64 {
    let mut input = [0; 40];
    input[..8].copy_from_slice(&node.to_le_bytes());
    input[8..].copy_from_slice(public);
    first_u64(&C::digest(&input))
}

fn first_u64(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.first_chunk().copied().unwrap_or_default())
}

/// One end's part of the [`Transcript`]: its Hello, its address on the connection, and its
/// Challenge.
#[derive(Clone, Copy, Default, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub struct Party {
    /// In two halves, because `Default` exists only for arrays of up to 32 elements.
    hello: [[u8; HELLO_SIZE / 2]; 2],
    address: Gid,
    challenge: Challenge,
}

impl Party {
    /// Makes this end's part.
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

    /// Makes the peer's part from its Challenge, whose key must match the identity in its Hello.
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

    /// The bytes of the Challenge.
    pub fn challenge(&self) -> &[u8] {
        self.challenge.as_bytes()
    }

    /// The X25519 public key in the Challenge.
    pub fn public_key(&self) -> &Bytes32 {
        &self.challenge.public
    }

    /// The port in the Challenge, and the number of its physical port.
    pub fn port(&self) -> (Endpoint, u8) {
        let port = &self.challenge.port;
        (Endpoint::decode(port), port.physical)
    }
}

/// The bytes that the MACs of a proof cover.
#[derive(Clone, Copy, Default, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
pub struct Transcript {
    /// Says which end proves, so that a proof cannot be reflected to its sender.
    label: [u8; 8],
    /// The dialler's part.
    pub dialler: Party,
    /// The acceptor's part.
    pub acceptor: Party,
}

impl Transcript {
    fn mac<C: Crypto>(&mut self, key: &Bytes32, by_dialler: bool) -> Bytes32 {
        self.label = *if by_dialler { b"FRRYdial" } else { b"FRRYacpt" };
        C::mac(key, self.as_bytes())
    }

    /// The queue's name, which is the same at both ends.
    pub fn queue_name(&self) -> u64 {
        first_u64(&self.dialler.challenge.nonce) ^ first_u64(&self.acceptor.challenge.nonce)
    }

    /// Makes this end's Proof. `shared` is the X25519 secret, and `keys` are the cluster keys.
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

    /// Checks the peer's Proof. Returns, for each of `keys`, whether the peer has proved that key.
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

/// The Proof by which an acceptor refuses the queue.
pub fn refusal(error: Error) -> Proof {
    Proof {
        status: error.code().into(),
        ..Proof::default()
    }
}
