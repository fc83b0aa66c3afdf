// SPDX-License-Identifier: GPL-2.0

//! This node's own names, from `ibacm_addr.cfg`.

use ferry_netlink::resolver::{Answer, Target, Topic};

use super::{hosts::key, ready, Lookup, Provider, Request};
use crate::formats::ibacm::Endpoint;

pub struct LocalEndpoints {
    pub endpoints: Vec<Endpoint>,
}

impl LocalEndpoints {
    fn find(&self, request: &Request) -> Option<Answer> {
        let key = key(&request.query.destination)?;
        let &(endpoint, port) =
            Endpoint::named(&self.endpoints, &key, request.all_ports).first()?;
        Some(Answer {
            pkey: endpoint.pkey,
            ..Target::Gid(port.gid()?).into()
        })
    }
}

impl Provider for LocalEndpoints {
    fn topics(&self) -> &[Topic] {
        match self.endpoints.iter().any(|endpoint| endpoint.is_address) {
            true => &[Topic::Names, Topic::Addresses],
            false => &[Topic::Names],
        }
    }

    fn lookup<'a>(&'a self, request: &'a Request) -> Lookup<'a> {
        ready(self.find(request))
    }
}
