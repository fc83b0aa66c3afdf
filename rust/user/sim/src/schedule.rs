// SPDX-License-Identifier: GPL-2.0

//! One run: work and faults, then proof that all has drained, is shared fairly and can be closed.

use ferry_proto::proto::msg::channel::ChannelHandle as _;
use ferry_proto::proto::msg::queue::StopReason;
use ferry_proto::proto::msg::{Time, INLINE_MAX};

use crate::client::{Client, ClientState};
use crate::fabric::{Link, Port, PortState};
use crate::history::INDEX_LEN;
use crate::node::PEER_TIMEOUT_MS;
use crate::world::{Tally, Task, World};

/// Longer than any chain of the protocol's timeouts.
const SETTLE_MS: Time = 120_000;

/// The faults of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Faults {
    /// Delays, stalls and failed allocations only. No lane may be lost.
    Delays,
    /// Lanes are cut, loudly or in silence. No channel may be lost.
    Cuts,
    /// Also, nodes are paused, cut off and restarted.
    Outages,
    /// Frames are altered. Nothing may panic, hang or touch memory that is not lent.
    Forgery,
}

/// A change to one frame.
#[derive(Clone, Debug)]
pub struct Patch {
    /// Frames that pass before it.
    pub skip: u8,
    /// Where it goes, modulo the frame's length.
    pub offset: u16,
    /// What goes there, as far as it fits.
    pub bytes: Vec<u8>,
}

impl Patch {
    /// Returns whether this was the frame.
    pub(crate) fn apply(&mut self, frame: &mut [u8]) -> bool {
        let Some(skip) = self.skip.checked_sub(1) else {
            let start = usize::from(self.offset) % frame.len();
            frame[start..]
                .iter_mut()
                .zip(&self.bytes)
                .for_each(|(to, from)| *to = *from);
            return true;
        };
        self.skip = skip;
        false
    }
}

/// Runs one schedule.
pub fn run(seed: u64, faults: Faults) -> Tally {
    let mut world = World::new(seed, faults);
    if faults == Faults::Forgery {
        let rng = &mut world.rng;
        let mut patch = || Patch {
            skip: rng.u8(..40),
            offset: rng.u16(..64),
            bytes: vec![[0, 1, 8, 0xff, rng.u8(..)][rng.usize(..5)]; rng.usize(1..=8)],
        };
        world.patches = (0..20).map(|_| patch()).collect();
    }
    world.play()
}

/// Runs one schedule, in which these patches are applied in turn.
pub fn run_forged(seed: u64, mut patches: Vec<Patch>) -> Tally {
    let mut world = World::new(seed, Faults::Forgery);
    patches.reverse();
    world.patches = patches;
    world.play()
}

impl World {
    fn play(mut self) -> Tally {
        for _ in 0..self.rng.u8(2..=5) {
            self.connect_at_random();
        }
        for _ in 0..self.rng.u16(50..400) {
            self.step();
        }
        self.note_speeds();
        self.is_fault_free = true;
        if self.faults != Faults::Forgery {
            // First beside the clients that take nothing, and then with them.
            self.drain();
            if self.faults == Faults::Delays {
                self.flood_unequal_lanes();
                self.probe_beside_flood();
            }
            for client in &mut self.clients {
                client.is_stalled = false;
                client.channel.update(|it| it.resume());
            }
            self.drain();
        }
        self.note_speeds();
        self.close_all();
        self.tally
    }

    fn connect_at_random(&mut self) {
        let count = self.nodes.len();
        let node = self.rng.usize(..count);
        let remote = (node + self.rng.usize(1..count)) % count;
        self.connect(node, remote);
    }

    fn step(&mut self) {
        let clients = 0..self.clients.len();
        let mut usable: Vec<_> = clients
            .filter(|&it| self.clients[it].state == ClientState::Connected)
            .collect();
        usable.retain(|&it| self.nodes[self.clients[it].node].paused_until <= self.now);
        let pause = match (self.rng.u8(..100), self.rng.choice(usable)) {
            (0..3, _) if matches!(self.faults, Faults::Cuts | Faults::Outages) => self.fault(),
            (3..5, _) if self.clients.len() < 24 => {
                self.connect_at_random();
                // Now and then, before the peer has answered.
                if self.one_in(4) {
                    let (opener, wait) = (self.clients.len() - 1, self.rng.u64(..4));
                    self.run_until(wait, |_| false);
                    self.close(opener);
                }
                0
            }
            // Long enough for elastic channels to shrink, or for further queues to be closed.
            (5, _) if self.one_in(3) => [4000, 4000, 4000, 31_000][self.rng.usize(..4)],
            (_, Some(client)) => {
                self.act(client);
                self.rng.u64(..8).saturating_sub(4)
            }
            (_, None) => 100,
        };
        self.run_until(pause, |_| false);
    }

    /// Does harm, and returns for how long the clients then rest.
    fn fault(&mut self) -> Time {
        let node = self.rng.usize(..self.nodes.len());
        let length = [50, 3000, 8000, 2 * PEER_TIMEOUT_MS][self.rng.usize(..4)];
        let ports = 0..self.ports.len();
        let working: Vec<_> = ports
            .filter(|&it| self.ports[it].state == PortState::Working)
            .collect();
        let kinds = if self.faults == Faults::Outages {
            10
        } else {
            6
        };
        let (kind, now) = (self.rng.u8(..kinds), self.now);
        self.trace(format_args!("fault {kind} at node {node} for {length}"));
        let port = self.rng.choice(working);
        let id = |port: &Port| Some((port.peer?, port.queue.as_ref()?.0));
        match (kind, port, port.and_then(|it| id(&self.ports[it]))) {
            (0..3, Some(port), _) => self.cut(port),
            (3, _, Some((peer, id))) => {
                self.session(peer).stop_queue(id, StopReason::Requested);
                self.session_changed(peer);
            }
            (4, _, Some((peer, _))) => {
                self.drain_lanes(peer, true);
                self.at(now + length.min(500), Task::Enable(peer));
            }
            // The first adapter of each node stays.
            (5, ..) => {
                let adapter = self.rng.usize(1..self.nodes[node].isolated_until.len());
                self.nodes[node].isolated_until[adapter] = now + length.min(8000);
            }
            (6, ..) => self.nodes[node].paused_until = now + length,
            (7, ..) => self.nodes[node].isolated_until.fill(now + length),
            (8.., ..) => self.restart(node),
            _ => {}
        }
        [0, 0, 200, 7000][self.rng.usize(..4)]
    }

    /// Whether a client has all that it can expect.
    fn is_drained(&self, client: &Client) -> bool {
        let partner = client.partner.map(|it| &self.clients[it]);
        let revoking = client
            .regions
            .iter()
            .any(|it| it.revoked && it.memory.is_some());
        match client.state {
            ClientState::Connecting | ClientState::Closing => false,
            ClientState::Disconnected | ClientState::Closed => true,
            ClientState::Connected
                if partner.is_none_or(|it| it.state != ClientState::Connected) =>
            {
                false
            }
            ClientState::Connected if revoking || client.signals.iter().any(Option::is_some) => {
                false
            }
            // Requests need both directions, and so both clients.
            ClientState::Connected
                if client.is_stalled || partner.is_some_and(|it| it.is_stalled) =>
            {
                true
            }
            ClientState::Connected => {
                let settled = |&entry: &usize| !client.confirm && self.history.entries[entry].taken;
                client.ops.is_empty() && !client.blocked && client.plain.iter().all(settled)
            }
        }
    }

    pub(crate) fn drain(&mut self) {
        if !self.run_until(SETTLE_MS, |world| {
            world.clients.iter().all(|it| world.is_drained(it))
        }) {
            let stuck = self
                .clients
                .iter()
                .position(|it| !self.is_drained(it))
                .expect("a client");
            let status = self.clients[stuck].channel.peek(|it| it.status());
            panic!(
                "client {stuck} is stuck, {:?}: {status:?}",
                self.clients[stuck].state
            );
        }
    }

    /// Gives a session enough load to measure its slow lanes by, and then makes all links equal.
    ///
    /// The next check is a race, which a flood would win by moving to a faster lane.
    fn flood_unequal_lanes(&mut self) {
        let is_slow = |link: &Link| link.bytes_per_ms.is_some();
        if self.nodes[0].links.iter().any(is_slow) {
            let flooder = self.connect(0, 1);
            self.drain();
            while self.send(flooder, INLINE_MAX).is_some() {}
            self.drain();
        }
        self.nodes
            .iter_mut()
            .for_each(|it| it.links = Default::default());
        // What has left on a slow link is still on its way.
        self.run_until(1000, |_| false);
    }

    /// Fills a large window, and checks that the neighbours' messages do not wait behind it.
    fn probe_beside_flood(&mut self) {
        let flooder = self.connect(0, 1);
        self.drain();
        let last = std::iter::from_fn(|| self.send(flooder, INLINE_MAX)).last();
        self.run_until(3, |_| false);
        let mut probes = Vec::new();
        for index in (0..self.clients.len()).filter(|&index| index != flooder) {
            let client = &self.clients[index];
            let heeded = client
                .partner
                .is_some_and(|it| !self.clients[it].is_stalled);
            if client.state == ClientState::Connected && heeded && !client.is_stalled {
                probes.extend(self.send(index, INDEX_LEN));
            }
        }
        let arrived = |world: &Self| probes.iter().all(|&it| world.history.entries[it].taken);
        assert!(self.run_until(SETTLE_MS, arrived), "a probe was lost");
        let flood = &self.history.entries[last.expect("an empty window takes a message")];
        assert!(!flood.taken, "a flood held its neighbours up");
        self.tally.count("floods");
    }

    fn close_all(&mut self) {
        // Requests that are still on their way make new clients.
        for _ in 0..SETTLE_MS / 1000 {
            (0..self.clients.len()).for_each(|index| self.close(index));
            let gone = |world: &Self| {
                world
                    .clients
                    .iter()
                    .all(|client| client.state == ClientState::Closed)
                    && world.peers.iter().all(|peer| peer.session.is_none())
            };
            if self.run_until(1000, gone) {
                return;
            }
        }
        let open = self
            .clients
            .iter()
            .position(|client| client.state != ClientState::Closed);
        panic!("after closing everything, a session or client {open:?} remains");
    }
}
