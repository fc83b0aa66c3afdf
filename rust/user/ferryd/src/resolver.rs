// SPDX-License-Identifier: GPL-2.0

//! The daemon as the kernel's resolver.
//!
//! One task attaches to the module, reads its questions and events, and keeps the preloaded paths
//! and earlier answers true as the ports change. It starts over after a reload, after the loss of a
//! netlink message, and when the module is loaded again.

mod answer_table;
mod answerer;
pub mod events;
mod polls;
mod preload;
mod socket;

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use anyhow::Context;
use ferry_netlink::{Client, Errno, Error, Event, Result, Topic};
use tokio::{io::unix::AsyncFd, task::JoinSet};

use self::{
    answerer::Answerer, events::AffectedPorts, polls::Polls, preload::Preloads,
    socket::ResolverSocket,
};
use crate::{daemon::Daemon, port_id::PortId, stats::Stat, systemd};

/// Serves each load of the module in turn. Returns only on an error that the daemon cannot survive.
pub async fn run(daemon: Arc<Daemon>) -> anyhow::Error {
    loop {
        let Err(error) = serve_module(&daemon).await;
        let is_unload = |error: &Error| error.is(Error::NO_MODULE);
        if !error.downcast_ref().is_some_and(is_unload) {
            return error;
        }
        if let Err(error) = await_module(&daemon).await {
            return error.into();
        }
    }
}

/// Registers a duplicate of the socket's descriptor with tokio, to learn when it is readable.
#[expect(
    deprecated,
    reason = "it is unsound only for a descriptor that it does not own"
)]
fn readiness(client: &Client) -> Result<AsyncFd<OwnedFd>> {
    Ok(AsyncFd::new(client.as_fd().try_clone_to_owned()?)?)
}

/// Returns when the module is loaded.
async fn await_module(daemon: &Daemon) -> Result<()> {
    let mut notifications = Client::open_module_watch()?;
    let notifications_ready = readiness(&notifications)?;
    let mut setups = daemon.setups.subscribe();
    daemon.kernel.refresh_ports()?;
    log::warn!("waiting for the rdma_ferry module to be loaded");
    while Client::open().is_err_and(|error| error.is(Error::NO_MODULE)) {
        systemd::ready("Waiting for the rdma_ferry module");
        tokio::select! {
            _ = setups.changed() => log::info!("reloaded"),
            readable = notifications_ready.readable() => {
                readable?.clear_ready();
                while !matches!(notifications.try_notification(), Ok(None)) {}
            }
        }
    }
    Ok(())
}

/// The resolver's state for one load of the module. [`serve_module`] owns it, on the main thread.
/// Dropping it aborts its tasks and so detaches from the module.
struct Resolver {
    daemon: Arc<Daemon>,
    socket: Arc<ResolverSocket>,
    /// The topics that the socket is attached for; empty if it has to attach again.
    topics: Vec<Topic>,
    answerer: Arc<Answerer>,
    /// A task for each question that is being answered.
    answering: JoinSet<()>,
    /// The task that revalidates earlier answers, if one runs. Replacing the set aborts it.
    revalidating: JoinSet<()>,
    preloads: Preloads,
    polls: Polls,
    /// The lines to log once the preloads have ended and the polls have caught up.
    pending_log: Vec<&'static str>,
}

async fn serve_module(daemon: &Arc<Daemon>) -> anyhow::Result<std::convert::Infallible> {
    // Events have their own socket, so that a storm of them loses no question.
    let mut events = Client::open()?;
    events.watch_module()?;
    events.subscribe()?;
    let events_ready = readiness(&events)?;
    let client = Client::open()?;
    let questions_ready = readiness(&client)?;
    let mut setups = daemon.setups.subscribe();

    let socket = Arc::new(ResolverSocket::new(client));
    let mut resolver = Resolver {
        daemon: daemon.clone(),
        answerer: Arc::new(Answerer::new(daemon.clone(), socket.clone())),
        socket,
        topics: Vec::new(),
        answering: JoinSet::new(),
        revalidating: JoinSet::new(),
        preloads: Preloads::default(),
        polls: Polls::default(),
        pending_log: vec!["ready"],
    };
    daemon.kernel.refresh_ports()?;
    resolver.synchronise()?;
    daemon.kernel.apply(&daemon.setup().settings)?;

    loop {
        tokio::select! {
            readable = events_ready.readable() => readable?.clear_ready(),
            readable = questions_ready.readable() => readable?.clear_ready(),
            () = resolver.socket.has_work.notified() => {}
            _ = setups.changed() => {
                resolver.pending_log.push("reloaded");
                resolver.synchronise()?;
            }
            () = daemon.data_changed.notified() => {
                resolver.revalidate_answers();
                resolver.update_preloads(&AffectedPorts::default());
            }
            Some(_) = resolver.answering.join_next() => continue,
            Some(()) = resolver.preloads.join_next() => {}
        }
        // Read the events first: a question may be about a port that an event announces.
        resolver.read_events(&mut events)?;
        resolver.read_questions()?;
        if resolver.preloads.is_idle()
            && resolver.polls.have_caught_up()
            && !resolver.pending_log.is_empty()
        {
            for line in resolver.pending_log.drain(..) {
                log::info!("{line}");
            }
            systemd::ready("Resolving");
        }
    }
}

impl Resolver {
    /// Withdraws all earlier answers and paths, attaching first if need be, and starts the
    /// preloads and the polls.
    fn synchronise(&mut self) -> anyhow::Result<()> {
        let setup = self.daemon.setup();
        let topics = setup.topics();
        self.preloads = Preloads::default();
        self.answerer.forget();
        let outcome = if self.topics == topics {
            self.socket.call(Client::withdraw_all)
        } else {
            self.socket.call(|client| client.attach(&topics))
        };
        match outcome {
            // The socket has overrun. `read_questions` will empty it and call this again.
            Err(error) if error.is(Errno::ENOBUFS) => return Ok(()),
            Err(error) if error.is(Errno::EBUSY) => {
                anyhow::bail!("another resolver is attached to the module")
            }
            other => other.context("cannot attach to the module")?,
        }
        self.topics = topics;
        self.polls.start(&self.daemon, &self.socket);
        self.update_preloads(&AffectedPorts::default());
        Ok(())
    }

    fn update_preloads(&mut self, affected: &AffectedPorts) {
        self.preloads.update(&self.daemon, &self.socket, affected);
    }

    fn revalidate_answers(&mut self) {
        self.revalidating = JoinSet::new();
        self.revalidating.spawn(self.answerer.clone().revalidate());
    }

    fn read_events(&mut self, event_socket: &mut Client) -> anyhow::Result<()> {
        let mut events = Vec::new();
        loop {
            match event_socket.try_notification() {
                Ok(None) => break,
                Ok(Some(message)) if message.is_module_change() => {
                    return Err(Error::no_module().into())
                }
                Ok(Some(message)) => events.extend(Event::decode(&message)?),
                Err(error) if error.is(Errno::ENOBUFS) => {
                    // The lost message may have said that the module is gone. If so, this fails.
                    self.socket.call(Client::has_resolver)?;
                    events.push(events::unknown());
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(self.handle_events(&events)?)
    }

    fn handle_events(&mut self, events: &[Event]) -> Result<()> {
        let before = self.daemon.kernel.ports();
        let is_local = events.iter().any(events::is_local);
        if is_local && self.daemon.kernel.refresh_ports()? {
            log::debug!("the ports have changed");
            self.revalidate_answers();
        }
        let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
        let affected = AffectedPorts::of(events, &before, &ports);
        for port in affected.subnets.iter().filter_map(|id| id.find(&ports)) {
            let providers = setup.providers.iter();
            providers.for_each(|configured| configured.provider.subnet_changed(port));
            self.daemon.proxy.forget(PortId::of(port));
        }
        self.daemon.collectors.handle_events(events);
        if is_local {
            self.polls.wake();
            self.update_preloads(&affected);
        }
        Ok(())
    }

    fn read_questions(&mut self) -> anyhow::Result<()> {
        while let Some(question) = self.socket.next_question()? {
            self.daemon.stats.count(Stat::Questions);
            self.answering.spawn(self.answerer.clone().answer(question));
        }
        // Attach again only after the socket has been emptied: until then, a socket that has
        // overrun drops replies too.
        if self.socket.take_overrun() {
            log::warn!("messages from the kernel were lost; attaching again");
            self.daemon.stats.count(Stat::Overruns);
            self.topics.clear();
            self.synchronise()?;
        }
        Ok(())
    }
}
