// SPDX-License-Identifier: GPL-2.0

//! What a channel passes to its parts while a queue is calling: the queue's frame and device.

use crate::proto::msg::device::{DeviceRefusal, QueueDevice};
use crate::proto::msg::frame::{ChunkBody, FrameWriter};
use crate::proto::msg::Host;

/// Adds one channel's chunks to the frame that a queue is filling.
pub(super) struct ChunkWriter<'a, 'f> {
    pub(super) frame: &'a mut FrameWriter<'f>,
    /// The queue's index in the channel.
    pub(super) queue: usize,
    /// The peer's ID for the channel, to which the chunks are addressed.
    pub(super) remote_id: u32,
}

impl ChunkWriter<'_, '_> {
    /// Adds a chunk, or returns `None` if the frame is full.
    pub(super) fn put(&mut self, body: &impl ChunkBody) -> Option<()> {
        self.frame.put(self.remote_id, body)
    }
}

/// Short for a [`QueueDevice`] that works with the memory of the host `H`.
pub(crate) trait Device<H: Host>: QueueDevice<H::Memory> {}

impl<H: Host, D: QueueDevice<H::Memory>> Device<H> for D {}

/// The result of posting work to a device. Work that the device has refused stays pending.
pub(super) type PostResult = Result<(), DeviceRefusal>;
