// SPDX-License-Identifier: GPL-2.0

//! The types and allocators with which the kernel instantiates the protocol's generic code.

use super::{ChannelHandler, Transmitter};
use crate::{
    os::foreign::{Foreign, ForeignMut},
    proto::msg::{self as proto, Error as ProtoError},
    rdma::ClientMemory,
};
use kernel::{
    alloc::{
        flags::{GFP_KERNEL_ACCOUNT, __GFP_NOWARN},
        Allocator, Flags, Vec,
    },
    prelude::*,
    sync::Arc,
};

/// A client's operation. Ferry may access its memory until [`ChannelHandler::done`] is called.
pub(crate) struct Op {
    /// The client's identifier for the operation.
    pub(crate) token: usize,
    /// When the operation was submitted. `Channel::submit` sets this.
    pub(crate) started_ns: u64,
    pub(crate) data: Foreign,
    pub(crate) bulk: ClientMemory,
    pub(crate) reply: ForeignMut,
    pub(crate) reply_bulk: ClientMemory,
}

impl Op {
    /// An operation that has only bulk data. Its token is 0.
    pub(crate) fn bulk_only(bulk: ClientMemory) -> Self {
        Self {
            token: 0,
            started_ns: 0,
            data: Foreign::empty(),
            bulk,
            reply: ForeignMut::empty(),
            reply_bulk: ClientMemory::EMPTY,
        }
    }
}

/// The buffer that a client supplies for the bulk data of an incoming message.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) memory: ClientMemory,
    /// Opaque to Ferry. The client gets it back with the message.
    pub(crate) cookie: [u64; 4],
}

/// The kernel as the protocol's host. Before a call that allocates an array, choose the cgroup to
/// charge with `Account::charge_allocations`.
pub(crate) struct KernelHost;

fn alloc_filled<T, A: Allocator>(
    len: usize,
    mut fill: impl FnMut() -> T,
    flags: Flags,
) -> Result<Vec<T, A>, ProtoError> {
    let mut array = Vec::with_capacity(len, flags).map_err(|_| ProtoError::NoMemory)?;
    for _ in 0..len {
        let pushed = array.push_within_capacity(fill());
        pushed.map_err(|_| ProtoError::NoMemory)?;
    }
    Ok(array)
}

impl proto::Host for KernelHost {
    type Array<T> = KVVec<T>;
    type Block<T> = KVec<T>;
    type Memory = ClientMemory;
    type Op = Op;
    type Buffer = Buffer;
    type Handler = KBox<dyn ChannelHandler>;
    type QueueRef = Arc<dyn Transmitter>;

    fn alloc_block<T>(len: usize, fill: impl FnMut() -> T) -> Result<KVec<T>, ProtoError> {
        alloc_filled(len, fill, GFP_ATOMIC | __GFP_NOWARN)
    }

    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<KVVec<T>, ProtoError> {
        alloc_filled(len, fill, GFP_KERNEL_ACCOUNT)
    }

    fn alloc_bytes(len: usize) -> Result<KVVec<u8>, ProtoError> {
        KVVec::zeroed(len, GFP_KERNEL_ACCOUNT).map_err(|_| ProtoError::NoMemory)
    }
}

impl proto::Buffer for Buffer {
    type Memory = ClientMemory;

    fn memory(&self) -> &ClientMemory {
        &self.memory
    }
}

impl proto::Operation for Op {
    type Memory = ClientMemory;
    /// [`Op::token`] and [`Op::started_ns`].
    type Cookie = (usize, u64);

    fn into_cookie(self) -> Self::Cookie {
        (self.token, self.started_ns)
    }

    fn data(&self) -> &[u8] {
        &self.data
    }

    fn bulk(&self) -> &ClientMemory {
        &self.bulk
    }

    fn reply(&mut self) -> &mut [u8] {
        &mut self.reply
    }

    fn reply_bulk(&self) -> &ClientMemory {
        &self.reply_bulk
    }
}
