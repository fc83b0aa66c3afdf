// SPDX-License-Identifier: GPL-2.0

//! The ways in which a client ends its messages or its channel, and the checks of their promises.

use ferry_proto::proto::msg::channel::{Channel, ChannelHandle as _, ChannelPhase};
use ferry_proto::proto::msg::hello::SHUTDOWN;
use ferry_proto::proto::msg::{Error, Outcome, Time};

use super::ClientState;
use crate::history::{Submission, SubmissionKind};
use crate::schedule::Faults;
use crate::world::World;

/// Longer than the delays of a schedule without faults hold any message up.
const PATIENT_MS: Time = 60_000;
/// Long enough for a healthy peer to return memory, despite the simulator's delays.
const ABORT_WAIT_MS: Time = 2000;
/// How long an aborted channel may take to close after its deadline: a few delayed wake-ups.
const ABORT_SLACK_MS: Time = 2000;

/// How far a client and its partner have got in ending their channel.
#[derive(Default)]
pub struct Ending {
    /// The client has shut down, or has closed gracefully.
    pub has_shut_down: bool,
    /// The client has been told that its partner has.
    pub has_eof: bool,
    /// The deadline of a graceful close that nothing at this end has cut short.
    pub graceful_until: Option<Time>,
    /// The client has closed the channel in any way, or one of its callbacks has failed.
    pub has_left: bool,
    /// The partner was stalled during the graceful close.
    was_held_up: bool,
    /// The deadline of an abort.
    pub aborted_until: Option<Time>,
}

impl World {
    pub fn shutdown(&mut self, index: usize) {
        self.trace(format_args!("client {index} shuts down"));
        let has_feature = self.has_feature(index, SHUTDOWN);
        match self.channel(index).update(Channel::shutdown) {
            Ok(()) if has_feature => self.clients[index].ending.has_shut_down = true,
            Err(Error::Unsupported) if !has_feature => {}
            result => assert_eq!(result, Err(Error::Ended)),
        }
    }

    pub fn close_gracefully(&mut self, index: usize) {
        if self.clients[index].state >= ClientState::Closing {
            return;
        }
        self.trace(format_args!("client {index} closes gracefully"));
        let deadline = self.now + if self.one_in(5) { 10 } else { PATIENT_MS };
        let was_held_up = self.partner(index).is_some_and(|other| other.is_stalled);
        let client = &mut self.clients[index];
        let is_open = client.channel.peek(Channel::status).phase == ChannelPhase::Open;
        client.state = ClientState::Closing;
        client.ending.has_shut_down = true;
        client.ending.has_left = true;
        client.ending.graceful_until = (is_open && deadline > self.now + 10).then_some(deadline);
        client.ending.was_held_up = was_held_up;
        client
            .channel
            .update(|channel| channel.close_graceful(deadline));
    }

    /// Aborts a channel, even one that is closing already.
    pub fn abort(&mut self, index: usize) {
        self.trace(format_args!("client {index} aborts"));
        let is_hasty = self.faults != Faults::Delays && self.rng.bool();
        let deadline = self.now + if is_hasty { 1 } else { ABORT_WAIT_MS };
        let client = &mut self.clients[index];
        if client.state != ClientState::Closed {
            client.state = ClientState::Closing;
            client.ending.graceful_until = None;
            client.ending.has_left = true;
            client.ending.aborted_until = Some(deadline);
            client.channel.update(|channel| channel.abort(deadline));
        }
    }

    /// Closes a channel in one of the three ways.
    pub fn close_at_random(&mut self, index: usize) {
        match self.rng.u8(..10) {
            0..3 => self.close(index),
            3..5 => self.abort(index),
            5 => {
                self.close_gracefully(index);
                if self.one_in(3) {
                    self.abort(index);
                } else if let Some(partner) = self.clients[index].partner {
                    if self.clients[partner].state == ClientState::Connected {
                        self.close_gracefully(partner);
                    }
                }
            }
            _ => self.close_gracefully(index),
        }
    }

    fn partner(&self, index: usize) -> Option<&super::Client> {
        Some(&self.clients[self.clients[index].partner?])
    }

    /// Whether either end has aborted the channel.
    pub(super) fn is_aborted(&self, index: usize) -> bool {
        // A repeated `Open` may have had several acceptors.
        let opener = self.clients[index].opener;
        let mut ends = self.clients.iter().filter(|end| end.opener == opener);
        ends.any(|end| end.ending.aborted_until.is_some())
    }

    /// The messages and requests of a client that it has not given up.
    fn messages_of(&self, index: usize) -> impl Iterator<Item = &Submission> {
        let entries = self.history.entries.iter();
        entries.filter(move |it| it.sender == index && it.is_ordered() && !it.may_be_cancelled)
    }

    /// Checks that the end of the stream comes once, when it should, and after the last message.
    pub(super) fn handle_eof(&mut self, index: usize) {
        let client = &mut self.clients[index];
        assert_eq!(client.state, ClientState::Connected, "a stray eof");
        assert!(!client.ending.has_eof, "a second eof");
        client.ending.has_eof = true;
        let is_due = self.clients[index].partner.is_some_and(|partner| {
            self.clients[partner].ending.has_shut_down
                && self.messages_of(partner).all(|it| it.taken)
        });
        self.history.check(is_due, "an early eof");
        self.tally.count("eofs");
        if self.one_in(4) {
            self.close_gracefully(index);
        }
    }

    /// Checks that a client whose partner has closed gracefully was told of the stream's end.
    pub(super) fn check_eof_came_first(&mut self, index: usize, error: Error) {
        let Some(partner) = self.clients[index].partner else {
            return;
        };
        let client = &self.clients[index];
        let is_owed = error == Error::Closed
            && client.was_connected
            && self.has_feature(index, SHUTDOWN)
            && self.clients[partner].ending.graceful_until > Some(self.now);
        self.history.check(
            !is_owed || client.ending.has_eof,
            "a graceful close without an eof",
        );
    }

    /// Checks the promises of a graceful close or an abort, once the channel has closed.
    pub(super) fn check_close(&mut self, index: usize) {
        let ending = &self.clients[index].ending;
        if let Some(deadline) = ending.aborted_until {
            // A node that is paused makes no callback.
            let is_prompt = self.now <= deadline + ABORT_SLACK_MS || self.faults >= Faults::Outages;
            assert!(
                is_prompt,
                "client {index} waited for its peer after an abort"
            );
            self.tally.count("aborts");
        }
        let (Some(deadline), Some(partner)) = (ending.graceful_until, self.partner(index)) else {
            return;
        };
        let has_feature = self.has_feature(index, SHUTDOWN);
        // An older peer may have stalled for room in its window, which is never given back.
        let may_time_out = ending.was_held_up || !has_feature || self.faults >= Faults::Outages;
        let is_timed_out = self.now >= deadline;
        assert!(
            may_time_out || !is_timed_out,
            "client {index} lingered until its deadline"
        );
        if is_timed_out || partner.ending.has_left || self.faults >= Faults::Outages {
            return self.tally.count("graceful closes cut short");
        }
        for message in self.messages_of(index) {
            assert_eq!(
                message.outcome,
                Some(Outcome::Delivered),
                "client {index}: {message:?}"
            );
            let is_request = matches!(message.kind, SubmissionKind::Request { .. });
            assert!(
                !is_request || message.is_answered || !has_feature,
                "a reply was missed"
            );
        }
        self.tally.count(if has_feature {
            "graceful closes"
        } else {
            "graceful closes of old peers"
        });
    }
}
