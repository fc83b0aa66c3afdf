// SPDX-License-Identifier: GPL-2.0

//! The state of one operation.

use super::eager::EagerState;
use crate::proto::msg::channel::stream::{Record, RecordKind, OPERATION, PROMPT};
use crate::proto::msg::{Error, Host, Memory, Operation, Outcome, Time};

/// What a client asks an operation to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpAction {
    /// Sends a message.
    Send,
    /// Sends a request and waits for its reply.
    Request,
    /// Answers the request that has this ID.
    Reply { request: u64 },
    /// Reads from the peer's region that has this key.
    Read { key: u64, offset: u64 },
    /// Writes to the peer's region that has this key.
    Write { key: u64, offset: u64 },
}

/// The result of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpResult {
    /// Whether the operation did all that was asked.
    pub status: Result<(), Error>,
    /// Whether the operation reached the peer.
    pub outcome: Outcome,
    /// For a request, the bytes of its reply's inline part that were stored.
    pub reply_len: u32,
    /// For a request, the number of its reply's bulk bytes that were stored.
    pub reply_bulk_len: u32,
}

impl OpResult {
    /// The result of a successful operation that has no reply.
    pub(crate) const SUCCESS: Self = Self {
        status: Ok(()),
        outcome: Outcome::Delivered,
        reply_len: 0,
        reply_bulk_len: 0,
    };

    pub(crate) fn failure(error: Error, outcome: Outcome) -> Self {
        Self {
            status: Err(error),
            outcome,
            ..Self::SUCCESS
        }
    }
}

/// An [`OpAction`] without its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpKind {
    Message,
    Request,
    Reply,
    Read,
    Write,
}

impl OpKind {
    pub(crate) fn of(action: OpAction) -> Self {
        match action {
            OpAction::Send => Self::Message,
            OpAction::Request => Self::Request,
            OpAction::Reply { .. } => Self::Reply,
            OpAction::Read { .. } => Self::Read,
            OpAction::Write { .. } => Self::Write,
        }
    }

    /// Whether the operation accesses a region of the peer. Such an operation has no record.
    pub(crate) fn is_region_access(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }

    pub(crate) fn first_stage(self) -> OpStage {
        match self {
            Self::Message | Self::Request => OpStage::AwaitingEager,
            Self::Reply => OpStage::AwaitingWindow,
            Self::Read | Self::Write => OpStage::AwaitingTransfer,
        }
    }

    /// The header of the record that carries an operation of this kind.
    pub(crate) fn record<O: Operation<Memory: Memory>>(self, payload: &O) -> Record {
        Record {
            kind: match self {
                Self::Request => RecordKind::Request,
                Self::Reply => RecordKind::Reply,
                Self::Message | Self::Read | Self::Write => RecordKind::Message,
            },
            flags: PROMPT | OPERATION,
            len: payload.data().len(),
            bulk_len: payload.bulk().size(),
        }
    }
}

/// What an operation is waiting for.
///
/// | kind | stages, before `Completed` |
/// |---|---|
/// | message | `AwaitingEager`, `AwaitingAck` |
/// | request | `AwaitingEager`, `AwaitingAck`, `AwaitingReply` |
/// | reply | `AwaitingWindow`, `AwaitingEager`, `AwaitingAck` |
/// | read or write | `AwaitingTransfer` |
///
/// A failure leads from any stage to `Completed`, and so does a request's reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OpStage {
    /// A reply waits for room in the window. Other records are refused when there is no room.
    AwaitingWindow,
    /// The record is in the stream, but its keys or eager bulk data have to be sent before it.
    AwaitingEager,
    /// The record may be transmitted, and waits for the peer's client to take it.
    AwaitingAck,
    /// The peer's client has taken the request.
    AwaitingReply,
    /// A read or write waits for earlier ones to finish, and then for its own transfer.
    AwaitingTransfer,
    /// The result is known. The client is told once no device can access the operation's memory.
    Completed,
}

/// An operation that the client has submitted and has not been given back.
pub(crate) struct PendingOp<H: Host> {
    /// The operation's index in the table.
    pub(crate) index: u16,
    /// The client's data and memory.
    pub(crate) payload: H::Op,
    pub(crate) eager: EagerState,
    pub(crate) kind: OpKind,
    /// Only the table changes the stage, since each stage has a list.
    pub(super) stage: OpStage,
    pub(crate) deadline: Time,
    /// Numbers the channel's operations from 1, in the order of their submission.
    pub(crate) serial: u64,
    /// The request ID of a request or a reply, the region's key for a read or write, and else 0.
    pub(crate) id: u64,
    /// The record's offset once it is in the stream, or the region offset of a read or write.
    pub(crate) offset: Option<u64>,
    /// Valid in [`OpStage::Completed`].
    pub(crate) result: OpResult,
}

impl<H: Host> PendingOp<H> {
    pub(crate) fn stage(&self) -> OpStage {
        self.stage
    }

    pub(crate) fn record(&self) -> Record {
        self.kind.record(&self.payload)
    }

    /// The offset of the operation's record in the outbound stream, if it has one.
    pub(crate) fn record_offset(&self) -> Option<u64> {
        if self.kind.is_region_access() {
            return None;
        }
        self.offset
    }
}
