// SPDX-License-Identifier: GPL-2.0

//! A connected lane: it moves frames and bulk data between its session and its queue pair.

use super::{
    link::Link,
    wire::{self, Completion, Event, Fault, Frame, Span, WindowId, Wire},
    Session,
};
use crate::{
    os::{log::warn_limited, time::now_ms, trace_msg as trace},
    proto::msg::{
        dma::{Access, Command, Done, Extent, WINDOWS},
        session::{LaneId, Standing, Stop, Window},
        Violation,
    },
    rdma::ClientMemory,
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// Completions, or commands, after which other work gets its turn on this CPU.
const BUDGET: usize = 32;

/// Why a lane ends.
pub(super) enum Ending {
    Stopped(Stop),
    Violation(Violation),
    Fault(Fault),
    Down(Error),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Down(error)
    }
}

/// A window of the queue pair, and how the command that it is busy with will end.
#[derive(Clone, Copy)]
struct Slot {
    id: WindowId,
    ends: Done,
}

pub(super) struct Lane {
    session: Arc<Session>,
    id: LaneId,
    /// The peer's node ID.
    peer: u64,
    /// What arrived before the lane could start.
    first: Option<Frame>,
    wire: Wire,
    /// By the place of their channel. They are made on first use, and serve its successors too.
    windows: KVec<[Option<Slot>; WINDOWS]>,
}

fn token_of(window: Window) -> u32 {
    (u32::from(window.place) << u8::BITS) | u32::from(window.index)
}

fn window_of(token: u32) -> Window {
    Window {
        place: (token >> u8::BITS) as u16,
        index: token as u8,
    }
}

impl Lane {
    pub(super) fn new(
        session: Arc<Session>,
        id: LaneId,
        peer: u64,
        wire: Wire,
        first: Option<Frame>,
    ) -> Self {
        Self {
            session,
            id,
            peer,
            first,
            wire,
            windows: KVec::new(),
        }
    }

    /// Does what there is to do, within a budget. Returns whether it must run again by itself.
    pub(super) fn run(&mut self) -> Result<bool, Ending> {
        match self.session.drive(|machine| machine.standing(self.id)) {
            Standing::Stop(why) => return Err(Ending::Stopped(why)),
            Standing::Wait => return self.check_connection().map(|()| false),
            Standing::Start { replayed } => {
                stats::LANES_STARTED.inc();
                stats::BYTES_REPLAYED.add(replayed);
                trace::lane(self.session.serial, self.peer, c"up", Ok(()));
                if let Some(frame) = self.first.take() {
                    self.receive(frame)?;
                }
            }
            Standing::Run => {}
        }
        // What the peer sent before it disconnected counts.
        let more_completions = self.complete()?;
        self.check_connection()?;
        let more_commands = self.command()?;
        self.transmit()?;
        self.wire.flush()?;
        Ok(more_completions || more_commands || self.wire.arm())
    }

    fn check_connection(&mut self) -> Result<(), Ending> {
        loop {
            match self.wire.event() {
                None => return Ok(()),
                Some(Event::Established(_)) => {}
                Some(Event::Rejected(_)) => return Err(ECONNRESET.into()),
                Some(Event::Down(error)) => return Err(error.into()),
            }
        }
    }

    /// Takes completions. Returns whether there may be more.
    fn complete(&mut self) -> Result<bool, Ending> {
        for _ in 0..BUDGET {
            match self.wire.poll().map_err(Ending::Fault)? {
                None => return Ok(false),
                Some(Completion::Received(frame)) => self.receive(frame)?,
                Some(Completion::Sent) if !self.wire.all_sent() => {}
                Some(Completion::Sent) => self.session.drive(|machine| machine.confirmed()),
                Some(Completion::Window { token }) => {
                    let window = window_of(token);
                    let done = self.slot(window)?.ends;
                    if let Done::Moved(len) = done {
                        stats::BULK_BYTES.add(len.into());
                    }
                    self.session.drive(|it| it.command_done(window, done));
                }
            }
        }
        Ok(true)
    }

    fn receive(&mut self, frame: Frame) -> Result<(), Ending> {
        stats::FRAMES_RECEIVED.inc();
        trace::frame(self.session.serial, false, frame.len());
        let checked = self.session.drive(|machine| machine.receive(&frame));
        checked.map_err(Ending::Violation)?;
        Ok(self.wire.repost(frame)?)
    }

    /// Sends frames until the session has none, or credits or buffers run out.
    fn transmit(&mut self) -> Result {
        while let Some(buffer) = self.wire.send_buffer() {
            let Some(frame) = self.session.drive(|machine| machine.transmit(buffer)) else {
                break;
            };
            stats::FRAMES_SENT.inc();
            trace::frame(self.session.serial, true, frame.len);
            self.wire.send(frame.len, frame.confirm)?;
        }
        Ok(())
    }

    /// Starts work on windows. Returns whether there may be more.
    fn command(&mut self) -> Result<bool> {
        for _ in 0..BUDGET {
            if !self.wire.has_room() {
                return Ok(false);
            }
            let Some((window, command)) = self.session.drive(|machine| machine.command()) else {
                return Ok(false);
            };
            let must_succeed = matches!(command, Command::Reclaim);
            let done = match self.start(window, command) {
                Ok(None) => continue,
                Ok(Some(done)) => done,
                // The device may still reach the memory, until the queue pair is destroyed.
                Err(error) if must_succeed || self.wire.is_faulted() => return Err(error),
                Err(error) if error == EINVAL => Done::Refused,
                Err(_) => Done::Postponed,
            };
            self.session.drive(|it| it.command_done(window, done));
        }
        Ok(true)
    }

    /// Finds or makes a window.
    fn slot(&mut self, window: Window) -> Result<&mut Slot> {
        let place = usize::from(window.place);
        if place >= self.windows.len() {
            self.windows
                .resize(place + 1, [None; WINDOWS], GFP_KERNEL)?;
        }
        match &mut self.windows[place][usize::from(window.index)] {
            Some(slot) => Ok(slot),
            vacant => Ok(vacant.insert(Slot {
                // A device that is out of regions may have some later, whatever its errno.
                id: self.wire.add_window().map_err(|_| ENOMEM)?,
                ends: Done::Reclaimed,
            })),
        }
    }

    /// Returns how the command ended, unless a completion will tell.
    fn start(&mut self, window: Window, command: Command<ClientMemory>) -> Result<Option<Done>> {
        let (id, token) = (self.slot(window)?.id, token_of(window));
        let ends = match command {
            Command::Reserve => {
                for index in 0..WINDOWS as u8 {
                    self.slot(Window { index, ..window })?;
                }
                return Ok(Some(Done::Reserved));
            }
            Command::Lend {
                memory,
                offset,
                len,
                access,
            } => {
                let span = Span {
                    memory,
                    offset,
                    len,
                };
                let wire::Extent { addr, rkey, len } = self.wire.lend(id, span, rights(access))?;
                return Ok(Some(Done::Lent(Extent { addr, rkey, len })));
            }
            Command::Reclaim => self.wire.reclaim(id, token).map(|()| Done::Reclaimed)?,
            Command::Move {
                memory,
                offset,
                remote: Extent { addr, rkey, len },
                access,
            } => {
                let span = Span {
                    memory,
                    offset,
                    len,
                };
                let remote = wire::Extent { addr, rkey, len };
                Done::Moved(match access {
                    Access::WRITE => self.wire.write(id, span, remote, token)?,
                    _ => self.wire.read(id, span, remote, token)?,
                })
            }
        };
        self.slot(window)?.ends = ends;
        Ok(None)
    }

    /// Destroys the queue pair, and only then tells the session.
    pub(super) fn destroy(mut self, link: &Arc<Link>, ending: Ending) {
        let refused = match &ending {
            Ending::Fault(fault) => fault.refused,
            // The disconnect may have overtaken the completion that explains it.
            _ => self.late_fault().and_then(|fault| fault.refused),
        };
        self.report(&ending);
        drop((self.first, self.wire));
        self.session.remove_link(link, false, |machine| {
            if let Some(token) = refused {
                machine.command_done(window_of(token), Done::Refused);
            }
            machine.lane_down(self.id, now_ms());
        });
    }

    fn late_fault(&mut self) -> Option<Fault> {
        core::iter::from_fn(|| self.wire.poll().transpose()).find_map(Result::err)
    }

    fn report(&self, ending: &Ending) {
        let (event, result) = match *ending {
            Ending::Stopped(Stop::Replaced) => (c"replaced", Ok(())),
            Ending::Stopped(Stop::Idle) => (c"idle", Ok(())),
            Ending::Stopped(Stop::Asked) => (c"stopped", Ok(())),
            Ending::Stopped(Stop::Silent) => (c"silent", Err(ETIMEDOUT)),
            Ending::Stopped(Stop::Overdue) => (c"memory overdue", Err(EBUSY)),
            Ending::Violation(Violation(rule)) => {
                stats::PROTOCOL_ERRORS.inc();
                warn_limited!("peer {:016x} lost its lane: {}\n", self.peer, rule);
                (c"protocol error", Err(EPROTO))
            }
            Ending::Fault(Fault { error, .. }) | Ending::Down(error) => (c"down", Err(error)),
        };
        if result == Err(ETIMEDOUT) {
            self.wire.path_failed();
        }
        stats::LANES_LOST.add(result.is_err().into());
        trace::lane(self.session.serial, self.peer, event, result);
    }
}

fn rights(access: Access) -> wire::Access {
    match access {
        Access::READ => wire::Access::Read,
        Access::WRITE => wire::Access::Write,
        _ => wire::Access::ReadWrite,
    }
}
