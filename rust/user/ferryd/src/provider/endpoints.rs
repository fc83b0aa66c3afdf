// SPDX-License-Identifier: GPL-2.0

//! This node's own names, from `ibacm_addr.cfg`.

use ferry_netlink::{
    port::{partition, Port},
    resolver::{Answer, Target, Topic},
};

use super::{hosts::key, ready, Forecast, Lookup, Provider, Request};
use crate::formats::ibacm::Endpoint;

pub struct LocalEndpoints {
    pub endpoints: Vec<Endpoint>,
}

impl LocalEndpoints {
    fn find(&self, request: &Request) -> Option<Answer> {
        let key = key(&request.query.destination)?;
        let mut named = Endpoint::named(&self.endpoints, &key, request.all_ports);
        let partition_of =
            |(endpoint, port): &(&Endpoint, &Port)| endpoint.pkey_on(port).map(partition);
        // An answer has one P_Key: the asker's if a line has it, and else the first line's.
        let wanted = request.query.hints.pkey.map(partition);
        let first = named.iter().find(|it| partition_of(it) == wanted);
        let first = *first.or(named.first())?;
        named.retain(|it| partition_of(it) == partition_of(&first));
        let gids = named.iter().filter_map(|(_, port)| port.gid());
        Some(Answer {
            pkey: first.0.pkey,
            ..Answer::of(gids.map(Target::Gid))?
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

    fn forecast(&self, request: &Request) -> Forecast {
        Forecast::Certain(self.find(request))
    }
}
