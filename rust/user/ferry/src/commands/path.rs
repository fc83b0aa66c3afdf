// SPDX-License-Identifier: GPL-2.0

//! `ferry path`: lists, flushes and warms the path cache. [`PathView`] is how every command shows a
//! path.

use std::{fmt, net::IpAddr};

use anyhow::{bail, Context};
use ferry_netlink::{
    nonzero, partition, text::number, uapi::FERRY_SOURCE_LABELS, Client, Destination, Errno,
    Freshness, Gid, Path, Query, Resolution, Transport,
};
use serde::Serialize;
use serde_json::json;

use super::{is_among, one_of, ActionOrList};
use crate::{
    interfaces,
    output::{field, pkey_text, port_name, Output},
    query::{parse_address, parse_destination, PortArguments},
    table::{cell, maybe, Column},
};

pub type Arguments = ActionOrList<Action, List>;

#[derive(clap::Args, Default, PartialEq)]
pub struct List {
    #[command(flatten)]
    ports: PortArguments,

    /// Only to this GID or IP address
    #[arg(long, value_name = "ADDRESS",
          value_parser = |text: &str| parse_address(text).ok_or("not a GID or an IP address"))]
    to: Option<Gid>,

    /// Only in this partition
    #[arg(long, value_parser = number::<u16>)]
    pkey: Option<u16>,

    /// Only those that one of these gave
    #[arg(long, value_name = "SOURCE", value_delimiter = ',',
          value_parser = one_of(FERRY_SOURCE_LABELS, &[]))]
    given_by: Vec<String>,

    /// Only in this state
    #[arg(long, value_delimiter = ',', value_parser = ["valid", "stale"])]
    state: Vec<String>,
}

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the cached paths (the default)
    #[command(alias = "show")]
    List(List),
    /// Drop cached paths: all of them, or those to one destination
    Flush {
        #[command(flatten)]
        ports: PortArguments,

        /// A GID, an IP address or a name
        #[arg(value_name = "DEST")]
        destination: Option<String>,
    },
    /// Fetch every path, with one SA request for each port and partition
    Warm {
        #[command(flatten)]
        ports: PortArguments,

        /// Only this partition
        #[arg(long, value_parser = number::<u16>)]
        pkey: Option<u16>,

        /// Give up after this many milliseconds
        #[arg(long, value_name = "MS", value_parser = number::<u32>)]
        timeout: Option<u32>,
    },
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let action = arguments.action(Action::List);
    let mut client = Client::open()?;
    match action {
        Action::List(options) => list(&mut client, &options, output),
        Action::Flush { ports, destination } => {
            flush(&mut client, &ports, destination.as_deref()).context("cannot flush")?;
            output.done()
        }
        Action::Warm {
            ports,
            pkey,
            timeout,
        } => {
            let (from, _) = ports.select(&mut client)?;
            let count = client.warm(&from, pkey, timeout);
            let count = count.context("cannot warm the cache")?;
            output.print(&json!({ "paths": count }), [format!("{count} paths")])
        }
    }
}

fn state(stale: bool) -> &'static str {
    if stale {
        "stale"
    } else {
        "valid"
    }
}

fn list(client: &mut Client, options: &List, output: Output) -> anyhow::Result<()> {
    let (from, _) = options.ports.select(client)?;
    let mut paths = client.paths(&from).context("cannot list the paths")?;
    paths.retain(|path| {
        let is_partition = |pkey| partition(pkey) == partition(path.record.pkey);
        options.to.is_none_or(|to| to == path.record.dgid)
            && options.pkey.is_none_or(is_partition)
            && is_among(&options.given_by, path.source_name())
            && is_among(&options.state, state(path.stale))
    });
    paths.sort_by_cached_key(|path| {
        let record = &path.record;
        (path.device.clone(), path.port, record.dgid, record.pkey)
    });
    let columns: &[Column<PathView>] = &[
        ("TO", &PathView::destination),
        ("DEV", &|path| port_name(&path.device, path.port)),
        ("FROM", &|path| maybe(path.sgid.map(Gid::address))),
        ("SLID", &|path| maybe(path.slid.and_then(nonzero))),
        ("DLID", &|path| maybe(path.dlid.and_then(nonzero))),
        ("PKEY", &|path| path.infiniband_pkey().map(pkey_text)),
        ("DMAC", &|path| path.dmac.clone()),
        ("SL", &|path| {
            maybe(path.sl.filter(|_| !path.is_on(Transport::Iwarp)))
        }),
        ("MTU", &|path| maybe(path.mtu.and_then(mtu_bytes))),
        ("RATE", &|path| path.rate.and_then(rate_text)),
        ("SERVICE-ID", &|path| maybe(path.service())),
        ("TCLASS", &|path| {
            maybe(path.traffic_class.and_then(nonzero))
        }),
        ("QOS-CLASS", &|path| maybe(path.qos_class.and_then(nonzero))),
        ("SOURCE", &|path| maybe(path.source)),
        ("STATE", &|path| cell(state(path.stale))),
    ];
    let views: Vec<_> = paths.iter().map(PathView::from).collect();
    output.list(&views, columns)
}

fn flush(client: &mut Client, ports: &PortArguments, text: Option<&str>) -> anyhow::Result<()> {
    let (from, ports) = ports.select(client)?;
    let Some(text) = text else {
        return Ok(client.flush(&from, None)?);
    };
    let destination = parse_destination(text, None, &ports)?;
    if let Destination::Gid(gid) = destination {
        return Ok(client.flush(&from, Some(gid))?);
    }

    // The module flushes by GID, so look the destination's GID up. Asking only the cache costs the
    // fabric nothing.
    let query = Query {
        from: from.clone(),
        freshness: Freshness::CacheOnly,
        ..Query::new(destination)
    };
    let dgid = match (client.resolve(&query), query.destination.gid()) {
        (Ok(Resolution::Path(path)), _) => path.record.dgid,
        (Err(error), _) if error.is(Errno::ENODEV) && query.destination.link_local().is_some() => {
            return Err(error.into())
        }
        (_, Some(address)) => address,
        (Err(error), _) if !error.is(Errno::EAGAIN) => return Err(error.into()),
        _ => bail!("the cache has no path for the name {text}; give its GID"),
    };
    Ok(client.flush(&from, Some(dgid))?)
}

/// A path as `ferry` prints it, in text or JSON. A name that is off the fabric has only `address`.
#[derive(Default, Serialize)]
pub struct PathView {
    device: Option<String>,
    port: Option<u32>,
    transport: Option<Transport>,
    sgid: Option<Gid>,
    dgid: Option<Gid>,
    slid: Option<u16>,
    dlid: Option<u16>,
    pkey: Option<u16>,
    sl: Option<u8>,
    mtu: Option<u8>,
    rate: Option<u8>,
    dmac: Option<String>,
    source: Option<&'static str>,
    packet_life: Option<u8>,
    hop_limit: Option<u8>,
    traffic_class: Option<u8>,
    flow_label: Option<u32>,
    qos_class: Option<u16>,
    /// A string, since not every reader of JSON has 64-bit integers.
    service_id: Option<String>,
    reversible: Option<bool>,
    preference: Option<u8>,
    ifindex: Option<u32>,
    address: Option<IpAddr>,
    stale: bool,
    expires_ms: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verified: Option<bool>,
}

impl From<&Path> for PathView {
    fn from(path: &Path) -> Self {
        let record = &path.record;
        let mac_text = |mac: &Vec<u8>| {
            let octets: Vec<_> = mac.iter().map(|octet| format!("{octet:02x}")).collect();
            octets.join(":")
        };
        Self {
            device: Some(path.device.clone()),
            port: Some(path.port),
            transport: Some(path.wire),
            sgid: Some(record.sgid),
            dgid: Some(record.dgid),
            slid: Some(record.slid),
            dlid: Some(record.dlid),
            pkey: Some(record.pkey),
            sl: Some(record.sl),
            mtu: Some(record.mtu),
            rate: Some(record.rate),
            dmac: path.dmac.as_ref().map(mac_text),
            source: Some(path.source_name()),
            packet_life: Some(record.packet_life),
            hop_limit: Some(record.hop_limit),
            traffic_class: Some(record.traffic_class),
            flow_label: Some(record.flow_label),
            qos_class: Some(record.qos_class),
            service_id: Some(format!("{:#018x}", record.service_id)),
            reversible: Some(record.reversible),
            preference: Some(record.preference),
            ifindex: path.ifindex,
            address: path.address,
            stale: path.stale,
            expires_ms: path.expires_ms,
            verified: None,
        }
    }
}

impl From<&Resolution> for PathView {
    fn from(resolution: &Resolution) -> Self {
        match resolution {
            Resolution::Path(path) => path.into(),
            Resolution::OffFabric(address) => Self {
                address: Some(*address),
                ..Self::default()
            },
        }
    }
}

fn mtu_bytes(code: u8) -> Option<u32> {
    (1..=5).contains(&code).then(|| 128 << code)
}

/// InfiniBand's rate codes start at 2, and are in no order.
fn rate_text(code: u8) -> Option<String> {
    const GIGABITS: [&str; 24] = [
        "2.5", "10", "30", "5", "20", "40", "60", "80", "120", "14", "56", "112", "168", "25",
        "100", "200", "300", "28", "50", "400", "600", "800", "1200", "1600",
    ];
    Some(match GIGABITS.get(usize::from(code.checked_sub(2)?)) {
        Some(gigabits) => format!("{gigabits}Gb/s"),
        None => format!("code-{code}"),
    })
}

impl PathView {
    fn is_on(&self, transport: Transport) -> bool {
        self.transport == Some(transport)
    }

    fn destination(&self) -> Option<String> {
        Some(if self.is_on(Transport::Infiniband) {
            self.dgid?.to_string()
        } else {
            interfaces::scoped(self.dgid?.address(), self.ifindex)
        })
    }

    fn infiniband_pkey(&self) -> Option<u16> {
        self.pkey.filter(|_| self.is_on(Transport::Infiniband))
    }

    fn service(&self) -> Option<&String> {
        self.service_id.as_ref().filter(|id| number(id) != Ok(0u64))
    }
}

impl fmt::Display for PathView {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(to), Some(dev)) = (self.destination(), port_name(&self.device, self.port)) else {
            self.address
                .map_or(Ok(()), |address| write!(out, "{address} "))?;
            return write!(out, "is off the fabric");
        };
        write!(out, "{to} dev {dev}")?;
        if self.is_on(Transport::Infiniband) {
            field(out, "sgid", self.sgid)?;
            field(out, "slid", self.slid)?;
            field(out, "dlid", self.dlid)?;
            field(out, "pkey", self.pkey.map(pkey_text))?;
        } else {
            field(out, "src", self.sgid.map(Gid::address))?;
            field(out, "dmac", self.dmac.as_ref())?;
        }
        if !self.is_on(Transport::Iwarp) {
            field(out, "sl", self.sl)?;
            field(out, "mtu", self.mtu.and_then(mtu_bytes))?;
            field(out, "rate", self.rate.and_then(rate_text))?;
        }
        field(out, "service-id", self.service())?;
        field(out, "tclass", self.traffic_class.and_then(nonzero))?;
        field(out, "qos-class", self.qos_class.and_then(nonzero))?;
        field(out, "source", self.source)?;
        if self.stale {
            write!(out, " stale")?;
        }
        self.verified.map_or(Ok(()), |_| write!(out, " verified"))
    }
}
