// SPDX-License-Identifier: GPL-2.0

//! A lane's work on bulk data.

use super::Lane;
use crate::{
    msg::{
        session::Machine,
        wire::{self, Span, WindowId},
    },
    os::task::NoIo,
    proto::msg::{
        dma::{is_bulk, Access, Command, Done, Extent, WINDOWS},
        session::Window,
    },
    rdma::{ClientMemory, Purpose},
    stats,
};
use kernel::prelude::*;

/// A window of the queue pair, and how the command that it is busy with will end.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    id: WindowId,
    ends: Done,
}

fn token_of(window: Window) -> u32 {
    (u32::from(window.place) << u8::BITS) | u32::from(window.index)
}

pub(super) fn window_of(token: u32) -> Window {
    Window {
        place: (token >> u8::BITS) as u16,
        index: token as u8,
    }
}

impl Lane {
    /// Starts the session's next work on a window.
    #[inline(never)]
    pub(super) fn command(&mut self) -> Result {
        let Some((window, command)) = self.drive(Machine::command) else {
            return Ok(());
        };
        let must_succeed = matches!(command, Command::Reclaim);
        let done = match self.start(window, command) {
            Ok(None) => return Ok(()),
            Ok(Some(done)) => done,
            // The device may still reach the memory, until the queue pair is destroyed.
            Err(error) if must_succeed || self.wire.is_faulted() => return Err(error),
            Err(error) if error == EINVAL => Done::Refused,
            Err(_) => Done::Postponed,
        };
        self.drive(|it, id| it.command_done(id, window, done));
        Ok(())
    }

    /// The work that was started with this token has completed.
    #[inline(never)]
    pub(super) fn command_done(&mut self, token: u32) -> Result {
        let window = window_of(token);
        let done = self.slot(window)?.ends;
        if let Done::Moved(len) = done {
            stats::BULK_BYTES.add(len.into());
        }
        self.drive(|it, id| it.command_done(id, window, done));
        Ok(())
    }

    /// Finds or makes a window.
    fn slot(&mut self, window: Window) -> Result<&mut Slot> {
        let place = usize::from(window.place);
        if place >= self.windows.len() {
            let _no_io = NoIo::enter();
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
                let purpose = match is_bulk(window.index.into()) {
                    true => Purpose::Loan,
                    false => Purpose::Shared,
                };
                let wire::Extent { addr, rkey, len } =
                    self.wire.lend(id, span, rights(access), purpose)?;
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
}

fn rights(access: Access) -> wire::Access {
    match access {
        Access::READ => wire::Access::Read,
        Access::WRITE => wire::Access::Write,
        _ => wire::Access::ReadWrite,
    }
}
