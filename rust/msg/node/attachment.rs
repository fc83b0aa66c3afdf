// SPDX-License-Identifier: GPL-2.0

//! What ties a queue to its session and its node, and who is told of a lane's start and end.

use super::Node;
use crate::{
    events::{EventKind, EventPort},
    msg::{
        connection::ConnectionEnds,
        policy::PeerProofs,
        queue::{EndReason, QueueOwner},
        session::Session,
    },
    os::{log::warn_limited, time::now_ms, trace_msg as trace, work::Kick},
    proto::msg::{
        hello::Identity,
        lane::QueueId,
        queue::{FrameCursor, StopReason},
        Error as ProtoError, Violation,
    },
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// One for each queue, from its start to its end. A lane's first queue speaks for the lane.
pub(super) struct QueueAttachment {
    pub(super) node: Arc<Node>,
    pub(super) session: Arc<Session>,
    pub(super) id: QueueId,
    pub(super) peer: Identity,
    pub(super) proofs: PeerProofs,
}

impl QueueAttachment {
    pub(super) fn report_start(&self, ends: &ConnectionEnds, has_mrs: bool) {
        if self.id.number != 0 {
            return;
        }
        if !has_mrs {
            self.node.account.inc(stats::LANES_WITHOUT_MRS);
            warn_limited!(
                "{} cannot register memory, so its lanes carry no large bulk data or regions\n",
                ends.device_name.as_cstr()
            );
        }
        self.node.account.inc(stats::LANES_STARTED);
        trace::lane(self.session.serial, self.peer.node, c"up", Ok(()));
        self.publish(ends, EventKind::LaneUp, None);
    }

    fn report_end(&self, ends: &ConnectionEnds, why: StopReason, has_others: bool) {
        let event = match why {
            StopReason::Replaced => c"replaced",
            StopReason::Silent => c"silent",
            StopReason::Unresponsive => c"mute",
            StopReason::MemoryOverdue => c"memory overdue",
            StopReason::PeerDown => c"dropped by the peer",
            StopReason::Goodbye => c"parted",
            StopReason::Disabled => c"disabled",
            StopReason::Requested => c"stopped",
            StopReason::Failed(ProtoError::Protocol) => c"protocol error",
            StopReason::Failed(_) => c"down",
        };
        let error = why.error().map(Error::from);
        if let StopReason::Silent
        | StopReason::Unresponsive
        | StopReason::PeerDown
        | StopReason::Failed(ProtoError::TimedOut) = why
        {
            self.node.report_path_failure(ends);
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

    fn publish(&self, ends: &ConnectionEnds, kind: EventKind, error: Option<Error>) {
        let mut event = self
            .node
            .new_event(kind, self.peer, ends.pair.peer.address, error);
        let view = self.node.context.paths.view();
        event.port = Some(EventPort {
            device: view
                .port_at(ends.device, ends.port)
                .map_or(ends.device_name, |it| it.device.name()),
            number: ends.port,
        });
        self.node.publish(event);
    }
}

impl QueueOwner for QueueAttachment {
    fn handle_frame(&self, frame: &[u8], cursor: &mut FrameCursor) -> Result<(), Violation> {
        self.session
            .with(|proto| proto.handle_frame(self.id, frame, cursor))
    }

    fn collect_report(&self) {
        self.session.with(|proto| proto.collect_report(self.id));
    }

    fn check_admission(&self, ends: &ConnectionEnds) -> Result<(), EndReason> {
        if self.id.number == 0 && self.node.may_use_port(&ends.local()) == Ok(false) {
            self.session.with(|proto| proto.drain(self.id.lane.into()));
        }
        let policy = self.node.context.policy.lock();
        match policy.check(&self.proofs) {
            _ if self.id.number != 0 => Ok(()),
            Err(_) if policy.may_prove_again(&self.proofs) => {
                Err(EndReason::Stopped(StopReason::Requested))
            }
            checked => checked.map_err(|why| EndReason::Down(why.into())),
        }
    }

    fn on_stopped(&self, why: StopReason, broken_rule: Option<Violation>, ends: &ConnectionEnds) {
        if let Some(Violation(rule)) = broken_rule {
            self.node.account.inc(stats::PROTOCOL_ERRORS);
            warn_limited!("peer {:016x} lost its lane: {}\n", self.peer.node, rule);
        }
        let (why, others) = self.session.with(|proto| {
            // The frames that came last count, and may have been the queue's first.
            proto.collect_report(self.id);
            (proto.stop_queue(self.id, why), proto.status().lanes_up)
        });
        if self.id.number == 0 {
            self.report_end(ends, why, others > 0);
        }
    }

    fn on_destroyed(&self) {
        self.session
            .with(|proto| proto.handle_queue_down(self.id, now_ms()));
        self.session.kick();
    }
}
