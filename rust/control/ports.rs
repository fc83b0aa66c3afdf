// SPDX-License-Identifier: GPL-2.0

//! The command that lists RDMA ports.

use super::Control;
use crate::{
    bindings as c,
    os::{
        genetlink::{Dump, Message},
        net::NetId,
    },
    path::PortView,
    rdma::{port::roce_gids, Gid, Transport},
};
use kernel::prelude::*;

/// The most GIDs and P_Keys that are listed for a port. A port's entry has to fit the smallest
/// buffer of a dump.
const GIDS_MAX: usize = 96;
const PKEYS_MAX: usize = 128;

fn put_port(message: &mut Message, port: &PortView, net: NetId) -> Result {
    let state = &port.state;
    message.put_name(c::FERRY_A_PORT_DEVICE, port.device.name().as_bytes())?;
    message.put(c::FERRY_A_PORT_PORT, &port.number)?;
    message.put(c::FERRY_A_PORT_WIRE, &(port.transport as u32))?;
    message.put_flag(c::FERRY_A_PORT_ACTIVE, state.active)?;
    message.put(c::FERRY_A_PORT_NODE_GUID, &port.device.node_guid())?;
    message.put(c::FERRY_A_PORT_PORT_COUNT, port.device.ports().end())?;
    // A namespace must not see the addresses of other namespaces.
    let is_shown = |gid: &&Gid| {
        port.transport == Transport::InfiniBand
            || roce_gids(&port.device, port.number)
                .any(|(other, netdev)| other == **gid && netdev.net == net)
    };
    for gid in state.gids.iter().filter(is_shown).take(GIDS_MAX) {
        message.put(c::FERRY_A_PORT_GID, gid)?;
    }
    if port.transport != Transport::InfiniBand {
        let netdev = state.interface.filter(|netdev| netdev.net == net);
        return message.put_some(c::FERRY_A_PORT_IFINDEX, netdev.map(|netdev| netdev.index));
    }
    for pkey in state.pkeys.iter().take(PKEYS_MAX) {
        message.put(c::FERRY_A_PORT_PKEY, pkey)?;
    }
    message.put(c::FERRY_A_PORT_LID, &u32::from(state.lid))?;
    message.put(c::FERRY_A_PORT_LMC, &state.lmc)?;
    message.put(c::FERRY_A_PORT_SM_LID, &u32::from(state.sa.lid))?;
    message.put(c::FERRY_A_PORT_SUBNET_TIMEOUT, &state.subnet_timeout)?;
    message.put(c::FERRY_A_PORT_SUBSCRIPTION, &(port.subscription() as u32))?;
    message.put_some(c::FERRY_A_PORT_QOS, port.qos().map(u8::from))?;
    message.put_flag(c::FERRY_A_PORT_SA_SILENT, port.is_sa_silent())
}

impl Control {
    pub(crate) fn list_ports(&self, dump: &mut Dump<'_>) -> Result {
        let view = self.paths.settled_view();
        let net = dump.request.net.id();
        for port in view.ports().filter(|port| port.is_visible_in(net)) {
            dump.numbered_entry(port.serial.into(), |message| put_port(message, port, net))?;
        }
        Ok(())
    }
}
