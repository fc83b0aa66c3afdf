// SPDX-License-Identifier: GPL-2.0

//! Answering the RDMA core's own queries, so that stock ULPs use the cache.
//!
//! Before ib_sa asks the SA for a path, it offers the query to whoever listens to the netlink group
//! RDMA_NL_LS, which is meant for ibacm. ib_sa has no hook for a module, so the responder listens
//! there with a socket of the kernel's own. ib_addr offers its queries for GIDs in the same way.
//!
//! Every request for a path gets a reply, since silence would cost ib_sa two seconds. A request
//! that is *handed back* goes to the SA as it would without Ferry, so no failure here can fail a
//! ULP's query.

use crate::{
    bindings,
    os::{
        net::NetId,
        socket::NetlinkSocket,
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work, Workqueue, WorkqueueOwner},
    },
    path::{
        pending::QueryHandle,
        query::{Answer, AsyncQuery, CompactDest, Freshness, OwnedQuery, Query},
        service::Service,
    },
    proto::path::{
        key::{Hints, Key, Kind, Scope},
        ls::{LsReply, LsRequest, PathQuery},
    },
    rdma::{Gid, Transport},
    stats,
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// How long a request waits for the SA before it is handed back. The fetch goes on, and fills the
/// cache.
const MISS_TIMEOUT_MS: u64 = 400;
/// How long a request waits if its path is cached: for the SA to turn out to be away, and then for
/// the destination to confirm the path. ib_sa stops waiting for a reply after 2,000 ms.
const CACHED_TIMEOUT_MS: u64 = 1800;
/// The socket holds some ten thousand requests. ib_sa takes any more straight to the SA.
const SOCKET_BYTES: i32 = 16 << 20;
/// The new requests that one run reads before it replies to those that wait.
const BATCH: usize = 64;
/// How long to wait before trying again a reply for which there was no memory.
const RETRY_MS: u64 = 10;

/// A request of the RDMA core's that has not been replied to.
struct Unanswered {
    sequence: u32,
    /// A request for a path has to be handed back on failure. One for a GID has no such reply.
    needs_reply: bool,
    deadline: u64,
    /// `None` if only the reply that hands the request back remains to be sent.
    query: Option<QueryHandle>,
}

struct ResponderState {
    socket: NetlinkSocket,
    unanswered: KVVec<Unanswered>,
}

/// The responder's work item, on the workqueue `ferry_responder`. New requests and answers wake it.
#[pin_data]
struct Server {
    paths: Arc<Service>,
    /// `None` before the start and after the stop.
    #[pin]
    state: Mutex<Option<ResponderState>>,
    #[pin]
    work: Work<Self>,
}

/// Sends an answer, or hands the request back. The stock ULP's callback runs within this call.
/// Returns false if the reply has to be tried again.
fn reply(socket: &NetlinkSocket, sequence: u32, answer: Option<Answer>) -> bool {
    use stats::{STOCK_ANSWERED, STOCK_HANDED_BACK};
    let (reply, counter) = match answer {
        Some(Answer::Path(path)) => (LsReply::path(sequence, &path.record.pack()), STOCK_ANSWERED),
        Some(Answer::Gid(gid)) => (LsReply::address(sequence, &gid), STOCK_ANSWERED),
        _ => (LsReply::hand_back(sequence), STOCK_HANDED_BACK),
    };
    let sent = socket.send(reply.as_bytes());
    sent.inspect(|()| counter.inc()).is_ok()
}

impl Server {
    /// `None` if the cache cannot express the request, which then only the SA can answer.
    fn query_for(&self, request: &PathQuery<'_>) -> Option<Query> {
        let view = self.paths.view();
        let port = view.ports().find(|port| {
            port.transport == Transport::InfiniBand
                && port.number == u32::from(request.port)
                && port.state.gids.contains(&request.sgid)
                && port.device.name().as_bytes() == request.device
        })?;
        if request.dgid.is_multicast() || request.hints.qos_class > Some(Hints::QOS_CLASS_MAX) {
            return None;
        }
        Some(Query {
            device: Some(port.device.id()),
            port: port.number,
            sgid: request.sgid,
            pkey: request.pkey,
            hints: request.hints,
            reversible: request.reversible,
            freshness: Freshness::Stock,
            ..Query::new(CompactDest::Gid(request.dgid), port.net)
        })
    }

    /// Submits the query for a path, and returns it with its deadline. `None` hands the request
    /// back.
    #[inline(never)] // Its large frame must be gone before a reply runs the ULP's callback.
    fn submit_path(self: &Arc<Self>, request: &PathQuery<'_>) -> Option<(QueryHandle, u64)> {
        let query = self.query_for(request)?;
        // A stock ULP's lookup never succeeds, but it counts the hit or the miss, and finds any
        // error.
        if self.paths.lookup(&query).err() != Some(EAGAIN) {
            return None;
        }
        let timeout_ms = if self.paths.has_cached_path(&query) {
            CACHED_TIMEOUT_MS
        } else {
            MISS_TIMEOUT_MS
        };
        // ib_sa's timer is running already, and submitting may sleep for memory.
        let deadline = now_ms() + timeout_ms;
        let query = AsyncQuery::Path(OwnedQuery::of_stock_ulp(query));
        let handle = self.paths.submit(query, 0, Some(self.clone()), GFP_KERNEL);
        Some((handle.ok()?, deadline))
    }

    /// Asks the initial namespace's resolver, and nobody else, for the GID of an IP address.
    #[inline(never)] // Its large frame must be gone before a reply runs the ULP's callback.
    fn submit_address(self: &Arc<Self>, address: Gid) -> Option<QueryHandle> {
        let scope = Scope {
            net: NetId::initial().0,
            ..Scope::default()
        };
        let query = AsyncQuery::Key(Key::scoped(Kind::Mapping, address, Gid::ZERO, scope));
        let handle = self.paths.submit(query, 0, Some(self.clone()), GFP_KERNEL);
        handle.ok()
    }

    /// Starts on a request, and returns it unless it is finished.
    fn handle_request(
        self: &Arc<Self>,
        socket: &NetlinkSocket,
        sequence: u32,
        request: LsRequest<'_>,
    ) -> Option<Unanswered> {
        let submitted = match &request {
            LsRequest::Path(path) => self.submit_path(path),
            LsRequest::Address(address) => {
                Some((self.submit_address((*address).into())?, u64::MAX))
            }
            LsRequest::Unsupported => None,
        };
        let (query, deadline) = match submitted {
            Some((query, deadline)) => (Some(query), deadline),
            None if reply(socket, sequence, None) => return None,
            None => (None, 0),
        };
        Some(Unanswered {
            sequence,
            needs_reply: !matches!(request, LsRequest::Address(_)),
            deadline,
            query,
        })
    }

    /// Reads one batch of requests. Returns whether there may be more.
    fn receive(self: &Arc<Self>, state: &mut ResponderState) -> bool {
        let ResponderState { socket, unanswered } = state;
        let mut buffer = [0; 256];
        for _ in 0..BATCH {
            let Some(message) = socket.receive(&mut buffer) else {
                return false;
            };
            let Some((sequence, request)) = LsRequest::parse(message) else {
                continue;
            };
            if let Some(request) = self.handle_request(socket, sequence, request) {
                let needs_reply = request.needs_reply;
                if unanswered.push(request, GFP_KERNEL).is_err() && needs_reply {
                    reply(socket, sequence, None);
                }
            }
        }
        true
    }
}

impl ResponderState {
    /// Replies to the requests that have their answers, and hands back those that are due by `now`.
    fn send_replies(&mut self, now: u64) {
        self.unanswered.retain(|request| {
            let answer = request.query.as_ref().and_then(QueryHandle::take_answer);
            if answer.is_none() && request.deadline > now {
                return true;
            }
            request.query = None;
            request.deadline = 0;
            let answer = answer.and_then(Result::ok);
            (request.needs_reply || answer.is_some())
                && !reply(&self.socket, request.sequence, answer)
        });
    }
}

impl Task for Server {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let _no_io = NoIo::enter();
        let Some(state) = &mut *this.state.lock() else {
            return;
        };
        if this.receive(state) {
            this.kick();
        }
        state.send_replies(now_ms());
        let deadlines = state.unanswered.iter().map(|request| request.deadline);
        if let Some(deadline) = deadlines.min() {
            this.kick_in(deadline.saturating_sub(now_ms()).max(RETRY_MS));
        }
    }
}

/// Listens to RDMA_NL_LS until it is dropped. The module has one, unless `responder` is off.
pub(crate) struct Responder {
    server: Arc<Server>,
    _workqueue: WorkqueueOwner,
}

impl Responder {
    pub(crate) fn start(paths: &Arc<Service>) -> Result<Self> {
        let (owner, workqueue) = Workqueue::per_cpu(c"ferry_responder")?;
        let init = pin_init!(Server {
            paths: paths.clone(),
            state <- new_mutex!(None),
            work <- new_work!(&workqueue),
        });
        let this = Self {
            server: Arc::pin_init(init, GFP_KERNEL)?,
            _workqueue: owner,
        };
        let socket = NetlinkSocket::new(bindings::NETLINK_RDMA, SOCKET_BYTES, this.server.clone())?;
        // Under the lock, so that a run for the first request finds the socket.
        let mut state = this.server.state.lock();
        socket.set_groups(1 << (bindings::RDMA_NL_GROUP_LS - 1))?;
        *state = Some(ResponderState {
            socket,
            unanswered: KVVec::new(),
        });
        drop(state);
        stats::STOCK_RESPONDER.add(1);
        Ok(this)
    }
}

impl Drop for Responder {
    /// Hands back every request that is left, so that none waits out ib_sa's timeout.
    fn drop(&mut self) {
        /// Rounds of replies, in case memory is short.
        const TRIES: usize = 3;
        let state = self.server.state.lock().take();
        self.server.work.stop();
        if let Some(mut state) = state {
            // Leaving a group allocates nothing, and so cannot fail.
            let _ = state.socket.set_groups(0);
            while self.server.receive(&mut state) {}
            (0..TRIES).for_each(|_| state.send_replies(u64::MAX));
        }
    }
}
