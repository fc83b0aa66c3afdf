// SPDX-License-Identifier: GPL-2.0

//! Nodes and their sessions.

use fastrand::Rng;
use ferry_proto::proto::gid::Gid;
use ferry_proto::proto::msg::hello::{Hello, Identity, FEATURES, INVALIDATES};
use ferry_proto::proto::msg::ports::{Announcement, Endpoint, PortAddress, TransportCode};
use ferry_proto::proto::msg::session::{HostTask, LaneStatus, Presence, Session, Timeouts};
use ferry_proto::proto::msg::{Error, Time, NEVER};

use crate::fabric::{Link, PortState};
use crate::host::{SharedChannel, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

/// How long a session waits for a new lane.
pub const PEER_TIMEOUT_MS: Time = 20_000;

/// The slowest packets and wake-ups here take 150 ms, which no lane is to be blamed for.
const TIMEOUTS: Timeouts = Timeouts {
    lane_ms: 1000,
    silence_ms: 4000,
    peer_ms: PEER_TIMEOUT_MS,
};
const ADAPTERS_MAX: usize = 3;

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

pub struct Node {
    pub hello: Hello,
    pub adapters: usize,
    pub links: [Link; ADAPTERS_MAX],
    /// Its CPU does nothing until then.
    pub paused_until: Time,
    /// The packets of each adapter are lost until then.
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
            // Without any, it is a node of the previous release.
            features: [0, FEATURES, FEATURES | INVALIDATES][rng.usize(..8).min(2)],
            ..Hello::default()
        };
        let mut links = [Link::default(); ADAPTERS_MAX];
        links[1].bytes_per_ms = (rng.bool()).then_some(300);
        Self {
            hello,
            links,
            adapters: [1, 2, 2, ADAPTERS_MAX][rng.usize(..4)],
            paused_until: 0,
            isolated_until: [0; ADAPTERS_MAX],
        }
    }
}

/// What a node knows of one incarnation of another.
pub struct Peer {
    pub node: usize,
    pub remote: usize,
    incarnation: Option<u64>,
    /// Another incarnation has been heard since.
    retired: bool,
    /// When its chores are next done, if nothing else calls for that.
    pub due: Time,
    pub session: Option<Session<SharedQueue>>,
}

impl World {
    pub fn session(&mut self, peer: usize) -> &mut Session<SharedQueue> {
        self.peers[peer]
            .session
            .as_mut()
            .expect("a session outlives its ports")
    }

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

    /// The session with whoever has stated this identity.
    pub fn peer_for(&mut self, node: usize, identity: Identity) -> usize {
        let remote = identity.node as usize;
        let mut known = self.peers_between(node, remote);
        known.retain(|&it| {
            self.peers[it]
                .incarnation
                .is_none_or(|it| it == identity.incarnation)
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
        self.join(peer, &self.clients[client].channel.clone());
    }

    fn join(&mut self, peer: usize, channel: &SharedChannel) {
        self.clients[channel.client].peer = peer;
        self.session(peer)
            .attach(channel)
            .expect("fewer channels than the limit");
        self.run_session(peer);
    }

    /// Ends the sessions with the node's other runs. Channels that they never opened move over.
    pub fn retire_other_incarnations(&mut self, current: usize) {
        self.peers[current].retired = false;
        let Peer { node, remote, .. } = self.peers[current];
        for old in self
            .peers_between(node, remote)
            .into_iter()
            .filter(|&it| it != current)
        {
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

    fn ports_of(&self, peer: usize) -> Vec<usize> {
        let ports = self.ports.iter().enumerate();
        let own = ports.filter(|(_, it)| it.peer == Some(peer) && it.state != PortState::Destroyed);
        own.map(|(index, _)| index).collect()
    }

    /// Follows any call of a session but its chores.
    pub fn session_changed(&mut self, peer: usize) {
        let session = self.peers[peer].session.as_ref();
        if session.is_some_and(|it| it.has_host_tasks() || it.is_timeout_due()) {
            self.soon(Task::Session(peer));
        }
    }

    /// A client's channel has asked for its session.
    pub fn visit(&mut self, client: usize) {
        let client = &mut self.clients[client];
        client.is_visit_due = false;
        let (peer, id) = (client.peer, client.channel.peek(|it| it.local_id()));
        if let Some(session) = &mut self.peers[peer].session {
            session.handle_channel_wake(id);
            self.session_changed(peer);
        }
    }

    /// Does whatever a session has asked of its host.
    pub fn run_session(&mut self, peer: usize) {
        if self.peers[peer].session.is_none() {
            return;
        }
        while let Some(task) = self.session(peer).poll_host_task() {
            let HostTask::Offer(offer) = task else {
                panic!("no channel here expects an address");
            };
            let channel = self.serve(peer, &offer);
            assert!(self
                .session(peer)
                .answer_offer(&offer, channel.as_ref().map_err(|error| *error)));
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
        } else if self.session(peer).is_finished() && self.ports_of(peer).is_empty() {
            self.peers[peer].session = None;
        } else if next < self.peers[peer].due {
            self.peers[peer].due = next;
            self.at(next, Task::Tick(peer));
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
            assert!(
                !is_in_use || self.faults != Faults::Delays,
                "a healthy peer died"
            );
        }
    }

    /// Counts the sessions that have found one lane to be at most half as fast as another.
    pub fn note_speeds(&mut self) {
        for session in self.peers.iter().filter_map(|it| it.session.as_ref()) {
            let next = |it: &LaneStatus| session.lane_status(it.pair_state.number + 1);
            let lanes = std::iter::successors(session.lane_status(0), next);
            let speeds: Vec<_> = lanes.filter_map(|it| it.speed).collect();
            if speeds
                .iter()
                .any(|&slow| speeds.iter().any(|&fast| fast / 2 >= slow))
            {
                self.tally.count("unequal lanes");
            }
        }
    }

    /// Drains one of a session's pairs of ports, or with `false` lets all connect again.
    pub fn drain_lanes(&mut self, peer: usize, drain: bool) {
        let (now, first) = (self.now, self.rng.u32(..3) * u32::from(drain));
        let Some(session) = &mut self.peers[peer].session else {
            return;
        };
        let mut number = first;
        while let Some(lane) = session.lane_status(number) {
            number = if drain {
                u32::MAX
            } else {
                lane.pair_state.number + 1
            };
            session.set_disabled(&lane.pair_state.pair, drain, now);
        }
        self.run_session(peer);
    }

    /// Takes a node's memory away, as a crash or a reload does.
    pub fn restart(&mut self, node: usize) {
        self.nodes[node].hello.identity.incarnation = self.rng.u64(..);
        for peer in self.peers.iter_mut().filter(|peer| peer.node == node) {
            peer.session = None;
        }
        for client in self.clients.iter_mut().filter(|client| client.node == node) {
            client.vanish();
        }
        let announced = self.rng.bool();
        for port in 0..self.ports.len() {
            // A request that is on its way finds the new incarnation.
            if self.ports[port].node == node && self.ports[port].peer.is_some() {
                self.ports[port ^ 1].deaf |= !announced;
                self.destroy(port);
            }
        }
    }
}
