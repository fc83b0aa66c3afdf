// SPDX-License-Identifier: GPL-2.0

//! Between the protocol's errors and errnos.

use crate::proto::msg::Error as Failure;
use kernel::prelude::*;

/// `ENONET`, which the kernel crate has no name for.
pub(crate) fn excluded() -> Error {
    Error::from_errno(-(crate::bindings::ENONET as c_int))
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Again => EAGAIN,
            Failure::TooBig | Failure::Mtu => EMSGSIZE,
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
            Failure::Excluded => excluded(),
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
        Failure::Excluded,
    ];
    let found = named.into_iter().find(|&it| Error::from(it) == error);
    found.unwrap_or(Failure::Host(error.to_errno()))
}

/// Whether a dial that has failed so may well succeed at the next attempt.
pub(super) fn is_passing(why: Failure) -> bool {
    // Either end may be short of something, a resolver may be starting, and a rail that fails in the
    // middle of a handshake looks like one that drops large packets.
    let passing = [
        ENOMEM, ENOSPC, ENOBUFS, EAGAIN, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED, ESRCH, EMSGSIZE,
    ];
    passing.contains(&why.into())
}
