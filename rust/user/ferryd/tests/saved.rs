// SPDX-License-Identifier: GPL-2.0

//! However a file was typed and saved, it reads as the values that went into it.

use std::{net::Ipv6Addr, path::Path, time::Duration};

use fastrand::Rng;
use ferry_netlink::{Gid, Port};
use ferryd::{
    config::Config,
    formats::{
        hosts::Hosts,
        ibacm::{Endpoint, Options},
        node_records::Nodes,
        routes::{Dump, Route},
        Input,
    },
    sa::records::NodeRecord,
};

fn for_each_seed(test: impl Fn(&mut Rng)) {
    for seed in 0..300 {
        println!("seed {seed}");
        test(&mut Rng::with_seed(seed));
    }
}

fn pick<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn any_case(rng: &mut Rng, text: &str) -> String {
    let recase = |letter: char| {
        if rng.bool() {
            letter.to_ascii_uppercase()
        } else {
            letter
        }
    };
    text.chars().map(recase).collect()
}

fn save(rng: &mut Rng, lines: &[String]) -> Vec<u8> {
    let ending = pick(rng, &["\n", "\r\n", "\r"]);
    let mut typed = Vec::new();
    for line in lines {
        typed.extend((0..rng.u8(..3)).map(|_| pick(rng, &["", " \t", "# a b", "  # é"]).into()));
        let line = line.replace(' ', pick(rng, &[" ", "\t", "  \t "]));
        let indent = pick(rng, &["", " ", "\t"]);
        let end = pick(rng, &["", " ", " # c", "#d"]);
        typed.push(format!("{indent}{line}{end}"));
    }
    let text = typed.join(ending) + pick(rng, &["", ending]);
    let marked = format!("\u{feff}{text}");
    match rng.u8(..4) {
        0 => text.into(),
        1 => marked.into(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    }
}

fn spell(rng: &mut Rng, gid: Gid) -> String {
    let (prefix, guid) = (gid.prefix(), gid.guid());
    let segments = Ipv6Addr::from(gid.0).segments();
    let spelling = match rng.u8(..9) {
        0 => gid.to_string(),
        1 => format!("[{gid}]"),
        2 => segments.map(|segment| format!("{segment:04x}")).join(":"),
        3 => segments.map(|segment| format!("{segment:x}")).join(":"),
        4 => gid.0.map(|byte| format!("{byte:02x}")).join(":"),
        5 => format!("{prefix:016x}{guid:016x}"),
        6 => format!("0x{prefix:016x}{guid:016x}"),
        7 => format!("{prefix:#x}:{guid:#x}"),
        _ => format!("{prefix:#018x} : {guid:#018x}"),
    };
    any_case(rng, &spelling)
}

#[test]
fn hosts() {
    for_each_seed(|rng| {
        let (mut entries, mut lines) = (Vec::new(), Vec::new());
        for index in 1..rng.u8(2..20) {
            let gid = Gid::new(0xfe80 << 48, rng.u64(..) >> rng.u8(..64));
            let (name, typed) = match rng.u8(..4) {
                0 => (format!("10.0.0.{index}"), format!("::ffff:10.0.0.{index}")),
                1 => (
                    format!("2001:db8::{index}"),
                    format!("2001:0db8:0::{index}"),
                ),
                2 => (format!("n{index}.example"), format!("n{index}.example.")),
                _ => (format!("node-{index}"), format!("node-{index}")),
            };
            for _ in 0..rng.u8(1..3) {
                let typed = pick(rng, &[&name, &typed]);
                lines.push(format!("{} {}", any_case(rng, typed), spell(rng, gid)));
            }
            entries.push((name, gid));
        }
        let mut hosts = Hosts::default();
        let saved = save(rng, &lines);
        hosts.read(Input::from_bytes("hosts", &saved)).unwrap();
        let read = hosts.iter().map(|(name, line)| (name.into(), line.gid));
        assert_eq!(Vec::from_iter(read), entries);
    });
}

#[test]
fn routes() {
    for_each_seed(|rng| {
        let (ports, mut lines, mut routes) = (rng.u16(1..6), Vec::new(), Vec::new());
        let local = rng.u16(1..=ports);
        for lid in 1..=ports {
            let kind = pick(rng, &["Channel Adapter", "Switch", "Router"]);
            let about = pick(rng, &["n1 mlx5_0", "a, base LID 9", "rack #4", ""]);
            let guid = 0x100 + lid;
            lines.push(format!(
                "{kind} {guid:#018x}, base LID {lid}, \"{about}\", port 1"
            ));
            for dlid in 1..=ports {
                let (sl, mtu, rate) = (rng.u8(..16), rng.u8(1..=5), rng.u8(2..25));
                if rng.u8(..4) == 0 {
                    lines.push(format!("{dlid:#06x} : unreachable"));
                    continue;
                }
                lines.push(format!("{dlid:#06x} : {sl} : {mtu} : {rate}"));
                routes.extend((lid == local).then_some(Route {
                    dlid,
                    sl,
                    mtu,
                    rate,
                }));
            }
        }
        let lines: Vec<_> = lines.iter().map(|line| any_case(rng, line)).collect();
        let guid = 0x100 + u64::from(local);
        let dump = Dump::read(Input::from_bytes("dump", &save(rng, &lines)), &[guid]).unwrap();
        assert_eq!((dump.guids.len(), dump.blocks.len()), (ports.into(), 1));
        let block = &dump.blocks[&guid];
        assert_eq!((block.lid, &block.routes), (local, &routes));
    });
}

#[test]
fn ibacm_options() {
    for_each_seed(|rng| {
        let minutes = rng.u64(1..10_000);
        let mut lines = [
            any_case(rng, &format!("addr_timeout {minutes}")),
            any_case(rng, "route_preload opensm_full_v1"),
            any_case(rng, "acme_plus_kernel_only yes"),
            any_case(rng, "sa_depth 1"),
            any_case(rng, "addr_data_file") + " /srv/Hosts",
        ];
        rng.shuffle(&mut lines);
        let options = Options::read(Input::from_bytes("opts", &save(rng, &lines))).unwrap();
        let lifetime = Duration::from_secs(minutes * 60);
        assert_eq!(options.address_lifetime, Some(lifetime));
        assert!(options.preload_routes);
        assert_eq!(options.serve_librdmacm, Some(false));
        assert_eq!(options.hosts_file("/etc".as_ref()), Path::new("/srv/Hosts"));
        assert!(matches!(&options.ignored[..], [only] if only.contains("ignoring sa_depth")));
    });
}

#[test]
fn ibacm_addresses() {
    for_each_seed(|rng| {
        let (port, pkey) = (rng.u32(1..255), rng.u16(0x8001..));
        let prefix = pick(rng, &["", "0x"]);
        let mut line = |name, pkey: &str| {
            let (name, pkey) = (any_case(rng, name), any_case(rng, pkey));
            format!("{name} mlx5_0 {port} {pkey}")
        };
        let lines = [
            line("first", "default"),
            line("second", &format!("{prefix}{pkey:x}")),
        ];
        let endpoint = |name: &str, pkey| Endpoint {
            name: name.into(),
            is_address: false,
            device: "mlx5_0".into(),
            port,
            pkey,
        };
        let read = Endpoint::read_all(Input::from_bytes("addr", &save(rng, &lines)));
        let expected = vec![endpoint("first", None), endpoint("second", Some(pkey))];
        assert_eq!(read, Ok(expected));
    });
}

#[test]
fn configuration() {
    for_each_seed(|rng| {
        let (value, pkey) = (rng.u32(100..=604_800_000), rng.u16(0x8001..));
        let spellings = [
            format!("{pkey}"),
            format!("{pkey:#x}"),
            format!("'{pkey:#X}'"),
        ];
        let lines = [
            "[settings]".into(),
            format!("{} = {value}", any_case(rng, "path-ttl-ms")),
            any_case(rng, "poll_mode = 'busy'"),
            "[[provider]]".into(),
            format!("type = '{}'", any_case(rng, "nodes")),
            format!("pkey = {}", rng.choice(spellings).unwrap()),
        ];
        let config = Config::read(Input::from_bytes("toml", &save(rng, &lines))).unwrap();
        let wanted = config.settings.wanted.iter();
        let settings: Vec<_> = wanted.map(|line| (line.setting.name, line.value)).collect();
        assert_eq!(settings, [("path_ttl_ms", value), ("poll_mode", 2)]);
        let [provider] = &config.providers[..] else {
            panic!("not one provider")
        };
        assert_eq!((provider.kind, provider.scope.pkey), ("nodes", Some(pkey)));
    });
}

#[test]
fn node_records_in_any_order() {
    for_each_seed(|rng| {
        let record = |is_adapter, port_guid, text: &str| NodeRecord {
            is_adapter,
            port_guid,
            description: text.into(),
            ..NodeRecord::default()
        };
        let mut records = vec![
            record(true, 2, "Node1.example mlx5_0"),
            record(true, 1, "Node1.example mlx5_1"),
            record(false, 3, "leaf1"),
        ];
        records.extend((10..50).map(|guid| record(true, guid, "MT4123 ConnectX6")));
        rng.shuffle(&mut records);
        let nodes = Nodes::new(records);
        let found = ["node1", "NODE1.example", "leaf1", "mt4123"]
            .map(|name| nodes.claims(name).first().map(|claim| claim.port_guid));
        assert_eq!(found, [Some(2), Some(2), None, None]);
    });
}

#[test]
fn the_last_line_of_an_option_counts() {
    let text = "route_preload nonsense\naddr_timeout 5\naddr_preload acm_hosts\nlog_level 0\n\
                addr_data_file /a\nroute_preload full_opensm_v1\naddr_timeout -1\n\
                ADDR_PRELOAD none\nlog_level 2 for now\naddr_data_file /site files/b";
    let options = Options::read(Input::from_bytes("opts", text.as_bytes())).unwrap();
    assert!(options.preload_routes);
    assert_eq!(options.preload_hosts, Some(false));
    assert_eq!(options.address_lifetime, None);
    assert_eq!(options.log_level, Some(log::LevelFilter::Debug));
    assert_eq!(options.hosts_file("/".as_ref()), Path::new("/site files/b"));

    let wrong = Options::read(Input::from_bytes("opts", b"log_level 1\nlog_level x"));
    let cause = "opts:2: log_level is 'x', not 0, 1 or 2";
    assert_eq!(wrong.unwrap_err().to_string(), cause);
}

#[test]
fn a_name_in_the_address_file_may_have_two_ports() {
    let text = b"me a 1 default\nme b 1 default\nme a 1 default\nyou c 1 default";
    let endpoints = Endpoint::read_all(Input::from_bytes("addr", text)).unwrap();
    let ports = [("a", false), ("b", true), ("c", true)].map(|(device, active)| Port {
        device: device.into(),
        number: 1,
        pkeys: vec![0xffff],
        active,
        ..Port::default()
    });
    let named = Endpoint::named(&endpoints, "me", &ports);
    let devices: Vec<_> = named.iter().map(|(_, port)| &port.device).collect();
    assert_eq!(devices, ["b", "a"]);
}
