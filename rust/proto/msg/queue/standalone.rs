// SPDX-License-Identifier: GPL-2.0

//! Chunks that no channel sends: the session's own, and answers for channels or loans that do not
//! exist. Each queue keeps them until a frame has room, and sends them before its channels' chunks.

use crate::proto::msg::blocks::BlockArray;
use crate::proto::msg::frame::{Close, Down, FrameWriter, Goodbye, Lend, Reset, Speed, ASK, SEEN};
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::{Error, Host};

/// The chunks that are kept without an allocation, so that channels can close when memory is out.
const RESIDENT: usize = 16;

/// A chunk of which a queue may have many waiting.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum StandaloneChunk {
    /// An unused entry.
    #[default]
    None,
    /// A `Reset`: this end has no channel with this ID.
    Reset(u32),
    /// A `Close` that refuses an `Open`: the peer's ID for the channel, and the status.
    RefuseOpen(u32, u16),
    /// A `Lend` that refuses a `Borrow`: the peer's ID for the channel, the slot, and the status.
    RefuseBorrow(u32, u8, u16),
    /// A `Down`: this end has destroyed its end of a queue.
    Down { name: u64, number: u8, ask: bool },
}

impl StandaloneChunk {
    /// Adds the chunk to a frame. Returns `None` if the frame is full.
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
                    flags: if ask { ASK } else { 0 }.into(),
                    number: u32::from(number).into(),
                };
                frame.put(0, &down)
            }
        }
    }
}

/// The standalone chunks that wait in one queue.
pub(crate) struct StandaloneChunks<H: Host> {
    /// The bottom of a stack of `len` chunks, which continues in `overflow`.
    resident: [StandaloneChunk; RESIDENT],
    overflow: BlockArray<H, StandaloneChunk>,
    len: usize,
    limit: usize,
    /// Of these three kinds, only the latest chunk is sent.
    ports: Option<Announcement>,
    speed: Option<Speed>,
    goodbye: Option<Goodbye>,
    /// Some chunk waits. This saves each frame from testing all the fields.
    pub(super) has_pending: bool,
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

    fn last(&self) -> Option<StandaloneChunk> {
        let index = self.len.checked_sub(1)?;
        let in_overflow = || self.overflow.get(index - RESIDENT);
        self.resident.get(index).or_else(in_overflow).copied()
    }

    /// Adds a chunk, unless it repeats the last. Fails with [`Error::Protocol`] at the limit, which
    /// a peer reaches only if it provokes answers faster than it receives them.
    pub(super) fn push(&mut self, chunk: StandaloneChunk) -> Result<(), Error> {
        if self.last() == Some(chunk) {
            return Ok(());
        }
        if self.len >= self.limit {
            return Err(Error::Protocol);
        }
        match self.len.checked_sub(RESIDENT) {
            None => self.resident[self.len] = chunk,
            Some(index) => *self.overflow.get_or_alloc(index)? = chunk,
        }
        self.len += 1;
        self.has_pending = true;
        Ok(())
    }

    pub(crate) fn send_ports(&mut self, ports: Announcement) {
        self.ports = Some(ports);
        self.has_pending = true;
    }

    pub(crate) fn send_speed(&mut self, bytes_per_ms: u32) {
        self.speed.insert(Speed::default()).bytes_per_ms = bytes_per_ms.into();
        self.has_pending = true;
    }

    pub(crate) fn send_goodbye(&mut self, flags: u32) {
        self.goodbye.insert(Goodbye::default()).flags = flags.into();
        self.has_pending = true;
    }

    /// Adds the waiting chunks to a frame. Returns `None` if some did not fit.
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
