// SPDX-License-Identifier: GPL-2.0

//! Asking destinations to confirm their paths. [`confirm`] says what a reply proves.

use crate::{
    os::random,
    proto::path::{confirm, key::Key},
    rdma::{mad::RequestAgent, PathDetails, PathRecord, Registered, Waker},
};
use kernel::prelude::*;

/// The replies share a receive queue of 512 with the MADs of the SA and the CM.
const OUTSTANDING_MAX: usize = 64;

/// One port's MAD agent for confirmations, which the port's SA client owns.
///
/// Each request holds its source GID. Dropping the confirmer cancels the requests and waits for
/// that.
pub(super) struct Confirmer {
    agent: RequestAgent<Key>,
    outstanding: usize,
}

impl Confirmer {
    pub(super) fn new(device: &Registered<'_>, port: u32, waker: Waker) -> Result<Self> {
        Ok(Self {
            agent: RequestAgent::new(device, port, false, OUTSTANDING_MAX, waker)?,
            outstanding: 0,
        })
    }

    pub(super) fn has_room(&self) -> bool {
        self.outstanding < OUTSTANDING_MAX
    }

    pub(super) fn send(&mut self, key: &Key, details: PathDetails) -> Result {
        let path = PathRecord::from_parts(key.dest, key.source, details);
        let timeout_ms = confirm::timeout_ms(random::u32());
        self.agent
            .ask_port(path, confirm::request(), timeout_ms, confirm::RETRIES, *key)?;
        self.outstanding += 1;
        Ok(())
    }

    /// The key of the next request that has ended, and whether the right port has answered it.
    pub(super) fn poll(&mut self) -> Option<(Key, bool)> {
        let (key, reply) = self.agent.poll()?;
        self.outstanding -= 1;
        Some((key, reply.is_some_and(|reply| reply.sender() == key.dest)))
    }
}
