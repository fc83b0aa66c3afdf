// SPDX-License-Identifier: GPL-2.0

//! Reliable connections, and the devices at their ends.
//!
//! A connection keeps order and loses nothing until it is cut, but connections overtake each
//! other. What has left a port still arrives after that port is destroyed.

use std::collections::VecDeque;

use ferry_proto::proto::msg::device::{Access, MrId, RemoteRange, WorkResult};
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Hello, HELLO_SIZE};
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{FrameCursor, OutgoingFrame, SendContext};
use ferry_proto::proto::msg::session::DialKind;
use ferry_proto::proto::msg::Time;

use crate::device::MrPool;
use crate::host::{Buffer, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

pub enum Packet {
    Hello([u8; HELLO_SIZE]),
    Frame(Vec<u8>, OutgoingFrame),
    Read(MrId, RemoteRange),
    /// With the memory that it came from, and how much of that it completes.
    Write(MrId, RemoteRange, Vec<u8>, (Buffer, usize)),
    /// The answer to a read, or with no bytes to a write.
    Moved(MrId, Vec<u8>),
    Refused(MrId),
    Confirmed(SendContext),
    Disconnect,
}

impl Packet {
    /// The bytes that it carries.
    fn size(&self) -> u64 {
        match self {
            Self::Frame(bytes, _) | Self::Write(_, _, bytes, _) | Self::Moved(_, bytes) => {
                bytes.len() as u64
            }
            _ => 0,
        }
    }
}

/// The way out of a node for the connections whose higher adapter has one number.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub latency_ms: Time,
    /// The speed of each connection. Without one, only frames take time: a millisecond each.
    pub bytes_per_ms: Option<u64>,
    /// Bytes sent so far.
    pub carried: u64,
}

/// What a device has for its CPU.
pub enum Completion {
    Hello([u8; HELLO_SIZE]),
    /// With the key that it has invalidated.
    Frame(Vec<u8>, Option<u32>),
    Confirmed(SendContext),
    Done(MrId, WorkResult),
    Broken,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortState {
    #[default]
    Working,
    /// The device does nothing more, and the CPU has yet to notice.
    Broken,
    Destroyed,
}

/// One end of a connection.
#[derive(Default)]
pub struct Port {
    pub node: usize,
    /// Which of its node's adapters it is on.
    pub adapter: usize,
    pub peer: Option<usize>,
    /// The session that waits for this connection, and why.
    pub dial: Option<(usize, DialKind)>,
    /// What this end has said.
    pub hello: Hello,
    pub handshake: Option<Handshake>,
    /// Once a session has taken it.
    pub queue: Option<(QueueId, SharedQueue)>,
    /// A frame that waits for the session.
    pub paused: Option<(Vec<u8>, FrameCursor)>,
    /// A timer runs for its lazy chunks.
    pub is_lingering: bool,
    pub state: PortState,
    /// Nothing more arrives.
    pub deaf: bool,
    pub woken: bool,
    /// Its CPU is busy with something else until then, although its device works.
    pub neglected_until: Time,
    pub receives_posted: u16,
    pub completions: VecDeque<Completion>,
    pub pool: MrPool,
    incoming: VecDeque<Packet>,
    last_arrival: Time,
    /// The microsecond until which the wire towards it is taken.
    wire_taken_until: u64,
}

impl Port {
    pub fn new(node: usize, adapter: usize, receives_posted: u16) -> Self {
        Self {
            node,
            adapter,
            receives_posted,
            ..Self::default()
        }
    }
}

impl World {
    /// Sends a packet from a port to its other end.
    pub fn post(&mut self, from: usize, packet: Packet) {
        let delay = if self.one_in(150) {
            self.rng.u64(..150)
        } else {
            self.rng.u64(..=1)
        };
        let adapter = self.ports[from].adapter.max(self.ports[from ^ 1].adapter);
        let link = &mut self.nodes[self.ports[from].node].links[adapter];
        link.carried += packet.size();
        let to = &mut self.ports[from ^ 1];
        let sent = match link.bytes_per_ms {
            Some(speed) => {
                let start = to.wire_taken_until.max(1000 * self.now);
                to.wire_taken_until = start + 1000 * packet.size() / speed;
                to.wire_taken_until / 1000
            }
            None => {
                to.last_arrival += Time::from(matches!(packet, Packet::Frame(..)));
                self.now
            }
        };
        to.last_arrival = to.last_arrival.max(sent + link.latency_ms + delay);
        to.incoming.push_back(packet);
        let time = to.last_arrival;
        self.at(time, Task::Arrive(from ^ 1));
    }

    pub fn complete(&mut self, port: usize, completion: Completion) {
        self.ports[port].completions.push_back(completion);
        self.wake_port(port);
    }

    pub fn break_port(&mut self, port: usize) {
        if self.ports[port].state == PortState::Working {
            self.ports[port].state = PortState::Broken;
            self.complete(port, Completion::Broken);
        }
    }

    /// Now and then, arranges for the next write to outlive its sender's end of the connection. It
    /// arrives just before the other end's CPU gets round to that connection.
    pub fn maybe_strand_write(&mut self, from: usize) {
        if self.faults == Faults::Cuts && self.one_in(20) {
            let to = &mut self.ports[from ^ 1];
            to.last_arrival = to.last_arrival.max(self.now + 200);
            to.neglected_until = to.last_arrival + 1;
            self.at(self.now + 1, Task::Hangup(from));
            self.tally.count("stranded writes");
        }
    }

    /// Cuts one or both directions of a connection. Each end may or may not be told.
    pub fn cut(&mut self, port: usize) {
        self.ports[port].deaf = true;
        self.ports[port ^ 1].deaf |= self.rng.bool();
        for end in [port, port ^ 1] {
            if self.rng.u8(..4) > 0 {
                let time = self.now + self.rng.u64(..60);
                self.at(time, Task::Hangup(end));
            }
        }
    }

    pub fn arrive(&mut self, index: usize) {
        let isolated = |port: &Port| self.nodes[port.node].isolated_until[port.adapter] > self.now;
        let lost = isolated(&self.ports[index]) || isolated(&self.ports[index ^ 1]);
        let port = &mut self.ports[index];
        let packet = port
            .incoming
            .pop_front()
            .expect("a packet for each arrival");
        port.deaf |= lost;
        if port.deaf || port.state != PortState::Working {
            return;
        }
        match packet {
            Packet::Hello(hello) => self.complete(index, Completion::Hello(hello)),
            Packet::Frame(bytes, sent) => self.receive_frame(index, bytes, sent),
            Packet::Read(mr, at) => {
                let bytes = port.pool.access(at, Access::READ, |bytes| bytes.to_vec());
                self.answer_access(index, mr, bytes);
            }
            Packet::Write(mr, at, bytes, (source, end)) => {
                let written = port
                    .pool
                    .access(at, Access::WRITE, |to| to.copy_from_slice(&bytes));
                // Only a peer that is lost can fail to confirm that the old lane is dead.
                let is_late = written.is_some() && source.is_late();
                self.history.expect(
                    !is_late || self.faults == Faults::Outages,
                    "a write landed after it had completed",
                );
                written.inspect(|()| source.land(end));
                self.answer_access(index, mr, written.map(|()| Vec::new()));
            }
            Packet::Moved(mr, bytes) => {
                let mut memory = port.pool.bytes(mr);
                memory[..bytes.len()].copy_from_slice(&bytes);
                let len = memory.len() as u32;
                drop(memory);
                self.complete(index, Completion::Done(mr, WorkResult::Transferred(len)));
            }
            Packet::Refused(mr) => {
                self.complete(index, Completion::Done(mr, WorkResult::AccessError));
                self.break_port(index);
            }
            Packet::Confirmed(receipt) => self.complete(index, Completion::Confirmed(receipt)),
            Packet::Disconnect => self.break_port(index),
        }
    }

    fn receive_frame(&mut self, index: usize, mut bytes: Vec<u8>, sent: OutgoingFrame) {
        let Some(left) = self.ports[index].receives_posted.checked_sub(1) else {
            self.history
                .expect(false, "a frame found no receive posted");
            return self.break_port(index ^ 1);
        };
        self.ports[index].receives_posted = left;
        if self
            .patches
            .last_mut()
            .is_some_and(|patch| patch.apply(&mut bytes))
        {
            self.patches.pop();
        }
        if sent
            .invalidate
            .is_some_and(|rkey| !self.ports[index].pool.invalidate(rkey))
        {
            self.history
                .expect(false, "a frame invalidated a key that was not lent");
            return self.break_port(index);
        }
        self.complete(index, Completion::Frame(bytes, sent.invalidate));
        if sent.context.needs_completion {
            self.post(index, Packet::Confirmed(sent.context));
        }
    }

    fn answer_access(&mut self, index: usize, mr: MrId, bytes: Option<Vec<u8>>) {
        self.history
            .expect(bytes.is_some(), "a device had to refuse an access");
        match bytes {
            Some(bytes) => self.post(index, Packet::Moved(mr, bytes)),
            None => {
                self.post(index, Packet::Refused(mr));
                self.break_port(index);
            }
        }
    }
}
