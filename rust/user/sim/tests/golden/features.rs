// SPDX-License-Identifier: GPL-2.0

//! Proves that the optional features match the manual: eager keys, bulk data in frames, rewinding,
//! speeds and further queues.

use ferry_proto::proto::msg::channel::{Channel, ChannelConfig, ChannelHandle as _, OpAction};
use ferry_proto::proto::msg::hello::{Hello, CHECKS_ADDRESS, INVALIDATES, KEYS, QUEUES};
use ferry_proto::proto::msg::ports::TransportCode;
use ferry_proto::proto::msg::queue::StopReason;
use ferry_proto::proto::msg::session::{DialKind, Timeouts};
use ferry_proto::proto::msg::{Error, Time, NEVER, TICK_MS};
use ferry_sim::host::{Buffer, Op};

use super::channels::{connect, handshake, hello};
use super::end::{buffer, config, End};
use super::Script;

/// The conversation has no keepalives, so these timeouts never expire.
const NO_TIMEOUTS: Timeouts = Timeouts {
    lane_ms: 1 << 30,
    silence_ms: 1 << 30,
    peer_ms: 1 << 30,
};

fn submit(end: &End, action: OpAction, bulk: Buffer, room: usize) -> Result<(), Error> {
    let op = Op {
        bulk,
        reply: vec![0; 4],
        reply_bulk: buffer(room),
        ..Op::default()
    };
    end.channel().submit(action, op, NEVER)
}

fn tick(end: &mut End) -> Time {
    let now = end.session.next_tick();
    end.session.handle_timeout(now, &NO_TIMEOUTS);
    now
}

fn rewind([a, b]: &mut [End; 2], script: &mut Script) {
    b.channel()
        .update(|channel| channel.send(&[0x2e; 512]))
        .unwrap();
    b.pass(0, a);
    a.pass_expected(b, script);
    assert_eq!(a.channel().peek(Channel::status).received, 0);
    b.pass(0, a);
    assert_eq!(a.channel().peek(Channel::status).received, 1);
}

fn keys([a, b]: &mut [End; 2], script: &mut Script) {
    let small = || Buffer::new(b"small".into());
    assert_eq!(submit(a, OpAction::Send, small(), 0), Err(Error::Again));
    a.work();
    submit(a, OpAction::Send, small(), 0).unwrap();
    submit(a, OpAction::Request, buffer(1024), 2048).unwrap();
    a.pass_expected(b, script);
    (0..3).for_each(|_| b.pass_expected(a, script));

    submit(a, OpAction::Request, buffer(0), 2048).unwrap();
    a.pass_expected(b, script);
    assert!(a.channel().update(|channel| channel.cancel(|_| true)));
    a.pass_expected(b, script);
    b.pass_expected(a, script);
    assert_eq!(a.channel().peek(Channel::status).operations, 0);
}

fn speed([a, b]: &mut [End; 2], hellos: &[Hello; 2], script: &mut Script) {
    for (own, end) in [&mut *a, &mut *b].into_iter().enumerate() {
        let mut second = handshake(hellos, own, 2);
        second.pair.own.transport = TransportCode::ROCE;
        second.pair.peer.transport = TransportCode::ROCE;
        end.add_queue(&second);
    }
    for _ in 0..3 {
        submit(a, OpAction::Send, buffer(1000), 0).unwrap();
        a.pass(0, b);
        b.pass(0, a);
        tick(b);
    }
    b.pass_expected(a, script);
    assert_eq!(a.session.lane_status(0).unwrap().speed, Some(100));
}

fn further_queue([a, b]: &mut [End; 2], hellos: &[Hello; 2], script: &mut Script) {
    let Ok(DialKind::FurtherQueue(id, name, 7470)) = a.session.poll_dial(0) else {
        panic!("a channel that belongs to a CPU wants that CPU's queue");
    };
    let queue = id.number;
    let epoch = name as u32;
    let hellos = hellos.map(|hello| Hello {
        queue,
        epoch,
        ..hello
    });
    script.expect(&hellos[0].encode());
    a.add_queue(&handshake(&hellos, 0, 3));
    b.add_queue(&handshake(&hellos, 1, 3));
    a.pass(2, b);
    b.pass(2, a);
    a.session.collect_report(id);
    script.expect(&a.pass(2, b));

    a.channel().update(Channel::close);
    a.pass(2, b);
    b.pass(2, a);
    a.pass(2, b);
    a.session.set_watches(1);
    while tick(a) < 61 * TICK_MS {}
    script.expect(&a.pass(2, b));
    assert_eq!(b.queue(2).stop_reason(), Some(StopReason::Goodbye));
    b.session.handle_queue_down(id, 0);
    b.pass_expected(a, script);
    assert_eq!(a.queue(2).stop_reason(), Some(StopReason::Goodbye));
    assert_eq!(a.session.status().lanes_up, 2);
}

#[test]
fn the_conversation_is_the_manuals() {
    let script = &mut Script::new(include_str!(
        "../../../../../Documentation/protocol-v2-features.txt"
    ));
    let features = CHECKS_ADDRESS | QUEUES | KEYS | INVALIDATES;
    let hellos = [hello(0xa, 0xaa, 0), hello(0xb, 0xbb, 1)];
    let hellos = hellos.map(|hello| Hello { features, ..hello });
    let config = ChannelConfig {
        elastic: true,
        cpu: Some(0),
        ..config(8 << 10)
    };
    let ends = &mut connect(script, &hellos, config);
    rewind(ends, script);
    keys(ends, script);
    speed(ends, &hellos, script);
    further_queue(ends, &hellos, script);
    assert_eq!(script.0, []);
}
