// SPDX-License-Identifier: GPL-2.0

//! The kernel's types for the protocol.

use crate::{
    os::foreign::{Foreign, ForeignMut},
    proto::msg::{self as proto, Error as Failure},
    rdma::ClientMemory,
};
use kernel::prelude::*;

/// A client's operation. Its memory is Ferry's until [`Handler::done`](super::Handler::done).
pub(crate) struct Op {
    /// Names it to its client.
    pub(crate) token: usize,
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
            data: Foreign::empty(),
            bulk,
            reply: ForeignMut::empty(),
            reply_bulk: ClientMemory::EMPTY,
        }
    }
}

pub(crate) struct Kernel;

impl proto::Host for Kernel {
    type Array<T> = KVVec<T>;
    type Memory = ClientMemory;
    type Op = Op;

    fn array<T>(len: usize, mut fill: impl FnMut() -> T) -> Result<KVVec<T>, Failure> {
        let mut array = KVVec::with_capacity(len, GFP_KERNEL).map_err(|_| Failure::NoMemory)?;
        for _ in 0..len {
            let pushed = array.push_within_capacity(fill());
            pushed.map_err(|_| Failure::NoMemory)?;
        }
        Ok(array)
    }

    fn bytes(len: usize) -> Result<KVVec<u8>, Failure> {
        KVVec::zeroed(len, GFP_KERNEL).map_err(|_| Failure::NoMemory)
    }
}

impl proto::Memory for ClientMemory {
    fn size(&self) -> u32 {
        self.len()
    }
}

impl proto::Operation for Op {
    type Memory = ClientMemory;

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

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Again => EAGAIN,
            Failure::TooBig => EMSGSIZE,
            Failure::Invalid => EINVAL,
            Failure::NotConnected => ENOTCONN,
            Failure::Ended => EPIPE,
            Failure::TooManyRegions => ENOSPC,
            Failure::TooManyChannels => EMFILE,
            Failure::TooManyPeers => EUSERS,
            Failure::NoKey => ENOKEY,
            Failure::Denied => EACCES,
            Failure::Range => ERANGE,
            Failure::Device => EIO,
            Failure::TimedOut => ETIMEDOUT,
            Failure::Cancelled => ECANCELED,
            Failure::Overflow => EOVERFLOW,
            Failure::Closed => ESHUTDOWN,
            Failure::Reset => ECONNRESET,
            Failure::NoNode | Failure::Unexplained => ECONNREFUSED,
            Failure::NoService => ENOENT,
            Failure::Aborted => ECONNABORTED,
            Failure::Version => EPROTONOSUPPORT,
            Failure::Protocol => EPROTO,
            Failure::NoMemory => ENOMEM,
            Failure::NotAdmitted => EPERM,
            Failure::WrongKey | Failure::Impostor => EKEYREJECTED,
            Failure::Disabled => EBUSY,
            Failure::Moved => EHOSTUNREACH,
            Failure::Host(errno) => Error::from_errno(errno),
        }
    }
}

/// The protocol's name for an error of this node's own.
pub(super) fn failure(error: Error) -> Failure {
    let named = [
        Failure::NoMemory,
        Failure::TooManyChannels,
        Failure::TooManyPeers,
        Failure::NoService,
        Failure::TimedOut,
    ];
    let found = named.into_iter().find(|&it| Error::from(it) == error);
    found.unwrap_or(Failure::Host(error.to_errno()))
}
