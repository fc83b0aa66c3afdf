// SPDX-License-Identifier: GPL-2.0

//! `ferry port`.

use std::fmt;

use ferry_netlink::{
    port::{Port, Wire},
    uapi, Client, Gid,
};
use serde::Serialize;

use crate::{
    output::{field, pkey_list, Output},
    query::PortArguments,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the ports that are visible in this network namespace (the default)
    #[command(alias = "show")]
    List(PortArguments),
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Action::List(ports) = arguments
        .action
        .unwrap_or(Action::List(PortArguments::default()));
    let (_, ports) = ports.select(&mut Client::open()?)?;
    output.list(&ports.iter().map(PortView::from).collect::<Vec<_>>())
}

#[derive(Serialize)]
struct PortView<'a> {
    device: &'a str,
    port: u32,
    transport: Wire,
    state: &'static str,
    gid: Option<Gid>,
    gids: &'a [Gid],
    pkeys: &'a [u16],
    lid: u32,
    lmc: u8,
    sm_lid: u32,
    subnet_timeout: u8,
    ifindex: Option<u32>,
    subscription: &'static str,
    qos: Option<bool>,
    sa_silent: bool,
}

impl<'a> From<&'a Port> for PortView<'a> {
    fn from(port: &'a Port) -> Self {
        Self {
            device: &port.device,
            port: port.number,
            transport: port.wire,
            state: if port.active { "active" } else { "down" },
            gid: port.gid(),
            gids: &port.gids,
            pkeys: &port.pkeys,
            lid: port.lid,
            lmc: port.lmc,
            sm_lid: port.sm_lid,
            subnet_timeout: port.subnet_timeout,
            ifindex: port.ifindex,
            subscription: uapi::label(uapi::FERRY_SUBSCRIPTION_LABELS, port.subscription),
            qos: port.qos,
            sa_silent: port.sa_silent,
        }
    }
}

impl fmt::Display for PortView<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = format!("{:?}", self.transport).to_lowercase();
        write!(
            out,
            "{}/{} {transport} {}",
            self.device, self.port, self.state
        )?;
        if self.transport != Wire::Infiniband {
            field(out, "ifindex", self.ifindex)?;
            return self
                .gids
                .iter()
                .try_for_each(|gid| write!(out, " address {}", gid.address()));
        }
        field(out, "gid", self.gid)?;
        write!(
            out,
            " lid {} lmc {} sm-lid {}",
            self.lid, self.lmc, self.sm_lid
        )?;
        write!(
            out,
            " pkeys {} notices {}",
            pkey_list(self.pkeys),
            self.subscription
        )?;
        field(
            out,
            "qos",
            self.qos.map(|qos| if qos { "on" } else { "off" }),
        )?;
        field(out, "sa", self.sa_silent.then_some("silent"))
    }
}
