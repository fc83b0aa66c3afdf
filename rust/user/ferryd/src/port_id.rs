// SPDX-License-Identifier: GPL-2.0

//! Identifying a local port without its device's name, which udev may change.

use ferry_netlink::{Gid, Port};

/// The identity of a local port. Virtual functions may all have the node GUID 0, so the node GUID
/// and the port number are not enough.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortId {
    node_guid: u64,
    number: u32,
    /// Set on InfiniBand only. On Ethernet the GIDs come and go with the addresses.
    port_guid: Option<u64>,
    /// Set on Ethernet only.
    ifindex: Option<u32>,
}

impl PortId {
    pub fn of(port: &Port) -> Self {
        Self {
            node_guid: port.node_guid,
            number: port.number,
            port_guid: port.gid().filter(|_| port.is_infiniband()).map(Gid::guid),
            ifindex: port.ifindex.filter(|_| !port.is_infiniband()),
        }
    }

    pub fn find(self, ports: &[Port]) -> Option<&Port> {
        ports.iter().find(|port| Self::of(port) == self)
    }
}
