// SPDX-License-Identifier: GPL-2.0

//! Proves that Hello, the status codes, and the chunks of channels and loans match the manual.

use ferry_proto::proto::msg::channel::{Channel, ChannelConfig, ChannelHandle as _, OpAction};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Class, Hello, Identity, Terms, Versions};
use ferry_proto::proto::msg::ports::{Announcement, PortPair};
use ferry_proto::proto::msg::{Error, NEVER};
use ferry_sim::host::Op;

use super::end::{buffer, config, End};
use super::{Script, VERSION_2};

/// The result of the handshake at end `own`, for the queue with this name. End 0 has dialled.
pub fn handshake(hellos: &[Hello; 2], own: usize, name: u64) -> Handshake {
    Handshake {
        own: hellos[own],
        terms: Terms::negotiate(VERSION_2, &hellos[own ^ 1].encode()).unwrap(),
        is_dialler: own == 0,
        queue_name: name,
        pair: PortPair::default(),
        physical_ports: [0; 2],
        has_transport_acks: true,
    }
}

/// Two ends with one lane.
pub fn two_ends(hellos: &[Hello; 2]) -> [End; 2] {
    [0, 1].map(|own| {
        let mut end = End::new(own as u64);
        let mut ports = Announcement::default();
        ports.listens_on = hellos[own].port;
        end.session.set_own_ports(ports);
        end.add_queue(&handshake(hellos, own, 1));
        end
    })
}

/// Two ends with an open channel, after the script's first four steps.
pub fn connect(script: &mut Script, hellos: &[Hello; 2], config: ChannelConfig) -> [End; 2] {
    for hello in hellos {
        script.expect(&hello.encode());
    }
    let [mut a, mut b] = two_ends(hellos);
    a.open(config);
    a.pass_expected(&mut b, script);
    b.pass_expected(&mut a, script);
    [a, b]
}

pub fn hello(node: u64, incarnation: u64, epoch: u32) -> Hello {
    Hello {
        identity: Identity { node, incarnation },
        versions: VERSION_2,
        features: 0,
        class: Class {
            pkey: 0x8001,
            traffic_class: 32,
        },
        port: 7470,
        frame_size: 4096,
        credits: 16,
        epoch,
        queue: 0,
    }
}

#[test]
fn the_conversation_is_the_manuals() {
    let mut script = Script::new(include_str!(
        "../../../../../Documentation/protocol-v2-channels.txt"
    ));
    let hellos = [
        hello(0xa, 0xe4e8_6c40_01e3_04c1, 0),
        hello(0xb, 0x564f_9b70_415a_fed0, 1),
    ];
    let [a, b] = &mut connect(&mut script, &hellos, config(64 << 10));

    a.channel().update(|channel| {
        let request = Op {
            data: b"ping".into(),
            bulk: buffer(8 << 10),
            reply_bulk: buffer(1),
            ..Op::default()
        };
        channel.send(b"hi").unwrap();
        channel.submit(OpAction::Request, request, NEVER).unwrap();
        channel.signal(5).unwrap();
    });
    for _ in 0..2 {
        a.pass_expected(b, &mut script);
        b.pass_expected(a, &mut script);
    }

    b.channel()
        .update(|channel| channel.export(9, buffer(256), Access::WRITE))
        .unwrap();
    let write = Op {
        bulk: buffer(8),
        ..Op::default()
    };
    let action = OpAction::Write { key: 9, offset: 0 };
    a.channel().submit(action, write, NEVER).unwrap();
    a.pass_expected(b, &mut script);
    b.pass_expected(a, &mut script);

    b.channel().update(Channel::close);
    b.pass_expected(a, &mut script);
    a.pass_expected(b, &mut script);
    b.pass_expected(a, &mut script);
    assert_eq!(a.session.status().channels, 0);
    assert_eq!(b.session.status().channels, 0);

    let first = Hello {
        versions: Versions { min: 1, max: 1 },
        ..hellos[0]
    };
    let error = Terms::negotiate(VERSION_2, &first.encode()).unwrap_err();
    script.expect(&Hello::encode_reject(VERSION_2, error));
    assert_eq!(script.0, []);
}

#[test]
fn status_codes_are_the_manuals() {
    use Error::*;
    let errors = [
        Closed,
        Aborted,
        Protocol,
        Version,
        NoMemory,
        TooManyPeers,
        TooManyChannels,
        NoService,
        Denied,
        TooBig,
        NoKey,
        Range,
        Device,
        Ended,
        Reset,
        NotAdmitted,
        WrongKey,
        Impostor,
        Disabled,
        Moved,
    ];
    for (code, error) in (1..).zip(errors) {
        assert_eq!((error.code(), Error::from_code(code)), (code, Some(error)));
    }
    assert_eq!(Error::from_code(0), None);
    assert_eq!(Error::from_code(u16::MAX), Some(Aborted));
}

#[test]
fn a_later_node_is_met_at_the_latest_version() {
    let mut bytes = [hello(1, 2, 0).encode().as_slice(), &[0xff; 8]].concat();
    // Raise `version_max`, and set every feature bit.
    bytes[5] = 9;
    bytes[24..32].fill(0xff);
    let terms = Terms::negotiate(Versions::default(), &bytes).unwrap();
    assert_eq!(terms.version, 2);
    // Raise `version_min` too.
    bytes[4] = 3;
    let refused = Terms::negotiate(Versions::default(), &bytes);
    assert_eq!(refused, Err(Error::Version));
}
