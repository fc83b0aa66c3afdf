// SPDX-License-Identifier: GPL-2.0

//! Proves that a record is delivered only once if it arrives again while it is being delivered from
//! its frame. The schedules cannot reach this case, since their atomic callbacks take no time.

use ferry_proto::proto::msg::channel::{Channel, ChannelConfig, ChannelPhase};
use ferry_proto::proto::msg::frame::{FrameWriter, Header};

use super::channels::{hello, two_ends};
use super::end::config;

/// A frame with a message of `len` bytes at the start of a channel's stream.
fn frame(sequence: u16, channel: u32, len: u8) -> Vec<u8> {
    let mut bytes = vec![0; 128];
    let mut writer = FrameWriter::new(&mut bytes);
    let record = writer.put_data(channel, 0, 8 + usize::from(len)).unwrap();
    record[0] = 1; // The kind: a message.
    record[2] = len;
    let len = writer.finish(Header {
        version: 2,
        sequence: sequence.into(),
        ..Header::default()
    });
    bytes.truncate(len);
    bytes
}

/// The channel's phase, and the messages that it has delivered, after a repeat of `len` bytes.
fn repeat_with(len: u8) -> (ChannelPhase, u64) {
    let [a, b] = &mut two_ends(&[hello(1, 1, 0), hello(2, 2, 1)]);
    a.open(ChannelConfig {
        atomic: true,
        ..config(8 << 10)
    });
    a.pass(0, b);
    b.pass(0, a);
    let id = a.channel().peek(Channel::local_id);
    let first = frame(1, id, 8);
    let direct = a.start_delivery(&first);
    a.receive(0, &frame(2, id, len));
    a.end_delivery(direct);
    a.work();
    let status = a.channel().peek(Channel::status);
    (status.phase, status.received)
}

#[test]
fn a_repeat_is_dropped_and_one_of_another_size_ends_the_channel() {
    assert_eq!(repeat_with(8), (ChannelPhase::Open, 1));
    assert_eq!(repeat_with(24), (ChannelPhase::Gone, 1));
}
