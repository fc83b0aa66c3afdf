// SPDX-License-Identifier: GPL-2.0

//! Requests for queues, from their arrival until the peer has proved who it is.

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

/// For each port. One that cannot send keeps its places, and must not use up those of another.
const PENDING_MAX: usize = 256;

type PortId = (DeviceId, u32);

/// The requests that a node is answering.
#[derive(Default)]
pub(super) struct PendingAccepts {
    /// By the connector's address, with the port at which the request came.
    connectors: RBTree<usize, (Waker, PortId)>,
    /// No count is 0 unless an allocation has failed.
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
        let count = self.counts.get_mut(&port).filter(|it| **it < PENDING_MAX);
        let count = count.ok_or(ProtoError::Reset)?;
        self.connectors
            .try_create_and_insert(
                Arc::as_ptr(connector).addr(),
                (connector.clone(), port),
                GFP_KERNEL,
            )
            .map_err(to_proto_error)?;
        *count += 1;
        Ok(())
    }

    fn remove(&mut self, connector: &Waker) {
        let Some((_, port)) = self.connectors.remove(&Arc::as_ptr(connector).addr()) else {
            return;
        };
        match self.counts.get_mut(&port) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.counts.remove(&port);
            }
        }
    }
}

impl Node {
    /// Starts to answer a request for a queue, or refuses it.
    pub(super) fn handle_connection_request(self: &Arc<Self>, request: ConnectionRequest) {
        match self.prepare_for(&request) {
            Ok((prepared, terms)) => prepared.accept(request, terms),
            Err(ProtoError::Mtu) => {
                let mtu = request.ends().ok().and_then(|ends| self.smaller_mtu(&ends));
                request.reject_for_mtu(mtu.unwrap_or(0));
            }
            Err(why) => {
                self.account.inc(stats::LANES_REFUSED);
                request.reject(why);
            }
        }
    }

    /// The MTU of a RoCE connection is the dialler's choice, which may not fit this end's interface.
    fn smaller_mtu(&self, ends: &ConnectionEnds) -> Option<u8> {
        interface::roce_mtu(&self.net, ends.ifindex)
            .filter(|&own| ends.transport == Transport::Roce && own < ends.mtu)
    }

    fn prepare_for(
        self: &Arc<Self>,
        request: &ConnectionRequest,
    ) -> Result<(PreparedConnector, Terms), ProtoError> {
        let ends = request.ends().map_err(|_| ProtoError::Reset)?;
        self.context
            .policy
            .lock()
            .check_remote_end(&ends.remote_end)?;
        // The address has moved. The dialler tries again until its neighbour table knows where to.
        if request
            .ipoib_address()
            .is_some_and(|it| !self.has_address(it))
        {
            return Err(ProtoError::Reset);
        }
        let terms = Terms::negotiate(Versions::default(), request.private_data())?;
        if !self
            .may_use_port(&ends.local())
            .map_err(|_| ProtoError::Reset)?
        {
            return Err(ProtoError::Excluded);
        }
        if terms.peer.features & FITS_MTU != 0 && self.smaller_mtu(&ends).is_some() {
            return Err(ProtoError::Mtu);
        }
        if !self
            .peers
            .lock()
            .has_room_for(SessionKey::new(self, &terms, false))
        {
            return Err(ProtoError::TooManyPeers);
        }
        let prepared = Connector::prepare(self).map_err(to_proto_error)?;
        let port = (ends.device, ends.port);
        self.accepts.lock().add(&prepared.waker(), port)?;
        Ok((prepared, terms))
    }

    /// The connection of a request has joined a session, or has failed.
    pub(super) fn end_accept(&self, connector: &Waker) {
        self.accepts.lock().remove(connector);
    }
}
