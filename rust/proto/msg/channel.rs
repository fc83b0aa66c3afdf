// SPDX-License-Identifier: GPL-2.0

//! One end of a channel.
//!
//! Its client calls what is in `submit` and is driven by `events`. Its session drives `wire`.
//! After any call, the host asks [`Channel::wakes`] whom to wake, and unless the session made the
//! call, passes [`Channel::request`] on to it.
//!
//! Closing is a handshake in which each end states, once and for all, what its client has taken.
//! That is what makes outcomes certain. An end forgets the channel when it has the peer's
//! statement and knows that the peer has its own, or when the peer is lost.

mod events;
mod submit;
mod wire;

pub use events::{Event, Incoming, Verdict};
pub use submit::Action;

use super::borrower::{Borrower, Upcoming};
use super::dma::{Access, SLOTS};
use super::lane_set::LaneSet;
use super::leases::Track;
use super::lender::Lender;
use super::ops::{Ops, Purpose, Stage};
use super::record::{Inbound, Outbound};
use super::signal::Signals;
use super::transfer::{Place, Transfer};
use super::{Error, Host, Memory as _, Name, Operation as _, Outcome, Time, Violation};
use super::{BULK_MAX, DEPTH_MAX, NEVER, REGIONS_MAX, WINDOW_MAX, WINDOW_MIN};
use crate::proto::gid::Gid;
use core::mem::{replace, take};

/// How one end wants its channel.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The service.
    pub service: Name,
    /// The most that the window may be.
    pub window: u32,
    /// Operations that this end may have outstanding.
    pub depth: u32,
    /// Whether both ends set aside what bulk data needs.
    pub reserve: bool,
    /// Whether the client wants to hear promptly what became of its plain messages.
    pub confirm: bool,
}

impl Config {
    /// Checks the limits.
    pub fn check(&self) -> Result<(), Error> {
        let window = (WINDOW_MIN..=WINDOW_MAX).contains(&self.window);
        let depth = (1..=DEPTH_MAX).contains(&self.depth);
        (window && depth).then_some(()).ok_or(Error::Invalid)
    }
}

/// A peer's request for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The service that it wants.
    pub service: Name,
    /// The IP address whose owner it is meant for. Any other node has to refuse it.
    pub address: Option<Gid>,
    pub(super) from: u32,
    pub(super) window: u32,
    pub(super) reserve: bool,
}

/// The result of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// Whether it did all that was asked.
    pub status: Result<(), Error>,
    /// What the peer saw of it.
    pub outcome: Outcome,
    /// Copied bytes of a request's reply.
    pub reply_len: u32,
    /// Bulk bytes of a request's reply.
    pub reply_bulk_len: u32,
}

impl Completion {
    pub(super) fn new(status: Result<(), Error>, outcome: Outcome) -> Self {
        Self {
            status,
            outcome,
            reply_len: 0,
            reply_bulk_len: 0,
        }
    }
}

/// Where a channel stands with its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// This end has asked for it.
    Opening,
    /// The peer has asked for it, and the service has not answered.
    Offered,
    /// It carries messages.
    Open,
    /// The close handshake is under way.
    Closing,
    /// Nothing more is expected of the peer but the return of loans.
    Gone,
}

/// Whom the host must wake. Each is reported once for each time that it is needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakes {
    /// Call [`Channel::next_event`] until it has nothing.
    pub client: bool,
    /// A loan has ended, so [`Channel::is_lent`] may have changed.
    pub revokers: bool,
    /// Call [`Channel::expire`] at this time, instead of any later one.
    pub timer: Option<Time>,
}

/// A channel as the admin sees it.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Its phase.
    pub phase: Phase,
    /// Whether this end opened it.
    pub opener: bool,
    /// Whether its client has stalled it.
    pub stalled: bool,
    /// Its window.
    pub window: u32,
    /// Bytes that the peer's client has not taken.
    pub unacknowledged: u32,
    /// Bytes that this end's client has not taken.
    pub waiting: u32,
    /// Operations outstanding.
    pub operations: u32,
    /// Regions exported.
    pub regions: u32,
    /// Messages, requests and replies accepted from the client.
    pub sent: u64,
    /// Those that the client has taken.
    pub received: u64,
}

struct Region<M> {
    key: u64,
    memory: M,
    access: Access,
}

/// The lanes that a channel may use.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Route {
    /// The one for its stream, if there is one.
    pub(super) home: LaneSet,
    /// Those over which it may spread a large read.
    pub(super) stripes: LaneSet,
    /// All that work.
    pub(super) running: LaneSet,
}

/// The progress of [`Command::Reserve`](super::dma::Command::Reserve).
#[derive(Default)]
struct Reservation {
    asked: LaneSet,
    made: LaneSet,
    /// Whether any lane has ever had it.
    was_made: bool,
}

/// What a channel needs of its session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    /// Room in the frames of these lanes.
    pub(super) output: LaneSet,
    /// The devices of these.
    pub(super) commands: LaneSet,
    /// To be forgotten.
    pub(super) finished: bool,
}

impl Needs {
    pub(super) fn with(self, other: Self) -> Self {
        Self {
            output: self.output | other.output,
            commands: self.commands | other.commands,
            finished: self.finished | other.finished,
        }
    }
}

/// A channel needs more than its session knows. For [`Session::grant`](super::session::Session::grant).
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub(super) id: u32,
    pub(super) needs: Needs,
}

/// Chunks that are to be sent.
#[derive(Default)]
struct Due {
    open: bool,
    accept: bool,
    ack: bool,
    close: bool,
}

/// How the channel ends.
#[derive(Default)]
struct Ending {
    /// What the peer is told, and what the client is.
    reason: Option<Error>,
    error: Option<Error>,
    peer_closed: bool,
    /// The peer has sent `Reset`, and needs none.
    peer_forgot: bool,
    ticks: u8,
    /// Every message and operation has its outcome.
    settled: bool,
}

/// One end of a channel.
pub struct Channel<H: Host> {
    config: Config,
    opener: bool,
    phase: Phase,
    /// This end's ID while it is in a session, and the peer's once it is known; else 0.
    local: u32,
    remote: u32,
    outbound: Outbound<H>,
    inbound: Inbound<H>,
    /// What the peer was last told of `inbound.taken()`.
    told: u64,
    ops: Ops<H>,
    regions: H::Array<Option<Region<H::Memory>>>,
    route: Route,
    /// The peer's end is known to be open, so chunks may overtake each other on their way to it.
    peer_is_open: bool,
    lender: Lender<H>,
    borrower: Borrower<H>,
    signals: Signals,
    /// The serial number of the latest write.
    last_write: u64,
    reservation: Reservation,
    /// Nothing more is mapped until the next tick.
    postponed: bool,
    due: Due,
    ending: Ending,
    client: events::Client,
    /// See [`Offer::address`].
    address: Option<Gid>,
    /// The peer has said that it does not have that address.
    misdirected: bool,
    open_deadline: Time,
    /// No deadline is earlier than this.
    next_deadline: Time,
    /// What the session knows, or is about to be told, that it has to do.
    scheduled: Needs,
    wakes: Wakes,
    sent: u64,
    received: u64,
}

impl<H: Host> Channel<H> {
    /// Makes the end that asks for a channel, and gives up at `deadline`.
    pub fn open(config: Config, deadline: Time) -> Result<Self, Error> {
        let mut channel = Self::new(config, Phase::Opening, 0)?;
        channel.open_deadline = deadline;
        channel.wake_at(deadline);
        Ok(channel)
    }

    /// Makes the end that a peer has asked for. Its first event is [`Event::Accept`].
    pub fn offered(mut config: Config, offer: &Offer) -> Result<Self, Error> {
        config.window = config.window.min(offer.window);
        config.reserve |= offer.reserve;
        Self::new(config, Phase::Offered, offer.from)
    }

    fn new(config: Config, phase: Phase, remote: u32) -> Result<Self, Error> {
        config.check()?;
        let opener = phase == Phase::Opening;
        Ok(Self {
            config,
            opener,
            phase,
            local: 0,
            remote,
            outbound: Outbound::new(config.window)?,
            inbound: Inbound::new(config.window)?,
            told: 0,
            ops: Ops::new(config.depth)?,
            regions: H::array(REGIONS_MAX, || None)?,
            route: Route::default(),
            peer_is_open: opener,
            lender: Lender::new()?,
            borrower: Borrower::new()?,
            signals: Signals::default(),
            last_write: 0,
            reservation: Reservation::default(),
            postponed: false,
            due: Due::default(),
            ending: Ending::default(),
            client: events::Client::new(opener),
            address: None,
            misdirected: false,
            open_deadline: NEVER,
            next_deadline: NEVER,
            scheduled: Needs::default(),
            wakes: Wakes::default(),
            sent: 0,
            received: 0,
        })
    }

    /// Has the channel open only if the peer of its next session still has this address.
    pub fn expect_address(&mut self, address: Option<Gid>) {
        (self.address, self.misdirected) = (address, false);
    }

    /// The address that the peer turned out not to have. The channel is waiting to be moved.
    pub fn misdirected(&self) -> Option<Gid> {
        self.address
            .filter(|_| self.misdirected && self.is_opening())
    }

    /// This end's ID in its session, or 0.
    pub fn id(&self) -> u32 {
        self.local
    }

    /// Whom to wake.
    #[inline]
    pub fn wakes(&mut self) -> Wakes {
        let mut wakes = take(&mut self.wakes);
        wakes.client = self.wake_client();
        wakes
    }

    /// What its session has to be told, once.
    #[inline]
    pub fn request(&mut self) -> Option<Request> {
        let known = self.scheduled;
        self.scheduled = self.schedule().with(known);
        let (id, needs) = (self.local, self.scheduled);
        (needs != known && id != 0).then_some(Request { id, needs })
    }

    /// How it stands.
    pub fn status(&self) -> Status {
        Status {
            phase: self.phase,
            opener: self.opener,
            stalled: self.client.stalled,
            window: self.config.window,
            unacknowledged: self.outbound.used() as u32,
            waiting: self.inbound.waiting() as u32,
            operations: self.ops.len() as u32,
            regions: self.regions.iter().flatten().count() as u32,
            sent: self.sent,
            received: self.received,
        }
    }

    fn wake_at(&mut self, deadline: Time) {
        if deadline < self.next_deadline {
            self.next_deadline = deadline;
            self.wakes.timer = Some(deadline);
        }
    }

    /// Gives up whatever has passed its deadline.
    pub fn expire(&mut self, now: Time) {
        if now >= self.next_deadline {
            self.next_deadline = NEVER;
            if self.phase == Phase::Opening && now >= self.open_deadline {
                self.lose(Error::TimedOut);
            } else if self.phase == Phase::Opening {
                self.wake_at(self.open_deadline);
            }
            for index in self.ops.indices() {
                match self.ops.get(index) {
                    Some(entry) if entry.stage == Stage::Settled => {}
                    Some(entry) if entry.deadline <= now => self.give_up(index, Error::TimedOut),
                    Some(entry) => self.wake_at(entry.deadline),
                    None => {}
                }
            }
            self.advance();
        }
        self.wakes.timer = Some(self.next_deadline).filter(|&time| time != NEVER);
    }

    /// Gives an operation its result, and starts to get its memory back.
    fn settle(&mut self, index: u16, result: Completion) {
        let Some(entry) = self.ops.get_mut(index) else {
            return;
        };
        entry.result = result;
        if let Some(start) = entry.offset.filter(|_| !entry.is_remote()) {
            self.lender.recall(true, start);
        }
        self.ops.advance(index, Stage::Settled);
        for track in Track::ALL {
            let transfer = self.borrower.transfer(track);
            if transfer.is_some_and(|transfer| transfer.op == Some(index)) {
                self.borrower.abandon(track);
            }
        }
    }

    /// Ends an operation without asking the peer.
    fn give_up(&mut self, index: u16, error: Error) {
        let Some(entry) = self.ops.get(index) else {
            return;
        };
        let transfer = self.borrower.transfer(Track::Region);
        let started = transfer.is_some_and(|it| it.op == Some(index) && it.started);
        let outcome = match (entry.stage, entry.offset) {
            (Stage::Posted, Some(start)) if !self.outbound.void(start) => Outcome::Unknown,
            (Stage::Asked, _) => Outcome::Delivered,
            _ if started => Outcome::Unknown,
            _ => Outcome::NotDelivered,
        };
        self.settle(index, Completion::new(Err(error), outcome));
    }

    fn give_up_all(&mut self, stage: Stage) {
        while let Some((index, _)) = self.ops.first(stage) {
            self.give_up(index, Error::Ended);
        }
    }

    /// The peer's client has taken the records before `taken`.
    fn acknowledge(&mut self, taken: u64) -> Result<(), Violation> {
        if self.ending.settled {
            return Ok(());
        }
        let plain = self.outbound.acknowledge(taken)?;
        self.client.count_sent(Outcome::Delivered, plain);
        while let Some((index, entry)) = self.ops.first(Stage::Posted) {
            if entry.offset >= Some(taken) {
                break;
            } else if entry.purpose == Purpose::Request {
                self.ops.advance(index, Stage::Asked);
            } else {
                self.settle(index, Completion::new(Ok(()), Outcome::Delivered));
            }
        }
        Ok(())
    }

    /// Starts whatever has become possible. Follows every change of state.
    #[inline(always)]
    fn advance(&mut self) {
        if self.ops.len() > 0 || self.signals.is_holding() || self.borrower.has_transfer() {
            self.advance_operations();
        }
    }

    fn advance_operations(&mut self) {
        self.post_replies();
        self.advance_regions();
        let fetch = self.borrower.transfer(Track::Bulk);
        if fetch.and_then(Transfer::finished) == Some(Err(Error::Cancelled)) {
            self.borrower.clear(Track::Bulk);
        }
        self.look_ahead();
        if self.signals.is_holding() {
            let moving = self.borrower.transfer(Track::Region).and_then(|it| it.op);
            let oldest = moving.and_then(|index| self.ops.get(index));
            self.signals
                .release(oldest.map_or(u64::MAX, |entry| entry.serial));
        }
    }

    fn look_ahead(&mut self) {
        if self.phase == Phase::Open && self.borrower.wants_upcoming() {
            if let Some((key, len)) = self.inbound.next_bulk() {
                self.borrower.expect(Some(Upcoming { key, len }));
            }
        }
    }

    /// Takes reads and writes one at a time, which keeps them in order on any device.
    fn advance_regions(&mut self) {
        loop {
            if let Some(transfer) = self.borrower.transfer(Track::Region) {
                let (Some(result), Some(index)) = (transfer.finished(), transfer.op) else {
                    return;
                };
                match result {
                    Ok(()) => self.settle(index, Completion::new(Ok(()), Outcome::Delivered)),
                    Err(Error::Cancelled) => {}
                    Err(error) => self.give_up(index, error),
                }
                self.borrower.clear(Track::Region);
            }
            let Some((index, entry)) = self.ops.first(Stage::Remote) else {
                return;
            };
            // No region reaches this far, so the peer refuses it like any offset outside.
            let offset = entry.offset.unwrap_or(0).min(BULK_MAX.into()) as u32;
            let key = entry.key;
            let access = match entry.purpose {
                Purpose::Write => Access::WRITE,
                _ => Access::READ,
            };
            let (memory, place) = (entry.op.bulk(), Place { key, offset });
            let transfer = Transfer::new(memory.clone(), place, memory.size(), access, Some(index));
            self.borrower.start(Track::Region, transfer);
        }
    }

    /// Stops delivery both ways and starts the close handshake, with `reason` for the peer.
    fn shut(&mut self, reason: Error) {
        if self.phase >= Phase::Closing {
            return;
        }
        // Until the peer has answered, there is no ID to send a `Close` to.
        let opening = replace(&mut self.phase, Phase::Closing) == Phase::Opening;
        if opening && self.remote == 0 {
            self.phase = Phase::Gone;
        }
        self.ending.reason = Some(reason);
        (self.due.open, self.due.close) = (false, true);
        self.give_up_all(Stage::Waiting);
        self.give_up_all(Stage::Remote);
        self.regions.iter_mut().for_each(|region| *region = None);
        self.lender.recall_all();
        self.borrower.expect(None);
        self.borrower.abandon(Track::Bulk);
        self.borrower.recall(self.borrower.lanes(), 0..SLOTS);
        if self.phase == Phase::Gone {
            self.settle_all();
        }
        self.advance();
    }

    /// Ends the channel for a reason that both clients are told.
    fn abort(&mut self, error: Error) {
        self.ending.error.get_or_insert(error);
        self.shut(error);
    }

    /// Ends the channel with no further word from the peer.
    pub fn lose(&mut self, error: Error) {
        self.abort(error);
        self.phase = Phase::Gone;
        self.borrower.lift_fence();
        self.settle_all();
        self.advance();
    }

    /// Gives an outcome to all that is not acknowledged, now that no more will be.
    fn settle_all(&mut self) {
        if replace(&mut self.ending.settled, true) {
            return;
        }
        let doubtful = match self.ending.peer_closed {
            true => self.outbound.acked(),
            false => self.outbound.departed(),
        };
        let unknown = self.outbound.plain_before(doubtful);
        let rest = self.outbound.plain_before(u64::MAX) - unknown;
        self.client.count_sent(Outcome::Unknown, unknown);
        self.client.count_sent(Outcome::NotDelivered, rest);
        self.give_up_all(Stage::Asked);
        while let Some((index, entry)) = self.ops.first(Stage::Posted) {
            let outcome = match entry.offset < Some(doubtful) {
                true => Outcome::Unknown,
                false => Outcome::NotDelivered,
            };
            self.settle(index, Completion::new(Err(Error::Ended), outcome));
        }
    }

    /// Whether no device can touch any memory of this channel.
    fn is_quiet(&self) -> bool {
        self.lender.is_quiet() && self.borrower.is_quiet()
    }
}
