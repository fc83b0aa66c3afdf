// SPDX-License-Identifier: GPL-2.0

//! One end of a channel.
//!
//! | caller | calls | module |
//! |---|---|---|
//! | the client | to send, and to export | `submit` |
//! | whoever has the [`Callbacks`] | [`Channel::next_event`], and the answers to it | `events`, `deliver` |
//! | a queue | with chunks and completions, and for its frames | `receive`, `transmit`, `short` |
//! | the session | as queues come and go, and time passes | `route` |
//!
//! After any call the host serves [`Channel::poll_wakes`]. Unless a queue made the call, the host
//! then drops the lock and passes on what [`Channel::poll_request`] gave.

mod borrower;
mod buffers;
mod deliver;
mod eager;
mod events;
mod fetch;
mod keys;
mod leases;
mod lender;
mod ops;
mod outcomes;
mod receive;
mod ring;
mod route;
mod short;
mod signal;
mod stream;
mod submit;
mod transfer;
mod transmit;

pub(crate) use borrower::Route;
pub use buffers::{Buffers, Sizes};
pub use deliver::direct_data;
pub use events::{Callbacks, Event, Verdict};
pub use fetch::Incoming;
pub use ops::Completion;
pub(crate) use receive::Sequel;
pub(crate) use short::Arrival;
pub(crate) use stream::Record;
pub use submit::Action;
pub use transmit::{Request, Urgency};

use self::buffers::{Bulk, Resizing};
use self::eager::Recalls;
use self::ops::Ops;
use self::signal::Signals;
use self::stream::{Inbound, Outbound};
use super::device::Refusal;
use super::polling::Mode;
use super::set::{QueueSet, CHANNEL_QUEUES};
use super::{Error, Host, Name, Time, DEPTH_MAX, NEVER, WINDOW_MAX, WINDOW_MIN};
use crate::proto::gid::Gid;
use core::mem::take;

/// A shared reference to a channel, which any lock may be held to drop.
pub trait ChannelHandle: Clone {
    /// The host that it belongs to.
    type Host: Host;

    /// Calls `f` under the channel's lock, and then serves [`Channel::poll_wakes`].
    fn with<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;

    /// The same, and then passes on the channel's requests. The caller holds no queue's lock.
    fn update<R>(&self, f: impl FnOnce(&mut Channel<Self::Host>) -> R) -> R;

    /// The CPU that the channel belongs to, or else the one on which it last woke its session.
    fn cpu(&self) -> u32;

    /// How its client would have queues wait.
    fn poll_hint(&self) -> Mode {
        Mode::Adaptive
    }
}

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
    /// Whether the client has buffers for bulk data.
    pub takes_bulk: bool,
    /// Whether the callbacks of traffic may be made from a completion.
    pub atomic: bool,
    /// Whether this end's memory grows and shrinks.
    pub elastic: bool,
    /// Whether the client gives buffers ahead of their turn, and takes replies in any order.
    pub pipeline: bool,
    /// The CPU that it belongs to.
    pub cpu: Option<u32>,
}

impl Config {
    /// One with no option.
    pub fn new(service: Name, window: u32, depth: u32) -> Self {
        Self {
            service,
            window,
            depth,
            reserve: false,
            confirm: false,
            takes_bulk: false,
            atomic: false,
            elastic: false,
            pipeline: false,
            cpu: None,
        }
    }

    /// Checks the limits.
    pub fn check(&self) -> Result<(), Error> {
        let window = (WINDOW_MIN..=WINDOW_MAX).contains(&self.window);
        let depth = (1..=DEPTH_MAX).contains(&self.depth);
        let is_sound = window && depth && !(self.reserve && self.elastic);
        is_sound.then_some(()).ok_or(Error::Invalid)
    }
}

/// A peer's request for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// The service that it wants.
    pub service: Name,
    /// The IP address whose owner it is meant for. Any other node has to refuse it.
    pub address: Option<Gid>,
    pub(crate) from: u32,
    pub(crate) window: u32,
    pub(crate) reserve: bool,
    /// Whether the peer would send again what an elastic channel had no room for.
    pub(crate) rewinds: bool,
}

impl Offer {
    /// What a service's configuration comes to for this channel.
    pub fn settle(&self, mut config: Config) -> Config {
        config.window = config.window.min(self.window);
        config.reserve |= self.reserve;
        config.elastic &= self.rewinds && !config.reserve;
        config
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy_derive::IntoBytes)]
#[repr(C, align(8))]
pub struct Wakes {
    /// Call [`Channel::start_callbacks`], where sleeping is allowed.
    pub client: bool,
    /// A loan has ended, so [`Channel::is_lent`] may have changed.
    pub revokers: bool,
    /// Call [`Session::visit`](super::session::Session::visit).
    pub session: bool,
    /// Call [`Channel::expire`] at [`Channel::deadline`], instead of any later time.
    pub timer: bool,
    /// Bytes of the stream that are being sent again.
    pub replayed: u32,
}

impl Wakes {
    /// Whether there is anybody to wake.
    #[inline(always)]
    pub fn is_any(self) -> bool {
        let word: u64 = zerocopy::transmute!(self);
        word != 0
    }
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
    /// The index of the lane on which it sends.
    pub lane: Option<usize>,
}

/// Chunks that are to be sent.
#[derive(Default)]
struct Due {
    open: bool,
    accept: bool,
    ack: Urgency,
    rewind: bool,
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
    /// What both nodes have of [`FEATURES`](super::hello::FEATURES).
    features: u64,
    /// See [`Offer::address`].
    address: Option<Gid>,
    /// The peer has said that it does not have that address.
    misdirected: bool,
    due: Due,
    ending: Ending,

    outbound: Outbound<H>,
    /// The end of the last record of an operation.
    operations_end: u64,
    inbound: Inbound<H>,
    /// What the peer was last told of `inbound.taken()`.
    told: u64,
    signals: Signals,
    ops: Ops<H>,
    /// The serial number of the latest write.
    last_write: u64,
    client: events::Client<H>,
    resizing: Resizing,

    bulk: Bulk<H>,
    recalls: Recalls,
    /// Bulk bytes that travel in frames and have not been acknowledged.
    copied: u32,

    route: Route,
    /// Those of `route.running`, by their index.
    queues: [Option<H::QueueRef>; CHANNEL_QUEUES],
    /// What each knows, or is about to be told, of the channel's needs.
    scheduled: [Urgency; CHANNEL_QUEUES],
    /// Those that have refused work, and will give the channel another turn. The latest's reason.
    blocked: QueueSet,
    refusal: Option<Refusal>,
    /// Those that have set MRs aside, and whether any ever has.
    reserved: QueueSet,
    was_reserved: bool,
    /// The peer's end is known to be open, so chunks may overtake each other on their way to it.
    peer_is_open: bool,
    upkeep: route::Upkeep,

    open_deadline: Time,
    /// With which it ends if that passes.
    open_error: Error,
    /// No deadline is earlier than this.
    next_deadline: Time,
    wakes: Wakes,
    /// See the module `short`.
    is_calm: bool,
    is_short: bool,
    sent: u64,
    received: u64,
}

impl<H: Host> Channel<H> {
    /// Makes the end that asks for a channel, and gives up at `deadline`. [`Self::equip`] follows.
    pub fn open(config: Config, deadline: Time) -> Self {
        let mut channel = Self::new(config, Phase::Opening, 0);
        channel.open_deadline = deadline;
        channel.wake_at(deadline);
        channel
    }

    /// Makes the end that a peer has asked for. Its first event is [`Event::Accept`].
    pub fn offered(config: Config, offer: &Offer) -> Self {
        Self::new(config, Phase::Offered, offer.from)
    }

    #[inline(always)]
    fn new(config: Config, phase: Phase, remote: u32) -> Self {
        let opener = phase == Phase::Opening;
        Self {
            config,
            opener,
            phase,
            local: 0,
            remote,
            features: 0,
            address: None,
            misdirected: false,
            due: Due::default(),
            ending: Ending::default(),
            outbound: Outbound::new(),
            operations_end: 0,
            inbound: Inbound::new(),
            told: 0,
            signals: Signals::default(),
            ops: Ops::new(config.depth),
            last_write: 0,
            client: events::Client::new(opener),
            resizing: Resizing::default(),
            bulk: Bulk::default(),
            recalls: Recalls::default(),
            copied: 0,
            route: Route::default(),
            queues: Default::default(),
            scheduled: Default::default(),
            blocked: QueueSet::NONE,
            refusal: None,
            reserved: QueueSet::NONE,
            was_reserved: false,
            peer_is_open: opener,
            upkeep: route::Upkeep::default(),
            open_deadline: NEVER,
            open_error: Error::TimedOut,
            next_deadline: NEVER,
            wakes: Wakes::default(),
            is_calm: false,
            is_short: false,
            sent: 0,
            received: 0,
        }
    }

    /// Gives a new channel its handler, and the buffers from [`Buffers::initial`].
    pub fn equip(&mut self, handler: H::Handler, buffers: &mut Buffers<H>) {
        let scratch = Default::default();
        let mut callbacks = Callbacks { handler, scratch };
        self.exchange(buffers, &mut callbacks);
        self.client.callbacks = Some(callbacks);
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

    /// How it is set up.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whether this end waits for the peer's answer.
    pub fn is_opening(&self) -> bool {
        self.phase == Phase::Opening
    }

    /// Whom to wake.
    #[inline(always)]
    pub fn poll_wakes(&mut self) -> Wakes {
        if !take(&mut self.is_short) {
            self.review();
        }
        take(&mut self.wakes)
    }

    #[inline(never)]
    fn review(&mut self) {
        self.is_calm = self.check_calm();
        if self.phase == Phase::Gone {
            self.review_end();
        }
        self.wakes.client |= self.wake_client();
    }

    #[cold]
    fn review_end(&mut self) {
        self.wakes.session |= self.local != 0 && self.is_quiet();
    }

    /// What the admin sees.
    pub fn status(&self) -> Status {
        Status {
            phase: self.phase,
            opener: self.opener,
            stalled: self.client.stalled,
            window: self.config.window,
            unacknowledged: self.outbound.used() as u32,
            waiting: self.inbound.waiting() as u32,
            operations: self.ops.len() as u32,
            regions: self.bulk.regions.iter().flatten().count() as u32,
            sent: self.sent,
            received: self.received,
            lane: self.route.home.first().map(|queue| queue / 2),
        }
    }

    /// No deadline is earlier than this.
    pub fn deadline(&self) -> Time {
        self.next_deadline
    }

    fn wake_at(&mut self, deadline: Time) {
        if deadline < self.next_deadline {
            (self.next_deadline, self.wakes.timer) = (deadline, true);
        }
    }
}
