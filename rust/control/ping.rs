// SPDX-License-Identifier: GPL-2.0

//! `ferry ping`: a channel to an echo service, for as long as a socket pings it.

use super::{
    echo::{self, OwnClient},
    paths, peers, Control, WAIT_MAX_MS,
};
use crate::{
    bindings as c,
    msg::{excluded, Buffer, Channel, Config, Handler, Incoming, Target},
    os::{genetlink::Request, net::NetId, random, wait},
    proto::msg::INLINE_MAX,
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{
        atomic::{Acquire, Atomic, Release},
        Arc, ArcBorrow, SpinLock,
    },
    time::{Instant, Monotonic},
};

const TIMEOUT_MS: u32 = 10_000;
const SIZE: u32 = 64;
/// A channel knows better than a timeout here why it has not connected.
const MARGIN_MS: u32 = 1000;

#[derive(Default)]
struct Progress {
    is_connected: bool,
    /// Why the channel is of no more use.
    failure: Option<Error>,
    /// The ping that is out.
    expected: KVec<u8>,
    returned: Option<Instant<Monotonic>>,
}

type Shared = Arc<SpinLock<Progress>>;

fn update(shared: &Shared, change: impl FnOnce(&mut Progress)) {
    change(&mut shared.lock());
    wait::wake(&**shared);
}

/// Makes [`Pinger::wait_beside`] look again.
pub(super) struct Bell(Shared);

impl Bell {
    pub(super) fn ring(&self) {
        wait::wake(&*self.0);
    }
}

struct Catcher(Shared);

impl Handler for Catcher {
    fn connected(&mut self, _: ArcBorrow<'_, Channel>) {
        update(&self.0, |progress| progress.is_connected = true);
    }

    fn receive(
        &mut self,
        _: ArcBorrow<'_, Channel>,
        _: &Incoming,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        let now = Instant::now();
        update(&self.0, |progress| match *progress.expected == *data {
            true => progress.returned = Some(now),
            false => progress.failure = Some(EBADMSG),
        });
        Ok(())
    }

    fn disconnected(&mut self, _: ArcBorrow<'_, Channel>, error: Error) {
        update(&self.0, |progress| progress.failure = Some(error));
    }
}

pub(super) struct Pinger {
    socket: (NetId, u32),
    /// A request has it. Another one of the same socket gets its own.
    is_busy: Atomic<bool>,
    target: Target,
    timeout_ms: u32,
    channel: Arc<Channel>,
    progress: Shared,
    own: OwnClient,
}

impl Pinger {
    pub(super) fn interrupt(&self) {
        update(&self.progress, |progress| progress.failure = Some(ENODEV));
    }

    fn wait_for<T>(&self, timeout_ms: u32, result: impl Fn(&Progress) -> Option<T>) -> Result<T> {
        let look = || {
            let progress = self.progress.lock();
            progress
                .failure
                .map(Err)
                .or_else(|| result(&progress).map(Ok))
        };
        wait::at_most_until_killed(&*self.progress, timeout_ms, || look().is_some())?;
        look().unwrap_or(Err(ETIMEDOUT))
    }

    /// Whether a node has answered, but has no echo service. The same errno is also an unknown name.
    fn lacks_service(&self) -> bool {
        let failure = self.progress.lock().failure;
        failure == Some(ENOENT) && self.channel.peer().is_some()
    }

    /// Opens another channel to the same node.
    pub(super) fn connect_beside(
        &self,
        config: Config,
        handler: KBox<dyn Handler>,
    ) -> Result<Arc<Channel>> {
        let client = &self.own.client;
        client.connect(&self.target, config, self.timeout_ms, handler)
    }

    pub(super) fn bell(&self) -> Bell {
        Bell(self.progress.clone())
    }

    /// Waits for the result of work that takes `ms`, unless the pinger fails first.
    pub(super) fn wait_beside<T>(&self, ms: u32, result: impl Fn() -> Option<T>) -> Result<T> {
        self.wait_for(ms + self.timeout_ms, |_| result())
    }

    /// Returns the nanoseconds of one round trip.
    pub(super) fn ping(&self, size: usize) -> Result<u64> {
        let timeout_ms = self.timeout_ms;
        self.wait_for(timeout_ms + MARGIN_MS, |it| it.is_connected.then_some(()))?;
        let (mut data, mut copy, first) = (KVec::new(), KVec::new(), random::u32() as usize);
        (0..size).try_for_each(|index| data.push(first.wrapping_add(index) as u8, GFP_KERNEL))?;
        copy.extend_from_slice(&data, GFP_KERNEL)?;
        update(&self.progress, |it| {
            (it.expected, it.returned) = (copy, None)
        });
        let sent = Instant::now();
        self.channel.as_arc_borrow().send(&data)?;
        let returned = self.wait_for(timeout_ms, |it| it.returned)?;
        Ok((returned - sent).as_nanos().max(0) as u64)
    }
}

fn explain(request: &Request<'_>, error: Error, is_named: bool) -> Error {
    let no_service = match is_named {
        true => c"the name is unknown, or the node there has no echo service: run 'ferry set echo on' on it",
        false => c"the node has no echo service: run 'ferry set echo on' on it",
    };
    let reasons = [
        (
            ECONNREFUSED,
            c"no node listens there: load rdma_ferry and run 'ferry set echo on' on it",
        ),
        (ENOENT, no_service),
        (ETIMEDOUT, c"there was no answer in time"),
        (EBADMSG, c"the answer differs from the ping"),
        (ESHUTDOWN, c"the node has stopped its echo service"),
        (ECONNRESET, c"the node has stopped or restarted"),
        (
            EPERM,
            c"one machine does not admit the other: use 'ferry key load' or 'ferry admit set' on both",
        ),
        (EKEYREJECTED, c"the nodes share no cluster key"),
(EMSGSIZE, c"large packets are lost on the way: check the MTUs of the switches"),
(excluded(), c"the rules for ports at one end exclude the port: see 'ferry port rules' on both"),
        (
            EPROTONOSUPPORT,
            c"the nodes share no version of the protocol",
        ),
    ];
    let reason = reasons.into_iter().find(|(known, _)| *known == error);
    reason.map_or_else(
        || paths::explain(request, error),
        |(_, reason)| request.refuse(error, reason),
    )
}

impl Control {
    /// Requests that have waited at the same time may each have left one.
    pub(super) fn end_pingers(&self, socket: (NetId, u32)) {
        // All are marked first, since a new socket may get the port ID while one is closing.
        let clients = self.clients.lock();
        for pinger in clients.iter().flat_map(|it| &it.pingers) {
            if pinger.socket == socket {
                pinger.is_busy.store(true, Release);
                pinger.interrupt();
            }
        }
        drop(clients);
        let is_marked = |it: &Pinger| it.socket == socket && it.progress.lock().failure.is_some();
        while self.take_pinger(is_marked).is_some() {}
    }

    /// The last to drop it waits for its channel to close.
    fn take_pinger(&self, is_meant: impl Fn(&Pinger) -> bool) -> Option<Arc<Pinger>> {
        let mut clients = self.clients.lock();
        let pingers = &mut (*clients).as_mut()?.pingers;
        pingers
            .remove(pingers.iter().position(|it| is_meant(it))?)
            .ok()
    }

    fn pinger(
        &self,
        request: &Request<'_>,
        target: Target,
        timeout_ms: u32,
    ) -> Result<Arc<Pinger>> {
        let socket = (request.net.id(), request.port_id());
        let pinger = match self.take_pinger(|it| it.socket == socket && !it.is_busy.load(Acquire)) {
            Some(pinger)
                if pinger.target == target
                    && pinger.timeout_ms == timeout_ms
                    && !pinger.lacks_service() =>
            {
                pinger
            }
            other => {
                // One that has only probed keeps its node, and so the session, for its successor.
                let _prober = other.filter(|it| it.lacks_service());
                let own = OwnClient::new(&self.messages, b"ferry.ping", &request.net)?;
                let progress = Arc::pin_init(new_spinlock!(Progress::default()), GFP_KERNEL)?;
                let catcher = KBox::new(Catcher(progress.clone()), GFP_KERNEL)?;
                let pinger = Pinger {
                    socket,
                    is_busy: Atomic::new(false),
                    channel: own
                        .client
                        .connect(&target, echo::config()?, timeout_ms, catcher)?,
                    target,
                    progress,
                    timeout_ms,
                    own,
                };
                Arc::new(pinger, GFP_KERNEL)?
            }
        };
        pinger.is_busy.store(true, Release);
        (*self.clients.lock())
            .as_mut()
            // Nothing would take it away again if the socket had been closed already.
            .filter(|_| !request.is_abandoned())
            .ok_or(ENODEV)?
            .pingers
            .push(pinger.clone(), GFP_KERNEL)?;
        Ok(pinger)
    }

    /// Calls `work` with the socket's pinger for the request's destination, and explains errors.
    pub(super) fn with_pinger<T>(
        &self,
        request: &Request<'_>,
        work: impl FnOnce(&Pinger) -> Result<T>,
    ) -> Result<(T, peers::NodeSession)> {
        let dest = request.dest([
            c::FERRY_A_PEER_NAME,
            c::FERRY_A_PEER_ADDRESS,
            c::FERRY_A_PEER_GID,
        ])?;
        let target = Target {
            dest: dest
                .ok_or_else(|| request.refuse(EINVAL, c"give a name, an address or a GID"))?,
            source: request.get(c::FERRY_A_PEER_SOURCE).unwrap_or_default(),
            port: request.get(c::FERRY_A_PEER_PORT_NUMBER).unwrap_or(0),
            pkey: request.get(c::FERRY_A_PEER_PKEY).unwrap_or(0),
            traffic_class: request.get(c::FERRY_A_PEER_TRAFFIC_CLASS).unwrap_or(0),
        };
        let timeout_ms = Some(request.timeout_ms(c::FERRY_A_PEER_TIMEOUT_MS)).filter(|&ms| ms != 0);
        let timeout_ms = timeout_ms.unwrap_or(TIMEOUT_MS).min(WAIT_MAX_MS / 2);
        let pinger = self.pinger(request, target, timeout_ms)?;
        let result = work(&pinger).map_err(|error| {
            // A late answer must not pass for the next.
            self.take_pinger(|it| core::ptr::eq(it, &*pinger));
            explain(request, error, request.has(c::FERRY_A_PEER_NAME))
        })?;
        pinger.is_busy.store(false, Release);
        let (node, serial) = (&pinger.own.client.node, pinger.channel.session());
        let session = serial.and_then(|it| node.session_from(it));
        let session = session
            .filter(|it| Some(it.serial) == serial)
            .ok_or(ENOTCONN)?;
        Ok((result, (node.clone(), session)))
    }

    pub(crate) fn ping(self: &Arc<Self>, request: &Request<'_>) -> Result {
        self.defer(request, Self::answer_with_round_trip)
    }

    fn answer_with_round_trip(&self, request: &Request<'_>) -> Result {
        let size = request.get(c::FERRY_A_PEER_SIZE).unwrap_or(SIZE) as usize;
        if size > INLINE_MAX {
            return Err(request.refuse(EMSGSIZE, c"a ping has at most 4096 bytes"));
        }
        let (round_trip, session) =
            self.with_pinger(request, |pinger| match pinger.ping(size) {
                Err(_) if request.has(c::FERRY_A_PEER_PROBE) && pinger.lacks_service() => Ok(None),
                result => result.map(Some),
            })?;
        request.reply(|message| {
            message.put_some(c::FERRY_A_PEER_ROUND_TRIP_NS, round_trip)?;
            peers::put_session(self, message, &session)
        })
    }
}
