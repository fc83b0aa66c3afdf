// SPDX-License-Identifier: GPL-2.0

//! One transfer to or from the peer's memory, and how queues share it.
//!
//! A queue claims a strip and works through it. The strip of a queue that stops goes to the next
//! queue that is free.

use crate::proto::msg::device::{Access, Done, Extent};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{Error, Memory, HANDSHAKE_TICKS};

/// A place in the peer's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) key: u64,
    pub(super) offset: u32,
}

/// The next piece of a strip, within the lease in `slot`.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) slot: u8,
    pub(super) remote: Extent,
}

/// What is left of one queue's share.
#[derive(Clone, Copy, Default)]
pub(super) struct Strip {
    /// From the start of the transfer.
    pub(super) offset: u32,
    pub(super) len: u32,
    pub(super) piece: Option<Piece>,
}

pub(super) fn is_worth_striping<M: Memory>(len: u32) -> bool {
    len >= 2 * M::STRIP_MIN
}

/// The length of a strip, when so many queues share `len` bytes. It is never 0.
pub(super) fn share<M: Memory>(len: u32, sharers: u32) -> u32 {
    let even = match sharers {
        0 | 1 => len,
        _ => (len / sharers).next_multiple_of(M::STRIP_MIN),
    };
    even.clamp(1, M::EXTENT_MAX)
}

pub(super) struct Transfer<M> {
    pub(super) memory: M,
    pub(super) start: Place,
    pub(super) len: u32,
    pub(super) access: Access,
    /// The operation whose memory it is, if any.
    pub(super) op: Option<u16>,
    /// Bytes that have been given to strips.
    claimed: u32,
    pub(super) moved: u32,
    pub(super) strips: [Strip; CHANNEL_QUEUES],
    /// The queues whose strips are not empty, that have a piece to start, and that have started it.
    pub(super) assigned: QueueSet,
    pub(super) ready: QueueSet,
    pub(super) in_flight: QueueSet,
    /// Whether a piece has ever been in flight.
    pub(super) started: bool,
    /// A piece was being written on a queue that died, and may still land.
    pub(super) doubtful: bool,
    pub(super) result: Option<Result<(), Error>>,
    /// Ticks for which it has had its result and not finished.
    overdue: u8,
}

impl<M: Memory> Transfer<M> {
    /// `start.offset` and `len` are each at most [`BULK_MAX`](crate::proto::msg::BULK_MAX), and `len` is not 0.
    pub(super) fn new(memory: M, start: Place, len: u32, access: Access, op: Option<u16>) -> Self {
        Self {
            memory,
            start,
            len,
            access,
            op,
            claimed: 0,
            moved: 0,
            strips: Default::default(),
            assigned: QueueSet::NONE,
            ready: QueueSet::NONE,
            in_flight: QueueSet::NONE,
            started: false,
            doubtful: false,
            result: None,
            overdue: 0,
        }
    }

    /// Leaves out the first `len` bytes, which have come another way.
    pub(super) fn after(mut self, len: u32) -> Self {
        (self.claimed, self.moved) = (len, len);
        self
    }

    /// Whether no device touches its memory, or the peer's on its behalf.
    pub(super) fn is_quiet(&self) -> bool {
        self.in_flight.is_empty() && !self.doubtful
    }

    /// Its result, once it is quiet.
    pub(super) fn finished(&self) -> Option<Result<(), Error>> {
        self.result.filter(|_| self.is_quiet())
    }

    /// Writes keep to one queue, since only there does a later signal prove that they have landed.
    pub(super) fn is_striped(&self) -> bool {
        self.access == Access::READ && is_worth_striping::<M>(self.len)
    }

    /// Where in the peer's memory a queue goes on.
    pub(super) fn position(&self, queue: usize) -> u32 {
        self.start.offset + self.strips[queue].offset
    }

    /// Gives a free queue, one of `sharers`, the strip of one that is not `running`, or a new one.
    pub(super) fn claim(&mut self, queue: usize, running: QueueSet, sharers: u32) {
        let orphans = self.assigned - running - self.in_flight;
        let (offset, len) = match orphans.into_iter().next() {
            Some(orphan) => {
                self.assigned.set(orphan, false);
                self.ready.set(orphan, false);
                let strip = core::mem::take(&mut self.strips[orphan]);
                (strip.offset, strip.len)
            }
            None => {
                let len = (self.len - self.claimed).min(share::<M>(self.len, sharers));
                self.claimed += len;
                (self.claimed - len, len)
            }
        };
        (self.strips[queue].offset, self.strips[queue].len) = (offset, len);
        self.assigned.set(queue, len > 0);
    }

    /// A queue's piece has ended.
    pub(super) fn done(&mut self, queue: usize, done: Done) {
        self.in_flight.set(queue, false);
        match done {
            Done::Moved(len) => {
                let strip = &mut self.strips[queue];
                let len = len.min(strip.len);
                (strip.offset, strip.len) = (strip.offset + len, strip.len - len);
                self.assigned.set(queue, strip.len > 0);
                self.moved += len;
            }
            Done::Refused => _ = self.result.get_or_insert(Err(Error::Device)),
            Done::Reclaimed => {}
        }
        if self.moved == self.len {
            self.result.get_or_insert(Ok(()));
        }
    }

    /// Returns the queues on which a piece that nobody wants has been in flight for too long.
    pub(super) fn tick(&mut self) -> QueueSet {
        if self.result.is_some() && !self.is_quiet() {
            self.overdue = self.overdue.saturating_add(1);
        }
        let overdue = self.overdue > HANDSHAKE_TICKS;
        // No packet lives this long, and the client must not wait for a dead peer.
        self.doubtful &= !overdue;
        self.in_flight.when(overdue)
    }

    /// A queue is dead, so its piece has to be done again. Returns whether that is a write.
    pub(super) fn queue_down(&mut self, queue: usize) -> bool {
        let was_in_flight = self.in_flight.has(queue);
        self.in_flight.set(queue, false);
        if was_in_flight {
            self.overdue = 0;
        }
        was_in_flight && self.access == Access::WRITE
    }
}
