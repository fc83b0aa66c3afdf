// SPDX-License-Identifier: GPL-2.0

//! The daemon's state, and its life from start through reloads to stop.

use std::sync::{Arc, Mutex};

use anyhow::Context;
use ferry_netlink::Error;
use tokio::{
    runtime,
    signal::unix::{signal, Signal, SignalKind},
    sync::{watch, Notify},
    task,
};

use crate::{
    acm::counters::Counters,
    fair::{self, Shares},
    kernel::Kernel,
    late_files, link,
    listeners::{self, SocketFiles},
    lock, logging,
    provider::dns,
    server::{self, Server},
    setup::{Setup, Sources},
    stats::{Stat, Stats},
    systemd,
};

/// Enough that those which wait in the kernel or for DNS leave some for files.
const THREADS_MAX: usize = 2 * fair::WAITS.total() + dns::RESERVED_LOOKUPS + 32;

/// Shared by all tasks, which run on one thread: between two awaits nothing changes.
pub struct Daemon {
    pub setups: watch::Sender<Arc<Setup>>,
    /// A provider has read a file that had been missing.
    pub file_read: Notify,
    pub kernel: Kernel,
    pub shares: Shares,
    pub acm_counters: Mutex<Counters>,
    pub stats: Stats,
    pub reload_error: Mutex<Option<String>>,
}

impl Daemon {
    pub fn setup(&self) -> Arc<Setup> {
        self.setups.borrow().clone()
    }
}

/// Runs until SIGTERM or SIGINT.
pub fn run(sources: Sources) -> anyhow::Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(THREADS_MAX)
        .build()?;
    let outcome = runtime.block_on(serve(sources));
    // Threads may still wait in the kernel or for a name server.
    runtime.shutdown_background();
    outcome
}

async fn serve(sources: Sources) -> anyhow::Result<()> {
    let inherited = systemd::inherit().context("cannot use the sockets from systemd")?;
    // Caught from here on, since a SIGHUP during a long start must not kill.
    let hangups = signal(SignalKind::hangup())?;

    let kernel = Kernel::default();
    kernel.refresh_ports()?;
    let setup = Setup::load(&sources, &kernel.ports())?;
    log::set_max_level(setup.log_level);

    let mut terminations = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    listeners::ensure_no_tcp_ibacm(&sources.socket_dir)?;
    let (listeners, _files) = match inherited.listeners.is_empty() {
        true => listeners::bind(&sources.socket_dir, setup.serve_librdmacm).await?,
        false => (inherited.listeners, SocketFiles::default()),
    };

    let daemon = Arc::new(Daemon {
        setups: watch::Sender::new(Arc::new(setup)),
        file_read: Notify::new(),
        kernel,
        shares: Shares::new(server::claim_descriptors()?),
        acm_counters: Mutex::default(),
        stats: Stats::default(),
        reload_error: Mutex::default(),
    });
    let mut server = Server::new(daemon.clone());
    inherited
        .clients
        .into_iter()
        .for_each(|client| server.admit(client));
    // A task of its own, since clients' last requests still need the resolver.
    let mut link = tokio::spawn(link::run(daemon.clone()));
    let outcome = tokio::select! {
        error = &mut link => Err(error?),
        () = server.run(listeners) => Ok(()),
        () = reload_on(hangups, &daemon, &sources) => Ok(()),
        () = late_files::run(&daemon) => Ok(()),
        _ = terminations.recv() => Ok(()),
        _ = interrupts.recv() => Ok(()),
    };

    systemd::stopping();
    systemd::store_clients(&server.stop().await);
    outcome
}

async fn reload_on(mut hangups: Signal, daemon: &Daemon, sources: &Sources) {
    while hangups.recv().await.is_some() {
        systemd::reloading();
        let outcome = reload(daemon, sources.clone()).await;
        *lock(&daemon.reload_error) = outcome
            .as_ref()
            .err()
            .and_then(|error| error.to_string().lines().next().map(Into::into));
        match outcome {
            Ok(()) => daemon.stats.count(Stat::Reloads),
            Err(error) => {
                daemon.stats.count(Stat::FailedReloads);
                logging::report(&error);
                log::error!("the reload failed; the old data stays in force");
                systemd::ready("Resolving with the old data: the reload failed");
            }
        }
    }
}

async fn reload(daemon: &Daemon, sources: Sources) -> anyhow::Result<()> {
    let ports = daemon.kernel.ports();
    let setup = task::spawn_blocking(move || Setup::load(&sources, &ports)).await??;
    match daemon.kernel.apply(&setup.settings) {
        // They are applied when the module is loaded.
        Err(error) if error.errno() == Error::NO_MODULE => {}
        other => other?,
    }
    log::set_max_level(setup.log_level);
    daemon.setups.send_replace(Arc::new(setup));
    Ok(())
}
