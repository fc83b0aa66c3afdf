// SPDX-License-Identifier: GPL-2.0

//! Which of a node's addresses to announce to one peer, when there is no room for all.
//!
//! Every physical port comes before any port's second address, and an address in one of the peer's
//! subnets comes before others. The entries that are left rotate through the remaining addresses.
//! The peer compares those with all of its own, so two nodes find a common subnet however many
//! addresses they have.

use super::{Announcement, PortAddress, PortPair, PORTS_MAX};
use crate::proto::msg::set::LANES_MAX;

/// The part of a session's state on which the choice depends.
#[derive(Clone, Copy, Default)]
pub struct AnnouncementInputs {
    /// What the peer has announced.
    pub peer_ports: Announcement,
    /// The addresses of the session's lanes.
    pub lanes: [Option<PortPair>; LANES_MAX],
    /// The round of the rotation. Each round announces other spare addresses.
    pub round: u32,
}

impl Announcement {
    /// Chooses among `all` of the node's addresses, and prefers those that come earlier.
    pub fn choose<'a>(
        all: impl Iterator<Item = &'a PortAddress> + Clone,
        inputs: &AnnouncementInputs,
    ) -> Self {
        let peers = inputs.peer_ports.ports();
        let round = inputs.round as usize;
        let mut chosen = Self::default();

        // First, the addresses that lanes use.
        for own in all.clone() {
            let mut lanes = inputs.lanes.iter().flatten();
            if lanes.any(|lane| lane.own == own.endpoint) {
                chosen.push(*own);
            }
        }
        let in_use = chosen;

        // Second, one address of each other physical port, active ports first. It is an address in
        // one of the peer's subnets, or else each of the port's addresses in turn.
        let is_near = |own: &&PortAddress| peers.iter().any(|peer| own.is_on_link(&peer.endpoint));
        for active in [true, false] {
            for first in all.clone().filter(|own| own.active == active) {
                if chosen.is_full() || chosen.has_port(first) {
                    continue;
                }
                let mut addresses = all.clone().filter(|own| own.shares_port(first));
                let count = addresses.clone().count();
                let near = addresses.clone().find(is_near);
                let best = near.or_else(|| addresses.nth(round.checked_rem(count)?));
                chosen.push(*best.unwrap_or(first));
            }
        }

        // Third, the further addresses that a port needs to reach all the ports of the peer.
        for peer in peers {
            let reaches_port = |own: &PortAddress| {
                let mut addresses = peers.iter().filter(|other| other.shares_port(peer));
                addresses.any(|other| own.is_on_link(&other.endpoint))
            };
            for own in all.clone().filter(|own| own.is_on_link(&peer.endpoint)) {
                let mut so_far = chosen.ports().iter();
                if !so_far.any(|other| other.shares_port(own) && reaches_port(other)) {
                    chosen.push(*own);
                }
            }
        }

        // Last, this round's spare addresses. Those of ports that have no lane come first.
        for has_lane in [false, true] {
            let so_far = chosen;
            let spare = all.clone().filter(|own| {
                so_far.find(&own.endpoint).is_none() && in_use.has_port(own) == has_lane
            });
            let count = spare.clone().count();
            let room = PORTS_MAX - so_far.ports().len();
            let start = round.wrapping_mul(room).checked_rem(count).unwrap_or(0);
            for own in spare.cycle().skip(start).take(room.min(count)) {
                chosen.push(*own);
            }
        }

        // Restore the node's own order, so that the same choice makes an equal announcement.
        let mut ordered = Self::default();
        for own in all {
            match chosen.find(&own.endpoint) {
                Some(_) => ordered.push(*own),
                None => ordered.is_partial = true,
            }
        }
        ordered
    }

    fn is_full(&self) -> bool {
        self.ports().len() == PORTS_MAX
    }

    /// Whether any address of the same physical port is announced.
    fn has_port(&self, address: &PortAddress) -> bool {
        self.ports().iter().any(|port| port.shares_port(address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::msg::ports::{Endpoint, TransportCode};
    use core::net::{IpAddr, Ipv4Addr};

    /// The address 10.PORT.VLAN.HOST/24.
    fn address(physical: u8, vlan: u8, host: u8) -> PortAddress {
        let ip = IpAddr::from(Ipv4Addr::new(10, physical, vlan, host));
        PortAddress {
            endpoint: Endpoint {
                transport: TransportCode::ROCE,
                address: ip.into(),
            },
            active: true,
            standby: false,
            physical_port: physical,
            prefix_bits: 96 + 24,
        }
    }

    #[test]
    fn every_port_is_announced_however_many_addresses_the_first_has() {
        let all: [_; 103] =
            core::array::from_fn(|n| address((n as u8).saturating_sub(99) + 1, n as u8, 1));
        let chosen = Announcement::choose(all.iter(), &AnnouncementInputs::default());
        assert!(chosen.is_partial && chosen.is_full());
        assert!(all.iter().all(|address| chosen.has_port(address)));
    }

    #[test]
    fn a_few_addresses_are_all_announced_in_their_order() {
        let all = [address(1, 1, 1), address(1, 2, 1), address(2, 1, 1)];
        let inputs = AnnouncementInputs {
            round: 5,
            ..AnnouncementInputs::default()
        };
        let chosen = Announcement::choose(all.iter(), &inputs);
        assert_eq!((chosen.ports(), chosen.is_partial), (&all[..], false));
    }

    #[test]
    fn two_nodes_find_the_one_subnet_that_they_share_and_keep_to_it() {
        let node = |host: u8| -> [_; 61] {
            core::array::from_fn(|n| match n {
                0 => address(1, 0, host),
                40 => address(2, 255, host),
                _ => address(2, 100 * (host - 1) + n as u8, host),
            })
        };
        let nodes = [node(1), node(2)];
        let mut told = [Announcement::default(); 2];
        let mut found = [false; 20];
        for (round, found) in (0..).zip(&mut found) {
            for (own, other) in [(0, 1), (1, 0), (0, 1)] {
                let mut inputs = AnnouncementInputs {
                    peer_ports: told[other],
                    round,
                    ..AnnouncementInputs::default()
                };
                inputs.lanes[0] = Some(PortPair {
                    own: nodes[own][0].endpoint,
                    peer: nodes[other][0].endpoint,
                });
                told[own] = Announcement::choose(nodes[own].iter(), &inputs);
            }
            *found = (0..2).all(|end| told[end].find(&nodes[end][40].endpoint).is_some());
        }
        assert_eq!((found[0], &found[8..]), (false, &[true; 12][..]));
    }
}
