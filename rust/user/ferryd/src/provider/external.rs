// SPDX-License-Identifier: GPL-2.0

//! Another program, which speaks ibacm's client protocol on a unix socket.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{bail, Context as _};
use ferry_netlink::{
    path::{Destination, Hints, Query, Selection},
    port::{partition, Port},
    resolver::{Answer, Target, Topic},
    PathRecord,
};
use serde::Deserialize;
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::Semaphore, time::sleep};

use super::{Context, Lookup, Provider, Request};
use crate::{
    acm::wire::{self, Address, Message, Resolve, Status},
    fair::{Slot, Sponsor},
    formats::Problems,
    listeners::Door,
};

/// For the questions that no client sponsors. A program that has stopped answering must not use
/// up the daemon's descriptors.
const RESERVED_CONNECTIONS: usize = 32;
const CONNECT_RETRY: Duration = Duration::from_millis(10);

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
    /// A full backlog is other clients' doing, and no reason to fail. The socket cannot be polled
    /// for room in it.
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
        sponsor: Option<&Sponsor>,
    ) -> anyhow::Result<Vec<PathRecord>> {
        let _slot = Slot::take(sponsor, &self.reserve).await?;
        let mut stream = self.connect().await?;
        stream.write_all(&question.to_message().encode()).await?;
        let reply = Message::read(&mut stream).await?;
        match reply.paths() {
            Ok(records) => Ok(records),
            Err(status @ (Status::NoMemory | Status::NotConnected | Status::TimedOut)) => {
                bail!("it answered {status:?}")
            }
            Err(_) => Ok(Vec::new()),
        }
    }
}

impl Provider for External {
    fn load(&mut self, context: &Context) -> Result<(), Problems> {
        self.socket = context.path(&self.socket);
        let real = |directory: &Path| fs::canonicalize(Path::new(".").join(directory)).ok();
        let directory = self.socket.parent().and_then(real);
        if Door::at(&self.socket).is_some()
            && directory.is_some()
            && directory == real(context.socket_dir)
        {
            let socket = self.socket.display();
            return Err(context
                .place
                .problem(format!("{socket} is ferryd's own socket")));
        }
        Ok(())
    }

    fn topics(&self) -> &[Topic] {
        &self.topics
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        Box::pin(async move {
            let Some(question) = question(&request.query) else {
                return Ok(None);
            };
            let records = self
                .ask(&question, request.sponsor)
                .await
                .with_context(|| self.socket.display().to_string())?;
            Ok(answer(request, records))
        })
    }
}

/// `None` for what the protocol cannot carry.
fn question(query: &Query) -> Option<Resolve> {
    let Hints {
        pkey,
        service_id,
        qos_class,
        traffic_class,
    } = query.hints;
    let mut path = PathRecord {
        sgid: query.sgid.unwrap_or_default(),
        pkey: pkey.unwrap_or(0),
        service_id: service_id.unwrap_or(0),
        qos_class: qos_class.unwrap_or(0),
        traffic_class: traffic_class.unwrap_or(0),
        ..PathRecord::default()
    };
    let destination = match &query.destination {
        Destination::Name(name) if name.len() > wire::NAME_BYTES_MAX => return None,
        Destination::Name(name) => Some(Address::Name(name.clone())),
        Destination::Address(address) => Some(Address::Ip(*address)),
        Destination::Gid(dgid) => {
            path = PathRecord {
                dgid: *dgid,
                reversible: true,
                ..path
            };
            None
        }
        Destination::Lid(_) => return None,
    };
    let path = (path != PathRecord::default()).then_some(path);
    Some(Resolve {
        destination,
        path,
        ..Resolve::default()
    })
}

fn answer(request: &Request, mut records: Vec<PathRecord>) -> Option<Answer> {
    let first = *records.first()?;
    match request.query.destination {
        Destination::Gid(_) => return Some(Target::Record(first).into()),
        // An answer has one P_Key.
        Destination::Name(_) => records.retain(|it| partition(it.pkey) == partition(first.pkey)),
        _ => records.truncate(1),
    }
    // It has one port too, so if the records have several the kernel chooses.
    let has_all = |port: &&&Port| records.iter().all(|it| port.gids.contains(&it.sgid));
    let port = request.ports.iter().find(has_all);
    Some(Answer {
        from: port.map_or_else(Selection::default, |&port| port.into()),
        pkey: Some(first.pkey).filter(|&pkey| pkey != 0),
        ..Answer::of(records.iter().map(|it| Target::Gid(it.dgid)))?
    })
}
