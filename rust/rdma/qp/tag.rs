// SPDX-License-Identifier: GPL-2.0

//! What a work request's ID says, since a failed completion has no valid opcode.

/// Identifies a work request in its completion.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    /// A receive into the buffer with this index.
    Receive(u16),
    /// A send, with the wrapping counts of sends and of buffers used, up to and including it.
    Send { sends: u16, buffers: u16 },
    /// A step on a window. `requests` leave the send queue with it, and `last` ends the use.
    Window {
        index: u16,
        requests: u16,
        last: bool,
    },
    /// The registration of the fence, or a prod.
    Fence,
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        let (kind, high, low): (u64, u16, u16) = match tag {
            Tag::Receive(index) => (0, 0, index),
            Tag::Send { sends, buffers } => (1, sends, buffers),
            Tag::Window {
                index,
                requests,
                last,
            } => (2 + u64::from(last), requests, index),
            Tag::Fence => (4, 0, 0),
        };
        (kind << 32) | (u64::from(high) << 16) | u64::from(low)
    }
}

impl From<u64> for Tag {
    fn from(id: u64) -> Self {
        let (high, low) = ((id >> 16) as u16, id as u16);
        match id >> 32 {
            0 => Self::Receive(low),
            1 => Self::Send {
                sends: high,
                buffers: low,
            },
            4 => Self::Fence,
            kind => Self::Window {
                index: low,
                requests: high,
                last: kind == 3,
            },
        }
    }
}
