// SPDX-License-Identifier: GPL-2.0

//! Between the protocol's errors and errnos.

use crate::proto::msg::Error as Failure;
use kernel::prelude::*;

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
