// SPDX-License-Identifier: GPL-2.0

//! The sessions with their lanes, and the options that choose among them.

use std::collections::BTreeMap;

use ferry_netlink::{text::number, Client, Gid, Lane, Peer, Selection};

use crate::query::{parse_address, PortArguments};

/// A snapshot of a session, joined with its lanes.
pub struct Session {
    pub peer: Peer,
    /// The lanes, including the pairs of ports that have never been connected.
    pub lanes: Vec<Lane>,
}

/// The sessions of this network namespace, by their numbers.
pub type Sessions = BTreeMap<u64, Session>;

/// Dumps the sessions, then the lanes. The lanes of a session that began between the two dumps are
/// left out.
pub fn read(client: &mut Client) -> ferry_netlink::Result<Sessions> {
    let entry = |peer: Peer| {
        let lanes = Vec::new();
        (peer.session, Session { peer, lanes })
    };
    let mut sessions: Sessions = client.peers()?.into_iter().map(entry).collect();
    for lane in client.lanes()? {
        if let Some(session) = sessions.get_mut(&lane.session) {
            session.lanes.push(lane);
        }
    }
    Ok(sessions)
}

impl Session {
    /// Whether the peer is known to have this GID or IP address, on any of its ports.
    pub fn has_address(&self, gid: Gid) -> bool {
        let remotes = self.lanes.iter().map(|lane| lane.remote);
        let mut addresses = remotes.chain([self.peer.address]).flatten();
        self.peer.gid == Some(gid) || addresses.any(|address| Gid::from(address) == gid)
    }

    /// Whether `text` is the peer's host name, ID or address, or what was dialled.
    pub fn is_called(&self, text: &str) -> bool {
        let peer = &self.peer;
        let host = peer.host_name.as_deref();
        let short_host = host.and_then(|name| name.split('.').next());
        let id = text.strip_prefix("0x").unwrap_or(text);
        let is =
            |name: Option<&str>, text| name.is_some_and(|name| name.eq_ignore_ascii_case(text));
        is(host, text)
            || is(short_host, text)
            || is(peer.dialled.as_deref(), text)
            || is(peer.node_id.as_deref(), id)
            || parse_address(text).is_some_and(|gid| self.has_address(gid))
    }
}

// The options that `peer`, `lane` and `channel` share. This is no doc comment, since clap would
// show that as the commands' help.
#[derive(clap::Args, Default, PartialEq)]
pub struct SessionFilter {
    /// Only with the peer that has this host name, ID or address, or was dialled as this
    #[arg(long)]
    peer: Option<String>,

    /// Only of this session
    #[arg(long, value_parser = number::<u64>)]
    session: Option<u64>,

    /// Only of this local node; '' is the default one
    #[arg(long)]
    node: Option<String>,

    /// Only on this RDMA device or port
    #[arg(long, alias = "device", value_name = "DEV[/PORT]")]
    dev: Option<String>,
}

impl SessionFilter {
    /// The ports that `--dev` names, if it is given.
    pub fn ports(&self, client: &mut Client) -> anyhow::Result<Option<Selection>> {
        let select = |dev| Ok(PortArguments::of_device(dev).select(client)?.0);
        self.dev.as_deref().map(select).transpose()
    }

    /// Whether an item of this local node and session passes the filter. The caller checks `--dev`,
    /// with [`Self::ports`].
    pub fn admits(&self, node: &Option<String>, session: Option<&Session>) -> bool {
        let is_peer = |text: &String| session.is_some_and(|session| session.is_called(text));
        let is_session = |number| session.is_some_and(|session| session.peer.session == number);
        is_node(&self.node, node)
            && self.peer.as_ref().is_none_or(is_peer)
            && self.session.is_none_or(is_session)
    }
}

/// Whether a local node is the one that `--node` asks for.
pub fn is_node(wanted: &Option<String>, node: &Option<String>) -> bool {
    (wanted.as_deref()).is_none_or(|wanted| wanted == node.as_deref().unwrap_or_default())
}

/// Whether the lane starts at one of `ports`, which has to name a device.
pub fn is_on(lane: &Lane, ports: &Selection) -> bool {
    lane.device == ports.device && ports.port.is_none_or(|port| lane.port == Some(port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_found_by_each_of_its_names_and_by_no_part_of_one() {
        let session = Session {
            peer: Peer {
                host_name: Some("Store1.example".into()),
                dialled: Some("nfs".into()),
                node_id: Some("00000000000000ab".into()),
                address: "10.0.0.2".parse().ok(),
                ..Peer::default()
            },
            lanes: vec![Lane {
                remote: "fe80::2".parse().ok(),
                ..Lane::default()
            }],
        };
        let names = ["store1.example", "store1", "nfs", "0x00000000000000AB"];
        for text in names.into_iter().chain(["10.0.0.2", "FE80:0::2%eth0"]) {
            assert!(session.is_called(text), "{text}");
        }
        for text in ["", "store", "example", "ab", "10.0.0.20", "fe80::3"] {
            assert!(!session.is_called(text), "{text}");
        }
    }
}
