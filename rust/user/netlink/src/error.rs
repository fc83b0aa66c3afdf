// SPDX-License-Identifier: GPL-2.0

//! Why a request failed.

use std::{fmt, io};

pub use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Error>;

/// An errno for programs and a cause for people.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub struct Error {
    errno: i32,
    message: String,
}

impl Error {
    /// The errno that stands for "the module is not loaded".
    pub const NO_MODULE: Errno = Errno::ENOPKG;

    pub fn new(errno: Errno, message: impl Into<String>) -> Self {
        Self {
            errno: errno as i32,
            message: message.into(),
        }
    }

    pub fn no_module() -> Self {
        let cause = "the rdma_ferry module is not loaded (modprobe rdma_ferry)";
        Self::new(Self::NO_MODULE, cause)
    }

    pub fn no_resolver() -> Self {
        let cause = "names need a resolver, and ferryd is not running";
        Self::new(Errno::ESRCH, cause)
    }

    pub fn malformed(what: impl fmt::Display) -> Self {
        Self::new(Errno::EBADMSG, format!("malformed netlink message: {what}"))
    }

    pub fn errno(&self) -> Errno {
        Errno::from_raw(self.errno)
    }

    pub fn is(&self, errno: Errno) -> bool {
        self.errno() == errno
    }

    /// Adds the cause that `explain` gives, unless the kernel has sent a cause of its own.
    pub(crate) fn or_explain(self, explain: impl Fn(Errno) -> Option<&'static str>) -> Self {
        match explain(self.errno()) {
            Some(cause) if self == self.errno().into() => Self::new(self.errno(), cause),
            _ => self,
        }
    }
}

/// The symbol of an errno that an attribute holds, such as `ETIMEDOUT`. `None` for 0.
pub(crate) fn errno_name(errno: u32) -> Option<String> {
    (errno != 0).then(|| match i32::try_from(errno).map(Errno::from_raw) {
        Ok(Errno::UnknownErrno) | Err(_) => errno.to_string(),
        Ok(known) => format!("{known:?}"),
    })
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::EPERM => Self::new(errno, "not permitted: this needs CAP_NET_ADMIN"),
            _ => Self::new(errno, errno.desc()),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Errno::from_raw(errno).into(),
            None => Self::new(Errno::EIO, error.to_string()),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
