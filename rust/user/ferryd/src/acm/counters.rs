// SPDX-License-Identifier: GPL-2.0

//! ibacm's seven counters, for the daemon and for each endpoint.

use std::collections::HashMap;

use ferry_netlink::port::{partition, Port};

use crate::port_id::PortId;

/// In the order in which the protocol has them.
#[derive(Clone, Copy)]
pub enum Counter {
    Error,
    Resolve,
    NoData,
    AddressQuery,
    AddressCache,
    RouteQuery,
    RouteCache,
}

pub type Row = [u64; Counter::RouteCache as usize + 1];

#[derive(Default)]
pub struct Counters {
    pub total: Row,
    /// By port and partition.
    endpoints: HashMap<(PortId, u16), Row>,
}

impl Counters {
    /// `endpoint` is the port and the P_Key of the path. A request that fails has none.
    pub fn count(&mut self, counters: &[Counter], endpoint: Option<(&Port, u16)>) {
        let endpoint = endpoint.map(|(port, pkey)| {
            let key = (PortId::of(port), partition(pkey));
            self.endpoints.entry(key).or_default()
        });
        for row in endpoint.into_iter().chain([&mut self.total]) {
            counters
                .iter()
                .for_each(|&counter| row[counter as usize] += 1);
        }
    }

    pub fn of(&self, port: &Port, pkey: u16) -> Row {
        let key = (PortId::of(port), partition(pkey));
        self.endpoints.get(&key).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::infiniband;

    #[test]
    fn counts_stay_with_a_port_when_its_name_passes_to_another() {
        let mut counters = Counters::default();
        counters.count(&[Counter::Resolve], Some((&infiniband("a", 1), 0xffff)));
        let resolves = |port| counters.of(&port, 0xffff)[Counter::Resolve as usize];
        assert_eq!(
            [infiniband("b", 1), infiniband("a", 2)].map(resolves),
            [1, 0]
        );
    }
}
