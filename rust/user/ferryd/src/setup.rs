// SPDX-License-Identifier: GPL-2.0

//! Loading everything that comes from files, at the start and on each reload.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use ferry_netlink::{Port, Topic};
use log::LevelFilter;

use crate::{
    access::Policy,
    collector::config::CollectorSetup,
    config::{Config, Settings},
    dispatch::ConfiguredProvider,
    formats::{
        ibacm::{self, Endpoint, Options},
        subuid::{self, SubordinateIds},
        Input, Problems,
    },
    provider::{
        dns::Dns, endpoints::LocalEndpoints, hosts::HostsFiles, nodes::NodeDescriptions,
        routes::RouteDump, LoadContext,
    },
    shares::Account,
};

const CONFIG_FILE: &str = "/etc/rdma/ferryd.toml";
const IBACM_DIR: &str = "/etc/rdma";

/// The command line's options. They outrank `ferryd.toml`, which outranks ibacm's files.
#[derive(Clone, Debug, Default)]
pub struct CommandLine {
    pub config: Option<PathBuf>,
    pub hosts: Vec<PathBuf>,
    pub routes: Vec<PathBuf>,
    pub socket_dir: PathBuf,
    pub log_level: Option<LevelFilter>,
}

impl CommandLine {
    /// Reads `ferryd.toml`, which has to exist only if it was named.
    pub fn read_config<T: Default>(
        &self,
        read: impl FnOnce(Input) -> Result<T, Problems>,
    ) -> Result<T, Problems> {
        match &self.config {
            Some(file) => read(Input::open(file)?),
            None => read_if_present(CONFIG_FILE.as_ref(), read),
        }
    }
}

/// The configuration in force, with its providers loaded.
///
/// The `Daemon` holds the current setup in an `Arc`, and a task keeps a clone while it works. A
/// reload replaces the setup whole. Until then, only the providers' own state changes.
pub struct Setup {
    /// The providers, in the order in which they are asked.
    pub providers: Vec<ConfiguredProvider>,
    pub(crate) collectors: Vec<Arc<CollectorSetup>>,
    pub policy: Policy,
    subordinate_ids: SubordinateIds,
    pub settings: Settings,
    /// The lines of `ibacm_addr.cfg`.
    pub endpoints: Vec<Endpoint>,
    pub serve_librdmacm: bool,
    pub log_level: LevelFilter,
}

impl Setup {
    /// Blocks for as long as the files take to read.
    pub fn load(command_line: &CommandLine, ports: &[Port]) -> Result<Self, Problems> {
        let config = command_line.read_config(Config::read)?;
        let ibacm_dir = config.ibacm_dir.unwrap_or(IBACM_DIR.into());
        let options = read_if_present(&ibacm_dir.join(ibacm::OPTIONS_FILE), Options::read)?;
        options.ignored.iter().for_each(|line| log::info!("{line}"));
        let endpoints = read_endpoints(&ibacm_dir.join(ibacm::ADDRESSES_FILE), &options)?;

        let mut providers = command_line_providers(command_line);
        if !endpoints.is_empty() {
            let local = LocalEndpoints(endpoints.clone());
            providers.push(ConfiguredProvider::new("endpoints", Box::new(local)));
        }
        match config.providers {
            none if none.is_empty() => providers.extend(default_providers(&options, &ibacm_dir)),
            configured => providers.extend(configured),
        }
        providers.sort_by_key(|configured| configured.provider.is_last_resort());

        let mut problems = Problems::default();
        for configured in &mut providers {
            problems.record(configured.provider.load(&LoadContext {
                position: &configured.position,
                ports,
                socket_dir: &command_line.socket_dir,
            }));
        }
        let mut settings = config.settings;
        let mut collectors: Vec<Arc<CollectorSetup>> = Vec::new();
        for (text, position) in config.collectors {
            // By default, no port of a large fabric subscribes.
            settings.suggest("sa_notices", "on", position.clone());
            let collector = CollectorSetup::load(text, &position).and_then(|new| {
                let is_apart = collectors.iter().all(|other| other.fabric != new.fabric);
                is_apart
                    .then(|| Arc::new(new))
                    .ok_or_else(|| position.problem("give each collector its own fabric"))
            });
            collectors.extend(problems.record(collector));
        }
        problems.into_result()?;
        for configured in &providers {
            for file in configured.provider.missing_files() {
                let file = file.display();
                log::warn!("{file} is not there yet, and will be read when it is");
            }
        }

        let log_level = command_line.log_level.or(config.log_level);
        let serve_librdmacm = config.serve_librdmacm.or(options.serve_librdmacm);
        Ok(Self {
            providers,
            policy: Policy::new(config.rules, config.total_rate),
            subordinate_ids: read_subordinate_ids(),
            settings,
            collectors,
            endpoints,
            serve_librdmacm: serve_librdmacm.unwrap_or(true),
            log_level: log_level.or(options.log_level).unwrap_or(LevelFilter::Info),
        })
    }

    /// For `--check`: fails on what the daemon tolerates, but is probably a mistake in
    /// `ferryd.toml`. That is a setting that is left out, or a missing file. ibacm's options may
    /// name a file that is yet to be written, so only providers with a line in `ferryd.toml` count.
    pub fn check(self) -> Result<(), Problems> {
        let mut problems = self.settings.refusals;
        let has_line = |configured: &&ConfiguredProvider| configured.position.line.is_some();
        for configured in self.providers.iter().filter(has_line) {
            for file in configured.provider.missing_files() {
                problems.record(Input::open(&file));
            }
        }
        problems.into_result()
    }

    pub fn account(&self, uid: u32) -> Account {
        Account::new(self.subordinate_ids.representative(uid))
    }

    /// What the kernel is to ask about. Names are always included, so that a name gets "unknown"
    /// even if no provider knows names.
    pub fn topics(&self) -> Vec<Topic> {
        let is_asked = |topic: &Topic| {
            let mut providers = self.providers.iter();
            *topic == Topic::Names
                || providers.any(|configured| configured.provider.topics().contains(topic))
        };
        Topic::ALL
            .into_iter()
            .chain([Topic::DatedPaths])
            .filter(is_asked)
            .collect()
    }
}

/// A file that is there, but cannot be read, is still an error.
fn read_if_present<T: Default>(
    file: &Path,
    read: impl FnOnce(Input) -> Result<T, Problems>,
) -> Result<T, Problems> {
    match file.try_exists() {
        Ok(false) => Ok(T::default()),
        _ => read(Input::open(file)?),
    }
}

/// A bad `/etc/subuid` is only a warning: the file is not ferryd's, and the shares work without it,
/// if more coarsely.
fn read_subordinate_ids() -> SubordinateIds {
    read_if_present(subuid::FILE.as_ref(), SubordinateIds::read)
        .inspect_err(|problems| log::warn!("{problems}; each user ID gets a share of its own"))
        .unwrap_or_default()
}

fn read_endpoints(file: &Path, options: &Options) -> Result<Vec<Endpoint>, Problems> {
    let mut endpoints = read_if_present(file, Endpoint::read_all)?;
    endpoints.retain(|endpoint| {
        let ignored = endpoint.is_address && !options.addresses_in_endpoints;
        if ignored {
            let (file, name) = (file.display(), &endpoint.name);
            log::info!("{file}: ignoring {name}: support_ips_in_addr_cfg is off");
        }
        !ignored
    });
    Ok(endpoints)
}

fn hosts(files: Vec<PathBuf>) -> ConfiguredProvider {
    ConfiguredProvider::new("hosts", Box::new(HostsFiles::new(files)))
}

fn routes(file: PathBuf) -> ConfiguredProvider {
    ConfiguredProvider::new("routes", Box::new(RouteDump::new(file)))
}

fn command_line_providers(command_line: &CommandLine) -> Vec<ConfiguredProvider> {
    let hosts = (!command_line.hosts.is_empty()).then(|| hosts(command_line.hosts.clone()));
    let routes = command_line.routes.iter().cloned().map(routes);
    hosts.into_iter().chain(routes).collect()
}

/// The providers for a `ferryd.toml` that names none: the files that ibacm would have read, then
/// the fabric's node descriptions, then the system's resolver.
fn default_providers(options: &Options, ibacm_dir: &Path) -> Vec<ConfiguredProvider> {
    let mut providers = Vec::new();
    let hosts_file = options.hosts_file(ibacm_dir);
    if options.preload_hosts.unwrap_or_else(|| hosts_file.exists()) {
        let mut configured = hosts(vec![hosts_file]);
        configured.lifetime = options.address_lifetime;
        providers.push(configured);
    }
    if options.preload_routes {
        let mut configured = routes(options.routes_file(ibacm_dir));
        configured.lifetime = options.route_lifetime;
        providers.push(configured);
    }
    let nodes = Box::<NodeDescriptions>::default();
    providers.push(ConfiguredProvider::new("nodes", nodes));
    providers.push(ConfiguredProvider::new("dns", Box::new(Dns {})));
    providers
}
