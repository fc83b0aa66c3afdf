// SPDX-License-Identifier: GPL-2.0

//! A port's requests to the destinations of its paths. [`confirm`] says what they prove.

use crate::{
    os::random,
    proto::path::{confirm, key::Key},
    rdma::{mad::RequestAgent, PathDetails, PathRecord, Registered, Waker},
};
use kernel::prelude::*;

/// The replies share a receive queue of 512 with the SA's and the CM's MADs.
const IN_FLIGHT_MAX: usize = 64;

/// Each request holds its source GID. Dropping the confirmer cancels them, and waits for that.
pub(super) struct Confirmer {
    agent: RequestAgent<Key>,
    in_flight: usize,
}

impl Confirmer {
    pub(super) fn new(device: &Registered<'_>, port: u32, waker: Waker) -> Result<Self> {
        Ok(Self {
            agent: RequestAgent::new(device, port, false, IN_FLIGHT_MAX, waker)?,
            in_flight: 0,
        })
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight < IN_FLIGHT_MAX
    }

    pub(super) fn ask(&mut self, key: &Key, details: PathDetails) -> Result {
        let path = PathRecord::from_parts(key.subject, key.source, details);
        let patience = (confirm::timeout_ms(random::u32()), confirm::RETRIES);
        self.agent
            .ask_port(path, confirm::request(), patience, *key)?;
        self.in_flight += 1;
        Ok(())
    }

    /// The next request that has ended, and whether its destination has answered.
    pub(super) fn poll(&mut self) -> Option<(Key, bool)> {
        let (key, reply) = self.agent.poll()?;
        self.in_flight -= 1;
        Some((key, reply.is_some_and(|it| it.sender() == key.subject)))
    }
}
