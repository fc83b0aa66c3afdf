// SPDX-License-Identifier: GPL-2.0

//! `ferry node`.

use anyhow::ensure;
use ferry_netlink::{
    node::{Address, Node, NodeClient, Service},
    Client,
};
use serde::Serialize;

use super::action_or_list;
use crate::{
    interfaces,
    output::Output,
    sessions::is_node,
    table::{self, cell},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,

    #[command(flatten)]
    show: Show,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the nodes of this network namespace (the default)
    #[command(alias = "list")]
    Show(Show),
}

#[derive(clap::Args, Default, PartialEq)]
struct Show {
    /// Only this node; '' is the default one
    #[arg(long)]
    node: Option<String>,
}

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
    let Action::Show(wanted) = action_or_list(arguments.action, arguments.show, Action::Show);
    let mut client = Client::open()?;
    let mut nodes = client.nodes()?;
    nodes.retain(|it| is_node(&wanted.node, &it.node));
    if let Some(name) = &wanted.node {
        ensure!(!nodes.is_empty(), "there is no node {name}");
    }
    let (addresses, clients) = (client.addresses()?, client.node_clients()?);
    let services = client.services()?;

    let mut views = Vec::new();
    let mut lines = Vec::new();
    for node in &nodes {
        let own = addresses.iter().filter(|it| it.node == node.node);
        let ports = own.map(|address| AddressView {
            address,
            interface: interfaces::name(address.ifindex),
        });
        let view = NodeView {
            node,
            ports: ports.collect(),
            clients: clients.iter().filter(|it| it.node == node.node).collect(),
            services: services.iter().filter(|it| it.node == node.node).collect(),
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
        let listening = match node.listening {
            true => "listening",
            false => "not listening",
        };
        [
            format!("node {}", or(&node.node, "(default)")),
            format!("  id           {}", or(&node.node_id, "-")),
            format!("  host name    {}", or(&node.host_name, "-")),
            format!(
                "  incarnation  {}",
                or(&node.incarnation, "none, as it has no client")
            ),
            format!("  port number  {}, {listening}", node.port_number),
            format!("  sessions     {}", node.sessions),
        ]
    }

    fn tables(&self, header: bool) -> anyhow::Result<[Vec<String>; 3]> {
        let ports = table::lines(
            &self.ports,
            &[
                ("DEV", &|it| {
                    cell(format!("{}/{}", it.address.device, it.address.port))
                }),
                ("TRANSPORT", &|it| cell(it.address.transport)),
                ("STATE", &|it| {
                    cell(if it.address.active { "active" } else { "down" })
                }),
                ("ROLE", &|it| cell(it.address.role)),
                ("INTERFACE", &|it| it.interface.clone()),
                ("ADDRESS", &|it| cell(it.address.address)),
            ],
            header,
        )?;
        let clients = table::lines(
            &self.clients,
            &[
                ("CLIENT", &|it| cell(&it.client)),
                ("CHANNELS", &|it| cell(it.channels)),
                ("WATCHES", &|it| cell(it.watches)),
            ],
            header,
        )?;
        let services = table::lines(
            &self.services,
            &[
                ("SERVICE", &|it| cell(&it.service)),
                ("CLIENT", &|it| cell(&it.client)),
                ("LISTENING", &|it| {
                    cell(if it.listening { "yes" } else { "no" })
                }),
                ("CHANNELS", &|it| cell(it.channels)),
                ("STALLED", &|it| cell(it.stalled)),
                ("SENT", &|it| cell(it.sent)),
                ("RECEIVED", &|it| cell(it.received)),
            ],
            header,
        )?;
        Ok([ports, clients, services])
    }
}
