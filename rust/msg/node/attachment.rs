// SPDX-License-Identifier: GPL-2.0

//! A queue's link to its session and its node, and the reports of a lane's start and end.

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

/// The [`QueueOwner`] of every queue. The queue's worker owns it, and calls it in process context.
///
/// Counters, traces and events are about lanes, so only a lane's first queue reports them. Any
/// queue reports a violation.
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

    fn report_end(&self, ends: &ConnectionEnds, reason: StopReason, has_other_lanes: bool) {
        let event = match reason {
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
        let error = reason.error().map(Error::from);
        // These reasons may mean that the cached path is wrong.
        if let StopReason::Silent
        | StopReason::Unresponsive
        | StopReason::PeerDown
        | StopReason::Failed(ProtoError::TimedOut) = reason
        {
            self.node.report_path_failure(ends);
        }
        if error.is_some() {
            self.node.account.inc(stats::LANES_LOST);
            self.node
                .account
                .add(stats::FAILOVERS, has_other_lanes.into());
        }
        let result = error.map_or(Ok(()), Err);
        trace::lane(self.session.serial, self.peer.node, event, result);
        self.publish(ends, EventKind::LaneDown, error);
    }

    fn publish(&self, ends: &ConnectionEnds, kind: EventKind, error: Option<Error>) {
        let address = ends.pair.peer.address;
        let mut event = self.node.new_event(kind, self.peer, address, error);
        let view = self.node.context.paths.view();
        // The device may have been renamed since the connection was made.
        let port = view.port_at(ends.device, ends.port);
        event.port = Some(EventPort {
            device: port.map_or(ends.device_name, |port| port.device.name()),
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
        // Further queues end with their lane's first queue.
        if self.id.number != 0 {
            return Ok(());
        }
        if self.node.may_use_port(&ends.local()) == Ok(false) {
            self.session.with(|proto| proto.drain(self.id.lane.into()));
        }
        let policy = self.node.context.policy.lock();
        match policy.check(&self.proofs) {
            Err(_) if policy.may_prove_again(&self.proofs) => {
                Err(EndReason::Stopped(StopReason::Requested))
            }
            result => result.map_err(|error| EndReason::Down(error.into())),
        }
    }

    fn on_stopped(&self, reason: StopReason, violation: Option<Violation>, ends: &ConnectionEnds) {
        if let Some(Violation(rule)) = violation {
            self.node.account.inc(stats::PROTOCOL_ERRORS);
            warn_limited!("peer {:016x} lost its lane: {}\n", self.peer.node, rule);
        }
        let (reason, lanes_up) = self.session.with(|proto| {
            // Collect the last frames first. They decide whether the queue has ever worked.
            proto.collect_report(self.id);
            (proto.stop_queue(self.id, reason), proto.status().lanes_up)
        });
        if self.id.number == 0 {
            self.report_end(ends, reason, lanes_up > 0);
        }
    }

    fn on_destroyed(&self) {
        self.session
            .with(|proto| proto.handle_queue_down(self.id, now_ms()));
        self.session.kick();
    }
}
