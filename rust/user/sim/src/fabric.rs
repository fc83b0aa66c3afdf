// SPDX-License-Identifier: GPL-2.0

//! Reliable connections, and the devices at their ends.
//!
//! A connection keeps order and loses nothing until it is cut, but connections overtake each
//! other. A packet that has left a QP still arrives after that QP is destroyed.

use std::collections::VecDeque;

use ferry_proto::proto::msg::device::{Access, MrId, RemoteRange, WorkResult};
use ferry_proto::proto::msg::handshake::Handshake;
use ferry_proto::proto::msg::hello::{Hello, HELLO_SIZE};
use ferry_proto::proto::msg::lane::QueueId;
use ferry_proto::proto::msg::queue::{FrameCursor, OutgoingFrame, SendContext};
use ferry_proto::proto::msg::session::DialKind;
use ferry_proto::proto::msg::Time;

use crate::client::Client;
use crate::device::MrPool;
use crate::host::{Buffer, SharedQueue};
use crate::schedule::Faults;
use crate::world::{Task, World};

/// What travels on a connection. An `MrId` is the MR of the end that started the transfer.
pub enum Packet {
    Hello([u8; HELLO_SIZE]),
    Frame(Vec<u8>, OutgoingFrame),
    Read(MrId, RemoteRange),
    /// The last two fields are the bytes' source, and the offset in it at which they end.
    Write(MrId, RemoteRange, Vec<u8>, Buffer, usize),
    /// The answer to a read, or with no bytes to a write.
    TransferDone(MrId, Vec<u8>),
    AccessError(MrId),
    /// The transport's acknowledgement of a frame whose sender wants a completion.
    SendDone(SendContext),
    Disconnect,
}

impl Packet {
    /// The bytes of payload.
    fn size(&self) -> u64 {
        match self {
            Self::Frame(bytes, _) | Self::Write(_, _, bytes, ..) | Self::TransferDone(_, bytes) => {
                bytes.len() as u64
            }
            _ => 0,
        }
    }
}

/// One of a node's outgoing links. A connection between adapters `a` and `b` uses link `max(a, b)`.
#[derive(Clone, Copy, Default)]
pub struct Link {
    pub latency_ms: Time,
    /// The speed of each connection. With `None`, only frames take time: a millisecond each.
    pub bytes_per_ms: Option<u64>,
    /// Bytes sent so far.
    pub carried: u64,
}

/// An entry of a QP's completion queue, or an event of its connection.
pub enum Completion {
    Hello([u8; HELLO_SIZE]),
    /// A received frame, and the rkey that it has invalidated.
    Frame(Vec<u8>, Option<u32>),
    SendDone(SendContext),
    Done(MrId, WorkResult),
    Broken,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum QpState {
    #[default]
    Working,
    /// The device does nothing more, and the CPU has yet to notice.
    Broken,
    Destroyed,
}

/// One end of a connection: a queue pair, and the host's state for it.
#[derive(Default)]
pub struct Qp {
    pub node: usize,
    /// The adapter's index in its node.
    pub adapter: usize,
    /// The peer whose session the connection is for. An acceptor learns this from the Hello.
    pub peer: Option<usize>,
    /// The peer whose session asked for this connection, and for what. Cleared as the dial ends.
    pub dial: Option<(usize, DialKind)>,
    /// The Hello that this end has sent.
    pub hello: Hello,
    pub handshake: Option<Handshake>,
    /// Set once a session has taken the connection.
    pub queue: Option<(QueueId, SharedQueue)>,
    /// A frame whose next chunk is for the session to handle.
    pub paused: Option<(Vec<u8>, FrameCursor)>,
    /// A [`Task::FlushLazy`] is waiting to run.
    pub is_flush_due: bool,
    pub state: QpState,
    /// All packets to this end are lost.
    pub is_cut_off: bool,
    /// A [`Task::Qp`] is waiting to run.
    pub woken: bool,
    /// The host does not serve the QP until this time, although the device works.
    pub neglected_until: Time,
    pub receives_posted: u16,
    pub completions: VecDeque<Completion>,
    pub pool: MrPool,
    /// The packets that are on their way to this end.
    incoming: VecDeque<Packet>,
    /// When the last of those packets arrives.
    last_arrival: Time,
    /// The microsecond until which the link towards this end is busy.
    link_busy_until_us: u64,
}

impl Qp {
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
    /// Sends a packet from a QP to the other end of its connection.
    pub fn post(&mut self, from: usize, packet: Packet) {
        let delay = if self.one_in(150) {
            self.rng.u64(..150)
        } else {
            self.rng.u64(..=1)
        };
        let adapter = self.qps[from].adapter.max(self.qps[from ^ 1].adapter);
        let link = &mut self.nodes[self.qps[from].node].links[adapter];
        link.carried += packet.size();
        let to = &mut self.qps[from ^ 1];
        let sent = match link.bytes_per_ms {
            Some(speed) => {
                let start = to.link_busy_until_us.max(1000 * self.now);
                to.link_busy_until_us = start + 1000 * packet.size() / speed;
                to.link_busy_until_us / 1000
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

    pub fn complete(&mut self, qp: usize, completion: Completion) {
        self.qps[qp].completions.push_back(completion);
        self.wake_qp(qp);
    }

    /// Puts a QP in the error state.
    pub fn break_qp(&mut self, qp: usize) {
        if self.qps[qp].state == QpState::Working {
            self.qps[qp].state = QpState::Broken;
            self.complete(qp, Completion::Broken);
        }
    }

    /// Occasionally delays the next write until after its sender's QP has broken. The write arrives
    /// just before the receiver's host serves that connection again.
    pub fn maybe_strand_write(&mut self, from: usize) {
        if self.faults == Faults::Cuts && self.one_in(20) {
            let to = &mut self.qps[from ^ 1];
            to.last_arrival = to.last_arrival.max(self.now + 200);
            to.neglected_until = to.last_arrival + 1;
            self.at(self.now + 1, Task::Hangup(from));
            self.tally.count("stranded writes");
        }
    }

    /// Cuts one or both directions of a connection. Each end may or may not be told.
    pub fn cut(&mut self, qp: usize) {
        self.qps[qp].is_cut_off = true;
        self.qps[qp ^ 1].is_cut_off |= self.rng.bool();
        for end in [qp, qp ^ 1] {
            if self.rng.u8(..4) > 0 {
                let time = self.now + self.rng.u64(..60);
                self.at(time, Task::Hangup(end));
            }
        }
    }

    /// Has a QP's device handle the next packet.
    pub fn arrive(&mut self, index: usize) {
        let isolated = |qp: &Qp| self.nodes[qp.node].isolated_until[qp.adapter] > self.now;
        let lost = isolated(&self.qps[index]) || isolated(&self.qps[index ^ 1]);
        let qp = &mut self.qps[index];
        let packet = qp.incoming.pop_front().expect("a packet");
        qp.is_cut_off |= lost;
        if qp.is_cut_off || qp.state != QpState::Working {
            return;
        }
        match packet {
            Packet::Hello(hello) => self.complete(index, Completion::Hello(hello)),
            Packet::Frame(bytes, sent) => self.receive_frame(index, bytes, sent),
            Packet::Read(mr, at) => {
                let bytes = qp.pool.access(at, Access::READ, |bytes| bytes.to_vec());
                self.answer_access(index, mr, bytes);
            }
            Packet::Write(mr, at, bytes, source, end) => {
                let copy = |to: &mut [u8]| to.copy_from_slice(&bytes);
                let written = qp.pool.access(at, Access::WRITE, copy);
                if written.is_some() {
                    // Only a peer that is lost can fail to confirm that the old lane is dead. An
                    // abort does not wait for that.
                    let is_aborted = |client: &Client| client.ending.aborted_until.is_some();
                    let is_allowed = !source.is_write_completed()
                        || self.faults == Faults::Outages
                        || self.clients.iter().any(is_aborted);
                    self.history.check(is_allowed, "a write landed late");
                    source.land(end);
                }
                self.answer_access(index, mr, written.map(|()| Vec::new()));
            }
            Packet::TransferDone(mr, bytes) => {
                let mut memory = qp.pool.bytes(mr);
                memory[..bytes.len()].copy_from_slice(&bytes);
                let len = memory.len() as u32;
                drop(memory);
                self.complete(index, Completion::Done(mr, WorkResult::Transferred(len)));
            }
            Packet::AccessError(mr) => {
                self.complete(index, Completion::Done(mr, WorkResult::AccessError));
                self.break_qp(index);
            }
            Packet::SendDone(context) => self.complete(index, Completion::SendDone(context)),
            Packet::Disconnect => self.break_qp(index),
        }
    }

    fn receive_frame(&mut self, index: usize, mut bytes: Vec<u8>, sent: OutgoingFrame) {
        let Some(left) = self.qps[index].receives_posted.checked_sub(1) else {
            self.history.check(false, "a frame found no receive posted");
            return self.break_qp(index ^ 1);
        };
        self.qps[index].receives_posted = left;
        let next_patch = self.patches.last_mut();
        if next_patch.is_some_and(|patch| patch.apply(&mut bytes)) {
            self.patches.pop();
        }
        let pool = &mut self.qps[index].pool;
        if sent.invalidate.is_some_and(|rkey| !pool.invalidate(rkey)) {
            self.history
                .check(false, "a frame invalidated a key that was not lent");
            return self.break_qp(index);
        }
        self.complete(index, Completion::Frame(bytes, sent.invalidate));
        if sent.context.needs_completion {
            self.post(index, Packet::SendDone(sent.context));
        }
    }

    /// Answers a read or a write. `None` refuses it, which breaks the QP.
    fn answer_access(&mut self, index: usize, mr: MrId, bytes: Option<Vec<u8>>) {
        self.history
            .check(bytes.is_some(), "a device had to refuse an access");
        match bytes {
            Some(bytes) => self.post(index, Packet::TransferDone(mr, bytes)),
            None => {
                self.post(index, Packet::AccessError(mr));
                self.break_qp(index);
            }
        }
    }
}
