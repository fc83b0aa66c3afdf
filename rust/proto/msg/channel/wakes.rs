// SPDX-License-Identifier: GPL-2.0

//! What a channel needs from its host, its queues and its session after a call.
//!
//! Code under the channel's lock cannot take the lock of a queue or a session. It records what it
//! needs in these types, and the host acts on them.

use crate::proto::msg::set::QueueSet;

/// The wake-ups that the host has to perform. Each need is reported only once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, zerocopy_derive::IntoBytes)]
#[repr(C, align(8))]
pub struct Wakes {
    /// Call [`start_callbacks`](super::Channel::start_callbacks) from a context that may sleep.
    pub client: bool,
    /// A loan may have ended. Wake the threads that wait for [`is_lent`](super::Channel::is_lent)
    /// to become false.
    pub revokers: bool,
    /// Wake the session, which then asks the channel what it needs.
    pub session: bool,
    /// Set the channel's timer to [`deadline`](super::Channel::deadline), and call
    /// [`expire`](super::Channel::expire) when it fires.
    pub timer: bool,
    /// Bytes of the stream that will be retransmitted, for the host's counter.
    pub retransmitted: u32,
}

impl Wakes {
    /// Whether any field is set. One comparison tests them all, since this runs after every call.
    pub fn is_any(self) -> bool {
        let word: u64 = zerocopy::transmute!(self);
        word != 0
    }
}

/// How soon a channel needs a queue to send a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The channel has nothing to send.
    #[default]
    None,
    /// The channel has only an `Ack`, which may wait to share a frame with the next message.
    Lazy,
    /// The channel has plain messages or an `Ack`. A busy queue may delay them to fill its frames.
    Packed,
    /// The queue must not delay the frame, since that would add a round trip to an operation.
    Now,
}

/// Asks a queue to schedule a channel more urgently than it already has.
#[derive(Clone, Copy, Debug)]
pub struct ScheduleRequest {
    /// This end's ID for the channel.
    pub(crate) id: u32,
    pub(crate) urgency: Urgency,
    /// The channel has no request for another queue, so the host need not poll it again.
    pub is_last: bool,
}

/// The result of a tick, for a channel or for one of its parts.
#[derive(Default)]
pub(crate) struct TickResult {
    /// The queues that have to be destroyed to get memory back from the peer or the device.
    pub(crate) overdue: QueueSet,
    pub(crate) wants_another: bool,
}
