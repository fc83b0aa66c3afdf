// SPDX-License-Identifier: GPL-2.0

//! The stream that this end receives, and its acknowledgements.

use super::record::{Record, RecordKind, HEADER_SIZE, PROMPT};
use super::ring::ByteRing;
use crate::proto::msg::channel::{ChunkWriter, Urgency};
use crate::proto::msg::frame::{Ack, FrameWriter, Rewind, ALIGN};
use crate::proto::msg::{require, Host, Violation};

/// The most records that [`Inbound::next_bulk_record`] reads, which bounds its time under the lock.
const LOOKAHEAD: usize = 8;

/// The bytes that have arrived and that the client has not taken.
///
/// The record at `taken` is the *head*: the next to be delivered.
///
/// # Invariants
///
/// `taken <= checked <= received <= taken + window`, and the records between `taken` and `checked`
/// are whole and have valid headers.
pub(crate) struct Inbound<H: Host> {
    ring: ByteRing<H>,
    /// The client has taken, or this end has skipped, every record before this offset.
    taken: u64,
    /// The end of the last record that has arrived whole.
    checked: u64,
    /// The first byte that has not arrived.
    received: u64,
    /// The end of the furthest `Data` that was dropped because an elastic channel's ring was full.
    dropped_end: u64,
    /// The value of `taken` in the last `Ack` that was sent.
    acked: u64,
    /// How soon an `Ack` has to be sent, even if it only repeats the last.
    pub(crate) ack_urgency: Urgency,
    rewind_due: bool,
}

impl_default!(Inbound<H>: ring, taken, checked, received, dropped_end, acked, ack_urgency,
    rewind_due);

impl<H: Host> Inbound<H> {
    /// The size of the ring, which in an elastic channel may be less than the window.
    pub(crate) fn capacity(&self) -> usize {
        self.ring.len()
    }

    /// Moves to `ring` if that can hold the backlog, and leaves the old ring there.
    pub(crate) fn swap_ring(&mut self, ring: &mut ByteRing<H>) {
        self.ring.swap_keeping(ring, self.taken..self.received);
    }

    pub(crate) fn taken(&self) -> u64 {
        self.taken
    }

    pub(crate) fn received(&self) -> u64 {
        self.received
    }

    /// The bytes that have arrived and wait for the client.
    pub(crate) fn backlog(&self) -> u64 {
        self.received - self.taken
    }

    /// If dropped bytes are still missing, the size of a ring that would hold them.
    pub(crate) fn needed_capacity(&self) -> Option<u64> {
        (self.dropped_end > self.received).then(|| self.dropped_end - self.taken)
    }

    /// Stores the bytes of a `Data` chunk, except those that have arrived before. Returns false if
    /// the chunk was dropped, because the ring is too small for it or for an earlier chunk.
    pub(crate) fn store(
        &mut self,
        offset: u64,
        bytes: &[u8],
        window: u32,
    ) -> Result<bool, Violation> {
        // Once this end has dropped a chunk, the gaps before later chunks are not the peer's fault.
        let is_in_order = offset <= self.received;
        require(is_in_order || self.dropped_end != 0, "gap in a stream")?;
        require(offset % ALIGN as u64 == 0, "misaligned data")?;
        let end = offset.saturating_add(bytes.len() as u64);
        let needed = end.saturating_sub(self.taken);
        require(needed <= window.into(), "data beyond the window")?;
        if !is_in_order || needed > self.ring.len() as u64 {
            self.dropped_end = self.dropped_end.max(end);
            return Ok(false);
        }
        let repeated = usize::try_from(self.received - offset).unwrap_or(usize::MAX);
        let new_bytes = bytes.get(repeated..).unwrap_or(&[]);
        self.ring.write(self.received, new_bytes);
        self.received += new_bytes.len() as u64;
        while self.checked < self.received {
            let end = self.checked + self.ring.read_record(self.checked)?.size();
            if end > self.received {
                break;
            }
            self.checked = end;
        }
        Ok(true)
    }

    /// Stores one whole record that the caller has checked, if the ring is empty and large enough.
    #[inline(always)]
    pub(crate) fn store_record(&mut self, bytes: &[u8]) -> Option<()> {
        (self.taken == self.received && bytes.len() <= self.ring.len()).then(|| {
            self.ring.write(self.received, bytes);
            self.received += bytes.len() as u64;
            self.checked = self.received;
        })
    }

    /// The record at `offset`, if it has arrived whole. `offset` is a record boundary, and is not
    /// before the head.
    pub(crate) fn record(&self, offset: u64) -> Option<Record> {
        if offset >= self.checked {
            return None;
        }
        self.ring.read_record(offset).ok()
    }

    pub(crate) fn head(&self) -> Option<Record> {
        self.record(self.taken)
    }

    /// Whether the head has arrived whole.
    pub(crate) fn has_head(&self) -> bool {
        self.taken < self.checked
    }

    /// The offset and the bulk length of the first record after the head that has bulk data.
    pub(crate) fn next_bulk_record(&self) -> Option<(u64, u32)> {
        let mut offset = self.taken + self.head()?.size();
        for _ in 0..LOOKAHEAD {
            let record = self.record(offset)?;
            if record.bulk_len > 0 && !record.is_void() {
                return Some((offset, record.bulk_len));
            }
            offset += record.size();
        }
        None
    }

    /// The request ID of the record at `offset`, or 0 if the record is a message.
    pub(crate) fn request_id(&self, offset: u64, record: &Record) -> u64 {
        if record.kind == RecordKind::Message {
            return 0;
        }
        u64::from_le_bytes(self.ring.word(offset + HEADER_SIZE))
    }

    /// Copies as much of a record's inline part as fits into `to`, and returns the length.
    pub(crate) fn copy_data(&self, offset: u64, record: &Record, to: &mut [u8]) -> usize {
        let len = record.len.min(to.len());
        self.ring.read(offset + record.data_start(), &mut to[..len]);
        len
    }

    /// Marks the record at `offset`, so that it is skipped when it becomes the head.
    pub(crate) fn make_void(&mut self, offset: u64) {
        self.ring.make_void(offset);
    }

    /// Moves past the head, and decides how soon to acknowledge it. With `is_ack_lazy`, the peer is
    /// known not to be waiting for the `Ack`, even if the record is `PROMPT`.
    pub(crate) fn pop(&mut self, head: &Record, window: u32, is_ack_lazy: bool) {
        self.taken += head.size();
        // A record that was delivered from its frame has never been in the ring.
        if self.checked < self.taken {
            self.checked = self.taken;
            self.received = self.taken;
        }
        // Up to a quarter of the window may stay unacknowledged without blocking the sender, since
        // the largest record fits into three quarters of the smallest window.
        let urgency = if self.taken - self.acked >= u64::from(window / 4) {
            Urgency::Packed
        } else if head.flags & PROMPT == 0 {
            Urgency::None
        } else if is_ack_lazy {
            Urgency::Lazy
        } else {
            Urgency::Packed
        };
        self.ack_urgency = self.ack_urgency.max(urgency);
    }

    /// Whether [`Self::flush_ack`] would make an `Ack` go out sooner.
    pub(crate) fn is_ack_delayed(&self) -> bool {
        self.taken != self.acked && self.ack_urgency < Urgency::Packed
    }

    /// Schedules an `Ack` if any record has been taken since the last one.
    pub(crate) fn flush_ack(&mut self) {
        if self.taken != self.acked {
            self.ack_urgency = Urgency::Packed;
        }
    }

    /// Adds an `Ack` to the frame if one is due, or if there is anything new to acknowledge.
    pub(crate) fn transmit_ack(
        &mut self,
        remote_id: u32,
        frame: &mut FrameWriter<'_>,
    ) -> Option<()> {
        if self.ack_urgency != Urgency::None || self.taken != self.acked {
            let taken = self.taken.into();
            frame.put(remote_id, &Ack { taken })?;
            self.ack_urgency = Urgency::None;
            self.acked = self.taken;
        }
        Some(())
    }

    /// Schedules a `Rewind` if dropped bytes are still missing.
    pub(crate) fn request_rewind(&mut self) {
        self.rewind_due |= self.needed_capacity().is_some();
    }

    pub(crate) fn is_rewind_due(&self) -> bool {
        self.rewind_due
    }

    pub(crate) fn transmit_rewind(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.rewind_due {
            let offset = self.received.into();
            out.put(&Rewind { offset })?;
            self.rewind_due = false;
        }
        Some(())
    }
}
