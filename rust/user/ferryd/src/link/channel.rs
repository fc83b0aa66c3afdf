// SPDX-License-Identifier: GPL-2.0

//! The attached socket, shared by the tasks that answer, withdraw and preload.

use std::sync::{
    atomic::{AtomicBool, Ordering},
    Mutex,
};

use ferry_netlink::{resolver::Question, Client, Errno, Result};
use tokio::sync::Notify;

use crate::lock;

pub struct Channel {
    client: Mutex<Client>,
    /// A request sets aside the questions that came before its reply.
    pub has_work: Notify,
    overrun: AtomicBool,
}

impl Channel {
    pub fn new(client: Client) -> Self {
        Self {
            client: client.into(),
            has_work: Notify::new(),
            overrun: false.into(),
        }
    }

    pub fn call<T>(&self, request: impl FnOnce(&mut Client) -> Result<T>) -> Result<T> {
        self.has_work.notify_one();
        request(&mut lock(&self.client)).inspect_err(|error| {
            self.overrun
                .fetch_or(error.errno() == Errno::ENOBUFS, Ordering::Relaxed);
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
                Err(error) if error.errno() == Errno::ENOBUFS => {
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
