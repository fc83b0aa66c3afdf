// SPDX-License-Identifier: GPL-2.0

//! What a client asks of its channel.

use super::buffers::Region;
use super::ops::{reply_room, Entry, Purpose, Stage};
use super::stream::{Kind, Record, PROMPT, TRACKED};
use super::{Channel, Phase};
use crate::proto::msg::device::Access;
use crate::proto::msg::{Error, Host, Memory as _, Operation, Time, INLINE_MAX};

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Sends a message.
    Send,
    /// Sends a request and waits for its reply.
    Request,
    /// Answers a request.
    Reply { request: u64 },
    /// Reads from a region of the peer.
    Read { key: u64, offset: u64 },
    /// Writes to one.
    Write { key: u64, offset: u64 },
}

fn record_for<O: Operation<Memory: crate::proto::msg::Memory>>(purpose: Purpose, op: &O) -> Record {
    Record {
        kind: match purpose {
            Purpose::Request => Kind::Request,
            Purpose::Reply => Kind::Reply,
            _ => Kind::Message,
        },
        flags: PROMPT | TRACKED,
        len: op.data().len(),
        bulk_len: op.bulk().size(),
    }
}

impl<H: Host> Channel<H> {
    fn check_open(&self) -> Result<(), Error> {
        match self.phase {
            Phase::Open if self.client.knows_connected() => Ok(()),
            Phase::Opening | Phase::Offered | Phase::Open => Err(Error::NotConnected),
            Phase::Closing | Phase::Gone => Err(Error::Ended),
        }
    }

    #[inline(always)]
    fn fits_window(&self, size: u64) -> bool {
        self.outbound.used() + size <= self.config.window.into()
    }

    #[inline(always)]
    pub(super) fn fits_ring(&self, size: u64) -> bool {
        self.outbound.used() + size <= self.outbound.capacity() as u64
    }

    /// Whether the window has room for a new record. Replies that wait for room go first.
    #[inline(always)]
    pub(super) fn has_window(&self, size: u64) -> bool {
        self.fits_window(size) && !self.ops.is_any(Stage::Waiting)
    }

    #[inline(always)]
    fn check_room(&mut self, size: u64) -> Result<(), Error> {
        match self.has_window(size) && self.fits_ring(size) {
            true => Ok(()),
            false => Err(self.await_room(size)),
        }
    }

    #[cold]
    fn await_room(&mut self, size: u64) -> Error {
        if self.has_window(size) {
            self.grow_outbound(self.outbound.used() + size);
        }
        self.client.await_window(size);
        Error::Again
    }

    fn check_bulk(&mut self) -> Result<(), Error> {
        if self.bulk.exists() {
            return Ok(());
        }
        self.grow_bulk();
        self.client.await_buffers();
        Err(Error::Again)
    }

    /// Sends a plain message, whose outcome is counted by [`Event::Sent`](super::Event::Sent).
    #[inline(always)]
    pub fn send(&mut self, data: &[u8]) -> Result<(), Error> {
        if data.len() > INLINE_MAX {
            return Err(Error::TooBig);
        }
        self.check_open()?;
        let record = Record {
            kind: Kind::Message,
            flags: if self.config.confirm { PROMPT } else { 0 },
            len: data.len(),
            bulk_len: 0,
        };
        self.check_room(record.size())?;
        self.outbound.push(&record, 0, data);
        self.sent += 1;
        self.note_traffic(data.len() as u32);
        self.is_short = true;
        Ok(())
    }

    /// Starts an operation, which [`Event::Done`](super::Event::Done) gives back.
    #[inline(always)]
    pub fn submit(&mut self, action: Action, op: H::Op, deadline: Time) -> Result<(), Error> {
        let (purpose, stage, key, offset) = match action {
            Action::Send => (Purpose::Message, Stage::Unsent, 0, None),
            Action::Request => (Purpose::Request, Stage::Unsent, 0, None),
            Action::Reply { request } => (Purpose::Reply, Stage::Waiting, request, None),
            Action::Read { key, offset } => (Purpose::Read, Stage::Remote, key, Some(offset)),
            Action::Write { key, offset } => (Purpose::Write, Stage::Remote, key, Some(offset)),
        };
        let reply = purpose == Purpose::Reply;
        let record = record_for(purpose, &op);
        if (reply && key == 0) || (stage == Stage::Remote && record.bulk_len == 0) {
            return Err(Error::Invalid);
        }
        if record.len > INLINE_MAX || (reply && record.bulk_len > reply_room(key)) {
            return Err(Error::TooBig);
        }
        self.check_open()?;
        let room = op.reply_bulk().size();
        if record.bulk_len > 0 || room > 0 {
            self.check_bulk()?;
        }
        if !self.ops.has_room(reply) {
            if self.ops.is_within_depth(reply) {
                self.grow_ops();
            }
            self.client.await_depth(reply);
            return Err(Error::Again);
        }
        if stage == Stage::Unsent {
            self.check_room(record.size())?;
        }

        let inserted = self.ops.insert(op, purpose, stage, deadline);
        let (index, entry) = inserted.ok_or(Error::Again)?;
        (entry.key, entry.offset) = (key, offset);
        match purpose {
            Purpose::Write => self.last_write = entry.serial,
            Purpose::Request => self.ops.name_request(index, room),
            Purpose::Reply => self.client.answer(key),
            _ => {}
        }
        if stage == Stage::Unsent {
            self.post(index);
        }
        self.note_traffic(record.len as u32 + record.bulk_len);
        self.sent += u64::from(stage != Stage::Remote);
        self.wake_at(deadline);
        self.advance();
        Ok(())
    }

    /// Puts an operation's record in the stream.
    fn post(&mut self, index: u16) {
        if let Some(entry) = self.ops.get_mut(index) {
            let record = record_for(entry.purpose, &entry.op);
            entry.offset = Some(self.outbound.push(&record, entry.key, entry.op.data()));
            self.operations_end = self.outbound.tail();
        }
        // `Posted` has to stay in the order of the stream.
        let is_first = self
            .ops
            .first(Stage::Unsent)
            .is_some_and(|(first, _)| first == index);
        if !self.plan_eager(index) && is_first {
            self.ops.advance(index, Stage::Posted);
        }
    }

    pub(super) fn post_replies(&mut self) {
        while let Some((index, entry)) = self.ops.first(Stage::Waiting) {
            let size = record_for(entry.purpose, &entry.op).size();
            if !self.fits_window(size) {
                break;
            }
            if !self.fits_ring(size) {
                return self.grow_outbound(self.outbound.used() + size);
            }
            self.ops.advance(index, Stage::Unsent);
            self.post(index);
        }
    }

    /// Gives up the operation that `is_meant` picks. Returns whether its result was still open.
    pub fn cancel(&mut self, is_meant: impl Fn(&H::Op) -> bool) -> bool {
        let open = |entry: &Entry<H::Op>| entry.stage != Stage::Settled && is_meant(&entry.op);
        let mut indices = self.ops.indices();
        let Some(index) = indices.find(|&index| self.ops.get(index).is_some_and(open)) else {
            return false;
        };
        self.give_up(index, Error::Cancelled);
        self.advance();
        true
    }

    /// Lets the peer at `memory` under a key that has never been used.
    pub fn export(&mut self, key: u64, memory: H::Memory, access: Access) -> Result<(), Error> {
        if memory.size() == 0 || access.0 == 0 || !Access::BOTH.allows(access) {
            return Err(Error::Invalid);
        }
        self.check_open()?;
        self.check_bulk()?;
        let free = self.bulk.regions.iter_mut().find(|region| region.is_none());
        *free.ok_or(Error::TooManyRegions)? = Some(Region {
            key,
            memory,
            access,
        });
        Ok(())
    }

    /// Ends a region. Whatever this returns, the peer may touch it while [`Self::is_lent`].
    pub fn revoke(&mut self, key: u64) -> Result<(), Error> {
        self.bulk.lender.recall(false, key);
        self.want_ticks();
        let mut regions = self.bulk.regions.iter_mut();
        let found = regions.find_map(|region| region.take_if(|region| region.key == key));
        found.map(drop).ok_or(Error::NoKey)
    }

    /// Whether a device can reach any of a region.
    pub fn is_lent(&self, key: u64) -> bool {
        self.bulk.lender.holds(false, key)
    }

    /// Raises bits at the peer, after the writes so far.
    pub fn signal(&mut self, bits: u64) -> Result<(), Error> {
        if bits == 0 {
            return Err(Error::Invalid);
        }
        self.check_open()?;
        self.signals.raise(bits, self.last_write);
        self.advance();
        Ok(())
    }
}
