// SPDX-License-Identifier: GPL-2.0

//! Chunks that come from no channel, and wait for a queue's frames.

use crate::proto::msg::blocks::Blocks;
use crate::proto::msg::frame::{Close, Down, Goodbye, Lend, Reset, Speed, Writer, ASK, SEEN};
use crate::proto::msg::ports::Announcement;
use crate::proto::msg::{Error, Host};

/// Notices that need no allocation, so that closing a channel does not when memory is out.
const RESIDENT: usize = 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Notice {
    #[default]
    None,
    /// This end has no channel of that ID.
    Reset(u32),
    /// It refuses the peer's channel, with this status.
    Refusal(u32, u16),
    /// It has nothing to lend the peer's channel in this slot, with this status.
    NoLoan(u32, u8, u16),
    /// It has destroyed its end of a queue.
    Down { name: u64, number: u8, ask: bool },
}

impl Notice {
    fn transmit(self, frame: &mut Writer<'_>) -> Option<()> {
        match self {
            Self::None => Some(()),
            Self::Reset(channel) => frame.put(channel, &Reset::default()),
            Self::Refusal(channel, status) => {
                let close = Close {
                    status: status.into(),
                    flags: SEEN.into(),
                    ..Close::default()
                };
                frame.put(channel, &close)
            }
            Self::NoLoan(channel, slot, status) => {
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

pub(super) struct Notices<H: Host> {
    /// A stack, which goes on in `overflow`.
    resident: [Notice; RESIDENT],
    overflow: Blocks<H, Notice>,
    len: usize,
    limit: usize,
    ports: Option<Announcement>,
    speed: Option<Speed>,
    goodbye: Option<Goodbye>,
    is_any: bool,
}

impl<H: Host> Notices<H> {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            resident: Default::default(),
            overflow: Blocks::default(),
            len: 0,
            limit,
            ports: None,
            speed: None,
            goodbye: None,
            is_any: false,
        }
    }

    pub(super) fn is_any(&self) -> bool {
        self.is_any
    }

    fn last(&self) -> Option<Notice> {
        let index = self.len.checked_sub(1)?;
        let overflown = || self.overflow.get(index - RESIDENT);
        self.resident.get(index).or_else(overflown).copied()
    }

    /// Fails with [`Error::Protocol`] if the peer draws notices faster than it takes them.
    pub(super) fn push(&mut self, notice: Notice) -> Result<(), Error> {
        if self.last() == Some(notice) {
            return Ok(());
        }
        *match self.len.checked_sub(RESIDENT) {
            _ if self.len >= self.limit => return Err(Error::Protocol),
            None => &mut self.resident[self.len],
            Some(index) => self.overflow.make(index)?,
        } = notice;
        (self.len, self.is_any) = (self.len + 1, true);
        Ok(())
    }

    pub(super) fn set_ports(&mut self, ports: Announcement) {
        (self.ports, self.is_any) = (Some(ports), true);
    }

    pub(super) fn set_speed(&mut self, speed: Speed) {
        (self.speed, self.is_any) = (Some(speed), true);
    }

    pub(super) fn set_goodbye(&mut self, goodbye: Goodbye) {
        (self.goodbye, self.is_any) = (Some(goodbye), true);
    }

    pub(super) fn transmit(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        while let Some(notice) = self.last() {
            notice.transmit(frame)?;
            self.len -= 1;
        }
        self.overflow = Blocks::default();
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
        self.is_any = false;
        Some(())
    }
}
