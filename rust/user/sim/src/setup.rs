// SPDX-License-Identifier: GPL-2.0

//! How a connection becomes a queue, and how it ends.

use std::mem::{replace, take};

use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::Terms;
use ferry_proto::proto::msg::ports::PortPair;
use ferry_proto::proto::msg::queue::Queue;
use ferry_proto::proto::msg::session::DialKind;
use ferry_proto::proto::msg::Error;

use crate::fabric::{Completion, Packet, Port, PortState};
use crate::host::SharedQueue;
use crate::node::{adapter_of, endpoint};
use crate::world::{Task, World};

const HANDSHAKE_MS: u64 = 2000;

impl World {
    pub fn dial(&mut self, peer: usize, dial: DialKind) {
        let (from, to) = (self.peers[peer].node, self.peers[peer].remote);
        let mut hello = self.nodes[from].hello;
        let adapters = match dial {
            DialKind::Pair(pair, _) => [pair.own, pair.peer].map(|it| adapter_of(&it)),
            DialKind::Destination => [from, to].map(|it| self.rng.usize(..self.nodes[it].adapters)),
            // A connection's name is the index of its acceptor's port.
            DialKind::FurtherQueue(id, name, _) => {
                (hello.queue, hello.epoch) = (id.number, name as u32);
                let ends = [name as usize, name as usize ^ 1];
                let own = ends[usize::from(self.ports[ends[0]].node != from)];
                [own, own ^ 1].map(|port| self.ports[port].adapter)
            }
        };
        let port = self.ports.len();
        for (node, adapter) in [from, to].into_iter().zip(adapters) {
            let credits = self.nodes[node].hello.credits;
            self.ports.push(Port::new(node, adapter, credits));
        }
        (self.ports[port].peer, self.ports[port].dial) = (Some(peer), Some((peer, dial)));
        self.ports[port].hello = hello;
        self.post(port, Packet::Hello(hello.encode()));
        for end in [port, port + 1] {
            self.at(self.now + HANDSHAKE_MS, Task::HandshakeDeadline(end));
        }
    }

    fn handle_hello(&mut self, port: usize, said: &[u8]) {
        let node = self.ports[port].node;
        let terms =
            Terms::negotiate(self.nodes[node].hello.versions, said).expect("a common version");
        let dialled = port % 2 == 0;
        let peer = self.peer_for(node, terms.peer.identity);
        if !dialled {
            let mut own = self.nodes[node].hello;
            (own.queue, own.epoch) = (terms.peer.queue, self.session(peer).next_epoch());
            self.ports[port].hello = own;
            self.post(port, Packet::Hello(own.encode()));
        }
        let end = |port: usize| endpoint(self.ports[port].node, self.ports[port].adapter);
        let pair = PortPair {
            own: end(port),
            peer: end(port ^ 1),
        };
        self.ports[port].handshake = Some(Handshake {
            own: self.ports[port].hello,
            terms,
            is_dialler: dialled,
            queue_name: port as u64 | 1,
            pair,
            physical_ports: [0; 2],
            has_transport_acks: port % 8 > 1,
        });
        if let Some(former) = self.ports[port].peer.replace(peer) {
            self.soon(Task::Session(former));
        }
    }

    /// Takes a connection through its handshake, and offers it to its session.
    pub fn establish(&mut self, port: usize) {
        if let Some(&Completion::Hello(said)) = self.ports[port].completions.front() {
            self.ports[port].completions.pop_front();
            self.handle_hello(port, &said);
        }
        let own = &self.ports[port];
        let spoken_to = matches!(own.completions.front(), Some(Completion::Frame(..)));
        let ready = own
            .handshake
            .filter(|it| it.is_dialler || spoken_to)
            .zip(own.peer);
        let Some((handshake, peer)) = ready else {
            if own.state == PortState::Broken {
                self.destroy(port);
            }
            return;
        };
        self.retire_other_incarnations(peer);
        let (queue, now) = (
            SharedQueue::new(port, Queue::new(&handshake), &self.wakes),
            self.now,
        );
        let Ok(id) = self.session(peer).add_queue(&queue, &handshake, now) else {
            return self.destroy(port);
        };
        self.tally.count(if id.number == 0 {
            "lanes"
        } else {
            "further queues"
        });
        if handshake.features() == 0 {
            self.tally.count("lanes without features");
        }
        self.ports[port].queue = Some((id, queue));
        self.end_dial(port, None);
        self.soon(Task::Session(peer));
    }

    fn end_dial(&mut self, port: usize, error: Option<Error>) {
        if let Some((peer, dial)) = self.ports[port].dial.take() {
            if let Some(session) = &mut self.peers[peer].session {
                session.handle_dial_ended(dial, self.now, error);
            }
            self.soon(Task::Session(peer));
        }
    }

    /// Destroys a queue pair, and tells its session.
    pub fn destroy(&mut self, index: usize) {
        let port = &mut self.ports[index];
        if replace(&mut port.state, PortState::Destroyed) == PortState::Destroyed {
            return;
        }
        take(&mut port.pool);
        let (peer, queue, now) = (port.peer, port.queue.take(), self.now);
        self.trace(format_args!("port {index} destroyed"));
        self.post(index, Packet::Disconnect);
        self.end_dial(index, Some(Error::Reset));
        let Some(peer) = peer else { return };
        if let (Some(session), Some((id, _))) = (&mut self.peers[peer].session, queue) {
            session.handle_queue_down(id, now);
        }
        self.soon(Task::Session(peer));
    }
}
