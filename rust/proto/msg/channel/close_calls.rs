// SPDX-License-Identifier: GPL-2.0

//! The ways in which a client ends a channel or its messages, and the steps of a graceful close.
//!
//! A channel that closes gracefully stays [`ChannelPhase::Open`] while it *lingers*: until the peer
//! has acknowledged its whole stream, and its operations and signals have ended. It then closes in
//! the ordinary way.

use super::callbacks::CallPermit;
use super::ending::CloseMode;
use super::events::{ChannelEvent, DueEvent, EndingStep};
use super::stream::Record;
use super::{Channel, ChannelPhase, OpStage};
use crate::proto::msg::{Error, Host, Time};

/// The client's calls.
impl<H: Host> Channel<H> {
    /// Starts to close the channel. The last event will be [`ChannelEvent::Closed`].
    pub fn close(&mut self) {
        self.client.has_closed = true;
        // The peer is told that there is no such service if the service never saw the channel.
        if self.client.is_owned || self.client.is_accepting {
            self.start_close(Error::Closed);
        } else {
            self.start_close(Error::NoService);
        }
    }

    /// Closes a channel that a peer has opened to watch a service, which has been withdrawn.
    pub fn end_watch(&mut self) {
        self.client.has_closed = true;
        self.start_close(Error::NoService);
    }

    /// Ends this end's messages and requests. The peer gets [`ChannelEvent::Eof`] after the last.
    pub fn shutdown(&mut self) -> Result<(), Error> {
        self.check_connected(false)?;
        if !self.ending.has_feature {
            return Err(Error::Unsupported);
        }
        self.client.permit = CallPermit::AllButMessages;
        self.ending.shut_down(self.outbound.tail());
        Ok(())
    }

    /// Closes the channel once all that it has sent is delivered, or else at `deadline`.
    pub fn close_graceful(&mut self, deadline: Time) {
        if self.client.has_closed {
            return;
        }
        if let ChannelPhase::Offered | ChannelPhase::Open = self.lifecycle.phase() {
            self.ending.shut_down(self.outbound.tail());
        }
        if !self.lifecycle.is_open() {
            return self.close();
        }
        self.client.has_closed = true;
        self.client.permit = CallPermit::NoMore;
        self.client.shortage = None;
        self.client.set_ending();
        self.ending.mode = CloseMode::Graceful;
        // This step saves a wake-up and a frame. It has to wait while a callback may yet take a
        // message, because the peer is told exactly which messages were taken.
        if !self.delivery.is_delivering() {
            if self.is_settled() {
                return self.close();
            } else if self.ending.has_feature {
                self.start_discarding();
            }
        }
        self.set_close_deadline(deadline);
    }

    /// Closes the channel with no handshake. If a device or the peer still has any of the client's
    /// memory at `deadline`, the lanes that hold the memory are replaced.
    pub fn abort(&mut self, deadline: Time) {
        self.client.has_closed = true;
        self.ending.mode = CloseMode::Abort;
        self.terminate(Error::Reset);
        if !self.is_finished() {
            self.set_close_deadline(deadline);
        }
    }

    fn set_close_deadline(&mut self, deadline: Time) {
        self.ending.deadline = Some(deadline);
        self.arm_timer(deadline);
    }

    /// Acts on the deadline of a graceful close or an abort, or sets the timer for it again.
    pub(super) fn expire_close(&mut self, now: Time) {
        match self.ending.deadline.take() {
            None => {}
            Some(deadline) if deadline > now => self.set_close_deadline(deadline),
            Some(_) if self.ending.mode == CloseMode::Abort => {
                self.ending.is_memory_overdue = true;
                self.wakes.session = true;
            }
            Some(_) => self.close(),
        }
    }
}

/// The events of an open channel whose peer has shut down, or of which either end lingers.
impl<H: Host> Channel<H> {
    pub(super) fn due_while_ending(&self) -> Option<DueEvent> {
        let due = if self.ending.mode == CloseMode::Graceful {
            self.due_while_lingering()
        } else if self.has_late_message() {
            Some(DueEvent::Ending(EndingStep::RejectLateMessage))
        } else {
            self.due_record()
        };
        let owes_ack = self.ending.peer_stream_end().is_some() && self.inbound.is_ack_delayed();
        due.or(owes_ack.then_some(DueEvent::Ending(EndingStep::FlushAck)))
    }

    /// The client is given no more messages, so its stall counts for nothing here.
    fn due_while_lingering(&self) -> Option<DueEvent> {
        let step = if self.is_settled() {
            EndingStep::Close
        } else if self.ending.has_feature && !self.ending.is_discarding() {
            EndingStep::StartDiscarding
        } else if self.may_ask_for_ack() {
            EndingStep::AskForAck
        } else if !self.inbound.has_head() || self.is_head_waiting() {
            return None;
        } else if self.head_message().is_none() {
            return Some(DueEvent::Head);
        } else if self.ending.has_feature {
            EndingStep::Discard
        } else {
            // This peer would take the `Ack` of a discarded message for its delivery.
            return None;
        };
        Some(DueEvent::Ending(step))
    }

    #[cold]
    pub(super) fn take_ending_step(
        &mut self,
        step: EndingStep,
        scratch: &mut [u8],
    ) -> ChannelEvent<H> {
        match step {
            EndingStep::Eof => {
                self.ending.is_eof_reported = true;
                return ChannelEvent::Eof;
            }
            EndingStep::Discard => return self.discard_head(scratch),
            EndingStep::StartDiscarding => self.start_discarding(),
            EndingStep::AskForAck => self.ask_for_ack(),
            EndingStep::FlushAck => self.inbound.flush_ack(),
            EndingStep::Close => self.close(),
            EndingStep::RejectLateMessage => self.terminate(Error::Protocol),
        }
        ChannelEvent::Progress
    }

    /// The head of the inbound stream, if that is for the client: a message or a request.
    fn head_message(&self) -> Option<Record> {
        self.inbound.head().filter(Record::is_message)
    }

    fn has_late_message(&self) -> bool {
        let end_of = |head: Record| self.inbound.taken() + head.size();
        let end = self.head_message().map(end_of);
        end.is_some_and(|end| self.ending.is_late(end))
    }

    /// Whether nothing is left that a graceful close has to wait for.
    fn is_settled(&self) -> bool {
        if self.outbound.unacknowledged() != 0 || !self.signals.is_idle() {
            return false;
        }
        let has_last_reply = match self.ending.peer_stream_end() {
            Some(end) => self.inbound.taken() >= end,
            // Without the feature, the replies behind a message are out of reach.
            None => !self.ending.has_feature && self.head_message().is_some(),
        };
        let requests = self.operations.in_stage(OpStage::AwaitingReply);
        let unanswered = if has_last_reply { requests.count() } else { 0 };
        self.operations.len() as usize == unanswered
    }

    fn start_discarding(&mut self) {
        let replies = self.operations.in_stage(OpStage::AwaitingWindow);
        let waiting: u64 = replies.map(|op| op.record().size()).sum();
        let end = self.outbound.tail() + waiting;
        self.ending.start_discarding(self.inbound.taken(), end);
    }

    /// If the window has no room for the record, over a quarter of it is in use, and so an `Ack`
    /// will come unasked.
    fn may_ask_for_ack(&self) -> bool {
        let size = Record::ACK_REQUEST.size();
        !self.ending.has_feature
            && !self.ending.has_asked_for_ack
            && self.has_window_room(size)
            && (self.outbound.fits_ring(size) || !self.resizer.is_pending())
    }

    fn ask_for_ack(&mut self) {
        let record = Record::ACK_REQUEST;
        if self.outbound.fits_ring(record.size()) {
            self.outbound.push_operation(&record, 0, &[]);
            self.ending.has_asked_for_ack = true;
        } else {
            let needed = self.outbound.unacknowledged() + record.size();
            self.resizer.grow_outbound(needed, &self.config);
        }
    }
}
