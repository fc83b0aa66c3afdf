// SPDX-License-Identifier: GPL-2.0

//! Listening on all of a node's addresses.

use core::net::{Ipv4Addr, Ipv6Addr};

use kernel::prelude::*;

use super::Waker;
use crate::{
    os::net::Net,
    path::Dest,
    rdma::{
        cm::{self, Address},
        Gid,
    },
};

/// Requests that may wait on one address.
const BACKLOG: u16 = 64;

/// A listener takes requests from every partition, whatever its own P_Key.
const DEFAULT_PKEY: u16 = 0xffff;

/// A peer's request to connect. Dropping it refuses with no data.
pub(crate) struct Request(pub(super) cm::Request);

impl Request {
    pub(crate) fn private_data(&self) -> &[u8] {
        &self.0.data
    }

    pub(crate) fn reject(self, data: &[u8]) {
        self.0.id.reject(data);
    }
}

struct Endpoint {
    address: Address,
    /// None while no device has the address.
    listener: Option<cm::Listener>,
}

/// Listens on one port number.
pub(crate) struct Listener {
    endpoints: KVec<Endpoint>,
    /// The endpoint that was served last, so that a busy one cannot starve the rest.
    turn: usize,
    net: Net,
    waker: Waker,
}

impl Listener {
    /// Listens on `addresses`, or with none on every address of `net`.
    pub(crate) fn new(net: &Net, addresses: &[Dest], port: u16, waker: Waker) -> Result<Self> {
        let ib = |gid| Address::Ib {
            gid,
            pkey: DEFAULT_PKEY,
            port,
        };
        let mut this = Self {
            endpoints: KVec::new(),
            turn: 0,
            net: net.clone(),
            waker,
        };
        if addresses.is_empty() {
            this.add(Address::Ip((Ipv4Addr::UNSPECIFIED, port).into()))?;
            match this.add(Address::Ip((Ipv6Addr::UNSPECIFIED, port).into())) {
                Err(error) if error != EAFNOSUPPORT => return Err(error),
                _ => {}
            }
            // rdma_cm looks for the listener of a GID in the initial namespace only.
            if net.is_initial() {
                this.add(ib(Gid::ZERO))?;
            }
        }
        for address in addresses {
            match address {
                Dest::Ip(ip) => this.add(Address::Ip((*ip, port).into())),
                // What is no InfiniBand port's GID may be that of a RoCE port: an IP address.
                Dest::Gid(gid) => match this.add(ib(*gid)) {
                    Err(error) if error == ENODEV => {
                        this.add(Address::Ip((gid.to_ip(), port).into()))
                    }
                    added => added,
                },
                Dest::Name(_) => Err(EINVAL),
            }?;
        }
        Ok(this)
    }

    fn add(&mut self, address: Address) -> Result {
        let listener = Some(cm::Listener::new(
            &self.net,
            &address,
            BACKLOG,
            self.waker.clone(),
        )?);
        Ok(self
            .endpoints
            .push(Endpoint { address, listener }, GFP_KERNEL)?)
    }

    /// Takes a request, and lets go of devices that are being removed. Call it on every wake-up.
    pub(crate) fn next(&mut self) -> Option<Request> {
        for _ in 0..self.endpoints.len() {
            self.turn = (self.turn + 1) % self.endpoints.len();
            let listener = &mut self.endpoints.get_mut(self.turn)?.listener;
            listener.take_if(|listener| listener.is_lost());
            if let Some(request) = listener.as_ref().and_then(cm::Listener::next_request) {
                return Some(Request(request));
            }
        }
        None
    }

    /// Tries to listen again where an address has lost its device. Returns false if that has to be
    /// repeated later.
    pub(crate) fn repair(&mut self) -> bool {
        for endpoint in self
            .endpoints
            .iter_mut()
            .filter(|endpoint| endpoint.listener.is_none())
        {
            let waker = self.waker.clone();
            endpoint.listener =
                cm::Listener::new(&self.net, &endpoint.address, BACKLOG, waker).ok();
        }
        self.endpoints
            .iter()
            .all(|endpoint| endpoint.listener.is_some())
    }
}
