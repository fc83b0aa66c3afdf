// SPDX-License-Identifier: GPL-2.0

//! `ferry peer`.

use std::fmt;

use ferry_netlink::{peer::Peer, Client};

use crate::output::{field, nonzero, port_name, Output};

pub fn list(output: Output) -> anyhow::Result<()> {
    let peers = Client::open()?.peers()?;
    output.print(&peers, peers.iter().map(Line))
}

struct Line<'a>(&'a Peer);

impl fmt::Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.0;
        let state = if peer.connected {
            "connected"
        } else {
            "connecting"
        };
        write!(out, "{}: {state}", peer.session)?;
        field(out, "node", peer.node.as_ref())?;
        field(out, "peer", peer.node_id.as_ref())?;
        field(out, "at", peer.place())?;
        field(out, "dev", port_name(&peer.device, peer.port))?;
        let pkey = nonzero(peer.pkey).map(|pkey| format!("{pkey:#06x}"));
        field(out, "pkey", pkey)?;
        field(out, "tclass", nonzero(peer.traffic_class))?;
        field(out, "version", peer.version)?;
        field(out, "presence", Some(peer.presence))?;
        field(out, "watches", nonzero(peer.watches))?;
        write!(
            out,
            " channels {} lanes-up {} lanes-started {}",
            peer.channels, peer.lanes_up, peer.lanes_started
        )
    }
}
