// SPDX-License-Identifier: GPL-2.0

//! The daemon's netlink requests to the module: for its ports, its paths and its settings.
//!
//! The opposite direction, in which the module asks the daemon, is in [`crate::resolver`].

use std::sync::{Arc, Mutex};

use ferry_netlink::{
    settings::Setting, Client, Errno, Error, Freshness, Port, Query, Resolution, Result,
};

use crate::{config::Settings, lock};

const IDLE_SOCKETS_MAX: usize = 8;

/// The daemon's view of the module. The `Daemon` owns the only instance, and uses it on the main
/// thread. Only `sockets` is shared with the blocking pool.
#[derive(Default)]
pub struct Kernel {
    sockets: Arc<Sockets>,
    ports: Mutex<Arc<[Port]>>,
    /// The settings that the configuration has changed.
    applied: Mutex<Vec<&'static Setting>>,
    /// Why some of the configuration's settings are not in force.
    refusals: Mutex<Vec<String>>,
}

/// The idle netlink sockets. A netlink request blocks its socket, so each request takes one out.
#[derive(Default)]
struct Sockets(Mutex<Vec<Client>>);

impl Sockets {
    /// Runs `request` on an idle socket, or on a new socket if none is idle.
    fn with<T>(&self, request: impl Fn(&mut Client) -> Result<T>) -> Result<T> {
        loop {
            let idle = lock(&self.0).pop();
            let is_new = idle.is_none();
            let mut client = idle.map_or_else(Client::open, Ok)?;
            let outcome = request(&mut client);
            if !is_new && matches!(&outcome, Err(error) if error.is(Error::NO_MODULE)) {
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

    /// Reads the ports again. Returns whether they differ in anything that can change an answer.
    pub fn refresh_ports(&self) -> Result<bool> {
        let ports: Arc<[Port]> = match self.sockets.with(Client::ports) {
            Err(error) if error.is(Error::NO_MODULE) => Arc::default(),
            other => other?.into(),
        };
        let relevant = |port: &Port| Port {
            sm_lid: 0,
            subscription: 0,
            qos: None,
            sa_silent: false,
            ..port.clone()
        };
        let before = std::mem::replace(&mut *lock(&self.ports), ports.clone());
        Ok(!before.iter().map(relevant).eq(ports.iter().map(relevant)))
    }

    /// Asks only the cache, which never blocks. A miss is EAGAIN.
    pub fn look_up(&self, query: &Query) -> Result<Resolution> {
        let query = Query {
            freshness: Freshness::CacheOnly,
            ..query.clone()
        };
        self.sockets.with(|client| client.resolve(&query))
    }

    /// Has the kernel resolve a query, on a thread of the blocking pool. A miss blocks, and
    /// meanwhile the kernel may send this daemon a question that the main thread has to answer. The
    /// caller holds a permit of `Shares::waits`, which bounds the number of such threads.
    pub async fn resolve(&self, query: Query) -> Result<Resolution> {
        let sockets = self.sockets.clone();
        let resolve = move || sockets.with(|client| client.resolve(&query));
        let outcome = tokio::task::spawn_blocking(resolve).await;
        outcome.map_err(|error| Error::new(Errno::EIO, error.to_string()))?
    }

    /// Applies the settings, and logs those that the module refuses. A setting that an earlier call
    /// applied, and that the file no longer names, returns to its default.
    pub fn apply(&self, settings: &Settings) -> Result<()> {
        let in_force = self.sockets.with(Client::settings)?;
        let wanted = settings.wanted.iter();
        let mut changes: Vec<_> = wanted.map(|line| (line.setting, line.value)).collect();
        let mut named: Vec<_> = changes.iter().map(|(setting, _)| *setting).collect();
        let (kept, dropped): (Vec<_>, Vec<_>) = lock(&self.applied)
            .drain(..)
            .filter(|setting| !named.contains(setting))
            .partition(|setting| settings.left_out.contains(setting));
        changes.extend(dropped.iter().map(|&setting| (setting, setting.initial)));
        named.extend(kept);
        *lock(&self.applied) = named;

        changes.retain(|(setting, value)| {
            let mut in_force = in_force.iter();
            !in_force
                .any(|current| current.name == setting.name && current.value == u64::from(*value))
        });
        // In the module's list `port` comes before `echo`, so in this order the echo service never
        // listens on the old port number.
        changes.sort_by_key(|(setting, _)| setting.index);
        let mut refusals = settings.refusals.0.clone();
        refusals.extend(self.set_all(changes)?);
        refusals.iter().for_each(|refusal| log::error!("{refusal}"));
        *lock(&self.refusals) = refusals;
        Ok(())
    }

    /// Returns why the module has refused some of the changes, if it has.
    fn set_all(&self, mut changes: Vec<(&Setting, u32)>) -> Result<Vec<String>> {
        // The module takes one change at a time, and refuses a value that crosses the other setting
        // of its pair. So refused changes are retried for as long as a round makes any progress.
        loop {
            let (mut refused, mut refusals) = (Vec::new(), Vec::new());
            for &(setting, value) in &changes {
                let name = setting.name;
                match self.sockets.with(|client| client.set(name, value.into())) {
                    Ok(()) => log::info!("set {name} to {value}"),
                    Err(error) if error.is(Error::NO_MODULE) => return Err(error),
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
