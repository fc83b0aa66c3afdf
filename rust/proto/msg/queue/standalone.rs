// SPDX-License-Identifier: GPL-2.0

//! Chunks that come from no channel, and wait for a queue's frames.

use crate::proto::msg::blocks::BlockArray;
use crate::proto::msg::frame::{Close, Down, FrameWriter, Goodbye, Lend, Reset, Speed, ASK, SEEN};
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::{Error, Host};

/// Notices that need no allocation, so that closing a channel does not when memory is out.
const RESIDENT: usize = 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum StandaloneChunk {
    #[default]
    None,
    /// This end has no channel of that ID.
    Reset(u32),
    /// It refuses the peer's channel, with this status.
    RefuseOpen(u32, u16),
    /// It has nothing to lend the peer's channel in this slot, with this status.
    RefuseBorrow(u32, u8, u16),
    /// It has destroyed its end of a queue.
    Down { name: u64, number: u8, ask: bool },
}

impl StandaloneChunk {
    fn transmit(self, frame: &mut FrameWriter<'_>) -> Option<()> {
        match self {
            Self::None => Some(()),
            Self::Reset(channel) => frame.put(channel, &Reset::default()),
            Self::RefuseOpen(channel, status) => {
                let close = Close {
                    status: status.into(),
                    flags: SEEN.into(),
                    ..Close::default()
                };
                frame.put(channel, &close)
            }
            Self::RefuseBorrow(channel, slot, status) => {
                let lend = Lend {
                    slot,
                    status: status.into(),
                    ..Lend::default()
                };
                frame.put(channel, &lend)
            }
            Self::Down { name, number, ask } => {
                let down = Down {
                    name: name.into(),
                    flags: (u32::from(ask) * ASK).into(),
                    number: u32::from(number).into(),
                };
                frame.put(0, &down)
            }
        }
    }
}

pub(super) struct StandaloneChunks<H: Host> {
    /// A stack, which goes on in `overflow`.
    resident: [StandaloneChunk; RESIDENT],
    overflow: BlockArray<H, StandaloneChunk>,
    len: usize,
    limit: usize,
    ports: Option<Announcement>,
    speed: Option<Speed>,
    goodbye: Option<Goodbye>,
    has_pending: bool,
}

impl<H: Host> StandaloneChunks<H> {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            resident: Default::default(),
            overflow: BlockArray::default(),
            len: 0,
            limit,
            ports: None,
            speed: None,
            goodbye: None,
            has_pending: false,
        }
    }

    pub(super) fn has_pending(&self) -> bool {
        self.has_pending
    }

    fn last(&self) -> Option<StandaloneChunk> {
        let index = self.len.checked_sub(1)?;
        let overflown = || self.overflow.get(index - RESIDENT);
        self.resident.get(index).or_else(overflown).copied()
    }

    /// Fails with [`Error::Protocol`] if the peer draws notices faster than it takes them.
    pub(super) fn push(&mut self, chunk: StandaloneChunk) -> Result<(), Error> {
        if self.last() == Some(chunk) {
            return Ok(());
        }
        *match self.len.checked_sub(RESIDENT) {
            _ if self.len >= self.limit => return Err(Error::Protocol),
            None => &mut self.resident[self.len],
            Some(index) => self.overflow.get_or_alloc(index)?,
        } = chunk;
        (self.len, self.has_pending) = (self.len + 1, true);
        Ok(())
    }

    pub(super) fn set_ports(&mut self, ports: Announcement) {
        (self.ports, self.has_pending) = (Some(ports), true);
    }

    pub(super) fn set_speed(&mut self, speed: Speed) {
        (self.speed, self.has_pending) = (Some(speed), true);
    }

    pub(super) fn set_goodbye(&mut self, goodbye: Goodbye) {
        (self.goodbye, self.has_pending) = (Some(goodbye), true);
    }

    pub(super) fn transmit(&mut self, frame: &mut FrameWriter<'_>) -> Option<()> {
        while let Some(chunk) = self.last() {
            chunk.transmit(frame)?;
            self.len -= 1;
        }
        self.overflow = BlockArray::default();
        if let Some(ports) = &self.ports {
            ports.transmit(frame)?;
            self.ports = None;
        }
        if let Some(speed) = &self.speed {
            frame.put(0, speed)?;
            self.speed = None;
        }
        if let Some(goodbye) = &self.goodbye {
            frame.put(0, goodbye)?;
            self.goodbye = None;
        }
        self.has_pending = false;
        Some(())
    }
}
