// SPDX-License-Identifier: GPL-2.0

//! ibacm's own files: `ibacm_opts.cfg` and `ibacm_addr.cfg`.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use ferry_netlink::{
    port::{partition, Port},
    text::{number, switch},
};
use log::LevelFilter;

use super::{hosts::Host, quoted, Input, Place, Problems, SETTINGS_BYTES_MAX};

pub const OPTIONS_FILE: &str = "ibacm_opts.cfg";
pub const ADDRESSES_FILE: &str = "ibacm_addr.cfg";
pub const HOSTS_FILE: &str = "ibacm_hosts.data";
const ROUTES_FILE: &str = "ibacm_route.data";

/// The options that still mean something. `None` is for one that is not given.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub log_level: Option<LevelFilter>,
    pub serve_librdmacm: Option<bool>,
    pub addresses_in_endpoints: bool,
    pub preload_hosts: Option<bool>,
    pub preload_routes: bool,
    hosts_file: Option<PathBuf>,
    routes_file: Option<PathBuf>,
    pub address_lifetime: Option<Duration>,
    pub route_lifetime: Option<Duration>,
    /// A line for the log about each of the others.
    pub ignored: Vec<String>,
}

impl Options {
    pub fn read(input: Input) -> Result<Self, Problems> {
        let mut options = Self::default();
        let mut seen: HashMap<String, (String, u64)> = HashMap::new();
        let file = input.name().to_owned();
        input.lines(SETTINGS_BYTES_MAX, |line, text| {
            let (key, value) = text
                .split_once(char::is_whitespace)
                .ok_or_else(|| format!("{} has no value", quoted(text)))?;
            let (key, value) = (key.to_ascii_lowercase(), value.trim());
            if let Some(reason) = options.apply(&key, value)? {
                let place = Place::line(&file, line);
                options
                    .ignored
                    .push(format!("{place}: ignoring {key}: {reason}"));
                return Ok(());
            }
            match seen.entry(key.clone()).or_insert((value.into(), line)) {
                (first, _) if first.eq_ignore_ascii_case(value) => Ok(()),
                (first, line) => Err(format!(
                    "{key} conflicts with {} at line {line}",
                    quoted(first)
                )),
            }
        })?;
        Ok(options)
    }

    /// Returns why an option is ignored, if it is.
    fn apply(&mut self, key: &str, value: &str) -> Result<Option<&'static str>, String> {
        let wrong = |expected: &str| format!("{key} is {}, not {expected}", quoted(value));
        let flag = || {
            let numeric = number::<u32>(value).ok().map(|value| value != 0);
            switch(value).or(numeric).ok_or_else(|| wrong("yes or no"))
        };
        let preload = |format: &str| match value.to_ascii_lowercase().as_str() {
            "none" => Ok(false),
            other if other == format => Ok(true),
            _ => Err(wrong(&format!("none or {format}"))),
        };
        let minutes = || number::<u32>(value).map_err(|_| wrong("minutes or -1"));
        let lifetime = || minutes().map(|minutes| Duration::from_secs(u64::from(minutes) * 60));

        match key {
            "log_level" => {
                self.log_level = Some(
                    match number::<u32>(value).map_err(|_| wrong("0, 1 or 2"))? {
                        0 => LevelFilter::Info,
                        _ => LevelFilter::Debug,
                    },
                );
            }
            "acme_plus_kernel_only" => self.serve_librdmacm = Some(!flag()?),
            "support_ips_in_addr_cfg" => self.addresses_in_endpoints = flag()?,
            "addr_preload" => self.preload_hosts = Some(preload("acm_hosts")?),
            "route_preload" => self.preload_routes = preload("opensm_full_v1")?,
            "addr_data_file" => self.hosts_file = Some(value.into()),
            "route_data_file" => self.routes_file = Some(value.into()),
            "addr_timeout" | "route_timeout" if value == "-1" || minutes() == Ok(0) => {
                return Ok(Some(
                    "entries are cached, and expire as the module's settings say",
                ));
            }
            "addr_timeout" => self.address_lifetime = Some(lifetime()?),
            "route_timeout" => self.route_lifetime = Some(lifetime()?),
            "server_mode" if value.eq_ignore_ascii_case("unix") => {}
            _ => return Ok(Some(reason_to_ignore(key))),
        }
        Ok(None)
    }

    /// The hosts file, given the directory of the options.
    pub fn hosts_file(&self, directory: &Path) -> PathBuf {
        directory.join(self.hosts_file.as_deref().unwrap_or(HOSTS_FILE.as_ref()))
    }

    pub fn routes_file(&self, directory: &Path) -> PathBuf {
        directory.join(self.routes_file.as_deref().unwrap_or(ROUTES_FILE.as_ref()))
    }
}

fn reason_to_ignore(key: &str) -> &'static str {
    match key {
        "log_file" | "umad_debug_level" => "ferryd logs to standard error",
        "lock_file" => "ferryd needs no lock file",
        "server_mode" | "server_port" => "ferryd has no TCP listener",
        "provider" | "provider_lib_path" => "ferryd's providers are set in ferryd.toml",
        "timeout" | "retries" | "sa_depth" | "resolve_depth" | "route_prot" | "loopback_prot" => {
            "the module asks the SA, with the settings that 'ferry get' lists"
        }
        "addr_prot" | "send_depth" | "recv_depth" | "min_mtu" | "min_rate" => {
            "ferryd does not use ibacm's multicast protocol"
        }
        _ => "it is not an option of ibacm's",
    }
}

/// A line of `ibacm_addr.cfg`: a name for a local port and partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// A name or an address, in canonical form.
    pub name: String,
    pub is_address: bool,
    pub device: String,
    pub port: u32,
    /// `None` is `default`, the first in the port's table.
    pub pkey: Option<u16>,
}

impl Endpoint {
    pub fn read_all(input: Input) -> Result<Vec<Self>, Problems> {
        let mut endpoints: Vec<Self> = Vec::new();
        let mut seen = HashMap::new();
        input.lines(SETTINGS_BYTES_MAX, |line, text| {
            let endpoint = Self::parse(text)?;
            let next = (endpoints.len(), line);
            let (index, first_line) = *seen.entry(endpoint.name.clone()).or_insert(next);
            match endpoints.get(index) {
                None => endpoints.push(endpoint),
                Some(first) if *first == endpoint => {}
                Some(_) => {
                    return Err(format!(
                        "{} conflicts with line {first_line}",
                        endpoint.name
                    ))
                }
            }
            Ok(())
        })?;
        Ok(endpoints)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let [name, device, port, pkey] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("a line has a name, a device, a port and a P_Key or 'default'".into());
        };
        let Host {
            key: name,
            is_address,
        } = Host::parse(name)?;
        let port = number::<u8>(port)
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| format!("{} is not a port number", quoted(port)))?;
        let pkey = match pkey.to_ascii_lowercase().as_str() {
            "default" => None,
            hex => Some(
                u16::from_str_radix(hex.strip_prefix("0x").unwrap_or(hex), 16)
                    .ok()
                    .filter(|&pkey| partition(pkey) != 0)
                    .ok_or_else(|| format!("{} is not a P_Key in hexadecimal", quoted(pkey)))?,
            ),
        };
        Ok(Self {
            name,
            is_address,
            device: device.into(),
            port: port.into(),
            pkey,
        })
    }

    /// The P_Key with which `port` is this endpoint, if it is.
    pub fn pkey_on(&self, port: &Port) -> Option<u16> {
        let pkey = port.membership(self.pkey.or(port.pkeys.first().copied())?);
        pkey.filter(|_| port.matches(Some(&self.device), Some(self.port)))
    }
}
