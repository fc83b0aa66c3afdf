// SPDX-License-Identifier: GPL-2.0

//! The use of the eager keys that the peer has sent: transfers by them, and their return.

use crate::proto::msg::channel::context::ChunkWriter;
use crate::proto::msg::device::{
    Access, DeviceRefusal, DmaContext, LocalRange, MrJob, MrPriority, QueueDevice, RemoteRange,
};
use crate::proto::msg::frame::{Key, Release, ReturnKeys};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};

/// Memory that the peer has lent by a `Key` chunk.
#[derive(Clone, Copy)]
pub(super) struct PeerKey {
    pub(super) range: RemoteRange,
    /// The peer's name for the key, which the `Release` repeats.
    handle: u32,
    /// The queue that brought the key. The key is valid on no other.
    queue: u8,
}

impl PeerKey {
    pub(super) fn new(queue: usize, key: &Key) -> Self {
        Self {
            range: RemoteRange {
                addr: key.addr.get(),
                rkey: key.rkey.get(),
                len: key.len.get(),
            },
            handle: key.handle.get(),
            queue: queue as u8,
        }
    }

    pub(super) fn queue(&self) -> usize {
        self.queue.into()
    }

    /// Gives the key back, and makes the frame a SEND with invalidate if it can be one.
    ///
    /// After a reply's bulk data has been written to the key, `record` is the reply's offset and
    /// `written` is the number of bytes. After a read, both are 0.
    pub(super) fn release(
        &self,
        record: u64,
        written: u32,
        out: &mut ChunkWriter<'_, '_>,
    ) -> Option<()> {
        let release = Release {
            record: record.into(),
            written: written.into(),
            rkey: self.range.rkey.into(),
            handle: self.handle.into(),
            reserved: 0.into(),
        };
        out.put(&release)?;
        if out.frame.may_invalidate {
            out.frame.invalidate.get_or_insert(self.range.rkey);
        }
        Some(())
    }
}

/// Counts the reads and writes by the peer's keys on each queue, so that the peer's `RecallKeys`
/// is answered only when none is in flight.
#[derive(Default)]
pub(super) struct KeyTransfers {
    /// Indexed by queue.
    in_flight: [u16; CHANNEL_QUEUES],
    /// The queues on which a `RecallKeys` waits for transfers to complete.
    recalled: QueueSet,
    /// The queues on which a `ReturnKeys` has to be sent.
    return_due: QueueSet,
    /// The queues that have brought a `Key` or a `RecallKeys`.
    used: QueueSet,
}

impl KeyTransfers {
    /// Posts a read or write by key, and returns the number of bytes that it covers.
    pub(super) fn post<M, D: QueueDevice<M>>(
        &mut self,
        local: LocalRange<'_, M>,
        remote: RemoteRange,
        access: Access,
        job: MrJob,
        dma: &mut DmaContext<'_, D>,
    ) -> Result<u32, DeviceRefusal> {
        let in_flight = &mut self.in_flight[dma.queue];
        // A channel's reserve has only one MR for transfers by key.
        let priority = if *in_flight == 0 {
            dma.priority
        } else {
            MrPriority::Needed
        };
        let token = dma.token(job);
        let device = &mut *dma.device;
        let len = device.transfer(local, remote, access, priority, token)?;
        *in_flight += 1;
        Ok(len)
    }

    pub(super) fn handle_completion(&mut self, queue: usize) {
        self.in_flight[queue] = self.in_flight[queue].saturating_sub(1);
        self.answer_recall_if_drained(queue);
    }

    pub(super) fn is_quiescent(&self) -> bool {
        self.in_flight == [0; CHANNEL_QUEUES]
    }

    /// The queues on which a transfer is in flight.
    pub(super) fn busy_queues(&self) -> QueueSet {
        self.used.filter(|queue| self.in_flight[queue] > 0)
    }

    pub(super) fn mark_used(&mut self, queue: usize) {
        self.used.set(queue, true);
    }

    /// The queues on which the peer may have lent keys.
    pub(super) fn used_queues(&self) -> QueueSet {
        self.used
    }

    /// Handles a `RecallKeys`. Returns false if an earlier one on the queue is still unanswered.
    pub(super) fn handle_recall(&mut self, queue: usize) -> bool {
        if (self.recalled | self.return_due).contains(queue) {
            return false;
        }
        self.used.set(queue, true);
        self.recalled.set(queue, true);
        self.answer_recall_if_drained(queue);
        true
    }

    fn answer_recall_if_drained(&mut self, queue: usize) {
        if self.recalled.contains(queue) && self.in_flight[queue] == 0 {
            self.recalled.set(queue, false);
            self.return_due.set(queue, true);
        }
    }

    pub(super) fn handle_queue_down(&mut self, queue: usize) {
        self.in_flight[queue] = 0;
        self.recalled.set(queue, false);
        self.return_due.set(queue, false);
        self.used.set(queue, false);
    }

    /// The queues on which a `ReturnKeys` has to be sent.
    pub(super) fn pending_chunks(&self) -> QueueSet {
        self.return_due
    }

    pub(super) fn transmit(&mut self, out: &mut ChunkWriter<'_, '_>) -> Option<()> {
        if self.return_due.contains(out.queue) {
            out.put(&ReturnKeys::default())?;
            self.return_due.set(out.queue, false);
        }
        Some(())
    }
}
