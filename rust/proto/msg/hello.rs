// SPDX-License-Identifier: GPL-2.0

//! The Hello, which each end of a queue sends in the connection manager's private data.

use super::Error;
use zerocopy::little_endian::{U16, U32, U64};

const MAGIC: [u8; 4] = *b"FRRY";
/// The feature of refusing an `Open` that names an address which the node does not have.
pub const CHECKS_ADDRESS: u64 = 1;
/// The feature of further queues in a lane, of `Speed`, and of more than 256 channels.
pub const QUEUES: u64 = 2;
/// The feature of the chunks from `Key` to `Rewind`.
pub const KEYS: u64 = 4;
/// The feature of SEND with invalidate. It depends on the device, so it may differ between queues.
pub const INVALIDATES: u64 = 8;
/// The feature of dialling again with the MTU that a reject names. The host implements it.
pub const FITS_MTU: u64 = 16;
/// The feature of an `Open` that carries data, or that only watches its service.
pub const OPEN_OPTIONS: u64 = 32;
/// The feature of the chunks `Shutdown` and `Discard`.
pub const SHUTDOWN: u64 = 64;
/// The features that this code has with any host and device.
pub const FEATURES: u64 = CHECKS_ADDRESS | QUEUES | KEYS | OPEN_OPTIONS | SHUTDOWN;
/// The smallest receive buffer. It has room for any chunk, and for a useful amount of data.
const FRAME_MIN: u16 = 512;
/// The fewest receive buffers with which the rules for credits work.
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
    /// In a reject for [`Error::Mtu`], InfiniBand's code for the largest MTU that the sender takes.
    mtu: u8,
    reserved: u8,
}

/// One run of one node. Identities are ordered by `node` first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity {
    /// The node's ID, which stays the same when the node restarts.
    pub node: u64,
    /// A number that changes whenever the node starts.
    pub incarnation: u64,
}

/// A class of traffic. Each class has its own session with a peer, and so its own lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    /// The P_Key, or 0 for any partition that reaches the peer.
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

/// What one end sends as it dials or accepts a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// The sender's identity.
    pub identity: Identity,
    /// The sender's versions.
    pub versions: Versions,
    /// The sender's features.
    pub features: u64,
    /// The session's class.
    pub class: Class,
    /// The port number on which the sender listens, or 0.
    pub port: u16,
    /// Bytes in each of the sender's receive buffers.
    pub frame_size: u16,
    /// The number of receive buffers that the sender has posted.
    pub credits: u16,
    /// In the accept of a first queue, the lane's epoch: higher is newer. In the connection request
    /// of a further queue, the low half of the lane's name.
    pub epoch: u32,
    /// The queue's number in its lane. The first queue has 0, and starts the lane.
    pub queue: u8,
}

/// A peer's [`Hello`], and what the two ends have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The peer's Hello.
    pub peer: Hello,
    /// The highest version that both ends speak.
    pub version: u8,
    /// The peer's Hello as it arrived, since the proofs cover these bytes.
    pub peer_bytes: [u8; HELLO_SIZE],
}

impl Hello {
    /// The private data of a connection request or an accept.
    pub fn encode(&self) -> [u8; HELLO_SIZE] {
        self.encode_with(0, 0)
    }

    /// The private data of a reject. It reveals nothing about the node but its versions.
    pub fn encode_reject(versions: Versions, error: Error) -> [u8; HELLO_SIZE] {
        let anonymous = Self {
            versions,
            ..Self::default()
        };
        anonymous.encode_with(error.code(), 0)
    }

    /// The private data of a reject for [`Error::Mtu`]. `mtu` is the code of the largest MTU.
    pub fn encode_mtu_reject(mtu: u8) -> [u8; HELLO_SIZE] {
        Self::default().encode_with(Error::Mtu.code(), mtu)
    }

    /// The code of the MTU that a reject names, if it names one.
    pub fn mtu_of_reject(private: &[u8]) -> Option<u8> {
        let encoded: EncodedHello = zerocopy::transmute!(*private.first_chunk::<HELLO_SIZE>()?);
        (encoded.mtu != 0).then_some(encoded.mtu)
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
        zerocopy::transmute!(encoded)
    }
}

impl Terms {
    /// Reads a peer's private data. For a reject, fails with the reject's reason.
    pub fn negotiate(own: Versions, private: &[u8]) -> Result<Self, Error> {
        let bytes: [u8; HELLO_SIZE] = *private.first_chunk().ok_or(Error::NoNode)?;
        let encoded: EncodedHello = zerocopy::transmute!(bytes);
        if encoded.magic != MAGIC {
            return Err(Error::NoNode);
        }
        if let Some(error) = Error::from_code(encoded.status.get()) {
            return Err(error);
        }
        let version = encoded.version_max.min(own.max);
        if version < encoded.version_min.max(own.min) {
            return Err(Error::Version);
        }
        let has_queues = encoded.features.get() & QUEUES != 0;
        let peer = Hello {
            identity: Identity {
                node: encoded.node.get(),
                incarnation: encoded.incarnation.get(),
            },
            versions: Versions {
                min: encoded.version_min,
                max: encoded.version_max,
            },
            features: encoded.features.get(),
            class: Class {
                pkey: encoded.pkey.get(),
                traffic_class: encoded.traffic_class,
            },
            port: encoded.port.get(),
            frame_size: encoded.frame_size.get(),
            credits: encoded.credits.get(),
            epoch: encoded.epoch.get(),
            // Without `QUEUES` this byte is reserved, and so is ignored.
            queue: if has_queues { encoded.queue } else { 0 },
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
