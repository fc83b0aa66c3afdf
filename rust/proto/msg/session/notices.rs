// SPDX-License-Identifier: GPL-2.0

//! Answers that come from no channel, and wait for frames.

use crate::proto::msg::frame::{Close, Reset, Writer, SEEN};
use crate::proto::msg::lane_set::LaneSet;
use crate::proto::msg::table::PLACES;
use crate::proto::msg::{Error, Host};

#[derive(Clone, Copy, Default)]
struct Notice {
    channel: u32,
    /// The status of a `Close`, or 0 for a `Reset`.
    status: u16,
    /// Those on which it has yet to go.
    lanes: LaneSet,
}

pub(super) struct Notices<H: Host> {
    queue: H::Array<Notice>,
    len: usize,
    /// The lanes that have any.
    pub(super) lanes: LaneSet,
}

impl<H: Host> Notices<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            // Enough for every channel of both ends.
            queue: H::array(2 * PLACES, Notice::default)?,
            len: 0,
            lanes: LaneSet::NONE,
        })
    }

    fn push(&mut self, channel: u32, status: u16, lanes: LaneSet) {
        let is_full = self.is_full();
        let mut queued = self.queue[..self.len].iter_mut();
        match queued.find(|it| (it.channel, it.status) == (channel, status)) {
            Some(same) => same.lanes = same.lanes | lanes,
            None if lanes.is_empty() || is_full => return,
            None => {
                self.queue[self.len] = Notice {
                    channel,
                    status,
                    lanes,
                };
                self.len += 1;
            }
        }
        self.lanes = self.lanes | lanes;
    }

    pub(super) fn forgotten(&mut self, channel: u32, lanes: LaneSet) {
        self.push(channel, 0, lanes);
    }

    pub(super) fn refused(&mut self, channel: u32, why: Error, lanes: LaneSet) {
        self.push(channel, why.code(), lanes);
    }

    /// Whether any more would be lost.
    pub(super) fn is_full(&self) -> bool {
        self.len == self.queue.len()
    }

    /// Takes those of a lane, for as long as `take` does.
    fn drain(&mut self, lane: usize, mut take: impl FnMut(&Notice) -> Option<()>) -> Option<()> {
        for index in (0..self.len).rev() {
            let notice = &mut self.queue[index];
            if notice.lanes.has(lane) {
                take(notice)?;
                notice.lanes.set(lane, false);
            }
            if notice.lanes.is_empty() {
                self.len -= 1;
                self.queue.swap(index, self.len);
            }
        }
        self.lanes.set(lane, false);
        Some(())
    }

    pub(super) fn lane_stops(&mut self, lane: usize) {
        self.drain(lane, |_| Some(()));
    }

    pub(super) fn transmit(&mut self, lane: usize, frame: &mut Writer<'_>) -> Option<()> {
        if !self.lanes.has(lane) {
            return Some(());
        }
        self.drain(lane, |notice| {
            let refusal = Close {
                status: notice.status.into(),
                flags: SEEN.into(),
                ..Close::default()
            };
            match notice.status {
                0 => frame.put(notice.channel, &Reset::default()),
                _ => frame.put(notice.channel, &refusal),
            }
        })
    }
}
