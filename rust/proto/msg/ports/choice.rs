// SPDX-License-Identifier: GPL-2.0

//! Which of a node's addresses to announce to one peer, when there is no room for all.
//!
//! Every physical port comes before any port's second address, and an address in one of the peer's
//! subnets before others. The places that are left show the remaining addresses in turn. The peer
//! compares those with all of its own, so two nodes find a common subnet however many they have.

use super::{Announcement, PortAddress, PORTS_MAX};
use crate::proto::msg::ports::PortPair;
use crate::proto::msg::set::LANES_MAX;

/// What a session knows that bears on the choice.
#[derive(Clone, Copy, Default)]
pub struct AnnouncementInputs {
    /// What the peer has announced.
    pub peer_ports: Announcement,
    /// The addresses of the session's lanes.
    pub lanes: [Option<PortPair>; LANES_MAX],
    /// Counts the times that other spare addresses were wanted.
    pub round: u32,
}

impl Announcement {
    /// Chooses among `all` of the node's addresses, of which earlier ones are preferred.
    pub fn choose<'a>(
        all: impl Iterator<Item = &'a PortAddress> + Clone,
        inputs: &AnnouncementInputs,
    ) -> Self {
        let (peers, turn) = (inputs.peer_ports.ports(), inputs.round as usize);
        let mut chosen = Self::default();
        let has_lane = |it: &&PortAddress| {
            inputs
                .lanes
                .iter()
                .flatten()
                .any(|lane| lane.own == it.endpoint)
        };
        all.clone().filter(has_lane).for_each(|it| chosen.push(*it));
        let in_use = chosen;

        for active in [true, false] {
            for first in all.clone().filter(|it| it.active == active) {
                if chosen.is_full() || chosen.has_port(first) {
                    continue;
                }
                let mut addresses = all.clone().filter(|it| it.shares_port(first));
                let is_near =
                    |it: &&PortAddress| peers.iter().any(|peer| it.is_on_link(&peer.endpoint));
                let count = addresses.clone().count();
                let best = addresses
                    .clone()
                    .find(is_near)
                    .or_else(|| addresses.nth(turn.checked_rem(count)?));
                chosen.push(*best.unwrap_or(first));
            }
        }

        // One port may need several addresses to reach all the ports of the peer.
        for peer in peers {
            let reaches = |own: &PortAddress| {
                peers
                    .iter()
                    .any(|it| it.shares_port(peer) && own.is_on_link(&it.endpoint))
            };
            for own in all.clone().filter(|it| it.is_on_link(&peer.endpoint)) {
                if !chosen
                    .ports()
                    .iter()
                    .any(|it| it.shares_port(own) && reaches(it))
                {
                    chosen.push(*own);
                }
            }
        }

        for is_served in [false, true] {
            let so_far = chosen;
            let spare = all.clone().filter(|it| {
                so_far.find(&it.endpoint).is_none() && in_use.has_port(it) == is_served
            });
            let (count, room) = (spare.clone().count(), PORTS_MAX - so_far.ports().len());
            let start = turn.wrapping_mul(room).checked_rem(count).unwrap_or(0);
            spare
                .cycle()
                .skip(start)
                .take(room.min(count))
                .for_each(|it| chosen.push(*it));
        }

        // In the node's own order, so that the same choice makes the same announcement.
        let mut this = Self::default();
        for address in all {
            match chosen.find(&address.endpoint) {
                Some(_) => this.push(*address),
                None => this.is_partial = true,
            }
        }
        this
    }

    fn is_full(&self) -> bool {
        self.ports().len() == PORTS_MAX
    }

    fn has_port(&self, address: &PortAddress) -> bool {
        self.ports().iter().any(|it| it.shares_port(address))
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
        assert!(all.iter().all(|it| chosen.has_port(it)));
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
        let (nodes, mut told) = ([node(1), node(2)], [Announcement::default(); 2]);
        let mut found = [false; 20];
        for (turn, found) in (0..).zip(&mut found) {
            for (own, other) in [(0, 1), (1, 0), (0, 1)] {
                let mut inputs = AnnouncementInputs {
                    peer_ports: told[other],
                    round: turn,
                    ..AnnouncementInputs::default()
                };
                inputs.lanes[0] = Some(PortPair {
                    own: nodes[own][0].endpoint,
                    peer: nodes[other][0].endpoint,
                });
                told[own] = Announcement::choose(nodes[own].iter(), &inputs);
            }
            *found = (0..2).all(|it| told[it].find(&nodes[it][40].endpoint).is_some());
        }
        assert_eq!((found[0], &found[8..]), (false, &[true; 12][..]));
    }
}
