// SPDX-License-Identifier: GPL-2.0

//! `ferry port rules`: shows, sets and saves the rules for ports.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
};

use anyhow::{anyhow, bail, ensure, Context};
use ferry_netlink::Client;
use ferry_proto::proto::msg::roles;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::{
    commands::if_available,
    output::Output,
    port_rules,
    table::{cell, maybe, Column},
};

const SAVED_DIR: &str = "/etc/modprobe.d";
const SAVED: &str = "/etc/modprobe.d/ferry-ports.conf";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print the rules, each with the ports that it decides for (the default)
    #[command(alias = "list")]
    Show,
    /// Replace the rules on the whole machine, until the module is unloaded
    ///
    /// A rule is ROLE:SELECTOR, and the first that matches wins. ROLE is use, standby or never.
    /// SELECTOR is device=NAME[/PORT], interface=NAME, subnet=ADDRESS[/BITS] or all. A NAME may
    /// end in *.
    Set {
        /// Such as standby:device=mlx5_1 or never:interface=eno*
        #[arg(value_name = "RULE", required = true)]
        rules: Vec<String>,

        /// Keep them for later loads, in /etc/modprobe.d/ferry-ports.conf
        #[arg(long)]
        save: bool,
    },
    /// Remove the rules, so that every port is used
    Clear {
        /// Also remove /etc/modprobe.d/ferry-ports.conf
        #[arg(long)]
        save: bool,
    },
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    match arguments.action.unwrap_or(Action::Show) {
        Action::Show => show(output),
        Action::Set { rules, save } => set(&rules.join(","), save, output),
        Action::Clear { save } => clear(save, output),
    }
}

fn show(output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    let mut rules = port_rules::split(&client.port_rules()?);
    if_available(port_rules::find_ports(&mut client, &mut rules))?;
    let columns: &[Column<port_rules::Rule>] = &[
        ("ROLE", &|rule| cell(&rule.role)),
        ("SELECTOR", &|rule| cell(&rule.selector)),
        ("PORTS", &|rule| {
            maybe((!rule.ports.is_empty()).then(|| rule.ports.join(",")))
        }),
    ];
    output.list(&rules, columns)
}

fn set(rules: &str, save: bool, output: Output) -> anyhow::Result<()> {
    roles::check(rules).map_err(|bad| anyhow!("{bad}"))?;
    let rules = &port_rules::compact(rules);
    // An unset variable in a script must not pass for `clear`.
    ensure!(
        !rules.is_empty(),
        "there is no rule; to have none, run 'ferry port rules clear'"
    );
    let mut client = Client::open()?;
    // The file is written under a temporary name before the rules are set, and renamed afterwards.
    // So if it cannot be written or the module refuses the rules, nothing changes.
    let staged = save.then(|| stage(rules)).transpose();
    let staged = staged.with_context(|| format!("cannot write {SAVED}"))?;
    let outcome = client.set_port_rules(rules);
    outcome.context("cannot set the rules")?;
    if let Some(file) = staged {
        file.persist(SAVED)
            .map_err(io::Error::from)
            .and_then(|_| fs::File::open(SAVED_DIR)?.sync_all())
            .with_context(|| format!("the rules are set, but {SAVED} cannot be written"))?;
    }
    let note = (!save).then(|| {
        format!(
            "The rules hold until the module is unloaded. To keep them, add --save, or put \
             'options rdma_ferry ports={rules}' in {SAVED_DIR}."
        )
    });
    output.print(&json!({ "saved": save }), note)
}

fn clear(save: bool, output: Output) -> anyhow::Result<()> {
    let outcome = Client::open()?.set_port_rules("");
    outcome.context("cannot clear the rules")?;
    if save {
        match fs::remove_file(SAVED) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            other => other.with_context(|| format!("the rules are cleared, but {SAVED} stays"))?,
        }
    }
    let is_saved = fs::exists(SAVED).unwrap_or(false);
    let note =
        is_saved.then(|| format!("{SAVED} has rules for the next load. To remove it, add --save."));
    output.print(&json!({ "saved": save }), note)
}

/// Writes the new file under a temporary name, which modprobe ignores.
fn stage(rules: &str) -> anyhow::Result<NamedTempFile> {
    let text = options_file(rules)?;
    fs::create_dir_all(SAVED_DIR)?;
    let mut file = tempfile::Builder::new()
        .prefix(".ferry-ports.")
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(SAVED_DIR)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file)
}

/// The text of the file for modprobe. modprobe pastes a module's options into its `install`
/// command, which root's shell runs. So a character that either of them acts on is refused.
fn options_file(rules: &str) -> anyhow::Result<String> {
    let is_plain =
        |character: &char| character.is_ascii_alphanumeric() || ":=,/._-+@*".contains(*character);
    if let Some(character) = rules.chars().find(|found| !is_plain(found)) {
        bail!("modprobe cannot pass {character:?} on; use a name that ends in * before it");
    }
    Ok(format!(
        "# Written by 'ferry port rules set --save'.\noptions rdma_ferry ports={rules}\n"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_saved_that_modprobe_or_a_shell_would_act_on() {
        let rules = "standby:device=mlx5_1/2,never:interface=en-0.7*,use:subnet=fd00::/8";
        let file = options_file(rules).unwrap();
        assert!(file.ends_with(&format!("\noptions rdma_ferry ports={rules}\n")));
        for character in " \n\\#;$`'\"&|<>()".chars() {
            assert!(options_file(&format!("use:device=a{character}b")).is_err());
        }
    }
}
