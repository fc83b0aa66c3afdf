// SPDX-License-Identifier: GPL-2.0

//! The module as any user sees it: its ports, its cache and its settings.

use std::sync::{Arc, Mutex};

use ferry_netlink::{
    path::{Freshness, Query, Resolution},
    port::Port,
    value::Setting,
    Client, Errno, Error, Result,
};
use tokio::sync::Semaphore;

use crate::{config::WantedSetting, formats::Problems, lock};

/// A request that misses blocks its thread, and the kernel may meanwhile
/// put the same question to this daemon. So it gets a thread of its own.
pub const WAITS_MAX: usize = 256;
const IDLE_SOCKETS_MAX: usize = 8;

pub struct Kernel {
    sockets: Arc<Sockets>,
    waits: Semaphore,
    ports: Mutex<Arc<[Port]>>,
    /// The settings that the configuration has changed.
    applied: Mutex<Vec<String>>,
}

#[derive(Default)]
struct Sockets(Mutex<Vec<Client>>);

impl Sockets {
    fn with<T>(&self, request: impl Fn(&mut Client) -> Result<T>) -> Result<T> {
        loop {
            let idle = lock(&self.0).pop();
            let is_new = idle.is_none();
            let mut client = idle.map_or_else(Client::open, Ok)?;
            let outcome = request(&mut client);
            if outcome
                .as_ref()
                .is_err_and(|error| error.errno() == Error::NO_MODULE)
                && !is_new
            {
                // The socket is from an earlier load of the module.
                continue;
            }
            let mut idle = lock(&self.0);
            if idle.len() < IDLE_SOCKETS_MAX {
                idle.push(client);
            }
            return outcome;
        }
    }
}

impl Default for Kernel {
    fn default() -> Self {
        Self {
            sockets: Arc::default(),
            waits: Semaphore::new(WAITS_MAX),
            ports: Mutex::default(),
            applied: Mutex::default(),
        }
    }
}

impl Kernel {
    /// The ports as of the last event.
    pub fn ports(&self) -> Arc<[Port]> {
        lock(&self.ports).clone()
    }

    /// Reads the ports again, and tells whether anything that steers a request has changed.
    pub fn refresh_ports(&self) -> Result<bool> {
        let ports: Arc<[Port]> = match self.sockets.with(Client::ports) {
            Err(error) if error.errno() == Error::NO_MODULE => Arc::default(),
            other => other?.into(),
        };
        let steering = |port: &Port| Port {
            sm_lid: 0,
            subscription: 0,
            qos: None,
            sa_silent: false,
            ..port.clone()
        };
        let before = std::mem::replace(&mut *lock(&self.ports), ports.clone());
        Ok(!before.iter().map(steering).eq(ports.iter().map(steering)))
    }

    /// Asks only the cache, which never blocks. A miss is EAGAIN.
    pub fn look_up(&self, query: &Query) -> Result<Resolution> {
        let query = Query {
            freshness: Freshness::CacheOnly,
            ..query.clone()
        };
        self.sockets.with(|client| client.resolve(&query))
    }

    pub async fn resolve(&self, query: Query) -> Result<Resolution> {
        let _turn = self.waits.acquire().await;
        let sockets = self.sockets.clone();
        let waiting = tokio::task::spawn_blocking(move || sockets.with(|it| it.resolve(&query)));
        waiting
            .await
            .map_err(|error| Error::new(Errno::EIO, error.to_string()))?
    }

    /// Applies all of the settings or, if one is invalid, none. Those that an
    /// earlier call applied, and that are no longer wanted, return to their defaults.
    pub fn apply(&self, wanted: &[WantedSetting]) -> anyhow::Result<()> {
        let known = self.sockets.with(Client::settings)?;
        let mut problems = Problems::default();
        let mut changes = Vec::new();
        for WantedSetting { name, value, place } in wanted {
            let setting = Setting::find(&known, name).and_then(|it| it.check(*value).map(|()| it));
            let setting = problems.absorb(setting.map_err(|error| place.problem(error)));
            changes.extend(setting.map(|setting| (setting, *value)));
        }
        problems.into_result()?;

        let names: Vec<_> = changes
            .iter()
            .map(|(setting, _)| setting.name.clone())
            .collect();
        let before = std::mem::replace(&mut *lock(&self.applied), names.clone());
        let dropped = known
            .iter()
            .filter(|it| before.contains(&it.name) && !names.contains(&it.name));
        changes.extend(dropped.map(|setting| (setting, setting.initial)));
        for (setting, value) in changes.into_iter().filter(|(it, value)| it.value != *value) {
            let name = &setting.name;
            let set = self.sockets.with(|client| client.set(setting, value));
            set.map_err(|error| Error::new(error.errno(), format!("cannot set {name}: {error}")))?;
            log::info!("set {name} to {value}");
        }
        Ok(())
    }
}
