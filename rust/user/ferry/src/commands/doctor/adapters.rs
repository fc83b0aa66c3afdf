// SPDX-License-Identifier: GPL-2.0

//! Finding the adapters, at either end, that ought to have a lane to the destination and have none.
//!
//! A *pair* is an entry in a session's list of lanes, whether or not it has ever connected. Pairs
//! that do not connect are normal: on separate rails, half of all pairs never do. So each port is
//! checked for a lane, and not each pair.

use std::{collections::BTreeSet, net::IpAddr};

use ferry_netlink::{partition, Address, Client, Errno, Error, Lane, Node, Peer, Port, Transport};
use ferry_proto::proto::msg::set::LANES_MAX;

use super::{Level, Report};
use crate::{commands::if_available, interfaces::Subnets, output::port_name, sessions::Session};

const DEFAULT_PARTITION: u16 = 0x7fff;

/// The local ports that could have a lane to one peer.
pub(super) struct Adapters {
    /// The addresses that the rules for ports and the session's class allow, whether or not their
    /// ports are active.
    addresses: Vec<Address>,
    subnets: Subnets,
    /// The rules or the command line leave local ports out, so some ports of the peer may need no
    /// lane.
    is_partial: bool,
}

/// Whether the pair gives its ports a lane. A lane that an admin has drained counts, since it is no
/// fault of the ports.
fn has_lane(lane: &Lane) -> bool {
    lane.is_connected() || lane.is_drained()
}

fn starts_at(lane: &Lane, own: &Address) -> bool {
    lane.device.as_ref() == Some(&own.device) && lane.port == Some(own.port)
}

impl Adapters {
    /// `None` if there is nothing to compare: a node that talks to itself has one lane.
    pub(super) fn towards(
        client: &mut Client,
        peer: &Peer,
        ports: &[Port],
    ) -> Result<Option<Self>, Error> {
        let Some(nodes) = if_available(client.nodes())? else {
            return Ok(None);
        };
        let is_peer = |node: &Node| node.node == peer.node && node.node_id == peer.node_id;
        if nodes.iter().any(is_peer) {
            return Ok(None);
        }
        let is_in_class = |port: &Port| {
            [0, DEFAULT_PARTITION].contains(&partition(peer.pkey))
                || (port.is_infiniband() && port.membership(peer.pkey).is_some())
        };
        let mut addresses = client.addresses()?;
        addresses.retain(|address| address.node == peer.node);
        let is_partial =
            !addresses.iter().all(Address::is_allowed) || ports.len() < client.ports()?.len();
        addresses.retain(|address| {
            let port = ports.iter().find(|port| address.is_on(port));
            address.is_allowed() && port.is_some_and(is_in_class)
        });
        Ok(Some(Self {
            addresses,
            subnets: Subnets::read()?,
            is_partial,
        }))
    }

    pub(super) fn check(&self, session: &Session, report: &mut Report) {
        let connected = session.lanes.iter().filter(|lane| lane.is_connected());
        if connected.count() >= LANES_MAX {
            return;
        }
        for transport in [Transport::Infiniband, Transport::Roce, Transport::Iwarp] {
            let is_on_transport = |pair: &&Lane| pair.transport == Some(transport);
            let pairs: Vec<_> = session.lanes.iter().filter(is_on_transport).collect();
            self.check_transport(transport, &pairs, report);
        }
    }

    /// `pairs` is empty if the peer has no port of this transport.
    fn check_transport(&self, transport: Transport, pairs: &[&Lane], report: &mut Report) {
        let mut own: Vec<_> = (self.addresses.iter())
            .filter(|address| address.transport == transport && address.active && !pairs.is_empty())
            .collect();
        own.sort_by_key(|address| (&address.device, address.port));
        own.dedup_by_key(|address| (&address.device, address.port));

        let unserved = self.unserved_remotes(pairs);
        let lanes = pairs.iter().filter(|pair| has_lane(pair));
        let served = lanes.filter_map(|pair| pair.remote);
        // If the peer has only one port, a local port may well be on a rail that the peer lacks.
        let peer_has_several = served.collect::<BTreeSet<_>>().len() + unserved.len().min(1) > 1;
        let has_none = !pairs.iter().any(|pair| has_lane(pair));

        for port in &own {
            let mut from_port = pairs.to_vec();
            from_port.retain(|pair| starts_at(pair, port));
            if from_port.iter().any(|pair| has_lane(pair)) {
                continue;
            }
            let name = port.port_name();
            let is_on_rail = from_port.iter().any(|pair| self.ought_to_connect(pair));
            if peer_has_several || has_none || is_on_rail {
                let tried = attempts(&from_port);
                let cause = format!(
                    "a second adapter has no lane: {name} reaches no port of the peer ({tried}): \
                     check its cable, address, route and partition, and 'ferry admit' on both; to \
                     leave it out, give it the rule never:device={name} in 'ferry port rules'"
                );
                report.error("adapter", cause);
            } else {
                let state =
                    format!("{name} has no lane, as the peer has only one {transport} port");
                report.ok("adapter", state);
            }
        }

        let ends_at_unserved = |pair: &&Lane| pair.remote.is_some_and(|to| unserved.contains(&to));
        let to_unserved: Vec<_> = pairs.iter().copied().filter(ends_at_unserved).collect();
        let is_expected = (own.len() > 1 && !self.is_partial)
            || to_unserved.iter().any(|pair| self.ought_to_connect(pair));
        if to_unserved.is_empty() || !is_expected {
            return;
        }
        // The peer announces a port whose link is down, such as a spare with no cable, but that
        // port is never dialled. So a pair with no error is only a warning.
        let has_failed = |pair: &&Lane| pair.error.is_some() || self.ought_to_connect(pair);
        let (level, what) = if to_unserved.iter().any(has_failed) {
            (Level::Error, "a second adapter has no lane")
        } else {
            (Level::Warning, "a port of the peer may be down")
        };
        let addresses: Vec<_> = unserved.iter().map(IpAddr::to_string).collect();
        let cause = format!(
            "{what}: no port here reaches the peer's {} ({}): run 'ferry doctor' there, and check \
             that port's cable, address and route",
            addresses.join(", "),
            attempts(&to_unserved)
        );
        report.add(level, "adapter", cause);
    }

    /// The peer's addresses whose ports have no lane.
    ///
    /// The module does not say which addresses share a port. But once two ports have a lane, it
    /// lists no other pair of their addresses. So a remote address is on a port other than a lane's
    /// remote port exactly if it is still listed in a pair with that lane's local port.
    fn unserved_remotes(&self, pairs: &[&Lane]) -> BTreeSet<IpAddr> {
        let is_unserved = |&remote: &IpAddr| {
            pairs.iter().filter(|pair| has_lane(pair)).all(|lane| {
                let mut from_there = (pairs.iter())
                    .filter(|pair| pair.device == lane.device && pair.port == lane.port);
                from_there.any(|pair| pair.remote == Some(remote) && !has_lane(pair))
            })
        };
        let remotes = pairs.iter().filter_map(|pair| pair.remote);
        remotes.filter(is_unserved).collect()
    }

    /// Whether a pair's two ports are known to be on one rail: the pair has worked before, the SA
    /// has a path for it, or its addresses are in one IP subnet.
    fn ought_to_connect(&self, pair: &Lane) -> bool {
        use Errno::{EADDRNOTAVAIL, EHOSTUNREACH, ENETUNREACH};
        let no_path = [EHOSTUNREACH, ENETUNREACH, EADDRNOTAVAIL];
        pair.is_lost()
            || match (pair.transport, pair.local.zip(pair.remote)) {
                (Some(Transport::Infiniband), _) => {
                    pair.error.is_some() && !no_path.iter().any(|&errno| pair.failed_with(errno))
                }
                (_, ends) => ends.is_some_and(|(local, remote)| self.subnets.joins(local, remote)),
            }
    }
}

/// Describes how the dials of these pairs have ended.
fn attempts(pairs: &[&Lane]) -> String {
    const SHOWN_MAX: usize = 4;
    if pairs.is_empty() {
        return "the peer has no address of its IP version".into();
    }
    let attempt = |pair: &&Lane| {
        let from = port_name(&pair.device, pair.port).unwrap_or("a port that is gone".into());
        let to = pair.remote.map(|remote| remote.to_string());
        let to = to.unwrap_or("the peer".into());
        let outcome = pair.error.as_deref().unwrap_or("no answer yet");
        format!("{from} to {to}: {outcome}")
    };
    let mut shown: Vec<_> = pairs.iter().take(SHOWN_MAX).map(attempt).collect();
    if pairs.len() > SHOWN_MAX {
        shown.push("'ferry lane --all' has the rest".into());
    }
    shown.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This node's port N is `rxeN`, at 10.0.N.1/24. A pair is "N REMOTE STATE [ERROR]". Returns
    /// the findings that are not `Ok`, each up to its parenthesis.
    fn faults(ports: u8, pairs: &[&'static str]) -> Vec<(Level, String)> {
        let local = |port: u8| IpAddr::from([10, 0, port, 1]);
        let address = |port| Address {
            device: format!("rxe{port}"),
            port: 1,
            transport: Transport::Roce,
            address: local(port),
            ifindex: None,
            active: true,
            role: "use",
            node: None,
        };
        let lane = |text: &&'static str| {
            let words: Vec<_> = text.split(' ').collect();
            Lane {
                transport: Some(Transport::Roce),
                device: Some(format!("rxe{}", words[0])),
                port: Some(1),
                local: Some(local(words[0].parse().unwrap())),
                remote: words[1].parse().ok(),
                state: words[2],
                error: words.get(3).map(|&error| error.into()),
                ..Lane::default()
            }
        };
        let adapters = Adapters {
            addresses: (0..ports).map(address).collect(),
            subnets: Subnets((0..ports).map(|port| (local(port), 120)).collect()),
            is_partial: false,
        };
        let session = Session {
            peer: Peer::default(),
            lanes: pairs.iter().map(lane).collect(),
        };
        let mut report = Report::default();
        adapters.check(&session, &mut report);
        let faults = report.0.iter().filter(|finding| finding.level != Level::Ok);
        let cause = |message: &str| message.split(" (").next().unwrap().into();
        let faults = faults.map(|finding| (finding.level, cause(&finding.message)));
        faults.collect()
    }

    const FIRST: &str = "0 10.0.0.2 up";
    const CROSS: [&str; 2] = [
        "0 10.0.1.2 unreached ETIMEDOUT",
        "1 10.0.0.2 unreached ETIMEDOUT",
    ];

    #[test]
    fn separate_rails_are_whole_whatever_other_addresses_their_ports_have() {
        let others = ["0 fe80::21 unreached ETIMEDOUT", "1 fe80::20 unreached"];
        for second in [
            "1 10.0.1.2 up",
            "1 10.0.1.2 disabled",
            "1 10.0.1.2 down EBUSY",
        ] {
            assert_eq!(faults(2, &[[FIRST, second], CROSS, others].concat()), []);
        }
    }

    #[test]
    fn a_rail_that_one_end_lacks_is_no_fault() {
        assert_eq!(faults(2, &[FIRST, CROSS[1], "1 fe80::20 unreached"]), []);
        assert_eq!(faults(1, &[FIRST, CROSS[0]]), []);
    }

    #[test]
    fn a_rail_without_a_lane_is_named_at_both_ends() {
        let found = faults(2, &[[FIRST, "1 10.0.1.2 unreached"], CROSS].concat());
        let causes = [
            "rxe1/1 reaches no port of the peer",
            "no port here reaches the peer's 10.0.1.2",
        ];
        let causes = causes.map(|cause| format!("a second adapter has no lane: {cause}"));
        assert_eq!(found, causes.map(|cause| (Level::Error, cause)));
    }

    #[test]
    fn a_port_on_the_same_rail_needs_a_lane_even_if_the_other_end_has_only_one() {
        let level = |ports, second| faults(ports, &[FIRST, second])[0].0;
        assert_eq!(level(1, "0 10.0.0.3 unreached"), Level::Error);
        assert_eq!(level(2, "1 10.0.0.2 down ETIMEDOUT"), Level::Error);
    }

    #[test]
    fn a_spare_port_of_the_peer_that_was_never_dialled_is_a_warning() {
        let spare = ["0 10.0.9.2 unreached", "1 10.0.9.2 unreached"];
        let found = faults(2, &[[FIRST, "1 10.0.1.2 up"], CROSS, spare].concat());
        assert!(matches!(found[..], [(Level::Warning, _)]), "{found:?}");
    }
}
