// SPDX-License-Identifier: GPL-2.0

//! `ferry ping`: a channel to an echo service, for as long as a socket pings it.

use super::{
    echo::{self, OwnClient},
    paths, peers, Control, WAIT_MAX_MS,
};
use crate::{
    bindings as c,
    msg::{Channel, Handler, Incoming, Target},
    os::{genetlink::Request, net::NetId, random, wait},
    proto::msg::INLINE_MAX,
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{Arc, ArcBorrow, SpinLock},
    time::{Instant, Monotonic},
};

const TIMEOUT_MS: u32 = 10_000;
const SIZE: u32 = 64;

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

struct Catcher(Shared);

impl Handler for Catcher {
    fn connected(&mut self, _: ArcBorrow<'_, Channel>) {
        update(&self.0, |progress| progress.is_connected = true);
    }

    fn receive(&mut self, _: ArcBorrow<'_, Channel>, _: &Incoming, data: &[u8]) -> Result {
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
    target: Target,
    channel: Arc<Channel>,
    progress: Shared,
    _client: OwnClient,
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

    /// Returns the nanoseconds of one round trip.
    fn ping(&self, size: usize, timeout_ms: u32) -> Result<u64> {
        /// The channel knows better than a timeout here why it has not connected.
        const MARGIN_MS: u32 = 1000;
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
    ];
    let reason = reasons.into_iter().find(|(known, _)| *known == error);
    reason.map_or_else(
        || paths::explain(request, error),
        |(_, reason)| request.refuse(error, reason),
    )
}

impl Control {
    /// The last to drop it waits for its channel to close.
    pub(super) fn take_pinger(&self, socket: (NetId, u32)) -> Option<Arc<Pinger>> {
        let mut clients = self.clients.lock();
        let pingers = &mut (*clients).as_mut()?.pingers;
        pingers
            .remove(pingers.iter().position(|it| it.socket == socket)?)
            .ok()
    }

    fn pinger(
        &self,
        request: &Request<'_>,
        target: Target,
        timeout_ms: u32,
    ) -> Result<Arc<Pinger>> {
        let socket = (request.net.id(), request.port_id());
        let pinger = match self.take_pinger(socket) {
            Some(pinger) if pinger.target == target => pinger,
            other => {
                // Unloading could no longer reach a thread that waits on it.
                other.inspect(|other| other.interrupt());
                let own = OwnClient::new(&self.messages, b"ferry.ping", &request.net)?;
                let progress = Arc::pin_init(new_spinlock!(Progress::default()), GFP_KERNEL)?;
                let catcher = KBox::new(Catcher(progress.clone()), GFP_KERNEL)?;
                let pinger = Pinger {
                    socket,
                    channel: own
                        .client
                        .connect(&target, echo::config()?, timeout_ms, catcher)?,
                    target,
                    progress,
                    _client: own,
                };
                Arc::new(pinger, GFP_KERNEL)?
            }
        };
        (*self.clients.lock())
            .as_mut()
            .ok_or(ENODEV)?
            .pingers
            .push(pinger.clone(), GFP_KERNEL)?;
        Ok(pinger)
    }

    pub(crate) fn ping(&self, request: &Request<'_>) -> Result {
        let dest = request.dest([
            c::FERRY_A_PEER_NAME,
            c::FERRY_A_PEER_ADDRESS,
            c::FERRY_A_PEER_GID,
        ])?;
        let target = Target {
            dest: dest
                .ok_or_else(|| request.refuse(EINVAL, c"give a name, an address or a GID"))?,
            port: request.get(c::FERRY_A_PEER_PORT_NUMBER).unwrap_or(0),
            pkey: request.get(c::FERRY_A_PEER_PKEY).unwrap_or(0),
            traffic_class: request.get(c::FERRY_A_PEER_TRAFFIC_CLASS).unwrap_or(0),
        };
        let size = request.get(c::FERRY_A_PEER_SIZE).unwrap_or(SIZE) as usize;
        if size > INLINE_MAX {
            return Err(request.refuse(EMSGSIZE, c"a ping has at most 4096 bytes"));
        }
        let timeout_ms = Some(request.timeout_ms(c::FERRY_A_PEER_TIMEOUT_MS)).filter(|&ms| ms != 0);
        let timeout_ms = timeout_ms.unwrap_or(TIMEOUT_MS).min(WAIT_MAX_MS / 2);
        let pinger = self.pinger(request, target, timeout_ms)?;
        let round_trip = pinger.ping(size, timeout_ms).map_err(|error| {
            // A late answer must not pass for the next.
            self.take_pinger(pinger.socket);
            explain(request, error, request.has(c::FERRY_A_PEER_NAME))
        })?;
        let session = pinger.channel.session().ok_or(ENOTCONN)?;
        request.reply(|message| {
            message.put(c::FERRY_A_PEER_ROUND_TRIP_NS, &round_trip)?;
            peers::put_session(message, &session)
        })
    }
}
