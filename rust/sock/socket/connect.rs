// SPDX-License-Identifier: GPL-2.0

//! `connect()`: the choice between Ferry and TCP, as far as it can be made without asking the peer.

use super::{Kind, Mode, Socket, Via};
use crate::{
    connection::{Connection, Dial},
    namespace::Counter,
    os::{self, constants::TCP_CLOSE, Address, OpenSocket, Route},
    peers::Advice,
    wire::Reason,
};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use ferry::{Dest, Query};
use kernel::{
    prelude::*,
    str::CString,
    sync::{atomic::Relaxed, Arc},
};

/// The wait for a peer that is known to have Ferry. It covers a failover and a new session.
const KNOWN_PEER_MS: u32 = 10_000;
/// Most hosts behind a router have no RDMA, so they get only this fraction of `wait_ms`.
const ROUTED_DIVISOR: u32 = 5;

/// Why Ferry is not tried: the reason for a socket that uses TCP instead, and the error for one
/// that cannot.
struct Unfit(Reason, Error);

impl From<Error> for Unfit {
    fn from(error: Error) -> Self {
        Self(Reason::of(error), error)
    }
}

fn unspecified_like(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

impl Socket {
    /// Checks that Ferry may reach `to`.
    fn route(&self, to: SocketAddr) -> Result<Route, Unfit> {
        let ip = to.ip();
        // TCP takes the unspecified address to mean this machine.
        if ip.is_loopback() || ip.is_unspecified() {
            return Err(Unfit(Reason::Loopback, ENETUNREACH));
        }
        // A link-local address binds the socket to an interface.
        if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return Err(Unfit(Reason::Option, EOPNOTSUPP));
        }
        let route = match self.sock.route(self.sock.summary().local, to) {
            Err(EOPNOTSUPP) => return Err(Unfit(Reason::Option, EOPNOTSUPP)),
            route => route.map_err(|error| Unfit(Reason::NoPath, error))?,
        };
        let path = Query::new(Dest::Ip(ip), self.sock.net().borrow()).lookup();
        let has_no_path = path.is_err_and(|error| Reason::of(error) == Reason::NoPath);
        if has_no_path || ip.is_multicast() || route.source.is_loopback() {
            return Err(ENETUNREACH.into());
        }
        Ok(route)
    }

    /// Starts to connect over Ferry, to `name` if there is one.
    fn dial(
        &self,
        open: OpenSocket<'_>,
        address: Address<'_>,
        mut to: SocketAddr,
        name: Option<CString>,
        may_use_tcp: bool,
    ) -> Result<Arc<Connection>, Unfit> {
        if self.sock.needs_tcp() || !open.hooks_allow(address) {
            return Err(Unfit(Reason::Option, EOPNOTSUPP));
        }
        let route = if name.is_some() {
            to.set_ip(unspecified_like(to.ip()));
            Route {
                source: to.ip(),
                has_gateway: false,
            }
        } else {
            self.route(to)?
        };
        let payer = self.namespace.users.charge_socket()?;
        let lease = self.namespace.lease(self.sock.net())?;
        let wait_ms = os::parameters().wait_ms.max(1);
        let fallback_ms = if may_use_tcp {
            match self.namespace.peers.advise(to.ip(), &lease) {
                Advice::Ferry => Some(wait_ms.max(KNOWN_PEER_MS)),
                Advice::Unknown if route.has_gateway => Some(wait_ms.div_ceil(ROUTED_DIVISOR)),
                Advice::Unknown => Some(wait_ms),
                Advice::Tcp(reason) => return Err(Unfit(reason, ECONNREFUSED)),
            }
        } else {
            None
        };
        let dial = Dial {
            name,
            fallback_ms,
            owns_port: self.sock.summary().local.port() == 0,
        };
        // TCP may still find a port, since it shares ports between destinations.
        let port = open
            .reserve_port()
            .map_err(|error| Unfit(Reason::Limit, error))?;
        let local = SocketAddr::new(route.source, port);
        Ok(Connection::dialled(
            self.kind, local, to, payer, lease, &self.sock, dial,
        )?)
    }

    /// Finds or starts the connection that `connect()` waits for. `None` leaves the call to TCP.
    /// The flag says whether this call has started the connection.
    fn start(
        &self,
        open: OpenSocket<'_>,
        address: Address<'_>,
    ) -> Result<Option<(Arc<Connection>, bool)>> {
        let _control = self.control.lock();
        let to = open.parse(address);
        if to == Ok(None) {
            self.disconnect();
            return Ok(None);
        }
        if let Some(connection) = self.connection() {
            return Ok(Some((connection, false)));
        }
        let (true, Some(to)) = (open.is_fresh(), to?) else {
            return Ok(None);
        };
        self.disconnect();
        // As in TCP, a new connection forgets the error of the one before.
        _ = self.sock.take_error();
        let name = self.with_peer_name(|name| name.map(CString::try_from).transpose())?;
        let may_use_tcp = self.kind == Kind::Stream && name.is_none();
        self.awaits_tcp.store(may_use_tcp, Relaxed);
        match self.dial(open, address, to, name, may_use_tcp) {
            Ok(connection) => {
                self.set_mode(Mode::Connection(connection.clone()));
                Ok(Some((connection, true)))
            }
            Err(Unfit(reason, _)) if may_use_tcp => {
                self.set_mode(Mode::Tcp(reason));
                Ok(None)
            }
            Err(Unfit(_, error)) => Err(error),
        }
    }

    fn connect_by_tcp(
        &self,
        open: OpenSocket<'_>,
        address: Address<'_>,
        may_block: bool,
    ) -> Result {
        let control = self.control.lock();
        if self.kind == Kind::Packet || self.with_peer_name(|name| name.is_some()) {
            // TCP only disconnects such a socket, or reports its failure. If another thread has
            // taken the failure, TCP would start to connect.
            if open.is_fresh() && open.parse(address)?.is_some() {
                return Err(ECONNABORTED);
            }
            return open.tcp_connect(address, false);
        }
        drop(control);
        let result = open.tcp_connect(address, may_block);
        self.notice_tcp_connection();
        result
    }

    pub(crate) fn connect(
        &self,
        open: OpenSocket<'_>,
        address: Address<'_>,
        may_block: bool,
    ) -> Result {
        let Some((connection, is_new)) = self.start(open, address)? else {
            return self.connect_by_tcp(open, address, may_block);
        };
        let in_progress = if is_new { EINPROGRESS } else { EALREADY };
        if is_new && !may_block {
            return Err(in_progress);
        }
        match connection.wait_for_outcome(open, &mut self.sock.send_timeout(may_block)) {
            Ok(true) => {}
            Ok(false) if connection.is_cancelled() => return Err(ECONNRESET),
            Ok(false) => {
                let result = self.connect_by_tcp(open, address, may_block);
                return result.map_err(|error| {
                    if error == EALREADY {
                        in_progress
                    } else {
                        error
                    }
                });
            }
            Err(EAGAIN) => return Err(in_progress),
            Err(error) => return Err(error),
        }
        connection.report_connected()?;
        // A program that asks again, after the connection has come and gone, is told of a failure.
        if !is_new && connection.tcp_state() == TCP_CLOSE {
            let _control = self.control.lock();
            self.disconnect();
            return self.sock.take_error().and(Err(ECONNABORTED));
        }
        Ok(())
    }

    /// Counts a connection that TCP has made, and remembers that Ferry could not make it.
    pub(crate) fn notice_tcp_connection(&self) {
        let is_new = self.awaits_tcp.load(Relaxed)
            && self.sock.tcp_has_connected()
            && self.awaits_tcp.xchg(false, Relaxed);
        if !is_new {
            return;
        }
        self.namespace.count(Counter::TcpConnects);
        if let Mode::Connection(connection) = self.mode() {
            if let Via::Tcp(reason) = connection.via() {
                let peers = &self.namespace.peers;
                peers.note_tcp_only(connection.peer.ip(), reason, &connection.lease);
            }
        }
    }
}
