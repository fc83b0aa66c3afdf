// SPDX-License-Identifier: GPL-2.0

//! Where a client wants a channel or a watch to go.

use crate::{
    os::net::Net,
    path::{Dest, OwnedQuery},
    proto::msg::hello::Class,
    rdma::Gid,
    settings,
};

/// Where to connect, and in which class.
#[derive(Clone, PartialEq)]
pub(crate) struct PeerTarget {
    pub(crate) dest: Dest,
    pub(crate) port: u16,
    /// 0 leaves the choice to the path service.
    pub(crate) pkey: u16,
    pub(crate) traffic_class: u8,
    /// The local GID or IP address to dial from, or zero for any.
    pub(crate) source: Gid,
}

impl PeerTarget {
    pub(crate) fn new(dest: Dest, port: u16, class: Class) -> Self {
        Self {
            dest,
            port,
            pkey: class.pkey,
            traffic_class: class.traffic_class,
            source: Gid::ZERO,
        }
    }

    pub(crate) fn class(&self) -> Class {
        Class {
            pkey: self.pkey,
            traffic_class: self.traffic_class,
        }
    }

    /// How to ask for the path there.
    pub(crate) fn path_query(&self, net: &Net) -> OwnedQuery {
        let mut owned_query = OwnedQuery::new(self.dest.clone(), net.clone());
        owned_query.query.pkey = self.pkey;
        owned_query.query.reversible = true;
        owned_query.query.sgid = self.source;
        owned_query.query.hints.traffic_class =
            Some(self.traffic_class).filter(|class| *class != 0);
        owned_query
    }

    pub(crate) fn with_default_port(mut self) -> Self {
        self.port = port_or_default(self.port);
        self
    }
}

pub(crate) fn port_or_default(port: u16) -> u16 {
    match port {
        0 => settings::PORT.get() as u16,
        port => port,
    }
}
