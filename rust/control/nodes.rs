// SPDX-License-Identifier: GPL-2.0

//! The commands that list a namespace's nodes with their addresses, clients and services, and that
//! show and change the rules for ports.

use super::Control;
use crate::{
    bindings as c,
    msg::{node_id, Client, LocalPort, Node, PortRules},
    os::{
        genetlink::{Dump, Message, Request},
        host,
        net::Net,
        parameter,
    },
    parameters::PORT_RULES,
    proto::msg::roles::{self, PortRole},
    settings,
};
use kernel::{prelude::*, sync::Arc};

static_assert!(roles::TEXT_MAX == c::FERRY_PORT_RULES_MAX as usize);

/// A `node` of `None` stands for a default node that is not running.
fn put_status(message: &mut Message, net: &Net, node: Option<&Node>) -> Result {
    message.put_padded(c::FERRY_A_NODE_HOST_NAME, &host::name())?;
    let Some(node) = node else {
        message.put(c::FERRY_A_NODE_NODE_ID, &node_id(net, None))?;
        message.put(c::FERRY_A_NODE_SESSIONS, &0u32)?;
        return message.put(c::FERRY_A_NODE_PORT_NUMBER, &(settings::PORT.get() as u16));
    };
    let (number, is_listening) = node.port_number();
    message.put_node(c::FERRY_A_NODE_NODE, node)?;
    message.put(c::FERRY_A_NODE_NODE_ID, &node.identity().node)?;
    message.put(c::FERRY_A_NODE_INCARNATION, &node.identity().incarnation)?;
    message.put(c::FERRY_A_NODE_PORT_NUMBER, &number)?;
    message.put_flag(c::FERRY_A_NODE_LISTENING, is_listening)?;
    message.put(c::FERRY_A_NODE_SESSIONS, &(node.session_count() as u32))
}

fn put_client(message: &mut Message, client: &Client) -> Result {
    message.put_node(c::FERRY_A_NODE_NODE, &client.node)?;
    message.put_name(c::FERRY_A_NODE_CLIENT, client.name.as_bytes())
}

impl Control {
    /// Returns a namespace's nodes. The first is the default node, or `None` if it is not running.
    fn all_nodes_in(&self, net: &Net) -> Result<KVec<Option<Arc<Node>>>> {
        let running = self.nodes_in(net)?;
        let default = running.iter().find(|node| node.name.is_none());
        let mut all = KVec::new();
        all.push(default.cloned(), GFP_KERNEL)?;
        for node in running.into_iter().filter(|node| node.name.is_some()) {
            all.push(Some(node), GFP_KERNEL)?;
        }
        Ok(all)
    }

    pub(super) fn clients_in(&self, net: &Net) -> Result<KVec<Arc<Client>>> {
        let mut clients = self.messages.clients()?;
        clients.retain(|client| client.node.net.id() == net.id());
        Ok(clients)
    }

    pub(crate) fn list_nodes(&self, dump: &mut Dump<'_>) -> Result {
        let net = dump.request.net.clone();
        dump.list(self.all_nodes_in(&net)?, |message, node| {
            put_status(message, &net, node.as_deref())
        })
    }

    fn put_address(&self, message: &mut Message, node: Option<&Node>, port: &LocalPort) -> Result {
        let role = match port.role {
            PortRole::Use => c::FERRY_ROLE_USE,
            PortRole::Standby => c::FERRY_ROLE_STANDBY,
            PortRole::Never => c::FERRY_ROLE_NEVER,
        };
        if let Some(node) = node {
            message.put_node(c::FERRY_A_NODE_NODE, node)?;
        }
        let port_kinds = [c::FERRY_A_NODE_DEVICE, c::FERRY_A_NODE_PORT];
        self.put_port(message, port_kinds, port.device, port.number)?;
        message.put_transport(c::FERRY_A_NODE_WIRE, port.address.endpoint.transport)?;
        message.put(c::FERRY_A_NODE_ADDRESS, &port.address.endpoint.address)?;
        message.put_nonzero(c::FERRY_A_NODE_IFINDEX, port.ifindex)?;
        message.put_flag(c::FERRY_A_NODE_ACTIVE, port.address.active)?;
        message.put(c::FERRY_A_NODE_ROLE, &role)
    }

    pub(crate) fn list_addresses(&self, dump: &mut Dump<'_>) -> Result {
        let net = dump.request.net.clone();
        let mut number = 0;
        for node in self.all_nodes_in(&net)? {
            for port in self.messages.ports_of(&net, node.as_deref())? {
                dump.numbered_entry(number, |message| {
                    self.put_address(message, node.as_deref(), &port)
                })?;
                number += 1;
            }
        }
        Ok(())
    }

    pub(crate) fn list_clients(&self, dump: &mut Dump<'_>) -> Result {
        let clients = self.clients_in(&dump.request.net)?;
        dump.list(clients, |message, client| {
            let (channels, watches) = client.channel_and_watch_counts();
            put_client(message, &client)?;
            message.put(c::FERRY_A_NODE_CHANNELS, &channels)?;
            message.put(c::FERRY_A_NODE_WATCHES, &watches)
        })
    }

    pub(crate) fn list_services(&self, dump: &mut Dump<'_>) -> Result {
        // The cursor's upper half is the client's position. A later call thus skips the clients
        // that have been listed, and does not add up their channels' counters again.
        let clients = (0..).zip(self.clients_in(&dump.request.net)?);
        for (position, client) in clients.skip((*dump.cursor >> 32) as usize) {
            for (number, service) in (position << 32..).zip(client.services()?) {
                dump.numbered_entry(number, |message| {
                    put_client(message, &client)?;
                    message.put_name(c::FERRY_A_NODE_SERVICE, service.name.as_bytes())?;
                    message.put_flag(c::FERRY_A_NODE_LISTENING, service.is_listening)?;
                    message.put(c::FERRY_A_NODE_CHANNELS, &service.channels)?;
                    message.put(c::FERRY_A_NODE_STALLED, &service.stalled)?;
                    message.put(c::FERRY_A_NODE_SENT, &service.sent)?;
                    message.put(c::FERRY_A_NODE_RECEIVED, &service.received)
                })?;
            }
        }
        Ok(())
    }

    pub(crate) fn show_port_rules(&self, request: &Request<'_>) -> Result {
        let rules = self.messages.policy().port_rules.clone();
        // The text can be longer than `put_text` allows.
        let mut text = KVec::new();
        text.extend_from_slice(rules.text().as_bytes(), GFP_KERNEL)?;
        text.push(0, GFP_KERNEL)?;
        request.reply(|message| message.put(c::FERRY_A_NODE_RULES, &text[..]))
    }

    pub(crate) fn change_port_rules(&self, request: &Request<'_>) -> Result {
        let text = core::str::from_utf8(request.text(c::FERRY_A_NODE_RULES).unwrap_or_default());
        let text = text.ok().filter(|text| roles::check(text).is_ok());
        let text = text.ok_or_else(|| request.refuse(EINVAL, c"a rule for ports is malformed"))?;
        let rules = PortRules::new(text.bytes())?;
        // The lock keeps the module parameter and the policy in step.
        let _lock = parameter::Lock::take();
        PORT_RULES.set(text);
        self.messages.change_policy(|policy| {
            policy.port_rules = rules;
            Ok(())
        })
    }
}
