// SPDX-License-Identifier: GPL-2.0

//! All traffic with one incarnation of one peer, in one class.
//!
//! A session decides which lanes and queues there are, and which channel uses which. It sees no
//! message, and its lock may be one that sleeps.
//!
//! | module | job |
//! |---|---|
//! | this one | channels come and go |
//! | `lanes` | lanes and their queues come and go |
//! | `routing` | which channel uses which queue |
//! | `receive` | the chunks that a queue leaves to it |
//! | `peer` | whether the peer is there, and when to dial it |
//! | `addresses` | what the host needs in order to choose the addresses that it announces |
//! | `timers` | what time does to all of these |

mod addresses;
mod lanes;
mod peer;
mod receive;
mod routing;
mod table;
mod timers;

pub use lanes::LaneStatus;
pub use peer::{DialKind, Presence};
pub use timers::Timeouts;

use self::table::ChannelTable;
use super::channel::{Channel, ChannelHandle, Offer};
use super::hello::QUEUES;
use super::lane::{Lane, QueueId};
use super::pair_table::PairTable;
use super::queue::{QueueHandle, StandaloneChunk, StopReason, CHANNELS_MAX_WITHOUT_QUEUES};
use super::set::{LaneSet, LANES_MAX};
use super::{Error, Host, Time, CHANNELS_MAX};

/// A session as the admin sees it.
#[derive(Clone, Copy, Debug)]
pub struct SessionStatus {
    /// Its channels.
    pub channels: u32,
    /// Its watches.
    pub watches: u32,
    /// The lanes that work.
    pub lanes_up: u32,
    /// The lanes that it has had.
    pub lanes_started: u64,
    /// The most that have worked at once, but for those that have since been taken out for good.
    pub lanes_peak: u32,
    /// Why the latest dial has failed, unless a lane works.
    pub error: Option<Error>,
    /// The port number on which the peer has announced that it listens, or 0.
    pub peer_port: u16,
    /// What it knows of its peer.
    pub presence: Presence,
}

/// Work on a channel that may have to wait for memory, and so is left to the host.
pub enum HostTask<C> {
    /// The peer asks for a channel. Call [`Session::answer_offer`].
    Offer(Offer),
    /// The peer has refused this one with [`Error::Moved`]. It has left, to join another session.
    Misdirected(C),
}

type HostOf<Q> = <<Q as QueueHandle>::Channel as ChannelHandle>::Host;

/// All traffic with one peer.
pub struct Session<Q: QueueHandle> {
    table: ChannelTable<Q::Channel>,
    channels_max: usize,
    lanes: <HostOf<Q> as Host>::Array<Option<Lane<Q>>>,
    /// The lanes that have a queue, those that have not been stopped, and those that are used.
    existing: LaneSet,
    running: LaneSet,
    usable: LaneSet,
    pairs: PairTable<HostOf<Q>>,
    peer: peer::PeerState,
    timers: timers::Timers,
    epoch: u32,
    lanes_started: u64,
    lanes_peak: u32,
}

impl<Q: QueueHandle> Session<Q> {
    /// Makes a session with no channel and no lane.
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

    /// What the admin sees.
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

    /// Refuses new channels while it has this many.
    pub fn set_channels_max(&mut self, count: usize) {
        self.channels_max = count.min(CHANNELS_MAX);
    }

    fn check_room(&self) -> Result<(), Error> {
        let peer_takes = match self.peer.features.map(|it| it & QUEUES) {
            Some(0) => CHANNELS_MAX_WITHOUT_QUEUES,
            _ => CHANNELS_MAX,
        };
        let has_room = self.table.len() < self.channels_max.min(peer_takes);
        has_room.then_some(()).ok_or(Error::TooManyChannels)
    }

    /// Calls `f` on the channel in a place.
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

    /// One copy serves all these rare events.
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

    /// The channel with this ID has asked for its session. Returns the channel if it has finished,
    /// and so has left the session.
    pub fn handle_channel_wake(&mut self, id: u32) -> Option<Q::Channel> {
        let channel_index = self.table.find(id)?;
        let needs = self.with_channel(channel_index, |channel| channel.poll_session_needs())?;
        if needs.is_finished {
            return self.remove(channel_index);
        }
        if needs.wants_ticks {
            self.table.request_tick(channel_index);
        }
        if let Some(queue) = needs.reconnect.first() {
            self.stop_lanes(LaneSet::of(queue / 2), StopReason::Requested);
        }
        if needs.is_busy {
            self.on_channel_busy(channel_index);
        }
        let notes = self.table.info(channel_index);
        if needs.has_reserve || (notes.is_opener && notes.queue_number != 0) {
            self.reroute(channel_index);
        }
        None
    }

    /// Takes a channel out, and tells the peer if it has ended.
    fn remove(&mut self, channel_index: usize) -> Option<Q::Channel> {
        let notes = self.table.info(channel_index);
        self.set_lane(channel_index, None);
        let queues = self
            .existing
            .into_iter()
            .flat_map(|lane| Self::channel_queue_ids(lane, notes.queue_number));
        // No queue may have the channel in hand once it has lost its ID.
        for id in queues.clone() {
            self.with_queue(id, |queue| queue.unbind(notes.id));
        }
        let (reserved, to_tell) =
            self.with_channel(channel_index, |it| (it.reserved(), it.leave()))?;
        for id in queues.filter(|id| (reserved | to_tell).contains(id.index())) {
            self.with_queue(id, |queue| {
                if reserved.contains(id.index()) {
                    queue.unreserve();
                }
                // Without a queue, the peer finds out when it next names the channel.
                to_tell
                    .contains(id.index())
                    .then(|| queue.push_standalone(StandaloneChunk::Reset(notes.id)))
            });
        }
        self.timers.is_due_now |= self.table.len() == 1;
        self.table.remove(channel_index)
    }

    /// Adds a channel that this end opens.
    pub fn attach(&mut self, channel: &Q::Channel) -> Result<(), Error> {
        self.check_room()?;
        let channel_index = self.table.add(channel)?;
        // Only a watch has been dialling, perhaps slowly.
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

    /// Gives a new channel its queues. One that the peer opens answers on the lane of its `Open`.
    fn install(&mut self, channel_index: usize, lane: Option<usize>) {
        let id = self.table.info(channel_index).id;
        let joined = self.with_channel(channel_index, |channel| {
            channel.join(id);
            (
                channel.is_opener(),
                channel.is_opener() && channel.config().cpu.is_some(),
            )
        });
        let (opener, is_pinned) = joined.unwrap_or_default();
        self.table.update_info(channel_index, |it| {
            (it.is_opener, it.is_pinned) = (opener, is_pinned)
        });
        for lane in self.running {
            if self.bind(channel_index, QueueId::new(lane, 0)).is_err() {
                self.with_channel(channel_index, |channel| channel.terminate(Error::NoMemory));
                return;
            }
        }
        self.route(channel_index, lane);
        (self.timers.idle_ticks, self.timers.is_due_now) = (0, true);
    }

    /// The channels that the peer has not answered.
    pub fn opening_channels(&self) -> impl Iterator<Item = &Q::Channel> {
        let channels = self.table.indices().filter_map(|at| self.table.channel(at));
        channels.filter(|channel| channel.with(|it| it.is_opening()))
    }

    /// Takes out such a channel, so that it can join another session. `cursor` starts at 0.
    pub fn detach_opening(
        &mut self,
        cursor: &mut usize,
        is_meant: impl Fn(&Q::Channel) -> bool,
    ) -> Option<Q::Channel> {
        let leaves = |channel: &Q::Channel| is_meant(channel) && channel.with(|it| it.is_opening());
        let mut indices = *cursor..self.table.indices().end;
        *cursor = indices.find(|&at| self.table.channel(at).is_some_and(leaves))?;
        self.remove(*cursor)
    }

    /// The next work that is left to the host.
    pub fn poll_host_task(&mut self) -> Option<HostTask<Q::Channel>> {
        loop {
            let channel_index = self.table.pop_host_task()?;
            if let Some(pending) = self.table.pending_offer(channel_index) {
                return Some(HostTask::Offer(pending.offer));
            }
            if self.with_channel(channel_index, |it| it.misdirected_address().is_some())
                == Some(true)
            {
                return self.remove(channel_index).map(HostTask::Misdirected);
            }
        }
    }

    /// Gives an offer its channel, or refuses it. Returns whether the offer still stood.
    pub fn answer_offer(&mut self, offer: &Offer, answer: Result<&Q::Channel, Error>) -> bool {
        let Some(channel_index) = self.table.find_by_remote_id(offer.remote_id) else {
            return false;
        };
        let Some(pending) = self
            .table
            .pending_offer(channel_index)
            .filter(|it| it.offer == *offer)
        else {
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
                for id in queues {
                    self.with_queue(id, |it| {
                        it.push_standalone(StandaloneChunk::RefuseOpen(
                            offer.remote_id,
                            error.code(),
                        ))
                    });
                }
            }
        }
        true
    }

    /// Whether [`Self::handle_timeout`] is wanted now.
    pub fn is_timeout_due(&self) -> bool {
        self.timers.is_due_now
    }

    /// Whether [`Self::poll_host_task`] may have something.
    pub fn has_host_tasks(&self) -> bool {
        self.table.has_host_tasks()
    }

    /// Ends every channel and stops the lanes: the peer has restarted, or this node stops.
    pub fn terminate(&mut self, error: Error) {
        self.stop_lanes(self.existing, StopReason::Requested);
        self.peer.reset_presence();
        self.for_each_channel(|channel| channel.terminate(error));
    }

    /// Whether it has no lane, and no reason to get one.
    pub fn is_finished(&self) -> bool {
        !self.is_wanted()
            && self.existing.is_empty()
            && !self.is_timeout_due()
            && !self.has_host_tasks()
    }
}
