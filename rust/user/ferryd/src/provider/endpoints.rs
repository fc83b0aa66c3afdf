// SPDX-License-Identifier: GPL-2.0

//! This node's own names, from `ibacm_addr.cfg`.

use ferry_netlink::{partition, Answer, Port, Target, Topic};

use super::{hosts::key, ready, LookupFuture, LookupRequest, Prediction, Provider};
use crate::formats::ibacm::Endpoint;

/// The provider for the names of local ports. A `Setup` has one if `ibacm_addr.cfg` has any line.
pub struct LocalEndpoints(pub Vec<Endpoint>);

impl LocalEndpoints {
    fn find(&self, request: &LookupRequest) -> Option<Answer> {
        let key = key(&request.query.destination)?;
        let mut named = Endpoint::named(&self.0, &key, request.all_ports);
        let partition_of =
            |(endpoint, port): &(&Endpoint, &Port)| endpoint.pkey_on(port).map(partition);
        // An answer has one P_Key: the question's if a line has it, or else the first line's.
        let wanted = request.query.hints.pkey.map(partition);
        let first = named.iter().find(|line| partition_of(line) == wanted);
        let first = *first.or(named.first())?;
        named.retain(|line| partition_of(line) == partition_of(&first));
        let gids = named.iter().filter_map(|(_, port)| port.gid());
        Some(Answer {
            pkey: first.0.pkey,
            ..Answer::of(gids.map(Target::Gid))?
        })
    }
}

impl Provider for LocalEndpoints {
    fn topics(&self) -> &[Topic] {
        if self.0.iter().any(|endpoint| endpoint.is_address) {
            &[Topic::Names, Topic::Addresses]
        } else {
            &[Topic::Names]
        }
    }

    fn lookup<'a>(&'a self, request: &'a LookupRequest) -> LookupFuture<'a> {
        ready(self.find(request))
    }

    fn predict(&self, request: &LookupRequest) -> Prediction {
        Prediction::Certain(self.find(request))
    }
}
