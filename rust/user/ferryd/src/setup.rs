// SPDX-License-Identifier: GPL-2.0

//! Everything that is read from files, at the start and on each reload.

use std::path::{Path, PathBuf};

use ferry_netlink::{port::Port, resolver::Topic};
use log::LevelFilter;

use crate::{
    access::Policy,
    config::{Config, Settings},
    fair::Account,
    formats::{
        ibacm::{self, Endpoint, Options},
        subuid::{self, SubordinateIds},
        Input, Problems,
    },
    provider::{
        dns::Dns, endpoints::LocalEndpoints, hosts::HostsFiles, nodes::NodeDescriptions,
        routes::RouteDump, Context,
    },
    steering::Assignment,
};

const CONFIG_FILE: &str = "/etc/rdma/ferryd.toml";
const IBACM_DIR: &str = "/etc/rdma";

/// What the command line says. It outranks `ferryd.toml`, which outranks ibacm's files.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub config: Option<PathBuf>,
    pub hosts: Vec<PathBuf>,
    pub routes: Vec<PathBuf>,
    pub socket_dir: PathBuf,
    pub log_level: Option<LevelFilter>,
}

impl Sources {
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

/// A reload that works replaces it whole. Otherwise only files that were missing join it.
pub struct Setup {
    /// In the order in which they are asked.
    pub providers: Vec<Assignment>,
    pub policy: Policy,
    subordinate_ids: SubordinateIds,
    pub settings: Settings,
    pub endpoints: Vec<Endpoint>,
    pub serve_librdmacm: bool,
    pub log_level: LevelFilter,
}

impl Setup {
    /// Blocks for as long as the files take to read.
    pub fn load(sources: &Sources, ports: &[Port]) -> Result<Self, Problems> {
        let config = sources.read_config(Config::read)?;
        let ibacm_dir = config.ibacm_dir.unwrap_or(IBACM_DIR.into());
        let options = read_if_present(&ibacm_dir.join(ibacm::OPTIONS_FILE), Options::read)?;
        options.ignored.iter().for_each(|line| log::info!("{line}"));
        let endpoints = read_endpoints(&ibacm_dir.join(ibacm::ADDRESSES_FILE), &options)?;

        let mut providers = command_line_providers(sources);
        if !endpoints.is_empty() {
            let local = LocalEndpoints {
                endpoints: endpoints.clone(),
            };
            providers.push(Assignment::new("endpoints", Box::new(local)));
        }
        match config.providers {
            none if none.is_empty() => providers.extend(default_providers(&options, &ibacm_dir)),
            configured => providers.extend(configured),
        }
        providers.sort_by_key(|assignment| assignment.provider.is_last_resort());

        let mut problems = Problems::default();
        for Assignment {
            provider, place, ..
        } in &mut providers
        {
            problems.absorb(provider.load(&Context {
                place,
                ports,
                socket_dir: &sources.socket_dir,
            }));
        }
        problems.into_result()?;
        for file in providers.iter().flat_map(|it| it.provider.missing_files()) {
            log::warn!(
                "{} is not there yet, and will be read when it is",
                file.display()
            );
        }

        let log_level = sources.log_level.or(config.log_level).or(options.log_level);
        Ok(Self {
            providers,
            policy: Policy::new(config.rules, config.total_rate),
            subordinate_ids: read_subordinate_ids(),
            settings: config.settings,
            endpoints,
            serve_librdmacm: config
                .serve_librdmacm
                .or(options.serve_librdmacm)
                .unwrap_or(true),
            log_level: log_level.unwrap_or(LevelFilter::Info),
        })
    }

    /// Fails for what the daemon runs with, but is likely a mistake in `ferryd.toml`: settings
    /// that are left out, and missing files. ibacm's files may name one that is yet to be written.
    pub fn check(self) -> Result<(), Problems> {
        let mut problems = self.settings.refusals;
        for assignment in self.providers.iter().filter(|it| it.place.line.is_some()) {
            for file in assignment.provider.missing_files() {
                problems.absorb(Input::open(&file));
            }
        }
        problems.into_result()
    }

    pub fn account(&self, uid: u32) -> Account {
        Account::new(self.subordinate_ids.representative(uid))
    }

    /// What the kernel is to ask about. A name always gets an answer, if only "unknown".
    pub fn topics(&self) -> Vec<Topic> {
        let is_provided = |topic| {
            self.providers
                .iter()
                .any(|it| it.provider.topics().contains(topic))
        };
        Topic::ALL
            .iter()
            .filter(|&it| *it == Topic::Names || is_provided(it))
            .copied()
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

/// The file is not ferryd's, and the shares hold without it, if more coarsely.
fn read_subordinate_ids() -> SubordinateIds {
    read_if_present(subuid::FILE.as_ref(), SubordinateIds::read)
        .inspect_err(|problems| log::warn!("{problems}; each user ID gets a share of its own"))
        .unwrap_or_default()
}

fn read_endpoints(file: &Path, options: &Options) -> Result<Vec<Endpoint>, Problems> {
    let mut endpoints = read_if_present(file, Endpoint::read_all)?;
    endpoints.retain(
        |Endpoint {
             name, is_address, ..
         }| {
            let ignored = *is_address && !options.addresses_in_endpoints;
            if ignored {
                log::info!(
                    "{}: ignoring {name}: support_ips_in_addr_cfg is off",
                    file.display()
                );
            }
            !ignored
        },
    );
    Ok(endpoints)
}

fn hosts(files: Vec<PathBuf>) -> Assignment {
    Assignment::new("hosts", Box::new(HostsFiles::new(files)))
}

fn routes(file: PathBuf) -> Assignment {
    Assignment::new("routes", Box::new(RouteDump::new(file)))
}

fn command_line_providers(sources: &Sources) -> Vec<Assignment> {
    let hosts = (!sources.hosts.is_empty()).then(|| hosts(sources.hosts.clone()));
    hosts
        .into_iter()
        .chain(sources.routes.iter().cloned().map(routes))
        .collect()
}

/// What ibacm would have read, then the fabric's names, then the system's.
fn default_providers(options: &Options, ibacm_dir: &Path) -> Vec<Assignment> {
    let mut providers = Vec::new();
    let hosts_file = options.hosts_file(ibacm_dir);
    if options.preload_hosts.unwrap_or_else(|| hosts_file.exists()) {
        let mut assignment = hosts(vec![hosts_file]);
        assignment.lifetime = options.address_lifetime;
        providers.push(assignment);
    }
    if options.preload_routes {
        let mut assignment = routes(options.routes_file(ibacm_dir));
        assignment.lifetime = options.route_lifetime;
        providers.push(assignment);
    }
    providers.push(Assignment::new("nodes", Box::<NodeDescriptions>::default()));
    providers.push(Assignment::new("dns", Box::new(Dns {})));
    providers
}
