// SPDX-License-Identifier: GPL-2.0

//! Reliable connections, and the devices at their ends.
//!
//! A connection keeps order and loses nothing until it is cut, but connections overtake each
//! other. What has left a port still arrives after that port is destroyed.

use std::collections::{BTreeMap, VecDeque};

use ferry_proto::proto::msg::dma::{Access, Done, Extent};
use ferry_proto::proto::msg::hello::HELLO_SIZE;
use ferry_proto::proto::msg::session::{Dial, Handshake, LaneId, Window};
use ferry_proto::proto::msg::Time;

use crate::host::{Buffer, Mapping};
use crate::schedule::Weather;
use crate::world::{Task, World};

pub enum Packet {
    Hello([u8; HELLO_SIZE]),
    Frame {
        bytes: Vec<u8>,
        confirm: bool,
    },
    Read(Window, Extent),
    /// With the memory that it came from, and how much of that it completes.
    Write(Window, Extent, Vec<u8>, (Buffer, usize)),
    /// The answer to a read, or with no bytes to a write.
    Moved(Window, Vec<u8>),
    Refused(Window),
    Confirmed,
    Disconnect,
}

/// What a device has for its CPU.
pub enum Completion {
    Hello([u8; HELLO_SIZE]),
    Frame(Vec<u8>),
    Confirmed,
    Done(Window, Done),
    Broken,
}

/// What a window holds.
pub struct Mapped {
    pub memory: Mapping,
    /// If it is lent, where and for what.
    pub loan: Option<(Extent, Access)>,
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
    pub dial: Option<(usize, Dial)>,
    pub handshake: Option<Handshake>,
    pub lane: Option<LaneId>,
    pub state: PortState,
    /// Nothing more arrives.
    pub deaf: bool,
    pub woken: bool,
    /// Its CPU is busy with something else until then, although its device works.
    pub neglected_until: Time,
    pub receives_posted: u16,
    /// Frames whose sends have yet to be confirmed.
    pub unconfirmed: u32,
    pub completions: VecDeque<Completion>,
    pub windows: BTreeMap<(u16, u8), Mapped>,
    incoming: VecDeque<Packet>,
    last_arrival: Time,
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

    /// Calls `f` on lent memory, if the device allows the access.
    fn access<R>(&self, at: Extent, wanted: Access, f: impl FnOnce(&mut [u8]) -> R) -> Option<R> {
        let (memory, (extent, access)) = self.windows.values().find_map(|window| {
            Some((
                &window.memory,
                window.loan.filter(|loan| loan.0.rkey == at.rkey)?,
            ))
        })?;
        let start = usize::try_from(at.addr.checked_sub(extent.addr)?).ok()?;
        let mut bytes = memory.bytes();
        let range = bytes.get_mut(start..)?.get_mut(..at.len as usize)?;
        access.allows(wanted).then(|| f(range))
    }
}

pub fn key_of(window: Window) -> (u16, u8) {
    (window.place, window.index)
}

impl World {
    /// Sends a packet from a port to its other end. A frame holds the wire for a millisecond.
    pub fn post(&mut self, from: usize, packet: Packet) {
        let delay = if self.mishap(150) {
            self.rng.u64(..150)
        } else {
            self.rng.u64(..=1)
        };
        let to = &mut self.ports[from ^ 1];
        let occupies = Time::from(matches!(packet, Packet::Frame { .. }));
        to.last_arrival = (to.last_arrival + occupies).max(self.now + delay);
        to.incoming.push_back(packet);
        let time = to.last_arrival;
        self.at(time, Task::Arrive(from ^ 1));
    }

    pub fn complete(&mut self, port: usize, completion: Completion) {
        self.ports[port].completions.push_back(completion);
        self.wake_lane(port);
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
        if self.weather == Weather::Cuts && self.mishap(20) {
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
            Packet::Frame { bytes, confirm } => self.receive_frame(index, bytes, confirm),
            Packet::Read(window, at) => {
                let bytes = port.access(at, Access::READ, |bytes| bytes.to_vec());
                self.answer_access(index, window, bytes);
            }
            Packet::Write(window, at, bytes, (source, end)) => {
                let written = port.access(at, Access::WRITE, |to| to.copy_from_slice(&bytes));
                // Only a peer that is lost can fail to confirm that the old lane is dead.
                let is_late = written.is_some() && source.is_released();
                self.ledger.expect(
                    !is_late || self.weather == Weather::Outages,
                    "a write landed after it had completed",
                );
                written.inspect(|()| source.land(end));
                self.answer_access(index, window, written.map(|()| Vec::new()));
            }
            Packet::Moved(window, bytes) => {
                let mut memory = port.windows[&key_of(window)].memory.bytes();
                memory[..bytes.len()].copy_from_slice(&bytes);
                let len = memory.len() as u32;
                drop(memory);
                self.complete(index, Completion::Done(window, Done::Moved(len)));
            }
            Packet::Refused(window) => {
                self.complete(index, Completion::Done(window, Done::Refused));
                self.break_port(index);
            }
            Packet::Confirmed => self.complete(index, Completion::Confirmed),
            Packet::Disconnect => self.break_port(index),
        }
    }

    fn receive_frame(&mut self, index: usize, mut bytes: Vec<u8>, confirm: bool) {
        let Some(left) = self.ports[index].receives_posted.checked_sub(1) else {
            self.ledger.expect(false, "a frame found no receive posted");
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
        self.complete(index, Completion::Frame(bytes));
        if confirm {
            self.post(index, Packet::Confirmed);
        }
    }

    fn answer_access(&mut self, index: usize, window: Window, bytes: Option<Vec<u8>>) {
        self.ledger
            .expect(bytes.is_some(), "a device had to refuse an access");
        match bytes {
            Some(bytes) => self.post(index, Packet::Moved(window, bytes)),
            None => {
                self.post(index, Packet::Refused(window));
                self.break_port(index);
            }
        }
    }
}
