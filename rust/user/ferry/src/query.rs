// SPDX-License-Identifier: GPL-2.0

//! The options that say where a path starts and ends, and the query that is made from them.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::{anyhow, bail, ensure};
use ferry_netlink::{
    daemon,
    text::{in_brackets, is_dotted_number, number},
    Client, Destination, Errno, Error, Gid, Hints, Port, Query, Resolution, Selection,
};

use crate::source;

#[derive(clap::Args, Default, PartialEq)]
pub struct PortArguments {
    /// Only this RDMA device; DEV/PORT also gives the port
    #[arg(long, alias = "device")]
    dev: Option<String>,

    /// Only this port number
    #[arg(long, value_parser = number::<u32>)]
    port: Option<u32>,
}

impl PortArguments {
    /// From `DEV` or `DEV/PORT`.
    pub fn of_device(device: &str) -> Self {
        Self {
            dev: Some(device.into()),
            port: None,
        }
    }

    /// The selection and the ports in it. Naming a port that is not there is an error.
    pub fn select(&self, client: &mut Client) -> anyhow::Result<(Selection, Vec<Port>)> {
        let selection = self.selection()?;
        let mut ports = client.ports()?;
        ports.retain(|port| selection.includes(port));
        match (&selection.device, selection.port) {
            _ if !ports.is_empty() => {}
            (Some(device), Some(port)) => bail!("there is no RDMA port {device}/{port}"),
            (Some(device), None) => bail!("there is no RDMA device {device}"),
            (None, Some(port)) => bail!("no RDMA device has a port {port}"),
            (None, None) => {}
        }
        Ok((selection, ports))
    }

    fn selection(&self) -> anyhow::Result<Selection> {
        let parts = self.dev.as_deref().and_then(|dev| dev.split_once('/'));
        match (parts, self.port) {
            (Some(_), Some(_)) => bail!("give the port in --dev or in --port, not in both"),
            (Some((device, port)), None) => Ok(Selection {
                device: Some(device.into()),
                port: Some(number(port).map_err(|cause| anyhow!("port {port}: {cause}"))?),
            }),
            (None, port) => Ok(Selection {
                device: self.dev.clone(),
                port,
            }),
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DestinationKind {
    Gid,
    Ip,
    Name,
    Lid,
}

#[derive(clap::Args)]
pub struct QueryArguments {
    /// Read DEST as this, rather than by its looks
    #[arg(long = "as", value_name = "KIND")]
    kind: Option<DestinationKind>,

    #[command(flatten)]
    pub ports: PortArguments,

    /// Start from this GID
    #[arg(long, value_name = "GID")]
    sgid: Option<Gid>,

    /// Start from this IP address
    #[arg(long, value_name = "ADDRESS", conflicts_with = "sgid")]
    src: Option<IpAddr>,

    /// Start from this IP address, GID, interface or DEV[/PORT]
    #[arg(short = 'I', long, conflicts_with_all = ["sgid", "src"])]
    source: Option<String>,

    /// Use this partition
    #[arg(long, value_parser = number::<u16>)]
    pkey: Option<u16>,

    /// The service, for the SA's QoS policy
    #[arg(long, value_name = "ID", value_parser = number::<u64>)]
    service_id: Option<u64>,

    /// The traffic class, for the SA's QoS policy
    #[arg(long, value_name = "CLASS", value_parser = number::<u8>)]
    tclass: Option<u8>,

    /// The QoS class, for the SA's QoS policy
    #[arg(long, value_name = "CLASS", value_parser = number::<u16>)]
    qos_class: Option<u16>,

    /// Give up after this many milliseconds
    #[arg(long, value_name = "MS", value_parser = number::<u32>)]
    timeout: Option<u32>,
}

impl QueryArguments {
    pub fn query(&self, client: &mut Client, destination: &str) -> anyhow::Result<Query> {
        let (from, ports) = self.ports.select(client)?;
        let destination = parse_destination(destination, self.kind, &ports)?;
        let sgid = match &self.source {
            Some(text) => Some(source::find(client, text, &destination)?),
            None => self.sgid.or(self.src.map(Gid::from)),
        };
        Ok(Query {
            from,
            sgid,
            hints: Hints {
                pkey: self.pkey,
                service_id: self.service_id,
                qos_class: self.qos_class,
                traffic_class: self.tclass,
            },
            timeout_ms: self.timeout,
            ..Query::new(destination)
        })
    }
}

/// Reads `DEST` as `kind`, or as the kind that it looks like.
pub fn parse_destination(
    text: &str,
    kind: Option<DestinationKind>,
    ports: &[Port],
) -> anyhow::Result<Destination> {
    // `ADDRESS%INTERFACE` can mean nothing else, whatever the kind.
    if let Some(link_local) = parse_link_local(text)? {
        return Ok(link_local);
    }
    match kind.unwrap_or_else(|| guess_kind(text, ports)) {
        DestinationKind::Gid => (text.parse().map(Destination::Gid))
            .map_err(|cause| anyhow!("{text} is not a GID: {cause}")),
        DestinationKind::Ip => (text.parse().map(Destination::Address))
            .map_err(|_| anyhow!("{text} is not an IP address")),
        DestinationKind::Lid => (number(text).map(Destination::Lid))
            .map_err(|cause| anyhow!("{text} is not a LID: {cause}")),
        DestinationKind::Name if text.is_empty() => bail!("the destination is empty"),
        DestinationKind::Name => Ok(Destination::Name(text.into())),
    }
}

/// Reads `ADDRESS%INTERFACE`, which the module takes as a name.
fn parse_link_local(text: &str) -> anyhow::Result<Option<Destination>> {
    let Some((address, interface)) = in_brackets(text).unwrap_or(text).split_once('%') else {
        return Ok(None);
    };
    match address.parse() {
        Ok(IpAddr::V6(address)) if address.is_unicast_link_local() => {
            ensure!(!interface.is_empty(), "{text} lacks an interface after %");
            Ok(Some(Destination::Name(format!("{address}%{interface}"))))
        }
        Ok(_) => bail!("{address} is not a link-local IPv6 address, so it takes no %{interface}"),
        Err(_) if address.contains(':') => bail!("{address} is not an IP address"),
        Err(_) => Ok(None),
    }
}

/// Reads an IP address or a GID, and ignores any `%INTERFACE`.
pub fn parse_address(text: &str) -> Option<Gid> {
    let bare = text.split_once('%').map_or(text, |(address, _)| address);
    let address = bare.parse::<IpAddr>().ok();
    address.map(Gid::from).or_else(|| bare.parse().ok())
}

/// IPv6 notation is a GID if it has the prefix of an InfiniBand port's subnet.
fn guess_kind(text: &str, ports: &[Port]) -> DestinationKind {
    if let Ok(address) = text.parse::<Ipv6Addr>() {
        let prefix = Gid(address.octets()).prefix();
        let infiniband = ports.iter().filter(|port| port.is_infiniband());
        let subnets = infiniband.filter_map(Port::gid);
        if subnets.map(Gid::prefix).any(|subnet| subnet == prefix) {
            return DestinationKind::Gid;
        }
        return DestinationKind::Ip;
    }
    if is_dotted_number(text) {
        DestinationKind::Ip
    } else if text.contains(':') || text.starts_with("0x") || text.parse::<Gid>().is_ok() {
        DestinationKind::Gid
    } else {
        DestinationKind::Name
    }
}

/// Asks the kernel. If it refuses this user, asks `ferryd`, which has rules for users.
pub fn resolve(client: &mut Client, query: &Query) -> ferry_netlink::Result<Resolution> {
    match client.resolve(query) {
        Err(refusal) if refusal.is(Errno::EPERM) => match daemon::resolve(query) {
            Err(error) if error.is(Errno::ENOTCONN) => {
                let cause = format!("this needs CAP_NET_ADMIN or ferryd, and {error}");
                Err(Error::new(Errno::EPERM, cause))
            }
            other => other,
        },
        // The name is ambiguous, and only ferryd can list the machines that claim it.
        Err(bare) if bare.is(Errno::ENOTUNIQ) => match daemon::resolve(query) {
            Err(listed) if listed.is(Errno::ENOTUNIQ) => Err(listed),
            _ => Err(bare),
        },
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use ferry_netlink::Transport::{self, Infiniband, Roce};

    use super::*;

    const GID: &str = "fe80::2:c903:0:1";

    fn parse(text: &str, transport: Transport) -> Result<Destination, String> {
        let port = Port {
            transport,
            gids: vec!["fe80::1".parse().unwrap()],
            ..Port::default()
        };
        parse_destination(text, None, &[port]).map_err(|error| error.to_string())
    }

    #[test]
    fn ipv6_notation_is_a_gid_only_in_an_infiniband_subnet() {
        let address = |text: &str| Ok(Destination::Address(text.parse().unwrap()));
        let gid = Ok(Destination::Gid(GID.parse().unwrap()));
        assert_eq!(parse(GID, Infiniband), gid);
        assert_eq!(parse(GID, Roce), address(GID));
        assert_eq!(parse("2001:db8::1", Infiniband), address("2001:db8::1"));
    }

    #[test]
    fn a_link_local_address_keeps_its_interface_under_every_kind() {
        use DestinationKind::*;

        for kind in [None, Some(Gid), Some(Ip), Some(Name), Some(Lid)] {
            let destination = parse_destination("[FE80:0::1%Eth0.7]", kind, &[]).unwrap();
            assert_eq!(destination, Destination::Name("fe80::1%Eth0.7".into()));
            assert!(!destination.is_host_name());
        }
        for (text, cause) in [
            ("fe80::1%", "lacks an interface"),
            ("2001:db8::1%eth0", "not a link-local"),
            ("10.0.0.1%eth0", "not a link-local"),
            ("fe80:::1%eth0", "not an IP address"),
        ] {
            assert!(parse(text, Roce).unwrap_err().contains(cause));
        }
    }

    #[test]
    fn a_mistyped_address_or_gid_is_not_taken_for_a_name() {
        let name = Ok(Destination::Name("node1.ib".into()));
        assert_eq!(parse("node1.ib", Roce), name);
        let cause = |text| parse(text, Roce).unwrap_err();
        assert_eq!(cause("10.0.0.256"), "10.0.0.256 is not an IP address");
        assert!(cause("fe80:::1").contains("not a GID"));
        assert!(cause("0x0002c90300000001").contains("GUID"));
    }
}
