// SPDX-License-Identifier: GPL-2.0

//! Starting a dial over: with a smaller MTU, or at another address of its destination.

use super::{QueueSetup, SetupStage, ROUTE_MS};
use crate::{
    msg::{
        connection::{self, Connection},
        node::Node,
    },
    os::{time::now_ms, work::Disposal},
    proto::msg::Error as ProtoError,
    rdma::Transport,
};
use kernel::sync::{atomic::Relaxed, Arc};

/// See [`Node::unfreed_dials`].
pub(super) const UNFREED_DIALS_MAX: u32 = 64;
/// InfiniBand's code for 1,024 bytes, which fit in any Ethernet frame.
const ETHERNET_MTU: u8 = 3;
/// Less than an adapter needs to give a packet up. A quicker failure has another cause.
const RETRIES_MS: u64 = 400;

/// An attempt that has been given up. Dropping it may wait for the CM of a sick port.
struct AbandonedAttempt {
    parts: (Option<connection::RouteResolver>, Option<Connection>),
    node: Arc<Node>,
}

impl Drop for AbandonedAttempt {
    fn drop(&mut self) {
        self.parts = (None, None);
        self.node.unfreed_dials.fetch_sub(1, Relaxed);
    }
}

impl QueueSetup {
    /// Follows a failure of the connection. If the small challenges have passed and a proof has then
    /// run out of retries twice, that was too large for something on the way.
    pub(super) fn diagnose_mtu(&mut self, why: ProtoError) -> ProtoError {
        let ends = self
            .connection
            .as_ref()
            .map(|it| &it.ends)
            .filter(|it| it.transport == Transport::Roce);
        let is_late = self
            .proved_at
            .is_some_and(|time| now_ms() >= time + RETRIES_MS);
        if ends.is_none() || !is_late || self.queue_number != 0 {
            return why;
        }
        self.smaller_mtu = Some(ETHERNET_MTU);
        ProtoError::Mtu
    }

    /// Follows an attempt that has failed, or with no reason has taken too long for a search. Fails
    /// unless there is another to make.
    pub(super) fn retry(&mut self, why: Option<ProtoError>) -> Result<(), ProtoError> {
        let (now, last) = (now_ms(), why.unwrap_or(ProtoError::TimedOut));
        let in_use = self.connection.as_ref().map_or(0, |it| it.ends.mtu);
        let is_chance = last == ProtoError::Mtu
            && self.proved_at.is_some()
            && !core::mem::replace(&mut self.has_lost_proof, true);
        let smaller = self.smaller_mtu.take().filter(|&it| it < in_use);
        match (is_chance.then_some(self.mtu).or(smaller), &mut self.search) {
            _ if last == ProtoError::Cancelled => return Err(last),
            (Some(mtu), search) => {
                self.mtu = mtu;
                search.iter_mut().for_each(|it| it.restart_timer(now));
            }
            (None, Some(search)) => {
                search.advance(why, now)?;
                (self.mtu, self.has_lost_proof) = (u8::MAX, false);
            }
            (None, None) => return Err(last),
        }
        self.report_timeout(last);
        let disposal =
            Disposal::new(&self.node.context.queues.teardown).map_err(|_| ProtoError::NoMemory)?;
        // Only a connection has said anything to the CM, and can be stuck there.
        if self.connection.is_some() && self.node.unfreed_dials.load(Relaxed) >= UNFREED_DIALS_MAX {
            self.connection = None;
        }
        self.node.unfreed_dials.add(1, Relaxed);
        disposal.take(AbandonedAttempt {
            parts: (self.resolver.take(), self.connection.take()),
            node: self.node.clone(),
        });
        (self.proof_exchange, self.empty_write_timer, self.proved_at) = (None, None, None);
        (self.stage, self.deadline) = (SetupStage::Routing, now + ROUTE_MS);
        Ok(())
    }

    /// Has the path service ask again for the path of a dial that has had no answer. A dial that
    /// nobody waits for would only do so for ever.
    pub(super) fn report_timeout(&self, why: ProtoError) {
        let is_awaited = self
            .dial_request
            .as_ref()
            .is_some_and(|it| !it.is_speculative);
        if let Some(connection) = self
            .connection
            .as_ref()
            .filter(|_| why == ProtoError::TimedOut && is_awaited && self.queue_number == 0)
        {
            self.node.report_path_failure(&connection.ends);
        }
    }
}
