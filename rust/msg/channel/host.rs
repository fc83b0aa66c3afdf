// SPDX-License-Identifier: GPL-2.0

//! The kernel's types for the protocol.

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

/// A client's operation. Its memory is Ferry's until [`ChannelHandler::done`].
pub(crate) struct Op {
    /// Names it to its client.
    pub(crate) token: usize,
    /// Set as it is submitted.
    pub(crate) started_ns: u64,
    pub(crate) data: Foreign,
    pub(crate) bulk: ClientMemory,
    pub(crate) reply: ForeignMut,
    pub(crate) reply_bulk: ClientMemory,
}

impl Op {
    /// One with bulk data and nothing else, not even a token.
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

/// What a client gives for a message's bulk data.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) memory: ClientMemory,
    /// Means something only to the client, which gets it back with the message.
    pub(crate) cookie: [u64; 4],
}

/// Whoever has it make an array first says who pays, by [`Account::pay`](crate::account::Account::pay).
pub(crate) struct KernelHost;

fn filled<T, A: Allocator>(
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
        filled(len, fill, GFP_ATOMIC | __GFP_NOWARN)
    }

    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<KVVec<T>, ProtoError> {
        filled(len, fill, GFP_KERNEL_ACCOUNT)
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
    /// The token, and when it started.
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
