// SPDX-License-Identifier: GPL-2.0

//! All traffic with one incarnation of one peer, in one class.
//!
//! | module | job |
//! |---|---|
//! | this one | channels come and go |
//! | `lanes` | lanes come and go |
//! | `spread` | which channel uses which lane |
//! | `traffic`, `notices` | frames and device work |
//! | `presence` | whether the peer is there, and when to dial it |
//! | `addresses` | what the host needs in order to choose the addresses that it announces |
//! | `clock` | what time does to all of these |

mod addresses;
mod clock;
mod lanes;
mod notices;
mod presence;
mod spread;
mod traffic;

pub use super::lane::{Outgoing, Traffic};
pub use clock::Timing;
pub use lanes::{Handshake, LaneId, LaneStatus, Standing, Stop};
pub use presence::{Dial, Presence};
pub use traffic::{Wanted, Window};

use super::channel::{Channel, Needs, Offer, Request};
use super::lane_set::{LaneSet, LANES_MAX};
use super::plan::Plan;
use super::polling::Mode;
use super::table::{place_of, Occupant, Places, Table};
use super::{Error, Host, Time};

/// A shared reference to a channel.
pub trait Handle: Clone {
    /// The host that it belongs to.
    type Host: Host;

    /// How its client would have lanes wait.
    fn poll_hint(&self) -> Mode {
        Mode::Adaptive
    }

    /// Calls `f` under the channel's lock, and then serves [`Channel::wakes`].
    fn with<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;
}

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
    /// The port number on which the peer has announced that it listens, or 0.
    pub peer_port: u16,
    /// What it knows of its peer.
    pub presence: Presence,
}

/// The channels that wait for one lane's frames or device, and the one that was served last.
#[derive(Default)]
struct Queue {
    waiting: Places,
    last: usize,
}

impl Queue {
    fn next(&self) -> Option<usize> {
        self.waiting.after(self.last)
    }
}

#[derive(Default)]
struct Queues {
    output: Queue,
    commands: Queue,
}

type Array<C, T> = <<C as Handle>::Host as Host>::Array<T>;

/// All traffic with one peer.
pub struct Session<C: Handle> {
    table: Table<C>,
    /// By lane.
    slots: Array<C, Option<lanes::Slot>>,
    queues: Array<C, Queues>,
    /// The lanes that have been offered and are not down, those that work, and those that are used.
    standing: LaneSet,
    running: LaneSet,
    usable: LaneSet,
    notices: notices::Notices<C::Host>,
    plan: Plan<C::Host>,
    contact: presence::Contact,
    clock: clock::Clock,
    /// A channel may be waiting for [`Self::detach_misdirected`].
    has_misdirected: bool,
    epoch: u32,
    lanes_started: u64,
    replayed: u64,
}

impl<C: Handle> Session<C> {
    /// Makes a session with no channel and no lane.
    pub fn new(now: Time, seed: u64) -> Result<Self, Error> {
        let jitter = (seed >> 32) as u32;
        Ok(Self {
            table: Table::new(seed as u32)?,
            slots: C::Host::array(LANES_MAX, || None)?,
            queues: C::Host::array(LANES_MAX, Queues::default)?,
            standing: LaneSet::NONE,
            running: LaneSet::NONE,
            usable: LaneSet::NONE,
            notices: notices::Notices::new()?,
            plan: Plan::new(jitter)?,
            contact: presence::Contact::new(now, jitter),
            clock: clock::Clock::new(now),
            has_misdirected: false,
            epoch: 0,
            lanes_started: 0,
            replayed: 0,
        })
    }

    /// How it stands.
    pub fn status(&self) -> Status {
        Status {
            channels: self.table.len() as u32,
            watches: self.contact.watches,
            lanes_up: self.running.len(),
            lanes_started: self.lanes_started,
            peer_port: self.contact.peer.listens_on,
            presence: self.contact.presence,
        }
    }

    /// The bytes of streams that have been sent again since the last call.
    pub fn take_replayed(&mut self) -> u64 {
        core::mem::take(&mut self.replayed)
    }

    /// Calls `f` on the channel in a place, and notes what it then needs.
    #[inline(always)]
    fn at<R>(&mut self, place: usize, f: impl FnOnce(&mut Channel<C::Host>) -> R) -> Option<R> {
        let (result, remote, needs, left) = self.table.channel(place)?.with(|channel| {
            let result = f(channel);
            let needs = channel.schedule();
            let left = needs.finished.then(|| channel.leave());
            (result, channel.remote(), needs, left)
        });
        self.table.notes(place).remote = remote;
        self.queue(place, needs);
        if let Some((id, lanes)) = left {
            self.retire(place, id, lanes);
        }
        Some(result)
    }

    #[cold]
    fn retire(&mut self, place: usize, id: u32, lanes: LaneSet) {
        if let Some(channel) = self.table.remove(place) {
            self.table.replace(place, Occupant::Finished(channel));
        }
        // Without a lane, the peer finds out when it next names the channel.
        self.notices.forgotten(id, lanes & self.running);
    }

    #[inline]
    fn queue(&mut self, place: usize, needs: Needs) {
        let old = core::mem::replace(&mut self.table.notes(place).needs, needs);
        if old == needs {
            return;
        }
        for lane in old.output | needs.output | old.commands | needs.commands {
            let queues = &mut self.queues[lane];
            queues.output.waiting.set(place, needs.output.has(lane));
            queues.commands.waiting.set(place, needs.commands.has(lane));
        }
    }

    fn each(&mut self, mut f: impl FnMut(&mut Channel<C::Host>)) {
        self.each_dyn(&mut f);
    }

    /// One copy serves all the rare events.
    #[inline(never)]
    fn each_dyn(&mut self, f: &mut dyn FnMut(&mut Channel<C::Host>)) {
        for place in self.table.live {
            self.at(place, &mut *f);
        }
    }

    /// Notes what a channel has asked for. That may no longer hold, which its next turn shows.
    #[inline]
    pub fn grant(&mut self, Request { id, needs }: Request) {
        match self.table.find(id) {
            Some(place) if needs.finished => _ = self.at(place, |_| ()),
            Some(place) => {
                let needs = needs.with(self.table.notes(place).needs);
                self.queue(place, needs);
            }
            None => {}
        }
    }

    /// The most polling that the client of any of its channels asks for.
    pub fn poll_hint(&self) -> Mode {
        let channels = self.table.live.filter_map(|it| self.table.channel(it));
        channels.map(C::poll_hint).max().unwrap_or_default()
    }

    /// Adds a channel that this end opens.
    pub fn attach(&mut self, channel: &C) -> Result<(), Error> {
        let id = self.table.allot().ok_or(Error::TooManyChannels)?;
        self.install(id, channel);
        Ok(())
    }

    fn install(&mut self, id: u32, channel: &C) {
        let place = place_of(id);
        self.table.replace(place, Occupant::Live(channel.clone()));
        self.table.notes(place).opener = channel.with(|channel| {
            channel.join(id);
            channel.is_opener()
        });
        self.reroute(place);
        (self.clock.idle_ticks, self.clock.hurried) = (0, true);
    }

    /// The channels that the peer has not answered.
    pub fn opening(&self) -> impl Iterator<Item = &C> {
        let channels = self.table.live.filter_map(|at| self.table.channel(at));
        channels.filter(|channel| channel.with(|it| it.is_opening()))
    }

    /// Takes out such a channel, so that it can join another session.
    pub fn detach_opening(&mut self, is_meant: impl Fn(&C) -> bool) -> Option<C> {
        let leave = |it: &mut Channel<C::Host>| it.is_opening().then(|| it.leave()).is_some();
        let leaves = |channel: &C| is_meant(channel) && channel.with(leave);
        let mut places = self.table.live;
        let place = places.find(|&at| self.table.channel(at).is_some_and(leaves))?;
        self.queue(place, Needs::default());
        self.table.remove(place)
    }

    /// Takes out a channel that the peer has refused with [`Error::Moved`].
    pub fn detach_misdirected(&mut self) -> Option<C> {
        let is_misdirected = |channel: &C| channel.with(|it| it.misdirected().is_some());
        let found = self
            .has_misdirected
            .then(|| self.detach_opening(is_misdirected));
        self.has_misdirected = matches!(found, Some(Some(_)));
        found.flatten()
    }

    /// A peer's request for a channel. It stays until [`Self::answer`] is called.
    pub fn next_offer(&self) -> Option<Offer> {
        self.table.offer(self.table.offered.first_from(0)?)
    }

    /// Gives an offer its channel, or refuses it. Returns whether the offer still stood.
    pub fn answer(&mut self, offer: &Offer, answer: Result<&C, Error>) -> bool {
        let mut places = self.table.offered;
        let Some(place) = places.find(|&place| self.table.offer(place) == Some(*offer)) else {
            return false;
        };
        match answer {
            Ok(channel) => self.install(self.table.id(place), channel),
            Err(error) => {
                self.table.remove(place);
                let lanes = self.table.notes(place).home & self.running;
                self.notices.refused(offer.from, error, lanes);
            }
        }
        true
    }

    /// A channel that the session no longer needs, for the host to drop.
    pub fn reap(&mut self) -> Option<C> {
        self.table.remove(self.table.finished.first_from(0)?)
    }

    /// Whether [`Self::tick`] is wanted now.
    pub fn is_hurried(&self) -> bool {
        self.clock.hurried
    }

    /// Whether there is a channel to make, to move or to reap.
    pub fn has_channel_chores(&self) -> bool {
        self.has_misdirected || !self.table.offered.is_empty() || !self.table.finished.is_empty()
    }

    /// Whether either of those holds.
    pub fn has_chores(&self) -> bool {
        self.is_hurried() || self.has_channel_chores()
    }

    /// Ends every channel and stops the lanes: the peer has restarted, or this node stops.
    pub fn end(&mut self, error: Error) {
        self.stop_lanes(self.standing, Stop::Asked);
        self.contact.forget();
        self.each(|channel| channel.lose(error));
    }

    /// Whether it has no lane, and no reason to get one.
    pub fn is_spent(&self) -> bool {
        !self.is_wanted() && self.standing.is_empty() && !self.has_chores()
    }
}
