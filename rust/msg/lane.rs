// SPDX-License-Identifier: GPL-2.0

//! A connected lane: it moves frames and bulk data between its session and its queue pair.

mod life;
mod polling;
mod windows;

pub(super) use self::life::Ending;
use self::windows::Slot;
use super::{
    link::Link,
    policy::Pass,
    session::Machine,
    wire::{Completion, Frame, Wire},
    Session,
};
use crate::{
    os::trace_msg as trace,
    proto::msg::{
        dma::WINDOWS,
        hello::Identity,
        polling::Poller,
        session::{LaneId, Standing, Wanted},
    },
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc},
};

/// Completions, or frames and commands, after which other work gets its turn on this CPU.
const BUDGET: usize = 32;

pub(super) struct Lane {
    session: Arc<Session>,
    id: LaneId,
    peer: Identity,
    pass: Pass,
    has_started: bool,
    /// What arrived before the lane could start.
    first: Option<Frame>,
    wire: Wire,
    poller: Poller,
    /// By the place of their channel. They are made on first use, and serve its successors too.
    windows: KVec<[Option<Slot>; WINDOWS]>,
}

impl Lane {
    pub(super) fn new(
        session: Arc<Session>,
        id: LaneId,
        peer: Identity,
        pass: Pass,
        wire: Wire,
        first: Option<Frame>,
    ) -> Self {
        if !wire.is_coherent() {
            session.is_coherent.store(false, Relaxed);
        }
        Self {
            session,
            id,
            peer,
            pass,
            has_started: false,
            first,
            wire,
            poller: Poller::default(),
            windows: KVec::new(),
        }
    }

    #[inline(always)]
    fn drive<R>(&self, f: impl FnOnce(&mut Machine, LaneId) -> R) -> R {
        self.session.drive(self.id, |machine| f(machine, self.id))
    }

    /// Does what there is to do, within a budget. Returns whether there may be more.
    #[inline(always)]
    fn work(&mut self, link: &Link) -> Result<bool, Ending> {
        // What the peer sent before it disconnected counts.
        let more_completions = self.complete()?;
        if link.take_news() {
            self.check_connection()?;
        }
        if link.wanted().has(Wanted::STANDING) {
            self.check_standing(more_completions)?;
        }
        let more_to_send = self.serve(link)?;
        self.wire.flush()?;
        Ok(more_completions || more_to_send || link.wanted().has(Wanted::STANDING))
    }

    #[cold]
    fn check_standing(&mut self, more_completions: bool) -> Result<(), Ending> {
        let standing = self.drive(|machine, id| {
            if !more_completions {
                machine.drained(id);
            }
            machine.standing(id)
        });
        match standing {
            Standing::Stop(why) => Err(Ending::Stopped(why)),
            _ => Ok(()),
        }
    }

    /// Takes completions. Returns whether there may be more.
    #[inline(always)]
    fn complete(&mut self) -> Result<bool, Ending> {
        for _ in 0..BUDGET {
            let Some(completion) = self.wire.poll().map_err(Ending::Fault)? else {
                return Ok(false);
            };
            self.note_completion();
            match completion {
                Completion::Received(frame) => self.receive(frame)?,
                Completion::Sent => self.drive(|it, id| it.sent(id, self.wire.all_sent())),
                Completion::Window { token } => self.command_done(token)?,
            }
            // Arming or the next poll finds any that have come since.
            if self.wire.seems_drained() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    #[inline(always)]
    fn receive(&mut self, frame: Frame) -> Result<(), Ending> {
        stats::FRAMES_RECEIVED.inc();
        trace::frame(self.session.serial, false, frame.len());
        let checked = self.drive(|machine, id| machine.receive(id, &frame));
        checked.map_err(Ending::Violation)?;
        Ok(self.wire.repost(frame)?)
    }

    /// Starts the session's commands and frames, for as long as the send queue takes them. Returns
    /// whether there may be more.
    #[inline(always)]
    fn serve(&mut self, link: &Link) -> Result<bool> {
        for _ in 0..BUDGET {
            let wanted = link.wanted();
            if wanted.has(Wanted::COMMAND) && self.wire.has_room() {
                self.command()?;
                continue;
            }
            let buffer = wanted.has(Wanted::FRAME).then(|| self.wire.send_buffer());
            let Some(buffer) = buffer.flatten() else {
                return Ok(false);
            };
            if let Some(frame) = self
                .session
                .drive(self.id, |it| it.transmit(self.id, buffer))
            {
                stats::FRAMES_SENT.inc();
                trace::frame(self.session.serial, true, frame.len);
                self.wire.send(frame.len, frame.confirm)?;
            }
        }
        Ok(true)
    }
}
