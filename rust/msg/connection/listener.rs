// SPDX-License-Identifier: GPL-2.0

//! Listening on all of a node's addresses.

use super::ConnectionEnds;
use crate::{
    os::net::Net,
    path::Dest,
    proto::msg::{
        hello::{Hello, Versions},
        Error as ProtoError,
    },
    rdma::{
        cm::{self, Address},
        Gid, Transport, Waker,
    },
    settings,
};
use core::net::{Ipv4Addr, Ipv6Addr};
use kernel::prelude::*;

/// The most connection requests that may wait on one address.
const BACKLOG: u16 = 64;

/// A listener takes requests from every partition, whatever its own P_Key.
const DEFAULT_PKEY: u16 = 0xffff;

/// A peer's connection request. Dropping it unanswered rejects it with no private data.
pub(crate) struct ConnectionRequest(pub(super) cm::CmRequest);

impl ConnectionRequest {
    pub(crate) fn private_data(&self) -> &[u8] {
        &self.0.data
    }

    pub(crate) fn ends(&self) -> Result<ConnectionEnds> {
        ConnectionEnds::of(&self.0.id)
    }

    /// The IP address that a request over IPoIB is for. rdma_cm does not check that it is local.
    pub(crate) fn ipoib_address(&self) -> Option<Gid> {
        let binding = self.0.id.binding()?;
        match (binding.transport, binding.source) {
            (Transport::InfiniBand, Address::Ip(own)) => Some(own.ip().into()),
            _ => None,
        }
    }

    /// Rejects, and asks the peer to dial again with at most the MTU that has the code `mtu`.
    pub(crate) fn reject_for_mtu(self, mtu: u8) {
        self.0.id.reject(&Hello::encode_mtu_reject(mtu));
    }

    pub(crate) fn reject(self, error: ProtoError) {
        let hello = Hello::encode_reject(Versions::default(), error);
        self.0.id.reject(&hello);
    }
}

struct ListenAddress {
    address: Address,
    /// `None` while no device has the address.
    listener: Option<cm::CmListener>,
}

/// The CM listeners of one node, all on one port number, under the node's `cm_listener` mutex.
pub(crate) struct ConnectionListener {
    addresses: KVec<ListenAddress>,
    /// The index that was served last, so that a busy address cannot starve the rest.
    last_served: usize,
    net: Net,
    waker: Waker,
}

impl ConnectionListener {
    /// Listens on `addresses`, of which at least one must have a device. If there are none, listens
    /// on all addresses of `net`. `waker` is woken for each request.
    pub(crate) fn new(net: &Net, addresses: &[Dest], port: u16, waker: Waker) -> Result<Self> {
        let ib = |gid| Address::Ib {
            gid,
            pkey: DEFAULT_PKEY,
            port,
        };
        let mut this = Self {
            addresses: KVec::new(),
            last_served: 0,
            net: net.clone(),
            waker,
        };
        if addresses.is_empty() {
            this.add(Address::Ip((Ipv4Addr::UNSPECIFIED, port).into()))?;
            match this.add(Address::Ip((Ipv6Addr::UNSPECIFIED, port).into())) {
                Err(error) if error != EAFNOSUPPORT => return Err(error),
                _ => {}
            }
            // InfiniBand GIDs belong to the initial namespace.
            if net.is_initial() {
                this.add(ib(Gid::ZERO))?;
            }
        }
        let mut last_error = ENODEV;
        for dest in addresses {
            let address = match dest {
                Dest::Ip(ip) => Address::Ip((*ip, port).into()),
                Dest::LinkLocal(ip, ifindex) => Address::from_gid(*ip, port, *ifindex),
                Dest::Gid(gid) => ib(*gid),
                Dest::Name(_) => return Err(EINVAL),
            };
            match this.add(address) {
                Err(error) if error == ENODEV || error == EADDRNOTAVAIL => {
                    last_error = error;
                    this.push(address, None)?;
                }
                added => added?,
            }
        }
        if this.addresses.iter().all(|entry| entry.listener.is_none()) {
            return Err(last_error);
        }
        Ok(this)
    }

    fn add(&mut self, address: Address) -> Result {
        self.push(address, Some(listen(&self.net, address, &self.waker)?))
    }

    fn push(&mut self, address: Address, listener: Option<cm::CmListener>) -> Result {
        let entry = ListenAddress { address, listener };
        Ok(self.addresses.push(entry, GFP_KERNEL)?)
    }

    /// Takes the next request, and drops the listeners that have lost their devices. Call it on
    /// every wake-up, because a device's removal waits for that.
    pub(crate) fn next_request(&mut self) -> Option<ConnectionRequest> {
        for _ in 0..self.addresses.len() {
            self.last_served = (self.last_served + 1) % self.addresses.len();
            let listener = &mut self.addresses.get_mut(self.last_served)?.listener;
            listener.take_if(|listener| listener.is_lost());
            if let Some(request) = listener.as_ref().and_then(cm::CmListener::next_request) {
                request.id.set_ack_timeout(settings::LANE_TIMEOUT_MS.get());
                return Some(ConnectionRequest(request));
            }
        }
        None
    }

    /// Tries again to listen on the addresses that had no device. Returns whether all addresses
    /// have listeners.
    pub(crate) fn retry_unbound(&mut self) -> bool {
        for entry in &mut self.addresses {
            if entry.listener.is_none() {
                entry.listener = listen(&self.net, entry.address, &self.waker).ok();
            }
        }
        self.addresses.iter().all(|entry| entry.listener.is_some())
    }
}

/// Listens on one address of a node in `net`.
fn listen(net: &Net, address: Address, waker: &Waker) -> Result<cm::CmListener> {
    match (new_cm_listener(net, address, waker), address) {
        // A GID that no InfiniBand port has may be a RoCE port's GID, which is an IP address.
        (Err(error), Address::Ib { gid, port, .. })
            if error == ENODEV && !gid.is_zero() && !gid.is_link_local() =>
        {
            new_cm_listener(net, Address::Ip((gid.to_ip(), port).into()), waker)
        }
        (result, _) => result,
    }
}

fn new_cm_listener(net: &Net, address: Address, waker: &Waker) -> Result<cm::CmListener> {
    // rdma_cm looks for the listener of a GID in the initial namespace only.
    let net = match address {
        Address::Ib { .. } => Net::initial(),
        Address::Ip(_) => net.clone(),
    };
    let busy = Hello::encode_reject(Versions::default(), ProtoError::Reset);
    let bind = |skips_iwarp| {
        cm::CmListener::new(&net, &address, skips_iwarp, BACKLOG, &busy, waker.clone())
    };
    // Outside the initial namespace, skip iWARP: siw would open its socket in the caller's
    // namespace, and take the port number there.
    match bind(!net.is_initial()) {
        // erdma has no IPv6 on iWARP, which fails the wildcard on every device. So skip iWARP.
        Err(error) if error == EAFNOSUPPORT && net.is_initial() => bind(true),
        result => result,
    }
}
