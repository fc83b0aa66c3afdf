// SPDX-License-Identifier: GPL-2.0

//! The lanes of the message service's sessions.

use std::net::IpAddr;

use serde::Serialize;

use crate::{
    attributes::Attributes,
    error::errno_name,
    peer::identifier,
    port::Wire,
    uapi::{self, *},
    Client, Errno, Gid, Result,
};

/// A pair of ports of a session, and the connection between them.
#[derive(Clone, Debug, Serialize)]
pub struct Lane {
    pub id: u64,
    pub session: u64,
    /// The local node, unless it is the default one.
    pub node: Option<String>,
    /// The peer's.
    pub node_id: Option<String>,
    pub state: &'static str,
    pub transport: Option<Wire>,
    /// Missing, with the port, if the local port is gone.
    pub device: Option<String>,
    pub port: Option<u32>,
    /// An IP address, or a GID in the same notation.
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    /// Those whose messages this end sends on it.
    pub channels: u32,
    /// Its queue pairs that carry traffic. Missing if the module is too old to say.
    pub queues: Option<u32>,
    /// Bytes a second, if that has been measured.
    pub speed: Option<u64>,
    pub frames_sent: u64,
    pub frames_received: u64,
    pub bulk_bytes: u64,
    pub failures: u32,
    pub probation_ms: u32,
    /// Why it last went down or failed to connect.
    pub error: Option<String>,
}

impl Lane {
    fn decode(lane: &Attributes) -> Result<Self> {
        let address = |kind| lane.get(kind).map(|gid| gid.map(Gid::address));
        Ok(Self {
            id: lane.require(FERRY_A_LANE_ID)?,
            session: lane.require(FERRY_A_LANE_SESSION)?,
            node: lane.get(FERRY_A_LANE_NODE)?,
            node_id: lane.get(FERRY_A_LANE_NODE_ID)?.map(identifier),
            state: uapi::label(FERRY_LANE_STATE_LABELS, lane.require(FERRY_A_LANE_STATE)?),
            transport: lane
                .get(FERRY_A_LANE_WIRE)?
                .map(Wire::from_code)
                .transpose()?,
            device: lane.get(FERRY_A_LANE_DEVICE)?,
            port: lane.get(FERRY_A_LANE_PORT)?,
            local: address(FERRY_A_LANE_LOCAL)?,
            remote: address(FERRY_A_LANE_REMOTE)?,
            channels: lane.get_or_default(FERRY_A_LANE_CHANNELS)?,
            queues: lane.get(FERRY_A_LANE_QUEUES)?,
            speed: lane.get(FERRY_A_LANE_SPEED)?,
            frames_sent: lane.get_or_default(FERRY_A_LANE_FRAMES_SENT)?,
            frames_received: lane.get_or_default(FERRY_A_LANE_FRAMES_RECEIVED)?,
            bulk_bytes: lane.get_or_default(FERRY_A_LANE_BULK_BYTES)?,
            failures: lane.get_or_default(FERRY_A_LANE_FAILURES)?,
            probation_ms: lane.get_or_default(FERRY_A_LANE_PROBATION_MS)?,
            error: errno_name(lane.get_or_default(FERRY_A_LANE_ERROR)?),
        })
    }

    /// Whether its state is this one of `FERRY_LANE_STATE_*`.
    pub fn is(&self, state: u32) -> bool {
        self.state == uapi::label(FERRY_LANE_STATE_LABELS, state)
    }
}

impl Client {
    pub fn lanes(&mut self) -> Result<Vec<Lane>> {
        self.dump(FERRY_CMD_LANE_GET, &Attributes::new(), Lane::decode)
    }

    /// Drains a lane and keeps it down. A session's last lane needs `force`.
    pub fn disable_lane(&mut self, id: u64, force: bool) -> Result<()> {
        let flags = Attributes::new()
            .put_flag(FERRY_A_LANE_DISABLED, true)
            .put_flag(FERRY_A_LANE_FORCE, force);
        self.set_lane(id, flags)
    }

    pub fn enable_lane(&mut self, id: u64) -> Result<()> {
        self.set_lane(id, Attributes::new())
    }

    fn set_lane(&mut self, id: u64, flags: Attributes) -> Result<()> {
        let outcome = self.call(FERRY_CMD_LANE_SET, &flags.put(FERRY_A_LANE_ID, &id));
        outcome.map(drop).map_err(|error| {
            error.or_explain(|errno| match errno {
                Errno::ENOENT => Some("there is no such lane"),
                Errno::EBUSY => Some("it is the last lane of its session"),
                _ => None,
            })
        })
    }
}
