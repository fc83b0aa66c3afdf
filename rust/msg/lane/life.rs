// SPDX-License-Identifier: GPL-2.0

//! How a lane starts and ends, and who is told.

use super::{windows::window_of, Lane};
use crate::{
    msg::{
        host::failure,
        session::Machine,
        wire::{DeadQueuePair, Ends, Event, Fault},
    },
    os::{log::warn_limited, task::NoIo, trace_msg as trace},
    path::{EventKind, Origin},
    proto::msg::{
        dma::Done,
        session::{Standing, Stop},
        Error as Failure, Violation,
    },
    stats,
};
use kernel::prelude::*;

/// Why a lane ends.
pub(in crate::msg) enum Ending {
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

impl Lane {
    #[cold]
    pub(super) fn begin(&mut self) -> Result<(), Ending> {
        match self.drive(Machine::standing) {
            Standing::Stop(why) => return Err(Ending::Stopped(why)),
            Standing::Start | Standing::Run => self.has_started = true,
        }
        stats::LANES_STARTED.inc();
        trace::lane(self.session.serial, self.peer.node, c"up", Ok(()));
        self.publish(&self.wire.ends, EventKind::LaneUp, None);
        if let Some(frame) = self.first.take() {
            self.receive(frame)?;
        }
        Ok(())
    }

    #[cold]
    pub(super) fn check_connection(&mut self) -> Result<(), Ending> {
        let _no_io = NoIo::enter();
        let policy = self.session.node.shared.policy.lock();
        match policy.check(&self.pass) {
            Err(_) if policy.may_prove_again(&self.pass) => {
                return Err(Ending::Stopped(Stop::Asked));
            }
            checked => checked.map_err(Error::from)?,
        }
        drop(policy);
        loop {
            match self.wire.event() {
                None => return Ok(()),
                Some(Event::Established(_)) => {}
                Some(Event::Rejected(_)) => return Err(ECONNRESET.into()),
                Some(Event::Down(error)) => return Err(error.into()),
            }
        }
    }

    /// Destroys the queue pair, and only then lets the session use what the lane had borrowed.
    #[cold]
    pub(in crate::msg) fn destroy(mut self, ending: Ending) -> DeadQueuePair {
        let why = match ending {
            Ending::Stopped(why) => why,
            Ending::Violation(Violation(rule)) => {
                stats::PROTOCOL_ERRORS.inc();
                warn_limited!("peer {:016x} lost its lane: {}\n", self.peer.node, rule);
                Stop::Failed(Failure::Protocol)
            }
            Ending::Fault(Fault { error, .. }) | Ending::Down(error) => {
                Stop::Failed(failure(error))
            }
        };
        let (why, others) = self.drive(|it, id| (it.stop_lane(id, why), it.status().lanes_up));
        let refused = match &ending {
            Ending::Fault(fault) => fault.refused,
            // The disconnect may have overtaken the completion that explains it.
            _ => self.late_fault().and_then(|fault| fault.refused),
        };
        self.report(why, others > 0);
        drop(self.first);
        let remains = self.wire.kill();
        self.session.lane_down(self.id, |machine| {
            if let Some(token) = refused {
                machine.command_done(self.id, window_of(token), Done::Refused);
            }
        });
        remains
    }

    fn late_fault(&mut self) -> Option<Fault> {
        core::iter::from_fn(|| self.wire.poll().transpose()).find_map(Result::err)
    }

    fn report(&self, why: Stop, has_others: bool) {
        let event = match why {
            Stop::Replaced => c"replaced",
            Stop::Silent => c"silent",
            Stop::Mute => c"mute",
            Stop::Overdue => c"memory overdue",
            Stop::Dropped => c"dropped by the peer",
            Stop::Parted => c"parted",
            Stop::Disabled => c"disabled",
            Stop::Asked => c"stopped",
            Stop::Failed(Failure::Protocol) => c"protocol error",
            Stop::Failed(_) => c"down",
        };
        let (node, error) = (&self.session.node, why.error().map(Error::from));
        if let Stop::Silent | Stop::Mute | Stop::Dropped | Stop::Failed(Failure::TimedOut) = why {
            node.path_failed(&self.wire.ends);
        }
        stats::LANES_LOST.add(error.is_some().into());
        stats::FAILOVERS.add((error.is_some() && has_others).into());
        trace::lane(
            self.session.serial,
            self.peer.node,
            event,
            error.map_or(Ok(()), Err),
        );
        if self.has_started {
            self.publish(&self.wire.ends, EventKind::LaneDown, error);
        }
    }

    fn publish(&self, ends: &Ends, kind: EventKind, error: Option<Error>) {
        let node = &self.session.node;
        let mut event = node.event(kind, self.peer, ends.pair.peer.address, error);
        event.origin = Some(Origin {
            name: ends.name,
            number: ends.port,
            serial: 0,
        });
        node.publish(event);
    }
}
