// SPDX-License-Identifier: GPL-2.0

//! Checks what a client is told against what its partner has done.

use std::mem::take;

use ferry_proto::proto::msg::channel::{ChannelPhase, IncomingMessage, OpResult};
use ferry_proto::proto::msg::{Error, Outcome};

use super::{Client, ClientState, Region};
use crate::history::{bulk_payload, Submission, SubmissionKind};
use crate::host::{pattern, Buffer, Op};
use crate::schedule::Faults;
use crate::world::World;

impl World {
    pub(super) fn take_message(
        &mut self,
        index: usize,
        message: &IncomingMessage,
        data: &[u8],
        buffer: Option<Buffer>,
    ) {
        let client = &mut self.clients[index];
        client.buffers -= usize::from(buffer.is_some());
        let bulk = buffer.map(|it| it.release()).unwrap_or_default();
        let Some(entry) = self.history.take(data, &bulk, client.last_taken) else {
            return;
        };
        client.last_taken = Some(entry);
        let sender = self.history.entries[entry].sender;
        self.history
            .expect(client.partner == Some(sender), "a message from a stranger");
        self.tally.count(if bulk.is_empty() {
            "messages"
        } else {
            "bulk messages"
        });
        if message.request != 0 {
            client.replies_due.push_back((entry, message.request));
            self.send_replies(index);
        }
    }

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
        if self.faults == Faults::Delays && answered && is_message && !entry.may_be_cancelled {
            assert_ne!(
                outcome,
                Outcome::Unknown,
                "client {index} is in doubt with no peer lost"
            );
        }
    }

    pub(super) fn done(&mut self, index: usize, op: &Op, completion: &OpResult) {
        assert!(
            self.clients[index].ops.remove(&op.entry),
            "a completion of nothing"
        );
        let (bulk, reply_bulk) = (op.bulk.release(), op.reply_bulk.release());
        self.history.check_status(op.entry, completion);
        self.settle(index, op.entry, completion.outcome);
        match (&self.history.entries[op.entry].kind, completion.status) {
            (
                &SubmissionKind::Request {
                    reply_len,
                    reply_bulk_len,
                },
                Ok(()) | Err(Error::Overflow),
            ) => {
                let whole = pattern(op.entry, reply_len);
                let expected = &whole[..reply_len.min(op.reply.len())];
                let intact = op.reply[..completion.reply_len as usize] == *expected
                    && reply_bulk[..completion.reply_bulk_len as usize]
                        == bulk_payload(op.entry, reply_bulk_len);
                self.history.expect(intact, "a reply was damaged");
                self.history.expect(
                    completion.status.is_ok() == (expected == whole),
                    "a silent cut",
                );
                self.tally.count("replies");
                self.check_turn(index, op.entry);
            }
            (SubmissionKind::Read { region, expected }, Ok(())) => {
                let sure = self
                    .region_of_partner(index, *region)
                    .is_some_and(|it| !it.in_doubt);
                self.history
                    .expect(!sure || bulk == *expected, "a read missed earlier writes");
                self.tally.count("reads");
            }
            (SubmissionKind::Write { .. }, Ok(())) => self.tally.count("writes"),
            _ => {}
        }
    }

    /// Counts a reply that has overtaken another. Replies are made in the order of their requests.
    fn check_turn(&mut self, index: usize, entry: usize) {
        let client = &self.clients[index];
        let mut earlier = client
            .ops
            .range(..entry)
            .map(|&it| &self.history.entries[it]);
        let waits = |it: &Submission| {
            matches!(it.kind, SubmissionKind::Request { .. }) && !it.may_be_cancelled
        };
        if client.channel.peek(|it| it.config().pipeline) && earlier.any(waits) {
            self.tally.count("replies out of turn");
        }
    }

    pub fn region_of_partner(&self, index: usize, region: usize) -> Option<&Region> {
        self.clients[self.clients[index].partner?]
            .regions
            .get(region)
    }

    pub(super) fn signalled(&mut self, index: usize, bits: u64) {
        let Some(sender) = self.clients[index].partner else {
            return self.history.expect(false, "a signal from nobody");
        };
        for bit in (0..64).filter(|bit| (bits >> bit) & 1 == 1) {
            let raised = self.clients[sender].signals.get_mut(bit).and_then(take);
            self.history
                .expect(raised.is_some(), "a signal was repeated or made up");
            for entry in &self.history.entries[..raised.unwrap_or(0)] {
                let SubmissionKind::Write { region, source } = &entry.kind else {
                    continue;
                };
                let sure = entry.sender == sender
                    && self
                        .region_of_partner(sender, *region)
                        .is_some_and(|it| !it.in_doubt);
                let open = self.clients[index]
                    .channel
                    .peek(|it| it.status().regions > 0);
                self.history.expect(
                    !sure || !open || source.has_landed(),
                    "a signal overtook a write",
                );
            }
            self.tally.count("signals");
        }
    }

    /// Checks that a channel that has ended owes its client nothing, and takes its regions back.
    pub(super) fn ended(&mut self, index: usize) {
        while !self.clients[index].confirm && !self.clients[index].plain.is_empty() {
            let client = &mut self.clients[index];
            let (entry, outcome) = (client.plain.pop_back(), client.last_outcomes.pop());
            self.settle(
                index,
                entry.expect("a message"),
                outcome.unwrap_or(Outcome::Delivered),
            );
        }
        let client = &mut self.clients[index];
        assert!(
            client.plain.is_empty() && client.ops.is_empty(),
            "ended with work outstanding"
        );
        assert!(client.buffers == 0, "ended with a buffer outstanding");
        for memory in client
            .regions
            .iter_mut()
            .filter_map(|region| region.memory.take())
        {
            memory.release();
        }
    }

    /// Checks that the weather explains the end of a channel.
    pub(super) fn disconnected(&mut self, index: usize, error: Error) {
        let partner = self.clients[index].partner.map(|it| &self.clients[it]);
        let has_ended = |it: &Client| {
            it.channel
                .peek(|it| it.status().phase >= ChannelPhase::Closing)
        };
        let partner_left =
            partner.is_some_and(|it| it.state >= ClientState::Disconnected || has_ended(it));
        let explained = match error {
            Error::Closed | Error::Aborted | Error::Denied | Error::NoService => true,
            Error::Reset | Error::TimedOut => partner_left || self.faults >= Faults::Outages,
            _ => false,
        };
        self.history.expect(
            explained,
            &format!("client {index} lost its channel: {error:?}"),
        );
        self.tally.count(match error {
            Error::Reset => "resets",
            Error::TimedOut => "peers given up",
            _ => "closes",
        });
    }
}
