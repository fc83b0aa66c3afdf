// SPDX-License-Identifier: GPL-2.0

//! Who is making a channel's callbacks, and what the client has been told.

use super::events::{ChannelEvent, DueEvent};
use crate::proto::msg::{Error, Host, Outcome};
use core::mem::replace;

/// The outcomes in the order of the stream: delivered messages come first, and so on.
const OUTCOMES: [Outcome; 3] = [Outcome::Delivered, Outcome::Unknown, Outcome::NotDelivered];

/// The right to make a channel's callbacks, with what they need.
///
/// Each channel has exactly one. A caller takes it out of the channel under the lock and keeps it
/// while the lock is dropped, so the callbacks of a channel never run concurrently.
pub struct ChannelCallbacks<H: Host> {
    /// The client's functions.
    pub handler: H::Handler,
    /// Holds the current message's inline part, so that the client can read it with no lock.
    pub scratch: H::Array<u8>,
}

/// What was lacking for the calls that have failed with `Error::Again`.
#[derive(Clone, Copy, Default)]
pub(super) struct Shortage {
    /// The size of the smallest record that found no room in the stream, or 0.
    pub(super) record_size: u32,
    /// An operation other than a reply found no room in the table of operations.
    pub(super) operation: bool,
    /// A reply found no room in the table of operations.
    pub(super) reply: bool,
    /// The bulk tables were not allocated.
    pub(super) bulk_tables: bool,
}

/// Keeps a channel's [`ChannelCallbacks`], and tracks whether the host needs a wake-up to use them.
pub(super) struct CallbackState<H: Host> {
    /// `None` while a caller has taken them, and after the last event.
    callbacks: Option<ChannelCallbacks<H>>,
    /// The host has been woken, or is already taking events, and so needs no wake-up.
    is_awake: bool,
    /// The caller that has the callbacks must not sleep.
    is_in_atomic_context: bool,
}

impl_default!(CallbackState<H>: callbacks, is_awake, is_in_atomic_context);

impl<H: Host> CallbackState<H> {
    /// Takes the right to make callbacks, unless another caller has it.
    pub(super) fn acquire(&mut self, is_atomic_context: bool) -> Option<ChannelCallbacks<H>> {
        // A thread that has been woken will make the callbacks.
        if is_atomic_context && self.is_awake {
            return None;
        }
        let callbacks = self.callbacks.take()?;
        self.is_awake = true;
        self.is_in_atomic_context = is_atomic_context;
        Some(callbacks)
    }

    /// Stores the callbacks of a new channel, or takes them back after [`Self::acquire`].
    pub(super) fn release(&mut self, callbacks: ChannelCallbacks<H>) {
        self.is_awake = false;
        self.is_in_atomic_context = false;
        self.callbacks = Some(callbacks);
    }

    pub(super) fn is_awake(&self) -> bool {
        self.is_awake
    }

    pub(super) fn is_in_atomic_context(&self) -> bool {
        self.is_in_atomic_context
    }

    /// Marks the host as awake. Returns whether the host has to be woken.
    pub(super) fn wake(&mut self) -> bool {
        !replace(&mut self.is_awake, true)
    }
}

/// The calls that a client may make on an open channel.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CallPermit {
    /// The client has not been told that the channel is connected.
    #[default]
    NotYet,
    All,
    /// The client has shut its messages and requests down.
    AllButMessages,
    /// The client is closing the channel gracefully.
    NoMore,
}

/// In [`ClientState::rare`]: [`ChannelEvent::Connected`] is due.
const CONNECTED_DUE: u8 = 1;
/// In [`ClientState::rare`]: the peer has shut down, or either end is closing gracefully.
const ENDING: u8 = 2;

/// What the client has done and has been told. This is plain data, which only the channel changes.
#[derive(Default)]
pub(super) struct ClientState {
    /// The client has opened or accepted the channel, and so has to close it.
    pub(super) is_owned: bool,
    /// [`ChannelEvent::Accept`] has been reported and not answered.
    pub(super) is_accepting: bool,
    /// The states that keep the channel off its fast path. They share a byte, which each message
    /// tests.
    rare: u8,
    pub(super) permit: CallPermit,
    pub(super) is_disconnected_reported: bool,
    pub(super) has_closed: bool,
    pub(super) is_closed_reported: bool,

    /// The number of plain messages whose outcome has not been reported, indexed by [`Outcome`].
    outcomes: [u64; 3],
    /// `Some` from a call that failed with `Error::Again` until [`ChannelEvent::Writable`].
    pub(super) shortage: Option<Shortage>,
    /// The error for [`ChannelEvent::Disconnected`]. The first error is kept.
    pub(super) error: Option<Error>,
}

impl ClientState {
    /// Whether the client has an event due, or waits for [`ChannelEvent::Writable`].
    pub(super) fn has_pending(&self) -> bool {
        (self.rare != 0) | self.has_outcomes() | self.shortage.is_some()
    }

    pub(super) fn is_connected_due(&self) -> bool {
        self.rare & CONNECTED_DUE != 0
    }

    pub(super) fn set_connected_due(&mut self) {
        self.rare |= CONNECTED_DUE;
    }

    pub(super) fn on_connected_reported(&mut self) {
        self.rare &= !CONNECTED_DUE;
        self.permit = CallPermit::All;
    }

    /// Whether the peer has shut down, or either end is closing gracefully.
    pub(super) fn is_ending(&self) -> bool {
        self.rare & ENDING != 0
    }

    pub(super) fn set_ending(&mut self) {
        self.rare |= ENDING;
    }

    /// Whether the client is connected as far as it knows, and so may be given signals and the
    /// end of the stream.
    pub(super) fn takes_signals(&self) -> bool {
        self.permit != CallPermit::NotYet && !self.has_closed && !self.is_disconnected_reported
    }

    /// The event that is due once the channel has ended and has given everything back.
    pub(super) fn final_event(&self) -> Option<DueEvent> {
        if self.is_closed_reported {
            None
        } else if self.has_closed || !self.is_owned {
            Some(DueEvent::Closed)
        } else {
            (!self.is_disconnected_reported).then_some(DueEvent::Disconnected)
        }
    }

    /// Records that `count` more plain messages had this outcome.
    pub(super) fn add_outcomes(&mut self, outcome: Outcome, count: u64) {
        self.outcomes[outcome as usize] += count;
    }

    pub(super) fn has_outcomes(&self) -> bool {
        self.outcomes[0] | self.outcomes[1] | self.outcomes[2] != 0
    }

    /// Returns the [`ChannelEvent::Sent`] for the oldest unreported messages.
    pub(super) fn take_outcomes<H: Host>(&mut self) -> ChannelEvent<H> {
        let is_due = |outcome: &Outcome| self.outcomes[*outcome as usize] > 0;
        let outcome = OUTCOMES.into_iter().find(is_due).unwrap_or(OUTCOMES[0]);
        let count = self.outcomes[outcome as usize].min(u32::MAX.into());
        self.outcomes[outcome as usize] -= count;
        ChannelEvent::Sent(count as u32, outcome)
    }
}
