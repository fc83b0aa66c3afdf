// SPDX-License-Identifier: GPL-2.0

//! `ferry admit`: shows and sets the addresses and partitions that peers may have.

use anyhow::{ensure, Context};
use ferry_netlink::{
    partition, text::number, uapi::FERRY_RULES_MAX, Admission, Client, Prefix, Rules,
};

use crate::output::{pkey_list, Output};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the rules, and how many keys are loaded (the default)
    #[command(alias = "list")]
    Show,
    /// Replace the rules, and end the lanes that the new ones refuse
    Set(Set),
    /// Remove the rules; with no key either, only this machine is admitted
    Clear,
}

#[derive(clap::Args)]
#[group(required = true)]
struct Set {
    /// Admit every address
    #[arg(long, conflicts_with_all = ["subnet", "gid"])]
    any: bool,

    /// Admit the IP addresses of this subnet
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = Prefix::parse_subnet)]
    subnet: Vec<Prefix>,

    /// Admit this GID, or all that start with so many of its bits
    #[arg(long, value_name = "GID[/BITS]", value_delimiter = ',', value_parser = Prefix::parse_gid)]
    gid: Vec<Prefix>,

    /// On InfiniBand, admit lanes in this partition
    #[arg(long, value_delimiter = ',', value_parser = parse_partition)]
    pkey: Vec<u16>,
}

/// The rule that `--any` stands for. It covers IPv4 too, which is mapped into IPv6.
const EVERY_ADDRESS: &str = "::/0";

/// Whether only the nodes of this machine are admitted.
pub fn is_closed(admission: &Admission) -> bool {
    let Rules { prefixes, pkeys } = &admission.rules;
    prefixes.is_empty() && pkeys.is_empty() && admission.keys == 0
}

fn parse_partition(text: &str) -> Result<u16, String> {
    match partition(number(text)?) {
        0 => Err("it names no partition".into()),
        partition => Ok(partition),
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let rules = match arguments.action.unwrap_or(Action::Show) {
        Action::Show => return show(output),
        Action::Set(set) => Rules {
            prefixes: if set.any {
                vec![Prefix::parse_gid(EVERY_ADDRESS).map_err(anyhow::Error::msg)?]
            } else {
                [set.subnet, set.gid].concat()
            },
            pkeys: set.pkey,
        },
        Action::Clear => Rules::default(),
    };
    ensure!(
        rules.prefixes.len().max(rules.pkeys.len()) <= FERRY_RULES_MAX,
        "the most is {FERRY_RULES_MAX} subnets and GIDs, and as many partitions"
    );
    let mut client = Client::open()?;
    client.set_rules(&rules).context("cannot set the rules")?;
    output.done()
}

fn show(output: Output) -> anyhow::Result<()> {
    let admission = Client::open()?.admission()?;
    let rules = &admission.rules;
    let or_any = |list: String| if list.is_empty() { "any".into() } else { list };
    let prefixes: Vec<_> = rules.prefixes.iter().map(Prefix::to_string).collect();
    let addresses = match prefixes.join(",") {
        _ if is_closed(&admission) => "this machine".into(),
        list if list == EVERY_ADDRESS => "any".into(),
        list => or_any(list),
    };
    let required = admission.key_required.then_some(" required");
    let lines = [
        format!("addresses {addresses}"),
        format!("partitions {}", or_any(pkey_list(&rules.pkeys))),
        format!("keys {}{}", admission.keys, required.unwrap_or("")),
    ];
    output.print(&admission, lines)
}
