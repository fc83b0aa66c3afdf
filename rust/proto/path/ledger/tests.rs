// SPDX-License-Identifier: GPL-2.0

//! Seeded runs in which a fabric changes while answers are on their way and in a cache.

use super::*;
use core::{cell::Cell, net::IpAddr};
use fastrand::Rng;

type Plain = Cell<u64>;

impl Word for Plain {
    fn get(&self) -> u64 {
        Cell::get(self)
    }

    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        self.set(change(Cell::get(self)));
        Cell::get(self)
    }
}

fn marks(count: usize) -> Vec<Mark<Plain>> {
    (0..count).map(|_| Mark::default()).collect()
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
        let (clock, mut now) = (Clock::<Plain>::default(), 0);
        let ledger = PortLedger::new(marks(random.usize(1..64)));
        let (mut versions, mut sm) = ([0; PEERS], 0);
        let mut answers = Vec::new();
        for _ in 0..200 {
            // Most steps share a millisecond, so the time alone could not order them.
            now += u64::from(random.u8(..8) == 0);
            let peer = random.usize(..PEERS);
            match random.u8(..40) {
                0 => {
                    versions = versions.map(|version| version + 1);
                    ledger.change(clock.next(now));
                }
                1 => {
                    sm += 1;
                    ledger.doubt(clock.next(now));
                }
                2..6 => {
                    versions[peer] += 1;
                    ledger.change_at(&gid(peer), clock.next(now));
                }
                _ => answers.push((peer, clock.next(now), versions[peer], sm)),
            }
            for &(peer, asked, version, asked_of) in &answers {
                let standing = ledger.standing(Some(&gid(peer)), asked);
                let (right, same_sm) = (version == versions[peer], asked_of == sm);
                assert!(right || standing == Standing::Void, "seed {seed}");
                assert!(same_sm || standing != Standing::Current, "seed {seed}");
                let trusted = ledger.trusts(Some(&gid(peer)), Stamp::at(asked.time()));
                assert!(right && same_sm || !trusted, "seed {seed}");
                served += u32::from(standing == Standing::Current);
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
        let clock = Clock::<Plain>::default();
        let ledger = NetLedger::new(marks(NET_MARKS));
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
                    ledger.change_route(&address(host), bits, clock.next(0));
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
                    ledger.settle(began, clock.next(0));
                    settling = None;
                }
                (3..6, _) => {
                    macs[at] = random.u8(1..3);
                    ledger.see_neighbour(&hop(host, macs[at]), clock.next(0));
                }
                _ => answers.push((host, clock.next(0), routes[at], macs[at])),
            }
            for &(host, asked, route, mac) in &answers {
                let stands = !ledger.is_rerouted(&address(host), &hop(host, mac), asked);
                let at = usize::from(host);
                assert!(
                    !stands || (route, mac) == (routes[at], macs[at]),
                    "seed {seed}"
                );
                served += u32::from(stands);
            }
        }
    }
    assert!(served > 100_000, "only {served} answers stood");
}

#[test]
fn events_spare_what_they_do_not_affect() {
    let clock = Clock::<Plain>::default();
    let port = PortLedger::new(marks(4096));
    let asked = clock.next(1);
    port.change_at(&gid(0), clock.next(1));
    let void = |&peer: &usize| port.standing(Some(&gid(peer)), asked) == Standing::Void;
    assert!((1..40_000).filter(void).count() < 20);
    port.flush(clock.next(1));
    assert!(port.trusts(Some(&gid(1)), Stamp::ANCIENT));

    let net = NetLedger::new(marks(NET_MARKS));
    let address = Gid::from(IpAddr::from([10, 0, 0, 2]));
    let hop = Hop::neighbour(2, &address, &[7; 6]);
    net.change_route(&IpAddr::from([10, 0, 1, 0]).into(), 120, clock.next(1));
    net.change_route(&Gid::ZERO, 0, clock.next(1));
    net.change_interface(3, clock.next(1));
    net.withdraw(Some(&gid(1)), clock.next(1));
    assert!(net.see_neighbour(&hop, clock.next(1)));
    assert!(!net.see_neighbour(&hop, clock.next(1)));
    assert!(!net.is_rerouted(&address, &hop, asked) && !net.is_void(&address, asked));
    assert!(net.is_void(&gid(1), asked));
}

#[test]
fn withdrawn_names_take_no_path() {
    let (net, clock) = (NetLedger::new(marks(NET_MARKS)), Clock::<Plain>::default());
    let asked = clock.next(1);
    (0..=255).for_each(|it| net.withdraw(Some(&gid(it)), clock.next(1)));
    assert!(!net.is_path_withdrawn(&gid(1), asked));
    net.withdraw_paths(&gid(1), clock.next(1));
    assert!(net.is_path_withdrawn(&gid(1), asked));
}
