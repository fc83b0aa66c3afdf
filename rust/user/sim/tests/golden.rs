// SPDX-License-Identifier: GPL-2.0

//! Version 1 on the wire, byte for byte as the manual shows it. These bytes must never change.

use std::collections::VecDeque;

use ferry_proto::proto::msg::channel::{Action, Channel, Config, Event, Verdict};
use ferry_proto::proto::msg::dma::{Access, Command, Done, Extent};
use ferry_proto::proto::msg::hello::{Class, Hello, Identity, Terms};
use ferry_proto::proto::msg::session::{Handle as _, Handshake, Session};
use ferry_proto::proto::msg::{Error, Name, INLINE_MAX, NEVER};
use ferry_sim::host::{Buffer, Op, SharedChannel, WakeList};

/// The titles and bytes of the manual's conversation.
struct Script(VecDeque<(&'static str, Vec<u8>)>);

impl Script {
    fn new() -> Self {
        let mut steps = VecDeque::<(&str, Vec<u8>)>::new();
        for line in include_str!("../../../../Documentation/protocol-v1.txt").lines() {
            let line = line.split('#').next().unwrap();
            if line.starts_with(' ') {
                let bytes = line
                    .split_whitespace()
                    .map(|it| u8::from_str_radix(it, 16).unwrap());
                steps.back_mut().unwrap().1.extend(bytes);
            } else if !line.is_empty() {
                steps.push_back((line, Vec::new()));
            }
        }
        Self(steps)
    }

    fn expect(&mut self, bytes: &[u8]) {
        let (title, expected) = self.0.pop_front().expect("a further step");
        assert_eq!(
            format!("{bytes:02x?}"),
            format!("{expected:02x?}"),
            "{title}"
        );
    }

    /// Passes the next frame on.
    fn frame(&mut self, from: &mut End, to: &mut End) {
        from.work();
        let mut buffer = [0; 4096];
        let len = from.session.transmit(&mut buffer).expect("a frame").len;
        self.expect(&buffer[..len]);
        to.session.receive(&buffer[..len]).unwrap();
        to.work();
    }
}

/// A session with at most one channel, a device that does everything, and a client that answers
/// requests.
struct End {
    session: Session<SharedChannel>,
    channel: Option<SharedChannel>,
}

fn config(window: u32) -> Config {
    let service = Name::new(b"echo").unwrap();
    Config {
        service,
        window,
        depth: 4,
        reserve: false,
        confirm: false,
    }
}

fn buffer(len: usize) -> Buffer {
    Buffer::new(vec![0; len])
}

impl End {
    fn new(seed: u64, channel: Option<SharedChannel>, handshake: &Handshake) -> Self {
        let mut session = Session::new(0, NEVER, seed).unwrap();
        channel
            .iter()
            .for_each(|channel| session.attach(channel).unwrap());
        let lane = session.offer_lane(handshake);
        session.standing(lane);
        Self { session, channel }
    }

    fn channel(&self) -> &SharedChannel {
        self.channel.as_ref().unwrap()
    }

    fn work(&mut self) {
        if let Some(offer) = self.session.next_offer() {
            let channel = Channel::offered(config(8 << 10), &offer).unwrap();
            let channel = SharedChannel::new(0, channel, &WakeList::default());
            self.session
                .answer(&offer, Ok(self.channel.insert(channel)));
        }
        loop {
            self.call_back();
            self.session.visit(self.channel().with(|it| it.id()));
            let Some((window, command)) = self.session.command() else {
                return;
            };
            let done = match command {
                Command::Reserve => Done::Reserved,
                Command::Lend { len, .. } => Done::Lent(Extent {
                    addr: 1 << 28,
                    rkey: 0x701,
                    len,
                }),
                Command::Reclaim => Done::Reclaimed,
                Command::Move { remote, .. } => Done::Moved(remote.len),
            };
            self.session.command_done(window, done);
        }
    }

    fn call_back(&self) {
        self.channel().with(|it| {
            while let Some(event) = it.next_event(&mut [0; INLINE_MAX]) {
                match event {
                    Event::Accept => it.accepted(Ok(())),
                    Event::GetBuffer(message) => {
                        it.got_buffer(Verdict::Take(buffer(message.bulk_len as usize)));
                    }
                    Event::Receive(message) => {
                        it.took(Verdict::Take(()));
                        if let request @ 1.. = message.request {
                            let op = Op {
                                data: b"pong".into(),
                                ..Op::default()
                            };
                            it.submit(Action::Reply { request }, op, NEVER).unwrap();
                        }
                    }
                    _ => {}
                }
            }
        });
    }
}

fn hello(node: u64, incarnation: u64, epoch: u32) -> Hello {
    Hello {
        identity: Identity { node, incarnation },
        class: Class {
            pkey: 0x8001,
            traffic_class: 32,
        },
        port: 7470,
        frame_size: 4096,
        credits: 16,
        epoch,
    }
}

#[test]
fn the_conversation_is_the_manuals() {
    let mut script = Script::new();
    let hellos = [
        hello(0xa, 0xa8a7_a6a5_a4a3_a2a1, 0),
        hello(0xb, 0xb8b7_b6b5_b4b3_b2b1, 1),
    ];
    hellos
        .iter()
        .for_each(|hello| script.expect(&hello.encode()));
    let handshake = |own: usize| Handshake {
        own: hellos[own],
        terms: Terms::settle(&hellos[own ^ 1].encode()).unwrap(),
        dialled: own == 0,
    };
    let opening = Channel::open(config(64 << 10), NEVER).unwrap();
    let opening = SharedChannel::new(0, opening, &WakeList::default());
    let a = &mut End::new(0, Some(opening), &handshake(0));
    let b = &mut End::new(1, None, &handshake(1));
    script.frame(a, b);
    script.frame(b, a);

    a.channel().with(|it| {
        let (bulk, reply_bulk) = (buffer(8 << 10), buffer(1));
        let request = Op {
            data: b"ping".into(),
            bulk,
            reply_bulk,
            ..Op::default()
        };
        it.send(b"hi").unwrap();
        it.submit(Action::Request, request, NEVER).unwrap();
        it.signal(5).unwrap();
    });
    for _ in 0..2 {
        script.frame(a, b);
        script.frame(b, a);
    }

    b.channel()
        .with(|it| it.export(9, buffer(256), Access::WRITE))
        .unwrap();
    let write = Op {
        bulk: buffer(8),
        ..Op::default()
    };
    a.channel()
        .with(|it| it.submit(Action::Write { key: 9, offset: 0 }, write, NEVER))
        .unwrap();
    script.frame(a, b);
    script.frame(b, a);

    b.channel().with(|it| it.close());
    script.frame(b, a);
    script.frame(a, b);
    script.frame(b, a);
    assert_eq!(
        (a.session.status().channels, b.session.status().channels),
        (0, 0)
    );

    script.expect(&Hello::refusal(Error::Version));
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
fn a_later_node_is_met_at_version_1() {
    let mut said = [hello(1, 2, 0).encode().as_slice(), &[0xff; 8]].concat();
    said[5] = 9;
    said[24..32].fill(0xff);
    let terms = Terms::settle(&said).unwrap();
    assert_eq!((terms.version, terms.features), (1, 0));
    said[4] = 2;
    assert_eq!(Terms::settle(&said), Err(Error::Version));
}
