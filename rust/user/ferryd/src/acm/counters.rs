// SPDX-License-Identifier: GPL-2.0

//! ibacm's seven counters, for the daemon and for each endpoint.

use std::collections::HashMap;

use ferry_netlink::{partition, Port};

use crate::port_id::PortId;

/// A counter. The variants are in the protocol's order.
#[derive(Clone, Copy)]
pub enum AcmCounter {
    Error,
    Resolve,
    NoData,
    AddressQuery,
    AddressCache,
    RouteQuery,
    RouteCache,
}

/// The values of all counters, indexed by [`AcmCounter`].
pub type CounterValues = [u64; AcmCounter::RouteCache as usize + 1];

/// What `ib_acme -P` prints. The `Daemon` owns the only instance, under a mutex.
#[derive(Default)]
pub struct AcmCounters {
    pub total: CounterValues,
    /// The counters of each endpoint, by port and partition.
    endpoints: HashMap<(PortId, u16), CounterValues>,
}

impl AcmCounters {
    /// Adds 1 to each of `counters`, in the total and for `endpoint`: the port and the P_Key of the
    /// path that was found. A request that fails has no endpoint.
    pub fn count(&mut self, counters: &[AcmCounter], endpoint: Option<(&Port, u16)>) {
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

    pub fn of(&self, port: &Port, pkey: u16) -> CounterValues {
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
        let mut counters = AcmCounters::default();
        counters.count(&[AcmCounter::Resolve], Some((&infiniband("a", 1), 0xffff)));
        let resolves = |port| counters.of(&port, 0xffff)[AcmCounter::Resolve as usize];
        let ports = [infiniband("b", 1), infiniband("a", 2)];
        assert_eq!(ports.map(resolves), [1, 0]);
    }
}
