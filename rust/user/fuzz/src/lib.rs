// SPDX-License-Identifier: GPL-2.0

//! A check for each parser. A check takes any bytes, panics if the parser breaks an invariant, and
//! returns whether the parser accepted the bytes.

pub mod clients;
pub mod fabric;
pub mod files;
pub mod kernel;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]) -> bool,
    /// An input that the parser accepts, to start from.
    pub sample: Vec<u8>,
}

pub fn targets() -> Vec<Target> {
    macro_rules! targets {
        ($($module:ident::$name:ident: $sample:expr,)*) => {
            vec![$(Target { name: stringify!($name), check: $module::$name, sample: $sample.into() }),*]
        };
    }

    targets! {
        clients::acm: clients::acm_sample(),
        clients::request: clients::request_sample(),
        fabric::node_records: fabric::node_records_sample(),
        fabric::snapshot: fabric::snapshot_sample(),
        files::config: files::CONFIG,
        files::gid: "fe80:0000:0000:0000:0002:c903:0001:2345",
        files::hosts: files::HOSTS,
        files::ibacm_addresses: "node1 mlx5_0 1 default\n10.0.0.1 mlx5_0 2 0x8001\n",
        files::ibacm_options: "log_level 1\naddr_timeout 1440\nroute_preload opensm_full_v1\nretries 2\n",
        files::routes: files::ROUTES,
        kernel::attributes: kernel::attributes_sample(),
        kernel::dest: "Node-1.example",
        kernel::frame: kernel::frame_sample(),
        kernel::hello: kernel::hello_sample(),
        kernel::ls: kernel::ls_sample(),
        kernel::sa: kernel::sa_sample(),
    }
}
