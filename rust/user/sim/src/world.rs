// SPDX-License-Identifier: GPL-2.0

//! The clock, and what is to happen next.

use std::collections::BTreeMap;

use fastrand::Rng;
use ferry_proto::proto::msg::channel::{ChannelConfig, ChannelHandle as _, ScheduleRequest, Wakes};
use ferry_proto::proto::msg::Time;

use crate::client::Client;
use crate::fabric::Port;
use crate::history::History;
use crate::host::{Wake, WakeList};
use crate::node::{Node, Peer};
use crate::schedule::{Faults, Patch};

/// How often things have happened, to show that the schedules reach them.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    pub(crate) fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }
}

/// Something that runs at a time. Each holds an index into one of the world's tables.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// The next packet reaches a port.
    Arrive(usize),
    /// A port learns that its connection is gone.
    Hangup(usize),
    /// A port gives up, unless it has become a lane.
    HandshakeDeadline(usize),
    Port(usize),
    /// A port's pool gains MRs.
    Grow(usize),
    /// A port's lazy chunks have waited long enough.
    Linger(usize),
    Tick(usize),
    Session(usize),
    /// The admin undoes a drain.
    Enable(usize),
    /// A port hears what one of its channels needs.
    Request(usize, ScheduleRequest),
    /// A client's session hears what the channel needs.
    Visit(usize),
    Callback(usize),
    Expire(usize),
    Resume(usize),
}

pub struct World {
    pub now: Time,
    pub rng: Rng,
    pub faults: Faults,
    pub nodes: Vec<Node>,
    pub peers: Vec<Peer>,
    /// The two ends of a connection are neighbours, the dialler first.
    pub ports: Vec<Port>,
    pub clients: Vec<Client>,
    pub history: History,
    pub wakes: WakeList,
    /// What is yet to be done to frames, last first.
    pub patches: Vec<Patch>,
    /// Keeps clients and devices from stalling or failing at random.
    pub is_fault_free: bool,
    /// What every channel is like, if that is not left to chance.
    pub config: Option<ChannelConfig>,
    /// Transfers in flight that fill a send queue, and the MRs that a pool gains at a time.
    pub transfers_max: usize,
    pub pool_growth: u32,
    pub tally: Tally,
    agenda: BTreeMap<(Time, u64), Task>,
    planned: u64,
    trace: bool,
}

impl World {
    pub fn new(seed: u64, faults: Faults) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            now: 0,
            nodes: (0..rng.u64(2..=3))
                .map(|id| Node::new(id, &mut rng))
                .collect(),
            rng,
            faults,
            peers: Vec::new(),
            ports: Vec::new(),
            clients: Vec::new(),
            history: History::new(faults != Faults::Forgery),
            wakes: WakeList::default(),
            patches: Vec::new(),
            is_fault_free: false,
            config: None,
            transfers_max: 3,
            pool_growth: 6,
            tally: Tally::default(),
            agenda: BTreeMap::new(),
            planned: 0,
            trace: std::env::var_os("FERRY_SIM_TRACE").is_some(),
        }
    }

    pub fn is_tracing(&self) -> bool {
        self.trace
    }

    pub fn trace(&self, what: std::fmt::Arguments<'_>) {
        if self.trace {
            println!("{:6} {what}", self.now);
        }
    }

    /// True once in `odds`, unless the world is orderly.
    pub fn one_in(&mut self, odds: u32) -> bool {
        !self.is_fault_free && self.rng.u32(..odds) == 0
    }

    pub fn at(&mut self, time: Time, task: Task) {
        self.planned += 1;
        self.agenda.insert((time.max(self.now), self.planned), task);
    }

    /// Runs a task after the delay of a scheduler, which is now and then long.
    pub fn soon(&mut self, task: Task) {
        let longest = if self.one_in(40) { 40 } else { 1 };
        let time = self.now + self.rng.u64(..=longest);
        self.at(time, task);
    }

    /// Lets time pass until `done` holds, for at most `ms`. Returns whether it held.
    pub fn run_until(&mut self, ms: Time, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + ms;
        let mut at_this_time = 0;
        loop {
            self.serve_wakes();
            let next = self
                .agenda
                .first_key_value()
                .map_or(Time::MAX, |(key, _)| key.0);
            if next > self.now {
                if done(self) {
                    return true;
                }
                self.now = next.min(end);
                if next > end {
                    return false;
                }
                at_this_time = 0;
            }
            at_this_time += 1;
            assert!(at_this_time < 100_000, "livelock");
            if let Some((_, task)) = self.agenda.pop_first() {
                self.run(task);
            }
        }
    }

    fn serve_wakes(&mut self) {
        while !self.wakes.borrow().is_empty() {
            for wake in self.wakes.take() {
                match wake {
                    Wake::Channel(client, wakes) => self.wake_for(client, wakes),
                    Wake::Request(port, request) => self.soon(Task::Request(port, request)),
                    Wake::Port(port) => self.wake_port(port),
                }
            }
        }
    }

    fn wake_for(&mut self, client: usize, wakes: Wakes) {
        if wakes.client {
            self.soon(Task::Callback(client));
        }
        if wakes.session && !std::mem::replace(&mut self.clients[client].is_visit_due, true) {
            self.soon(Task::Visit(client));
        }
        if wakes.revokers {
            self.finish_revoking(client);
        }
        if wakes.retransmitted > 0 {
            self.tally.count("replays");
        }
        let time = self.clients[client].channel.peek(|it| it.deadline());
        if wakes.timer && time != self.clients[client].timer {
            self.clients[client].timer = time;
            self.at(time, Task::Expire(client));
        }
    }

    /// The node whose CPU a task needs. Its device goes on without.
    fn cpu_for(&self, task: Task) -> Option<usize> {
        match task {
            Task::Arrive(_) | Task::Hangup(_) => None,
            Task::HandshakeDeadline(port)
            | Task::Port(port)
            | Task::Grow(port)
            | Task::Linger(port)
            | Task::Request(port, _) => Some(self.ports[port].node),
            Task::Tick(peer) | Task::Session(peer) | Task::Enable(peer) => {
                Some(self.peers[peer].node)
            }
            Task::Callback(it) | Task::Expire(it) | Task::Resume(it) | Task::Visit(it) => {
                Some(self.clients[it].node)
            }
        }
    }

    fn run(&mut self, task: Task) {
        let now = self.now;
        let paused_until = self
            .cpu_for(task)
            .map_or(0, |node| self.nodes[node].paused_until);
        if paused_until > now {
            return self.at(paused_until, task);
        }
        match task {
            Task::Arrive(port) => self.arrive(port),
            Task::Hangup(port) => self.break_port(port),
            Task::HandshakeDeadline(port) if self.ports[port].queue.is_none() => self.destroy(port),
            Task::HandshakeDeadline(_) => {}
            Task::Port(port) => self.run_port(port),
            Task::Grow(port) => self.grow(port),
            Task::Linger(port) => self.end_lingering(port),
            Task::Tick(peer) if self.peers[peer].due > now => {}
            Task::Tick(peer) => {
                self.peers[peer].due = Time::MAX;
                self.run_session(peer);
            }
            Task::Enable(peer) => self.drain_lanes(peer, false),
            Task::Session(peer) => self.run_session(peer),
            Task::Request(port, request) => self.request(port, request),
            Task::Visit(client) => self.visit(client),
            Task::Callback(client) => self.call_back(client),
            Task::Expire(client) if self.clients[client].timer <= now => {
                self.clients[client].timer = Time::MAX;
                self.clients[client].channel.update(|it| it.expire(now));
            }
            Task::Expire(_) => {}
            Task::Resume(client) => self.clients[client].channel.update(|it| it.resume()),
        }
    }
}
