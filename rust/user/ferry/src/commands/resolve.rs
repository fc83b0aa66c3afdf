// SPDX-License-Identifier: GPL-2.0

//! `ferry resolve`: finds the path to one destination.

use anyhow::{bail, ensure, Context};
use ferry_netlink::{
    Client, Destination, Freshness, Hints, Path, Query, Resolution, Selection, Transport,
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
    output.print(&view, [&view])
}

/// Resolves the path again from the fabric, and fails if the result differs.
fn verify(client: &mut Client, query: &Query, resolution: &Resolution) -> anyhow::Result<()> {
    let Resolution::Path(path) = resolution else {
        bail!("it is off the fabric")
    };
    let fresh = resolve(client, &fresh_query_for(query, path))?;
    let fields = |resolution| serde_json::to_value(PathView::from(resolution));
    let (Value::Object(ours), theirs) = (fields(resolution)?, fields(&fresh)?) else {
        bail!("a path has no fields");
    };

    let authority = if path.wire == Transport::Infiniband {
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
    ensure!(differences.is_empty(), differences.join("; "));
    Ok(())
}

/// A query that bypasses the cache, with every choice fixed as `path` has made it, so that the two
/// results are comparable.
fn fresh_query_for(query: &Query, path: &Path) -> Query {
    let record = &path.record;
    let (destination, pkey) = match path.wire {
        Transport::Infiniband => (Destination::Gid(record.dgid), Some(record.pkey)),
        _ if query.destination.link_local().is_some() => (query.destination.clone(), None),
        Transport::Roce | Transport::Iwarp => (Destination::Address(record.dgid.address()), None),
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
