// SPDX-License-Identifier: GPL-2.0

//! An open socket, which decides for each call whether Ferry or TCP serves it.
//!
//! A method that returns `None` leaves its call to TCP.

mod connect;
mod options;

use crate::{
    connection::{CallFlags, Connection, Segment},
    listener::Listener,
    namespace::{Counter, Namespace},
    os::{constants::*, new_bh_lock, BhLock, Child, OpenSocket, Sock, Timeout},
    wire::Reason,
};
use core::mem::replace;
use kernel::{
    iov::{IovIterDest, IovIterSource},
    mm::virt::VmaNew,
    new_mutex,
    prelude::*,
    str::CString,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
    uaccess::UserSlice,
};

const SHUT_RD: i32 = 0;
const SHUT_WR: i32 = 1;
const SHUT_RDWR: i32 = 2;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// `SOCK_STREAM`.
    Stream,
    /// `SOCK_SEQPACKET`, which never uses TCP to carry data.
    Packet,
}

/// What carries a socket's data.
#[derive(Clone, Copy)]
pub(crate) enum Via {
    None,
    Ferry,
    Tcp(Reason),
    /// A stream listener.
    Both,
}

#[derive(Clone)]
enum Mode {
    /// Neither connected nor listening. TCP gives the errors.
    Idle,
    Tcp(Reason),
    /// The connection may have fallen back to TCP.
    Connection(Arc<Connection>),
    Listener(Arc<Listener>),
}

/// The state of one `struct socket`, from its creation to its release. Process context.
#[pin_data]
pub(crate) struct Socket {
    /// Unique in the namespace.
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) sock: Sock,
    namespace: Arc<Namespace>,
    /// Held to change `mode`. A disconnect waits under it for the socket's readers and its peer, so
    /// only the socket's own calls may take it.
    #[pin]
    control: Mutex<()>,
    /// `FERRY_SO_PEER`, which changes only under `control`.
    #[pin]
    peer_name: Mutex<Option<CString>>,
    #[pin]
    mode: BhLock<Mode>,
    /// `connect()` was called, and [`Self::notice_tcp_connection`] has not seen TCP succeed.
    awaits_tcp: Atomic<bool>,
    /// Flips at each `accept()`, so that neither kind of client starves the other.
    is_tcps_turn: Atomic<bool>,
}

impl Socket {
    pub(crate) fn new(namespace: Arc<Namespace>, sock: Sock, kind: Kind) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            id: namespace.new_id(),
            kind,
            sock,
            namespace,
            control <- new_mutex!(()),
            peer_name <- new_mutex!(None),
            mode <- new_bh_lock!(Mode::Idle),
            awaits_tcp: Atomic::new(false),
            is_tcps_turn: Atomic::new(false),
        });
        let this = Arc::pin_init(init, GFP_KERNEL_ACCOUNT)?;
        this.namespace.add_socket(&this)?;
        Ok(this)
    }

    fn mode(&self) -> Mode {
        self.mode.lock().clone()
    }

    /// Returns the previous mode, whose drop may sleep.
    fn set_mode(&self, mode: Mode) -> Mode {
        replace(&mut *self.mode.lock(), mode)
    }

    /// The socket's connection, unless that has been left to TCP.
    pub(crate) fn connection(&self) -> Option<Arc<Connection>> {
        match self.mode() {
            Mode::Connection(connection) if !connection.has_given_up() => Some(connection),
            _ => None,
        }
    }

    pub(crate) fn listener(&self) -> Option<Arc<Listener>> {
        match self.mode() {
            Mode::Listener(listener) => Some(listener),
            _ => None,
        }
    }

    pub(crate) fn via(&self) -> Via {
        match (self.mode(), self.kind) {
            (Mode::Idle, _) => Via::None,
            (Mode::Tcp(reason), _) => Via::Tcp(reason),
            (Mode::Connection(connection), _) => connection.via(),
            (Mode::Listener(_), Kind::Stream) if self.sock.needs_tcp() => Via::Tcp(Reason::Option),
            (Mode::Listener(_), Kind::Stream) => Via::Both,
            (Mode::Listener(_), Kind::Packet) => Via::Ferry,
        }
    }

    /// Ends the connection with a reset, or the listening. The caller holds `control`.
    fn disconnect(&self) {
        match self.set_mode(Mode::Idle) {
            Mode::Connection(connection) => connection.disconnect(),
            Mode::Listener(listener) => listener.close(),
            Mode::Idle | Mode::Tcp(_) => {}
        }
    }

    /// `open` is `None` if TCP has already destroyed its socket.
    pub(crate) fn release(&self, open: Option<OpenSocket<'_>>) {
        self.namespace.remove_socket(self);
        self.notice_tcp_connection();
        match self.set_mode(Mode::Idle) {
            Mode::Connection(connection) => connection.close(open, self.sock.linger()),
            Mode::Listener(listener) => listener.close(),
            Mode::Idle | Mode::Tcp(_) => {}
        }
    }

    /// TCP would let a socket that it has not connected be bound.
    pub(crate) fn check_bind(&self) -> Result {
        self.connection().map_or(Ok(()), |_| Err(EINVAL))
    }

    fn new_listener(&self) -> Result<Arc<Listener>> {
        let payer = self.namespace.users.charge_socket()?;
        let lease = self.namespace.lease_with_service(self.sock.net())?;
        Listener::new(self.kind, self.sock.clone(), payer, lease)
    }

    pub(crate) fn listen(&self, open: OpenSocket<'_>, backlog: i32) -> Result {
        let _control = self.control.lock();
        self.check_bind()?;
        if !open.is_fresh() {
            // This changes the backlog, or fails.
            return open.tcp_listen(backlog);
        }
        // The admin may have destroyed TCP's side of an earlier listener.
        self.disconnect();
        // Ferry is ready before TCP, so that no client finds only TCP there.
        let mode = if self.sock.summary().local.ip().is_loopback() && self.kind == Kind::Stream {
            Mode::Tcp(Reason::Loopback)
        } else {
            match self.new_listener() {
                Ok(listener) => Mode::Listener(listener),
                Err(error) if self.kind == Kind::Stream => Mode::Tcp(Reason::of(error)),
                Err(error) => return Err(error),
            }
        };
        self.set_mode(mode);
        open.tcp_listen(backlog).inspect_err(|_| self.disconnect())
    }

    fn try_accept(&self, child: &mut Child<'_>) -> Result {
        let is_tcps_turn = self.is_tcps_turn.load(Relaxed);
        self.is_tcps_turn.store(!is_tcps_turn, Relaxed);
        if self.sock.tcp_may_accept() && (is_tcps_turn || !self.has_waiting()) {
            match child.accept_from_tcp() {
                Ok(socket) => {
                    let reason = match self.via() {
                        Via::Tcp(reason) => reason,
                        _ if socket.sock.summary().peer.ip().is_loopback() => Reason::Loopback,
                        _ => Reason::Peer,
                    };
                    socket.set_mode(Mode::Tcp(reason));
                    self.namespace.count(Counter::TcpAccepts);
                    return Ok(());
                }
                Err(EAGAIN) => {}
                Err(error) => return Err(error),
            }
        }
        let waiting = self
            .listener()
            .and_then(|listener| listener.pop())
            .ok_or(EAGAIN)?;
        let connection = &waiting.connection;
        let socket = child
            .make_closed()
            .inspect_err(|_| connection.close_with_reset())?;
        connection.set_sock(socket.sock.clone());
        socket.set_mode(Mode::Connection(connection.clone()));
        self.namespace.count(Counter::FerryAccepts);
        Ok(())
    }

    pub(crate) fn accept(
        &self,
        open: OpenSocket<'_>,
        mut child: Child<'_>,
        may_block: bool,
    ) -> Result {
        let mut timeout = self.sock.recv_timeout(may_block);
        loop {
            match self.try_accept(&mut child) {
                Err(EAGAIN) => {}
                result => return result,
            }
            open.wait_in_turn(&mut timeout, || {
                self.sock.tcp_may_accept() || self.has_waiting()
            })?;
        }
    }

    fn has_waiting(&self) -> bool {
        matches!(&*self.mode.lock(), Mode::Listener(listener) if listener.waiting() > 0)
    }

    pub(crate) fn shutdown(&self, open: OpenSocket<'_>, how: i32) -> Result {
        if !(SHUT_RD..=SHUT_RDWR).contains(&how) {
            return Err(EINVAL);
        }
        let _control = self.control.lock();
        match self.mode() {
            Mode::Connection(connection) if connection.cancel() => {
                self.disconnect();
                return Ok(());
            }
            Mode::Connection(connection) if !connection.has_given_up() => {
                return connection.shutdown(how != SHUT_WR, how != SHUT_RD);
            }
            Mode::Listener(_) if how != SHUT_WR => self.disconnect(),
            _ => {}
        }
        open.tcp_shutdown(how)
    }

    pub(crate) fn poll(&self, open: OpenSocket<'_>) -> u32 {
        let events = match &*self.mode.lock() {
            Mode::Connection(connection) => connection.poll(),
            Mode::Listener(listener) if listener.waiting() > 0 => Some(FERRY_SOCK_IN),
            _ => None,
        };
        events.unwrap_or_else(|| open.tcp_poll())
    }

    /// Waits while the socket is connecting, and then makes `call` if Ferry has the connection.
    fn transfer(
        &self,
        open: OpenSocket<'_>,
        mut timeout: Timeout,
        call: impl FnOnce(&Connection, Timeout) -> Result<usize>,
    ) -> Option<Result<usize>> {
        if let Mode::Connection(connection) = self.mode() {
            match connection.wait_for_outcome(open, &mut timeout) {
                Ok(true) => return Some(call(&connection, timeout)),
                Ok(false) => {}
                Err(error) => return Some(Err(error)),
            }
        }
        self.notice_tcp_connection();
        None
    }

    pub(crate) fn send(
        &self,
        open: OpenSocket<'_>,
        data: &mut IovIterSource<'_>,
        flags: CallFlags,
    ) -> Option<Result<usize>> {
        let timeout = self.sock.send_timeout(flags.may_block());
        self.transfer(open, timeout, |connection, timeout| {
            connection.send(open, data, flags, timeout)
        })
    }

    /// Sets `is_cut` if a packet was longer than `out`.
    pub(crate) fn recv(
        &self,
        open: OpenSocket<'_>,
        out: &mut IovIterDest<'_>,
        flags: CallFlags,
        is_cut: &mut bool,
    ) -> Option<Result<usize>> {
        let timeout = self.sock.recv_timeout(flags.may_block());
        self.transfer(open, timeout, |connection, timeout| {
            connection.recv(open, &self.sock, out, flags, timeout, is_cut)
        })
    }

    /// The connection of a `SOCK_SEQPACKET` socket, for its segments.
    fn packet_connection(&self) -> Result<Arc<Connection>> {
        if self.kind != Kind::Packet {
            return Err(EOPNOTSUPP);
        }
        self.connection().ok_or(ENOTCONN)
    }

    pub(crate) fn ioctl(
        &self,
        open: OpenSocket<'_>,
        command: u32,
        argument: UserPtr,
    ) -> Option<Result> {
        let bytes = match command {
            FERRY_SOCK_INQ => self.connection()?.unread(),
            FERRY_SOCK_OUTQ => self.connection()?.unconfirmed(),
            FERRY_SOCK_OUTQ_UNSENT => self.connection()?.unsent(),
            FERRY_SOCK_EXPORT | FERRY_SOCK_REVOKE | FERRY_SOCK_READ | FERRY_SOCK_WRITE
            | FERRY_SOCK_SIGNAL | FERRY_SOCK_EVENTFD => {
                let connection = self.packet_connection();
                return Some(
                    connection.and_then(|connection| connection.ioctl(open, command, argument)),
                );
            }
            _ => return None,
        };
        let bytes = i32::try_from(bytes).unwrap_or(i32::MAX);
        Some(
            UserSlice::new(argument, size_of_val(&bytes))
                .writer()
                .write(&bytes),
        )
    }

    pub(crate) fn mmap(&self, area: &VmaNew, offset: u64) -> Option<Result<Arc<Segment>>> {
        if self.kind == Kind::Stream {
            return self.connection().map(|_| Err(ENODEV));
        }
        Some(
            self.packet_connection()
                .and_then(|connection| connection.map_segment(area, offset)),
        )
    }
}
