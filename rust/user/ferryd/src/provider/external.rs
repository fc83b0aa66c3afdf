// SPDX-License-Identifier: GPL-2.0

//! The provider that asks another program, which speaks ibacm's client protocol on a unix socket.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{bail, Context as _};
use ferry_netlink::{
    nonzero, partition, Answer, Destination, PathRecord, Port, Query, Selection, Target, Topic,
};
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::Semaphore, time::sleep};

use super::{LoadContext, LookupFuture, LookupRequest, Provider};
use crate::{
    acm::message::{self, AcmAddress, AcmMessage, AcmStatus, Resolve},
    formats::Problems,
    listeners::ClientKind,
    shares::{LookupPermit, Waiter},
};

/// How many connections may be open for questions that have no waiter. A program that has stopped
/// answering must not use up the daemon's descriptors.
const RESERVED_CONNECTIONS: usize = 32;
const CONNECT_RETRY: Duration = Duration::from_millis(10);

/// An `external` provider. It keeps no connection between questions.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct External {
    socket: PathBuf,
    #[serde(default = "all_topics")]
    topics: Vec<Topic>,
    #[serde(skip, default = "reserve")]
    reserve: Arc<Semaphore>,
}

fn all_topics() -> Vec<Topic> {
    Topic::ALL.into()
}

fn reserve() -> Arc<Semaphore> {
    Semaphore::new(RESERVED_CONNECTIONS).into()
}

impl External {
    /// Connects, and retries while the listener's backlog is full: other clients may have filled
    /// it. There is no way to poll for room in a backlog.
    async fn connect(&self) -> io::Result<UnixStream> {
        loop {
            match UnixStream::connect(&self.socket).await {
                Err(error) if error.kind() == ErrorKind::WouldBlock => sleep(CONNECT_RETRY).await,
                outcome => return outcome,
            }
        }
    }

    /// Each question has its own connection: the protocol's clients do not match
    /// replies to requests, so its servers need not keep them in order.
    async fn ask(
        &self,
        question: &Resolve,
        waiter: Option<&Waiter>,
    ) -> anyhow::Result<Vec<PathRecord>> {
        let _permit = LookupPermit::take(waiter, &self.reserve).await?;
        let mut stream = self.connect().await?;
        stream.write_all(&question.to_message().encode()).await?;
        let reply = AcmMessage::read(&mut stream).await?;
        match reply.paths() {
            Ok(records) => Ok(records),
            Err(status @ (AcmStatus::NoMemory | AcmStatus::NotConnected | AcmStatus::TimedOut)) => {
                bail!("it answered {status:?}")
            }
            Err(_) => Ok(Vec::new()),
        }
    }
}

impl Provider for External {
    fn load(&mut self, context: &LoadContext) -> Result<(), Problems> {
        self.socket = context.path(&self.socket);
        let real = |directory: &Path| fs::canonicalize(Path::new(".").join(directory)).ok();
        let directory = self.socket.parent().and_then(real);
        if ClientKind::of_socket(&self.socket).is_some()
            && directory.is_some()
            && directory == real(context.socket_dir)
        {
            let cause = format!("{} is ferryd's own socket", self.socket.display());
            return Err(context.position.problem(cause));
        }
        Ok(())
    }

    fn topics(&self) -> &[Topic] {
        &self.topics
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        Box::pin(async move {
            let Some(question) = question(&request.query) else {
                return Ok(None);
            };
            let records = self.ask(&question, request.waiter).await;
            let records = records.with_context(|| self.socket.display().to_string())?;
            Ok(answer(request, records))
        })
    }
}

/// The ACM request for a query; `None` if the protocol cannot carry the query.
fn question(query: &Query) -> Option<Resolve> {
    let hints = query.hints;
    let mut path = PathRecord {
        sgid: query.sgid.unwrap_or_default(),
        pkey: hints.pkey.unwrap_or(0),
        service_id: hints.service_id.unwrap_or(0),
        qos_class: hints.qos_class.unwrap_or(0),
        traffic_class: hints.traffic_class.unwrap_or(0),
        ..PathRecord::default()
    };
    let destination = match &query.destination {
        Destination::Name(name) if name.len() > message::NAME_BYTES_MAX => return None,
        Destination::Name(name) => Some(AcmAddress::Name(name.clone())),
        Destination::Address(address) => Some(AcmAddress::Ip(*address)),
        Destination::Gid(dgid) => {
            path.dgid = *dgid;
            path.reversible = true;
            None
        }
        Destination::Lid(_) => return None,
    };
    Some(Resolve {
        destination,
        path: nonzero(path),
        ..Resolve::default()
    })
}

/// Turns the records of a reply into an answer for the kernel.
fn answer(request: &LookupRequest, mut records: Vec<PathRecord>) -> Option<Answer> {
    let first = *records.first()?;
    match request.query.destination {
        Destination::Gid(_) => return Some(Target::Record(first).into()),
        // An answer has one P_Key.
        Destination::Name(_) => {
            records.retain(|record| partition(record.pkey) == partition(first.pkey))
        }
        _ => records.truncate(1),
    }
    // An answer also has only one port. If the records start at several, the kernel chooses.
    let sources: Vec<_> = records.iter().map(|record| record.sgid).collect();
    let has_all = |port: &&&Port| sources.iter().all(|sgid| port.gids.contains(sgid));
    let port = request.ports.iter().find(has_all);
    Some(Answer {
        from: port.map_or_else(Selection::default, |&port| port.into()),
        pkey: Some(first.pkey).filter(|&pkey| pkey != 0),
        ..Answer::of(records.iter().map(|record| Target::Gid(record.dgid)))?
    })
}
