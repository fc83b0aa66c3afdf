// SPDX-License-Identifier: GPL-2.0

//! Makes the error codes beyond `errno-base.h` that Ferry uses.

use linux::{bindings, error::Error};

/// `Error::from_errno` is not `const`, and so could not make a pattern.
pub(crate) const fn error(code: u32) -> Error {
    assert!(code > 0 && code <= bindings::MAX_ERRNO);
    // SAFETY: An `Error` is a `NonZeroI32` that holds a negated error code, and this is one.
    unsafe { core::mem::transmute(-(code as i32)) }
}

/// Defines the constants in the prelude itself, where they hide any that the kernel has.
macro_rules! define_errors {
    () => {
        $crate::errno::define_errors! {
            EADDRINUSE EADDRNOTAVAIL EAFNOSUPPORT EALREADY EBADMSG ECANCELED ECONNABORTED
            ECONNREFUSED ECONNRESET EHOSTUNREACH EILSEQ EINPROGRESS EISCONN EKEYREJECTED EMSGSIZE
            ENETDOWN ENETRESET ENETUNREACH ENOBUFS ENOKEY ENONET ENOPROTOOPT ENOTCONN ENOTUNIQ
            EOPNOTSUPP EPROTO EPROTONOSUPPORT ESHUTDOWN ESTALE ETIME EUSERS
        }
    };
    ($($name:ident)+) => {
        $(pub const $name: Error = $crate::errno::error(linux::bindings::$name);)+
    };
}
pub(crate) use define_errors;
