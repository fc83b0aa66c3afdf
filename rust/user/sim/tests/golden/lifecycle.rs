// SPDX-License-Identifier: GPL-2.0

//! Proves that the options of an `Open`, a refusal's reason and a graceful close match the manual.

use ferry_proto::proto::msg::channel::{Channel, ChannelHandle as _, ChannelPhase};
use ferry_proto::proto::msg::hello::{Hello, OPEN_OPTIONS, SHUTDOWN};
use ferry_proto::proto::msg::NEVER;

use super::channels::{hello, two_ends};
use super::end::{config, End};
use super::Script;

/// Two ends that have exchanged their first frames, with the ports.
fn idle_ends(hellos: &[Hello; 2]) -> [End; 2] {
    let [mut a, mut b] = two_ends(hellos);
    a.pass(0, &mut b);
    b.pass(0, &mut a);
    [a, b]
}

fn refusal([a, b]: &mut [End; 2], script: &mut Script) {
    b.refusal = Some(7);
    a.open_with(config(8 << 10), b"who", false);
    a.pass_expected(b, script);
    assert_eq!(b.offer.unwrap().data.as_bytes(), b"who");
    b.pass_expected(a, script);
    assert_eq!(a.channel().peek(Channel::refusal), 7);
}

fn watch([a, b]: &mut [End; 2], script: &mut Script) {
    a.open_with(config(8 << 10), &[], true);
    a.pass_expected(b, script);
    assert!(b.offer.unwrap().is_watch);
    b.pass(0, a);
    b.channel().update(Channel::end_watch);
    b.pass_expected(a, script);
}

fn graceful_close([a, b]: &mut [End; 2], script: &mut Script) {
    a.open(config(8 << 10));
    a.pass(0, b);
    b.pass(0, a);
    a.channel().update(|channel| channel.send(b"last")).unwrap();
    a.channel().update(Channel::shutdown).unwrap();
    a.pass_expected(b, script);
    a.channel().update(|channel| channel.close_graceful(NEVER));
    a.pass_expected(b, script);
    b.channel().update(|channel| channel.send(b"late")).unwrap();
    b.pass_expected(a, script);
    a.pass_expected(b, script);
    assert_eq!(a.channel().peek(Channel::status).received, 0);
    assert_eq!(
        b.channel().peek(Channel::status).phase,
        ChannelPhase::Closing
    );
}

#[test]
fn the_conversation_is_the_manuals() {
    let script = &mut Script::new(include_str!(
        "../../../../../Documentation/protocol-v2-lifecycle.txt"
    ));
    let features = OPEN_OPTIONS | SHUTDOWN;
    let hellos = [hello(0xa, 0xaa, 0), hello(0xb, 0xbb, 1)];
    let hellos = hellos.map(|hello| Hello { features, ..hello });
    script.expect(&hellos[0].encode());
    for part in [refusal, watch, graceful_close] {
        part(&mut idle_ends(&hellos), script);
    }
    assert_eq!(script.0, []);
}
