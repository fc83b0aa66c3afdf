// SPDX-License-Identifier: GPL-2.0

//! Listing a namespace's nodes with their addresses, clients and services; and the rules for ports.

use super::{peers::put_node, Control};
use crate::{
    bindings as c,
    msg::{node_id, transport_of, Client, LocalPort, Node, PortRules},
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

/// `None` is a default node that does not run.
fn put_status(message: &mut Message, net: &Net, node: Option<&Node>) -> Result {
    message.put_padded(c::FERRY_A_NODE_HOST_NAME, &host::name())?;
    let Some(node) = node else {
        message.put(c::FERRY_A_NODE_NODE_ID, &node_id(net, None))?;
        message.put(c::FERRY_A_NODE_SESSIONS, &0u32)?;
        return message.put(c::FERRY_A_NODE_PORT_NUMBER, &(settings::PORT.get() as u16));
    };
    let (number, is_listening) = node.port_number();
    put_node(message, c::FERRY_A_NODE_NODE, node)?;
    message.put(c::FERRY_A_NODE_NODE_ID, &node.identity().node)?;
    message.put(c::FERRY_A_NODE_INCARNATION, &node.identity().incarnation)?;
    message.put(c::FERRY_A_NODE_PORT_NUMBER, &number)?;
    message.put_flag(c::FERRY_A_NODE_LISTENING, is_listening)?;
    message.put(c::FERRY_A_NODE_SESSIONS, &(node.session_count() as u32))
}

fn put_client(message: &mut Message, client: &Client) -> Result {
    put_node(message, c::FERRY_A_NODE_NODE, &client.node)?;
    message.put_name(c::FERRY_A_NODE_CLIENT, client.name.as_bytes())
}

impl Control {
    /// The default node first, which is `None` unless it runs.
    fn all_nodes_in(&self, net: &Net) -> Result<KVec<Option<Arc<Node>>>> {
        let (running, mut all) = (self.nodes_in(net)?, KVec::new());
        all.push(
            running.iter().find(|it| it.name.is_none()).cloned(),
            GFP_KERNEL,
        )?;
        for node in running.into_iter().filter(|it| it.name.is_some()) {
            all.push(Some(node), GFP_KERNEL)?;
        }
        Ok(all)
    }

    pub(super) fn clients_in(&self, net: &Net) -> Result<KVec<Arc<Client>>> {
        let mut clients = self.messages.clients()?;
        clients.retain(|it| it.node.net.id() == net.id());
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
        node.map_or(Ok(()), |it| put_node(message, c::FERRY_A_NODE_NODE, it))?;
        self.put_port(
            message,
            [c::FERRY_A_NODE_DEVICE, c::FERRY_A_NODE_PORT],
            port.device,
            port.number,
        )?;
        message.put_some(
            c::FERRY_A_NODE_WIRE,
            transport_of(port.address.endpoint.transport).map(|transport| transport as u32),
        )?;
        message.put(c::FERRY_A_NODE_ADDRESS, &port.address.endpoint.address)?;
        message.put_nonzero(c::FERRY_A_NODE_IFINDEX, port.ifindex)?;
        message.put_flag(c::FERRY_A_NODE_ACTIVE, port.address.active)?;
        message.put(c::FERRY_A_NODE_ROLE, &role)
    }

    pub(crate) fn list_addresses(&self, dump: &mut Dump<'_>) -> Result {
        let (net, mut number) = (dump.request.net.clone(), 0);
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
            let (channels, watches) = client.counts();
            put_client(message, &client)?;
            message.put(c::FERRY_A_NODE_CHANNELS, &channels)?;
            message.put(c::FERRY_A_NODE_WATCHES, &watches)
        })
    }

    pub(crate) fn list_services(&self, dump: &mut Dump<'_>) -> Result {
        // The cursor has the client's position in its upper half, so that no round sums up again
        // what an earlier one has listed.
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
        let (rules, mut text) = (self.messages.policy().port_rules.clone(), KVec::new());
        text.extend_from_slice(rules.text().as_bytes(), GFP_KERNEL)?;
        text.push(0, GFP_KERNEL)?;
        request.reply(|message| message.put(c::FERRY_A_NODE_RULES, &text[..]))
    }

    pub(crate) fn change_port_rules(&self, request: &Request<'_>) -> Result {
        let text = core::str::from_utf8(request.text(c::FERRY_A_NODE_RULES).unwrap_or_default());
        let text = text.ok().filter(|it| roles::check(it).is_ok());
        let text = text.ok_or_else(|| request.refuse(EINVAL, c"a rule for ports is malformed"))?;
        let (rules, _lock) = (PortRules::new(text.bytes())?, parameter::Lock::take());
        PORT_RULES.set(text);
        self.messages.change_policy(|policy| {
            policy.port_rules = rules;
            Ok(())
        })
    }
}
