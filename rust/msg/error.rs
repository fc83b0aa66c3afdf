// SPDX-License-Identifier: GPL-2.0

//! Conversions between the protocol's errors and errnos.

use crate::proto::msg::Error as ProtoError;
use kernel::prelude::*;

/// `ENONET`, the error for a port that the rules exclude. The kernel crate has no name for it.
pub(crate) fn excluded_error() -> Error {
    Error::from_errno(-(crate::bindings::ENONET as c_int))
}

impl From<ProtoError> for Error {
    fn from(error: ProtoError) -> Self {
        match error {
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
            ProtoError::Unsupported => EOPNOTSUPP,
            ProtoError::Host(errno) => Error::from_errno(errno),
        }
    }
}

/// Converts an errno that arose on this node.
pub(super) fn to_proto_error(error: Error) -> ProtoError {
    let named = [
        ProtoError::NoMemory,
        ProtoError::TooManyChannels,
        ProtoError::TooManyPeers,
        ProtoError::NoService,
        ProtoError::TimedOut,
        ProtoError::Excluded,
    ];
    let found = named.into_iter().find(|&name| Error::from(name) == error);
    found.unwrap_or(ProtoError::Host(error.to_errno()))
}

/// Whether a dial that has failed with `error` may succeed at the next attempt.
pub(super) fn is_transient(error: ProtoError) -> bool {
    // Either end may be short of a resource. `ESRCH`: the resolver may be starting. `EMSGSIZE`: a
    // link that fails in the middle of a handshake looks like a link that drops large packets.
    let transient = [
        ENOMEM, ENOSPC, ENOBUFS, EAGAIN, EBUSY, ETIMEDOUT, ECONNRESET, ECANCELED, ESRCH, EMSGSIZE,
    ];
    transient.contains(&error.into())
}
