// SPDX-License-Identifier: GPL-2.0

//! The contents of a `wr_id`. It has to say what its work request was for, because a failed
//! completion has no valid opcode.

use crate::proto::msg::queue::SendContext;

/// What a work request is for.
#[derive(Clone, Copy)]
pub(super) enum WrTag {
    /// A receive into the buffer with this index.
    Receive(u16),
    /// A frame. `buffers` is the wrapping count of send buffers used, up to and including its own.
    Send { buffers: u8, context: SendContext },
    /// A work request for a slot of the MR pool. The completion of the `last` frees the slot.
    Slot { index: u32, last: bool },
    /// Anything else in the send queue.
    Plain,
}

/// A `wr_id`: a [`WrTag`], and the wrapping count of the send queue's work requests up to and
/// including this one.
///
/// Bits 57 and 58 are the tag's variant, 56 its flag, 48 to 55 its byte, and 0 to 31 its word. Bits
/// 32 to 47 are the count.
#[derive(Clone, Copy)]
pub(crate) struct WrId(pub(super) u64);

impl WrId {
    pub(super) fn new(tag: WrTag, count: u16) -> Self {
        let (kind, flag, byte, word): (u64, bool, u8, u32) = match tag {
            WrTag::Receive(index) => (0, false, 0, index.into()),
            WrTag::Send { buffers, context } => {
                (1, context.needs_completion, buffers, context.timed_bytes)
            }
            WrTag::Slot { index, last } => (2, last, 0, index),
            WrTag::Plain => (3, false, 0, 0),
        };
        let high = (kind << 25) | (u64::from(flag) << 24) | (u64::from(byte) << 16);
        Self(((high | u64::from(count)) << 32) | u64::from(word))
    }

    pub(super) fn count(self) -> u16 {
        (self.0 >> 32) as u16
    }

    pub(super) fn tag(self) -> WrTag {
        let flag = (self.0 >> 56) & 1 != 0;
        let word = self.0 as u32;
        match self.0 >> 57 {
            0 => WrTag::Receive(word as u16),
            1 => WrTag::Send {
                buffers: (self.0 >> 48) as u8,
                context: SendContext {
                    needs_completion: flag,
                    timed_bytes: word,
                },
            },
            2 => WrTag::Slot {
                index: word,
                last: flag,
            },
            _ => WrTag::Plain,
        }
    }
}
