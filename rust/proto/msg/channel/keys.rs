// SPDX-License-Identifier: GPL-2.0

//! What the peer has sent ahead of its records: keys, and copies of small bulk data.
//!
//! All of it only saves a round trip. Whatever finds no room here, comes late or dies with its
//! queue is dropped, and the bulk data is then borrowed.

use super::ops::slot_of;
use super::ring::{Fifo, Ring};
use crate::proto::msg::device::Extent;
use crate::proto::msg::frame::{Bulk, Key, Release, Writer};
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{Error, Host, Memory as _};

/// The peer's depth is not known, so there is room for this many keys however small this end's is.
const KEYS_MIN: usize = 64;

/// Memory that the peer has lent without being asked.
#[derive(Clone, Copy)]
pub(super) struct PeerKey {
    pub(super) extent: Extent,
    handle: u32,
    pub(super) queue: u8,
}

impl PeerKey {
    pub(super) fn is_on(&self, queue: usize) -> bool {
        usize::from(self.queue) == queue
    }

    /// Gives the key back, and has the peer's device invalidate it if the frame can do that.
    pub(super) fn release(
        &self,
        to: u32,
        written: (u64, u32),
        frame: &mut Writer<'_>,
    ) -> Option<()> {
        let release = Release {
            record: written.0.into(),
            written: written.1.into(),
            rkey: self.extent.rkey.into(),
            handle: self.handle.into(),
            reserved: 0.into(),
        };
        frame.put(to, &release)?;
        if frame.may_invalidate {
            frame.invalidate.get_or_insert(self.extent.rkey);
        }
        Some(())
    }
}

/// What has come for the bulk data of one message or request.
struct Early {
    record: u64,
    key: Option<PeerKey>,
    /// Its first bytes, which are next in the stash.
    copied: u32,
}

pub(super) struct Keys<H: Host> {
    /// By ascending record.
    early: Fifo<H, Early>,
    stash: Ring<H>,
    stash_head: u64,
    stash_tail: u64,
    /// Request IDs with the room for their replies, by the requester's slot.
    replies: H::Array<Option<(u64, PeerKey)>>,
    /// Keys that have been read, and go back with the channel's next chunk.
    spent: Fifo<H, Option<PeerKey>>,
}

/// One that drops everything, as suits an idle elastic channel.
impl<H: Host> Default for Keys<H> {
    fn default() -> Self {
        Self {
            early: Fifo::default(),
            stash: Ring::default(),
            stash_head: 0,
            stash_tail: 0,
            replies: Default::default(),
            spent: Fifo::default(),
        }
    }
}

impl<H: Host> Keys<H> {
    pub(super) fn new(depth: u32, stash: Option<u32>) -> Result<Self, Error> {
        let len = (2 * depth as usize).max(KEYS_MIN).next_power_of_two();
        let stash = stash.map(|len| Ring::new(len as usize)).transpose()?;
        Ok(Self {
            early: Fifo::new(len)?,
            stash: stash.unwrap_or_default(),
            replies: H::array(len, || None)?,
            spent: Fifo::new(len)?,
            ..Self::default()
        })
    }

    /// The entry for a record, unless a later record has one.
    fn early(&mut self, record: u64) -> Option<&mut Early> {
        match self.early.back_mut().map(|last| last.record) {
            Some(last) if last > record => None,
            Some(last) if last == record => self.early.back_mut(),
            _ => self.early.push(Early {
                record,
                key: None,
                copied: 0,
            }),
        }
    }

    pub(super) fn receive_key(&mut self, queue: usize, chunk: &Key) {
        let key = PeerKey {
            extent: Extent {
                addr: chunk.addr.get(),
                rkey: chunk.rkey.get(),
                len: chunk.len.get(),
            },
            handle: chunk.handle.get(),
            queue: queue as u8,
        };
        match chunk.request.get() {
            0 => {
                if let Some(early) = self.early(chunk.record.get()) {
                    early.key = Some(key);
                }
            }
            request => {
                if let Some(entry) = self.reply_entry(request) {
                    *entry = Some((request, key));
                }
            }
        }
    }

    pub(super) fn receive_bulk(&mut self, chunk: &Bulk, bytes: &[u8]) {
        let tail = self.stash_tail + bytes.len() as u64;
        if tail - self.stash_head > self.stash.len() as u64 {
            return;
        }
        let early = self.early(chunk.record.get());
        if let Some(early) = early.filter(|it| it.copied == chunk.offset.get()) {
            early.copied += bytes.len() as u32;
            self.stash.write(self.stash_tail, bytes);
            self.stash_tail = tail;
        }
    }

    /// Drops what has come for the records before `end`.
    #[inline]
    pub(super) fn pass(&mut self, end: u64) {
        while self.early.front().is_some_and(|it| it.record < end) {
            self.stash_head += self.early.pop().map_or(0, |it| u64::from(it.copied));
        }
    }

    /// Puts the copied bytes of a record's `len` in `memory`. Returns their number, and any key.
    pub(super) fn take(
        &mut self,
        record: u64,
        len: u32,
        memory: &H::Memory,
    ) -> (u32, Option<PeerKey>) {
        self.pass(record);
        let Some(early) = self.early.front().filter(|it| it.record == record) else {
            return (0, None);
        };
        let (key, copied) = (
            early.key,
            early.copied.min(len) * u32::from(memory.is_copyable()),
        );
        let [first, wrapped] = self.stash.parts(self.stash_head, copied as usize);
        memory.write(0, first);
        if !wrapped.is_empty() {
            memory.write(first.len() as u32, wrapped);
        }
        self.pass(record + 1);
        (copied, key)
    }

    fn reply_index(&self, request: u64) -> usize {
        usize::from(slot_of(request)) & self.replies.len().wrapping_sub(1)
    }

    fn reply_entry(&mut self, request: u64) -> Option<&mut Option<(u64, PeerKey)>> {
        let index = self.reply_index(request);
        self.replies.get_mut(index)
    }

    /// The room for the reply to a request.
    pub(super) fn for_reply(&self, request: u64) -> Option<PeerKey> {
        let (id, key) = (*self.replies.get(self.reply_index(request))?)?;
        (id == request).then_some(key)
    }

    pub(super) fn forget_reply(&mut self, request: u64) {
        self.reply_entry(request).map(Option::take);
    }

    /// Has a key given back. If there is no room to note that, the peer will recall the key.
    pub(super) fn spend(&mut self, key: PeerKey) {
        self.spent.push(Some(key));
    }

    /// The queue on which the next key is to go back.
    #[inline]
    pub(super) fn output(&self) -> QueueSet {
        match self.spent.is_empty() {
            true => QueueSet::NONE,
            false => {
                let next = self.spent.front().copied().flatten();
                next.map_or(QueueSet::NONE, |key| QueueSet::of(key.queue.into()))
            }
        }
    }

    pub(super) fn transmit(&mut self, queue: usize, to: u32, frame: &mut Writer<'_>) -> Option<()> {
        while let Some(&next) = self.spent.front() {
            match next {
                Some(key) if key.is_on(queue) => key.release(to, (0, 0), frame)?,
                Some(_) => break,
                None => {}
            }
            self.spent.pop();
        }
        Some(())
    }

    /// Drops the keys that a queue has brought.
    pub(super) fn forget_queue(&mut self, queue: usize) {
        let early = self.early.all_mut().map(|it| &mut it.key);
        for key in early.chain(self.spent.all_mut()) {
            key.take_if(|key| key.is_on(queue));
        }
        for entry in self.replies.iter_mut() {
            entry.take_if(|(_, key)| key.is_on(queue));
        }
        while let Some(None) = self.spent.front() {
            self.spent.pop();
        }
    }
}
