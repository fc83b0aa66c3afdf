// SPDX-License-Identifier: GPL-2.0

//! ibacm's own files: `ibacm_opts.cfg` and `ibacm_addr.cfg`.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
    time::Duration,
};

use ferry_netlink::{
    text::{number, switch},
    Port,
};
use log::LevelFilter;

use super::{hosts::Host, parse_pkey, quoted, FilePosition, Input, Problems, SETTINGS_BYTES_MAX};

pub const OPTIONS_FILE: &str = "ibacm_opts.cfg";
pub const ADDRESSES_FILE: &str = "ibacm_addr.cfg";
pub const HOSTS_FILE: &str = "ibacm_hosts.data";
const ROUTES_FILE: &str = "ibacm_route.data";

/// The options of `ibacm_opts.cfg` that mean something to `ferryd`. `None` stands for an option
/// that is not given.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub log_level: Option<LevelFilter>,
    pub serve_librdmacm: Option<bool>,
    /// `support_ips_in_addr_cfg`: IP addresses in `ibacm_addr.cfg` count.
    pub addresses_in_endpoints: bool,
    pub preload_hosts: Option<bool>,
    pub preload_routes: bool,
    hosts_file: Option<PathBuf>,
    routes_file: Option<PathBuf>,
    pub address_lifetime: Option<Duration>,
    pub route_lifetime: Option<Duration>,
    /// A line for the log about each option that is ignored.
    pub ignored: Vec<String>,
}

impl Options {
    /// As in ibacm, an option's last line counts, whatever the earlier ones say.
    pub fn read(input: Input) -> Result<Self, Problems> {
        let file = input.name().to_owned();
        let mut last_lines = HashMap::new();
        input.lines(SETTINGS_BYTES_MAX, |line, text| {
            let no_value = || format!("{} has no value", quoted(text));
            let (key, value) = text.split_once(char::is_whitespace).ok_or_else(no_value)?;
            last_lines.insert(key.to_ascii_lowercase(), (line, value.trim().to_owned()));
            Ok(())
        })?;
        let mut last_lines: Vec<_> = last_lines.into_iter().collect();
        last_lines.sort_by_key(|(_, (line, _))| *line);

        let (mut options, mut problems) = (Self::default(), Problems::default());
        let mut ignored = Vec::new();
        for (key, (line, value)) in last_lines {
            let position = FilePosition::line(&file, line);
            match options.apply(&key, &value) {
                Ok(None) => {}
                Ok(Some(reason)) => ignored.push(format!("{position}: ignoring {key}: {reason}")),
                Err(cause) => problems.0.extend(position.problem(cause).0),
            }
        }
        problems.into_result().map(|()| Self { ignored, ..options })
    }

    /// Stores one option. Returns why the option is ignored, if it is.
    fn apply(&mut self, key: &str, rest: &str) -> Result<Option<&'static str>, String> {
        // ibacm reads one word, so sites have remarks after it. A file's name may have spaces.
        let value = rest.split_whitespace().next().unwrap_or_default();
        let wrong = |expected: &str| format!("{key} is {}, not {expected}", quoted(value));
        let flag = || {
            let numeric = number::<u32>(value).ok().map(|value| value != 0);
            switch(value).or(numeric).ok_or_else(|| wrong("yes or no"))
        };
        let preload = |formats: &[&str]| match value.to_ascii_lowercase().as_str() {
            "none" => Ok(false),
            format if formats.contains(&format) => Ok(true),
            _ => Err(wrong(&format!("none or {}", formats.join(" or ")))),
        };
        let minutes = || number::<u32>(value).map_err(|_| wrong("minutes or -1"));
        let lifetime = || minutes().map(|minutes| Duration::from_secs(u64::from(minutes) * 60));

        match key {
            "log_level" => {
                let level = number::<u32>(value).map_err(|_| wrong("0, 1 or 2"))?;
                self.log_level = Some(match level {
                    0 => LevelFilter::Info,
                    _ => LevelFilter::Debug,
                });
            }
            "acme_plus_kernel_only" => self.serve_librdmacm = Some(!flag()?),
            "support_ips_in_addr_cfg" => self.addresses_in_endpoints = flag()?,
            "addr_preload" => self.preload_hosts = Some(preload(&["acm_hosts"])?),
            // ibacm's code has the first spelling, and its manual the second.
            "route_preload" => {
                self.preload_routes = preload(&["opensm_full_v1", "full_opensm_v1"])?
            }
            "addr_data_file" => self.hosts_file = Some(rest.into()),
            "route_data_file" => self.routes_file = Some(rest.into()),
            "addr_timeout" | "route_timeout" if value == "-1" || minutes() == Ok(0) => {
                let reason = "entries are cached, and expire as the module's settings say";
                return Ok(Some(reason));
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
/// Several lines may have one name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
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
        let (mut endpoints, mut seen) = (Vec::new(), HashSet::new());
        input.lines(SETTINGS_BYTES_MAX, |_, text| {
            let endpoint = Self::parse(text)?;
            if seen.insert(endpoint.clone()) {
                endpoints.push(endpoint);
            }
            Ok(())
        })?;
        Ok(endpoints)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let [name, device, port, pkey] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err("a line has a name, a device, a port and a P_Key or 'default'".into());
        };
        let host = Host::parse(name)?;
        let port = number::<u8>(port)
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| format!("{} is not a port number", quoted(port)))?;
        let pkey = match pkey.to_ascii_lowercase().as_str() {
            "default" => None,
            _ => Some(parse_pkey(pkey)?),
        };
        Ok(Self {
            name: host.key,
            is_address: host.is_address,
            device: device.into(),
            port: port.into(),
            pkey,
        })
    }

    /// The ports that have this name, each with its line of the file. Active ports come first.
    pub fn named<'a, 'b>(
        endpoints: &'a [Self],
        name: &str,
        ports: &'b [Port],
    ) -> Vec<(&'a Self, &'b Port)> {
        let with_port = |endpoint: &'a Self| {
            let port = ports.iter().find(|port| endpoint.pkey_on(port).is_some())?;
            Some((endpoint, port))
        };
        let named = endpoints.iter().filter(|endpoint| endpoint.name == name);
        let mut found: Vec<_> = named.filter_map(with_port).collect();
        found.sort_by_key(|(_, port)| !port.active);
        found
    }

    /// If this endpoint is on `port`, the P_Key that the port has in the endpoint's partition.
    pub fn pkey_on(&self, port: &Port) -> Option<u16> {
        let pkey = port.membership_or_first(self.pkey);
        pkey.filter(|_| port.matches(Some(&self.device), Some(self.port)))
    }
}
