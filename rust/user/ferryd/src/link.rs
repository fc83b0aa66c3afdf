// SPDX-License-Identifier: GPL-2.0

//! Being the kernel's resolver: attaching, following the ports, and starting over
//! when the configuration or the module changes, or a message is lost.

mod answers;
mod channel;
mod events;
mod given;
mod preload;

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use anyhow::Context;
use ferry_netlink::{event::Event, resolver::Topic, Client, Errno, Error, Result};
use tokio::{io::unix::AsyncFd, task::JoinSet};

use self::{answers::Answers, channel::Channel, events::Impact, preload::Preloads};
use crate::{daemon::Daemon, stats::Stat, systemd};

/// Serves each load of the module in turn. Returns only if it cannot.
pub async fn run(daemon: Arc<Daemon>) -> anyhow::Error {
    loop {
        let Err(error) = serve_module(&daemon).await;
        if !error
            .downcast_ref()
            .is_some_and(|error: &Error| error.errno() == Error::NO_MODULE)
        {
            return error;
        }
        if let Err(error) = await_module(&daemon).await {
            return error.into();
        }
    }
}

/// Tells when the socket has something to read.
#[expect(
    deprecated,
    reason = "it is unsound only for a descriptor that it does not own"
)]
fn readiness(client: &Client) -> Result<AsyncFd<OwnedFd>> {
    Ok(AsyncFd::new(client.as_fd().try_clone_to_owned()?)?)
}

async fn await_module(daemon: &Daemon) -> Result<()> {
    let mut watch = Client::open_module_watch()?;
    let watch_ready = readiness(&watch)?;
    let mut setups = daemon.setups.subscribe();
    daemon.kernel.refresh_ports()?;
    log::warn!("waiting for the rdma_ferry module to be loaded");
    while Client::open().is_err_and(|error| error.errno() == Error::NO_MODULE) {
        systemd::ready("Waiting for the rdma_ferry module");
        tokio::select! {
            _ = setups.changed() => log::info!("reloaded"),
            readable = watch_ready.readable() => {
                readable?.clear_ready();
                while !matches!(watch.try_notification(), Ok(None)) {}
            }
        }
    }
    Ok(())
}

struct Link {
    daemon: Arc<Daemon>,
    channel: Arc<Channel>,
    /// What the socket is attached for; empty if it has to attach again.
    topics: Vec<Topic>,
    answers: Arc<Answers>,
    answering: JoinSet<()>,
    /// At most one task, which dropping the set ends.
    reviewing: JoinSet<()>,
    preloads: Preloads,
    /// What to log once the kernel is up to date.
    news: Vec<&'static str>,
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

    let channel = Arc::new(Channel::new(client));
    let mut link = Link {
        daemon: daemon.clone(),
        answers: Arc::new(Answers::new(daemon.clone(), channel.clone())),
        channel,
        topics: Vec::new(),
        answering: JoinSet::new(),
        reviewing: JoinSet::new(),
        preloads: Preloads::default(),
        news: vec!["ready"],
    };
    daemon.kernel.refresh_ports()?;
    link.synchronise()?;
    daemon.kernel.apply(&daemon.setup().settings)?;

    loop {
        tokio::select! {
            readable = events_ready.readable() => readable?.clear_ready(),
            readable = questions_ready.readable() => readable?.clear_ready(),
            () = link.channel.has_work.notified() => {}
            _ = setups.changed() => {
                link.news.push("reloaded");
                link.synchronise()?;
            }
            () = daemon.file_read.notified() => {
                link.review_answers();
                link.update_preloads(&Impact::default());
            }
            Some(_) = link.answering.join_next() => continue,
            Some(()) = link.preloads.join_next() => {}
        }
        // Events first: a question may be about a port that one announces.
        link.read_events(&mut events)?;
        link.read_questions()?;
        if link.preloads.is_idle() && !link.news.is_empty() {
            link.news.drain(..).for_each(|news| log::info!("{news}"));
            systemd::ready("Resolving");
        }
    }
}

impl Link {
    /// Takes back all that was said before, and preloads what is true now.
    fn synchronise(&mut self) -> anyhow::Result<()> {
        let setup = self.daemon.setup();
        let topics = setup.topics();
        self.preloads = Preloads::default();
        self.answers.forget();
        let outcome = match self.topics == topics {
            true => self.channel.call(Client::withdraw_all),
            false => self.channel.call(|client| client.attach(&topics)),
        };
        match outcome {
            // `read_questions` will empty the socket and come here again.
            Err(error) if error.errno() == Errno::ENOBUFS => return Ok(()),
            Err(error) if error.errno() == Errno::EBUSY => {
                anyhow::bail!("another resolver is attached to the module")
            }
            other => other.context("cannot attach to the module")?,
        }
        self.topics = topics;
        self.update_preloads(&Impact::default());
        Ok(())
    }

    fn update_preloads(&mut self, impact: &Impact) {
        self.preloads.update(&self.daemon, &self.channel, impact);
    }

    fn review_answers(&mut self) {
        self.reviewing = JoinSet::new();
        self.reviewing.spawn(self.answers.clone().review());
    }

    fn read_events(&mut self, socket: &mut Client) -> anyhow::Result<()> {
        let mut events = Vec::new();
        loop {
            match socket.try_notification() {
                Ok(None) => break,
                Ok(Some(message)) if message.is_module_change() => {
                    return Err(Error::no_module().into())
                }
                Ok(Some(message)) => events.extend(Event::decode(&message)?),
                Err(error) if error.errno() == Errno::ENOBUFS => {
                    // The lost message may have told that the module is gone.
                    self.channel.call(Client::has_resolver)?;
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
            self.review_answers();
        }
        let (setup, ports) = (self.daemon.setup(), self.daemon.kernel.ports());
        let impact = Impact::of(events, &before, &ports);
        for port in impact.subnets.iter().filter_map(|id| id.find(&ports)) {
            let providers = setup.providers.iter();
            providers.for_each(|it| it.provider.subnet_changed(port));
        }
        if is_local {
            self.update_preloads(&impact);
        }
        Ok(())
    }

    fn read_questions(&mut self) -> anyhow::Result<()> {
        while let Some(question) = self.channel.next_question()? {
            self.daemon.stats.count(Stat::Questions);
            self.answering.spawn(self.answers.clone().answer(question));
        }
        // Only now: until it has been emptied, a socket that overran drops replies too.
        if self.channel.take_overrun() {
            log::warn!("messages from the kernel were lost; attaching again");
            self.daemon.stats.count(Stat::Overruns);
            self.topics.clear();
            self.synchronise()?;
        }
        Ok(())
    }
}
