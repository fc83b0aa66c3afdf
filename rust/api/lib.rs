// SPDX-License-Identifier: GPL-2.0

//! Ferry's safe Rust API, over the functions of `<rdma/ferry.h>`. `ferry.mk` builds it.
//!
//! The header defines the behaviour and the errors, and this crate adds ownership:
//!
//! * A [`Client`] offers services and opens channels. Dropping it ends them all.
//! * A [`Channel`] is consumed when it is closed, so it cannot be used afterwards. Its callbacks go
//!   to a [`Handler`], which is dropped after the last of them.
//! * An [`Operation`] moves into Ferry with its memory, and comes back in [`Handler::done`].
//! * A [`Region`] keeps its [`SharedMemory`] until the peer has lost access.
//! * A [`Listener`], a [`Watch`] and a pending [`Query`] end when they are dropped.
//!
//! A function that says "Any context" does not sleep. All others need process context, and so does
//! dropping any of these values except a `Channel`. As with a spinlock, the compiler does not check
//! that: a data-path callback of an atomic channel must not sleep.

mod bindings;
mod channel;
mod client;
mod dest;
mod handler;
mod operation;
mod parameter;
mod path;
mod poll;
mod region;
mod service;
mod watch;

pub use self::{
    channel::{Channel, ChannelRef, Flags, Options},
    client::{Client, Net, PollMode, Target},
    dest::{Dest, Gid, Peer},
    handler::{Handler, Message, RequestId},
    operation::{Buffer, Operation, OperationId, Outcome, Rejected},
    parameter::TextParameter,
    path::{Path, PathWatch, PendingQuery, Query, Transport},
    poll::Poller,
    region::{Access, Region, SharedMemory},
    service::{Incoming, Listener, Service},
    watch::{PeerEvent, Watch},
};

/// The most bytes in the inline part of a message, request or reply.
pub const INLINE_MAX: usize = bindings::FERRY_INLINE_MAX as usize;
/// The most bulk bytes of an operation or a region.
pub const BULK_MAX: usize = bindings::FERRY_BULK_MAX as usize;
/// The most bytes that can be sent with [`Client::connect`].
pub const CONNECT_DATA_MAX: usize = bindings::FERRY_CONNECT_DATA_MAX as usize;
/// The most bytes in the name of a destination.
pub const NAME_MAX: usize = bindings::FERRY_NAME_MAX as usize;
