// SPDX-License-Identifier: GPL-2.0

//! One random run. It applies traffic and faults, and then checks that all traffic completes, that
//! channels share a lane fairly, and that everything can be closed.

use ferry_proto::proto::msg::channel::{Channel, ChannelHandle as _};
use ferry_proto::proto::msg::queue::StopReason;
use ferry_proto::proto::msg::{Time, INLINE_MAX};

use crate::client::{Client, ClientState, Region};
use crate::fabric::{Link, Qp, QpState};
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
    /// Lanes are cut, with or without notice to their ends. No channel may be lost.
    Cuts,
    /// Also, nodes are paused, cut off and restarted.
    Outages,
    /// Frames are altered. Nothing may panic, hang or touch memory that is not lent.
    Forgery,
}

/// A change to one frame.
#[derive(Clone, Debug)]
pub struct Patch {
    /// The number of frames that pass unchanged first.
    pub skip: u8,
    /// Where the bytes go, modulo the frame's length.
    pub offset: u16,
    /// The new bytes. Those beyond the end of the frame are ignored.
    pub bytes: Vec<u8>,
}

impl Patch {
    /// Changes the frame, unless it is to be skipped. Returns whether the patch has been applied.
    pub(crate) fn apply(&mut self, frame: &mut [u8]) -> bool {
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        let start = usize::from(self.offset) % frame.len();
        let len = self.bytes.len().min(frame.len() - start);
        frame[start..][..len].copy_from_slice(&self.bytes[..len]);
        true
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
        self.count_unequal_lanes();
        self.is_fault_free = true;
        if self.faults != Faults::Forgery {
            // The stalled clients stay stalled at first, to show that they hold up no other client.
            self.drain();
            if self.faults == Faults::Delays {
                self.flood_unequal_lanes();
                self.probe_beside_flood();
            }
            for client in &mut self.clients {
                client.is_stalled = false;
                client.channel.update(Channel::resume);
            }
            self.drain();
        }
        self.count_unequal_lanes();
        self.close_all();
        self.tally
    }

    fn connect_at_random(&mut self) {
        let count = self.nodes.len();
        let node = self.rng.usize(..count);
        let remote = (node + self.rng.usize(1..count)) % count;
        self.connect(node, remote);
    }

    /// Does one random thing, and lets some time pass.
    fn step(&mut self) {
        let mut usable = Vec::from_iter(0..self.clients.len());
        usable.retain(|&index| {
            let client = &self.clients[index];
            client.state == ClientState::Connected
                && self.nodes[client.node].paused_until <= self.now
        });
        let pause = match (self.rng.u8(..100), self.rng.choice(usable)) {
            (0..3, _) if matches!(self.faults, Faults::Cuts | Faults::Outages) => self.fault(),
            (3..5, _) if self.clients.len() < 24 => {
                self.connect_at_random();
                // Sometimes the opener closes at once, perhaps before the peer has answered.
                if self.one_in(4) {
                    let opener = self.clients.len() - 1;
                    let wait = self.rng.u64(..4);
                    self.run_until(wait, |_| false);
                    self.close_at_random(opener);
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

    /// Injects a random fault. Returns how long the clients then stay idle.
    fn fault(&mut self) -> Time {
        let node = self.rng.usize(..self.nodes.len());
        let length = [50, 3000, 8000, 2 * PEER_TIMEOUT_MS][self.rng.usize(..4)];
        let mut working = Vec::from_iter(0..self.qps.len());
        working.retain(|&qp| self.qps[qp].state == QpState::Working);
        // The kinds from 6 on are outages.
        let has_outages = self.faults == Faults::Outages;
        let kind = self.rng.u8(..if has_outages { 10 } else { 6 });
        let now = self.now;
        self.trace(format_args!("fault {kind} at node {node} for {length}"));
        let qp = self.rng.choice(working);
        let id = |qp: &Qp| Some((qp.peer?, qp.queue.as_ref()?.0));
        match (kind, qp, qp.and_then(|qp| id(&self.qps[qp]))) {
            (0..3, Some(qp), _) => self.cut(qp),
            (3, _, Some((peer, id))) => {
                self.session(peer).stop_queue(id, StopReason::Requested);
                self.session_changed(peer);
            }
            (4, _, Some((peer, _))) => {
                self.drain_lanes(peer, true);
                self.at(now + length.min(500), Task::Enable(peer));
            }
            // The first adapter of each node keeps working, so that the session survives.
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

    /// Whether a client has nothing left to wait for.
    fn is_drained(&self, client: &Client) -> bool {
        if client.state != ClientState::Connected {
            return matches!(
                client.state,
                ClientState::Disconnected | ClientState::Closed
            );
        }
        let Some(partner) = client.partner.map(|partner| &self.clients[partner]) else {
            return false;
        };
        let is_revoking = |region: &Region| region.revoked && region.memory.is_some();
        if partner.state != ClientState::Connected
            || client.regions.iter().any(is_revoking)
            || client.signals.iter().any(Option::is_some)
        {
            return false;
        }
        let awaits_eof = client.ending.has_shut_down && !partner.ending.has_eof;
        // Requests need both directions, so a stall at either end holds them up.
        if client.is_stalled || partner.is_stalled {
            return true;
        }
        let settled =
            |&entry: &usize| !client.reports_delivery && self.history.entries[entry].taken;
        client.ops.is_empty() && !client.blocked && !awaits_eof && client.plain.iter().all(settled)
    }

    /// Runs until no client has anything to wait for. Panics if that takes too long.
    pub(crate) fn drain(&mut self) {
        let first_busy = |world: &Self| {
            world
                .clients
                .iter()
                .position(|client| !world.is_drained(client))
        };
        if !self.run_until(SETTLE_MS, |world| first_busy(world).is_none()) {
            let stuck = first_busy(self).expect("a client");
            let state = self.clients[stuck].state;
            let status = self.channel(stuck).peek(Channel::status);
            panic!("client {stuck} is stuck, {state:?}: {status:?}");
        }
    }

    /// Gives a session enough load to measure its slow lanes by, and then makes all links equal.
    ///
    /// On unequal links, the flood of [`Self::probe_beside_flood`] could overtake the probes by
    /// moving to a faster lane.
    fn flood_unequal_lanes(&mut self) {
        let is_slow = |link: &Link| link.bytes_per_ms.is_some();
        if self.nodes[0].links.iter().any(is_slow) {
            let flooder = self.connect(0, 1);
            self.drain();
            while self.send(flooder, INLINE_MAX).is_some() {}
            self.drain();
        }
        for node in &mut self.nodes {
            node.links = Default::default();
        }
        // Wait for the packets that are still on a slow link.
        self.run_until(1000, |_| false);
    }

    /// Fills a large window, and checks that other channels' messages do not wait behind the flood.
    fn probe_beside_flood(&mut self) {
        let flooder = self.connect(0, 1);
        self.drain();
        let last = std::iter::from_fn(|| self.send(flooder, INLINE_MAX)).last();
        self.run_until(3, |_| false);
        let mut probes = Vec::new();
        for index in (0..self.clients.len()).filter(|&index| index != flooder) {
            let client = &self.clients[index];
            let partner = client.partner.map(|partner| &self.clients[partner]);
            let is_read = partner.is_some_and(|partner| !partner.is_stalled);
            if client.state == ClientState::Connected && is_read && !client.is_stalled {
                probes.extend(self.send(index, INDEX_LEN));
            }
        }
        let arrived = |world: &Self| {
            probes
                .iter()
                .all(|&probe| world.history.entries[probe].taken)
        };
        assert!(self.run_until(SETTLE_MS, arrived), "a probe was lost");
        let flood = &self.history.entries[last.expect("an empty window takes a message")];
        assert!(!flood.taken, "a flood held its neighbours up");
        self.tally.count("floods");
    }

    fn close_all(&mut self) {
        let is_closed = |client: &Client| client.state == ClientState::Closed;
        // Repeat, because an `Open` that is still on its way makes a new client.
        for _ in 0..SETTLE_MS / 1000 {
            (0..self.clients.len()).for_each(|index| self.close(index));
            let gone = |world: &Self| {
                world.clients.iter().all(is_closed)
                    && world.peers.iter().all(|peer| peer.session.is_none())
            };
            if self.run_until(1000, gone) {
                return;
            }
        }
        let open = self.clients.iter().position(|client| !is_closed(client));
        panic!("after closing everything, a session or client {open:?} remains");
    }
}
