// SPDX-License-Identifier: GPL-2.0

//! Between the protocol's errors and errnos.

use crate::proto::msg::Error as ProtoError;
use kernel::prelude::*;

/// `ENONET`, which the kernel crate has no name for.
pub(crate) fn excluded_error() -> Error {
    Error::from_errno(-(crate::bindings::ENONET as c_int))
}

impl From<ProtoError> for Error {
    fn from(failure: ProtoError) -> Self {
        match failure {
            ProtoError::Again => EAGAIN,
            ProtoError::TooBig | ProtoError::Mtu => EMSGSIZE,
            ProtoError::Invalid => EINVAL,
            ProtoError::NotConnected => ENOTCONN,
            ProtoError::Ended => EPIPE,
            ProtoError::TooManyRegions => ENOSPC,
            ProtoError::TooManyChannels => EMFILE,
            ProtoError::TooManyPeers => EUSERS,
            ProtoError::NoKey => ENOKEY,
            ProtoError::Denied => EACCES,
            ProtoError::Range => ERANGE,
            ProtoError::Device => EIO,
            ProtoError::TimedOut => ETIMEDOUT,
            ProtoError::Cancelled => ECANCELED,
            ProtoError::Overflow => EOVERFLOW,
            ProtoError::Closed => ESHUTDOWN,
            ProtoError::Reset => ECONNRESET,
            ProtoError::NoNode | ProtoError::RejectedWithoutReason => ECONNREFUSED,
            ProtoError::NoService => ENOENT,
            ProtoError::Aborted => ECONNABORTED,
            ProtoError::Version => EPROTONOSUPPORT,
            ProtoError::Protocol => EPROTO,
            ProtoError::NoMemory => ENOMEM,
            ProtoError::NotAdmitted => EPERM,
            ProtoError::WrongKey | ProtoError::Impostor => EKEYREJECTED,
            ProtoError::Disabled => EBUSY,
            ProtoError::Moved => EHOSTUNREACH,
            ProtoError::Excluded => excluded_error(),
            ProtoError::Host(errno) => Error::from_errno(errno),
        }
    }
}

/// The protocol's name for an error of this node's own.
pub(super) fn to_proto_error(error: Error) -> ProtoError {
    let named = [
        ProtoError::NoMemory,
        ProtoError::TooManyChannels,
        ProtoError::TooManyPeers,
        ProtoError::NoService,
        ProtoError::TimedOut,
        ProtoError::Excluded,
    ];
    let found = named.into_iter().find(|&it| Error::from(it) == error);
    found.unwrap_or(ProtoError::Host(error.to_errno()))
}

/// Whether a dial that has failed so may well succeed at the next attempt.
pub(super) fn is_transient(why: ProtoError) -> bool {
    // Either end may be short of something, a resolver may be starting, and a rail that fails in the
    // middle of a handshake looks like one that drops large packets.
    let passing = [
        ENOMEM, ENOSPC, ENOBUFS, EAGAIN, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED, ESRCH, EMSGSIZE,
    ];
    passing.contains(&why.into())
}
