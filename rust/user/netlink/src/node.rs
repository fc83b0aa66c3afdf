// SPDX-License-Identifier: GPL-2.0

//! The nodes of a namespace, with their addresses, clients and services, and the rules for ports.

use std::net::IpAddr;

use serde::Serialize;

use crate::{peer::identifier, uapi::*, Attributes, Client, Gid, Port, Result, Transport};

/// A snapshot of a local node.
#[derive(Clone, Debug, Serialize)]
pub struct Node {
    /// The node's name. Missing for the default node.
    pub node: Option<String>,
    pub node_id: Option<String>,
    /// Missing for a default node that has no client, and so does not run.
    pub incarnation: Option<String>,
    pub host_name: Option<String>,
    /// The port number on which the node listens, or would listen.
    pub port_number: u16,
    pub listening: bool,
    pub sessions: u32,
}

/// One address of a node's port.
#[derive(Clone, Debug, Serialize)]
pub struct Address {
    #[serde(skip)]
    pub node: Option<String>,
    pub device: String,
    pub port: u32,
    pub transport: Transport,
    /// An IP address, or a GID in the same notation.
    pub address: IpAddr,
    pub ifindex: Option<u32>,
    pub active: bool,
    pub role: &'static str,
}

impl Address {
    /// The address's port, as `DEV/PORT`.
    pub fn port_name(&self) -> String {
        format!("{}/{}", self.device, self.port)
    }

    /// Whether the address is on `port`.
    pub fn is_on(&self, port: &Port) -> bool {
        port.matches(Some(&self.device), Some(self.port))
    }

    /// Whether the rules for ports let this address have lanes.
    pub fn is_allowed(&self) -> bool {
        self.role != label(FERRY_ROLE_LABELS, FERRY_ROLE_NEVER)
    }
}

/// A kernel client of a node.
#[derive(Clone, Debug, Serialize)]
pub struct NodeClient {
    #[serde(skip)]
    pub node: Option<String>,
    pub client: String,
    pub channels: u32,
    pub watches: u32,
}

/// A service that a client offers, or has had a channel for.
#[derive(Clone, Debug, Serialize)]
pub struct Service {
    #[serde(skip)]
    pub node: Option<String>,
    pub client: String,
    pub service: String,
    pub listening: bool,
    pub channels: u32,
    /// Channels whose client has refused a message for now.
    pub stalled: u32,
    /// Messages sent, including those of channels that have closed. `received` counts likewise.
    pub sent: u64,
    pub received: u64,
}

impl Client {
    /// The nodes of this network namespace. The default node comes first.
    pub fn nodes(&mut self) -> Result<Vec<Node>> {
        self.dump(FERRY_CMD_NODE_GET, &Attributes::new(), |node| {
            Ok(Node {
                node: node.get(FERRY_A_NODE_NODE)?,
                node_id: node.get(FERRY_A_NODE_NODE_ID)?.map(identifier),
                incarnation: node.get(FERRY_A_NODE_INCARNATION)?.map(identifier),
                host_name: node.get(FERRY_A_NODE_HOST_NAME)?,
                port_number: node.get_or_default(FERRY_A_NODE_PORT_NUMBER)?,
                listening: node.flag(FERRY_A_NODE_LISTENING),
                sessions: node.get_or_default(FERRY_A_NODE_SESSIONS)?,
            })
        })
    }

    pub fn addresses(&mut self) -> Result<Vec<Address>> {
        self.dump(FERRY_CMD_ADDRESS_GET, &Attributes::new(), |address| {
            let role = address.get_or_default(FERRY_A_NODE_ROLE)?;
            Ok(Address {
                node: address.get(FERRY_A_NODE_NODE)?,
                device: address.require(FERRY_A_NODE_DEVICE)?,
                port: address.require(FERRY_A_NODE_PORT)?,
                transport: Transport::from_code(address.require(FERRY_A_NODE_WIRE)?)?,
                address: address.require::<Gid>(FERRY_A_NODE_ADDRESS)?.address(),
                ifindex: address.get(FERRY_A_NODE_IFINDEX)?,
                active: address.flag(FERRY_A_NODE_ACTIVE),
                role: label(FERRY_ROLE_LABELS, role),
            })
        })
    }

    pub fn node_clients(&mut self) -> Result<Vec<NodeClient>> {
        self.dump(FERRY_CMD_CLIENT_GET, &Attributes::new(), |client| {
            Ok(NodeClient {
                node: client.get(FERRY_A_NODE_NODE)?,
                client: client.require(FERRY_A_NODE_CLIENT)?,
                channels: client.get_or_default(FERRY_A_NODE_CHANNELS)?,
                watches: client.get_or_default(FERRY_A_NODE_WATCHES)?,
            })
        })
    }

    pub fn services(&mut self) -> Result<Vec<Service>> {
        self.dump(FERRY_CMD_SERVICE_GET, &Attributes::new(), |service| {
            Ok(Service {
                node: service.get(FERRY_A_NODE_NODE)?,
                client: service.require(FERRY_A_NODE_CLIENT)?,
                service: service.require(FERRY_A_NODE_SERVICE)?,
                listening: service.flag(FERRY_A_NODE_LISTENING),
                channels: service.get_or_default(FERRY_A_NODE_CHANNELS)?,
                stalled: service.get_or_default(FERRY_A_NODE_STALLED)?,
                sent: service.get_or_default(FERRY_A_NODE_SENT)?,
                received: service.get_or_default(FERRY_A_NODE_RECEIVED)?,
            })
        })
    }

    /// The rules for ports, as in the module parameter `ports`.
    pub fn port_rules(&mut self) -> Result<String> {
        self.call(FERRY_CMD_PORT_RULES_GET, &Attributes::new())?
            .get_or_default(FERRY_A_NODE_RULES)
    }

    pub fn set_port_rules(&mut self, rules: &str) -> Result<()> {
        let request = Attributes::new().put(FERRY_A_NODE_RULES, &rules.to_owned());
        self.call(FERRY_CMD_PORT_RULES_SET, &request).map(drop)
    }
}
