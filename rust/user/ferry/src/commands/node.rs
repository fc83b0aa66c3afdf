// SPDX-License-Identifier: GPL-2.0

//! `ferry node`: shows the local nodes with their ports, clients and services.

use anyhow::ensure;
use ferry_netlink::{Address, Client, Node, NodeClient, Service};
use serde::Serialize;

use super::ActionOrList;
use crate::{
    interfaces,
    output::Output,
    sessions::is_node,
    table::{self, cell, Column},
};

pub type Arguments = ActionOrList<Action, Show>;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show the nodes of this network namespace (the default)
    #[command(alias = "list")]
    Show(Show),
}

#[derive(clap::Args, Default, PartialEq)]
pub struct Show {
    /// Only this node; '' is the default one
    #[arg(long)]
    node: Option<String>,
}

/// A node, with all that belongs to it.
#[derive(Serialize)]
struct NodeView<'a> {
    #[serde(flatten)]
    node: &'a Node,
    ports: Vec<AddressView<'a>>,
    clients: Vec<&'a NodeClient>,
    services: Vec<&'a Service>,
}

#[derive(Serialize)]
struct AddressView<'a> {
    #[serde(flatten)]
    address: &'a Address,
    interface: Option<String>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Action::Show(wanted) = arguments.action(Action::Show);
    let mut client = Client::open()?;
    let mut nodes = client.nodes()?;
    nodes.retain(|node| is_node(&wanted.node, &node.node));
    if let Some(name) = &wanted.node {
        ensure!(!nodes.is_empty(), "there is no node {name}");
    }
    let (addresses, clients) = (client.addresses()?, client.node_clients()?);
    let services = client.services()?;

    let mut views = Vec::new();
    let mut lines = Vec::new();
    for node in &nodes {
        let own = addresses.iter().filter(|address| address.node == node.node);
        let ports = own.map(|address| AddressView {
            address,
            interface: interfaces::name(address.ifindex),
        });
        let view = NodeView {
            node,
            ports: ports.collect(),
            clients: Vec::from_iter(clients.iter().filter(|client| client.node == node.node)),
            services: Vec::from_iter(services.iter().filter(|service| service.node == node.node)),
        };
        if !lines.is_empty() {
            lines.push(String::new());
        }
        lines.extend(view.summary());
        for table in view.tables(output.header)? {
            lines.extend((!table.is_empty()).then(String::new));
            lines.extend(table.iter().map(|line| format!("  {line}")));
        }
        views.push(view);
    }
    output.print(&views, lines)
}

impl NodeView<'_> {
    fn summary(&self) -> [String; 6] {
        let node = self.node;
        let or = |value: &Option<String>, missing: &str| value.clone().unwrap_or(missing.into());
        let prefix = if node.listening { "" } else { "not " };
        let incarnation = or(&node.incarnation, "none, as it has no client");
        [
            format!("node {}", or(&node.node, "(default)")),
            format!("  id           {}", or(&node.node_id, "-")),
            format!("  host name    {}", or(&node.host_name, "-")),
            format!("  incarnation  {incarnation}"),
            format!("  port number  {}, {prefix}listening", node.port_number),
            format!("  sessions     {}", node.sessions),
        ]
    }

    fn tables(&self, header: bool) -> anyhow::Result<[Vec<String>; 3]> {
        let columns: &[Column<AddressView>] = &[
            ("DEV", &|row| cell(row.address.port_name())),
            ("TRANSPORT", &|row| cell(row.address.transport)),
            ("STATE", &|row| {
                cell(if row.address.active { "active" } else { "down" })
            }),
            ("ROLE", &|row| cell(row.address.role)),
            ("INTERFACE", &|row| row.interface.clone()),
            ("ADDRESS", &|row| cell(row.address.address)),
        ];
        let ports = table::lines(&self.ports, columns, header)?;
        let columns: &[Column<&NodeClient>] = &[
            ("CLIENT", &|client| cell(&client.client)),
            ("CHANNELS", &|client| cell(client.channels)),
            ("WATCHES", &|client| cell(client.watches)),
        ];
        let clients = table::lines(&self.clients, columns, header)?;
        let columns: &[Column<&Service>] = &[
            ("SERVICE", &|service| cell(&service.service)),
            ("CLIENT", &|service| cell(&service.client)),
            ("LISTENING", &|service| {
                cell(if service.listening { "yes" } else { "no" })
            }),
            ("CHANNELS", &|service| cell(service.channels)),
            ("STALLED", &|service| cell(service.stalled)),
            ("SENT", &|service| cell(service.sent)),
            ("RECEIVED", &|service| cell(service.received)),
        ];
        let services = table::lines(&self.services, columns, header)?;
        Ok([ports, clients, services])
    }
}
