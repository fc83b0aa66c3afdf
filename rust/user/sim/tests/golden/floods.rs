// SPDX-License-Identifier: GPL-2.0

//! Proves that a session limits its work in each tick for a peer that floods it with `Down` chunks.

use ferry_proto::proto::msg::frame::{Down, FrameWriter, Header};
use ferry_proto::proto::msg::session::Timeouts;
use ferry_proto::proto::msg::TICK_MS;

use super::channels::{hello, two_ends};
use super::end::{config, End};

/// A frame with a `Down` chunk. It returns the credit that the answer to the previous frame spent.
fn down(sequence: u16) -> Vec<u8> {
    let mut bytes = vec![0; 128];
    let mut writer = FrameWriter::new(&mut bytes);
    let chunk = Down {
        name: 99.into(),
        ..Down::default()
    };
    writer.put(0, &chunk).unwrap();
    let len = writer.finish(Header {
        version: 2,
        sequence: sequence.into(),
        credits: u16::from(sequence > 1).into(),
        ..Header::default()
    });
    bytes.truncate(len);
    bytes
}

/// Whether the end's next frame has a chunk.
fn sends_a_chunk(end: &mut End) -> bool {
    end.next_frame(0)
        .is_some_and(|frame| frame.len() > size_of::<Header>())
}

#[test]
fn downs_beyond_a_ticks_budget_reach_the_channels_at_the_next_tick() {
    let [a, b] = &mut two_ends(&[hello(1, 1, 0), hello(2, 2, 1)]);
    a.open(config(8 << 10));
    a.pass(0, b);
    b.pass(0, a);
    let mut sequence = 1;
    // A channel that is told of a `Down` repeats its `Ack`.
    while {
        a.receive(0, &down(sequence));
        sends_a_chunk(a)
    } {
        sequence += 1;
        assert!(sequence <= 3000);
    }
    // Of a tick's budget of 2^19, each `Down` costs 256 for the walk and 1 for the channel.
    assert_eq!(sequence, 2041);

    let timeouts = Timeouts {
        lane_ms: 500,
        silence_ms: 5000,
        peer_ms: 5000,
    };
    a.session.handle_timeout(TICK_MS, &timeouts);
    assert!(sends_a_chunk(a));
}
