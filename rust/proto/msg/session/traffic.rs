// SPDX-License-Identifier: GPL-2.0

//! A session's frames and device work. Only the lane whose standing lets it run calls these.

use super::{Handle, Outgoing, Session};
use crate::proto::msg::channel::{Channel, Offer};
use crate::proto::msg::dma::{Command, Done};
use crate::proto::msg::frame::{Chunk, Close, Open, Parsed, Reader, Reset, Writer, RESERVE, SEEN};
use crate::proto::msg::table::{place_of, Occupant, PLACES};
use crate::proto::msg::{require, Error, Host, Name, Violation, WINDOW_MAX, WINDOW_MIN};

/// One of the windows of one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The channel's place in its session, a small number. It is not reused while a window is busy.
    pub place: u16,
    /// Below [`WINDOWS`](crate::proto::msg::dma::WINDOWS).
    pub index: u8,
}

/// An answer that comes from no channel.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Notice {
    channel: u32,
    /// The status of a `Close`, or 0 for a `Reset`.
    status: u16,
}

/// The notices that wait for a frame.
pub(super) struct Notices<H: Host> {
    queue: H::Array<Notice>,
    len: usize,
    overflowed: bool,
}

impl<H: Host> Notices<H> {
    pub(super) fn new() -> Result<Self, Error> {
        // Enough for every channel of both ends.
        let queue = H::array(2 * PLACES, || Notice {
            channel: 0,
            status: 0,
        })?;
        Ok(Self {
            queue,
            len: 0,
            overflowed: false,
        })
    }

    fn push(&mut self, notice: Notice) {
        if self.queue[..self.len].contains(&notice) {
            return;
        }
        match self.queue.get_mut(self.len) {
            Some(free) => (*free, self.len) = (notice, self.len + 1),
            None => self.overflowed = true,
        }
    }

    pub(super) fn forgotten(&mut self, channel: u32) {
        self.push(Notice { channel, status: 0 });
    }

    pub(super) fn refused(&mut self, channel: u32, why: Error) {
        let status = why.code();
        self.push(Notice { channel, status });
    }

    pub(super) fn clear(&mut self) {
        (self.len, self.overflowed) = (0, false);
    }

    fn transmit(&mut self, frame: &mut Writer<'_>) -> Option<()> {
        while let Some(&Notice { channel, status }) = self.queue[..self.len].last() {
            let refusal = Close {
                status: status.into(),
                flags: SEEN.into(),
                ..Close::default()
            };
            match status {
                0 => frame.put(channel, &Reset::default())?,
                _ => frame.put(channel, &refusal)?,
            }
            self.len -= 1;
        }
        Some(())
    }
}

impl<C: Handle> Session<C> {
    /// Handles a frame, whose buffer must be posted again before the next [`Self::transmit`].
    ///
    /// A violation ends the lane.
    pub fn receive(&mut self, frame: &[u8]) -> Result<(), Violation> {
        let Some(current) = self.current.as_mut().filter(|it| it.stop.is_none()) else {
            return Ok(());
        };
        let (header, mut chunks) = Reader::new(frame)?;
        current.lane.receive(&header)?;
        while let Some(parsed) = chunks.chunk()? {
            self.route(&parsed)?;
        }
        require(!self.notices.overflowed, "too many unknown channels")
    }

    fn route(&mut self, parsed: &Parsed<'_>) -> Result<(), Violation> {
        let place = match &parsed.chunk {
            Chunk::Open(open) => return self.offered(parsed.channel, open),
            Chunk::Reset(_) => self.table.find_remote(parsed.channel),
            _ => self.table.find(parsed.channel),
        };
        match (place, &parsed.chunk) {
            (Some(place), chunk) => match self.at(place, |it| it.receive(chunk, parsed.rest)) {
                Some(result) => return result,
                // The peer has given up an offer.
                None => drop(self.table.remove(place)),
            },
            (None, Chunk::Reset(_)) => {}
            (None, _) => self.notices.forgotten(parsed.channel),
        }
        Ok(())
    }

    fn offered(&mut self, from: u32, open: &Open) -> Result<(), Violation> {
        let offer = Offer {
            service: Name::from_padded(&open.service).ok_or(Violation("bad service name"))?,
            from,
            window: open.window.get(),
            reserve: open.flags.get() & RESERVE != 0,
        };
        require(from != 0, "channel without an ID")?;
        let in_range = (WINDOW_MIN..=WINDOW_MAX).contains(&offer.window);
        require(in_range, "window out of range")?;
        if self.table.find_remote(from).is_some() {
            return Ok(());
        }
        match self.table.allot().map(place_of) {
            Some(place) => {
                self.table.replace(place, Occupant::Offered(offer));
                self.table.set_remote(place, from);
            }
            None => self.notices.refused(from, Error::TooManyChannels),
        }
        Ok(())
    }

    /// A frame that was to be confirmed has been sent.
    pub fn confirmed(&mut self) {
        if let Some(current) = &mut self.current {
            current.lane.confirmed();
        }
    }

    fn has_frame(&self) -> bool {
        let Some(current) = self.current.as_ref().filter(|it| it.stop.is_none()) else {
            return false;
        };
        let lane = &current.lane;
        if !lane.may_send() {
            return false;
        }
        if lane.must_send() || self.notices.len > 0 {
            return true;
        }
        let next = self.output.after(self.last_output);
        next.and_then(|place| self.table.channel(place))
            .is_some_and(|channel| {
                lane.is_worth_sending(0) || lane.is_worth_sending(channel.with(|it| it.backlog()))
            })
    }

    /// Whether the lane has anything to do, other than for a completion.
    pub fn has_lane_work(&self) -> bool {
        let current = self.current.as_ref();
        current.is_some_and(|it| it.stop.is_some() || !self.commands.is_empty() || self.has_frame())
    }

    /// Fills the next frame, if one is to go now. Channels take turns at going first.
    pub fn transmit(&mut self, buffer: &mut [u8]) -> Option<Outgoing> {
        if !self.has_frame() {
            return None;
        }
        let mut frame = self.current.as_ref()?.lane.start(buffer);
        let mut has_room = self.notices.transmit(&mut frame).is_some();
        let mut turns = self.output;
        let mut last = self.last_output;
        let first = turns.after(last);
        while let Some(place) = turns.after(last).filter(|_| has_room) {
            turns.set(place, false);
            last = place;
            has_room = self.at(place, |it| it.transmit(&mut frame)) != Some(None);
        }
        self.last_output = first.unwrap_or(last);
        let lane = &mut self.current.as_mut()?.lane;
        (!frame.is_empty() || lane.must_send()).then(|| lane.finish(frame))
    }

    /// The next work for the device. Report its end with [`Self::command_done`]: at once for
    /// `Reserve` and `Lend`, and for anything that could not be started.
    pub fn command(&mut self) -> Option<(Window, Command<<C::Host as Host>::Memory>)> {
        self.current.as_ref().filter(|it| it.stop.is_none())?;
        while let Some(place) = self.commands.after(self.last_command) {
            self.last_command = place;
            if let Some((index, command)) = self.at(place, Channel::command)? {
                let (place, index) = (place as u16, index as u8);
                return Some((Window { place, index }, command));
            }
        }
        None
    }

    /// A command has ended.
    pub fn command_done(&mut self, window: Window, done: Done) {
        self.at(window.place.into(), |channel| {
            channel.command_done(window.index.into(), done);
        });
    }
}
