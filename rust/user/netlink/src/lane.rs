// SPDX-License-Identifier: GPL-2.0

//! The lanes of the message service's sessions.

use std::net::IpAddr;

use serde::Serialize;

use crate::{
    error::errno_name, peer::identifier, uapi::*, Attributes, Client, Errno, Gid, Result, Transport,
};

/// A snapshot of a lane: a pair of ports in a session, connected or not. It serialises as the JSON
/// of `ferry lane`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Lane {
    pub id: u64,
    pub session: u64,
    /// The local node, unless it is the default one.
    pub node: Option<String>,
    /// The peer's node ID.
    pub node_id: Option<String>,
    pub state: &'static str,
    pub transport: Option<Transport>,
    /// The local device. It and `port` are missing if the local port is gone.
    pub device: Option<String>,
    pub port: Option<u32>,
    /// The local end's IP address, or its GID in the same notation. `remote` has the same form.
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    /// The number of channels whose messages this end sends on the lane.
    pub channels: u32,
    /// The number of queues that carry traffic. Missing if the module is too old to say.
    pub queues: Option<u32>,
    /// Bytes a second, if that has been measured.
    pub speed: Option<u64>,
    pub frames_sent: u64,
    pub frames_received: u64,
    pub bulk_bytes: u64,
    pub failures: u32,
    pub probation_ms: u32,
    /// Why the lane last went down or failed to connect.
    pub error: Option<String>,
    /// The lane's P_Key, while it is connected on InfiniBand.
    pub pkey: Option<u16>,
    /// Bytes of payload in a packet, while the lane is connected on InfiniBand or RoCE.
    pub mtu: Option<u32>,
    /// Packets of the size that this end's interface allows do not get through.
    pub mtu_lowered: bool,
    /// The rules for ports at one of the lane's ends keep it in reserve.
    pub standby: bool,
    pub ifindex: Option<u32>,
}

impl Lane {
    fn decode(lane: &Attributes) -> Result<Self> {
        let address = |kind| lane.get(kind).map(|gid| gid.map(Gid::address));
        let wire = lane.get(FERRY_A_LANE_WIRE)?;
        Ok(Self {
            id: lane.require(FERRY_A_LANE_ID)?,
            session: lane.require(FERRY_A_LANE_SESSION)?,
            node: lane.get(FERRY_A_LANE_NODE)?,
            node_id: lane.get(FERRY_A_LANE_NODE_ID)?.map(identifier),
            state: label(FERRY_LANE_STATE_LABELS, lane.require(FERRY_A_LANE_STATE)?),
            transport: wire.map(Transport::from_code).transpose()?,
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
            pkey: lane.get(FERRY_A_LANE_PKEY)?,
            mtu: lane.get(FERRY_A_LANE_MTU)?,
            mtu_lowered: lane.flag(FERRY_A_LANE_MTU_LOWERED),
            standby: lane.flag(FERRY_A_LANE_STANDBY),
            ifindex: lane.get(FERRY_A_LANE_IFINDEX)?,
        })
    }

    /// Whether the lane is in `state`, one of `FERRY_LANE_STATE_*`.
    pub fn is(&self, state: u32) -> bool {
        self.state == label(FERRY_LANE_STATE_LABELS, state)
    }

    pub fn is_connected(&self) -> bool {
        self.is(FERRY_LANE_STATE_UP) || self.is(FERRY_LANE_STATE_PROBATION)
    }

    /// Whether an admin at either end keeps the lane down. If that is the remote end, it refuses
    /// connections with EBUSY.
    pub fn is_drained(&self) -> bool {
        self.is(FERRY_LANE_STATE_DISABLED)
            || (!self.is_connected() && self.failed_with(Errno::EBUSY))
    }

    /// Whether the lane has worked before, and is down although no admin has drained it.
    pub fn is_lost(&self) -> bool {
        self.is(FERRY_LANE_STATE_DOWN) && !self.is_drained()
    }

    pub fn failed_with(&self, errno: Errno) -> bool {
        self.error == errno_name(errno as u32)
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
