// SPDX-License-Identifier: GPL-2.0

//! What a work request's ID says, since a failed completion has no valid opcode.

use crate::proto::msg::queue::SendContext;

/// What a work request is for.
#[derive(Clone, Copy)]
pub(super) enum WrTag {
    /// A receive into the buffer with this index.
    Receive(u16),
    /// A frame, with the wrapping count of send buffers used, up to and including its own.
    Send { buffers: u8, receipt: SendContext },
    /// A step in the use of a slot of the pool. The `last` ends the use.
    Slot { index: u32, last: bool },
    /// Anything else in the send queue.
    Plain,
}

/// The ID of a work request: a [`WrTag`], and the wrapping count of the send queue's requests up to
/// and including this one.
#[derive(Clone, Copy)]
pub(crate) struct WrId(pub(super) u64);

impl WrId {
    pub(super) fn new(tag: WrTag, count: u16) -> Self {
        let (kind, flag, byte, word): (u64, bool, u8, u32) = match tag {
            WrTag::Receive(index) => (0, false, 0, index.into()),
            WrTag::Send { buffers, receipt } => {
                (1, receipt.needs_completion, buffers, receipt.timed_bytes)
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
        let (flag, byte, word) = ((self.0 >> 56) & 1 != 0, (self.0 >> 48) as u8, self.0 as u32);
        match self.0 >> 57 {
            0 => WrTag::Receive(word as u16),
            1 => WrTag::Send {
                buffers: byte,
                receipt: SendContext {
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
