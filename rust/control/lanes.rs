// SPDX-License-Identifier: GPL-2.0

//! Listing and draining lanes.

use super::{
    peers::{put_node, session_from},
    Control,
};
use crate::{
    bindings as c,
    msg::{transport_of, Node, Session},
    os::{
        genetlink::{Dump, Message, Request},
        interface,
        time::now_ms,
    },
    proto::msg::{pair_table::PAIRS_MAX, session::LaneStatus},
    rdma::Transport,
};
use kernel::prelude::*;

/// A lane's ID is its session's, followed by two digits for its pair of ports.
const ID_BASE: u64 = 100;
static_assert!(PAIRS_MAX < ID_BASE as usize);

pub(super) fn id_of(session: &Session, pair_number: u32) -> u64 {
    session.serial * ID_BASE + u64::from(pair_number)
}

fn state_code(lane: &LaneStatus) -> u32 {
    match lane.traffic {
        _ if lane.pair_state.is_disabled => c::FERRY_LANE_STATE_DISABLED,
        Some(_) if lane.pair_state.trusted_at > now_ms() => c::FERRY_LANE_STATE_PROBATION,
        Some(_) => c::FERRY_LANE_STATE_UP,
        None if lane.pair_state.has_connected => c::FERRY_LANE_STATE_DOWN,
        None => c::FERRY_LANE_STATE_UNREACHED,
    }
}

fn put_lane(
    control: &Control,
    message: &mut Message,
    node: &Node,
    session: &Session,
    lane: &LaneStatus,
) -> Result {
    let (pair_state, pair) = (&lane.pair_state, &lane.pair_state.pair);
    message.put(c::FERRY_A_LANE_ID, &id_of(session, pair_state.number))?;
    message.put(c::FERRY_A_LANE_SESSION, &session.serial)?;
    put_node(message, c::FERRY_A_LANE_NODE, node)?;
    message.put_some(
        c::FERRY_A_LANE_NODE_ID,
        session.peer().map(|it| it.identity.node),
    )?;
    message.put(c::FERRY_A_LANE_STATE, &state_code(lane))?;
    message.put_some(
        c::FERRY_A_LANE_WIRE,
        transport_of(pair.own.transport).map(|transport| transport as u32),
    )?;
    // Several ports may have the lane's address.
    let ends = lane.lane.and_then(|index| session.lane_ends(index));
    let of_pair = || {
        node.find_port(&pair.own)
            .map(|it| (it.device, it.number, it.ifindex))
    };
    if let Some((device, port, ifindex)) = ends
        .map(|it| (it.device, it.port, it.ifindex))
        .or_else(of_pair)
    {
        control.put_port(
            message,
            [c::FERRY_A_LANE_DEVICE, c::FERRY_A_LANE_PORT],
            device,
            port,
        )?;
        message.put_nonzero(c::FERRY_A_LANE_IFINDEX, ifindex)?;
    }
    if let Some(ends) = ends.filter(|it| it.transport != Transport::Iwarp) {
        let own = interface::roce_mtu(&node.net, ends.ifindex)
            .filter(|_| ends.transport == Transport::Roce);
        message.put_some(
            c::FERRY_A_LANE_PKEY,
            ends.remote_end.infiniband.map(|(_, pkey)| pkey),
        )?;
        message.put_some(c::FERRY_A_LANE_MTU, 128u32.checked_shl(ends.mtu.into()))?;
        message.put_flag(
            c::FERRY_A_LANE_MTU_LOWERED,
            own.is_some_and(|own| own > ends.mtu),
        )?;
    }
    message.put_flag(c::FERRY_A_LANE_STANDBY, lane.is_standby)?;
    message.put(c::FERRY_A_LANE_LOCAL, &pair.own.address)?;
    message.put(c::FERRY_A_LANE_REMOTE, &pair.peer.address)?;
    message.put(c::FERRY_A_LANE_CHANNELS, &lane.channels)?;
    message.put(c::FERRY_A_LANE_QUEUES, &lane.queues)?;
    let bytes_per_second = lane.speed.map(|per_ms| u64::from(per_ms) * 1000);
    message.put_some(c::FERRY_A_LANE_SPEED, bytes_per_second)?;
    let traffic = lane.traffic.unwrap_or_default();
    message.put(c::FERRY_A_LANE_FRAMES_SENT, &traffic.sent)?;
    message.put(c::FERRY_A_LANE_FRAMES_RECEIVED, &traffic.received)?;
    message.put(c::FERRY_A_LANE_BULK_BYTES, &traffic.bulk_bytes)?;
    message.put(c::FERRY_A_LANE_FAILURES, &pair_state.failures)?;
    let left = lane
        .traffic
        .map(|_| pair_state.trusted_at.saturating_sub(now_ms()));
    message.put_nonzero(c::FERRY_A_LANE_PROBATION_MS, left.unwrap_or(0) as u32)?;
    message.put_errno(c::FERRY_A_LANE_ERROR, pair_state.error)
}

impl Control {
    pub(crate) fn list_lanes(&self, dump: &mut Dump<'_>) -> Result {
        let nodes = self.nodes_in(&dump.request.net)?;
        loop {
            let (serial, number) = (*dump.cursor / ID_BASE, (*dump.cursor % ID_BASE) as u32);
            let Some((node, session)) = &session_from(&nodes, serial) else {
                return Ok(());
            };
            match session.lane_status(if session.serial == serial { number } else { 0 }) {
                Some(lane) => dump
                    .numbered_entry(id_of(session, lane.pair_state.number), |message| {
                        put_lane(self, message, node, session, &lane)
                    })?,
                None => *dump.cursor = (session.serial + 1) * ID_BASE,
            }
        }
    }

    pub(crate) fn change_lane(&self, request: &Request<'_>) -> Result {
        let id = request.attributes.uint(c::FERRY_A_LANE_ID as u16);
        let id = id.ok_or_else(|| request.refuse(EINVAL, c"give the ID of a lane"))?;
        let session = session_from(&self.nodes_in(&request.net)?, id / ID_BASE)
            .map(|(_, session)| session)
            .filter(|it| it.serial == id / ID_BASE)
            .ok_or(ENOENT);
        let (disabled, force) = (
            request.has(c::FERRY_A_LANE_DISABLED),
            request.has(c::FERRY_A_LANE_FORCE),
        );
        let changed =
            session.and_then(|it| it.set_disabled((id % ID_BASE) as u32, disabled, force));
        changed.map_err(|error| match error == EBUSY {
            true => request.refuse(error, c"it is the last lane of its session"),
            false => request.refuse(error, c"there is no such lane"),
        })
    }
}
