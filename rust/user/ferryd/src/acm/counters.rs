// SPDX-License-Identifier: GPL-2.0

//! ibacm's seven counters, for the daemon and for each endpoint.

use std::collections::HashMap;

use ferry_netlink::{
    path::Path,
    port::{partition, Port},
};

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
    /// By device, port and partition.
    endpoints: HashMap<(String, u32, u16), Row>,
}

impl Counters {
    /// A request that fails has no path, and so counts for no endpoint.
    pub fn count(&mut self, counters: &[Counter], path: Option<&Path>) {
        let endpoint = path.map(|path| {
            let key = (path.device.clone(), path.port, partition(path.record.pkey));
            self.endpoints.entry(key).or_default()
        });
        for row in endpoint.into_iter().chain([&mut self.total]) {
            counters
                .iter()
                .for_each(|&counter| row[counter as usize] += 1);
        }
    }

    pub fn of(&self, port: &Port, pkey: u16) -> Row {
        let key = (port.device.clone(), port.number, partition(pkey));
        self.endpoints.get(&key).copied().unwrap_or_default()
    }
}
