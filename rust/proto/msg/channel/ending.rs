// SPDX-License-Identifier: GPL-2.0

//! The end of each direction's messages, before the channel itself closes.
//!
//! `Shutdown` says where an end's messages and requests stop. `Discard` says that an end is closing
//! gracefully, and from where it throws the peer's messages away. That end goes on acknowledging
//! records, so that the peer's window stays open for replies.
//!
//! Neither chunk is acknowledged. Each is sent on every new home queue ahead of the stream, the
//! `Ack` and the `Close`, so no chunk whose meaning it changes can overtake it.

use super::context::ChunkWriter;
use crate::proto::msg::frame::{Discard, Shutdown, ALIGN};
use crate::proto::msg::{require, Time, Violation};
use core::ops::RangeInclusive;

/// How the client has closed the channel, if not in the ordinary way.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum CloseMode {
    #[default]
    Ordinary,
    Graceful,
    Abort,
}

/// What each end has said about the end of its messages, and the state of a graceful close or an
/// abort.
#[derive(Default)]
pub(super) struct Ending {
    /// Both nodes have the feature `SHUTDOWN`.
    pub(super) has_feature: bool,
    pub(super) mode: CloseMode,
    /// When a graceful close gives up, or an abort stops waiting for lent memory.
    pub(super) deadline: Option<Time>,
    /// An abort has stopped waiting, and the session has not been told.
    pub(super) is_memory_overdue: bool,
    /// A peer without the feature has been sent the record that makes it acknowledge the rest.
    pub(super) has_asked_for_ack: bool,

    shutdown: Option<Shutdown>,
    discard: Option<Discard>,
    /// One of those two has to be sent. Both are then sent, as far as they exist.
    is_due: bool,

    /// The offset in the peer's `Shutdown`.
    peer_end: Option<u64>,
    peer_discard: Option<Discard>,
    pub(super) is_eof_reported: bool,
}

impl Ending {
    /// Tells a peer that has the feature that no message or request follows the offset `end`.
    pub(super) fn shut_down(&mut self, end: u64) {
        if self.has_feature && self.shutdown.is_none() {
            self.shutdown = Some(Shutdown { end: end.into() });
            self.is_due = true;
        }
    }

    /// Tells the peer that its messages are discarded from the offset `taken` on, and that this
    /// end's stream stops at `end`.
    pub(super) fn start_discarding(&mut self, taken: u64, end: u64) {
        self.discard = Some(Discard {
            taken: taken.into(),
            end: end.into(),
        });
        self.is_due = true;
    }

    pub(super) fn is_discarding(&self) -> bool {
        self.discard.is_some()
    }

    pub(super) fn retransmit(&mut self) {
        self.is_due = self.shutdown.is_some();
    }

    pub(super) fn has_chunks(&self) -> bool {
        self.is_due
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.is_due {
            if let Some(shutdown) = &self.shutdown {
                out.put(shutdown)?;
            }
            if let Some(discard) = &self.discard {
                out.put(discard)?;
            }
            self.is_due = false;
        }
        Some(())
    }

    /// Handles the peer's `Shutdown`. Unless it is a repeat, its offset has to be in `possible`.
    pub(super) fn handle_shutdown(
        &mut self,
        shutdown: &Shutdown,
        possible: RangeInclusive<u64>,
    ) -> Result<(), Violation> {
        let end = shutdown.end.get();
        if let Some(earlier) = self.peer_end {
            return require(end == earlier, "shutdown at a second offset");
        }
        let is_possible = possible.contains(&end) && end % ALIGN as u64 == 0;
        require(is_possible, "shutdown at an impossible offset")?;
        self.peer_end = Some(end);
        Ok(())
    }

    /// Handles the peer's `Discard`. `acked` is the offset that the peer has acknowledged.
    pub(super) fn handle_discard(
        &mut self,
        discard: &Discard,
        acked: u64,
    ) -> Result<(), Violation> {
        if let Some(earlier) = &self.peer_discard {
            return require(earlier == discard, "discard at a second offset");
        }
        let follows_shutdown = self.peer_end.is_some_and(|end| end <= discard.end.get());
        require(follows_shutdown, "discard before a shutdown")?;
        require(
            discard.taken.get() >= acked,
            "discard of what was delivered",
        )?;
        self.peer_discard = Some(*discard);
        Ok(())
    }

    /// Whether the client, which has taken the records before `taken`, has yet to learn that they
    /// include the peer's last message.
    pub(super) fn is_eof_due(&self, taken: u64) -> bool {
        !self.is_eof_reported && self.peer_end.is_some_and(|end| end <= taken)
    }

    /// Whether a message that ends at this offset contradicts the peer's `Shutdown`.
    pub(super) fn is_late(&self, message_end: u64) -> bool {
        self.peer_end.is_some_and(|end| end < message_end)
    }

    /// The offset at which the peer's stream stops, if the peer is closing gracefully.
    pub(super) fn peer_stream_end(&self) -> Option<u64> {
        self.peer_discard.map(|discard| discard.end.get())
    }
}
