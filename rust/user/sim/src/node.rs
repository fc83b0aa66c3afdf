// SPDX-License-Identifier: GPL-2.0

//! Nodes and their sessions.

use fastrand::Rng;
use ferry_proto::proto::msg::hello::{Hello, Identity};
use ferry_proto::proto::msg::session::{Handle as _, Session};
use ferry_proto::proto::msg::{Error, Time};

use crate::fabric::PortState;
use crate::host::SharedChannel;
use crate::world::{Task, World};

/// How long a session waits for a new lane.
pub const PATIENCE_MS: Time = 20_000;

pub struct Node {
    pub hello: Hello,
    /// Its CPU does nothing until then.
    pub paused_until: Time,
    /// Its packets are lost until then.
    pub isolated_until: Time,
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
            ..Hello::default()
        };
        Self {
            hello,
            paused_until: 0,
            isolated_until: 0,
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
    pub session: Option<Session<SharedChannel>>,
}

impl World {
    pub fn session(&mut self, peer: usize) -> &mut Session<SharedChannel> {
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
        let session = Session::new(self.now, PATIENCE_MS, self.rng.u64(..)).ok();
        self.peers.push(Peer {
            node,
            remote,
            incarnation: None,
            retired: false,
            session,
        });
        self.soon(Task::Tick(self.peers.len() - 1));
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
        self.do_chores(peer);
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
            while let Some(channel) = self.session(old).detach_opening() {
                self.join(current, &channel);
            }
            self.session(old).end(Error::Reset);
            self.wake_lanes(old);
            self.soon(Task::Chores(old));
        }
    }

    fn ports_of(&self, peer: usize) -> Vec<usize> {
        let ports = self.ports.iter().enumerate();
        let own = ports.filter(|(_, it)| it.peer == Some(peer) && it.state != PortState::Destroyed);
        own.map(|(index, _)| index).collect()
    }

    pub fn wake_lanes(&mut self, peer: usize) {
        for port in self.ports_of(peer) {
            self.wake_lane(port);
        }
    }

    pub fn visit(&mut self, client: usize) {
        let (peer, id) = (
            self.clients[client].peer,
            self.clients[client].channel.with(|it| it.id()),
        );
        if let Some(session) = &mut self.peers[peer].session {
            session.visit(id);
            self.do_chores(peer);
        }
    }

    pub fn tick(&mut self, peer: usize) {
        if let Some(session) = &mut self.peers[peer].session {
            let next = session.tick(self.now);
            self.at(next, Task::Tick(peer));
            self.do_chores(peer);
        }
    }

    /// Does whatever a session has asked of its host.
    pub fn do_chores(&mut self, peer: usize) {
        if self.peers[peer].session.is_none() {
            return;
        }
        while self.session(peer).reap().is_some() {}
        while let Some(offer) = self.session(peer).next_offer() {
            let channel = self.serve(peer, &offer);
            assert!(self
                .session(peer)
                .answer(&offer, channel.as_ref().map_err(|error| *error)));
        }
        if self.session(peer).has_lane_work() {
            self.wake_lanes(peer);
        }
        let ports = self.ports_of(peer);
        let dialling = ports
            .iter()
            .any(|&port| port % 2 == 0 && self.ports[port].lane.is_none());
        match self.session(peer).dial_at() {
            Some(_) if dialling => {}
            Some(time) if time <= self.now => self.dial(peer),
            Some(time) => self.at(time, Task::Chores(peer)),
            None if ports.is_empty() && self.session(peer).is_spent() => {
                self.peers[peer].session = None;
            }
            None => {}
        }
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
