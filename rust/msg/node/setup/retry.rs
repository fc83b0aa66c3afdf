// SPDX-License-Identifier: GPL-2.0

//! Starting a dial over: with a smaller MTU, or at another address of its destination.

use super::{QueueSetup, SetupStage, ROUTE_MS};
use crate::{
    msg::{
        connection::{Connection, RouteResolver},
        node::Node,
    },
    os::{time::now_ms, work::Disposal},
    proto::msg::Error as ProtoError,
    rdma::Transport,
};
use kernel::sync::{atomic::Relaxed, Arc};

/// The limit on [`Node::unfreed_dials`]. Beyond it, the next dial waits until the failed connection
/// is destroyed.
pub(super) const UNFREED_DIALS_MAX: u32 = 64;
/// InfiniBand's code for 1,024 bytes, which fit in any Ethernet frame.
const ETHERNET_MTU: u8 = 3;
/// An adapter takes longer than this to use up its retries. A quicker failure is not a lost packet.
const RETRIES_MS: u64 = 400;

/// An attempt that has been given up. It counts in [`Node::unfreed_dials`] until it is dropped,
/// which may wait for the CM of a faulty port.
struct AbandonedAttempt {
    resolver: Option<RouteResolver>,
    connection: Option<Connection>,
    node: Arc<Node>,
}

impl Drop for AbandonedAttempt {
    fn drop(&mut self) {
        self.resolver = None;
        self.connection = None;
        self.node.unfreed_dials.fetch_sub(1, Relaxed);
    }
}

impl QueueSetup {
    /// Call when the connection fails during the proof exchange. Returns the error to act on.
    ///
    /// On a first queue the Challenges are small, and the Proof fills a frame. If only the Proof
    /// runs out of retries on RoCE, its packets may be too large for a link on the way.
    pub(super) fn diagnose_mtu(&mut self, error: ProtoError) -> ProtoError {
        let (Some(connection), Some(sent_at)) = (&self.connection, self.proof_sent_at) else {
            return error;
        };
        let is_roce = connection.ends.transport == Transport::Roce;
        if !is_roce || self.queue_number != 0 || now_ms() < sent_at + RETRIES_MS {
            return error;
        }
        self.smaller_mtu = Some(ETHERNET_MTU);
        ProtoError::Mtu
    }

    /// Starts the next attempt, or fails if there is none to make. The last attempt has failed with
    /// `failure`, or with `None` has been cut short by the search.
    pub(super) fn retry(&mut self, failure: Option<ProtoError>) -> Result<(), ProtoError> {
        let now = now_ms();
        let error = failure.unwrap_or(ProtoError::TimedOut);
        if error == ProtoError::Cancelled {
            return Err(error);
        }
        let mtu_in_use = self
            .connection
            .as_ref()
            .map_or(0, |connection| connection.ends.mtu);
        let mut next_mtu = self.smaller_mtu.take().filter(|&mtu| mtu < mtu_in_use);
        // The first loss of a Proof may be chance, so the same MTU gets a second attempt.
        if error == ProtoError::Mtu && self.proof_sent_at.is_some() && !self.has_lost_proof {
            self.has_lost_proof = true;
            next_mtu = Some(self.mtu);
        }
        if let Some(mtu) = next_mtu {
            self.mtu = mtu;
            if let Some(search) = &mut self.search {
                search.started_at = now;
            }
        } else {
            self.search.as_mut().ok_or(error)?.advance(failure, now)?;
            self.mtu = u8::MAX;
            self.has_lost_proof = false;
        }
        if error == ProtoError::TimedOut {
            self.report_timeout();
        }
        let disposal =
            Disposal::new(&self.node.context.queues.teardown).map_err(|_| ProtoError::NoMemory)?;
        // At the limit, wait for the CM here. A resolver has sent no CM message, and so cannot
        // be stuck there.
        if self.node.unfreed_dials.load(Relaxed) >= UNFREED_DIALS_MAX {
            self.connection = None;
        }
        self.node.unfreed_dials.add(1, Relaxed);
        disposal.take(AbandonedAttempt {
            resolver: self.resolver.take(),
            connection: self.connection.take(),
            node: self.node.clone(),
        });
        self.proof_exchange = None;
        self.empty_write_timer = None;
        self.proof_sent_at = None;
        self.stage = SetupStage::Routing;
        self.deadline = now + ROUTE_MS;
        Ok(())
    }

    /// Has the path service fetch the path of a lane's unanswered dial again. Speculative dials are
    /// left out, because they would cause such fetches for as long as the peer is down.
    pub(super) fn report_timeout(&self) {
        if let (Some(dial), Some(connection)) = (&self.dial_request, &self.connection) {
            if !dial.is_speculative && self.queue_number == 0 {
                self.node.report_path_failure(&connection.ends);
            }
        }
    }
}
