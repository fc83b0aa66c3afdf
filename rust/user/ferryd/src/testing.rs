// SPDX-License-Identifier: GPL-2.0

//! Ports, events and configurations for the unit tests.

use std::{env, fs, net::IpAddr, path::PathBuf, process};

use ferry_netlink::{Destination, Event, Gid, Port, Query, Transport};

use crate::{
    dispatch,
    setup::{CommandLine, Setup},
};

pub fn gid(guid: u64) -> Gid {
    Gid::new(0xfe80 << 48, guid)
}

/// An active port whose GUID and LID are `guid`.
pub fn infiniband(device: &str, guid: u16) -> Port {
    Port {
        device: device.into(),
        number: 1,
        active: true,
        gids: vec![gid(guid.into())],
        pkeys: vec![0xffff],
        lid: guid.into(),
        ..Port::default()
    }
}

/// An active RoCE port with this many addresses.
pub fn roce(device: &str, addresses: u8) -> Port {
    let address = |last| Gid::from(IpAddr::from([192, 0, 2, last]));
    Port {
        transport: Transport::Roce,
        gids: (1..=addresses).map(address).collect(),
        ifindex: Some(2),
        ..infiniband(device, 0)
    }
}

pub fn event(kind: u32, device: &str) -> Event {
    Event {
        kind,
        device: Some(device.into()),
        port: Some(1),
        ..Event::default()
    }
}

pub fn name(text: &str) -> Query {
    Query::new(Destination::Name(text.into()))
}

/// The GUIDs that a name stands for.
pub async fn gids_of(text: &str, setup: &Setup, ports: &[Port]) -> Vec<u64> {
    let answer = dispatch::answer(&setup.providers, ports, &name(text), None).await;
    let targets = answer.iter().flat_map(|answer| answer.targets());
    targets.map(|target| target.gid().guid()).collect()
}

/// A temporary directory of configuration files. Dropping the value removes the directory.
pub struct ConfigDir(pub PathBuf);

impl ConfigDir {
    pub fn new(test: &str, files: &[(&str, &str)]) -> Self {
        let dir = Self(env::temp_dir().join(format!("ferryd-{}-{test}", process::id())));
        fs::create_dir(&dir.0).unwrap();
        files.iter().for_each(|(file, text)| dir.write(file, text));
        dir
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.0.join(file), text).unwrap();
    }

    pub fn setup(&self, config: &str) -> Setup {
        self.write("ferryd.toml", &format!("ibacm-dir = '.'\n{config}"));
        let command_line = CommandLine {
            config: Some(self.0.join("ferryd.toml")),
            ..CommandLine::default()
        };
        Setup::load(&command_line, &[]).unwrap()
    }
}

impl Drop for ConfigDir {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}
