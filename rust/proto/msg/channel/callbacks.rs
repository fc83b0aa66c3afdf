// SPDX-License-Identifier: GPL-2.0

//! Who is making a channel's callbacks, and what the client has been told.

use super::events::{ChannelEvent, DueEvent};
use crate::proto::msg::{Error, Host, Outcome};
use core::mem::{replace, take};

/// The outcomes in the order of the stream: delivered messages come first, and so on.
const OUTCOMES: [Outcome; 3] = [Outcome::Delivered, Outcome::Unknown, Outcome::NotDelivered];

/// The right to make a channel's callbacks, with what they need.
///
/// Each channel has exactly one. A caller takes it out of the channel under the lock and keeps it
/// while the lock is dropped, so the callbacks of a channel never run concurrently.
pub struct ChannelCallbacks<H: Host> {
    /// The client's functions.
    pub handler: H::Handler,
    /// Holds the current message's copied bytes, so that the client can read them with no lock.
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

/// The state of a channel's callbacks.
pub(super) struct CallbackState<H: Host> {
    /// `None` while a caller has taken them, and after the last event.
    callbacks: Option<ChannelCallbacks<H>>,
    /// The host has been woken, or is already taking events, and so needs no wake-up.
    is_awake: bool,
    /// The queue that is calling the channel will make the callbacks that are due.
    is_wake_deferred: bool,
    /// The caller that has the callbacks must not sleep.
    is_in_atomic_context: bool,

    /// The client has opened or accepted the channel, and so has to close it.
    is_owned: bool,
    /// [`ChannelEvent::Accept`] has been reported and not answered.
    is_accepting: bool,
    connected_due: bool,
    is_connected_reported: bool,
    is_disconnected_reported: bool,
    has_client_closed: bool,
    is_closed_reported: bool,

    /// The number of plain messages with each of [`OUTCOMES`] that have not been reported.
    outcomes: [u64; 3],
    /// `Some` from a call that failed with `Error::Again` until [`ChannelEvent::Writable`].
    shortage: Option<Shortage>,
}

impl<H: Host> CallbackState<H> {
    pub(super) fn new(is_opener: bool) -> Self {
        Self {
            callbacks: None,
            is_awake: false,
            is_wake_deferred: false,
            is_in_atomic_context: false,
            is_owned: is_opener,
            is_accepting: false,
            connected_due: false,
            is_connected_reported: false,
            is_disconnected_reported: false,
            has_client_closed: false,
            is_closed_reported: false,
            outcomes: [0; 3],
            shortage: None,
        }
    }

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

    pub(super) fn release(&mut self, callbacks: ChannelCallbacks<H>) {
        self.is_awake = false;
        self.is_in_atomic_context = false;
        self.callbacks = Some(callbacks);
    }

    /// Stores the callbacks of a new channel.
    pub(super) fn install(&mut self, callbacks: ChannelCallbacks<H>) {
        self.callbacks = Some(callbacks);
    }

    pub(super) fn is_awake(&self) -> bool {
        self.is_awake
    }

    pub(super) fn is_in_atomic_context(&self) -> bool {
        self.is_in_atomic_context
    }

    /// Marks the host as awake. Returns whether it was not, and so has to be woken.
    pub(super) fn wake(&mut self) -> bool {
        !replace(&mut self.is_awake, true)
    }

    pub(super) fn set_wake_deferred(&mut self, is_deferred: bool) {
        self.is_wake_deferred = is_deferred;
    }

    pub(super) fn take_wake_deferred(&mut self) -> bool {
        take(&mut self.is_wake_deferred)
    }

    pub(super) fn is_owned(&self) -> bool {
        self.is_owned
    }

    pub(super) fn is_accepting(&self) -> bool {
        self.is_accepting
    }

    pub(super) fn is_connected_reported(&self) -> bool {
        self.is_connected_reported
    }

    /// Whether the client has an event due, or waits for [`ChannelEvent::Writable`].
    pub(super) fn has_pending(&self) -> bool {
        self.connected_due | self.has_outcomes() | self.shortage.is_some()
    }

    pub(super) fn report_accept(&mut self) -> ChannelEvent<H> {
        self.is_accepting = true;
        ChannelEvent::Accept
    }

    pub(super) fn on_accept_answered(&mut self, is_accepted: bool) {
        self.is_accepting = false;
        self.is_owned |= is_accepted;
        self.connected_due |= is_accepted;
    }

    pub(super) fn on_accepted_by_peer(&mut self) {
        self.connected_due = true;
    }

    pub(super) fn is_connected_due(&self) -> bool {
        self.connected_due && !self.has_client_closed
    }

    pub(super) fn report_connected(&mut self) -> ChannelEvent<H> {
        self.connected_due = false;
        self.is_connected_reported = true;
        ChannelEvent::Connected
    }

    /// Whether the client is connected as far as it knows, and so may be given signals.
    pub(super) fn takes_signals(&self) -> bool {
        self.is_connected_reported && !self.has_client_closed && !self.is_disconnected_reported
    }

    pub(super) fn on_client_close(&mut self) {
        self.has_client_closed = true;
    }

    /// The event that is due once the channel has ended and has given everything back.
    pub(super) fn final_event(&self) -> Option<DueEvent> {
        if self.is_closed_reported {
            None
        } else if self.has_client_closed || !self.is_owned {
            Some(DueEvent::Closed)
        } else {
            (!self.is_disconnected_reported).then_some(DueEvent::Disconnected)
        }
    }

    pub(super) fn report_disconnected(&mut self, error: Error) -> ChannelEvent<H> {
        self.is_disconnected_reported = true;
        ChannelEvent::Disconnected(error)
    }

    pub(super) fn report_closed(&mut self) -> ChannelEvent<H> {
        self.is_closed_reported = true;
        ChannelEvent::Closed {
            owned: self.is_owned,
        }
    }

    /// Records that `count` more plain messages had this outcome.
    pub(super) fn add_outcomes(&mut self, outcome: Outcome, count: u64) {
        if let Some(index) = OUTCOMES.iter().position(|&known| known == outcome) {
            self.outcomes[index] += count;
        }
    }

    pub(super) fn has_outcomes(&self) -> bool {
        self.outcomes[0] | self.outcomes[1] | self.outcomes[2] != 0
    }

    pub(super) fn report_outcomes(&mut self) -> ChannelEvent<H> {
        let index = self
            .outcomes
            .iter()
            .position(|&count| count > 0)
            .unwrap_or(0);
        let count = self.outcomes[index].min(u32::MAX.into());
        self.outcomes[index] -= count;
        ChannelEvent::Sent(count as u32, OUTCOMES[index])
    }

    pub(super) fn shortage(&self) -> Option<Shortage> {
        self.shortage
    }

    pub(super) fn await_stream_room(&mut self, record_size: u64) {
        let smallest = &mut self.shortage.get_or_insert_default().record_size;
        if *smallest == 0 || (record_size as u32) < *smallest {
            *smallest = record_size as u32;
        }
    }

    pub(super) fn await_operation_room(&mut self, is_reply: bool) {
        let shortage = self.shortage.get_or_insert_default();
        shortage.reply |= is_reply;
        shortage.operation |= !is_reply;
    }

    pub(super) fn await_bulk_tables(&mut self) {
        self.shortage.get_or_insert_default().bulk_tables = true;
    }

    pub(super) fn report_writable(&mut self) -> ChannelEvent<H> {
        self.shortage = None;
        ChannelEvent::Writable
    }
}
