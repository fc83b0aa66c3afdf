// SPDX-License-Identifier: GPL-2.0

//! All traffic with one incarnation of one peer, in one class.
//!
//! Either end may dial at any time. Each lane gets a [`Rank`] from the end that accepts it, and
//! both ends keep the lane with the highest. A lane starts only once the one before it is dead, so
//! whatever arrives on it proves that the sender's old queue pair can do no more.

mod traffic;

pub use super::lane::Outgoing;
pub use traffic::Window;

use super::channel::{Channel, Offer};
use super::hello::{Hello, Terms};
use super::lane::Lane;
use super::recovery::Recovery;
use super::table::{place_of, Occupant, Places, Table};
use super::{Error, Host, Time, TICK_MS};

/// Ticks for which a session with no channel keeps its lane.
const IDLE_TICKS: u32 = 60;

/// A shared reference to a channel.
pub trait Handle: Clone {
    /// The host that it belongs to.
    type Host: Host;

    /// Calls `f` under the channel's lock, and then serves [`Channel::wakes`].
    fn with<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;
}

/// The order of lanes that compete for a session. Both ends come to the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    epoch: u32,
    /// Decides between two lanes that were dialled at once.
    acceptor_is_greater: bool,
}

/// What was said as a lane was set up.
#[derive(Clone, Copy, Debug)]
pub struct Handshake {
    /// By this end.
    pub own: Hello,
    /// By the peer.
    pub terms: Terms,
    /// Whether this end dialled.
    pub dialled: bool,
}

impl Handshake {
    fn rank(&self) -> Rank {
        let (acceptor, dialler) = match self.dialled {
            true => (&self.terms.peer, &self.own),
            false => (&self.own, &self.terms.peer),
        };
        Rank {
            epoch: acceptor.epoch,
            acceptor_is_greater: acceptor.identity > dialler.identity,
        }
    }
}

/// Names a lane among those of its session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(u64);

/// What a lane is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Touch nothing until the lane before it is down.
    Wait,
    /// It has just become the session's lane, with so many bytes to repeat.
    Start { replayed: u64 },
    /// Carry traffic.
    Run,
    /// Destroy the queue pair, and then call [`Session::lane_down`].
    Stop(Stop),
}

/// Why a session has no more use for a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// A newer lane takes over.
    Replaced,
    /// The peer has sent nothing for too long.
    Silent,
    /// The peer has kept memory for too long.
    Overdue,
    /// There has been no channel for long.
    Idle,
    /// The host asked.
    Asked,
}

/// A session as the admin sees it.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Its channels.
    pub channels: u32,
    /// The frames that it may send, if it has a lane.
    pub credits: Option<u16>,
    /// The lanes that it has had.
    pub lanes: u64,
}

struct Current {
    id: LaneId,
    lane: Lane,
    dialled: bool,
    stop: Option<Stop>,
}

/// All traffic with one peer.
pub struct Session<C: Handle> {
    table: Table<C>,
    /// Channels with something to send, and the one that was served last.
    output: Places,
    last_output: usize,
    /// Likewise for the device.
    commands: Places,
    last_command: usize,
    notices: traffic::Notices<C::Host>,
    current: Option<Current>,
    /// The best of the lanes that are set up and not down.
    best: Option<(LaneId, Handshake)>,
    epoch: u32,
    lanes_offered: u64,
    lanes_started: u64,
    recovery: Recovery,
    next_tick: Time,
    idle_ticks: u32,
}

impl<C: Handle> Session<C> {
    /// Makes a session that gives its peer up after `patience_ms` without a lane.
    pub fn new(now: Time, patience_ms: Time, seed: u64) -> Result<Self, Error> {
        Ok(Self {
            table: Table::new(seed as u32)?,
            output: Places::default(),
            last_output: 0,
            commands: Places::default(),
            last_command: 0,
            notices: traffic::Notices::new()?,
            current: None,
            best: None,
            epoch: 0,
            lanes_offered: 0,
            lanes_started: 0,
            recovery: Recovery::new(now, patience_ms, (seed >> 32) as u32),
            next_tick: now + TICK_MS,
            idle_ticks: 0,
        })
    }

    /// How it stands.
    pub fn status(&self) -> Status {
        Status {
            channels: self.table.len() as u32,
            credits: self.current.as_ref().map(|it| it.lane.credits()),
            lanes: self.lanes_started,
        }
    }

    /// Calls `f` on the channel in a place, and notes what it then needs.
    fn at<R>(&mut self, place: usize, f: impl FnOnce(&mut Channel<C::Host>) -> R) -> Option<R> {
        let (result, remote, needs, left) = self.table.channel(place)?.with(|channel| {
            let result = f(channel);
            let needs = channel.schedule();
            let left = needs.finished.then(|| channel.leave());
            (result, channel.remote(), needs, left)
        });
        self.table.set_remote(place, remote);
        self.output.set(place, needs.output);
        self.commands.set(place, needs.command);
        if let Some(reset) = left {
            if let Some(channel) = self.table.remove(place) {
                self.table.replace(place, Occupant::Finished(channel));
            }
            // Without a lane, the peer finds out when it next names the channel.
            if let Some(id) = reset.filter(|_| self.current.is_some()) {
                self.notices.forgotten(id);
            }
        }
        Some(result)
    }

    fn each(&mut self, mut f: impl FnMut(&mut Channel<C::Host>)) {
        for place in self.table.live {
            self.at(place, &mut f);
        }
    }

    /// Looks at a channel that has asked for it through [`Wakes`](super::channel::Wakes).
    pub fn visit(&mut self, id: u32) {
        self.at(place_of(id), |_| ());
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
        self.at(place, |channel| channel.join(id));
        self.idle_ticks = 0;
    }

    /// Takes out a channel that the peer has not answered, so that it can join another session.
    pub fn detach_opening(&mut self) -> Option<C> {
        let leave = |it: &mut Channel<C::Host>| it.is_opening() && it.leave().is_none();
        let mut places = self.table.live;
        let place = places.find(|&at| self.table.channel(at).is_some_and(|it| it.with(leave)))?;
        self.output.set(place, false);
        self.table.remove(place)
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
                self.notices.refused(offer.from, error);
            }
        }
        true
    }

    /// A channel that the session no longer needs, for the host to drop.
    pub fn reap(&mut self) -> Option<C> {
        self.table.remove(self.table.finished.first_from(0)?)
    }

    /// Whether [`Self::next_offer`] or [`Self::reap`] has something.
    pub fn has_chores(&self) -> bool {
        !self.table.offered.is_empty() || !self.table.finished.is_empty()
    }

    /// The epoch with which to accept a lane.
    pub fn next_epoch(&mut self) -> u32 {
        self.epoch = self.epoch.saturating_add(1);
        self.epoch
    }

    /// Offers a lane: by its dialler once it is connected, by its acceptor on the first frame.
    ///
    /// From then on it obeys [`Self::standing`], as must the session's other lanes at once.
    pub fn offer_lane(&mut self, handshake: &Handshake) -> LaneId {
        self.lanes_offered += 1;
        let (id, rank) = (LaneId(self.lanes_offered), handshake.rank());
        self.epoch = self.epoch.max(rank.epoch);
        if self.best.is_none_or(|(_, best)| rank > best.rank()) {
            self.best = Some((id, *handshake));
            self.stop_lane(Stop::Replaced);
        }
        id
    }

    /// What a lane is to do now.
    pub fn standing(&mut self, id: LaneId) -> Standing {
        let best = self.best.filter(|&(best, _)| best == id);
        match (&self.current, best) {
            (Some(it), _) if it.id == id => it.stop.map_or(Standing::Run, Standing::Stop),
            (_, None) => Standing::Stop(Stop::Replaced),
            (Some(_), Some(_)) => Standing::Wait,
            (None, Some((_, handshake))) => {
                self.current = Some(Current {
                    id,
                    lane: Lane::new(&handshake.own, &handshake.terms),
                    dialled: handshake.dialled,
                    stop: None,
                });
                self.lanes_started += 1;
                let mut replayed = 0;
                self.each(|channel| replayed += channel.lane_up());
                Standing::Start { replayed }
            }
        }
    }

    /// Stops the lane that carries traffic, if there is one.
    pub fn stop_lane(&mut self, why: Stop) {
        if let Some(current) = &mut self.current {
            current.stop.get_or_insert(why);
            self.best.take_if(|(best, _)| *best == current.id);
        }
    }

    /// A lane that was offered is no more: no device touches any memory for it.
    pub fn lane_down(&mut self, id: LaneId, now: Time) {
        self.best.take_if(|(best, _)| *best == id);
        let Some(current) = self.current.take_if(|current| current.id == id) else {
            return self.recovery.back_off(now);
        };
        let first = current.dialled || current.stop == Some(Stop::Asked);
        self.recovery.lane_down(now, first);
        self.notices.clear();
        for place in self.table.offered {
            self.table.remove(place);
        }
        self.each(Channel::lane_down);
    }

    /// When to dial, if a lane is wanted. The host makes one attempt at a time.
    pub fn dial_at(&self) -> Option<Time> {
        let wanted = self.current.is_none() && self.best.is_none() && self.table.len() > 0;
        wanted.then(|| self.recovery.next_dial())
    }

    /// A dial has failed. If that is `conclusive`, the channels that wait for it fail too.
    pub fn dial_failed(&mut self, now: Time, conclusive: Option<Error>) {
        self.recovery.back_off(now);
        if let Some(error) = conclusive.filter(|_| self.current.is_none() && self.best.is_none()) {
            self.each(|channel| {
                if channel.is_opening() {
                    channel.lose(error);
                }
            });
        }
    }

    /// Ends every channel and stops the lane: the peer has restarted, or this node stops.
    pub fn end(&mut self, error: Error) {
        self.stop_lane(Stop::Asked);
        self.best = None;
        self.each(|channel| channel.lose(error));
    }

    /// Whether it has neither a channel nor a lane.
    pub fn is_spent(&self) -> bool {
        self.table.len() == 0 && self.current.is_none() && self.best.is_none() && !self.has_chores()
    }

    /// Lets time pass, and returns when to call again.
    pub fn tick(&mut self, now: Time) -> Time {
        if now < self.next_tick {
            return self.next_tick;
        }
        self.next_tick = now + TICK_MS;
        let hopeless = self.current.is_none() && self.recovery.is_hopeless(now);
        let mut overdue = false;
        self.each(|channel| {
            overdue |= channel.tick();
            if hopeless && !channel.is_opening() {
                channel.lose(Error::TimedOut);
            }
        });
        self.idle_ticks = match self.table.len() {
            0 => self.idle_ticks.saturating_add(1),
            _ => 0,
        };
        match self.current.as_mut().map(|current| current.lane.tick()) {
            None => {}
            Some(true) => self.stop_lane(Stop::Silent),
            Some(false) if overdue => self.stop_lane(Stop::Overdue),
            Some(false) if self.idle_ticks > IDLE_TICKS => self.stop_lane(Stop::Idle),
            Some(false) => self.recovery.stable(),
        }
        self.next_tick
    }
}
