// SPDX-License-Identifier: GPL-2.0

//! The commands that list and drain lanes.
//!
//! The list has an entry for each pair of ports that a session knows, even while the pair has no
//! lane.

use super::{peers::session_from, Control};
use crate::{
    bindings as c,
    msg::{Node, Session},
    os::{
        genetlink::{Dump, Message, Request},
        interface,
        time::now_ms,
    },
    proto::msg::{pair_table::PAIRS_MAX, session::LaneStatus},
    rdma::Transport,
};
use kernel::prelude::*;

/// A lane's ID is its session's ID, followed by two decimal digits for its pair of ports.
const ID_BASE: u64 = 100;
static_assert!(PAIRS_MAX < ID_BASE as usize);

pub(super) fn lane_id(session: &Session, pair_number: u32) -> u64 {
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
    let pair_state = &lane.pair_state;
    let pair = &pair_state.pair;
    message.put(c::FERRY_A_LANE_ID, &lane_id(session, pair_state.number))?;
    message.put(c::FERRY_A_LANE_SESSION, &session.serial)?;
    message.put_node(c::FERRY_A_LANE_NODE, node)?;
    let peer_id = session.peer().map(|peer| peer.identity.node);
    message.put_some(c::FERRY_A_LANE_NODE_ID, peer_id)?;
    message.put(c::FERRY_A_LANE_STATE, &state_code(lane))?;
    message.put_transport(c::FERRY_A_LANE_WIRE, pair.own.transport)?;

    // Several ports may have the lane's address, so a connection's own port is preferred.
    let ends = lane.lane.and_then(|index| session.lane_ends(index));
    let port_kinds = [c::FERRY_A_LANE_DEVICE, c::FERRY_A_LANE_PORT];
    if let Some(ends) = ends {
        control.put_port(message, port_kinds, ends.device, ends.port)?;
        message.put_nonzero(c::FERRY_A_LANE_IFINDEX, ends.ifindex)?;
    } else if let Some(port) = node.find_port(&pair.own) {
        control.put_port(message, port_kinds, port.device, port.number)?;
        message.put_nonzero(c::FERRY_A_LANE_IFINDEX, port.ifindex)?;
    }
    if let Some(ends) = ends.filter(|ends| ends.transport != Transport::Iwarp) {
        let is_mtu_lowered = ends.transport == Transport::Roce
            && interface::roce_mtu(&node.net, ends.ifindex).is_some_and(|mtu| mtu > ends.mtu);
        let pkey = ends.remote_end.infiniband.map(|(_, pkey)| pkey);
        message.put_some(c::FERRY_A_LANE_PKEY, pkey)?;
        // InfiniBand's code for the MTU is 1 for 256 bytes, 2 for 512, and so on.
        message.put_some(c::FERRY_A_LANE_MTU, 128u32.checked_shl(ends.mtu.into()))?;
        message.put_flag(c::FERRY_A_LANE_MTU_LOWERED, is_mtu_lowered)?;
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
    if lane.traffic.is_some() {
        let left_ms = pair_state.trusted_at.saturating_sub(now_ms());
        message.put_nonzero(c::FERRY_A_LANE_PROBATION_MS, left_ms as u32)?;
    }
    message.put_errno(c::FERRY_A_LANE_ERROR, pair_state.error)
}

impl Control {
    pub(crate) fn list_lanes(&self, dump: &mut Dump<'_>) -> Result {
        let nodes = self.nodes_in(&dump.request.net)?;
        // The cursor is the lowest lane ID that has not been listed.
        while let Some((node, session)) = session_from(&nodes, *dump.cursor / ID_BASE) {
            let pair_number = dump.cursor.saturating_sub(lane_id(&session, 0)) as u32;
            if let Some(lane) = session.lane_status(pair_number) {
                let id = lane_id(&session, lane.pair_state.number);
                dump.numbered_entry(id, |message| {
                    put_lane(self, message, &node, &session, &lane)
                })?;
            } else {
                *dump.cursor = (session.serial + 1) * ID_BASE;
            }
        }
        Ok(())
    }

    pub(crate) fn change_lane(&self, request: &Request<'_>) -> Result {
        let id = request.uint(c::FERRY_A_LANE_ID);
        let id = id.ok_or_else(|| request.refuse(EINVAL, c"give the ID of a lane"))?;
        let disabled = request.has(c::FERRY_A_LANE_DISABLED);
        let force = request.has(c::FERRY_A_LANE_FORCE);
        let changed = match self.find_session(&request.net, id / ID_BASE)? {
            Some((_, session)) => session.set_disabled((id % ID_BASE) as u32, disabled, force),
            None => Err(ENOENT),
        };
        let reasons = [
            (EBUSY, c"it is the last lane of its session"),
            (ENOENT, c"there is no such lane"),
        ];
        changed.map_err(|error| request.explain(error, &reasons))
    }
}
