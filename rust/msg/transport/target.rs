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
pub(crate) struct Target {
    pub(crate) dest: Dest,
    pub(crate) port: u16,
    /// 0 leaves the choice to the path service.
    pub(crate) pkey: u16,
    pub(crate) traffic_class: u8,
    /// The local GID or IP address to dial from, or zero for any.
    pub(crate) source: Gid,
}

impl Target {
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
    pub(crate) fn question(&self, net: &Net) -> OwnedQuery {
        let mut question = OwnedQuery::new(self.dest.clone(), net.clone());
        question.query.pkey = self.pkey;
        question.query.reversible = true;
        question.query.sgid = self.source;
        question.query.hints.traffic_class = Some(self.traffic_class).filter(|class| *class != 0);
        question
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
