// SPDX-License-Identifier: GPL-2.0

//! Runs without faults, on links of a known latency and speed, to measure the protocol.

use ferry_proto::proto::msg::channel::{Channel, ChannelConfig};
use ferry_proto::proto::msg::hello::{FEATURES, INVALIDATES};
use ferry_proto::proto::msg::{Error, Name, Time, NEVER, WINDOW_MIN};

use crate::client::ClientState;
use crate::history::{SubmissionKind, INDEX_LEN};
use crate::host::SharedChannel;
use crate::schedule::Faults;
use crate::world::World;

/// Operations that each channel may have outstanding.
pub const DEPTH: u32 = 8;
/// The time of one round trip in [`time_requests`].
pub const ROUND_TRIP_MS: Time = 100;
const FAST_BYTES_PER_MS: u64 = 8000;

/// Which features the node that accepts the channels has.
#[derive(Clone, Copy, Debug)]
pub enum Release {
    /// The node has all features.
    Present,
    /// The node has no feature.
    Previous,
}

fn config() -> ChannelConfig {
    ChannelConfig {
        takes_bulk: true,
        pipeline: true,
        ..ChannelConfig::new(Name::new(b"any").expect("a name"), WINDOW_MIN, DEPTH)
    }
}

/// Nodes 0 and 1, with an adapter for each of `speeds`.
fn two_nodes(acceptor: Release, latency_ms: Time, speeds: &[u64]) -> World {
    let mut world = World::new(0, Faults::Delays);
    world.is_fault_free = true;
    world.config = Some(config());
    world.transfers_max = 64;
    world.pool_growth = 64;
    for node in &mut world.nodes {
        node.hello.frame_size = 4096;
        node.hello.credits = 32;
        node.hello.features = FEATURES | INVALIDATES;
        node.adapters = speeds.len();
        for (link, &speed) in node.links.iter_mut().zip(speeds) {
            link.latency_ms = latency_ms;
            link.bytes_per_ms = Some(speed);
        }
    }
    if let Release::Previous = acceptor {
        world.nodes[1].hello.features = 0;
    }
    world
}

/// The time until all of [`DEPTH`] requests have replies with `bulk_len` bytes of bulk data.
pub fn time_requests(acceptor: Release, bulk_len: usize) -> Time {
    let mut world = two_nodes(acceptor, ROUND_TRIP_MS / 2, &[FAST_BYTES_PER_MS]);
    let client = world.connect(0, 1);
    let request = SubmissionKind::Request {
        reply_len: INDEX_LEN,
        reply_bulk_len: bulk_len,
    };
    let mut round = || {
        world.drain();
        world.run_until(2 * ROUND_TRIP_MS, |_| false);
        let start = world.now;
        (0..DEPTH).for_each(|_| world.send_op(client, request.clone(), INDEX_LEN, 0));
        assert_eq!(world.clients[client].ops.len(), DEPTH as usize);
        assert!(world.run_until(60_000, |world| world.clients[client].ops.is_empty()));
        world.now - start
    };
    // The first round fills the pools of MRs.
    round();
    let time = round();
    assert_eq!(world.tally.0["replies"], 2 * u64::from(DEPTH));
    time
}

/// Keeps channels busy for four seconds with messages that have `bulk_len` bytes of bulk data.
///
/// The session has four lanes, and link `slow` is a tenth as fast as the other link. Link 0 carries
/// one lane, and link 1 three. Returns the bytes on the fast and the slow link in the last 500 ms.
pub fn load_unequal_lanes(channels: usize, slow: usize, bulk_len: usize) -> [u64; 2] {
    let mut speeds = [FAST_BYTES_PER_MS; 2];
    speeds[slow] /= 10;
    let mut world = two_nodes(Release::Present, 0, &speeds);
    let clients: Vec<_> = (0..channels).map(|_| world.connect(0, 1)).collect();
    world.run_until(5000, |_| false);
    let peer = world.clients[0].peer;
    let before = world.session(peer).status();
    for ms in 0..4000 {
        if ms == 3500 {
            for link in &mut world.nodes[0].links {
                link.carried = 0;
            }
        }
        for &client in &clients {
            for _ in world.clients[client].ops.len()..DEPTH as usize {
                world.send_op(client, SubmissionKind::Message, INDEX_LEN, bulk_len);
            }
        }
        world.run_until(1, |_| false);
    }
    world.drain();
    let after = world.session(peer).status();
    assert_eq!((before.lanes_up, after.lanes_up), (4, 4));
    assert_eq!(before.lanes_started, after.lanes_started, "a new lane");
    [slow ^ 1, slow].map(|adapter| world.nodes[0].links[adapter].carried)
}

/// Opens channels in one session, and has each end deliver a message. Returns the result of adding
/// one more channel.
pub fn open_one_more_than(acceptor: Release, channels: usize) -> Result<(), Error> {
    let mut world = two_nodes(acceptor, 0, &[FAST_BYTES_PER_MS; 2]);
    world.config = Some(ChannelConfig {
        elastic: true,
        ..config()
    });
    for _ in 0..channels {
        world.connect(0, 1);
    }
    world.drain();
    for client in 0..2 * channels {
        assert_eq!(world.clients[client].state, ClientState::Connected);
        world.send(client, INDEX_LEN);
    }
    world.drain();
    assert_eq!(world.tally.0["messages"], 2 * channels as u64);

    let peer = world.clients[0].peer;
    let index = world.clients.len();
    let channel = SharedChannel::new(index, Channel::open(config(), NEVER), &world.wakes);
    world.session(peer).attach(&channel)
}
