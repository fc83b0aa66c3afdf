// SPDX-License-Identifier: GPL-2.0

//! Fuzz checks of the text that `ferryd` reads, and a valid sample of each longer format.

use ferry_netlink::{port::partition, Gid};
use ferryd::{
    config::Config,
    formats::{
        hosts::Hosts,
        ibacm::{Endpoint, Options},
        routes::Dump,
        Input, Problems,
    },
};

pub const CONFIG: &str = r#"log-level = "info"
[settings]
echo = true
poll_mode = "busy"
[[provider]]
type = "hosts"
file = "hosts"
pkey = 0x8001
[collector]
key = "key.pem"
qos.service-ids = ["0x10-0x1f", 7]
[[access]]
users = [1000]
rate = 5
"#;

pub const HOSTS: &str = "# Hosts\nNode1 fe80::2:c903:0:1\n10.0.0.1 0xfe80000000000000:0x2
[pkey = 8001]\nnode1 fe80::3 0x48 0x80\n[]\n10.0.0.1 fe80::4\n";

pub const ROUTES: &str = "Channel Adapter 0x0000000000000001, base LID 2, \"node1\", port 1
0x0002 : 0 : 4 : 3
0x0003 : UNREACHABLE
Switch 0x0000000000000002, base LID 3, \"switch\", port 0
0x0002 : 1 : 5 : 7
";

/// Parses `data`, and checks that each error names the file and is safe to print.
fn read<T>(data: &[u8], parse: impl FnOnce(Input) -> Result<T, Problems>) -> Option<T> {
    let check = |Problems(problems): &Problems| {
        assert!(!problems.is_empty());
        for problem in problems {
            assert!(problem.starts_with("input:"), "{problem}");
            assert!(!problem.contains(char::is_control), "{problem:?}");
        }
    };
    parse(Input::from_bytes("input", data))
        .inspect_err(check)
        .ok()
}

pub fn config(data: &[u8]) -> bool {
    let Some(config) = read(data, Config::read) else {
        return false;
    };
    for configured in &config.providers {
        assert_ne!(configured.scope.pkey.map(partition), Some(0));
        assert_ne!(configured.scope.port, Some(0));
        assert!(configured.position.line.is_some());
    }
    true
}

pub fn gid(data: &[u8]) -> bool {
    let Ok(gid) = String::from_utf8_lossy(data).parse::<Gid>() else {
        return false;
    };
    assert_eq!(gid.to_string().parse(), Ok(gid));
    true
}

/// What `--check` prints reads as the same entries.
pub fn hosts(data: &[u8]) -> bool {
    let parse = |input: Input| {
        let mut hosts = Hosts::default();
        hosts.read(input).map(|()| hosts)
    };
    let Some(hosts) = read(data, parse) else {
        return false;
    };
    for (name, listing) in hosts.iter() {
        assert_eq!(hosts.get(name).filter(|other| *other == listing).count(), 1);
        assert!(listing.gid.specified().is_some() && !listing.gid.is_multicast());
    }
    let printed = hosts.to_string();
    let again = read(printed.as_bytes(), parse).expect(&printed);
    assert!(hosts.iter().eq(again.iter()), "{printed}");
    true
}

pub fn ibacm_addresses(data: &[u8]) -> bool {
    let Some(endpoints) = read(data, Endpoint::read_all) else {
        return false;
    };
    for (index, endpoint) in endpoints.iter().enumerate() {
        assert!(endpoint.port != 0 && endpoint.pkey.map(partition) != Some(0));
        assert!(endpoints[..index].iter().all(|earlier| earlier != endpoint));
    }
    true
}

pub fn ibacm_options(data: &[u8]) -> bool {
    let Some(options) = read(data, Options::read) else {
        return false;
    };
    assert!(options
        .ignored
        .iter()
        .all(|line| line.starts_with("input:")));
    for lifetime in [options.address_lifetime, options.route_lifetime] {
        assert!(lifetime.is_none_or(|lifetime| !lifetime.is_zero()));
    }
    true
}

pub fn routes(data: &[u8]) -> bool {
    let Some(dump) = read(data, |input| Dump::read(input, &[1])) else {
        return false;
    };
    for (guid, block) in &dump.blocks {
        assert_eq!((*guid, dump.guids[&block.lid]), (1, 1));
        for (index, route) in block.routes.iter().enumerate() {
            assert!((1..0xc000).contains(&route.dlid));
            assert!(route.sl < 16 && (1..=5).contains(&route.mtu) && route.rate < 64);
            assert!(block.routes[..index]
                .iter()
                .all(|earlier| earlier.dlid != route.dlid));
        }
    }
    true
}
