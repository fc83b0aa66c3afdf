// SPDX-License-Identifier: GPL-2.0

//! How a connection becomes a queue, and how it ends.

use std::mem::{replace, take};

use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::Terms;
use ferry_proto::proto::msg::ports::PortPair;
use ferry_proto::proto::msg::queue::Queue;
use ferry_proto::proto::msg::session::DialKind;
use ferry_proto::proto::msg::Error;

use crate::fabric::{Completion, Packet, Qp, QpState};
use crate::host::SharedQueue;
use crate::node::{adapter_of, endpoint};
use crate::world::{Task, World};

const HANDSHAKE_MS: u64 = 2000;

impl World {
    /// Makes both ends of a connection, and sends the dialler's Hello.
    pub fn dial(&mut self, peer: usize, dial: DialKind) {
        let (from, to) = (self.peers[peer].node, self.peers[peer].remote);
        let mut hello = self.nodes[from].hello;
        let adapters = match dial {
            DialKind::Pair(pair, _) => [pair.own, pair.peer].map(|end| adapter_of(&end)),
            DialKind::Destination => {
                [from, to].map(|node| self.rng.usize(..self.nodes[node].adapters))
            }
            // A queue's name is the index of its acceptor's QP.
            DialKind::FurtherQueue(id, name, _) => {
                hello.queue = id.number;
                hello.epoch = name as u32;
                let ends = [name as usize, name as usize ^ 1];
                let own = ends[usize::from(self.qps[ends[0]].node != from)];
                [own, own ^ 1].map(|qp| self.qps[qp].adapter)
            }
        };
        let qp = self.qps.len();
        for (node, adapter) in [from, to].into_iter().zip(adapters) {
            let credits = self.nodes[node].hello.credits;
            self.qps.push(Qp::new(node, adapter, credits));
        }
        self.qps[qp].peer = Some(peer);
        self.qps[qp].dial = Some((peer, dial));
        self.qps[qp].hello = hello;
        self.post(qp, Packet::Hello(hello.encode()));
        for end in [qp, qp + 1] {
            self.at(self.now + HANDSHAKE_MS, Task::HandshakeDeadline(end));
        }
    }

    fn handle_hello(&mut self, qp: usize, bytes: &[u8]) {
        let node = self.qps[qp].node;
        let terms =
            Terms::negotiate(self.nodes[node].hello.versions, bytes).expect("a common version");
        let is_dialler = qp % 2 == 0;
        let peer = self.peer_for(node, terms.peer.identity);
        if !is_dialler {
            let mut own = self.nodes[node].hello;
            own.queue = terms.peer.queue;
            own.epoch = self.session(peer).next_epoch();
            self.qps[qp].hello = own;
            self.post(qp, Packet::Hello(own.encode()));
        }
        let end = |qp: usize| endpoint(self.qps[qp].node, self.qps[qp].adapter);
        let pair = PortPair {
            own: end(qp),
            peer: end(qp ^ 1),
        };
        self.qps[qp].handshake = Some(Handshake {
            own: self.qps[qp].hello,
            terms,
            is_dialler,
            queue_name: qp as u64 | 1,
            pair,
            physical_ports: [0; 2],
            // One connection in four has none.
            has_transport_acks: qp % 8 > 1,
        });
        if let Some(former) = self.qps[qp].peer.replace(peer) {
            self.soon(Task::Session(former));
        }
    }

    /// Takes a connection through its handshake, and offers it to its session.
    pub fn establish(&mut self, qp: usize) {
        if let Some(&Completion::Hello(bytes)) = self.qps[qp].completions.front() {
            self.qps[qp].completions.pop_front();
            self.handle_hello(qp, &bytes);
        }
        let own = &self.qps[qp];
        // An acceptor's queue is established by the dialler's first frame.
        let has_frame = matches!(own.completions.front(), Some(Completion::Frame(..)));
        let handshake = own
            .handshake
            .filter(|handshake| handshake.is_dialler || has_frame);
        let (Some(handshake), Some(peer)) = (handshake, own.peer) else {
            if own.state == QpState::Broken {
                self.destroy(qp);
            }
            return;
        };
        self.retire_other_incarnations(peer);
        let queue = SharedQueue::new(qp, Queue::new(&handshake), &self.wakes);
        let now = self.now;
        let Ok(id) = self.session(peer).add_queue(&queue, &handshake, now) else {
            return self.destroy(qp);
        };
        self.tally.count(if id.number == 0 {
            "lanes"
        } else {
            "further queues"
        });
        if handshake.features() == 0 {
            self.tally.count("lanes without features");
        }
        self.qps[qp].queue = Some((id, queue));
        self.end_dial(qp, None);
        self.soon(Task::Session(peer));
    }

    fn end_dial(&mut self, qp: usize, error: Option<Error>) {
        if let Some((peer, dial)) = self.qps[qp].dial.take() {
            if let Some(session) = &mut self.peers[peer].session {
                session.handle_dial_ended(dial, self.now, error);
            }
            self.soon(Task::Session(peer));
        }
    }

    /// Destroys a queue pair, and tells its session.
    pub fn destroy(&mut self, index: usize) {
        let qp = &mut self.qps[index];
        if replace(&mut qp.state, QpState::Destroyed) == QpState::Destroyed {
            return;
        }
        take(&mut qp.pool);
        let peer = qp.peer;
        let queue = qp.queue.take();
        self.trace(format_args!("qp {index} destroyed"));
        self.post(index, Packet::Disconnect);
        self.end_dial(index, Some(Error::Reset));
        let Some(peer) = peer else { return };
        if let (Some(session), Some((id, _))) = (&mut self.peers[peer].session, queue) {
            session.handle_queue_down(id, self.now);
        }
        self.soon(Task::Session(peer));
    }
}
