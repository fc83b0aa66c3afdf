// SPDX-License-Identifier: GPL-2.0

//! The settings of a channel, and a peer's request to open one.

use crate::proto::gid::Gid;
use crate::proto::msg::{Error, Name, CONNECT_DATA_MAX, DEPTH_MAX, WINDOW_MAX, WINDOW_MIN};

/// The settings of one end of a channel.
///
/// The client chooses them. The handshake may then lower `window`, set `reserve` and clear
/// `elastic`.
#[derive(Clone, Copy, Debug)]
pub struct ChannelConfig {
    /// The service that the channel connects to.
    pub service: Name,
    /// The most unacknowledged bytes that each direction's stream may hold.
    pub window: u32,
    /// The most operations that this end may have outstanding. It may have as many replies too.
    pub depth: u32,
    /// Whether both ends set aside the memory and MRs for bulk data before the channel connects.
    pub reserve: bool,
    /// Whether plain messages are acknowledged promptly, and their delivery reported to the client.
    pub reports_delivery: bool,
    /// Whether the client provides buffers for incoming bulk data.
    pub takes_bulk: bool,
    /// Whether the callbacks for traffic never sleep, so that a queue's poller may make them.
    pub atomic: bool,
    /// Whether this end starts with little memory, grows under load and shrinks when idle.
    pub elastic: bool,
    /// Whether the client provides buffers for later messages while an earlier message still waits
    /// for its bulk data, and accepts replies in any order.
    pub pipeline: bool,
    /// The CPU to which the client has tied the channel.
    pub cpu: Option<u32>,
}

impl ChannelConfig {
    /// Returns settings with every option off.
    pub fn new(service: Name, window: u32, depth: u32) -> Self {
        Self {
            service,
            window,
            depth,
            reserve: false,
            reports_delivery: false,
            takes_bulk: false,
            atomic: false,
            elastic: false,
            pipeline: false,
            cpu: None,
        }
    }

    /// The settings of both ends of a channel that only watches its service.
    pub fn for_watch(service: Name) -> Self {
        Self {
            elastic: true,
            ..Self::new(service, WINDOW_MIN, 1)
        }
    }

    /// Fails if the window or the depth is out of range, or if the options contradict each other.
    pub fn check(&self) -> Result<(), Error> {
        let is_valid = (WINDOW_MIN..=WINDOW_MAX).contains(&self.window)
            && (1..=DEPTH_MAX).contains(&self.depth)
            && !(self.reserve && self.elastic);
        if !is_valid {
            return Err(Error::Invalid);
        }
        Ok(())
    }
}

/// The data that a peer has sent with its `Open`. The bytes are aligned to 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct ConnectData {
    bytes: [u8; CONNECT_DATA_MAX],
    len: usize,
}

impl ConnectData {
    /// No data.
    pub const EMPTY: Self = Self {
        bytes: [0; CONNECT_DATA_MAX],
        len: 0,
    };

    /// Copies `data`. Returns `None` if it is too long.
    pub fn new(data: &[u8]) -> Option<Self> {
        let mut bytes = [0; CONNECT_DATA_MAX];
        bytes.get_mut(..data.len())?.copy_from_slice(data);
        let len = data.len();
        Some(Self { bytes, len })
    }

    /// The data, which may be empty.
    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }
}

/// A peer's request to open a channel: the checked contents of an `Open` chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The service that the peer wants.
    pub service: Name,
    /// The address that the peer expects this node to have. A node without it has to refuse.
    pub address: Option<Gid>,
    /// For the service.
    pub data: ConnectData,
    /// The peer only watches the service. The host accepts the channel without telling the
    /// service, and ends the channel when the service is withdrawn.
    pub is_watch: bool,
    /// The peer's ID for the channel.
    pub(crate) remote_id: u32,
    pub(crate) window: u32,
    pub(crate) reserve: bool,
    /// Whether the peer understands `Rewind`, without which this end cannot be elastic.
    pub(crate) supports_rewind: bool,
    pub(crate) supports_shutdown: bool,
}

impl Offer {
    /// Combines the service's settings with the peer's, and returns those of the new channel.
    pub fn negotiate(&self, mut config: ChannelConfig) -> ChannelConfig {
        config.window = config.window.min(self.window);
        config.reserve |= self.reserve;
        config.elastic &= self.supports_rewind && !config.reserve;
        config
    }
}
