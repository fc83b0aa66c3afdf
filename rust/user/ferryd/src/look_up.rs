// SPDX-License-Identifier: GPL-2.0

//! `ferryd --look-up`: what the snapshots have for any host, as that host would be given it.

use std::{
    collections::BTreeSet,
    io::{self, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result};
use ferry_netlink::{partition, text::number, Gid, Hints};

use crate::{
    formats::Input,
    setup::{CommandLine, Setup},
    snapshot::{pkeys_digest, Snapshot},
};

const INPUT_BYTES_MAX: u64 = 256 << 20;

struct PathQuery {
    sgid: Gid,
    dgid: Gid,
    hints: Hints,
}

fn parse(line: &str) -> Result<PathQuery, String> {
    let mut words = line.split_whitespace();
    let mut gid = || {
        let word = words
            .next()
            .ok_or("write a source GID, a destination GID and any hints")?;
        word.parse().map_err(|_| format!("'{word}' is not a GID"))
    };
    let mut query = PathQuery {
        sgid: gid()?,
        dgid: gid()?,
        hints: Hints::default(),
    };
    for word in words {
        match word.split_once('=') {
            Some(("pkey", value)) => query.hints.pkey = Some(number(value)?),
            Some(("service-id", value)) => query.hints.service_id = Some(number(value)?),
            Some(("qos-class", value)) => query.hints.qos_class = Some(number(value)?),
            Some(("traffic-class", value)) => query.hints.traffic_class = Some(number(value)?),
            _ => return Err("a hint is pkey=, service-id=, qos-class= or traffic-class=".into()),
        }
    }
    Ok(query)
}

/// A port that has only one P_Key names it in every query.
fn only_pkey(snapshot: &Snapshot, partition: u16, sgid: Gid) -> Option<u16> {
    let digest = snapshot.table(sgid)?.pkeys;
    [partition, partition | 0x8000]
        .into_iter()
        .find(|&pkey| pkeys_digest(&[pkey]) == digest)
}

/// Prints a line of JSON for each query in `file`: the path, or `null`.
pub fn run(command_line: &CommandLine, file: &Path) -> Result<()> {
    let setup = Setup::load(command_line, &[])?;
    let mut queries = Vec::new();
    Input::open(file)?.lines(INPUT_BYTES_MAX, |_, line| {
        parse(line).map(|query| queries.push(query))
    })?;
    let sgids = Vec::from_iter(BTreeSet::from_iter(queries.iter().map(|query| query.sgid)));
    let pkeys = queries
        .iter()
        .map(|query| query.hints.pkey.unwrap_or(0xffff));

    let mut snapshots = Vec::new();
    for partition in BTreeSet::from_iter(pkeys.map(partition)) {
        let mut providers = setup.providers.iter();
        let snapshot =
            providers.find_map(|configured| configured.provider.snapshot(partition, &sgids));
        snapshots.push((
            partition,
            snapshot.context("the configuration has no snapshots provider")??,
        ));
    }
    let mut out = BufWriter::new(io::stdout().lock());
    for PathQuery { sgid, dgid, hints } in queries {
        let path = snapshots.iter().find_map(|(partition, snapshot)| {
            let pkey = hints.pkey.or_else(|| only_pkey(snapshot, *partition, sgid));
            snapshot.path(sgid, dgid, &Hints { pkey, ..hints })
        });
        writeln!(out, "{}", serde_json::to_string(&path)?)?;
    }
    Ok(out.flush()?)
}
