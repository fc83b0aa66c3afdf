// SPDX-License-Identifier: GPL-2.0

//! The target of a channel, a watch or a dial.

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
    /// The port number on which the peer listens.
    pub(crate) port: u16,
    /// The partition, or 0 to leave the choice to the path service.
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

    /// The query for a path to the target from `net`.
    pub(crate) fn path_query(&self, net: &Net) -> OwnedQuery {
        let mut owned_query = OwnedQuery::new(self.dest.clone(), net.clone());
        let query = &mut owned_query.query;
        query.pkey = self.pkey;
        query.reversible = true;
        query.sgid = self.source;
        query.hints.traffic_class = (self.traffic_class != 0).then_some(self.traffic_class);
        owned_query
    }

    pub(crate) fn with_default_port(mut self) -> Self {
        self.port = port_or_default(self.port);
        self
    }
}

/// Replaces a port number of 0 by the `port` setting.
pub(crate) fn port_or_default(port: u16) -> u16 {
    match port {
        0 => settings::PORT.get() as u16,
        port => port,
    }
}
