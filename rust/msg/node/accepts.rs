// SPDX-License-Identifier: GPL-2.0

//! Requests for queues, from their arrival until the peer has proved who it is.

use super::{
    connector::{Connector, Prepared},
    Node,
};
use crate::{
    msg::{
        error::failure,
        peers::Key,
        transport::{Ends, Request},
    },
    os::interface,
    proto::msg::{
        hello::{Terms, Versions, FITS_MTU},
        Error as Failure,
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

    fn add(&mut self, connector: &Waker, port: PortId) -> Result<(), Failure> {
        if self.counts.get(&port).is_none() {
            let added = self.counts.try_create_and_insert(port, 0, GFP_KERNEL);
            added.map_err(failure)?;
        }
        let count = self.counts.get_mut(&port).filter(|it| **it < PENDING_MAX);
        let count = count.ok_or(Failure::Reset)?;
        self.connectors
            .try_create_and_insert(
                Arc::as_ptr(connector).addr(),
                (connector.clone(), port),
                GFP_KERNEL,
            )
            .map_err(failure)?;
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
    pub(super) fn admit(self: &Arc<Self>, request: Request) {
        match self.prepare_for(&request) {
            Ok((prepared, terms)) => prepared.accept(request, terms),
            Err(Failure::Mtu) => {
                let mtu = request.ends().ok().and_then(|ends| self.smaller_mtu(&ends));
                request.ask_for_mtu(mtu.unwrap_or(0));
            }
            Err(why) => {
                self.account.inc(stats::LANES_REFUSED);
                request.reject(why);
            }
        }
    }

    /// The MTU of a RoCE connection is the dialler's choice, which may not fit this end's interface.
    fn smaller_mtu(&self, ends: &Ends) -> Option<u8> {
        interface::roce_mtu(&self.net, ends.ifindex)
            .filter(|&own| ends.transport == Transport::Roce && own < ends.mtu)
    }

    fn prepare_for(self: &Arc<Self>, request: &Request) -> Result<(Prepared, Terms), Failure> {
        let ends = request.ends().map_err(|_| Failure::Reset)?;
        self.shared.policy.lock().check_origin(&ends.origin)?;
        // The address has moved. The dialler tries again until its neighbour table knows where to.
        if request
            .ipoib_address()
            .is_some_and(|it| !self.has_address(it))
        {
            return Err(Failure::Reset);
        }
        let terms = Terms::settle(Versions::default(), request.private_data())?;
        if !self.may_use(&ends.local()).map_err(|_| Failure::Reset)? {
            return Err(Failure::Excluded);
        }
        if terms.peer.features & FITS_MTU != 0 && self.smaller_mtu(&ends).is_some() {
            return Err(Failure::Mtu);
        }
        if !self
            .peers
            .lock()
            .has_room_for(Key::new(self, &terms, false))
        {
            return Err(Failure::TooManyPeers);
        }
        let prepared = Connector::prepare(self).map_err(failure)?;
        let port = (ends.device, ends.port);
        self.accepts.lock().add(&prepared.waker(), port)?;
        Ok((prepared, terms))
    }

    /// The connection of a request has joined a session, or has failed.
    pub(super) fn end_accept(&self, connector: &Waker) {
        self.accepts.lock().remove(connector);
    }
}
