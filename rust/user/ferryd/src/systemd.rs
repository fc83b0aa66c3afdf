// SPDX-License-Identifier: GPL-2.0

//! Socket activation, readiness, and keeping clients across a restart.
//!
//! Without systemd nothing here has any effect.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use listenfd::ListenFd;
use nix::sys::socket::{getsockopt, sockopt::AcceptConn};
use sd_notify::NotifyState;
use tokio::net::{UnixListener, UnixStream};

const STORED_CLIENTS: NotifyState = NotifyState::FdName("client");
/// The kernel passes no more than 253 in one message.
const DESCRIPTORS_PER_MESSAGE: usize = 250;

/// The sockets that systemd passed.
#[derive(Default)]
pub struct Inherited {
    pub listeners: Vec<UnixListener>,
    pub clients: Vec<UnixStream>,
}

/// Takes the sockets from systemd. It changes the environment, so it has to be called before there
/// are other threads.
pub fn inherit() -> io::Result<Inherited> {
    let mut passed = ListenFd::from_env();
    let mut inherited = Inherited::default();
    for index in 0..passed.len() {
        let Some(socket) = passed.take_unix_listener(index)? else {
            continue;
        };
        socket.set_nonblocking(true)?;
        if getsockopt(&socket, AcceptConn)? {
            inherited.listeners.push(UnixListener::from_std(socket)?);
        } else {
            let client = UnixStream::from_std(OwnedFd::from(socket).into())?;
            inherited.clients.push(client);
        }
    }
    if !inherited.clients.is_empty() {
        notify(&[NotifyState::FdStoreRemove, STORED_CLIENTS]);
    }
    Ok(inherited)
}

/// Leaves connections with systemd for the next daemon. librdmacm never connects
/// twice, and a program that writes to a closed connection dies of SIGPIPE.
pub fn store_clients(clients: &[UnixStream]) {
    for clients in clients.chunks(DESCRIPTORS_PER_MESSAGE) {
        let descriptors: Vec<_> = clients.iter().map(AsFd::as_fd).collect();
        let state = [NotifyState::FdStore, STORED_CLIENTS];
        if let Err(error) = sd_notify::notify_with_fds(&state, &descriptors) {
            log::warn!("cannot leave the clients with systemd: {error}");
        }
    }
}

pub fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

pub fn reloading() {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

fn notify(state: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(state) {
        log::warn!("cannot notify systemd: {error}");
    }
}
