// SPDX-License-Identifier: GPL-2.0

//! Seeded runs in which a fabric changes while answers are on their way and in a cache.

use super::*;
use core::{cell::Cell, net::IpAddr};
use fastrand::Rng;

type Plain = Cell<u64>;

impl AtomicU64 for Plain {
    fn zero() -> Self {
        Cell::new(0)
    }

    fn load_acquire(&self) -> u64 {
        Cell::get(self)
    }

    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        self.set(change(Cell::get(self)));
        Cell::get(self)
    }
}

fn slots(count: usize) -> Vec<EventStamp<Plain>> {
    (0..count).map(|_| EventStamp::default()).collect()
}

fn gid(number: usize) -> Gid {
    Gid(((0xfe80 << 112) | ((number as u128) << 8)).to_be_bytes())
}

#[test]
fn no_path_from_before_an_invalidation_is_served_after_it() {
    const PEERS: usize = 12;
    let mut served = 0;
    for seed in 0..500 {
        let mut random = Rng::with_seed(seed);
        let (clock, mut now) = (StampClock::<Plain>::default(), 0);
        let invalidations = PortInvalidations::new(slots(random.usize(1..64)), slots(1));
        let (mut versions, mut sm) = ([0; PEERS], 0);
        let mut answers = Vec::new();
        for _ in 0..200 {
            // Most steps share a millisecond, so the time alone could not order them.
            now += u64::from(random.u8(..8) == 0);
            let peer = random.usize(..PEERS);
            match random.u8(..40) {
                0 => {
                    versions = versions.map(|version| version + 1);
                    invalidations.port_changed(clock.next(now));
                }
                1 => {
                    sm += 1;
                    invalidations.sm_changed(clock.next(now));
                }
                2..6 => {
                    versions[peer] += 1;
                    invalidations.gid_changed(&gid(peer), clock.next(now));
                }
                _ => answers.push((peer, clock.next(now), versions[peer], sm)),
            }
            for &(peer, asked, version, asked_of) in &answers {
                let validity = invalidations.validity(Some(&gid(peer)), asked);
                let (right, same_sm) = (version == versions[peer], asked_of == sm);
                assert!(right || validity == Validity::Invalid, "seed {seed}");
                assert!(same_sm || validity != Validity::Valid, "seed {seed}");
                let trusted =
                    invalidations.trusts_preload(Some(&gid(peer)), Stamp::at(asked.time()));
                assert!(right && same_sm || !trusted, "seed {seed}");
                served += u32::from(validity == Validity::Valid);
            }
        }
    }
    assert!(served > 100_000, "only {served} answers stood");
}

#[test]
fn no_route_from_before_a_change_is_served_once_it_has_settled() {
    let address = |host: u8| Gid::from(IpAddr::from([10, host & 1, host & 2, host]));
    let mut served = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let clock = StampClock::<Plain>::default();
        let invalidations = NetnsInvalidations::new(slots(NETNS_SLOTS));
        let (mut routes, mut macs) = ([0; 8], [1u8; 8]);
        let (mut announced, mut answers) = (Vec::new(), Vec::new());
        let hop = |host: u8, mac| Hop::neighbour(2, &address(host), &[mac]);
        let mut settling = None;
        for _ in 0..150 {
            let host = random.u8(..8);
            let at = usize::from(host);
            match (random.u8(..20), settling) {
                (0, _) => {
                    let bits = random.u8(96..=128);
                    invalidations.route_announced(&address(host), bits, clock.next(0));
                    announced.push((address(host), bits));
                }
                (1..3, None) => settling = Some((clock.next(0), announced.len())),
                (1..3, Some((began, count))) => {
                    for (prefix, bits) in announced.drain(..count) {
                        let differing =
                            |gid: Gid| u128::from_be_bytes(gid.0) ^ u128::from_be_bytes(prefix.0);
                        let within = (0..8).filter(|&it| {
                            differing(address(it)).leading_zeros() >= u32::from(bits)
                        });
                        within.for_each(|host| routes[usize::from(host)] += 1);
                    }
                    invalidations.routes_settled(began, clock.next(0));
                    settling = None;
                }
                (3..6, _) => {
                    macs[at] = random.u8(1..3);
                    invalidations.neighbour_updated(&hop(host, macs[at]), clock.next(0));
                }
                _ => answers.push((host, clock.next(0), routes[at], macs[at])),
            }
            for &(host, asked, route, mac) in &answers {
                let is_valid = !invalidations.is_rerouted(&address(host), &hop(host, mac), asked);
                let at = usize::from(host);
                assert!(
                    !is_valid || (route, mac) == (routes[at], macs[at]),
                    "seed {seed}"
                );
                served += u32::from(is_valid);
            }
        }
    }
    assert!(served > 100_000, "only {served} answers stood");
}

#[test]
fn events_spare_what_they_do_not_affect() {
    let clock = StampClock::<Plain>::default();
    let port = PortInvalidations::new(slots(4096), slots(1));
    let asked = clock.next(1);
    port.gid_changed(&gid(0), clock.next(1));
    let is_invalid = |&peer: &usize| port.validity(Some(&gid(peer)), asked) == Validity::Invalid;
    assert!((1..40_000).filter(is_invalid).count() < 20);
    port.flush(clock.next(1));
    assert!(port.trusts_preload(Some(&gid(1)), Stamp::OLDEST));

    let net = NetnsInvalidations::new(slots(NETNS_SLOTS));
    let address = Gid::from(IpAddr::from([10, 0, 0, 2]));
    let hop = Hop::neighbour(2, &address, &[7; 6]);
    net.route_announced(&IpAddr::from([10, 0, 1, 0]).into(), 120, clock.next(1));
    net.route_announced(&Gid::ZERO, 0, clock.next(1));
    net.interface_changed(3, clock.next(1));
    net.withdraw(Some(&gid(1)), clock.next(1));
    assert!(net.neighbour_updated(&hop, clock.next(1)));
    assert!(!net.neighbour_updated(&hop, clock.next(1)));
    assert!(
        !net.is_rerouted(&address, &hop, asked) && !net.is_flushed_or_withdrawn(&address, asked)
    );
    assert!(net.is_flushed_or_withdrawn(&gid(1), asked));
}

#[test]
fn a_flush_of_one_gid_outdates_no_preload() {
    let clock = StampClock::<Plain>::default();
    let port = PortInvalidations::new(slots(4096), slots(4096));
    let asked = clock.next(1);
    port.flush_gid(&gid(0), clock.next(1));
    assert!(port.validity(Some(&gid(0)), asked) == Validity::Invalid);
    assert!(port.validity(Some(&gid(1)), asked) == Validity::Valid);
    assert!(port.validity(Some(&gid(0)), clock.next(1)) == Validity::Valid);
    assert!(port.trusts_preload(Some(&gid(0)), Stamp::OLDEST));
}

#[test]
fn withdrawn_names_take_no_path() {
    let (net, clock) = (
        NetnsInvalidations::new(slots(NETNS_SLOTS)),
        StampClock::<Plain>::default(),
    );
    let asked = clock.next(1);
    (0..=255).for_each(|host| net.withdraw(Some(&gid(host)), clock.next(1)));
    assert!(!net.is_path_withdrawn(&gid(1), asked));
    net.withdraw_paths(&gid(1), clock.next(1));
    assert!(net.is_path_withdrawn(&gid(1), asked));
}
