// SPDX-License-Identifier: GPL-2.0

//! Hello, channels and loans.

use ferry_proto::proto::msg::channel::{ChannelConfig, ChannelHandle as _, OpAction};
use ferry_proto::proto::msg::device::Access;
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Class, Hello, Identity, Terms, Versions};
use ferry_proto::proto::msg::ports::Announcement;
use ferry_proto::proto::msg::ports::PortPair;
use ferry_proto::proto::msg::{Error, NEVER};
use ferry_sim::host::Op;

use super::end::{buffer, config, End};
use super::{Script, VERSION_2};

/// What end `own` has agreed for the queue of this name. End 0 has dialled.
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
    hellos
        .iter()
        .for_each(|hello| script.expect(&hello.encode()));
    let [mut a, mut b] = two_ends(hellos);
    a.open(config);
    a.say(&mut b, script);
    b.say(&mut a, script);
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

    a.channel().update(|it| {
        let (bulk, reply_bulk) = (buffer(8 << 10), buffer(1));
        let request = Op {
            data: b"ping".into(),
            bulk,
            reply_bulk,
            ..Op::default()
        };
        it.send(b"hi").unwrap();
        it.submit(OpAction::Request, request, NEVER).unwrap();
        it.signal(5).unwrap();
    });
    for _ in 0..2 {
        a.say(b, &mut script);
        b.say(a, &mut script);
    }

    b.channel()
        .update(|it| it.export(9, buffer(256), Access::WRITE))
        .unwrap();
    let write = Op {
        bulk: buffer(8),
        ..Op::default()
    };
    a.channel()
        .update(|it| it.submit(OpAction::Write { key: 9, offset: 0 }, write, NEVER))
        .unwrap();
    a.say(b, &mut script);
    b.say(a, &mut script);

    b.channel().update(|it| it.close());
    b.say(a, &mut script);
    a.say(b, &mut script);
    b.say(a, &mut script);
    assert_eq!(
        (a.session.status().channels, b.session.status().channels),
        (0, 0)
    );

    let first = Hello {
        versions: Versions { min: 1, max: 1 },
        ..hellos[0]
    };
    let why = Terms::negotiate(VERSION_2, &first.encode()).unwrap_err();
    script.expect(&Hello::encode_reject(VERSION_2, why));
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
    assert_eq!(
        (Error::from_code(0), Error::from_code(u16::MAX)),
        (None, Some(Aborted))
    );
}

#[test]
fn a_later_node_is_met_at_the_latest_version() {
    let mut said = [hello(1, 2, 0).encode().as_slice(), &[0xff; 8]].concat();
    said[5] = 9;
    said[24..32].fill(0xff);
    let terms = Terms::negotiate(Versions::default(), &said).unwrap();
    assert_eq!(terms.version, 2);
    said[4] = 3;
    assert_eq!(
        Terms::negotiate(Versions::default(), &said),
        Err(Error::Version)
    );
}
