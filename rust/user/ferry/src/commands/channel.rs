// SPDX-License-Identifier: GPL-2.0

//! `ferry channel`.

use std::fmt;

use ferry_netlink::{peer::Channel, Client};

use crate::output::{field, Output};

pub fn list(output: Output) -> anyhow::Result<()> {
    let channels = Client::open()?.channels()?;
    output.print(&channels, channels.iter().map(Line))
}

struct Line<'a>(&'a Channel);

impl fmt::Display for Line<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let channel = self.0;
        let state = if channel.stalled {
            "stalled"
        } else {
            channel.phase
        };
        let role = if channel.opener { "uses" } else { "serves" };
        write!(
            out,
            "{}: {state} {} {role} {}",
            channel.id, channel.client, channel.service
        )?;
        field(out, "node", channel.node.as_ref())?;
        field(out, "session", channel.session)?;
        [
            ("window", channel.window.into()),
            ("unacknowledged", channel.unacknowledged.into()),
            ("waiting", channel.waiting.into()),
            ("operations", channel.operations.into()),
            ("regions", channel.regions.into()),
            ("sent", channel.sent),
            ("received", channel.received),
        ]
        .into_iter()
        .try_for_each(|(label, value)| field(out, label, Some(value)))
    }
}
