// SPDX-License-Identifier: GPL-2.0

//! Simulated nodes, and the host's work for their sessions.

use fastrand::Rng;
use ferry_proto::proto::gid::Gid;
use ferry_proto::proto::msg::channel::Channel;
use ferry_proto::proto::msg::hello::{
    Hello, Identity, FEATURES, INVALIDATES, OPEN_OPTIONS, SHUTDOWN,
};
use ferry_proto::proto::msg::ports::{Announcement, Endpoint, PortAddress, TransportCode};
use ferry_proto::proto::msg::session::{HostTask, LaneStatus, Presence, Session, Timeouts};
use ferry_proto::proto::msg::{Error, Time, NEVER};

use crate::fabric::{Link, QpState};
use crate::host::{SharedChannel, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

/// How long a session waits for a new lane.
pub const PEER_TIMEOUT_MS: Time = 20_000;

/// A packet or a wake-up is delayed by up to 150 ms, which must not make a lane time out.
const TIMEOUTS: Timeouts = Timeouts {
    lane_ms: 1000,
    silence_ms: 4000,
    peer_ms: PEER_TIMEOUT_MS,
};
const ADAPTERS_MAX: usize = 3;
/// The first two stand for earlier releases.
const FEATURE_SETS: [u64; 4] = [
    0,
    FEATURES & !(OPEN_OPTIONS | SHUTDOWN) | INVALIDATES,
    FEATURES,
    FEATURES | INVALIDATES,
];

/// The address of a node's adapter. Its last byte is the adapter's index.
pub fn endpoint(node: usize, adapter: usize) -> Endpoint {
    Endpoint {
        transport: TransportCode::INFINIBAND,
        address: Gid((((node as u128) << 8) | adapter as u128).to_be_bytes()),
    }
}

pub fn adapter_of(endpoint: &Endpoint) -> usize {
    // A forged address may be anything.
    usize::from(endpoint.address.0[15]) % ADAPTERS_MAX
}

/// A machine with one node. The node's ID is its index in the world.
pub struct Node {
    /// The members of the Hello that are the same on all of the node's connections.
    pub hello: Hello,
    /// The number of adapters, each of which has one port.
    pub adapters: usize,
    pub links: [Link; ADAPTERS_MAX],
    /// The node's CPU does nothing until this time.
    pub paused_until: Time,
    /// The packets of each adapter are lost until this time.
    pub isolated_until: [Time; ADAPTERS_MAX],
}

impl Node {
    pub fn new(id: u64, rng: &mut Rng) -> Self {
        let hello = Hello {
            identity: Identity {
                node: id,
                incarnation: rng.u64(..),
            },
            frame_size: [512, 4096][rng.usize(..2)],
            credits: [4, 5, 16][rng.usize(..3)],
            features: FEATURE_SETS[rng.usize(..10).min(3)],
            ..Hello::default()
        };
        let mut links = [Link::default(); ADAPTERS_MAX];
        links[1].bytes_per_ms = rng.bool().then_some(300);
        Self {
            hello,
            links,
            adapters: [1, 2, 2, ADAPTERS_MAX][rng.usize(..4)],
            paused_until: 0,
            isolated_until: [0; ADAPTERS_MAX],
        }
    }
}

/// The session of `node` with one incarnation of the node `remote`.
pub struct Peer {
    pub node: usize,
    pub remote: usize,
    /// `None` until the remote node's Hello has arrived.
    incarnation: Option<u64>,
    /// A connection to another incarnation has been established since.
    retired: bool,
    /// When the session's timer fires.
    pub due: Time,
    /// `None` once the session has finished, or `node` has restarted.
    pub session: Option<Session<SharedQueue>>,
}

impl World {
    pub fn session(&mut self, peer: usize) -> &mut Session<SharedQueue> {
        let session = self.peers[peer].session.as_mut();
        session.expect("a session outlives its QPs")
    }

    /// Whether both nodes of a client's channel have a feature.
    pub fn has_feature(&self, client: usize, feature: u64) -> bool {
        let Peer { node, remote, .. } = self.peers[self.clients[client].peer];
        self.nodes[node].hello.features & self.nodes[remote].hello.features & feature != 0
    }

    /// The peers of `node` for `remote` that have a session and are not retired, oldest first.
    fn peers_between(&self, node: usize, remote: usize) -> Vec<usize> {
        let serves = |peer: &Peer| {
            (peer.node, peer.remote) == (node, remote) && peer.session.is_some() && !peer.retired
        };
        (0..self.peers.len())
            .filter(|&index| serves(&self.peers[index]))
            .collect()
    }

    fn add_peer(&mut self, node: usize, remote: usize) -> usize {
        let mut session = Session::new(self.now, self.rng.u64(..)).expect("memory");
        let mut own = Announcement::default();
        own.listens_on = 1;
        for adapter in 0..self.nodes[node].adapters {
            own.push(PortAddress {
                endpoint: endpoint(node, adapter),
                active: true,
                standby: false,
                physical_port: adapter as u8 + 1,
                prefix_bits: 64,
            });
        }
        session.set_own_ports(own);
        self.peers.push(Peer {
            node,
            remote,
            incarnation: None,
            retired: false,
            due: NEVER,
            session: Some(session),
        });
        self.soon(Task::Session(self.peers.len() - 1));
        self.peers.len() - 1
    }

    /// Finds or adds the peer of `node` for the identity in a Hello.
    pub fn peer_for(&mut self, node: usize, identity: Identity) -> usize {
        let remote = identity.node as usize;
        let mut known = self.peers_between(node, remote);
        known.retain(|&peer| {
            let incarnation = self.peers[peer].incarnation;
            incarnation.is_none_or(|known| known == identity.incarnation)
        });
        let peer = known.pop().unwrap_or_else(|| self.add_peer(node, remote));
        self.peers[peer].incarnation = Some(identity.incarnation);
        peer
    }

    /// Puts a new channel in the latest session with `remote`.
    pub fn attach(&mut self, client: usize, remote: usize) {
        let node = self.clients[client].node;
        let known = self.peers_between(node, remote).pop();
        let peer = known.unwrap_or_else(|| self.add_peer(node, remote));
        self.join(peer, &self.channel(client).clone());
    }

    fn join(&mut self, peer: usize, channel: &SharedChannel) {
        self.clients[channel.client].peer = peer;
        let attached = self.session(peer).attach(channel);
        attached.expect("fewer channels than the limit");
        self.run_session(peer);
    }

    /// Ends the sessions with the remote node's other incarnations. Their channels whose `Open` had
    /// no answer move to `current`.
    pub fn retire_other_incarnations(&mut self, current: usize) {
        self.peers[current].retired = false;
        let Peer { node, remote, .. } = self.peers[current];
        let mut others = self.peers_between(node, remote);
        others.retain(|&peer| peer != current);
        for old in others {
            self.tally.count("restarts noticed");
            self.peers[old].retired = true;
            let mut cursor = 0;
            while let Some(channel) = self.session(old).detach_opening(&mut cursor, |_| true) {
                self.join(current, &channel);
            }
            self.session(old).terminate(Error::Reset);
            self.soon(Task::Session(old));
        }
    }

    fn has_qps(&self, peer: usize) -> bool {
        let mut qps = self.qps.iter();
        qps.any(|qp| qp.peer == Some(peer) && qp.state != QpState::Destroyed)
    }

    /// Wakes the session's worker if it has work. Call after using a session outside the worker.
    pub fn session_changed(&mut self, peer: usize) {
        let session = self.peers[peer].session.as_ref();
        if session.is_some_and(|session| session.has_host_tasks() || session.is_timeout_due()) {
            self.soon(Task::Session(peer));
        }
    }

    /// Tells a session that this client's channel needs it.
    pub fn handle_channel_wake(&mut self, client: usize) {
        let client = &mut self.clients[client];
        client.is_wake_due = false;
        let peer = client.peer;
        let id = client.channel.peek(Channel::local_id);
        if let Some(session) = &mut self.peers[peer].session {
            session.handle_channel_wake(id);
            self.session_changed(peer);
        }
    }

    /// The session worker: answers offers, runs timeouts, dials, and sets the session's timer.
    pub fn run_session(&mut self, peer: usize) {
        if self.peers[peer].session.is_none() {
            return;
        }
        while let Some(task) = self.session(peer).poll_host_task() {
            let HostTask::Offer(offer) = task else {
                panic!("no channel here expects an address");
            };
            let channel = self.accept_offer(peer, &offer);
            let answer = channel.as_ref().map_err(|error| *error);
            assert!(self.session(peer).answer_offer(&offer, answer));
        }
        let now = self.now;
        let mut next = self.session(peer).handle_timeout(now, &TIMEOUTS);
        next = next.min(self.session(peer).next_tick());
        self.check_presence(peer);
        next = loop {
            match self.session(peer).poll_dial(now) {
                Ok(dial) => self.dial(peer, dial),
                Err(time) => break next.min(time),
            }
        };
        if self.session(peer).has_host_tasks() || self.session(peer).is_timeout_due() {
            self.soon(Task::Session(peer));
        } else if self.session(peer).is_finished() && !self.has_qps(peer) {
            self.peers[peer].session = None;
        } else if next < self.peers[peer].due {
            self.peers[peer].due = next;
            self.at(next, Task::SessionTimer(peer));
        }
    }

    fn check_presence(&mut self, peer: usize) {
        let status = self.session(peer).status();
        if status.lanes_up > 1 {
            self.tally.count("ticks with several lanes");
        }
        if self.session(peer).take_presence_changed() && status.presence == Presence::Dead {
            self.tally.count("deaths");
            let is_in_use = status.channels > 0 && status.lanes_up > 0;
            let is_healthy = is_in_use && self.faults == Faults::Delays;
            assert!(!is_healthy, "a healthy peer died");
        }
    }

    /// Counts the sessions that have found one lane to be at most half as fast as another.
    pub fn count_unequal_lanes(&mut self) {
        for session in self.peers.iter().filter_map(|peer| peer.session.as_ref()) {
            let next = |lane: &LaneStatus| session.lane_status(lane.pair_state.number + 1);
            let lanes = std::iter::successors(session.lane_status(0), next);
            let speeds: Vec<_> = lanes.filter_map(|lane| lane.speed).collect();
            let is_slow = |&slow: &u32| speeds.iter().any(|&fast| fast / 2 >= slow);
            if speeds.iter().any(is_slow) {
                self.tally.count("unequal lanes");
            }
        }
    }

    /// Drains one of a session's pairs of ports, or with `false` lets all connect again.
    pub fn drain_lanes(&mut self, peer: usize, drain: bool) {
        let first = self.rng.u32(..3) * u32::from(drain);
        let Some(session) = &mut self.peers[peer].session else {
            return;
        };
        let mut number = first;
        while let Some(lane) = session.lane_status(number) {
            session.set_disabled(&lane.pair_state.pair, drain, self.now);
            if drain {
                break;
            }
            number = lane.pair_state.number + 1;
        }
        self.run_session(peer);
    }

    /// Discards a node's state and gives it a new incarnation, as a crash or a reload does.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].hello.identity.incarnation = self.rng.u64(..);
        for peer in self.peers.iter_mut().filter(|peer| peer.node == node) {
            peer.session = None;
        }
        for client in self.clients.iter_mut().filter(|client| client.node == node) {
            client.handle_restart();
        }
        let announced = self.rng.bool();
        for qp in 0..self.qps.len() {
            // A connection request that is on its way reaches the new incarnation.
            if self.qps[qp].node == node && self.qps[qp].peer.is_some() {
                self.qps[qp ^ 1].is_cut_off |= !announced;
                self.destroy(qp);
            }
        }
    }
}
