// SPDX-License-Identifier: GPL-2.0

//! Listening on all of a node's addresses.

use core::net::{Ipv4Addr, Ipv6Addr};

use kernel::prelude::*;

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

/// Requests that may wait on one address.
const BACKLOG: u16 = 64;

/// A listener takes requests from every partition, whatever its own P_Key.
const DEFAULT_PKEY: u16 = 0xffff;

/// A peer's request to connect. Dropping it refuses with no data.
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

    /// Has the peer dial again with no larger MTU than this code.
    pub(crate) fn reject_for_mtu(self, mtu: u8) {
        self.0.id.reject(&Hello::encode_mtu_reject(mtu));
    }

    pub(crate) fn reject(self, why: ProtoError) {
        self.0
            .id
            .reject(&Hello::encode_reject(Versions::default(), why));
    }
}

struct ListenAddress {
    address: Address,
    /// None while no device has the address.
    listener: Option<cm::CmListener>,
}

/// Listens on one port number.
pub(crate) struct ConnectionListener {
    addresses: KVec<ListenAddress>,
    /// The post that was served last, so that a busy one cannot starve the rest.
    last_served: usize,
    net: Net,
    waker: Waker,
}

impl ConnectionListener {
    /// Listens on `addresses`, of which one must have a device, or with none on all of `net`.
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
            // The InfiniBand ports are the initial namespace's.
            if net.is_initial() {
                this.add(ib(Gid::ZERO))?;
            }
        }
        let mut absent = ENODEV;
        for dest in addresses {
            let address = match dest {
                Dest::Ip(ip) => Address::Ip((*ip, port).into()),
                Dest::LinkLocal(ip, ifindex) => Address::from_gid(*ip, port, *ifindex),
                Dest::Gid(gid) => ib(*gid),
                Dest::Name(_) => return Err(EINVAL),
            };
            match this.add(address) {
                Err(error) if error == ENODEV || error == EADDRNOTAVAIL => {
                    absent = error;
                    let listener = None;
                    this.addresses
                        .push(ListenAddress { address, listener }, GFP_KERNEL)?;
                }
                added => added?,
            }
        }
        let is_open = this.addresses.iter().any(|post| post.listener.is_some());
        is_open.then_some(this).ok_or(absent)
    }

    fn listen(&self, address: &Address) -> Result<cm::CmListener> {
        let on = |address| {
            // rdma_cm looks for the listener of a GID in the initial namespace only.
            let net = match address {
                Address::Ib { .. } => Net::initial(),
                Address::Ip(_) => self.net.clone(),
            };
            let busy = Hello::encode_reject(Versions::default(), ProtoError::Reset);
            let listen = |spares_iwarp| {
                cm::CmListener::new(
                    &net,
                    &address,
                    spares_iwarp,
                    BACKLOG,
                    &busy,
                    self.waker.clone(),
                )
            };
            // siw would open its socket in the caller's namespace, and take the port number there.
            match listen(!net.is_initial()) {
                // erdma has no IPv6 on iWARP, and that fails the wildcard on every device.
                Err(error) if error == EAFNOSUPPORT && net.is_initial() => listen(true),
                result => result,
            }
        };
        match (on(*address), *address) {
            // What is no InfiniBand port's GID may be that of a RoCE port: an IP address.
            (Err(error), Address::Ib { gid, port, .. }) if error == ENODEV && !gid.is_zero() => {
                match gid.is_link_local() {
                    true => Err(error),
                    false => on(Address::Ip((gid.to_ip(), port).into())),
                }
            }
            (result, _) => result,
        }
    }

    fn add(&mut self, address: Address) -> Result {
        let listener = Some(self.listen(&address)?);
        Ok(self
            .addresses
            .push(ListenAddress { address, listener }, GFP_KERNEL)?)
    }

    /// Takes a request, and lets go of devices that are being removed. Call it on every wake-up.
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

    /// Tries to listen where an address has no device. Returns false if that has to be repeated.
    pub(crate) fn retry_unbound(&mut self) -> bool {
        for index in 0..self.addresses.len() {
            if self.addresses[index].listener.is_none() {
                self.addresses[index].listener = self.listen(&self.addresses[index].address).ok();
            }
        }
        self.addresses.iter().all(|post| post.listener.is_some())
    }
}
