// SPDX-License-Identifier: GPL-2.0

//! The host's work for one connection: its handshake, then its frames and device commands.

use std::mem::replace;

use ferry_proto::proto::msg::dma::{Access, Command, Done, Extent};
use ferry_proto::proto::msg::hello::Terms;
use ferry_proto::proto::msg::session::{Handshake, Session, Standing, Stop, Window};

use crate::fabric::{key_of, Completion, Mapped, Packet, Port, PortState};
use crate::host::{Buffer, SharedChannel};
use crate::schedule::Weather;
use crate::world::{Task, World};

const HANDSHAKE_MS: u64 = 2000;

impl World {
    pub fn wake_lane(&mut self, port: usize) {
        if !replace(&mut self.ports[port].woken, true) {
            self.soon(Task::Lane(port));
        }
    }

    pub fn dial(&mut self, peer: usize) {
        let (from, to) = (self.peers[peer].node, self.peers[peer].remote);
        let port = self.ports.len();
        self.ports
            .push(Port::new(from, Some(peer), self.nodes[from].hello.credits));
        self.ports
            .push(Port::new(to, None, self.nodes[to].hello.credits));
        self.post(port, Packet::Hello(self.nodes[from].hello.encode()));
        for end in [port, port + 1] {
            self.at(self.now + HANDSHAKE_MS, Task::HandshakeDeadline(end));
        }
    }

    fn greet(&mut self, port: usize, said: &[u8]) {
        let node = self.ports[port].node;
        let terms = Terms::settle(said).expect("nodes of one version");
        let dialled = port % 2 == 0;
        let peer = self.peer_for(node, terms.peer.identity);
        let mut own = self.nodes[node].hello;
        if !dialled {
            own.epoch = self.session(peer).next_epoch();
            self.post(port, Packet::Hello(own.encode()));
        }
        self.ports[port].handshake = Some(Handshake {
            own,
            terms,
            dialled,
        });
        if let Some(former) = self.ports[port].peer.replace(peer) {
            self.soon(Task::Chores(former));
        }
    }

    fn session_of(&mut self, port: usize) -> &mut Session<SharedChannel> {
        self.session(self.ports[port].peer.expect("a port that has been greeted"))
    }

    /// Takes a connection through its handshake. Returns whether it is a lane that may run.
    fn establish(&mut self, port: usize) -> bool {
        if let Some(&Completion::Hello(said)) = self.ports[port].completions.front() {
            self.ports[port].completions.pop_front();
            self.greet(port, &said);
        }
        let Port {
            handshake,
            peer,
            lane,
            state,
            ref completions,
            ..
        } = self.ports[port];
        let spoken_to = matches!(completions.front(), Some(Completion::Frame(_)));
        let lane = match (lane, handshake, peer) {
            (Some(lane), ..) => Some(lane),
            (None, Some(handshake), Some(peer)) if handshake.dialled || spoken_to => {
                self.retire_other_incarnations(peer);
                self.ports[port].lane = Some(self.session(peer).offer_lane(&handshake));
                self.wake_lanes(peer);
                self.ports[port].lane
            }
            _ => None,
        };
        match lane.map(|lane| self.session_of(port).standing(lane)) {
            Some(Standing::Run) => return true,
            Some(Standing::Start { replayed }) => {
                self.tally.count(if replayed > 0 {
                    "lanes that replayed"
                } else {
                    "lanes"
                });
                return true;
            }
            Some(Standing::Stop(why)) => {
                let expected = matches!(why, Stop::Replaced | Stop::Idle);
                assert!(
                    expected || self.weather != Weather::Calm,
                    "healthy lane stopped: {why:?}"
                );
                self.tally.count(if why == Stop::Silent {
                    "silent lanes"
                } else {
                    "stopped lanes"
                });
                self.destroy(port);
            }
            Some(Standing::Wait) | None if state == PortState::Broken => self.destroy(port),
            Some(Standing::Wait) | None => {}
        }
        false
    }

    pub fn run_lane(&mut self, port: usize) {
        self.ports[port].woken = false;
        if self.ports[port].state == PortState::Destroyed || !self.establish(port) {
            return;
        }
        for _ in 0..self.rng.u8(1..=16) {
            match self.ports[port].completions.pop_front() {
                Some(Completion::Frame(bytes)) => {
                    if let Err(violation) = self.session_of(port).receive(&bytes) {
                        self.ledger.expect(false, violation.0);
                        self.tally.count("violations");
                        return self.destroy(port);
                    }
                    self.ports[port].receives_posted += 1;
                }
                Some(Completion::Confirmed) => self.session_of(port).confirmed(),
                Some(Completion::Done(window, done)) => {
                    self.ports[port].windows.remove(&key_of(window));
                    self.session_of(port).command_done(window, done);
                }
                Some(Completion::Hello(_) | Completion::Broken) => return self.destroy(port),
                None => break,
            }
        }
        while let Some((window, command)) = self.session_of(port).command() {
            if let Some(done) = self.execute(port, window, command) {
                self.session_of(port).command_done(window, done);
            }
        }
        let mut buffer = [0; 4096];
        while let Some(frame) = self.session_of(port).transmit(&mut buffer) {
            let bytes = buffer[..frame.len].to_vec();
            if self.is_tracing() {
                self.trace_frame(port, &bytes);
            }
            self.post_if_working(
                port,
                Packet::Frame {
                    bytes,
                    confirm: frame.confirm,
                },
            );
        }
        if !self.ports[port].completions.is_empty() || self.session_of(port).has_lane_work() {
            self.wake_lane(port);
        }
        if self.session_of(port).has_chores() {
            self.soon(Task::Chores(
                self.ports[port].peer.expect("a lane has a session"),
            ));
        }
    }

    fn trace_frame(&self, port: usize, bytes: &[u8]) {
        let (_, mut chunks) =
            ferry_proto::proto::msg::frame::Reader::new(bytes).expect("own frame");
        while let Some(it) = chunks.chunk().expect("own frame") {
            let (node, channel, len) = (self.ports[port].node, it.channel, it.rest.len());
            self.trace(format_args!(
                "node {node} port {port}: {channel:#x} {:?} +{len}",
                it.chunk
            ));
        }
    }

    fn post_if_working(&mut self, port: usize, packet: Packet) {
        if self.ports[port].state == PortState::Working {
            self.post(port, packet);
        }
    }

    /// How much of `len` bytes one command covers.
    fn piece(&mut self, len: u32) -> u32 {
        if self.rng.bool() {
            len
        } else {
            self.rng.u32(len.div_ceil(4)..=len)
        }
    }

    /// Starts a command, and returns its result if it has ended already.
    fn execute(&mut self, port: usize, window: Window, command: Command<Buffer>) -> Option<Done> {
        if !matches!(command, Command::Reclaim) && self.mishap(60) {
            self.tally.count("failed allocations");
            return Some(Done::Postponed);
        }
        let (mapped, done) = match command {
            Command::Reserve => return Some(Done::Reserved),
            Command::Reclaim => {
                let lent = self.ports[port].windows.get_mut(&key_of(window));
                assert!(
                    lent.is_some_and(|it| it.loan.take().is_some()),
                    "reclaim of nothing"
                );
                self.complete(port, Completion::Done(window, Done::Reclaimed));
                return None;
            }
            Command::Lend {
                memory,
                offset,
                len,
                access,
            } => {
                let len = self.piece(len);
                let extent = Extent {
                    addr: self.rng.u64(..1 << 60),
                    rkey: self.rng.u32(..),
                    len,
                };
                let loan = Some((extent, access));
                (
                    Mapped {
                        memory: memory.map(offset, len),
                        loan,
                    },
                    Some(Done::Lent(extent)),
                )
            }
            Command::Move {
                memory,
                offset,
                mut remote,
                access,
            } => {
                remote.len = self.piece(remote.len);
                let mapping = memory.map(offset, remote.len);
                let packet = if access == Access::READ {
                    Packet::Read(window, remote)
                } else {
                    let end = (offset + remote.len) as usize;
                    Packet::Write(window, remote, mapping.bytes().to_vec(), (memory, end))
                };
                self.post_if_working(port, packet);
                (
                    Mapped {
                        memory: mapping,
                        loan: None,
                    },
                    None,
                )
            }
        };
        let busy = self.ports[port].windows.insert(key_of(window), mapped);
        assert!(busy.is_none(), "two uses of one window");
        done
    }

    /// Destroys a queue pair, and tells its session.
    pub fn destroy(&mut self, index: usize) {
        let port = &mut self.ports[index];
        if replace(&mut port.state, PortState::Destroyed) == PortState::Destroyed {
            return;
        }
        port.windows.clear();
        let (peer, lane, now) = (port.peer, port.lane, self.now);
        self.trace(format_args!("port {index} destroyed"));
        self.post(index, Packet::Disconnect);
        let Some(peer) = peer else { return };
        match (self.peers[peer].session.as_mut(), lane) {
            (Some(session), Some(lane)) => session.lane_down(lane, now),
            (Some(session), None) if index % 2 == 0 => session.dial_failed(now, None),
            _ => {}
        }
        self.wake_lanes(peer);
        self.soon(Task::Chores(peer));
    }
}
