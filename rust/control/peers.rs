// SPDX-License-Identifier: GPL-2.0

//! The commands that list sessions and channels, and that end a session.

use super::{lanes::lane_id, Control};
use crate::{
    bindings as c,
    msg::{Channel, Client, Node, NodeSession, Session},
    os::{
        genetlink::{Dump, Message, Request},
        interface,
        net::Net,
    },
    path::Dest,
    proto::msg::{channel::ChannelPhase, session::Presence},
};
use core::net::Ipv6Addr;
use kernel::{prelude::*, str::CString, sync::Arc};

/// Puts a destination as a user would write it.
fn put_dialled(message: &mut Message, net: &Net, dest: &Dest) -> Result {
    let text = match dest {
        Dest::Name(name) => return message.put_name(c::FERRY_A_PEER_DIALLED, name.as_bytes()),
        Dest::Ip(ip) => CString::try_from_fmt(format_args!("{ip}")),
        Dest::Gid(gid) => CString::try_from_fmt(format_args!("{}", Ipv6Addr::from(gid.0))),
        Dest::LinkLocal(ip, _) => CString::try_from_fmt(format_args!("{ip}%")),
    }?;
    // Only a link-local address has a zone, which is written as the name of its interface.
    let zone = interface::name(net, dest.zone()).unwrap_or_default();
    let zone = zone.into_iter().take_while(|&byte| byte != 0);
    let bytes = Iterator::chain(text.to_bytes().iter().copied(), zone);
    message.put_text(c::FERRY_A_PEER_DIALLED, bytes)
}

impl Control {
    pub(super) fn put_session(
        &self,
        message: &mut Message,
        node: &Node,
        session: &Session,
    ) -> Result {
        let status = session.status();
        message.put(c::FERRY_A_PEER_SESSION, &session.serial)?;
        message.put_node(c::FERRY_A_PEER_NODE, node)?;
        message.put(c::FERRY_A_PEER_PKEY, &session.class.pkey)?;
        message.put(c::FERRY_A_PEER_TRAFFIC_CLASS, &session.class.traffic_class)?;
        message.put_flag(c::FERRY_A_PEER_CONNECTED, status.lanes_up > 0)?;
        message.put(c::FERRY_A_PEER_CHANNELS, &status.channels)?;
        message.put(c::FERRY_A_PEER_LANES, &status.lanes_started)?;
        message.put(c::FERRY_A_PEER_LANES_UP, &status.lanes_up)?;
        message.put(c::FERRY_A_PEER_WATCHES, &status.watches)?;
        message.put(c::FERRY_A_PEER_LANES_PEAK, &status.lanes_peak)?;
        message.put_nonzero(c::FERRY_A_PEER_PORT_NUMBER, status.peer_port)?;
        message.put_errno(c::FERRY_A_PEER_ERROR, status.error)?;
        if let Some(dest) = node.last_dest_of(session) {
            put_dialled(message, &node.net, &dest)?;
        }
        let presence = match status.presence {
            Presence::Unknown => c::FERRY_PRESENCE_UNKNOWN,
            Presence::Alive => c::FERRY_PRESENCE_ALIVE,
            Presence::Dead => c::FERRY_PRESENCE_DEAD,
            Presence::Left => c::FERRY_PRESENCE_LEFT,
        };
        message.put(c::FERRY_A_PEER_PRESENCE, &presence)?;
        let Some(peer) = session.peer() else {
            return Ok(());
        };
        message.put(c::FERRY_A_PEER_NODE_ID, &peer.identity.node)?;
        message.put(c::FERRY_A_PEER_INCARNATION, &peer.identity.incarnation)?;
        message.put(c::FERRY_A_PEER_VERSION, &peer.version)?;
        message.put(c::FERRY_A_PEER_FEATURES, &peer.features)?;
        message.put_padded(c::FERRY_A_PEER_HOST_NAME, &peer.host_name)?;
        let port_kinds = [c::FERRY_A_PEER_DEVICE, c::FERRY_A_PEER_PORT];
        self.put_port(message, port_kinds, peer.device, peer.port)?;
        message.put(c::FERRY_A_PEER_WIRE, &(peer.transport as u32))?;
        match &peer.addr {
            Dest::Gid(gid) => message.put(c::FERRY_A_PEER_GID, gid),
            Dest::Ip(address) => message.put_address(c::FERRY_A_PEER_ADDRESS, *address),
            Dest::LinkLocal(address, _) => message.put(c::FERRY_A_PEER_ADDRESS, address),
            Dest::Name(_) => Ok(()),
        }
    }
}

/// The ID of the lane with this index in the channel's session.
fn channel_lane_id(node: &Node, channel: &Channel, lane: Option<usize>) -> Option<u64> {
    let session = node.find_session(channel.session_serial()?)?;
    Some(lane_id(&session, session.pair_number(lane?)?))
}

fn put_channel(message: &mut Message, client: &Client, channel: &Channel) -> Result {
    let status = channel.status();
    let phase = match status.phase {
        ChannelPhase::Opening => c::FERRY_PHASE_OPENING,
        ChannelPhase::Offered => c::FERRY_PHASE_OFFERED,
        ChannelPhase::Open => c::FERRY_PHASE_OPEN,
        ChannelPhase::Closing => c::FERRY_PHASE_CLOSING,
        ChannelPhase::Gone => c::FERRY_PHASE_GONE,
    };
    message.put(c::FERRY_A_CHANNEL_ID, &channel.serial)?;
    message.put_some(c::FERRY_A_CHANNEL_SESSION, channel.session_serial())?;
    let lane = channel_lane_id(&client.node, channel, status.lane);
    message.put_some(c::FERRY_A_CHANNEL_LANE, lane)?;
    message.put_node(c::FERRY_A_CHANNEL_NODE, &client.node)?;
    message.put_name(c::FERRY_A_CHANNEL_CLIENT, client.name.as_bytes())?;
    message.put_name(c::FERRY_A_CHANNEL_SERVICE, channel.service.as_bytes())?;
    message.put(c::FERRY_A_CHANNEL_PHASE, &phase)?;
    message.put_flag(c::FERRY_A_CHANNEL_OPENER, status.opener)?;
    message.put_flag(c::FERRY_A_CHANNEL_STALLED, status.stalled)?;
    message.put(c::FERRY_A_CHANNEL_WINDOW, &status.window)?;
    message.put(c::FERRY_A_CHANNEL_UNACKNOWLEDGED, &status.unacknowledged)?;
    message.put(c::FERRY_A_CHANNEL_WAITING, &status.backlog)?;
    message.put(c::FERRY_A_CHANNEL_OPERATIONS, &status.operations)?;
    message.put(c::FERRY_A_CHANNEL_REGIONS, &status.regions)?;
    message.put(c::FERRY_A_CHANNEL_SENT, &status.sent)?;
    message.put(c::FERRY_A_CHANNEL_RECEIVED, &status.received)
}

/// Among the sessions of `nodes`, finds the one with the lowest serial number from `serial` on.
pub(super) fn session_from(nodes: &[Arc<Node>], serial: u64) -> Option<NodeSession> {
    let first_of = |node: &Arc<Node>| Some((node.clone(), node.session_from(serial)?));
    let firsts = nodes.iter().filter_map(first_of);
    firsts.min_by_key(|(_, session)| session.serial)
}

impl Control {
    /// The running nodes of a namespace.
    pub(super) fn nodes_in(&self, net: &Net) -> Result<KVec<Arc<Node>>> {
        let mut nodes = self.messages.nodes()?;
        nodes.retain(|node| node.net.id() == net.id());
        Ok(nodes)
    }

    pub(super) fn find_session(&self, net: &Net, serial: u64) -> Result<Option<NodeSession>> {
        let first = session_from(&self.nodes_in(net)?, serial);
        Ok(first.filter(|(_, session)| session.serial == serial))
    }

    pub(crate) fn list_peers(&self, dump: &mut Dump<'_>) -> Result {
        let nodes = self.nodes_in(&dump.request.net)?;
        while let Some((node, session)) = session_from(&nodes, *dump.cursor) {
            dump.numbered_entry(session.serial, |message| {
                self.put_session(message, &node, &session)
            })?;
        }
        Ok(())
    }

    pub(crate) fn end_session(&self, request: &Request<'_>) -> Result {
        let serial = request.uint(c::FERRY_A_PEER_SESSION);
        let serial = serial.ok_or_else(|| request.refuse(EINVAL, c"give the ID of a session"))?;
        let Some((_node, session)) = self.find_session(&request.net, serial)? else {
            return Err(request.refuse(ENOENT, c"there is no such session"));
        };
        session.terminate();
        Ok(())
    }

    pub(crate) fn list_channels(&self, dump: &mut Dump<'_>) -> Result {
        let clients = self.clients_in(&dump.request.net)?;
        loop {
            let firsts = clients
                .iter()
                .filter_map(|client| Some((client, client.channel_from(*dump.cursor)?)));
            let Some((client, channel)) = firsts.min_by_key(|(_, channel)| channel.serial) else {
                return Ok(());
            };
            dump.numbered_entry(channel.serial, |message| {
                put_channel(message, client, &channel)
            })?;
        }
    }
}
