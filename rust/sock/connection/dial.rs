// SPDX-License-Identifier: GPL-2.0

//! Opening a connection's channel, and handing the socket to TCP if that fails.

use super::{Connection, Events, Phase};
use crate::{
    namespace::{Counter, Lease},
    os::{OpenSocket, Sock, Timeout, Wake},
    socket::Kind,
    users::Payer,
    wire::{self, ConnectData, Reason, Refusal},
};
use core::net::SocketAddr;
use ferry::{Dest, Query, Target};
use kernel::{prelude::*, str::CString, sync::Arc};

/// How often to ask a listener whose queue is full, once a second. TCP gives up after as long.
const ATTEMPTS_MAX: u32 = 127;

/// Whom to connect to, and for how long.
pub(crate) struct Dial {
    /// The peer's GID or name, instead of the connection's peer address.
    pub(crate) name: Option<CString>,
    /// How long to wait for Ferry before TCP is used. `None` if TCP may not be used.
    pub(crate) fallback_ms: Option<u32>,
    /// The program has not bound the socket, whose port was reserved for this connection.
    pub(crate) owns_port: bool,
}

pub(super) struct Attempts {
    dial: Dial,
    count: u32,
}

impl Connection {
    /// A connection for `sock`, which has started to connect.
    pub(crate) fn dialled(
        kind: Kind,
        local: SocketAddr,
        peer: SocketAddr,
        payer: Payer,
        lease: Lease,
        sock: &Sock,
        dial: Dial,
    ) -> Result<Arc<Self>> {
        let this = Self::new(kind, local, peer, payer, lease, Phase::Connecting)?;
        this.set_sock(sock.clone());
        *this.dialling.lock() = Some(Attempts { dial, count: 0 });
        this.dial();
        Ok(this)
    }

    fn is_connecting(&self) -> bool {
        self.lock().phase == Phase::Connecting
    }

    /// Whether TCP has the socket.
    pub(crate) fn has_given_up(&self) -> bool {
        matches!(self.lock().phase, Phase::GivenUp(_) | Phase::Cancelled)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        self.lock().phase == Phase::Cancelled
    }

    /// Waits until connecting has ended, and returns whether Ferry has the connection.
    pub(crate) fn wait_for_outcome(
        &self,
        open: OpenSocket<'_>,
        timeout: &mut Timeout,
    ) -> Result<bool> {
        let mut phase = self.lock().phase;
        if phase == Phase::Connecting {
            open.wait(timeout, || {
                phase = self.lock().phase;
                phase != Phase::Connecting
            })?;
        }
        Ok(matches!(phase, Phase::Open | Phase::Reset))
    }

    fn open_channel(self: &Arc<Self>) -> Result {
        let mut dialling = self.dialling.lock();
        let (true, Some(attempts)) = (self.is_connecting(), &mut *dialling) else {
            return Ok(());
        };
        attempts.count += 1;
        let target = match &attempts.dial.name {
            Some(name) => Dest::parse(name)?.into(),
            // The peer believes the source address only if a lane comes from there.
            None => Target {
                source: Some(Dest::Ip(self.local.ip())),
                ..Dest::Ip(self.peer.ip()).into()
            },
        };
        let data = ConnectData {
            kind: self.kind,
            from: self.local,
            to: self.peer,
        };
        let options = wire::channel_options(attempts.dial.fallback_ms.unwrap_or(0));
        let events = Events::new(self.clone());
        self.set_channel(self.lease.connect(
            &target,
            data.encode().as_bytes(),
            &options,
            events,
        )?);
        Ok(())
    }

    pub(super) fn dial(self: &Arc<Self>) {
        if let Err(error) = self.open_channel() {
            self.give_up(Reason::of(error), error);
        }
    }

    /// The channel can send.
    pub(super) fn handle_connected(&self) {
        // The socket's next `connect()` must find the answer.
        if self.is_connecting() {
            self.lease.namespace.count(Counter::FerryConnects);
            self.note_answer();
        }
        let mut state = self.lock();
        state.outbound.start();
        if state.phase == Phase::Connecting {
            state.phase = Phase::Open;
            state.wake(Wake::All);
        }
        state.transmit();
        state.handle_writable_for_ioctls();
    }

    fn note_answer(&self) {
        if !self.peer.ip().is_unspecified() {
            self.lease.namespace.peers.note_answer(self.peer.ip());
        }
    }

    /// Whether the path service has no answer for the peer's name. It fails with `ENOENT` then, as
    /// a node does that lacks the service.
    fn is_name_unknown(&self) -> bool {
        let dialling = self.dialling.lock();
        let name = (*dialling)
            .as_ref()
            .and_then(|attempts| attempts.dial.name.as_deref());
        let sock = self.lock().sock.clone();
        let (Some(Ok(dest @ Dest::Name(_))), Some(sock)) = (name.map(Dest::parse), sock) else {
            return false;
        };
        let net = sock.net();
        Query::new(dest, net.borrow()).lookup().is_err()
    }

    /// The channel could not be opened. `refusal` counts if `error` is `EACCES`.
    pub(super) fn handle_dial_failure(self: &Arc<Self>, error: Error, refusal: u32) {
        // The lock waits for the channel to be stored.
        let dialling = self.dialling.lock();
        let _closed = self.lock().channel.take();
        let count = (*dialling).as_ref().map_or(0, |attempts| attempts.count);
        drop(dialling);
        if error != EACCES {
            self.lease.namespace.peers.note_failure(self.peer.ip());
            return match error {
                ENOENT if !self.is_name_unknown() => self.give_up(Reason::NoFerry, ECONNREFUSED),
                _ if Reason::of(error) == Reason::NoPath => {
                    self.give_up(Reason::NoPath, ENETUNREACH)
                }
                _ => self.give_up(Reason::of(error), error),
            };
        }
        self.note_answer();
        match Refusal::from_wire(refusal) {
            // TCP's queue would take the connection, which would then not survive a failure.
            Some(Refusal::Busy) if count < ATTEMPTS_MAX => self.tick_later(),
            Some(Refusal::Busy) => self.give_up(Reason::Limit, ETIMEDOUT),
            // The lane from this address may be so new that the peer has not added it yet.
            Some(Refusal::Source) if count == 1 => self.tick_later(),
            Some(Refusal::NoListener) => self.give_up(Reason::NoListener, ECONNREFUSED),
            Some(Refusal::Option) => self.give_up(Reason::Option, ECONNREFUSED),
            Some(Refusal::Source) => self.give_up(Reason::Source, EADDRNOTAVAIL),
            Some(Refusal::Limit) | None => self.give_up(Reason::Limit, ENOBUFS),
        }
    }

    /// Has TCP connect the socket for `reason`, or report `error` if TCP may not be used.
    pub(super) fn give_up(&self, reason: Reason, error: Error) {
        let dialling = self.dialling.lock();
        let sock = self.lock().sock.clone();
        let (true, Some(attempts), Some(sock)) = (self.is_connecting(), &*dialling, sock) else {
            return;
        };
        let uses_tcp = attempts.dial.fallback_ms.is_some();
        // TCP shares the ports that it chooses, and would keep this one to itself until TIME-WAIT
        // has ended.
        if attempts.dial.owns_port {
            sock.release_port();
        }
        sock.fall_back(if uses_tcp { Ok(self.peer) } else { Err(error) });
        let mut state = self.lock();
        state.phase = Phase::GivenUp(uses_tcp.then_some(reason));
        state.payer = None;
        // TCP's own wake-up may have come while the phase still hid TCP's state.
        state.wake(Wake::All);
    }

    /// Stops connecting, and returns false if that has already ended.
    pub(crate) fn cancel(&self) -> bool {
        let _dialling = self.dialling.lock();
        let mut state = self.lock();
        if state.phase != Phase::Connecting {
            return false;
        }
        state.fail(ECONNRESET);
        state.phase = Phase::Cancelled;
        state.lose_peer(ECONNRESET);
        true
    }
}
