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
//! | `presence` | whether the peer is there, and when to dial it |
//! | `addresses` | what the host needs in order to choose the addresses that it announces |
//! | `clock` | what time does to all of these |

mod addresses;
mod clock;
mod lanes;
mod presence;
mod receive;
mod routing;
mod table;

pub use clock::Timing;
pub use lanes::LaneStatus;
pub use presence::{Dial, Presence};

use self::table::Table;
use super::channel::{Channel, ChannelHandle, Offer};
use super::hello::QUEUES;
use super::lane::{Lane, QueueId};
use super::plan::Plan;
use super::queue::{Notice, QueueHandle, Stop, CHANNELS_FEW};
use super::set::{LaneSet, LANES_MAX};
use super::{Error, Host, Time, CHANNELS_MAX};

/// A session as the admin sees it.
#[derive(Clone, Copy, Debug)]
pub struct Status {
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
pub enum Chore<C> {
    /// The peer asks for a channel. Call [`Session::answer`].
    Offer(Offer),
    /// The peer has refused this one with [`Error::Moved`]. It has left, to join another session.
    Misdirected(C),
}

type HostOf<Q> = <<Q as QueueHandle>::Channel as ChannelHandle>::Host;

/// All traffic with one peer.
pub struct Session<Q: QueueHandle> {
    table: Table<Q::Channel>,
    channels_max: usize,
    lanes: <HostOf<Q> as Host>::Array<Option<Lane<Q>>>,
    /// The lanes that have a queue, those that have not been stopped, and those that are used.
    standing: LaneSet,
    running: LaneSet,
    usable: LaneSet,
    plan: Plan<HostOf<Q>>,
    contact: presence::Contact,
    clock: clock::Clock,
    epoch: u32,
    lanes_started: u64,
    lanes_peak: u32,
}

impl<Q: QueueHandle> Session<Q> {
    /// Makes a session with no channel and no lane.
    pub fn new(now: Time, seed: u64) -> Result<Self, Error> {
        let jitter = (seed >> 32) as u32;
        Ok(Self {
            table: Table::new(seed as u32),
            channels_max: CHANNELS_MAX,
            lanes: HostOf::<Q>::array(LANES_MAX, || None)?,
            standing: LaneSet::NONE,
            running: LaneSet::NONE,
            usable: LaneSet::NONE,
            plan: Plan::new(jitter)?,
            contact: presence::Contact::new(now, jitter),
            clock: clock::Clock::new(now),
            epoch: 0,
            lanes_started: 0,
            lanes_peak: 0,
        })
    }

    /// What the admin sees.
    pub fn status(&self) -> Status {
        Status {
            channels: self.table.len() as u32,
            watches: self.contact.watches,
            lanes_up: self.running.len(),
            lanes_started: self.lanes_started,
            lanes_peak: self.lanes_peak,
            error: self.contact.error.filter(|_| self.running.is_empty()),
            peer_port: self.contact.peer.listens_on,
            presence: self.contact.presence,
        }
    }

    /// Refuses new channels while it has this many.
    pub fn set_channels_max(&mut self, count: usize) {
        self.channels_max = count.min(CHANNELS_MAX);
    }

    fn check_room(&self) -> Result<(), Error> {
        let peer_takes = match self.contact.features.map(|it| it & QUEUES) {
            Some(0) => CHANNELS_FEW,
            _ => CHANNELS_MAX,
        };
        let has_room = self.table.len() < self.channels_max.min(peer_takes);
        has_room.then_some(()).ok_or(Error::TooManyChannels)
    }

    /// Calls `f` on the channel in a place.
    fn at<R>(&self, place: usize, f: impl FnOnce(&mut Channel<HostOf<Q>>) -> R) -> Option<R> {
        let (mut f, mut result) = (Some(f), None);
        self.at_dyn(place, &mut |channel| result = f.take().map(|f| f(channel)));
        result
    }

    /// One copy serves all these rare events.
    fn at_dyn(&self, place: usize, f: &mut dyn FnMut(&mut Channel<HostOf<Q>>)) {
        if let Some(channel) = self.table.channel(place) {
            channel.update(f);
        }
    }

    fn each(&self, mut f: impl FnMut(&mut Channel<HostOf<Q>>)) {
        for place in self.table.places() {
            self.at_dyn(place, &mut f);
        }
    }

    /// The channel with this ID has asked for its session. Returns the channel if it has finished,
    /// and so has left the session.
    pub fn visit(&mut self, id: u32) -> Option<Q::Channel> {
        let place = self.table.find(id)?;
        let news = self.at(place, |channel| channel.take_news())?;
        if news.is_finished {
            return self.remove(place);
        }
        if news.wants_ticks {
            self.table.start_ticks(place);
        }
        if let Some(queue) = news.distrusted.first() {
            self.stop_lanes(LaneSet::of(queue / 2), Stop::Asked);
        }
        if news.is_busy {
            self.serve_busy(place);
        }
        let notes = self.table.notes(place);
        if news.has_reserve || (notes.opener && notes.number != 0) {
            self.reroute(place);
        }
        None
    }

    /// Takes a channel out, and tells the peer if it has ended.
    fn remove(&mut self, place: usize) -> Option<Q::Channel> {
        let notes = self.table.notes(place);
        self.set_lane(place, None);
        let queues = self
            .standing
            .into_iter()
            .flat_map(|lane| Self::queues_of(lane, notes.number));
        // No queue may have the channel in hand once it has lost its ID.
        for id in queues.clone() {
            self.with_queue(id, |queue| queue.unbind(notes.id));
        }
        let (reserved, to_tell) = self.at(place, |it| (it.reserved(), it.leave()))?;
        for id in queues.filter(|id| (reserved | to_tell).has(id.index())) {
            self.with_queue(id, |queue| {
                if reserved.has(id.index()) {
                    queue.unreserve();
                }
                // Without a queue, the peer finds out when it next names the channel.
                to_tell
                    .has(id.index())
                    .then(|| queue.notify(Notice::Reset(notes.id)))
            });
        }
        self.clock.hurried |= self.table.len() == 1;
        self.table.remove(place)
    }

    /// Adds a channel that this end opens.
    pub fn attach(&mut self, channel: &Q::Channel) -> Result<(), Error> {
        self.check_room()?;
        let place = self.table.add(channel)?;
        // Only a watch has been dialling, perhaps slowly.
        if self.table.len() == 1 && self.standing.is_empty() {
            self.plan.hurry(0);
            if self.contact.dial_timer.is_failing() {
                self.contact.dial_timer.reset();
                self.contact.dial_timer.due = 0;
            }
        }
        self.install(place, None);
        Ok(())
    }

    /// Gives a new channel its queues. One that the peer opens answers on the lane of its `Open`.
    fn install(&mut self, place: usize, lane: Option<usize>) {
        let id = self.table.notes(place).id;
        let joined = self.at(place, |channel| {
            channel.join(id);
            (
                channel.is_opener(),
                channel.is_opener() && channel.config().cpu.is_some(),
            )
        });
        let (opener, is_pinned) = joined.unwrap_or_default();
        self.table
            .change(place, |it| (it.opener, it.is_pinned) = (opener, is_pinned));
        for lane in self.running {
            if self.bind(place, QueueId::new(lane, 0)).is_err() {
                self.at(place, |channel| channel.lose(Error::NoMemory));
                return;
            }
        }
        self.route(place, lane);
        (self.clock.idle_ticks, self.clock.hurried) = (0, true);
    }

    /// The channels that the peer has not answered.
    pub fn opening(&self) -> impl Iterator<Item = &Q::Channel> {
        let channels = self.table.places().filter_map(|at| self.table.channel(at));
        channels.filter(|channel| channel.with(|it| it.is_opening()))
    }

    /// Takes out such a channel, so that it can join another session. `cursor` starts at 0.
    pub fn detach_opening(
        &mut self,
        cursor: &mut usize,
        is_meant: impl Fn(&Q::Channel) -> bool,
    ) -> Option<Q::Channel> {
        let leaves = |channel: &Q::Channel| is_meant(channel) && channel.with(|it| it.is_opening());
        let mut places = *cursor..self.table.places().end;
        *cursor = places.find(|&at| self.table.channel(at).is_some_and(leaves))?;
        self.remove(*cursor)
    }

    /// The next work that is left to the host.
    pub fn next_chore(&mut self) -> Option<Chore<Q::Channel>> {
        loop {
            let place = self.table.next_chore()?;
            if let Some(pending) = self.table.pending(place) {
                return Some(Chore::Offer(pending.offer));
            }
            if self.at(place, |it| it.misdirected().is_some()) == Some(true) {
                return self.remove(place).map(Chore::Misdirected);
            }
        }
    }

    /// Gives an offer its channel, or refuses it. Returns whether the offer still stood.
    pub fn answer(&mut self, offer: &Offer, answer: Result<&Q::Channel, Error>) -> bool {
        let Some(place) = self.table.find_remote(offer.from) else {
            return false;
        };
        let Some(pending) = self.table.pending(place).filter(|it| it.offer == *offer) else {
            return false;
        };
        let mut queues = pending.ids();
        match answer {
            Ok(channel) => {
                self.table.install(place, channel);
                self.install(place, queues.next().map(|id| id.lane.into()));
            }
            Err(error) => {
                self.table.remove(place);
                for id in queues {
                    self.with_queue(id, |it| {
                        it.notify(Notice::Refusal(offer.from, error.code()))
                    });
                }
            }
        }
        true
    }

    /// Whether [`Self::tick`] is wanted now.
    pub fn is_hurried(&self) -> bool {
        self.clock.hurried
    }

    /// Whether [`Self::next_chore`] may have something.
    pub fn has_chores(&self) -> bool {
        self.table.has_chores()
    }

    /// Ends every channel and stops the lanes: the peer has restarted, or this node stops.
    pub fn end(&mut self, error: Error) {
        self.stop_lanes(self.standing, Stop::Asked);
        self.contact.forget();
        self.each(|channel| channel.lose(error));
    }

    /// Whether it has no lane, and no reason to get one.
    pub fn is_spent(&self) -> bool {
        !self.is_wanted() && self.standing.is_empty() && !self.is_hurried() && !self.has_chores()
    }
}
