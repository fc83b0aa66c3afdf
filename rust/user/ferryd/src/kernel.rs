// SPDX-License-Identifier: GPL-2.0

//! The module as any user sees it: its ports, its cache and its settings.

use std::sync::{Arc, Mutex};

use ferry_netlink::{
    path::{Freshness, Query, Resolution},
    port::Port,
    settings::Setting,
    Client, Errno, Error, Result,
};

use crate::{config::Settings, lock};

const IDLE_SOCKETS_MAX: usize = 8;

#[derive(Default)]
pub struct Kernel {
    sockets: Arc<Sockets>,
    ports: Mutex<Arc<[Port]>>,
    /// The settings that the configuration has changed.
    applied: Mutex<Vec<&'static Setting>>,
    /// Why some of the configuration's settings are not in force.
    refusals: Mutex<Vec<String>>,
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

    /// A request that misses blocks its thread, and the kernel may meanwhile put the same question
    /// to this daemon. So it gets a thread of its own, for which the caller holds a wait.
    pub async fn resolve(&self, query: Query) -> Result<Resolution> {
        let sockets = self.sockets.clone();
        let waiting = tokio::task::spawn_blocking(move || sockets.with(|it| it.resolve(&query)));
        waiting
            .await
            .map_err(|error| Error::new(Errno::EIO, error.to_string()))?
    }

    /// Applies the settings, and logs those that are refused. Those that an earlier call
    /// applied, and that the file no longer names, return to their defaults.
    pub fn apply(&self, settings: &Settings) -> Result<()> {
        let in_force = self.sockets.with(Client::settings)?;
        let mut changes: Vec<_> = settings
            .wanted
            .iter()
            .map(|it| (it.setting, it.value))
            .collect();
        let mut named: Vec<_> = changes.iter().map(|(setting, _)| *setting).collect();
        let (kept, dropped): (Vec<_>, Vec<_>) = lock(&self.applied)
            .drain(..)
            .filter(|it| !named.contains(it))
            .partition(|it| settings.left_out.contains(it));
        changes.extend(dropped.into_iter().map(|it| (it, it.initial)));
        named.extend(kept);
        *lock(&self.applied) = named;

        changes.retain(|(setting, value)| {
            let mut in_force = in_force.iter();
            !in_force.any(|it| it.name == setting.name && it.value == u64::from(*value))
        });
        // The table has `port` before `echo`, which then never listens on the old number.
        changes.sort_by_key(|(setting, _)| setting.index);
        let mut refusals = settings.refusals.0.clone();
        refusals.extend(self.set_all(changes)?);
        refusals.iter().for_each(|refusal| log::error!("{refusal}"));
        *lock(&self.refusals) = refusals;
        Ok(())
    }

    /// Returns why the module has refused some of the changes, if it has.
    fn set_all(&self, mut changes: Vec<(&Setting, u32)>) -> Result<Vec<String>> {
        // The module takes one change at a time, and refuses one that passes the other of its
        // pair. So what is refused gets another turn, for as long as anything else has changed.
        loop {
            let (mut refused, mut refusals) = (Vec::new(), Vec::new());
            for &(setting, value) in &changes {
                let name = setting.name;
                match self.sockets.with(|client| client.set(name, value.into())) {
                    Ok(()) => log::info!("set {name} to {value}"),
                    Err(error) if error.errno() == Error::NO_MODULE => return Err(error),
                    Err(error) => {
                        refused.push((setting, value));
                        refusals.push(format!("cannot set {name} to {value}: {error}"));
                    }
                }
            }
            if refused.len() == changes.len() {
                return Ok(refusals);
            }
            changes = refused;
        }
    }

    /// Why some settings were not applied the last time.
    pub fn refusals(&self) -> Vec<String> {
        lock(&self.refusals).clone()
    }
}
