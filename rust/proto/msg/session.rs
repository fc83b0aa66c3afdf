// SPDX-License-Identifier: GPL-2.0

//! A session: all traffic with one incarnation of one peer, in one class.
//!
//! A session decides which lanes and queues exist, and which channel uses which queue. It never
//! sees a message. The host feeds it events (`handle_*`), and then asks it for dials and other
//! tasks (`poll_*`). Queues do not call their session: each keeps a report of what it has seen,
//! which the session collects.
//!
//! A failover passes through three of these modules:
//!
//! 1. A queue fails, or finds the peer silent at a tick from `timers`. `lanes` stops all queues of
//!    that lane.
//! 2. `routing` moves the lane's channels to other lanes at once, and the channels retransmit.
//! 3. The host destroys the queue pairs. `lanes` then ends their loans, sends `Down` to the peer,
//!    and sets the time at which the lane's ports are dialled again.
//!
//! | module | job |
//! |---|---|
//! | `session` | adds and removes channels |
//! | `table` | stores the channels, and gives them their IDs |
//! | `lanes` | adds, stops and removes lanes and queues |
//! | `routing` | assigns channels to queues, and balances the lanes |
//! | `receive` | handles the chunks that a queue cannot handle alone |
//! | `peer` | tracks the peer's presence and ports, and sends and handles `Goodbye` |
//! | `dial` | decides what to dial, and when |
//! | `addresses` | decides when the host chooses the addresses to announce |
//! | `timers` | runs ticks and probe ticks |

mod addresses;
mod dial;
mod lanes;
mod peer;
mod receive;
mod routing;
mod table;
mod timers;

pub use dial::DialKind;
pub use lanes::LaneStatus;
pub use peer::Presence;
pub use timers::Timeouts;

use self::table::ChannelTable;
use super::channel::{Channel, ChannelHandle, Offer};
use super::hello::QUEUES;
use super::lane::{Lane, QueueId};
use super::pair_table::PairTable;
use super::queue::{QueueHandle, StandaloneChunk, StopReason, CHANNELS_MAX_WITHOUT_QUEUES};
use super::set::{lane_of, LaneSet, LANES_MAX};
use super::{Error, Host, Time, CHANNELS_MAX};

/// A snapshot of a session, for the admin.
#[derive(Clone, Copy, Debug)]
pub struct SessionStatus {
    /// The number of channels, including those that the peer has only offered.
    pub channels: u32,
    /// The number of watches on the peer.
    pub watches: u32,
    /// The number of running lanes.
    pub lanes_up: u32,
    /// The number of lanes that the session has ever had.
    pub lanes_started: u64,
    /// The most lanes that have worked at once, less those that a port rule or the peer drained.
    pub lanes_peak: u32,
    /// Why the latest dial failed. `None` while a lane is running.
    pub error: Option<Error>,
    /// The port number on which the peer has announced that it listens, or 0.
    pub peer_port: u16,
    /// Whether the peer is alive.
    pub presence: Presence,
}

/// Work that may have to wait for memory, and so cannot be done under the session's lock.
pub enum HostTask<C> {
    /// The peer asks for a channel. Call [`Session::answer_offer`].
    Offer(Offer),
    /// The peer has refused this channel with [`Error::Moved`]. The channel has left the session,
    /// and the host has to find it another.
    Misdirected(C),
}

type HostOf<Q> = <<Q as QueueHandle>::Channel as ChannelHandle>::Host;

/// The protocol's half of a session. A node has one for each peer and class.
///
/// The host keeps it under the session's mutex, and so calls it only in process context. Its
/// methods take the locks of queues and channels, but never wait for memory, except [`Self::new`].
pub struct Session<Q: QueueHandle> {
    table: ChannelTable<Q::Channel>,
    channels_max: usize,
    lanes: <HostOf<Q> as Host>::Array<Option<Lane<Q>>>,
    /// The lanes that still have a queue pair, even if they have been stopped.
    existing: LaneSet,
    /// The existing lanes that have not been stopped.
    running: LaneSet,
    /// The running lanes on which channels may be put; see [`Self::update_usable_lanes`].
    usable: LaneSet,
    pairs: PairTable<HostOf<Q>>,
    peer: peer::PeerState,
    timers: timers::Timers,
    /// The highest epoch that this end has given or seen.
    epoch: u32,
    lanes_started: u64,
    lanes_peak: u32,
}

impl<Q: QueueHandle> Session<Q> {
    /// Makes a session with no channel and no lane. `seed` seeds channel IDs and dial jitter.
    pub fn new(now: Time, seed: u64) -> Result<Self, Error> {
        let jitter = (seed >> 32) as u32;
        Ok(Self {
            table: ChannelTable::new(seed as u32),
            channels_max: CHANNELS_MAX,
            lanes: HostOf::<Q>::alloc_array(LANES_MAX, || None)?,
            existing: LaneSet::NONE,
            running: LaneSet::NONE,
            usable: LaneSet::NONE,
            pairs: PairTable::new(jitter)?,
            peer: peer::PeerState::new(now, jitter),
            timers: timers::Timers::new(now),
            epoch: 0,
            lanes_started: 0,
            lanes_peak: 0,
        })
    }

    /// Takes a snapshot for the admin.
    pub fn status(&self) -> SessionStatus {
        SessionStatus {
            channels: self.table.len() as u32,
            watches: self.peer.watches,
            lanes_up: self.running.len(),
            lanes_started: self.lanes_started,
            lanes_peak: self.lanes_peak,
            error: self.peer.error.filter(|_| self.running.is_empty()),
            peer_port: self.peer.peer_ports.listens_on,
            presence: self.peer.presence,
        }
    }

    /// Sets the number of channels at which new channels are refused.
    pub fn set_channels_max(&mut self, count: usize) {
        self.channels_max = count.min(CHANNELS_MAX);
    }

    fn check_room(&self) -> Result<(), Error> {
        let peer_max = if self.peer.features.is_none() || self.peer.has_feature(QUEUES) {
            CHANNELS_MAX
        } else {
            CHANNELS_MAX_WITHOUT_QUEUES
        };
        if self.table.len() >= self.channels_max.min(peer_max) {
            return Err(Error::TooManyChannels);
        }
        Ok(())
    }

    /// Calls `f` under a channel's lock. Returns `None` if the entry is free or holds an offer.
    fn with_channel<R>(
        &self,
        channel_index: usize,
        f: impl FnOnce(&mut Channel<HostOf<Q>>) -> R,
    ) -> Option<R> {
        let (mut f, mut result) = (Some(f), None);
        self.with_channel_dyn(channel_index, &mut |channel| {
            result = f.take().map(|f| f(channel))
        });
        result
    }

    /// Takes `dyn`, so that the locking code is not compiled again for each of the many callers.
    fn with_channel_dyn(&self, channel_index: usize, f: &mut dyn FnMut(&mut Channel<HostOf<Q>>)) {
        if let Some(channel) = self.table.channel(channel_index) {
            channel.update(f);
        }
    }

    fn for_each_channel(&self, mut f: impl FnMut(&mut Channel<HostOf<Q>>)) {
        for channel_index in self.table.indices() {
            self.with_channel_dyn(channel_index, &mut f);
        }
    }

    /// Serves the channel with this ID, which has woken its session. Returns the channel if it has
    /// finished, and so has left the session.
    pub fn handle_channel_wake(&mut self, id: u32) -> Option<Q::Channel> {
        let channel_index = self.table.find(id)?;
        let needs = self.with_channel(channel_index, Channel::poll_session_needs)?;
        if needs.is_finished {
            return self.remove(channel_index);
        }
        if needs.wants_ticks {
            self.table.request_tick(channel_index);
        }
        if let Some(queue) = needs.reconnect.first() {
            self.stop_lanes(LaneSet::of(lane_of(queue)), StopReason::Requested);
        }
        for queue in needs.overdue {
            self.stop_lanes(LaneSet::of(lane_of(queue)), StopReason::MemoryOverdue);
        }
        if needs.is_busy {
            self.handle_channel_busy(channel_index);
        }
        let info = self.table.info(channel_index);
        if needs.has_reserve || (info.is_opener && info.queue_number != 0) {
            self.reroute(channel_index);
        }
        None
    }

    /// Removes a channel, and sends the peer a `Reset` if the channel needs one.
    fn remove(&mut self, channel_index: usize) -> Option<Q::Channel> {
        let info = self.table.info(channel_index);
        self.set_lane(channel_index, None);
        let lanes = self.existing.into_iter();
        let queues = lanes.flat_map(|lane| info.queue_ids(lane));
        // Unbind first, so that no queue calls the channel after the channel has lost its ID.
        for id in queues.clone() {
            self.with_queue(id, |queue| queue.unbind(info.id));
        }
        let (reserved, to_refuse, to_reset) = self.with_channel(channel_index, |channel| {
            (
                channel.reserved(),
                channel.queues_for_refusal(),
                channel.leave(),
            )
        })?;
        let refusal = StandaloneChunk::RefuseOpen(info.remote_id, Error::Reset.code());
        for id in queues.filter(|id| (reserved | to_refuse | to_reset).contains(id.index())) {
            self.with_queue(id, |queue| {
                if reserved.contains(id.index()) {
                    queue.unreserve();
                }
                if to_refuse.contains(id.index()) {
                    _ = queue.push_standalone(refusal);
                }
                // If this `Reset` is lost, the peer's next chunk for the channel draws another.
                if to_reset.contains(id.index()) {
                    _ = queue.push_standalone(StandaloneChunk::Reset(info.id));
                }
            });
        }
        // Without its last channel the session may be finished, which the host checks at a timeout.
        self.timers.is_due_now |= self.table.len() == 1;
        self.table.remove(channel_index)
    }

    /// Adds a channel that this end opens.
    pub fn attach(&mut self, channel: &Q::Channel) -> Result<(), Error> {
        self.check_room()?;
        let channel_index = self.table.add(channel)?;
        // Without channels, the dials may have backed off far. The first channel must not wait.
        if self.table.len() == 1 && self.existing.is_empty() {
            self.pairs.reset_back_offs(0);
            if self.peer.dial_timer.is_failing() {
                self.peer.dial_timer.reset();
                self.peer.dial_timer.due = 0;
            }
        }
        self.install(channel_index, None);
        Ok(())
    }

    /// Binds a new channel to the first queue of each lane, and routes it. For a channel that the
    /// peer opens, `lane` is the lane that brought the `Open`.
    fn install(&mut self, channel_index: usize, lane: Option<usize>) {
        let mut info = self.table.info(channel_index);
        self.with_channel(channel_index, |channel| {
            channel.join(info.id);
            info.is_opener = channel.is_opener();
            info.is_pinned = info.is_opener && channel.config().cpu.is_some();
        });
        self.table.update_info(channel_index, |old| *old = info);
        for lane in self.running {
            if self.bind(channel_index, QueueId::new(lane, 0)).is_err() {
                self.with_channel(channel_index, |channel| channel.terminate(Error::NoMemory));
                return;
            }
        }
        self.route(channel_index, lane);
        self.timers.idle_ticks = 0;
        self.timers.is_due_now = true;
    }

    /// The channels whose `Open` the peer has not answered.
    pub fn opening_channels(&self) -> impl Iterator<Item = &Q::Channel> {
        let channels = self.table.channels();
        channels.filter(|channel| channel.with(|channel| channel.is_opening()))
    }

    /// Removes the next opening channel that `selects` accepts, so that it can join another
    /// session. `cursor` starts at 0.
    pub fn detach_opening(
        &mut self,
        cursor: &mut usize,
        selects: impl Fn(&Q::Channel) -> bool,
    ) -> Option<Q::Channel> {
        let leaves =
            |channel: &Q::Channel| selects(channel) && channel.with(|channel| channel.is_opening());
        let mut indices = *cursor..self.table.indices().end;
        *cursor = indices.find(|&index| self.table.channel(index).is_some_and(leaves))?;
        self.remove(*cursor)
    }

    /// Takes the next task for the host's session worker.
    pub fn poll_host_task(&mut self) -> Option<HostTask<Q::Channel>> {
        loop {
            let channel_index = self.table.pop_host_task()?;
            if let Some(pending) = self.table.pending_offer(channel_index) {
                return Some(HostTask::Offer(pending.offer));
            }
            // The entry may have been reused since it was listed.
            let address = self.with_channel(channel_index, |channel| channel.misdirected_address());
            if address.flatten().is_some() {
                return self.remove(channel_index).map(HostTask::Misdirected);
            }
        }
    }

    /// Gives an offer its channel, or refuses it. Returns `false` if the offer no longer exists,
    /// because the peer has withdrawn it or its queues are gone.
    pub fn answer_offer(&mut self, offer: &Offer, answer: Result<&Q::Channel, Error>) -> bool {
        let Some(channel_index) = self.table.find_by_remote_id(offer.remote_id) else {
            return false;
        };
        let pending = self.table.pending_offer(channel_index);
        let Some(pending) = pending.filter(|pending| pending.offer == *offer) else {
            return false;
        };
        let mut queues = pending.queue_ids();
        match answer {
            Ok(channel) => {
                self.table.install(channel_index, channel);
                self.install(channel_index, queues.next().map(|id| id.lane.into()));
            }
            Err(error) => {
                self.table.remove(channel_index);
                let refusal = StandaloneChunk::RefuseOpen(offer.remote_id, error.code());
                for id in queues {
                    self.with_queue(id, |queue| queue.push_standalone(refusal));
                }
            }
        }
        true
    }

    /// Whether the host has to call [`Self::handle_timeout`] without waiting for a timer.
    pub fn is_timeout_due(&self) -> bool {
        self.timers.is_due_now
    }

    /// Whether [`Self::poll_host_task`] may return a task.
    pub fn has_host_tasks(&self) -> bool {
        self.table.has_host_tasks()
    }

    /// Ends every channel and stops every lane, as when the peer restarts or this node stops.
    pub fn terminate(&mut self, error: Error) {
        self.stop_lanes(self.existing, StopReason::Requested);
        self.peer.reset_presence();
        self.for_each_channel(|channel| channel.terminate(error));
    }

    /// Whether the host may free the session: it has no lane, needs none, and has no work left.
    pub fn is_finished(&self) -> bool {
        !self.is_wanted()
            && self.existing.is_empty()
            && !self.is_timeout_due()
            && !self.has_host_tasks()
    }
}
