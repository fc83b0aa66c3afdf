// SPDX-License-Identifier: GPL-2.0

//! A connection: one channel, with the queues and the states that make it behave as TCP does.
//!
//! The connection exists before `accept()` gives it a socket, and stays after `close()` until its
//! data is delivered. Where a rule here looks odd, TCP has it, and programs depend on it.

mod dial;
mod events;
mod inbound;
mod outbound;
mod reader;
mod segments;
mod spin;

pub(crate) use self::{dial::Dial, events::Events, segments::Segment};
use self::{
    inbound::Inbound,
    outbound::{Ending, Outbound},
    reader::Reader,
    segments::{Segments, Signals},
    spin::SpinPolicy,
};
use crate::{
    namespace::Lease,
    os::{
        constants::*, new_bh_lock, BhGuard, BhLock, Cgroup, ModuleRef, OpenSocket, Sock, Timeout,
        Wake,
    },
    socket::{Kind, Via},
    users::Payer,
    wire::{self, Reason},
};
use core::{mem::replace, net::SocketAddr};
use ferry::{Channel, Dest};
use kernel::{
    new_mutex,
    prelude::*,
    sizes::SZ_1M,
    sync::{Arc, Mutex},
};

/// The bytes that each direction may buffer, unless the program sets `SO_SNDBUF` or `SO_RCVBUF`.
const BUFFER_DEFAULT: usize = SZ_1M;
/// How long a closed connection waits for a peer that takes no data. TCP waits about as long.
const ORPHAN_SECONDS: u32 = 240;

/// The `MSG_*` flags of a call.
#[derive(Clone, Copy)]
pub(crate) struct CallFlags(pub(crate) u32);

impl CallFlags {
    fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    pub(crate) fn may_block(self) -> bool {
        !self.has(FERRY_SOCK_DONTWAIT)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    /// Connecting has failed, and TCP has the socket: to connect it for this reason, or else to
    /// report the error.
    GivenUp(Option<Reason>),
    /// The program has stopped the connecting.
    Cancelled,
    Open,
    /// Either end has reset the connection, or the peer is lost.
    Reset,
}

/// All of a connection that the channel's callbacks touch.
struct State {
    phase: Phase,
    /// `None` before `accept()` and after `close()`.
    sock: Option<Sock>,
    /// The error for the socket that `accept()` will make.
    early_error: Option<Error>,
    /// The listener's options, which hold until then.
    early_options: ferry_sock_options,
    /// The peer's GID or IP address, once the channel has been connected.
    fabric_address: Option<Dest<'static>>,
    /// `None` once the channel has been closed, and between two attempts to connect.
    channel: Option<Channel<Events>>,
    /// The channels whose last callback has not run.
    live_channels: u32,
    /// `None` once Ferry has given up connecting, or the connection has ended after `close()`.
    payer: Option<Payer>,
    inbound: Inbound,
    outbound: Outbound,
    signals: Signals,
    spin: SpinPolicy,
    /// A `connect()` has returned 0, or the connection was accepted or shut down.
    is_reported: bool,
    /// The program has shut the receiving side down.
    has_stopped_reading: bool,
    /// The peer has sent its last byte.
    has_eof: bool,
    /// The peer's socket is closed, so TCP would answer more data with a reset.
    is_peer_closed: bool,
    /// A reset takes effect once the peer's earlier data has arrived, or has no room.
    is_reset_due: bool,
    /// The ticks since the socket was closed, or since the peer last took data after that.
    orphan_ticks: Option<u32>,
}

impl State {
    fn wake(&self, whom: Wake) {
        if let Some(sock) = &self.sock {
            sock.wake(whom);
        }
    }

    fn options(&self) -> ferry_sock_options {
        self.sock.as_ref().map_or(self.early_options, Sock::options)
    }

    fn may_send(&self) -> bool {
        self.phase == Phase::Open && self.outbound.ending.is_none()
    }

    /// Whether a reader gets the end of the file, or the error, when there is no data.
    fn is_read_shut(&self) -> bool {
        self.has_eof || self.has_stopped_reading || self.phase == Phase::Reset
    }

    fn tcp_state(&self) -> u32 {
        match (
            self.phase,
            self.has_eof,
            self.may_send(),
            self.outbound.is_flushed(),
        ) {
            (Phase::Connecting, ..) => TCP_SYN_SENT,
            (Phase::Open, false, true, _) => TCP_ESTABLISHED,
            (Phase::Open, true, true, _) => TCP_CLOSE_WAIT,
            (Phase::Open, false, false, false) => TCP_FIN_WAIT1,
            (Phase::Open, false, false, true) => TCP_FIN_WAIT2,
            (Phase::Open, true, false, false) => TCP_LAST_ACK,
            _ => TCP_CLOSE,
        }
    }

    /// Ends the connection at this end. The data that has arrived stays readable.
    fn fail(&mut self, error: Error) {
        if self.tcp_state() != TCP_CLOSE {
            match &self.sock {
                Some(sock) => sock.set_error(error),
                None => self.early_error = Some(error),
            }
        }
        self.phase = Phase::Reset;
        self.wake(Wake::All);
    }

    /// The peer has reset the connection, or is lost.
    fn lose_peer(&mut self, error: Error) {
        if self.phase == Phase::Open {
            self.fail(error);
        }
        self.outbound.discard();
        if let Some(channel) = self.channel.take() {
            channel.abort();
        }
    }

    fn reset_by_peer(&mut self) {
        self.lose_peer(if self.tcp_state() == TCP_CLOSE_WAIT {
            EPIPE
        } else {
            ECONNRESET
        });
    }

    /// Acts on a reset that is due, unless more of the peer's data may still arrive.
    fn check_reset(&mut self) {
        let takes_no_more = self.has_eof || self.inbound.is_full() || self.orphan_ticks.is_some();
        if self.is_reset_due && takes_no_more {
            self.reset_by_peer();
        }
    }

    /// Resets the peer, after the data that is queued for it.
    fn send_reset(&mut self) {
        self.outbound.end(Ending::Reset);
        self.outbound.signal(wire::SIGNAL_RESET);
        self.transmit();
    }
}

/// Shared by its socket and its channel's handler. The last reference is dropped in process
/// context.
#[pin_data]
pub(crate) struct Connection {
    kind: Kind,
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
    /// Pays for the data that arrives.
    cgroup: Arc<Cgroup>,
    #[pin]
    state: BhLock<State>,
    /// Held while a channel is opened, and while TCP takes over. `None` at the accepting end.
    #[pin]
    dialling: Mutex<Option<dial::Attempts>>,
    /// Keeps the data of one `send()` together, unless that call has to wait.
    #[pin]
    sender: Mutex<()>,
    #[pin]
    reader: Mutex<Reader>,
    #[pin]
    segments: Mutex<Segments>,
    pub(crate) lease: Lease,
    /// Dropped after the lease, so that unloading finds the client unused.
    _module: ModuleRef,
}

impl Connection {
    fn new(
        kind: Kind,
        local: SocketAddr,
        peer: SocketAddr,
        payer: Payer,
        lease: Lease,
        phase: Phase,
    ) -> Result<Arc<Self>> {
        let cgroup = payer.cgroup.clone();
        let state = State {
            phase,
            sock: None,
            early_error: None,
            early_options: Default::default(),
            fabric_address: None,
            channel: None,
            live_channels: 0,
            inbound: Inbound::new(&payer),
            outbound: Outbound::new(&payer),
            payer: Some(payer),
            signals: Signals::default(),
            spin: SpinPolicy::default(),
            is_reported: phase == Phase::Open,
            has_stopped_reading: false,
            has_eof: false,
            is_peer_closed: false,
            is_reset_due: false,
            orphan_ticks: None,
        };
        let init = pin_init!(Self {
            kind,
            local,
            peer,
            cgroup,
            state <- new_bh_lock!(state),
            dialling <- new_mutex!(None),
            sender <- new_mutex!(()),
            reader <- new_mutex!(Reader::default()),
            segments <- new_mutex!(Segments::default()),
            lease,
            _module: ModuleRef::new(),
        });
        Arc::pin_init(init, GFP_KERNEL_ACCOUNT)
    }

    /// The connection for a channel that is about to be accepted.
    pub(crate) fn accepted(
        kind: Kind,
        local: SocketAddr,
        peer: SocketAddr,
        payer: Payer,
        lease: Lease,
        listener: &Sock,
    ) -> Result<Arc<Self>> {
        let this = Self::new(kind, local, peer, payer, lease, Phase::Open)?;
        this.lock().early_options = listener.options();
        Ok(this)
    }

    fn lock(&self) -> BhGuard<'_, State> {
        self.state.lock()
    }

    pub(crate) fn set_channel(&self, channel: Channel<Events>) {
        self.cgroup.pay_for(&channel);
        let mut state = self.lock();
        state.channel = Some(channel);
        // The channel's callbacks may have run already, and found no channel to act on.
        if state.phase == Phase::Reset {
            state.lose_peer(ECONNRESET);
        }
        state.transmit();
        state.resume_if_due();
    }

    pub(crate) fn set_sock(&self, sock: Sock) {
        let mut state = self.lock();
        if let Some(error) = state.early_error.take() {
            sock.set_error(error);
        }
        state.sock = Some(sock);
    }

    pub(crate) fn via(&self) -> Via {
        match self.lock().phase {
            Phase::Open | Phase::Reset => Via::Ferry,
            Phase::GivenUp(Some(reason)) => Via::Tcp(reason),
            Phase::Connecting | Phase::GivenUp(None) | Phase::Cancelled => Via::None,
        }
    }

    /// The state in which TCP would be.
    pub(crate) fn tcp_state(&self) -> u32 {
        self.lock().tcp_state()
    }

    /// The result of `getpeername()`.
    pub(crate) fn peer_name(&self) -> Result<SocketAddr> {
        match self.tcp_state() {
            TCP_SYN_SENT | TCP_CLOSE => Err(ENOTCONN),
            _ => Ok(self.peer),
        }
    }

    /// The peer's GID or IP address on a lane of the session.
    pub(crate) fn fabric_address(&self) -> Option<Dest<'static>> {
        let state = self.lock();
        state
            .fabric_address
            .or_else(|| state.channel.as_ref()?.peer().ok()?.address)
    }

    /// The events of `poll()`, or `None` if TCP has the socket.
    pub(crate) fn poll(&self) -> Option<u32> {
        let mut state = self.lock();
        // The program may have raised `SO_RCVLOWAT` above what a stall has left unread.
        state.resume_if_due();
        match state.phase {
            Phase::Connecting => return Some(0),
            Phase::GivenUp(_) | Phase::Cancelled => return None,
            Phase::Open | Phase::Reset => {}
        }
        let low_water = match self.kind {
            Kind::Stream => state.options().recv_low_water as usize,
            Kind::Packet => 1,
        };
        let events = [
            (FERRY_SOCK_IN, state.inbound.is_readable(low_water)),
            (FERRY_SOCK_IN | FERRY_SOCK_RDHUP, state.is_read_shut()),
            (
                FERRY_SOCK_OUT,
                state.outbound.is_writable() || !state.may_send(),
            ),
            (FERRY_SOCK_HUP, state.is_read_shut() && !state.may_send()),
            (
                FERRY_SOCK_ERR,
                state.sock.as_ref().is_some_and(Sock::polls_error),
            ),
        ];
        Some(events.into_iter().fold(
            0,
            |all, (bits, is_set)| if is_set { all | bits } else { all },
        ))
    }

    pub(crate) fn shutdown(&self, stops_reading: bool, stops_sending: bool) -> Result {
        let mut state = self.lock();
        let was_closed = state.tcp_state() == TCP_CLOSE;
        state.is_reported = true;
        state.has_stopped_reading |= stops_reading;
        if stops_sending && state.may_send() {
            state.outbound.end(Ending::Eof);
            state.transmit();
        }
        state.wake(Wake::All);
        if was_closed {
            return Err(ENOTCONN);
        }
        Ok(())
    }

    /// Takes the connection from its socket, and leaves it to deliver what was sent.
    fn orphan(self: &Arc<Self>, wants_reset: bool) {
        if self.cancel() {
            return;
        }
        let mut state = self.lock();
        state.orphan_ticks = Some(0);
        if state.phase == Phase::Open && state.tcp_state() != TCP_CLOSE {
            // Unread data is lost, and the peer must not believe otherwise.
            if wants_reset || state.inbound.unread() > 0 {
                state.send_reset();
            } else {
                state.outbound.end(Ending::Eof);
                let signal = wire::closed_signal(state.inbound.total_read());
                state.outbound.signal(signal);
            }
        }
        state.check_reset();
        state.resume_if_due();
        state.transmit();
        let is_pending = state.channel.is_some();
        drop(state);
        if is_pending {
            self.tick_later();
        }
        self.discard_input();
        self.drop_segments();
    }

    /// `close()`. With `SO_LINGER`, this waits until the peer has taken the data.
    pub(crate) fn close(self: &Arc<Self>, open: Option<OpenSocket<'_>>, linger: Option<Timeout>) {
        self.orphan(linger == Some(Timeout::NONE));
        if let (Some(open), Some(mut timeout)) = (open, linger) {
            // As in TCP, neither the timeout nor a signal is an error.
            _ = open.wait(&mut timeout, || self.lock().live_channels == 0);
        }
        let _sock = self.lock().sock.take();
    }

    /// Ends a connection that has no socket.
    pub(crate) fn close_with_reset(self: &Arc<Self>) {
        self.orphan(true);
    }

    /// Resets the connection, while its socket stays open for another.
    pub(crate) fn disconnect(self: &Arc<Self>) {
        self.orphan(true);
        let mut state = self.lock();
        match state.phase {
            Phase::Open => state.fail(ECONNRESET),
            _ => state.wake(Wake::All),
        }
        let _sock = state.sock.take();
        drop(state);
    }

    fn tick_later(self: &Arc<Self>) {
        if self.lease.namespace.tick_later(self.clone()).is_err() {
            self.time_out(ENOMEM);
        }
    }

    /// Gives up whatever the ticks were timing.
    fn time_out(&self, error: Error) {
        self.give_up(Reason::of(error), error);
        self.lock().lose_peer(error);
    }

    /// Times a closed connection that still has data, or connects again to a busy listener.
    pub(crate) fn tick(self: &Arc<Self>) {
        let mut state = self.lock();
        match (state.phase, state.orphan_ticks) {
            (Phase::Connecting, _) => {
                drop(state);
                self.dial();
            }
            (_, Some(ticks)) if state.channel.is_some() && ticks < ORPHAN_SECONDS => {
                state.orphan_ticks = Some(ticks + 1);
                drop(state);
                self.tick_later();
            }
            (_, Some(_)) => state.lose_peer(ETIMEDOUT),
            (_, None) => {}
        }
    }

    /// Fails with `EISCONN` if the program knows already that the connection was made.
    pub(crate) fn report_connected(&self) -> Result {
        if replace(&mut self.lock().is_reported, true) {
            return Err(EISCONN);
        }
        Ok(())
    }
}
