// SPDX-License-Identifier: GPL-2.0

//! What ties a queue to its session and its node, and who is told of a lane's start and end.

use super::Node;
use crate::{
    events::{EventKind, EventPort},
    msg::{
        policy::Pass,
        queue::{Ending, Owner},
        session::Session,
        transport::Ends,
    },
    os::{log::warn_limited, time::now_ms, trace_msg as trace, work::Kick},
    proto::msg::{
        hello::Identity,
        lane::QueueId,
        queue::{Cursor, Stop},
        Error as Failure, Violation,
    },
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// One for each queue, from its start to its end. A lane's first queue speaks for the lane.
pub(super) struct Attachment {
    pub(super) node: Arc<Node>,
    pub(super) session: Arc<Session>,
    pub(super) id: QueueId,
    pub(super) peer: Identity,
    pub(super) pass: Pass,
}

impl Attachment {
    pub(super) fn report_start(&self, ends: &Ends, has_mrs: bool) {
        if self.id.number != 0 {
            return;
        }
        if !has_mrs {
            self.node.account.inc(stats::LANES_WITHOUT_MRS);
            warn_limited!(
                "{} cannot register memory, so its lanes carry no large bulk data or regions\n",
                ends.name.as_cstr()
            );
        }
        self.node.account.inc(stats::LANES_STARTED);
        trace::lane(self.session.serial, self.peer.node, c"up", Ok(()));
        self.publish(ends, EventKind::LaneUp, None);
    }

    fn report_end(&self, ends: &Ends, why: Stop, has_others: bool) {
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
        let error = why.error().map(Error::from);
        if let Stop::Silent | Stop::Mute | Stop::Dropped | Stop::Failed(Failure::TimedOut) = why {
            self.node.path_failed(ends);
        }
        self.node
            .account
            .add(stats::LANES_LOST, error.is_some().into());
        self.node
            .account
            .add(stats::FAILOVERS, (error.is_some() && has_others).into());
        trace::lane(
            self.session.serial,
            self.peer.node,
            event,
            error.map_or(Ok(()), Err),
        );
        self.publish(ends, EventKind::LaneDown, error);
    }

    fn publish(&self, ends: &Ends, kind: EventKind, error: Option<Error>) {
        let mut event = self
            .node
            .event(kind, self.peer, ends.pair.peer.address, error);
        let view = self.node.shared.paths.view();
        event.port = Some(EventPort {
            device: view
                .port_at(ends.device, ends.port)
                .map_or(ends.name, |it| it.device.name()),
            number: ends.port,
        });
        self.node.publish(event);
    }
}

impl Owner for Attachment {
    fn receive(&self, frame: &[u8], cursor: &mut Cursor) -> Result<(), Violation> {
        self.session
            .with(|machine| machine.receive(self.id, frame, cursor))
    }

    fn poll(&self) {
        self.session.with(|machine| machine.poll_queue(self.id));
    }

    fn check_admission(&self, ends: &Ends) -> Result<(), Ending> {
        if self.id.number == 0 && self.node.may_use(&ends.local()) == Ok(false) {
            self.session
                .with(|machine| machine.drain(self.id.lane.into()));
        }
        let policy = self.node.shared.policy.lock();
        match policy.check(&self.pass) {
            _ if self.id.number != 0 => Ok(()),
            Err(_) if policy.may_prove_again(&self.pass) => Err(Ending::Stopped(Stop::Asked)),
            checked => checked.map_err(|why| Ending::Down(why.into())),
        }
    }

    fn stop(&self, why: Stop, broken_rule: Option<Violation>, ends: &Ends) {
        if let Some(Violation(rule)) = broken_rule {
            self.node.account.inc(stats::PROTOCOL_ERRORS);
            warn_limited!("peer {:016x} lost its lane: {}\n", self.peer.node, rule);
        }
        let (why, others) = self.session.with(|machine| {
            // The frames that came last count, and may have been the queue's first.
            machine.poll_queue(self.id);
            (machine.stop_queue(self.id, why), machine.status().lanes_up)
        });
        if self.id.number == 0 {
            self.report_end(ends, why, others > 0);
        }
    }

    fn down(&self) {
        self.session
            .with(|machine| machine.queue_down(self.id, now_ms()));
        self.session.kick();
    }
}
