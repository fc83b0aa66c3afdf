// SPDX-License-Identifier: GPL-2.0

//! Answering the RDMA core's own questions, so that stock ULPs use the cache.
//!
//! Every path request gets a reply, since silence would cost ib_sa two seconds. One that is handed
//! back goes to the SA as it would without Ferry, so no failure here can fail a query.

use crate::{
    bindings,
    os::{
        net::Net,
        socket::NetlinkSocket,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
    path::{self, Answer, Asked, Dest, Errand, Freshness, Query, Question, Subject},
    proto::path::ls::{PathQuery, Reply, Request},
    rdma::Wire,
    stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// How long a request waits for the SA. Ferry's own query goes on, and fills the cache.
const PATIENCE_MS: u64 = 400;
/// How long it waits if a path is cached: for the SA to turn out to be away, and then for the
/// destination to confirm the path. ib_sa stops waiting for a reply after 2,000 ms.
const CACHED_PATIENCE_MS: u64 = 1800;
/// Holds some ten thousand requests. ib_sa takes any more straight to the SA.
const QUEUE_BYTES: i32 = 16 << 20;
/// Requests after which the waiting ones get their turn.
const BUDGET: usize = 64;
/// How long to wait for the memory that a reply takes.
const RETRY_MS: u64 = 10;

struct Pending {
    sequence: u32,
    /// Whether it is for a path, and not for an address.
    needs_reply: bool,
    deadline: u64,
    asked: Option<Asked>,
}

#[pin_data]
struct Server {
    paths: Arc<path::Service>,
    #[pin]
    state: Mutex<Option<(NetlinkSocket, KVVec<Pending>)>>,
    #[pin]
    work: Work<Self>,
}

/// Replies, in which the ULP's callback runs. Returns false if that has to be tried again.
fn reply(socket: &NetlinkSocket, sequence: u32, answer: Option<Answer>) -> bool {
    let (reply, counter) = match answer {
        Some(Answer::Path(path)) => (
            Reply::path(sequence, &path.record.pack()),
            stats::STOCK_ANSWERED,
        ),
        Some(Answer::Gid(gid)) => (Reply::address(sequence, &gid), stats::STOCK_ANSWERED),
        _ => (Reply::hand_back(sequence), stats::STOCK_HANDED_BACK),
    };
    socket
        .send(reply.as_bytes())
        .inspect(|()| counter.inc())
        .is_ok()
}

impl Server {
    /// `None` if only the SA can answer it.
    fn query(&self, asked: &PathQuery<'_>) -> Option<Query> {
        let view = self.paths.view();
        let port = view.ports().find(|port| {
            port.wire == Wire::InfiniBand
                && port.number == u32::from(asked.port)
                && port.state.gids.contains(&asked.sgid)
                && port.device.name().as_bytes() == asked.device
        })?;
        let is_odd =
            asked.dgid.is_multicast() || asked.hints.qos_class > Some(path::Hints::QOS_CLASS_MAX);
        (!is_odd).then(|| Query {
            device: Some(port.device.id()),
            port: port.number,
            sgid: asked.sgid,
            pkey: asked.pkey,
            hints: asked.hints,
            reversible: asked.reversible,
            freshness: Freshness::Stock,
            ..Query::new(Subject::Gid(asked.dgid), port.home)
        })
    }

    #[inline(never)]
    fn ask(self: &Arc<Self>, query: Query, dest: Dest) -> Option<Asked> {
        let mut question = Question::new(dest, Net::initial());
        question.query = query;
        self.paths
            .submit(Errand::Path(question), 0, Some(self.clone()), GFP_KERNEL)
            .ok()
    }

    /// Returns the request if it has to wait.
    fn serve(
        self: &Arc<Self>,
        socket: &NetlinkSocket,
        sequence: u32,
        request: Request<'_>,
    ) -> Option<Pending> {
        let (mut asked, mut deadline) = (None, u64::MAX);
        match &request {
            Request::Path(wanted) => {
                let is_open = |query: &Query| self.paths.lookup(query).err() == Some(EAGAIN);
                if let Some(query) = self.query(wanted).filter(is_open) {
                    deadline = now_ms()
                        + match self.paths.has_candidate(&query) {
                            true => CACHED_PATIENCE_MS,
                            false => PATIENCE_MS,
                        };
                    asked = self.ask(query, Dest::Gid(wanted.dgid));
                }
            }
            Request::Address(address) => {
                asked = Some(
                    self.paths
                        .map_address((*address).into(), self.clone())
                        .ok()?,
                )
            }
            Request::Unsupported => {}
        }
        let needs_reply = !matches!(request, Request::Address(_));
        (asked.is_some() || !reply(socket, sequence, None)).then(|| Pending {
            sequence,
            needs_reply,
            deadline: if asked.is_some() { deadline } else { 0 },
            asked,
        })
    }

    /// Takes some requests. Returns whether there may be more.
    fn receive(self: &Arc<Self>, socket: &NetlinkSocket, pending: &mut KVVec<Pending>) -> bool {
        let mut buffer = [0; 256];
        for _ in 0..BUDGET {
            let Some(message) = socket.receive(&mut buffer) else {
                return false;
            };
            let Some((sequence, request)) = Request::parse(message) else {
                continue;
            };
            if let Some(waiting) = self.serve(socket, sequence, request) {
                let needs_reply = waiting.needs_reply;
                if pending.push(waiting, GFP_KERNEL).is_err() && needs_reply {
                    reply(socket, sequence, None);
                }
            }
        }
        true
    }

    /// Replies to those that have their answer, or whose deadline is before `now`.
    fn finish(socket: &NetlinkSocket, pending: &mut KVVec<Pending>, now: u64) {
        pending.retain(|request| {
            let answer = request.asked.as_ref().and_then(Asked::take_answer);
            if answer.is_none() && request.deadline > now {
                return true;
            }
            (request.asked, request.deadline) = (None, 0);
            let answer = answer.and_then(Result::ok);
            (request.needs_reply || answer.is_some()) && !reply(socket, request.sequence, answer)
        });
    }
}

impl Task for Server {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let Some((socket, pending)) = &mut *this.state.lock() else {
            return;
        };
        if this.receive(socket, pending) {
            this.kick();
        }
        Self::finish(socket, pending, now_ms());
        if let Some(deadline) = pending.iter().map(|request| request.deadline).min() {
            this.kick_in(deadline.saturating_sub(now_ms()).max(RETRY_MS));
        }
    }
}

/// Listens to RDMA_NL_LS until it is dropped.
pub(crate) struct Responder {
    server: Arc<Server>,
    _queue: WorkqueueOwner,
}

impl Responder {
    pub(crate) fn start(paths: &Arc<path::Service>) -> Result<Self> {
        let (owner, queue) = Workqueue::urgent(c"ferry_responder")?;
        let init = pin_init!(Server {
            paths: paths.clone(),
            state <- new_mutex!(None),
            work <- new_work!(&queue),
        });
        let this = Self {
            server: Arc::pin_init(init, GFP_KERNEL)?,
            _queue: owner,
        };
        let socket = NetlinkSocket::new(bindings::NETLINK_RDMA, QUEUE_BYTES, this.server.clone())?;
        let mut state = this.server.state.lock();
        socket.set_groups(1 << (bindings::RDMA_NL_GROUP_LS - 1))?;
        *state = Some((socket, KVVec::new()));
        drop(state);
        stats::STOCK_RESPONDER.add(1);
        Ok(this)
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        /// Rounds of replies, in case memory is short.
        const TRIES: usize = 3;
        let state = self.server.state.lock().take();
        self.server.work.stop();
        if let Some((socket, mut pending)) = state {
            // Leaving a group allocates nothing.
            let _ = socket.set_groups(0);
            while self.server.receive(&socket, &mut pending) {}
            (0..TRIES).for_each(|_| Server::finish(&socket, &mut pending, u64::MAX));
        }
    }
}
