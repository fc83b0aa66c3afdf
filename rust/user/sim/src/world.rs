// SPDX-License-Identifier: GPL-2.0

//! The state of a simulation, its clock, and the loop that runs its tasks.

use std::collections::BTreeMap;

use fastrand::Rng;
use ferry_proto::proto::msg::channel::{
    Channel, ChannelConfig, ChannelHandle as _, ScheduleRequest, Wakes,
};
use ferry_proto::proto::msg::Time;

use crate::client::Client;
use crate::fabric::Qp;
use crate::history::History;
use crate::host::{SharedChannel, Wake, WakeList};
use crate::node::{Node, Peer};
use crate::schedule::{Faults, Patch};

/// How often each kind of event has happened. The tests check that the schedules reach every kind.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally(pub BTreeMap<&'static str, u64>);

impl Tally {
    pub(crate) fn count(&mut self, event: &'static str) {
        *self.0.entry(event).or_default() += 1;
    }
}

/// A step that runs at a set time. Each holds the index of a QP, a peer or a client.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// The next packet reaches a QP.
    Arrive(usize),
    /// A QP's device notices that its connection is gone.
    Hangup(usize),
    /// A QP is destroyed, unless it has become a queue.
    HandshakeDeadline(usize),
    /// The host handles a QP's completions, and sends its frames.
    Qp(usize),
    /// A QP's pool gains MRs.
    GrowPool(usize),
    /// A QP's lazy chunks have waited long enough.
    FlushLazy(usize),
    /// The timer of a peer's session fires.
    SessionTimer(usize),
    /// The worker of a peer's session runs.
    Session(usize),
    /// The admin undoes a drain in a peer's session.
    Enable(usize),
    /// A QP's queue gets a channel's request to be scheduled.
    Request(usize, ScheduleRequest),
    /// A client's channel wakes its session.
    ChannelWake(usize),
    /// A client's callbacks run, in a context that may sleep.
    Callback(usize),
    /// The timer of a client's channel fires.
    ChannelTimer(usize),
    /// A client resumes its stalled channel.
    Resume(usize),
}

/// Everything in one run. Nothing is removed from its tables, so an index stays valid.
pub struct World {
    pub now: Time,
    pub rng: Rng,
    pub faults: Faults,
    pub nodes: Vec<Node>,
    pub peers: Vec<Peer>,
    /// The dialler's end of a connection has an even index, and the acceptor's end follows it. So
    /// the other end of `qp` is `qp ^ 1`.
    pub qps: Vec<Qp>,
    pub clients: Vec<Client>,
    pub history: History,
    pub wakes: WakeList,
    /// The patches that have not been applied. The last is applied next.
    pub patches: Vec<Patch>,
    /// Keeps clients and devices from stalling or failing at random.
    pub is_fault_free: bool,
    /// The settings of every channel. With `None`, each channel gets random settings.
    pub config: Option<ChannelConfig>,
    /// The number of transfers in flight that fills a send queue.
    pub transfers_max: usize,
    /// The number of MRs that a pool gains at a time.
    pub pool_growth: u32,
    pub tally: Tally,
    /// The tasks that are yet to run, by their time and then in the order of their addition.
    tasks: BTreeMap<(Time, u64), Task>,
    tasks_added: u64,
    pub is_tracing: bool,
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
            qps: Vec::new(),
            clients: Vec::new(),
            history: History::new(faults != Faults::Forgery),
            wakes: WakeList::default(),
            patches: Vec::new(),
            is_fault_free: false,
            config: None,
            transfers_max: 3,
            pool_growth: 6,
            tally: Tally::default(),
            tasks: BTreeMap::new(),
            tasks_added: 0,
            is_tracing: std::env::var_os("FERRY_SIM_TRACE").is_some(),
        }
    }

    pub fn channel(&self, client: usize) -> &SharedChannel {
        &self.clients[client].channel
    }

    pub fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.is_tracing {
            println!("{:6} {line}", self.now);
        }
    }

    /// Returns true with a chance of 1 in `odds`, but never while `is_fault_free` is set.
    pub fn one_in(&mut self, odds: u32) -> bool {
        !self.is_fault_free && self.rng.u32(..odds) == 0
    }

    /// Runs a task at `time`, or at once if that has passed.
    pub fn at(&mut self, time: Time, task: Task) {
        self.tasks_added += 1;
        let key = (time.max(self.now), self.tasks_added);
        self.tasks.insert(key, task);
    }

    /// Runs a task after a scheduler's delay, which is occasionally long.
    pub fn soon(&mut self, task: Task) {
        let longest = if self.one_in(40) { 40 } else { 1 };
        let time = self.now + self.rng.u64(..=longest);
        self.at(time, task);
    }

    /// Lets time pass until `done` holds, for at most `ms`. Returns whether it held.
    pub fn run_until(&mut self, ms: Time, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + ms;
        let mut tasks_at_this_time = 0;
        loop {
            self.serve_wakes();
            let next = self.tasks.keys().next().map_or(Time::MAX, |key| key.0);
            if next > self.now {
                if done(self) {
                    return true;
                }
                self.now = next.min(end);
                if next > end {
                    return false;
                }
                tasks_at_this_time = 0;
            }
            tasks_at_this_time += 1;
            assert!(tasks_at_this_time < 100_000, "livelock");
            if let Some((_, task)) = self.tasks.pop_first() {
                self.run(task);
            }
        }
    }

    fn serve_wakes(&mut self) {
        while !self.wakes.borrow().is_empty() {
            for wake in self.wakes.take() {
                match wake {
                    Wake::Channel(client, wakes) => self.wake_for(client, wakes),
                    Wake::Request(qp, request) => self.soon(Task::Request(qp, request)),
                    Wake::Qp(qp) => self.wake_qp(qp),
                }
            }
        }
    }

    fn wake_for(&mut self, client: usize, wakes: Wakes) {
        if wakes.client {
            self.soon(Task::Callback(client));
        }
        if wakes.session && !std::mem::replace(&mut self.clients[client].is_wake_due, true) {
            self.soon(Task::ChannelWake(client));
        }
        if wakes.revokers {
            self.finish_revoking(client);
        }
        if wakes.retransmitted > 0 {
            self.tally.count("retransmissions");
        }
        let time = self.channel(client).peek(Channel::deadline);
        if wakes.timer && time != self.clients[client].timer {
            self.clients[client].timer = time;
            self.at(time, Task::ChannelTimer(client));
        }
    }

    /// The node whose CPU a task needs. A device keeps working while its node is paused.
    fn cpu_for(&self, task: Task) -> Option<usize> {
        match task {
            Task::Arrive(_) | Task::Hangup(_) => None,
            Task::HandshakeDeadline(qp)
            | Task::Qp(qp)
            | Task::GrowPool(qp)
            | Task::FlushLazy(qp)
            | Task::Request(qp, _) => Some(self.qps[qp].node),
            Task::SessionTimer(peer) | Task::Session(peer) | Task::Enable(peer) => {
                Some(self.peers[peer].node)
            }
            Task::Callback(client)
            | Task::ChannelTimer(client)
            | Task::Resume(client)
            | Task::ChannelWake(client) => Some(self.clients[client].node),
        }
    }

    fn run(&mut self, task: Task) {
        let now = self.now;
        let node = self.cpu_for(task);
        let paused_until = node.map_or(0, |node| self.nodes[node].paused_until);
        if paused_until > now {
            return self.at(paused_until, task);
        }
        match task {
            Task::Arrive(qp) => self.arrive(qp),
            Task::Hangup(qp) => self.break_qp(qp),
            Task::HandshakeDeadline(qp) if self.qps[qp].queue.is_none() => self.destroy(qp),
            Task::HandshakeDeadline(_) => {}
            Task::Qp(qp) => self.run_qp(qp),
            Task::GrowPool(qp) => self.grow_pool(qp),
            Task::FlushLazy(qp) => self.flush_lazy(qp),
            Task::SessionTimer(peer) if self.peers[peer].due > now => {}
            Task::SessionTimer(peer) => {
                self.peers[peer].due = Time::MAX;
                self.run_session(peer);
            }
            Task::Enable(peer) => self.drain_lanes(peer, false),
            Task::Session(peer) => self.run_session(peer),
            Task::Request(qp, request) => self.handle_schedule_request(qp, request),
            Task::ChannelWake(client) => self.handle_channel_wake(client),
            Task::Callback(client) => self.call_back(client),
            Task::ChannelTimer(client) if self.clients[client].timer <= now => {
                self.clients[client].timer = Time::MAX;
                self.channel(client).update(|channel| channel.expire(now));
            }
            Task::ChannelTimer(_) => {}
            Task::Resume(client) => self.channel(client).update(Channel::resume),
        }
    }
}
