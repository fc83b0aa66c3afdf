// SPDX-License-Identifier: GPL-2.0

//! Clients' connections. Each is a task, so that none waits for another.

use std::{io, sync::Arc, time::Duration};

use ferry_netlink::{
    daemon::{Request, Status},
    Errno, Error,
};
use nix::sys::resource::{getrlimit, setrlimit, Resource};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{mpsc, watch},
    task::{self, JoinSet},
    time::{sleep, timeout},
};

use crate::{
    acm::{service, wire::Message},
    caller::{Caller, Patience},
    daemon::Daemon,
    listeners::Door,
    lock,
    peer::Peer,
    stats::Stat,
};

/// A client may be idle for ever, but not in the middle of a message.
const TRANSFER_TIME_MAX: Duration = Duration::from_secs(10);
/// How long requests in progress get to finish when the daemon stops.
const STOP_TIME_MAX: Duration = Duration::from_secs(3);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const JSON_BYTES_MAX: u64 = 4096;
const CONNECTIONS_MAX: u64 = 65536;
/// Kept from clients, for netlink sockets, providers and files.
const RESERVED_DESCRIPTORS: u64 = 512;

pub struct Server {
    daemon: Arc<Daemon>,
    /// Each ends with its connection, if the daemon stopped between two requests.
    connections: JoinSet<Option<UnixStream>>,
    capacity: usize,
    stopping: watch::Sender<bool>,
}

impl Server {
    pub fn new(daemon: Arc<Daemon>) -> nix::Result<Self> {
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limit = hard.min(CONNECTIONS_MAX + RESERVED_DESCRIPTORS);
        setrlimit(Resource::RLIMIT_NOFILE, limit, hard)?;
        let capacity = (limit - RESERVED_DESCRIPTORS.min(limit / 2)) as usize;
        Ok(Self {
            daemon,
            connections: JoinSet::new(),
            capacity,
            stopping: watch::Sender::new(false),
        })
    }

    /// Accepts clients until it is dropped.
    pub async fn run(&mut self, listeners: Vec<UnixListener>) {
        let (sender, mut accepted) = mpsc::channel(1);
        let mut acceptors = JoinSet::new();
        for listener in listeners {
            acceptors.spawn(accept(listener, sender.clone()));
        }
        loop {
            tokio::select! {
                Some(stream) = accepted.recv() => self.admit(stream),
                Some(_) = self.connections.join_next() => {}
            }
        }
    }

    pub fn admit(&mut self, stream: UnixStream) {
        self.daemon.stats.count(Stat::Connections);
        let door = stream
            .local_addr()
            .ok()
            .and_then(|address| Door::at(address.as_pathname()?));
        match Peer::of(&stream) {
            Ok(peer) if self.connections.len() < self.capacity => {
                let caller = Caller::new(self.daemon.clone(), peer);
                let door = door.unwrap_or(Door::IbAcme);
                self.connections
                    .spawn(serve(caller, door, stream, self.stopping.subscribe()));
            }
            _ => self.daemon.stats.count(Stat::Refused),
        }
    }

    /// Lets requests in progress finish, and returns the connections that are left.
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

async fn accept(listener: UnixListener, server: mpsc::Sender<UnixStream>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(server.send(stream).await),
            Err(error) => {
                log::warn!("cannot accept a client: {error}");
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn serve(
    caller: Caller,
    door: Door,
    mut stream: UnixStream,
    stopping: watch::Receiver<bool>,
) -> Option<UnixStream> {
    let Ok(_counted) = caller.share.connections.try_acquire() else {
        caller.daemon.stats.count(Stat::Refused);
        return None;
    };
    let outcome = match door {
        Door::Ferry => serve_ferry(&caller, &mut stream).await.map(|()| false),
        Door::IbAcme | Door::Librdmacm => serve_acm(&caller, door, &mut stream, stopping).await,
    };
    let outcome = outcome.inspect_err(|error| log::debug!("user {}: {error}", caller.peer.uid));
    outcome.unwrap_or(false).then_some(stream)
}

/// Returns whether the client is still there, which means that the daemon is stopping.
async fn serve_acm(
    caller: &Caller,
    door: Door,
    stream: &mut UnixStream,
    mut stopping: watch::Receiver<bool>,
) -> io::Result<bool> {
    loop {
        let mut first = [0];
        let length = tokio::select! {
            biased;
            _ = stopping.wait_for(|&stopping| stopping) => return Ok(true),
            length = stream.read(&mut first) => length?,
        };
        if length == 0 {
            return Ok(false);
        }
        let mut whole = first.as_slice().chain(&mut *stream);
        let message = timeout(TRANSFER_TIME_MAX, Message::read(&mut whole)).await??;
        caller.daemon.stats.count(Stat::Requests);
        // One write, since a client takes its reply in one read.
        let reply = service::reply(caller, door, &message).await.encode();
        timeout(TRANSFER_TIME_MAX, stream.write_all(&reply)).await??;
        // A client that sends without a pause gets one request in each round.
        task::yield_now().await;
    }
}

async fn serve_ferry(caller: &Caller, stream: &mut UnixStream) -> io::Result<()> {
    let mut line = Vec::new();
    let mut reader = BufReader::new((&mut *stream).take(JSON_BYTES_MAX));
    timeout(TRANSFER_TIME_MAX, reader.read_until(b'\n', &mut line)).await??;
    caller.daemon.stats.count(Stat::Requests);
    let mut reply = match serde_json::from_slice(&line) {
        Ok(Request::Resolve(query)) => {
            let resolution = match caller.resolve(query.clone(), Patience::Wait).await {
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
    Status {
        reload_error: lock(&daemon.reload_error).clone(),
        provider_errors: daemon
            .setup()
            .providers
            .iter()
            .filter_map(|it| it.last_error())
            .chain(daemon.kernel.refusals())
            .collect(),
        counters: daemon.stats.counters(),
    }
}
