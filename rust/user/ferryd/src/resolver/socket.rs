// SPDX-License-Identifier: GPL-2.0

//! The netlink socket that is attached to the module as its resolver.

use std::sync::{
    atomic::{AtomicBool, Ordering},
    Mutex,
};

use ferry_netlink::{Client, Errno, Question, Result};
use tokio::sync::Notify;

use crate::lock;

/// The socket on which questions arrive, and answers, withdrawals and preloaded paths leave. There
/// is one for each load of the module. The resolver's tasks share it, on the main thread.
pub struct ResolverSocket {
    client: Mutex<Client>,
    /// Wakes the resolver's task after each netlink request. A request buffers the questions that
    /// arrive before its reply, and the descriptor does not become readable for those.
    pub has_work: Notify,
    /// The kernel has dropped a message because the receive buffer was full.
    overrun: AtomicBool,
}

impl ResolverSocket {
    pub fn new(client: Client) -> Self {
        Self {
            client: client.into(),
            has_work: Notify::new(),
            overrun: false.into(),
        }
    }

    /// Makes a netlink request whose reply comes at once.
    pub fn call<T>(&self, request: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        self.has_work.notify_one();
        request(&mut lock(&self.client)).inspect_err(|error| {
            self.overrun
                .fetch_or(error.is(Errno::ENOBUFS), Ordering::Relaxed);
        })
    }

    /// `None` once the socket is empty.
    pub fn next_question(&self) -> Result<Option<Question>> {
        loop {
            match lock(&self.client).try_notification() {
                Ok(None) => return Ok(None),
                Ok(Some(message)) => {
                    if let Some(question) = Question::decode(&message)? {
                        return Ok(Some(question));
                    }
                }
                Err(error) if error.is(Errno::ENOBUFS) => {
                    self.overrun.store(true, Ordering::Relaxed);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether messages have been lost since the last call.
    pub fn take_overrun(&self) -> bool {
        self.overrun.swap(false, Ordering::Relaxed)
    }
}
