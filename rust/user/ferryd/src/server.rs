// SPDX-License-Identifier: GPL-2.0

//! Accepting and serving clients. Each connection has a task, so that no client waits for another.

mod preloaded;

use std::{future::poll_fn, io, sync::Arc, task::Poll, time::Duration};

use ferry_netlink::{
    daemon::{Request, Status},
    Errno, Error,
};
use nix::sys::{
    resource::{getrlimit, setrlimit, Resource},
    socket::{setsockopt, sockopt},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::watch,
    task::{self, JoinSet},
    time::{sleep, timeout},
};

use crate::{
    acm::{message::AcmMessage, service},
    caller::{Caller, OnMiss},
    credentials::Credentials,
    daemon::Daemon,
    dispatch::ConfiguredProvider,
    listeners::ClientKind,
    lock,
    logging::Throttle,
    shares::{self, Account, Permit},
    stats::Stat,
};

/// A client may be idle for ever, but not in the middle of a message.
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(10);
/// How long requests in progress get to finish when the daemon stops.
const STOP_TIME_MAX: Duration = Duration::from_secs(3);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const JSON_BYTES_MAX: u64 = 4096;
/// The descriptors that connections may not use. Each waiting query has a netlink socket, and may
/// have a lookup with two more descriptors. The rest are for the providers' reserves and for files.
const RESERVED_DESCRIPTORS: u64 = 2048;
/// Enough for any ACM reply. With the default size, a client that never reads would pin 200 KiB.
const SEND_BUFFER_BYTES: usize = 2048;

static ACCEPT_FAILURES: Throttle = Throttle::new(1);
static REFUSALS: Throttle = Throttle::new(1);

/// Raises the limit on descriptors, and returns how many connections it allows.
pub fn claim_descriptors() -> nix::Result<usize> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = hard.min(shares::CONNECTIONS_MAX as u64 + RESERVED_DESCRIPTORS);
    setrlimit(Resource::RLIMIT_NOFILE, limit, hard)?;
    Ok((limit - RESERVED_DESCRIPTORS.min(limit / 2)) as usize)
}

/// The clients' connections. The main task owns the only instance.
pub struct Server {
    daemon: Arc<Daemon>,
    /// The task of each connection. It returns its stream if the daemon stops between two requests,
    /// so that systemd can keep the stream for the next daemon.
    connections: JoinSet<Option<UnixStream>>,
    stopping: watch::Sender<bool>,
}

impl Server {
    pub fn new(daemon: Arc<Daemon>) -> Self {
        Self {
            daemon,
            connections: JoinSet::new(),
            stopping: watch::Sender::new(false),
        }
    }

    /// Accepts clients until the future is dropped.
    pub async fn run(&mut self, mut listeners: Vec<UnixListener>) {
        loop {
            tokio::select! {
                accepted = accept(&mut listeners) => match accepted {
                    Ok(stream) => self.admit(stream),
                    Err(error) => {
                        ACCEPT_FAILURES.warn(format_args!("cannot accept a client: {error}"));
                        sleep(ACCEPT_RETRY).await;
                    }
                },
                Some(_) = self.connections.join_next() => {}
            }
        }
    }

    /// Starts a task for a connection, or closes it if the user has too many. It does as little as
    /// it can, since all users share a listener's backlog.
    pub fn admit(&mut self, stream: UnixStream) {
        let daemon = &self.daemon;
        daemon.stats.count(Stat::Connections);
        let Ok(uid) = stream.peer_cred().map(|credentials| credentials.uid()) else {
            return daemon.stats.count(Stat::Refused);
        };
        let account = daemon.setup().account(uid);
        let Some(permit) = daemon.shares.connections.try_acquire(account) else {
            REFUSALS.warn(format_args!(
                "user {uid} is refused: it has its share of connections"
            ));
            return daemon.stats.count(Stat::Refused);
        };
        let stopping = self.stopping.subscribe();
        self.connections
            .spawn(serve(daemon.clone(), permit, stream, stopping));
    }

    /// Lets requests in progress finish, and returns the connections that are still open.
    pub async fn stop(mut self) -> Vec<UnixStream> {
        self.stopping.send_replace(true);
        let mut idle = Vec::new();
        let finishing = async {
            while let Some(ended) = self.connections.join_next().await {
                idle.extend(ended.ok().flatten());
            }
        };
        timeout(STOP_TIME_MAX, finishing).await.ok();
        idle
    }
}

/// Polls the listeners round robin, so that a flood at one does not starve the others.
async fn accept(listeners: &mut [UnixListener]) -> io::Result<UnixStream> {
    poll_fn(|context| {
        for _ in 0..listeners.len() {
            listeners.rotate_left(1);
            if let Poll::Ready(accepted) = listeners[0].poll_accept(context) {
                return Poll::Ready(accepted.map(|(stream, _)| stream));
            }
        }
        Poll::Pending
    })
    .await
}

/// Waits until the account may use the main thread for one request. The permit is held over one
/// round of the scheduler, in which the kernel's questions and all other sockets are served.
async fn await_turn(daemon: &Daemon, account: Account) {
    let _turn = daemon.shares.turns.acquire(account).await;
    task::yield_now().await;
}

/// The task of one connection. Returns the stream if it is to be handed to the next daemon.
async fn serve(
    daemon: Arc<Daemon>,
    connection: Permit,
    mut stream: UnixStream,
    stopping: watch::Receiver<bool>,
) -> Option<UnixStream> {
    let account = connection.account();
    await_turn(&daemon, account).await;
    let credentials = Credentials::of(&stream, |group| daemon.setup().policy.names_group(group));
    let resized = setsockopt(&stream, sockopt::SndBuf, &SEND_BUFFER_BYTES);
    let (Ok(credentials), Ok(())) = (credentials, resized) else {
        daemon.stats.count(Stat::Refused);
        return None;
    };
    let caller = Caller {
        daemon,
        credentials: Arc::new(credentials),
        account,
    };
    let address = stream.local_addr().ok();
    let client_kind = address.and_then(|address| ClientKind::of_socket(address.as_pathname()?));
    // The futures of requests are boxed, so that an idle connection does not hold their memory.
    let outcome = match client_kind.unwrap_or(ClientKind::IbAcme) {
        ClientKind::Ferry => Box::pin(serve_ferry(&caller, &mut stream, stopping))
            .await
            .map(|()| false),
        client_kind => serve_acm(&caller, client_kind, &mut stream, stopping).await,
    };
    let outcome = outcome.inspect_err(|error| caller.debug(format_args!("{error}")));
    outcome.unwrap_or(false).then_some(stream)
}

/// Serves ACM requests until the client closes (false) or the daemon stops (true).
async fn serve_acm(
    caller: &Caller,
    client_kind: ClientKind,
    stream: &mut UnixStream,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<bool> {
    loop {
        // Wait for one byte with no timeout. The rest of the message then has a deadline.
        let mut first = [0];
        let length = tokio::select! {
            biased;
            _ = stopping.wait_for(|&stopping| stopping) => return Ok(true),
            length = stream.read(&mut first) => length?,
        };
        if length == 0 {
            return Ok(false);
        }
        Box::pin(serve_acm_request(caller, client_kind, stream, first)).await?;
    }
}

async fn serve_acm_request(
    caller: &Caller,
    client_kind: ClientKind,
    stream: &mut UnixStream,
    first: [u8; 1],
) -> io::Result<()> {
    let mut whole = first.as_slice().chain(&mut *stream);
    let message = timeout(TRANSFER_TIME_MAX, AcmMessage::read(&mut whole)).await??;
    await_turn(&caller.daemon, caller.account).await;
    caller.daemon.stats.count(Stat::Requests);
    // One write, since a client takes its reply in one read.
    let reply = service::reply(caller, client_kind, &message).await.encode();
    timeout(TRANSFER_TIME_MAX, stream.write_all(&reply)).await?
}

/// Serves a `ferry` command, or a program under `ferry run`. The first byte tells which.
async fn serve_ferry(
    caller: &Caller,
    stream: &mut UnixStream,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<()> {
    match timeout(TRANSFER_TIME_MAX, stream.read_u8()).await?? {
        preloaded::NAME => preloaded::serve_name(caller, stream).await,
        preloaded::SA => tokio::select! {
            _ = stopping.wait_for(|&stopping| stopping) => Ok(()),
            served = preloaded::serve_sa(caller, stream) => served,
        },
        first => serve_json(caller, stream, [first]).await,
    }
}

/// Serves the one request of a `ferry` command.
async fn serve_json(caller: &Caller, stream: &mut UnixStream, first: [u8; 1]) -> io::Result<()> {
    let mut line = Vec::new();
    let whole = first.as_slice().chain(&mut *stream);
    let mut reader = BufReader::with_capacity(512, whole.take(JSON_BYTES_MAX));
    timeout(TRANSFER_TIME_MAX, reader.read_until(b'\n', &mut line)).await??;
    await_turn(&caller.daemon, caller.account).await;
    caller.daemon.stats.count(Stat::Requests);
    let mut reply = match serde_json::from_slice(&line) {
        Ok(Request::Resolve(query)) => {
            let resolution = match caller.resolve(query.clone(), OnMiss::Wait).await {
                Ok(served) => Ok(served.resolution),
                Err(error) => Err(caller.explain(&query, error).await),
            };
            serde_json::to_vec(&resolution)?
        }
        Ok(Request::Status) => serde_json::to_vec(&Ok::<_, Error>(status(&caller.daemon)))?,
        Err(error) => {
            let cause = format!("ferryd does not understand the request: {error}");
            serde_json::to_vec(&Err::<(), _>(Error::new(Errno::EINVAL, cause)))?
        }
    };
    reply.push(b'\n');
    timeout(TRANSFER_TIME_MAX, stream.write_all(&reply)).await?
}

fn status(daemon: &Daemon) -> Status {
    let setup = daemon.setup();
    let errors = setup.providers.iter().flat_map(ConfiguredProvider::errors);
    Status {
        reload_error: lock(&daemon.reload_error).clone(),
        provider_errors: errors
            .chain(daemon.kernel.refusals())
            .chain(daemon.collectors.errors())
            .collect(),
        counters: daemon.stats.counters(),
    }
}
