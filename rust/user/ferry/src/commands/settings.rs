// SPDX-License-Identifier: GPL-2.0

//! `ferry get` and `ferry set`: show and change the module's settings.

use std::collections::BTreeMap;

use anyhow::Context;
use ferry_netlink::{Client, SettingValue};
use serde_json::{json, Value};

use crate::output::{json_key, Output};

#[derive(clap::Args)]
pub struct Get {
    /// Print only this setting's value
    name: Option<String>,

    /// Also print the limits, the default and the meaning
    #[arg(short, long)]
    details: bool,
}

#[derive(clap::Args)]
pub struct Set {
    /// One of the names that `ferry get` prints
    name: String,

    /// A number, on, off or default; for poll_mode also adaptive, interrupt or busy
    value: String,
}

pub fn get(arguments: Get, output: Output) -> anyhow::Result<()> {
    let mut settings = Client::open()?.settings()?;
    if let Some(name) = &arguments.name {
        settings = vec![SettingValue::find(&settings, name)?.clone()];
    }

    let describe = if arguments.details {
        details
    } else {
        |setting: &SettingValue| as_json(setting, setting.value)
    };
    let entry = |setting: &SettingValue| (json_key(&setting.name), describe(setting));
    let values: BTreeMap<_, _> = settings.iter().map(entry).collect();
    let line = |setting: &SettingValue| {
        let (name, help) = (&setting.name, &setting.help);
        let (minimum, maximum) = (setting.minimum, setting.maximum);
        let value = as_text(setting, setting.value);
        let default = as_text(setting, setting.initial);
        match (arguments.details, &arguments.name) {
            (true, _) if setting.is_switch() => {
                format!("{name} {value} (default {default}): {help}")
            }
            (true, _) => {
                format!("{name} {value} ({minimum} to {maximum}, default {default}): {help}")
            }
            (false, Some(_)) => value,
            (false, None) => format!("{name} {value}"),
        }
    };
    output.print(&values, settings.iter().map(line))
}

pub fn set(Set { name, value }: Set, output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    let settings = client.settings()?;
    let setting = SettingValue::find(&settings, &name)?;
    let value = setting.parse(&value)?;
    client
        .set(&setting.name, value)
        .with_context(|| format!("cannot set {name}"))?;
    let changed = json!({ json_key(&setting.name): as_json(setting, value) });
    output.print(&changed, None::<&str>)
}

fn details(setting: &SettingValue) -> Value {
    json!({
        "value": as_json(setting, setting.value),
        "default": as_json(setting, setting.initial),
        "minimum": setting.minimum,
        "maximum": setting.maximum,
        "help": setting.help,
    })
}

fn as_json(setting: &SettingValue, value: u64) -> Value {
    if setting.is_switch() {
        (value != 0).into()
    } else {
        value.into()
    }
}

fn as_text(setting: &SettingValue, value: u64) -> String {
    match (setting.is_switch(), value) {
        (true, 0) => "off".into(),
        (true, _) => "on".into(),
        (false, _) => value.to_string(),
    }
}
