// SPDX-License-Identifier: GPL-2.0

//! `ferry resolve`.

use anyhow::{bail, Context};
use ferry_netlink::{
    path::{Destination, Freshness, Hints, Path, Query, Resolution, Selection},
    port::Wire,
    Client,
};
use serde_json::Value;

use super::path::PathView;
use crate::{
    output::Output,
    query::{resolve, QueryArguments},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A GID, an IP address or a name
    #[arg(value_name = "DEST")]
    destination: String,

    #[command(flatten)]
    query: QueryArguments,

    /// Look only in the cache
    #[arg(long)]
    cached: bool,

    /// Ask the fabric, whatever is cached or preloaded
    #[arg(long, conflicts_with = "cached")]
    fresh: bool,

    /// Then ask the SA, and fail if it gives another path
    #[arg(long, conflicts_with = "fresh")]
    verify: bool,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let mut client = Client::open()?;
    let mut query = arguments.query.query(&mut client, &arguments.destination)?;
    if arguments.cached {
        query.freshness = Freshness::CacheOnly;
    } else if arguments.fresh {
        query.freshness = Freshness::Fresh;
    }

    let destination = &query.destination;
    let resolution =
        resolve(&mut client, &query).with_context(|| format!("cannot resolve {destination}"))?;
    let mut view = PathView::from(&resolution);
    if arguments.verify {
        verify(&mut client, &query, &resolution)
            .with_context(|| format!("cannot verify the path to {destination}"))?;
        view.verified = Some(true);
    }
    output.one(&view)
}

fn verify(client: &mut Client, query: &Query, resolution: &Resolution) -> anyhow::Result<()> {
    let Resolution::Path(path) = resolution else {
        bail!("it is off the fabric")
    };
    let fresh = resolve(client, &same_path_afresh(query, path))?;
    let fields = |resolution| serde_json::to_value(PathView::from(resolution));
    let (Value::Object(ours), theirs) = (fields(resolution)?, fields(&fresh)?) else {
        bail!("a path has no fields");
    };

    let authority = if path.wire == Wire::Infiniband {
        "the SA"
    } else {
        "the network"
    };
    let differences: Vec<String> = ours
        .iter()
        .filter(|(key, _)| !["address", "source", "stale", "expires_ms"].contains(&key.as_str()))
        .filter(|(key, value)| **value != theirs[key])
        .map(|(key, value)| format!("{key} is {value}, but {authority} says {}", theirs[key]))
        .collect();
    if !differences.is_empty() {
        bail!("{}", differences.join("; "));
    }
    Ok(())
}

/// Pins down whatever the first answer chose, so that the two are comparable.
fn same_path_afresh(query: &Query, path: &Path) -> Query {
    let record = &path.record;
    let (destination, pkey) = match path.wire {
        Wire::Infiniband => (Destination::Gid(record.dgid), Some(record.pkey)),
        _ if query.destination.link_local().is_some() => (query.destination.clone(), None),
        Wire::Roce | Wire::Iwarp => (Destination::Address(record.dgid.address()), None),
    };
    Query {
        destination,
        from: Selection {
            device: Some(path.device.clone()),
            port: Some(path.port),
        },
        sgid: Some(record.sgid),
        hints: Hints {
            pkey,
            ..query.hints
        },
        freshness: Freshness::Fresh,
        ..query.clone()
    }
}
