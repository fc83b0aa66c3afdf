// SPDX-License-Identifier: GPL-2.0

//! Hello, channels and loans.

use ferry_proto::proto::msg::channel::{Action, Channel, Config, Event, Verdict};
use ferry_proto::proto::msg::dma::{Access, Command, Done, Extent};
use ferry_proto::proto::msg::hello::{Class, Hello, Identity, Terms, Versions};
use ferry_proto::proto::msg::plan::Pair;
use ferry_proto::proto::msg::ports::Announcement;
use ferry_proto::proto::msg::session::{Handle as _, Handshake, LaneId, Session};
use ferry_proto::proto::msg::{Error, Name, INLINE_MAX, NEVER};
use ferry_sim::host::{Buffer, Op, SharedChannel, Simulated, WakeList};

use super::{Script, VERSION_2};

impl Script {
    /// Passes the next frame on.
    fn frame(&mut self, from: &mut End, to: &mut End) {
        from.work();
        let mut buffer = [0; 4096];
        let len = from
            .session
            .transmit(from.lane, &mut buffer)
            .expect("a frame")
            .len;
        self.expect(&buffer[..len]);
        to.session.receive(to.lane, &buffer[..len]).unwrap();
        to.work();
    }
}

/// A session with at most one channel, a device that does everything, and a client that answers
/// requests.
struct End {
    session: Session<SharedChannel>,
    lane: LaneId,
    wakes: WakeList,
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
    fn new(seed: u64, channel: Option<Channel<Simulated>>, handshake: &Handshake) -> Self {
        let wakes = WakeList::default();
        let channel = channel.map(|it| SharedChannel::new(0, it, &wakes));
        let mut session = Session::new(0, seed).unwrap();
        let mut own = Announcement::default();
        own.listens_on = handshake.own.port;
        session.announce(own);
        channel
            .iter()
            .for_each(|channel| session.attach(channel).unwrap());
        let lane = session.offer_lane(handshake, 0).unwrap();
        session.standing(lane);
        Self {
            session,
            lane,
            wakes,
            channel,
        }
    }

    fn channel(&self) -> &SharedChannel {
        self.channel.as_ref().unwrap()
    }

    fn work(&mut self) {
        if let Some(offer) = self.session.next_offer() {
            let channel = Channel::offered(config(8 << 10), &offer).unwrap();
            let channel = SharedChannel::new(0, channel, &self.wakes);
            self.session
                .answer(&offer, Ok(self.channel.insert(channel)));
        }
        loop {
            self.call_back();
            for (_, _, request) in self.wakes.take() {
                request.inspect(|&it| self.session.grant(it));
            }
            let Some((window, command)) = self.session.command(self.lane) else {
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
            self.session.command_done(self.lane, window, done);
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
    hellos
        .iter()
        .for_each(|hello| script.expect(&hello.encode()));
    let handshake = |own: usize| Handshake {
        own: hellos[own],
        terms: Terms::settle(VERSION_2, &hellos[own ^ 1].encode()).unwrap(),
        dialled: own == 0,
        name: 1,
        pair: Pair::default(),
        physical: [0; 2],
        acknowledges: true,
    };
    let opening = Channel::open(config(64 << 10), NEVER).unwrap();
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

    let first = Hello {
        versions: Versions { min: 1, max: 1 },
        ..hellos[0]
    };
    let why = Terms::settle(VERSION_2, &first.encode()).unwrap_err();
    script.expect(&Hello::refusal(VERSION_2, why));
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
    let terms = Terms::settle(Versions::default(), &said).unwrap();
    assert_eq!(terms.version, 2);
    said[4] = 3;
    assert_eq!(
        Terms::settle(Versions::default(), &said),
        Err(Error::Version)
    );
}
