// SPDX-License-Identifier: GPL-2.0

//! Being the kernel's resolver: attaching, answering, preloading, and starting
//! over when the files, the ports or the module change, or a message is lost.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::{
        atomic::{AtomicBool, Ordering},
        Arc, Mutex,
    },
};

use anyhow::Context;
use ferry_netlink::{
    event::Event,
    port::Port,
    resolver::{Answer, Question, Topic, PUSH_RECORDS_MAX},
    uapi::*,
    Client, Errno, Error, Result,
};
use log::Level;
use tokio::{
    io::unix::AsyncFd,
    sync::Notify,
    task::{self, JoinSet},
};

use crate::{
    daemon::Daemon,
    fair::{Account, Sponsor},
    lock,
    logging::{self, Throttle},
    setup::Setup,
    stats::Stat,
    steering, systemd,
};

/// The notices that a port has joined or left the fabric.
const PORT_TRAPS: [u32; 2] = [64, 65];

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

/// The attached socket, shared by the tasks that answer and preload.
struct Channel {
    client: Mutex<Client>,
    /// A request sets aside the questions that came before its reply.
    has_work: Notify,
    overrun: AtomicBool,
}

impl Channel {
    fn call<T>(&self, request: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        self.has_work.notify_one();
        request(&mut lock(&self.client)).inspect_err(|error| {
            self.overrun
                .fetch_or(error.errno() == Errno::ENOBUFS, Ordering::Relaxed);
        })
    }
}

struct Link {
    daemon: Arc<Daemon>,
    channel: Arc<Channel>,
    /// What the socket is attached for; empty if it has to attach again.
    topics: Vec<Topic>,
    answering: JoinSet<()>,
    /// At most one task, which dropping the set ends.
    preloading: JoinSet<()>,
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

    let mut link = Link {
        daemon: daemon.clone(),
        channel: Arc::new(Channel {
            client: client.into(),
            has_work: Notify::new(),
            overrun: false.into(),
        }),
        topics: Vec::new(),
        answering: JoinSet::new(),
        preloading: JoinSet::new(),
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
            Some(_) = link.answering.join_next() => continue,
            Some(_) = link.preloading.join_next() => {
                link.news.drain(..).for_each(|news| log::info!("{news}"));
                systemd::ready("Resolving");
            }
        }
        // Events first: a question may be about a port that one announces.
        link.read_events(&mut events)?;
        link.read_questions()?;
    }
}

impl Link {
    /// Takes back all that was said before, and preloads what is true now.
    fn synchronise(&mut self) -> anyhow::Result<()> {
        let setup = self.daemon.setup();
        let topics = setup.topics();
        self.preloading = JoinSet::new();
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
        self.preloading
            .spawn(preload(self.daemon.clone(), self.channel.clone(), setup));
        Ok(())
    }

    fn read_events(&mut self, events: &mut Client) -> anyhow::Result<()> {
        let (mut here, mut elsewhere) = (false, false);
        loop {
            let message = match events.try_notification() {
                Ok(None) => break,
                Ok(Some(message)) if message.is_module_change() => {
                    return Err(Error::no_module().into())
                }
                Ok(Some(message)) => message,
                Err(error) if error.errno() == Errno::ENOBUFS => {
                    // The lost message may have told that the module is gone.
                    self.channel.call(Client::has_resolver)?;
                    here = true;
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            let Some(event) = Event::decode(&message)? else {
                continue;
            };
            match event.kind {
                FERRY_EVENT_PORT_ADDED..=FERRY_EVENT_REREGISTER => here = true,
                FERRY_EVENT_NOTICE => {
                    elsewhere |= event.trap.is_some_and(|it| PORT_TRAPS.contains(&it))
                }
                _ => {}
            }
        }

        if here || elsewhere {
            self.daemon
                .setup()
                .providers
                .iter()
                .for_each(|it| it.provider.fabric_changed());
        }
        if here && self.daemon.kernel.refresh_ports()? {
            log::debug!("the ports have changed");
            self.synchronise()?;
        }
        Ok(())
    }

    fn read_questions(&mut self) -> anyhow::Result<()> {
        loop {
            let message = lock(&self.channel.client).try_notification();
            match message {
                Ok(None) => break,
                Ok(Some(message)) => {
                    if let Some(question) = Question::decode(&message)? {
                        self.daemon.stats.count(Stat::Questions);
                        self.answering.spawn(answer(
                            self.daemon.clone(),
                            self.channel.clone(),
                            question,
                        ));
                    }
                }
                Err(error) if error.errno() == Errno::ENOBUFS => {
                    self.channel.overrun.store(true, Ordering::Relaxed);
                }
                Err(error) => return Err(error.into()),
            }
        }
        // Only now: until it has been emptied, a socket that overran drops replies too.
        if self.channel.overrun.swap(false, Ordering::Relaxed) {
            log::warn!("messages from the kernel were lost; attaching again");
            self.daemon.stats.count(Stat::Overruns);
            self.topics.clear();
            self.synchronise()?;
        }
        Ok(())
    }
}

async fn answer(daemon: Arc<Daemon>, channel: Arc<Channel>, Question { id, query }: Question) {
    static REFUSALS: Throttle = Throttle::new(10);
    let sponsor = daemon.shares.sponsors.find(&query.destination);
    let account = sponsor.as_ref().map_or(Account::ROOT, Sponsor::account);
    let answer = loop {
        let setup = daemon.setup();
        let answer = steering::answer(
            &setup.providers,
            &daemon.kernel.ports(),
            &query,
            sponsor.as_ref(),
        )
        .await;
        // An answer from before a reload would outlive the reload's withdrawal.
        if Arc::ptr_eq(&setup, &daemon.setup()) {
            break answer;
        }
    };
    logging::debug_for(account, format_args!("{}: {answer:?}", query.destination));
    let targets = answer.iter().flat_map(Answer::targets);
    daemon.shares.sponsors.pass_on(&query.destination, targets);
    let answer = answer.map_err(|error| error.errno());
    daemon.stats.add(Stat::Answers, answer.is_ok().into());
    match channel.call(|client| client.answer(id, &answer)) {
        Err(error) if error.errno() == Errno::ENOENT => daemon.stats.count(Stat::Late),
        Err(error) if error.errno() == Errno::EINVAL => {
            REFUSALS.log(
                Level::Warn,
                format_args!(
                    "the kernel refused the answer for {}: {error}",
                    query.destination
                ),
            );
            // Spares the asker the wait for the deadline, if the question still stands.
            channel
                .call(|client| client.answer(id, &Err(Errno::EINVAL)))
                .ok();
        }
        Err(error) => log::debug!("cannot answer for {}: {error}", query.destination),
        Ok(()) => {}
    }
}

async fn preload(daemon: Arc<Daemon>, channel: Arc<Channel>, setup: Arc<Setup>) {
    let ports = daemon.kernel.ports();
    // A push replaces earlier ones, so the first provider goes last.
    for (index, assignment) in setup.providers.iter().enumerate().rev() {
        let suits =
            |port: &&Port| port.active && port.is_infiniband() && assignment.scope.covers(port);
        for port in ports.iter().filter(suits) {
            if let Err(error) = preload_port(&daemon, &channel, &setup, index, port).await {
                log::warn!("cannot preload {port}: {error:#}");
            }
        }
    }
}

async fn preload_port(
    daemon: &Daemon,
    channel: &Channel,
    setup: &Arc<Setup>,
    provider: usize,
    port: &Port,
) -> anyhow::Result<()> {
    let (shared, copy) = (setup.clone(), port.clone());
    let reading = task::spawn_blocking(move || {
        let assignment = &shared.providers[provider];
        assignment.provider.preload(&copy, assignment.scope.pkey)
    });
    let Some(preload) = reading.await?? else {
        return Ok(());
    };

    let lifetime = setup.providers[provider].lifetime;
    let mut taken = 0;
    for records in preload.records.chunks(PUSH_RECORDS_MAX) {
        let age = preload.written.elapsed().unwrap_or_default();
        match channel.call(|client| client.push(port, records, age, lifetime)) {
            Err(error) if error.errno() == Errno::ESTALE => {
                anyhow::bail!(
                    "the fabric has changed since the paths were written, so the SA will be asked"
                )
            }
            count => taken += u64::from(count?),
        }
        task::yield_now().await;
    }
    daemon.stats.add(Stat::Preloaded, taken);
    log::info!(
        "preloaded {taken} of {} paths from {port}",
        preload.records.len()
    );
    Ok(())
}
