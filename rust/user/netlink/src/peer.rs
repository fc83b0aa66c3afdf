// SPDX-License-Identifier: GPL-2.0

//! The message service: its sessions, its channels, and pings.

use std::{net::IpAddr, time::Duration};

use serde::Serialize;

use crate::{
    error::errno_name, uapi::*, Attributes, Client, Destination, Errno, Error, Gid, Result,
    Transport,
};

/// A node's ID or incarnation as hexadecimal text, since JSON readers round 64-bit numbers.
pub(crate) fn identifier(value: u64) -> String {
    format!("{value:016x}")
}

/// A snapshot of a session, which the netlink family and `ferry` list under the name "peer". The
/// fields that come from the handshake are missing until the peer has answered.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Peer {
    pub session: u64,
    /// The local node, unless it is the default one.
    pub node: Option<String>,
    pub node_id: Option<String>,
    pub incarnation: Option<String>,
    pub version: Option<u8>,
    pub address: Option<IpAddr>,
    pub gid: Option<Gid>,
    pub pkey: u16,
    pub traffic_class: u8,
    pub device: Option<String>,
    pub port: Option<u32>,
    pub transport: Option<Transport>,
    pub connected: bool,
    /// The label of one of `FERRY_PRESENCE_*`.
    pub presence: &'static str,
    pub watches: u32,
    pub channels: u32,
    pub lanes_up: u32,
    /// How many lanes the session has started in all.
    pub lanes_started: u64,
    /// The most pairs of ports that have had a lane at once.
    pub lanes_peak: u32,
    /// The host name that the peer states, so it may be any text.
    pub host_name: Option<String>,
    /// The destination that a client of this node has given.
    pub dialled: Option<String>,
    /// The port number on which the peer listens.
    pub port_number: Option<u16>,
    /// The peer's feature bits of the protocol.
    pub features: Option<u64>,
    /// Why the latest dial failed, while no lane is up.
    pub error: Option<String>,
}

impl Peer {
    pub(crate) fn decode(peer: &Attributes) -> Result<Self> {
        let wire = peer.get(FERRY_A_PEER_WIRE)?;
        let presence = peer.get_or_default(FERRY_A_PEER_PRESENCE)?;
        Ok(Self {
            session: peer.require(FERRY_A_PEER_SESSION)?,
            node: peer.get(FERRY_A_PEER_NODE)?,
            node_id: peer.get(FERRY_A_PEER_NODE_ID)?.map(identifier),
            incarnation: peer.get(FERRY_A_PEER_INCARNATION)?.map(identifier),
            version: peer.get(FERRY_A_PEER_VERSION)?,
            address: peer.get(FERRY_A_PEER_ADDRESS)?,
            gid: peer.get(FERRY_A_PEER_GID)?,
            pkey: peer.require(FERRY_A_PEER_PKEY)?,
            traffic_class: peer.require(FERRY_A_PEER_TRAFFIC_CLASS)?,
            device: peer.get(FERRY_A_PEER_DEVICE)?,
            port: peer.get(FERRY_A_PEER_PORT)?,
            transport: wire.map(Transport::from_code).transpose()?,
            connected: peer.flag(FERRY_A_PEER_CONNECTED),
            presence: label(FERRY_PRESENCE_LABELS, presence),
            watches: peer.get_or_default(FERRY_A_PEER_WATCHES)?,
            channels: peer.require(FERRY_A_PEER_CHANNELS)?,
            lanes_up: peer.get_or_default(FERRY_A_PEER_LANES_UP)?,
            lanes_started: peer.require(FERRY_A_PEER_LANES)?,
            lanes_peak: peer.get_or_default(FERRY_A_PEER_LANES_PEAK)?,
            host_name: peer.get(FERRY_A_PEER_HOST_NAME)?,
            dialled: peer.get(FERRY_A_PEER_DIALLED)?,
            port_number: peer.get(FERRY_A_PEER_PORT_NUMBER)?,
            features: peer.get(FERRY_A_PEER_FEATURES)?,
            error: errno_name(peer.get_or_default(FERRY_A_PEER_ERROR)?),
        })
    }

    /// Whether the peer has `presence`, one of `FERRY_PRESENCE_*`.
    pub fn is(&self, presence: u32) -> bool {
        self.presence == label(FERRY_PRESENCE_LABELS, presence)
    }

    /// The name to show an admin: the peer's host name, or else what was dialled, or its address.
    pub fn name(&self) -> Option<String> {
        let stated = self.host_name.clone().or_else(|| self.dialled.clone());
        stated.or_else(|| self.address_text())
    }

    /// The peer's GID or IP address.
    pub fn address_text(&self) -> Option<String> {
        let gid = self.gid.map(|gid| gid.to_string());
        gid.or(self.address.map(|address| address.to_string()))
    }
}

/// A snapshot of a channel. It serialises as the JSON of `ferry channel`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Channel {
    pub id: u64,
    pub session: Option<u64>,
    pub node: Option<String>,
    pub client: String,
    pub service: String,
    pub phase: &'static str,
    /// This end has opened the channel, and the other end has the service.
    pub opener: bool,
    /// This end's client has refused a message for now.
    pub stalled: bool,
    pub window: u32,
    /// Bytes that the peer's client has not taken.
    pub unacknowledged: u32,
    /// Bytes that this end's client has not taken.
    pub waiting: u32,
    pub operations: u32,
    pub regions: u32,
    pub sent: u64,
    pub received: u64,
    /// The lane on which the channel sends.
    pub lane: Option<u64>,
}

impl Channel {
    fn decode(channel: &Attributes) -> Result<Self> {
        Ok(Self {
            id: channel.require(FERRY_A_CHANNEL_ID)?,
            session: channel.get(FERRY_A_CHANNEL_SESSION)?,
            node: channel.get(FERRY_A_CHANNEL_NODE)?,
            client: channel.require(FERRY_A_CHANNEL_CLIENT)?,
            service: channel.require(FERRY_A_CHANNEL_SERVICE)?,
            phase: label(FERRY_PHASE_LABELS, channel.require(FERRY_A_CHANNEL_PHASE)?),
            opener: channel.flag(FERRY_A_CHANNEL_OPENER),
            stalled: channel.flag(FERRY_A_CHANNEL_STALLED),
            window: channel.require(FERRY_A_CHANNEL_WINDOW)?,
            unacknowledged: channel.require(FERRY_A_CHANNEL_UNACKNOWLEDGED)?,
            waiting: channel.require(FERRY_A_CHANNEL_WAITING)?,
            operations: channel.require(FERRY_A_CHANNEL_OPERATIONS)?,
            regions: channel.require(FERRY_A_CHANNEL_REGIONS)?,
            sent: channel.require(FERRY_A_CHANNEL_SENT)?,
            received: channel.require(FERRY_A_CHANNEL_RECEIVED)?,
            lane: channel.get(FERRY_A_CHANNEL_LANE)?,
        })
    }

    /// Whether the channel is in `phase`, one of `FERRY_PHASE_*`.
    pub fn is(&self, phase: u32) -> bool {
        self.phase == label(FERRY_PHASE_LABELS, phase)
    }
}

/// The parameters of a ping, a probe or a benchmark.
#[derive(Clone, Debug)]
pub struct Ping {
    pub destination: Destination,
    /// The local GID or IP address to dial from.
    pub source: Option<Gid>,
    pub port_number: Option<u16>,
    pub pkey: Option<u16>,
    pub traffic_class: Option<u8>,
    pub size: u32,
    pub timeout_ms: u32,
}

impl Ping {
    /// Encodes every field but `size`.
    pub(crate) fn to_attributes(&self) -> Result<Attributes> {
        self.destination.check()?;
        let request = match &self.destination {
            Destination::Name(name) => Attributes::new().put(FERRY_A_PEER_NAME, name),
            Destination::Address(address) => Attributes::new().put(FERRY_A_PEER_ADDRESS, address),
            Destination::Gid(gid) => Attributes::new().put(FERRY_A_PEER_GID, gid),
            Destination::Lid(_) => return Err(Error::new(Errno::EINVAL, "a LID cannot be pinged")),
        };
        Ok(request
            .put_some(FERRY_A_PEER_SOURCE, &self.source)
            .put_some(FERRY_A_PEER_PORT_NUMBER, &self.port_number)
            .put_some(FERRY_A_PEER_PKEY, &self.pkey)
            .put_some(FERRY_A_PEER_TRAFFIC_CLASS, &self.traffic_class)
            .put(FERRY_A_PEER_TIMEOUT_MS, &self.timeout_ms))
    }
}

impl Client {
    pub fn peers(&mut self) -> Result<Vec<Peer>> {
        self.dump(FERRY_CMD_PEER_GET, &Attributes::new(), Peer::decode)
    }

    pub fn channels(&mut self) -> Result<Vec<Channel>> {
        self.dump(FERRY_CMD_CHANNEL_GET, &Attributes::new(), Channel::decode)
    }

    /// One round trip, as the kernel has timed it.
    pub fn ping(&mut self, ping: &Ping) -> Result<(Peer, Duration)> {
        let request = ping.to_attributes()?.put(FERRY_A_PEER_SIZE, &ping.size);
        let reply = self.dial(FERRY_CMD_PEER_PING, ping, &request)?;
        let nanoseconds = reply.require(FERRY_A_PEER_ROUND_TRIP_NS)?;
        Ok((Peer::decode(&reply)?, Duration::from_nanos(nanoseconds)))
    }

    /// As [`Self::ping`], but a node with no echo service answers too, with no round trip. The
    /// session lasts until this socket is closed or pings another destination.
    pub fn probe(&mut self, ping: &Ping) -> Result<(Peer, Option<Duration>)> {
        let request = ping.to_attributes()?.put(FERRY_A_PEER_SIZE, &ping.size);
        let request = request.put_flag(FERRY_A_PEER_PROBE, true);
        let reply = self.dial(FERRY_CMD_PEER_PING, ping, &request)?;
        let nanoseconds = reply.get(FERRY_A_PEER_ROUND_TRIP_NS)?;
        Ok((Peer::decode(&reply)?, nanoseconds.map(Duration::from_nanos)))
    }

    /// Sends a request that connects to the destination of `ping`.
    pub(crate) fn dial(
        &mut self,
        command: u8,
        ping: &Ping,
        request: &Attributes,
    ) -> Result<Attributes> {
        // The kernel would wait for a resolver until the timeout.
        if ping.destination.is_host_name() && !self.has_resolver()? {
            return Err(Error::no_resolver());
        }
        self.call_and_wait(command, request).map_err(|error| {
            // A link-local address travels as a name, so the kernel's text for ENOENT may say that
            // the name is unknown. Only the echo service can be missing.
            if error.is(Errno::ENOENT) && ping.destination.link_local().is_some() {
                let cause = "the node has no echo service: run 'ferry set echo on' on it";
                return Error::new(Errno::ENOENT, cause);
            }
            ping.destination.explain_missing_interface(error)
        })
    }

    /// Ends a session and its channels.
    pub fn end_session(&mut self, session: u64) -> Result<()> {
        let request = Attributes::new().put(FERRY_A_PEER_SESSION, &session);
        let outcome = self.call(FERRY_CMD_PEER_END, &request);
        outcome.map(drop).map_err(|error| {
            error.or_explain(|errno| (errno == Errno::ENOENT).then_some("there is no such session"))
        })
    }
}
