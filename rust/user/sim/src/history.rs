// SPDX-License-Identifier: GPL-2.0

//! A record of all that the clients have submitted. It checks that what each receiver takes agrees
//! with what was sent, and with the outcome that the sender is told.

use ferry_proto::proto::msg::channel::OpResult;
use ferry_proto::proto::msg::{Error, Outcome};

use crate::host::{pattern, Buffer};

/// A message starts with the index of its entry in the history, which has this many bytes.
pub const INDEX_LEN: usize = size_of::<u32>();

#[derive(Clone, Debug)]
pub enum SubmissionKind {
    /// A message from `Channel::send`, which is not an operation.
    Plain,
    /// A message that is an operation, and may have bulk data.
    Message,
    /// The sizes are those of the reply that the receiver is to send.
    Request {
        reply_len: usize,
        reply_bulk_len: usize,
    },
    Reply,
    /// The read must return `expected`, unless the region is in doubt.
    Read {
        region: usize,
        expected: Vec<u8>,
    },
    Write {
        region: usize,
        source: Buffer,
    },
    /// A read or write that is outside its region, or that the region's access forbids.
    Forbidden,
}

/// An entry of the history: one message or operation.
#[derive(Clone, Debug)]
pub struct Submission {
    pub sender: usize,
    pub kind: SubmissionKind,
    pub len: usize,
    pub bulk_len: usize,
    /// The operation has a deadline, or has been cancelled.
    pub may_be_cancelled: bool,
    /// The receiving client has taken the message.
    pub taken: bool,
    /// The request has had its reply.
    pub is_answered: bool,
    /// What the sender has been told.
    pub outcome: Option<Outcome>,
}

impl Submission {
    pub fn new(sender: usize, kind: SubmissionKind, len: usize, bulk_len: usize) -> Self {
        Self {
            sender,
            kind,
            len,
            bulk_len,
            may_be_cancelled: false,
            taken: false,
            is_answered: false,
            outcome: None,
        }
    }

    /// Whether the entry is a message or a request. Those are delivered in order.
    pub fn is_ordered(&self) -> bool {
        use SubmissionKind::{Message, Plain, Request};
        matches!(self.kind, Plain | Message | Request { .. })
    }
}

/// The inline part of the message with this index.
pub fn payload(index: usize, len: usize) -> Vec<u8> {
    let mut bytes = pattern(index, len);
    bytes[..INDEX_LEN].copy_from_slice(&(index as u32).to_le_bytes());
    bytes
}

/// The bulk data of the message with this index.
pub fn bulk_payload(index: usize, len: usize) -> Vec<u8> {
    pattern(!index, len)
}

pub struct History {
    pub entries: Vec<Submission>,
    /// No frame is forged. Otherwise only the checks that concern a single node apply.
    honest: bool,
}

impl History {
    pub fn new(honest: bool) -> Self {
        Self {
            entries: Vec::new(),
            honest,
        }
    }

    /// Asserts a condition that must hold unless frames are forged.
    #[track_caller]
    pub fn check(&self, holds: bool, otherwise: &str) {
        assert!(holds || !self.honest, "{otherwise}");
    }

    /// Records that a client took a message after `previous`, and returns the message's index.
    pub fn take(&mut self, data: &[u8], bulk: &[u8], previous: Option<usize>) -> Option<usize> {
        let start = data.first_chunk();
        let index = start.map(|start| u32::from_le_bytes(*start) as usize);
        let known = index.and_then(|index| Some((index, self.entries.get(index)?)));
        self.check(known.is_some(), "a message that nobody sent");
        let (index, entry) = known?;
        let intact = entry.len >= INDEX_LEN
            && data == payload(index, entry.len)
            && bulk == bulk_payload(index, entry.bulk_len);
        self.check(intact, "a message was damaged");
        self.check(!entry.taken, "a message was delivered twice");
        let was_denied = entry.outcome == Some(Outcome::NotDelivered);
        self.check(!was_denied, "taken after being told undelivered");
        self.check(previous < Some(index), "messages out of order");
        let same_sender = previous.is_none_or(|last| self.entries[last].sender == entry.sender);
        self.check(same_sender, "messages of two channels on one");
        let mut between = self.entries[..index].iter().skip(previous.unwrap_or(0));
        let skipped = between.any(|other| {
            let is_due = other.is_ordered() && !other.may_be_cancelled;
            other.sender == entry.sender && is_due && !other.taken
        });
        self.check(!skipped, "a message was skipped");
        self.entries[index].taken = true;
        Some(index)
    }

    /// Checks and records what the sender of an entry was told.
    pub fn settle(&mut self, index: usize, outcome: Outcome) {
        let entry = &self.entries[index];
        assert_eq!(entry.outcome, None, "a second completion of {index}");
        match (&entry.kind, outcome) {
            (_, Outcome::Delivered) if entry.is_ordered() => {
                self.check(entry.taken, "told delivered, but never taken");
            }
            (SubmissionKind::Write { source, .. }, Outcome::Delivered) => {
                self.check(source.has_landed(), "a write completed before it landed");
            }
            (SubmissionKind::Forbidden, _) => {
                let was_refused = outcome == Outcome::NotDelivered;
                self.check(was_refused, "a forbidden access was begun");
            }
            (_, Outcome::NotDelivered) => self.check(!entry.taken, "told undelivered, but taken"),
            _ => {}
        }
        self.entries[index].outcome = Some(outcome);
    }

    /// Checks an operation's status against its outcome and against what its client asked for.
    pub fn check_status(&self, index: usize, result: &OpResult) {
        let entry = &self.entries[index];
        let plausible = match result.status {
            Ok(()) => result.outcome == Outcome::Delivered,
            Err(Error::TimedOut | Error::Cancelled) => entry.may_be_cancelled,
            Err(Error::Denied | Error::Range) => matches!(entry.kind, SubmissionKind::Forbidden),
            Err(Error::Ended | Error::NoKey | Error::Overflow) => true,
            Err(_) => false,
        };
        self.check(plausible, "an operation's status does not fit it");
    }
}
