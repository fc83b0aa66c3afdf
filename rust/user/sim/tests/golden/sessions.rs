// SPDX-License-Identifier: GPL-2.0

//! Proves that the proof exchange and the session's own chunks match the manual, and that a proof
//! cannot be used for another role, secret, connection or identity.

use ferry_proto::proto::gid::Gid;
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Hello, Identity, Terms, Versions};
use ferry_proto::proto::msg::ports::{
    Announcement, Endpoint, PortAddress, PortPair, TransportCode,
};
use ferry_proto::proto::msg::proof::{self, Bytes32, Crypto, Party, Transcript};
use ferry_proto::proto::msg::queue::StopReason;
use ferry_proto::proto::msg::session::Presence;
use ferry_proto::proto::msg::Error;
use hmac::{Hmac, Mac as _};
use sha2::{Digest as _, Sha256};
use std::net::IpAddr;
use zerocopy::IntoBytes as _;

use super::end::End;
use super::{Script, VERSION_2};

/// The X25519 public keys and shared secret of RFC 7748's test vector.
const PUBLIC: [&str; 2] = [
    "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a",
    "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f",
];
const SHARED: &str = "4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742";
const KEY: Bytes32 = [0x4b; 32];

struct RealCrypto;

impl Crypto for RealCrypto {
    fn digest(data: &[u8]) -> Bytes32 {
        Sha256::digest(data).into()
    }

    fn mac(key: &Bytes32, data: &[u8]) -> Bytes32 {
        let mac = Hmac::<Sha256>::new_from_slice(key).unwrap();
        mac.chain_update(data).finalize().into_bytes().into()
    }

    fn equal(a: &Bytes32, b: &Bytes32) -> bool {
        a == b
    }
}

fn block(hex: &str) -> Bytes32 {
    std::array::from_fn(|index| u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap())
}

fn hello(end: usize) -> Hello {
    let node = 0xa + end as u64;
    let incarnation = proof::incarnation::<RealCrypto>(node, &block(PUBLIC[end]));
    Hello {
        identity: Identity { node, incarnation },
        // A peer may offer earlier versions too, and the proofs cover its offer.
        versions: Versions { min: 1, max: 2 },
        port: 7470,
        frame_size: 4096,
        credits: 16,
        epoch: end as u32,
        ..Hello::default()
    }
}

fn port(end: usize, link: u8) -> Endpoint {
    Endpoint {
        transport: TransportCode::ROCE,
        address: IpAddr::from([10, 0, link, end as u8 + 1]).into(),
    }
}

fn party(end: usize, address: Gid) -> Party {
    let hello = hello(end).encode();
    let nonce = [0xa0 + 0x11 * end as u8; 16];
    Party::own(hello, address, block(PUBLIC[end]), nonce, &port(end, 0), 0)
}

fn transcript() -> Transcript {
    let mut transcript = Transcript::default();
    transcript.dialler = party(0, port(0, 0).address);
    transcript.acceptor = party(1, port(1, 0).address);
    transcript
}

fn with_two_lanes(end: usize) -> End {
    let mut this = End::new(0);
    let mut own = Announcement::default();
    own.listens_on = 7470;
    for link in 0..2 {
        own.push(PortAddress {
            endpoint: port(end, link),
            active: true,
            ..PortAddress::default()
        });
    }
    this.session.set_own_ports(own);
    this.session.set_watches(u32::from(end == 0));
    for (link, name) in [(0, transcript().queue_name()), (1, 0x77)] {
        this.add_queue(&Handshake {
            own: hello(end),
            terms: Terms::negotiate(VERSION_2, &hello(end ^ 1).encode()).unwrap(),
            is_dialler: end == 0,
            queue_name: name,
            pair: PortPair {
                own: port(end, link),
                peer: port(end ^ 1, link),
            },
            physical_ports: [0; 2],
            has_transport_acks: true,
        });
    }
    this
}

#[test]
fn the_conversation_is_the_manuals() {
    let script = &mut Script::new(include_str!("../../../../../Documentation/protocol-v2.txt"));
    let mut transcript = transcript();
    (0..2).for_each(|end| script.expect(&hello(end).encode()));
    script.expect(transcript.dialler.challenge());
    script.expect(transcript.acceptor.challenge());
    for by_dialler in [true, false] {
        let proof = transcript.prove::<RealCrypto>(by_dialler, &block(SHARED), [&KEY].into_iter());
        script.expect(proof.as_bytes());
    }

    let [a, b] = &mut [0, 1].map(with_two_lanes);
    a.pass_expected(b, script);
    b.pass_expected(a, script);
    a.session.handle_queue_down(a.queues[1].0, 0);
    a.pass_expected(b, script);
    assert_eq!(b.queue(1).stop_reason(), Some(StopReason::PeerDown));
    b.session.handle_queue_down(b.queues[1].0, 0);
    b.pass_expected(a, script);
    b.session.leave();
    b.pass_expected(a, script);
    assert_eq!(a.session.status().presence, Presence::Left);

    script.expect(proof::refusal(Error::WrongKey).as_bytes());
    assert_eq!(script.0, []);
}

#[test]
fn a_proof_holds_for_one_role_secret_and_connection() {
    let shared = block(SHARED);
    let other = [7; 32];
    let proof = transcript().prove::<RealCrypto>(true, &shared, [&KEY].into_iter());
    let verify = |mut transcript: Transcript, by_dialler, shared, keys: [&Bytes32; 2]| {
        transcript.verify::<RealCrypto>(by_dialler, shared, keys.into_iter(), proof.as_bytes())
    };
    let keys = [&other, &KEY];
    assert_eq!(verify(transcript(), true, &shared, keys), Ok([false, true]));
    let no_key = verify(transcript(), true, &shared, [&other; 2]);
    assert_eq!(no_key, Ok([false; 2]));
    let wrong_role = verify(transcript(), false, &shared, keys);
    assert_eq!(wrong_role, Err(Error::Impostor));
    let wrong_secret = verify(transcript(), true, &other, keys);
    assert_eq!(wrong_secret, Err(Error::Impostor));

    let mut relayed = transcript();
    relayed.dialler = party(0, port(0, 9).address);
    assert_eq!(verify(relayed, true, &shared, keys), Err(Error::Impostor));
}

#[test]
fn an_identity_needs_its_own_key() {
    let claim = |end: usize| {
        let hello = hello(0);
        let owner = party(end, Gid::ZERO);
        Party::peer::<RealCrypto>(hello.encode(), hello.identity, Gid::ZERO, owner.challenge())
            .err()
    };
    assert_eq!([claim(0), claim(1)], [None, Some(Error::Impostor)]);
}
