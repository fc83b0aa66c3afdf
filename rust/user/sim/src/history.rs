// SPDX-License-Identifier: GPL-2.0

//! What every client has sent, what became of it, and whether the two ends' stories agree.

use ferry_proto::proto::msg::channel::OpResult;
use ferry_proto::proto::msg::{Error, Outcome};

use crate::host::{pattern, Buffer};

/// A message starts with the index of its entry.
pub const INDEX_LEN: usize = size_of::<u32>();

#[derive(Clone, Debug)]
pub enum SubmissionKind {
    Plain,
    Message,
    /// With the sizes of the reply that it is to get.
    Request {
        reply_len: usize,
        reply_bulk_len: usize,
    },
    Reply,
    /// With what it must find, unless the region is in doubt.
    Read {
        region: usize,
        expected: Vec<u8>,
    },
    Write {
        region: usize,
        source: Buffer,
    },
    /// A read or write that is outside its region, or against its direction.
    Forbidden,
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub sender: usize,
    pub kind: SubmissionKind,
    pub len: usize,
    pub bulk_len: usize,
    /// It has a deadline, or has been cancelled.
    pub may_be_cancelled: bool,
    pub taken: bool,
    pub outcome: Option<Outcome>,
}

impl Submission {
    pub fn new(sender: usize, purpose: SubmissionKind, len: usize, bulk_len: usize) -> Self {
        Self {
            sender,
            kind: purpose,
            len,
            bulk_len,
            may_be_cancelled: false,
            taken: false,
            outcome: None,
        }
    }
}

/// The copied part of the message with this index.
pub fn payload(index: usize, len: usize) -> Vec<u8> {
    let mut bytes = pattern(index, len);
    bytes[..INDEX_LEN].copy_from_slice(&(index as u32).to_le_bytes());
    bytes
}

/// Its bulk data.
pub fn bulk_payload(index: usize, len: usize) -> Vec<u8> {
    pattern(!index, len)
}

pub struct History {
    pub entries: Vec<Submission>,
    /// Without this, frames are forged, and only what each node does by itself can be held to.
    honest: bool,
}

impl History {
    pub fn new(honest: bool) -> Self {
        Self {
            entries: Vec::new(),
            honest,
        }
    }

    /// Checks something that holds between honest nodes.
    #[track_caller]
    pub fn expect(&self, holds: bool, otherwise: &str) {
        assert!(holds || !self.honest, "{otherwise}");
    }

    /// Notes that a client took a message after `previous`, and returns the message's index.
    pub fn take(&mut self, data: &[u8], bulk: &[u8], previous: Option<usize>) -> Option<usize> {
        let index = data
            .first_chunk()
            .map(|start| u32::from_le_bytes(*start) as usize);
        let known = index.and_then(|index| Some((index, self.entries.get(index)?)));
        self.expect(known.is_some(), "a message that nobody sent");
        let (index, entry) = known?;
        let intact = entry.len >= INDEX_LEN
            && data == payload(index, entry.len)
            && bulk == bulk_payload(index, entry.bulk_len);
        self.expect(intact, "a message was damaged");
        self.expect(!entry.taken, "a message was delivered twice");
        self.expect(
            entry.outcome != Some(Outcome::NotDelivered),
            "delivered after a denial",
        );
        self.expect(previous < Some(index), "messages out of order");
        let same_sender = previous.is_none_or(|it| self.entries[it].sender == entry.sender);
        self.expect(same_sender, "messages of two channels on one");
        let mut between = self.entries[..index].iter().skip(previous.unwrap_or(0));
        let skipped = between.any(|other| {
            let ordered = matches!(
                other.kind,
                SubmissionKind::Plain | SubmissionKind::Message | SubmissionKind::Request { .. }
            );
            other.sender == entry.sender && ordered && !other.taken && !other.may_be_cancelled
        });
        self.expect(!skipped, "a message was skipped");
        self.entries[index].taken = true;
        Some(index)
    }

    /// Notes what the sender of an entry was told.
    pub fn settle(&mut self, index: usize, outcome: Outcome) {
        let entry = &self.entries[index];
        assert_eq!(entry.outcome, None, "a second completion of {index}");
        match (&entry.kind, outcome) {
            (
                SubmissionKind::Plain | SubmissionKind::Message | SubmissionKind::Request { .. },
                Outcome::Delivered,
            ) => {
                self.expect(entry.taken, "told delivered, but never taken");
            }
            (SubmissionKind::Write { source, .. }, Outcome::Delivered) => {
                self.expect(source.has_landed(), "a write completed before it landed");
            }
            (SubmissionKind::Forbidden, _) => {
                self.expect(
                    outcome == Outcome::NotDelivered,
                    "a forbidden access was begun",
                );
            }
            (_, Outcome::NotDelivered) => self.expect(!entry.taken, "told undelivered, but taken"),
            _ => {}
        }
        self.entries[index].outcome = Some(outcome);
    }

    /// Checks an operation's status against its outcome and against what its client asked for.
    pub fn check_status(&self, index: usize, completion: &OpResult) {
        let entry = &self.entries[index];
        let plausible = match completion.status {
            Ok(()) => completion.outcome == Outcome::Delivered,
            Err(Error::TimedOut | Error::Cancelled) => entry.may_be_cancelled,
            Err(Error::Denied | Error::Range) => matches!(entry.kind, SubmissionKind::Forbidden),
            Err(Error::Ended | Error::NoKey | Error::Overflow) => true,
            Err(_) => false,
        };
        self.expect(plausible, "an operation's status does not fit it");
    }
}
