// SPDX-License-Identifier: GPL-2.0

//! What `ferry` asks of `ferryd`: one line of JSON each way on a unix socket.
//!
//! It is how a user without `CAP_NET_ADMIN` resolves. Both ends ship together,
//! so the format is private to them.

use std::{
    env,
    io::{self, BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    time::Duration,
};

use serde::{de::DeserializeOwned, Deserialize, Serialize};

use crate::{Counter, Errno, Error, Query, Resolution, Result};

/// The directory in which `ferryd` and ibacm have their sockets.
pub const SOCKET_DIR: &str = "/run";
/// The environment variable that names another directory, for both `ferry` and `ferryd`.
pub const SOCKET_DIR_VARIABLE: &str = "FERRYD_SOCKET_DIR";
pub const SOCKET: &str = "ferryd.sock";

/// The longest that `ferryd` waits for the kernel on behalf of a client.
pub const RESOLVE_TIME_MAX: Duration = Duration::from_secs(30);
const STATUS_TIME_MAX: Duration = Duration::from_secs(5);

/// A request to `ferryd`. The reply is a `Result` of a [`Resolution`] or of a [`Status`].
#[derive(Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Resolve(Query),
    Status,
}

/// The state of `ferryd`, for `ferry doctor` and `ferry stats --daemon`.
#[derive(Debug, Deserialize, Serialize)]
pub struct Status {
    /// Why the last reload failed, if it did.
    pub reload_error: Option<String>,
    /// A line for each missing file, each provider whose last lookup failed, and each setting that
    /// is not applied.
    pub provider_errors: Vec<String>,
    pub counters: Vec<Counter>,
}

pub fn socket_dir() -> PathBuf {
    env::var_os(SOCKET_DIR_VARIABLE).map_or_else(|| SOCKET_DIR.into(), PathBuf::from)
}

/// Resolves under the daemon's access rules. ENOTCONN if it is not running.
pub fn resolve(query: &Query) -> Result<Resolution> {
    let timeout = RESOLVE_TIME_MAX + STATUS_TIME_MAX;
    ask(&Request::Resolve(query.clone()), timeout)
}

pub fn status() -> Result<Status> {
    ask(&Request::Status, STATUS_TIME_MAX)
}

fn ask<T: DeserializeOwned>(request: &Request, timeout: Duration) -> Result<T> {
    let socket = socket_dir().join(SOCKET);
    let stream = UnixStream::connect(&socket).map_err(|error| {
        let (socket, cause) = (socket.display(), Error::from(error));
        let message = format!("ferryd is not running ({socket}: {cause})");
        Error::new(Errno::ENOTCONN, message)
    })?;
    let exchange = || -> io::Result<Result<T>> {
        stream.set_read_timeout(Some(timeout))?;
        (&stream).write_all((serde_json::to_string(request)? + "\n").as_bytes())?;
        let mut reply = String::new();
        BufReader::new(&stream).read_line(&mut reply)?;
        Ok(serde_json::from_str(&reply)?)
    };
    let closed = "ferryd closed the connection without an answer";
    exchange().map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => Error::new(Errno::ETIMEDOUT, "ferryd does not answer"),
        _ => Error::new(Errno::ECONNRESET, closed),
    })?
}
