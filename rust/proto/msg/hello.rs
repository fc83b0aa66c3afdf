// SPDX-License-Identifier: GPL-2.0

//! The handshake, which fits in the connection manager's private data.

use super::Error;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::IntoBytes as _;

const MAGIC: [u8; 4] = *b"FRRY";
/// The feature of refusing an `Open` that names an address which the node does not have.
pub const CHECKS_ADDRESS: u64 = 1;
/// The feature of further queues in a lane, of `Speed`, and of more than 256 channels.
pub const QUEUES: u64 = 2;
/// The feature of the chunks from `Key` to `Rewind`.
pub const KEYS: u64 = 4;
/// The feature of SEND with invalidate. It depends on the device, so each queue has its own say.
pub const INVALIDATES: u64 = 8;
/// The feature of dialling again with the MTU that a refusal names. It is the host's to offer.
pub const FITS_MTU: u64 = 16;
/// Optional parts of the protocol that this implementation has on any device.
pub const FEATURES: u64 = CHECKS_ADDRESS | QUEUES | KEYS;
/// Smallest receive buffer: room for any chunk, and for data worth a frame.
const FRAME_MIN: u16 = 512;
/// Fewest receive buffers with which credits flow.
const CREDITS_MIN: u16 = 4;

/// Bytes of an encoded [`Hello`].
pub const HELLO_SIZE: usize = size_of::<EncodedHello>();

#[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct EncodedHello {
    magic: [u8; 4],
    version_min: u8,
    version_max: u8,
    status: U16,
    node: U64,
    incarnation: U64,
    features: U64,
    epoch: U32,
    frame_size: U16,
    credits: U16,
    port: U16,
    pkey: U16,
    traffic_class: u8,
    queue: u8,
    /// In a refusal for [`Error::Mtu`], the code of the largest that the sender takes.
    mtu: u8,
    reserved: u8,
}

/// One run of one node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// Stays the same from start to start.
    pub node: u64,
    /// Changes at each start.
    pub incarnation: u64,
}

/// Traffic that must not share a lane with other traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Class {
    /// The partition; 0 for whichever reaches the peer.
    pub pkey: u16,
    /// The traffic class or ToS.
    pub traffic_class: u8,
}

/// The versions of the protocol that a node speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    /// The lowest.
    pub min: u8,
    /// The highest.
    pub max: u8,
}

impl Default for Versions {
    /// All that this implementation has.
    fn default() -> Self {
        Self { min: 2, max: 2 }
    }
}

/// What one end says as a queue is connected or accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// Who speaks.
    pub identity: Identity,
    /// What it speaks.
    pub versions: Versions,
    /// The optional parts of the protocol that it has.
    pub features: u64,
    /// The lane's class.
    pub class: Class,
    /// The port number on which the speaker would listen.
    pub port: u16,
    /// Bytes in each of its receive buffers.
    pub frame_size: u16,
    /// Receive buffers that it has posted.
    pub credits: u16,
    /// In an answer for a first queue, the lane's age in its session: higher is newer. For a
    /// further queue, the low half of its lane's name.
    pub epoch: u32,
    /// The queue's number in its lane. The first is 0, and starts the lane.
    pub queue: u8,
}

/// A peer's [`Hello`], and what the two ends have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// What the peer said.
    pub peer: Hello,
    /// The highest version that both speak.
    pub version: u8,
    /// The peer's own bytes, which its proof covers.
    pub peer_bytes: [u8; HELLO_SIZE],
}

impl Hello {
    /// The private data of a request or of its acceptance.
    pub fn encode(&self) -> [u8; HELLO_SIZE] {
        self.encode_with(0, 0)
    }

    /// The private data of a rejection, which gives nothing away about the node.
    pub fn encode_reject(versions: Versions, why: Error) -> [u8; HELLO_SIZE] {
        let nobody = Self {
            versions,
            ..Self::default()
        };
        nobody.encode_with(why.code(), 0)
    }

    /// The same for a request whose MTU is above the one with this code.
    pub fn encode_mtu_reject(mtu: u8) -> [u8; HELLO_SIZE] {
        Self::default().encode_with(Error::Mtu.code(), mtu)
    }

    /// The MTU that such a refusal names.
    pub fn mtu_of_reject(refusal: &[u8]) -> Option<u8> {
        let said: EncodedHello = zerocopy::transmute!(*refusal.first_chunk::<HELLO_SIZE>()?);
        Some(said.mtu).filter(|&it| it != 0)
    }

    fn encode_with(&self, status: u16, mtu: u8) -> [u8; HELLO_SIZE] {
        let encoded = EncodedHello {
            magic: MAGIC,
            version_min: self.versions.min,
            version_max: self.versions.max,
            status: status.into(),
            node: self.identity.node.into(),
            incarnation: self.identity.incarnation.into(),
            features: self.features.into(),
            epoch: self.epoch.into(),
            frame_size: self.frame_size.into(),
            credits: self.credits.into(),
            port: self.port.into(),
            pkey: self.class.pkey.into(),
            traffic_class: self.class.traffic_class,
            queue: self.queue,
            mtu,
            reserved: 0,
        };
        let mut bytes = [0; HELLO_SIZE];
        bytes.copy_from_slice(encoded.as_bytes());
        bytes
    }
}

impl Terms {
    /// Reads a peer's private data. A rejection yields its reason.
    pub fn negotiate(own: Versions, private: &[u8]) -> Result<Self, Error> {
        let bytes: [u8; HELLO_SIZE] = *private.first_chunk().ok_or(Error::NoNode)?;
        let said: EncodedHello = zerocopy::transmute!(bytes);
        if said.magic != MAGIC {
            return Err(Error::NoNode);
        }
        if let Some(error) = Error::from_code(said.status.get()) {
            return Err(error);
        }
        let version = said.version_max.min(own.max);
        if version < said.version_min.max(own.min) {
            return Err(Error::Version);
        }
        let peer = Hello {
            identity: Identity {
                node: said.node.get(),
                incarnation: said.incarnation.get(),
            },
            versions: Versions {
                min: said.version_min,
                max: said.version_max,
            },
            features: said.features.get(),
            class: Class {
                pkey: said.pkey.get(),
                traffic_class: said.traffic_class,
            },
            port: said.port.get(),
            frame_size: said.frame_size.get(),
            credits: said.credits.get(),
            epoch: said.epoch.get(),
            queue: said.queue * u8::from(said.features.get() & QUEUES != 0),
        };
        if peer.frame_size < FRAME_MIN || peer.credits < CREDITS_MIN {
            return Err(Error::Protocol);
        }
        Ok(Self {
            peer,
            version,
            peer_bytes: bytes,
        })
    }
}
