// SPDX-License-Identifier: GPL-2.0

//! Checks what a client is told against what its partner has done.

use std::mem::take;

use ferry_proto::proto::msg::channel::{Channel, ChannelPhase, IncomingMessage, OpResult};
use ferry_proto::proto::msg::hello::OPEN_OPTIONS;
use ferry_proto::proto::msg::{Error, Outcome};

use super::{refusal_for, ClientState};
use crate::history::{bulk_payload, SubmissionKind};
use crate::host::{pattern, Buffer, Op};
use crate::schedule::Faults;
use crate::world::World;

impl World {
    /// Checks a message that a client takes, and replies if the message is a request.
    pub(super) fn take_message(
        &mut self,
        index: usize,
        message: &IncomingMessage,
        data: &[u8],
        buffer: Option<Buffer>,
    ) {
        let client = &mut self.clients[index];
        client.buffers -= usize::from(buffer.is_some());
        let bulk = buffer.as_ref().map(Buffer::release).unwrap_or_default();
        let Some(entry) = self.history.take(data, &bulk, client.last_taken) else {
            return;
        };
        client.last_taken = Some(entry);
        let sender = self.history.entries[entry].sender;
        let is_partner = client.partner == Some(sender);
        self.history.check(is_partner, "a message from a stranger");
        self.tally.count(if bulk.is_empty() {
            "messages"
        } else {
            "bulk messages"
        });
        if message.request != 0 {
            client.replies_due.push_back((entry, message.request));
            self.send_replies(index);
        }
        // A client may close from within the callback that takes a message.
        if self.one_in(1500) {
            self.close_gracefully(index);
        }
    }

    /// Checks and records the outcome that a client is told for one of its entries.
    pub(super) fn settle(&mut self, index: usize, entry: usize, outcome: Outcome) {
        self.history.settle(entry, outcome);
        self.tally.count(match outcome {
            Outcome::Delivered => "delivered",
            Outcome::NotDelivered => "not delivered",
            Outcome::Unknown => "unknown",
        });
        let entry = &self.history.entries[entry];
        let is_message = matches!(entry.kind, SubmissionKind::Plain | SubmissionKind::Message);
        // An opener that gives up before it has an answer leaves without a handshake.
        let answered = self.clients[self.clients[index].opener].was_connected;
        let is_exact = answered && is_message && !entry.may_be_cancelled && !self.is_aborted(index);
        if self.faults == Faults::Delays && is_exact {
            assert_ne!(outcome, Outcome::Unknown, "client {index} lost no peer");
        }
    }

    pub(super) fn check_op_result(&mut self, index: usize, op: &Op, result: &OpResult) {
        let was_pending = self.clients[index].ops.remove(&op.entry);
        assert!(was_pending, "a completion of nothing");
        let bulk = op.bulk.release();
        let reply_bulk = op.reply_bulk.release();
        self.history.check_status(op.entry, result);
        self.settle(index, op.entry, result.outcome);
        match (&self.history.entries[op.entry].kind, result.status) {
            (
                &SubmissionKind::Request {
                    reply_len,
                    reply_bulk_len,
                },
                Ok(()) | Err(Error::Overflow),
            ) => {
                let whole = pattern(op.entry, reply_len);
                let expected = &whole[..reply_len.min(op.reply.len())];
                let intact = op.reply[..result.reply_len as usize] == *expected
                    && reply_bulk[..result.reply_bulk_len as usize]
                        == bulk_payload(op.entry, reply_bulk_len);
                self.history.check(intact, "a reply was damaged");
                let is_reported = result.status.is_ok() == (expected == whole);
                self.history
                    .check(is_reported, "a reply's status misstates its truncation");
                self.history.entries[op.entry].is_answered = true;
                self.tally.count("replies");
                self.count_reply_out_of_turn(index, op.entry);
            }
            (SubmissionKind::Read { region, expected }, Ok(())) => {
                let is_right = !self.is_shadow_exact(index, *region) || bulk == *expected;
                self.history.check(is_right, "a read missed a write");
                self.tally.count("reads");
            }
            (SubmissionKind::Write { .. }, Ok(())) => self.tally.count("writes"),
            _ => {}
        }
    }

    /// Counts a reply that has overtaken another. Replies are made in the order of their requests.
    fn count_reply_out_of_turn(&mut self, index: usize, entry: usize) {
        let client = &self.clients[index];
        let is_waiting = |&earlier: &usize| {
            let earlier = &self.history.entries[earlier];
            matches!(earlier.kind, SubmissionKind::Request { .. }) && !earlier.may_be_cancelled
        };
        let is_pipelined = client.channel.peek(|channel| channel.config().pipeline);
        if is_pipelined && client.ops.range(..entry).any(is_waiting) {
            self.tally.count("replies out of turn");
        }
    }

    /// Whether the client's partner has this region, and no write to the region can have failed.
    fn is_shadow_exact(&self, index: usize, region: usize) -> bool {
        let partner = self.clients[index].partner;
        let region = partner.and_then(|partner| self.clients[partner].regions.get(region));
        region.is_some_and(|region| !region.in_doubt)
    }

    /// Checks that each bit was signalled, arrives once, and follows the sender's earlier writes.
    pub(super) fn check_signal(&mut self, index: usize, bits: u64) {
        let Some(sender) = self.clients[index].partner else {
            return self.history.check(false, "a signal from nobody");
        };
        for bit in (0..64).filter(|bit| (bits >> bit) & 1 == 1) {
            let raised = self.clients[sender].signals.get_mut(bit).and_then(take);
            self.history
                .check(raised.is_some(), "a signal was repeated or made up");
            for entry in &self.history.entries[..raised.unwrap_or(0)] {
                let SubmissionKind::Write { region, source } = &entry.kind else {
                    continue;
                };
                let must_have_landed = entry.sender == sender
                    && self.is_shadow_exact(sender, *region)
                    && self.channel(index).peek(Channel::status).regions > 0;
                let is_in_order = !must_have_landed || source.has_landed();
                self.history.check(is_in_order, "a signal overtook a write");
            }
            self.tally.count("signals");
        }
    }

    /// Checks that a channel that has ended owes its client nothing, and takes its regions back.
    pub(super) fn check_ended(&mut self, index: usize) {
        while !self.clients[index].reports_delivery && !self.clients[index].plain.is_empty() {
            let client = &mut self.clients[index];
            let entry = client.plain.pop_back().expect("a message");
            let outcome = client.last_outcomes.pop().unwrap_or(Outcome::Delivered);
            self.settle(index, entry, outcome);
        }
        let client = &mut self.clients[index];
        assert!(client.plain.is_empty(), "ended with a message outstanding");
        assert!(client.ops.is_empty(), "ended with an operation outstanding");
        assert!(client.buffers == 0, "ended with a buffer outstanding");
        for region in &mut client.regions {
            if let Some(memory) = region.memory.take() {
                memory.release();
            }
        }
    }

    /// Checks that the partner's state or the run's faults explain the end of a channel.
    pub(super) fn check_disconnect(&mut self, index: usize, error: Error) {
        let partner_left = self.clients[index].partner.is_some_and(|partner| {
            self.clients[partner].state >= ClientState::Disconnected
                || self.channel(partner).peek(Channel::status).phase >= ChannelPhase::Closing
        });
        let explained = match error {
            Error::Closed | Error::Aborted | Error::NoService => true,
            Error::Denied => {
                self.tally.count("refusals");
                self.channel(index).peek(Channel::refusal) == refusal_for(index)
            }
            Error::Unsupported => {
                let has_data = !self.clients[index].connect_data.is_empty();
                has_data && !self.has_feature(index, OPEN_OPTIONS)
            }
            Error::Reset if self.is_aborted(index) => true,
            Error::Reset | Error::TimedOut => partner_left || self.faults >= Faults::Outages,
            _ => false,
        };
        let failure = format!("client {index} lost its channel: {error:?}");
        self.history.check(explained, &failure);
        self.tally.count(match error {
            Error::Reset => "resets",
            Error::TimedOut => "peers given up",
            _ => "closes",
        });
    }
}
