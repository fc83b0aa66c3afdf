// SPDX-License-Identifier: GPL-2.0

//! The acceptor's first checks of a connection request, and the limit on pending accepts.
//!
//! An accept is pending from the request's arrival until its queue joins a session or is freed.

use super::{
    connector::{Connector, PreparedConnector},
    Node,
};
use crate::{
    msg::{
        connection::{ConnectionEnds, ConnectionRequest},
        error::to_proto_error,
        peers::SessionKey,
    },
    os::interface,
    proto::msg::{
        hello::{Terms, Versions, FITS_MTU},
        Error as ProtoError,
    },
    rdma::{DeviceId, Transport, Waker},
    stats,
};
use kernel::{prelude::*, rbtree::RBTree, sync::Arc};

/// The most pending accepts on one port. A port that cannot send keeps its accepts pending for
/// long, so a limit for the whole node would let that port lock the others out.
const PENDING_MAX: usize = 256;

type PortId = (DeviceId, u32);

/// The pending accepts of one node, under the node's `accepts` mutex.
#[derive(Default)]
pub(super) struct PendingAccepts {
    /// Each connector and the port at which its request arrived, by the connector's address.
    connectors: RBTree<usize, (Waker, PortId)>,
    /// The number of connectors on each port. A count is 0 only after a failed allocation.
    counts: RBTree<PortId, usize>,
}

impl PendingAccepts {
    pub(super) fn connectors(&self) -> impl Iterator<Item = &Waker> {
        self.connectors.values().map(|(connector, _)| connector)
    }

    fn add(&mut self, connector: &Waker, port: PortId) -> Result<(), ProtoError> {
        if self.counts.get(&port).is_none() {
            let added = self.counts.try_create_and_insert(port, 0, GFP_KERNEL);
            added.map_err(to_proto_error)?;
        }
        let count = self.counts.get_mut(&port).ok_or(ProtoError::Reset)?;
        if *count >= PENDING_MAX {
            return Err(ProtoError::Reset);
        }
        let key = Arc::as_ptr(connector).addr();
        self.connectors
            .try_create_and_insert(key, (connector.clone(), port), GFP_KERNEL)
            .map_err(to_proto_error)?;
        *count += 1;
        Ok(())
    }

    pub(super) fn remove(&mut self, connector: &Waker) {
        let Some((_, port)) = self.connectors.remove(&Arc::as_ptr(connector).addr()) else {
            return;
        };
        match self.counts.get_mut(&port) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.counts.remove(&port),
        }
    }
}

impl Node {
    /// Starts a connector for a connection request, or rejects the request.
    pub(super) fn handle_connection_request(self: &Arc<Self>, request: ConnectionRequest) {
        match self.prepare_accept(&request) {
            Ok((mut prepared, terms)) => {
                prepared.setup.accept(request, terms);
                prepared.start();
            }
            Err(ProtoError::Mtu) => {
                let mtu = request.ends().ok().and_then(|ends| self.smaller_mtu(&ends));
                request.reject_for_mtu(mtu.unwrap_or(0));
            }
            Err(error) => {
                self.account.inc(stats::LANES_REFUSED);
                request.reject(error);
            }
        }
    }

    /// The MTU code of the local interface, if the dialler of a RoCE connection chose a larger MTU.
    fn smaller_mtu(&self, ends: &ConnectionEnds) -> Option<u8> {
        interface::roce_mtu(&self.net, ends.ifindex)
            .filter(|&own| ends.transport == Transport::Roce && own < ends.mtu)
    }

    /// Makes the checks that need no queue pair, and counts the request as a pending accept.
    fn prepare_accept(
        self: &Arc<Self>,
        request: &ConnectionRequest,
    ) -> Result<(PreparedConnector, Terms), ProtoError> {
        let ends = request.ends().map_err(|_| ProtoError::Reset)?;
        let policy = &self.context.policy;
        policy.lock().check_remote_end(&ends.remote_end)?;
        // If the address has moved to another host, the dialler retries until its neighbour table
        // has the new owner.
        let address = request.ipoib_address();
        if address.is_some_and(|address| !self.has_address(address)) {
            return Err(ProtoError::Reset);
        }
        let terms = Terms::negotiate(Versions::default(), request.private_data())?;
        match self.may_use_port(&ends.local()) {
            Ok(true) => {}
            Ok(false) => return Err(ProtoError::Excluded),
            Err(_) => return Err(ProtoError::Reset),
        }
        if terms.peer.features & FITS_MTU != 0 && self.smaller_mtu(&ends).is_some() {
            return Err(ProtoError::Mtu);
        }
        let key = SessionKey::for_accept(self, &terms);
        if !self.peers.lock().has_room_for(key) {
            return Err(ProtoError::TooManyPeers);
        }
        let prepared = Connector::prepare(self).map_err(to_proto_error)?;
        let port = (ends.device, ends.port);
        self.accepts.lock().add(&prepared.waker(), port)?;
        Ok((prepared, terms))
    }
}
