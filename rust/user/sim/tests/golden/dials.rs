// SPDX-License-Identifier: GPL-2.0

//! Proves that a session backs off from an absent peer, and does not dial between separate subnets.

use ferry_proto::proto::gid::Gid;
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Hello, Identity, Terms};
use ferry_proto::proto::msg::ports::{
    Announcement, Endpoint, PortAddress, PortPair, TransportCode,
};
use ferry_proto::proto::msg::session::{DialKind, Timeouts};
use ferry_proto::proto::msg::Error;

use super::end::End;
use super::VERSION_2;

const TIMEOUTS: Timeouts = Timeouts {
    lane_ms: 360,
    silence_ms: 4000,
    peer_ms: 30_000,
};

/// Fails every dial up to `end_ms`, and returns each with whether it was speculative.
fn dials(this: &mut End, end_ms: u64) -> Vec<(DialKind, bool)> {
    let mut dials = Vec::new();
    for now in (0..end_ms).step_by(100) {
        this.session.handle_timeout(now, &TIMEOUTS);
        while let Ok(dial) = this.session.poll_dial(now) {
            dials.push((dial, this.session.is_speculative(dial)));
            this.session
                .handle_dial_ended(dial, now, Some(Error::TimedOut));
        }
    }
    dials
}

#[test]
fn an_absent_peer_is_dialled_ever_less_often() {
    let mut this = End::new(0);
    this.session.set_watches(1);
    let dials = dials(&mut this, 3_600_000);
    assert!((120..300).contains(&dials.len()), "{}", dials.len());
    let needed = dials.iter().filter(|(_, is_speculative)| !is_speculative);
    assert_eq!(needed.count(), 3);
}

fn port(end: u8, rail: u8, prefixes: [u8; 2]) -> Endpoint {
    let mut address = Gid::ZERO;
    address.0[0] = 0xfe;
    address.0[7] = prefixes[usize::from(rail)];
    address.0[14..].copy_from_slice(&[end, rail]);
    Endpoint {
        transport: TransportCode::INFINIBAND,
        address,
    }
}

/// Connects two nodes by a lane on each of two rails, and exchanges their `Ports`. Returns the
/// dialler.
fn on_rails(prefixes: [u8; 2]) -> End {
    let hello = |end: u8| Hello {
        identity: Identity {
            node: end.into(),
            incarnation: 1,
        },
        versions: VERSION_2,
        frame_size: 4096,
        credits: 16,
        ..Hello::default()
    };
    let [mut a, mut b] = [1, 0].map(|end| {
        let mut this = End::new(0);
        let mut own = Announcement::default();
        own.listens_on = 7470;
        for rail in 0..2 {
            own.push(PortAddress {
                endpoint: port(end, rail, prefixes),
                active: true,
                physical_port: rail + 1,
                prefix_bits: 64,
                ..PortAddress::default()
            });
        }
        this.session.set_own_ports(own);
        this.session.set_watches(1);
        for rail in 0..2 {
            this.add_queue(&Handshake {
                own: hello(end),
                terms: Terms::negotiate(VERSION_2, &hello(end ^ 1).encode()).unwrap(),
                is_dialler: end == 1,
                queue_name: u64::from(rail) + 1,
                pair: PortPair {
                    own: port(end, rail, prefixes),
                    peer: port(end ^ 1, rail, prefixes),
                },
                physical_ports: [rail + 1; 2],
                has_transport_acks: true,
            });
        }
        this
    });
    for lane in 0..2 {
        a.pass(lane, &mut b);
        b.pass(lane, &mut a);
    }
    a
}

#[test]
fn rails_with_prefixes_of_their_own_are_not_crossed() {
    let crosses = |prefixes| {
        let is_across = |pair: PortPair| pair.own.address.0[15] != pair.peer.address.0[15];
        dials(&mut on_rails(prefixes), 300)
            .iter()
            .any(|&(dial, _)| matches!(dial, DialKind::Pair(pair, _) if is_across(pair)))
    };
    assert!(crosses([0, 0]));
    assert!(!crosses([0, 1]));
}
