// SPDX-License-Identifier: GPL-2.0

//! Sockets on Ferry's channels. `Documentation/sockets.rst` describes them.
//!
//! Every socket is a real TCP socket whose operations come here first; `glue/protocol.c` says why.
//! A [`socket::Socket`] leaves a call to TCP unless it has a [`connection::Connection`], which is
//! one channel, or a [`listener::Listener`]. All sockets of a [`namespace::Namespace`] share one
//! client and one service.
//!
//! # Contexts
//!
//! The channels are atomic, so data arrives in a softirq, which copies it and wakes the reader.
//! Accepting, and falling back to TCP, run in the callbacks that may sleep. The module's only work
//! item is each namespace's tick.
//!
//! # Lock order
//!
//! 1. `Socket::control`
//! 2. `Namespace::attachment`, `Connection::dialling`, `Connection::sender`, `Connection::reader`,
//!    `Connection::segments`
//! 3. `Socket::peer_name`, `Namespace::sockets`, `Namespace::timers`, `Peers::table`,
//!    `Users::table`, TCP's socket lock
//! 4. With softirqs off: `Socket::mode`, `Listener::queue`
//! 5. With softirqs off: `Connection::state`, under which the channel is called

#[forbid(unsafe_code)]
mod connection;
#[forbid(unsafe_code)]
mod fifo;
#[forbid(unsafe_code)]
mod listener;
#[forbid(unsafe_code)]
mod listing;
#[forbid(unsafe_code)]
mod namespace;
mod os;
#[forbid(unsafe_code)]
mod peers;
#[forbid(unsafe_code)]
mod socket;
#[forbid(unsafe_code)]
mod users;
#[forbid(unsafe_code)]
mod wire;

use kernel::prelude::*;

module! {
    type: Sockets,
    name: "rdma_ferry_sock",
    description: "Sockets on Ferry's channels",
    license: "GPL",
}

struct Sockets {
    _protocol: os::Protocol,
}

impl kernel::Module for Sockets {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let _protocol = os::Protocol::register(users::Users::new()?)?;
        Ok(Self { _protocol })
    }
}
