// SPDX-License-Identifier: GPL-2.0

//! `ferry port`: lists the RDMA ports.

mod rules;

use ferry_netlink::{uapi, Client, Gid, Port, Transport};
use serde::Serialize;

use super::{is_among, one_of, ActionOrList};
use crate::{
    interfaces,
    output::{pkey_list, Output},
    query::PortArguments,
    table::{cell, maybe, Cell, Column},
};

pub type Arguments = ActionOrList<Action, List>;

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the ports that are visible in this network namespace (the default)
    #[command(alias = "show")]
    List(List),
    /// Show or set which ports lanes use, keep in reserve or leave alone
    Rules(rules::Arguments),
}

#[derive(clap::Args, Default, PartialEq)]
pub struct List {
    #[command(flatten)]
    ports: PortArguments,

    /// Only in this state
    #[arg(long, value_delimiter = ',', value_parser = ["active", "down"])]
    state: Vec<String>,

    /// Only of one of these transports
    #[arg(long, value_delimiter = ',', value_parser = one_of(uapi::FERRY_WIRE_LABELS, &[]))]
    transport: Vec<String>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    match arguments.action(Action::List) {
        Action::List(options) => list(&options, output),
        Action::Rules(arguments) => rules::run(arguments, output),
    }
}

fn list(options: &List, output: Output) -> anyhow::Result<()> {
    let (_, ports) = options.ports.select(&mut Client::open()?)?;
    let mut views: Vec<_> = ports.iter().map(PortView::from).collect();
    views.retain(|row| {
        is_among(&options.state, row.state)
            && is_among(&options.transport, &row.transport.to_string())
    });
    let columns: &[Column<PortView>] = &[
        ("DEV", &|row| cell(format!("{}/{}", row.device, row.port))),
        ("TRANSPORT", &|row| cell(row.transport)),
        ("STATE", &|row| cell(row.state)),
        ("INTERFACE", &|row| row.interface.clone()),
        ("LID", &|row| row.on_infiniband(row.lid)),
        ("LMC", &|row| row.on_infiniband(row.lmc)),
        ("SM-LID", &|row| row.on_infiniband(row.sm_lid)),
        ("PKEYS", &|row| row.on_infiniband(pkey_list(row.pkeys))),
        ("NOTICES", &|row| row.on_infiniband(row.subscription)),
        ("QOS", &|row| cell(if row.qos? { "on" } else { "off" })),
        ("SA", &|row| maybe(row.sa_silent.then_some("silent"))),
        ("ADDRESSES", &PortView::addresses),
    ];
    output.list(&views, columns)
}

/// A row of the list, and its JSON.
#[derive(Serialize)]
struct PortView<'a> {
    device: &'a str,
    port: u32,
    transport: Transport,
    state: &'static str,
    gid: Option<Gid>,
    gids: &'a [Gid],
    pkeys: &'a [u16],
    lid: u32,
    lmc: u8,
    sm_lid: u32,
    subnet_timeout: u8,
    ifindex: Option<u32>,
    interface: Option<String>,
    subscription: &'static str,
    qos: Option<bool>,
    sa_silent: bool,
}

impl<'a> From<&'a Port> for PortView<'a> {
    fn from(port: &'a Port) -> Self {
        Self {
            device: &port.device,
            port: port.number,
            transport: port.transport,
            state: if port.active { "active" } else { "down" },
            gid: port.gid(),
            gids: &port.gids,
            pkeys: &port.pkeys,
            lid: port.lid,
            lmc: port.lmc,
            sm_lid: port.sm_lid,
            subnet_timeout: port.subnet_timeout,
            ifindex: port.ifindex,
            interface: interfaces::name(port.ifindex),
            subscription: uapi::label(uapi::FERRY_SUBSCRIPTION_LABELS, port.subscription),
            qos: port.qos,
            sa_silent: port.sa_silent,
        }
    }
}

impl PortView<'_> {
    /// A cell that is empty on other transports.
    fn on_infiniband(&self, value: impl std::fmt::Display) -> Cell {
        maybe((self.transport == Transport::Infiniband).then_some(value))
    }

    fn addresses(&self) -> Cell {
        if self.transport == Transport::Infiniband {
            return maybe(self.gid);
        }
        let each = self.gids.iter().map(|gid| gid.address().to_string());
        cell(each.collect::<Vec<_>>().join(","))
    }
}
