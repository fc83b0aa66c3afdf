// SPDX-License-Identifier: GPL-2.0

//! `ferry peer`.

use std::fmt;

use ferry_netlink::{peer::Peer, Client};

use crate::output::{field, Output};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    _action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the sessions in this network namespace (the default)
    #[command(alias = "show")]
    List,
}

pub fn run(_: Arguments, output: Output) -> anyhow::Result<()> {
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
        let port = peer.device.as_ref().zip(peer.port);
        field(
            out,
            "dev",
            port.map(|(device, port)| format!("{device}/{port}")),
        )?;
        field(
            out,
            "pkey",
            (peer.pkey != 0).then(|| format!("{:#06x}", peer.pkey)),
        )?;
        field(
            out,
            "tclass",
            Some(peer.traffic_class).filter(|&it| it != 0),
        )?;
        field(out, "version", peer.version)?;
        write!(
            out,
            " channels {} lanes-started {}",
            peer.channels, peer.lanes_started
        )
    }
}
