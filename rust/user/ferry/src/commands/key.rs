// SPDX-License-Identifier: GPL-2.0

//! `ferry key`: generates, loads and clears the cluster keys.

use std::path::{Path, PathBuf};

use anyhow::{ensure, Context};
use ferry_netlink::{Client, Key};
use serde_json::json;

use crate::{key_file, output::Output};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a random key to a new file
    Generate { file: PathBuf },
    /// Replace the keys with the one or two in a file that only root can read
    Load { file: PathBuf },
    /// Forget the keys
    Clear,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    match arguments.action {
        Action::Generate { file } => {
            let name = name_of(&file)?;
            key_file::generate(&file).with_context(|| format!("cannot create {name}"))?;
            output.done()
        }
        Action::Load { file } => {
            let name = name_of(&file)?;
            let keys = key_file::read(&file).with_context(|| format!("cannot load {name}"))?;
            set(&keys, output)
        }
        Action::Clear => set(&[], output),
    }
}

/// The file's name, for error messages. Fails if a key was typed in place of a file name, so that
/// no message quotes the key.
fn name_of(file: &Path) -> anyhow::Result<String> {
    let name = file.display().to_string();
    let is_key = key_file::is_key(&name) && !file.exists();
    ensure!(!is_key, "give the name of a file, and not a key");
    Ok(name)
}

fn set(keys: &[Key], output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    client.set_keys(keys).context("cannot set the keys")?;
    output.print(&json!({ "keys": keys.len() }), None::<&str>)
}
