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
    acm::counters::AcmCounters,
    collector::Collectors,
    kernel::Kernel,
    listeners::{self, SocketFiles},
    lock, logging, missing_files,
    provider::dns,
    resolver,
    sa::proxy::Proxy,
    server::{self, Server},
    setup::{CommandLine, Setup},
    shares::{self, Shares},
    stats::{Stat, Stats},
    systemd,
};

/// The size of the blocking pool. Each waiting query may hold two threads, one in the kernel and
/// one in DNS. The last 32 are left for reading files.
const THREADS_MAX: usize = 2 * shares::WAITS.total() + dns::RESERVED_LOOKUPS + 32;

/// The state that all tasks share. There is one instance.
///
/// The collector's thread reads the ports and adds to the counters. All else is the main thread's,
/// and so does not change between two awaits of a task. The mutexes are there because
/// `tokio::spawn` needs `Send`, and are never held across an await.
pub struct Daemon {
    /// The configuration in force. A reload sends a new one, which wakes the subscribers.
    pub setups: watch::Sender<Arc<Setup>>,
    /// Notified when a provider has read a file that had been missing, or has new names.
    pub data_changed: Notify,
    pub kernel: Kernel,
    pub proxy: Proxy,
    pub(crate) collectors: Collectors,
    pub shares: Shares,
    pub acm_counters: Mutex<AcmCounters>,
    pub stats: Stats,
    /// The first line of the last reload's error, for `ferry doctor`.
    pub reload_error: Mutex<Option<String>>,
}

impl Daemon {
    pub fn setup(&self) -> Arc<Setup> {
        self.setups.borrow().clone()
    }
}

/// Runs until SIGTERM or SIGINT.
pub fn run(command_line: CommandLine) -> anyhow::Result<()> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(THREADS_MAX)
        .build()?;
    let outcome = runtime.block_on(serve(command_line));
    // Threads may still wait in the kernel or for a name server.
    runtime.shutdown_background();
    outcome
}

async fn serve(command_line: CommandLine) -> anyhow::Result<()> {
    let inherited = systemd::inherit().context("cannot use the sockets from systemd")?;
    // Catch SIGHUP before loading the files, so that a reload during a long start does not kill the
    // daemon.
    let hangups = signal(SignalKind::hangup())?;

    let kernel = Kernel::default();
    kernel.refresh_ports()?;
    let setup = Setup::load(&command_line, &kernel.ports())?;
    log::set_max_level(setup.log_level);

    let mut terminations = signal(SignalKind::terminate())?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    listeners::ensure_no_tcp_ibacm(&command_line.socket_dir)?;
    let (listeners, _files) = if inherited.listeners.is_empty() {
        listeners::bind(&command_line.socket_dir, setup.serve_librdmacm).await?
    } else {
        (inherited.listeners, SocketFiles::default())
    };

    let daemon = Arc::new(Daemon {
        setups: watch::Sender::new(Arc::new(setup)),
        data_changed: Notify::new(),
        proxy: Proxy::default(),
        collectors: Collectors::default(),
        kernel,
        shares: Shares::new(server::claim_descriptors()?),
        acm_counters: Mutex::default(),
        stats: Stats::default(),
        reload_error: Mutex::default(),
    });
    daemon.collectors.configure(&daemon)?;
    let mut server = Server::new(daemon.clone());
    for client in inherited.clients {
        server.admit(client);
    }
    // The resolver has a task of its own, since the clients' last requests still need it after the
    // `select!` has ended.
    let mut resolver = tokio::spawn(resolver::run(daemon.clone()));
    let outcome = tokio::select! {
        error = &mut resolver => Err(error?),
        () = server.run(listeners) => Ok(()),
        () = reload_on(hangups, &daemon, &command_line) => Ok(()),
        () = missing_files::run(&daemon) => Ok(()),
        _ = terminations.recv() => Ok(()),
        _ = interrupts.recv() => Ok(()),
    };

    systemd::stopping();
    systemd::store_clients(&server.stop().await);
    outcome
}

async fn reload_on(mut hangups: Signal, daemon: &Arc<Daemon>, command_line: &CommandLine) {
    while hangups.recv().await.is_some() {
        systemd::reloading();
        let outcome = reload(daemon, command_line.clone()).await;
        let error = outcome.as_ref().err().map(ToString::to_string);
        *lock(&daemon.reload_error) = error.and_then(|text| text.lines().next().map(Into::into));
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

/// Reads all files again. On any failure the old `Setup` stays in force.
async fn reload(daemon: &Arc<Daemon>, command_line: CommandLine) -> anyhow::Result<()> {
    let ports = daemon.kernel.ports();
    let setup = task::spawn_blocking(move || Setup::load(&command_line, &ports)).await??;
    match daemon.kernel.apply(&setup.settings) {
        // The resolver applies the settings when the module is loaded.
        Err(error) if error.is(Error::NO_MODULE) => {}
        other => other?,
    }
    log::set_max_level(setup.log_level);
    daemon.setups.send_replace(Arc::new(setup));
    Ok(daemon.collectors.configure(daemon)?)
}
