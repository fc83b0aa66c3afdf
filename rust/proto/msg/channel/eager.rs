// SPDX-License-Identifier: GPL-2.0

//! Bulk data that does not wait to be asked for.
//!
//! | bulk data of | up to `COPIED_MAX` | up to `EXTENT_MAX` |
//! |---|---|---|
//! | a message or request | is copied into frames | has its key sent, and the peer reads it |
//! | a reply | likewise | is written to the key that came with the request |
//!
//! All of that precedes the record, on the record's queue, and is never repeated. So the peer knows
//! what it has by the time that it sees the record, and borrows the rest.
//!
//! A key comes back only on the queue that took it: by `Release`, by `ReturnKeys`, or with the
//! queue's end. Word on another queue could overtake an access, which would end the lane.

use super::keys::PeerKey;
use super::ops::{reply_room, Entry, KeyState, LentKey, Purpose, Stage};
use super::{Channel, Phase};
use crate::proto::msg::device::{Access, Claim, Device, Dma, Job, Refusal, Span};
use crate::proto::msg::frame::{Bulk, Key, RecallKeys, Release, ReturnKeys, Writer, ALIGN};
use crate::proto::msg::hello::KEYS;
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{require, Host, Memory, Operation, Violation, HANDSHAKE_TICKS};

/// Indexes an operation's keys.
const OWN: usize = 0;
const REPLY: usize = 1;
/// Room in a frame for a second `Key` chunk.
const KEYS_ROOM: usize = size_of::<Key>() + ALIGN;
/// Less of an operation's bulk data than this is not worth a chunk at the end of a frame.
const SLIVER: usize = 256;

/// Where the keys of both ends stand on each queue.
#[derive(Default)]
pub(super) struct Recalls {
    /// `RecallKeys` is to be sent, and has been. No key is lent on either.
    due: QueueSet,
    sent: QueueSet,
    /// Keys that have come back wait for the device.
    pub(super) returned: QueueSet,
    /// The peer wants its keys back, and may be told that it has them.
    asked: QueueSet,
    answer_due: QueueSet,
    /// The peer has spoken of keys.
    pub(super) seen: QueueSet,
    /// Reads and writes by the peer's keys.
    pub(super) in_flight: [u16; CHANNEL_QUEUES],
}

impl Recalls {
    /// The queues for whose frames it has something.
    pub(super) fn output(&self) -> QueueSet {
        self.due | self.answer_due
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.in_flight == [0; CHANNEL_QUEUES]
    }

    /// A transfer by key has ended.
    pub(super) fn landed(&mut self, queue: usize) {
        self.in_flight[queue] = self.in_flight[queue].saturating_sub(1);
        self.answer_if_quiet(queue);
    }

    fn answer_if_quiet(&mut self, queue: usize) {
        if self.asked.has(queue) && self.in_flight[queue] == 0 {
            self.asked.set(queue, false);
            self.answer_due.set(queue, true);
        }
    }

    pub(super) fn transmit(&mut self, queue: usize, to: u32, frame: &mut Writer<'_>) -> Option<()> {
        if self.answer_due.has(queue) {
            frame.put(to, &ReturnKeys::default())?;
            self.answer_due.set(queue, false);
        }
        if self.due.has(queue) {
            frame.put(to, &RecallKeys::default())?;
            self.due.set(queue, false);
            self.sent.set(queue, true);
        }
        Some(())
    }

    /// Asks for an operation's keys back, and so for all others on their queue.
    pub(super) fn recall(&mut self, keys: &[Option<LentKey>]) {
        for key in keys
            .iter()
            .flatten()
            .filter(|it| it.state == KeyState::Lent)
        {
            self.due = self.due | (QueueSet::of(key.queue.into()) - self.sent);
        }
    }
}

/// Why a record cannot leave yet.
pub(super) enum Hindrance {
    FrameIsFull,
    Device(Refusal),
}

fn handle_of(index: u16, which: usize) -> u16 {
    2 * index + which as u16
}

impl<H: Host> Channel<H> {
    /// Decides how a new record's bulk data travels. Returns whether anything precedes the record.
    #[inline]
    pub(super) fn plan_eager(&mut self, index: u16) -> bool {
        let Some(entry) = self
            .ops
            .get_mut(index)
            .filter(|_| self.features & KEYS != 0)
        else {
            return false;
        };
        let (bulk, most) = (entry.op.bulk(), H::Memory::COPIED_MAX);
        let len = bulk.size();
        if entry.purpose == Purpose::Reply {
            let is_small = reply_room(entry.key) <= most;
            entry.eager.is_copied = is_small && len > 0 && bulk.is_copyable();
            return entry.eager.is_copied || !is_small;
        }
        // The peer has a window's worth of room for copies that its client has no buffer for yet.
        let fits = (1..=most).contains(&len) && self.copied + len <= self.config.window;
        entry.eager.is_copied = fits && bulk.is_copyable();
        self.copied += len * u32::from(entry.eager.is_copied);
        (1..=H::Memory::EXTENT_MAX).contains(&len) || entry.op.reply_bulk().size() > most
    }

    /// The peer no longer keeps a copy of an operation's bulk data, or need not.
    pub(super) fn uncount_copy(copied: &mut u32, entry: &mut Entry<H::Op>) {
        if core::mem::take(&mut entry.eager.is_copied) && entry.purpose != Purpose::Reply {
            *copied -= entry.op.bulk().size();
        }
    }

    /// Whether the stream waits for a reply's bulk data to be written.
    pub(super) fn is_pushing(&self) -> bool {
        self.ops.first(Stage::Unsent).is_some_and(|(_, entry)| {
            entry.purpose == Purpose::Reply && self.bulk.keys.for_reply(entry.key).is_some()
        })
    }

    /// Sends what precedes an operation's record.
    pub(super) fn send_eager<D: Device<H::Memory>>(
        &mut self,
        index: u16,
        dma: &mut Dma<'_, D>,
        frame: &mut Writer<'_>,
    ) -> Result<(), Hindrance> {
        let Some(entry) = self.ops.get_mut(index) else {
            return Ok(());
        };
        if entry.eager.is_copied {
            copy_bulk(entry, self.remote, frame).ok_or(Hindrance::FrameIsFull)?;
        }
        if entry.purpose != Purpose::Reply {
            let is_recalling = (self.recalls.due | self.recalls.sent).has(dma.queue);
            return match is_recalling {
                true => Ok(()),
                false => lend_keys(entry, index, self.remote, dma, frame),
            };
        }
        let Some(key) = self.bulk.keys.for_reply(entry.key) else {
            return Ok(());
        };
        if key.is_on(dma.queue) {
            let in_flight = &mut self.recalls.in_flight[dma.queue];
            push(entry, index, &key, dma, in_flight).map_err(Hindrance::Device)?;
            // A frame of its own spares the peer a work request and an interrupt.
            let written = (entry.offset.unwrap_or(0), entry.eager.sent);
            let released = frame
                .invalidate
                .is_none()
                .then(|| key.release(self.remote, written, frame));
            released.flatten().ok_or(Hindrance::FrameIsFull)?;
        }
        self.bulk.keys.forget_reply(entry.key);
        Ok(())
    }

    pub(super) fn receive_key(&mut self, queue: usize, chunk: &Key) {
        self.recalls.seen.set(queue, true);
        // If its record has overtaken it on another queue, the peer will recall it.
        if self.phase == Phase::Open && chunk.record.get() >= self.inbound.received() {
            self.bulk.keys.receive_key(queue, chunk);
        }
    }

    pub(super) fn receive_bulk(&mut self, chunk: &Bulk, rest: &[u8]) -> Result<(), Violation> {
        let bytes = rest.get(..chunk.len.get() as usize);
        let bytes = bytes.ok_or(Violation("truncated bulk data"))?;
        let (record, offset) = (chunk.record.get(), chunk.offset.get());
        if self.phase != Phase::Open || record < self.inbound.received() {
            return Ok(());
        }
        if chunk.request == 0 {
            self.bulk.keys.receive_bulk(chunk, bytes);
            return Ok(());
        }
        let index = self.ops.requester(chunk.request.get());
        let index = index.filter(|&index| !self.bulk.borrower.holds(index));
        let Some(entry) = index.and_then(|index| self.ops.get_mut(index)) else {
            return Ok(());
        };
        let (room, eager) = (entry.op.reply_bulk(), &mut entry.eager);
        let is_next = eager.placed.unwrap_or((record, 0)) == (record, offset);
        let is_small = room.size() <= H::Memory::COPIED_MAX;
        if is_next && is_small && eager.keys[REPLY].is_none() && room.is_copyable() {
            room.write(offset, bytes);
            eager.placed = Some((record, room.size().min(offset + bytes.len() as u32)));
        }
        Ok(())
    }

    pub(super) fn receive_release<D: Device<H::Memory>>(
        &mut self,
        chunk: &Release,
        dma: &mut Dma<'_, D>,
    ) -> Result<(), Violation> {
        let handle = chunk.handle.get() as u16;
        let entry = self.ops.get_mut(handle / 2);
        let entry = entry.ok_or(Violation("release of what was not lent"))?;
        let which = usize::from(handle % 2);
        let is_meant = |key: &LentKey| {
            (key.state, key.queue.into(), key.rkey) == (KeyState::Lent, dma.queue, chunk.rkey.get())
        };
        let key = &mut entry.eager.keys[which];
        require(
            key.as_ref().is_some_and(is_meant),
            "release of what was not lent",
        )?;
        reclaim(key, handle, dma);
        if which == REPLY {
            let written = chunk.written.get().min(entry.op.reply_bulk().size());
            entry.eager.placed = Some((chunk.record.get(), written));
        }
        self.client.reply_waits = false;
        Ok(())
    }

    /// The peer wants the keys of a queue back.
    pub(super) fn receive_recall(&mut self, queue: usize) {
        // The peer lends nothing until it has the answer, so a repeat has nothing to find.
        if (self.recalls.asked | self.recalls.answer_due).has(queue) {
            return;
        }
        self.bulk.keys.forget_queue(queue);
        self.bulk.fetches.forget_keys(|it| it == queue);
        self.recalls.seen.set(queue, true);
        self.recalls.asked.set(queue, true);
        self.recalls.answer_if_quiet(queue);
    }

    pub(super) fn receive_return(&mut self, queue: usize) -> Result<(), Violation> {
        require(
            self.recalls.sent.has(queue),
            "return of keys that were not recalled",
        )?;
        self.keys_returned(queue);
        Ok(())
    }

    /// The peer uses none of the keys that a queue took.
    pub(super) fn keys_returned(&mut self, queue: usize) {
        self.recalls.due.set(queue, false);
        self.recalls.sent.set(queue, false);
        for (_, entry) in self.ops.all_mut() {
            for key in entry.eager.keys.iter_mut().flatten() {
                if usize::from(key.queue) == queue && key.state == KeyState::Lent {
                    key.state = KeyState::Returned;
                    self.recalls.returned.set(queue, true);
                }
            }
        }
    }

    pub(super) fn reclaim_returned<D: Device<H::Memory>>(&mut self, dma: &mut Dma<'_, D>) {
        self.recalls.returned.set(dma.queue, false);
        for (index, entry) in self.ops.all_mut() {
            for (which, key) in entry.eager.keys.iter_mut().enumerate() {
                if key.is_some_and(|it| {
                    (it.state, it.queue.into()) == (KeyState::Returned, dma.queue)
                }) {
                    reclaim(key, handle_of(index, which), dma);
                }
            }
        }
        self.client.reply_waits = false;
    }

    pub(super) fn key_reclaimed(&mut self, handle: u16) {
        if let Some(entry) = self.ops.get_mut(handle / 2) {
            entry.eager.keys[usize::from(handle % 2)] = None;
        }
        self.client.reply_waits = false;
    }

    /// Whether the room for a request's reply is free to be read into. If not, it is recalled.
    pub(super) fn free_reply_room(&mut self, index: u16) -> bool {
        let key = self.ops.get(index).and_then(|it| it.eager.keys[REPLY]);
        self.recalls.recall(&[key]);
        if key.is_some() {
            self.want_ticks();
        }
        key.is_none()
    }

    pub(super) fn eager_queue_down(&mut self, queue: usize) {
        for (_, entry) in self.ops.all_mut() {
            for key in &mut entry.eager.keys {
                key.take_if(|key| usize::from(key.queue) == queue);
            }
            if usize::from(entry.eager.queue) == queue {
                entry.eager.writes = 0;
            }
        }
        self.bulk.keys.forget_queue(queue);
        self.bulk.fetches.queue_down(queue);
        let it = &mut self.recalls;
        it.in_flight[queue] = 0;
        for set in [
            &mut it.due,
            &mut it.sent,
            &mut it.returned,
            &mut it.asked,
            &mut it.answer_due,
            &mut it.seen,
        ] {
            set.set(queue, false);
        }
        self.client.reply_waits = false;
    }

    /// Lets a tick pass. Returns the queues that hold memory which is wanted back, and those of
    /// them that have held it for too long.
    pub(super) fn tick_eager(&mut self) -> (QueueSet, QueueSet) {
        let (mut holding, mut overdue) = (QueueSet::NONE, QueueSet::NONE);
        let recalling = self.recalls.due | self.recalls.sent;
        if !self.ops.is_any(Stage::Settled) && recalling.is_empty() {
            return (holding, overdue);
        }
        for (_, Entry { stage, eager, .. }) in self.ops.all_mut() {
            let keys = eager.keys.iter().flatten().map(|key| key.queue);
            let queues = keys.chain((eager.writes > 0).then_some(eager.queue));
            let held = queues.fold(QueueSet::NONE, |set, it| set | QueueSet::of(it.into()));
            let wanted = if *stage == Stage::Settled {
                held
            } else {
                held & recalling
            };
            eager.ticks = eager.ticks.saturating_add(u8::from(!wanted.is_empty()));
            holding = holding | wanted;
            overdue = overdue | wanted.when(eager.ticks > HANDSHAKE_TICKS);
        }
        (holding, overdue)
    }
}

fn reclaim<M, D: Device<M>>(key: &mut Option<LentKey>, handle: u16, dma: &mut Dma<'_, D>) {
    let token = dma.token(Job::Key(handle));
    key.take_if(|key| {
        key.state = KeyState::Reclaiming;
        dma.device.reclaim(key.mr, token)
    });
}

/// Copies the rest of an operation's bulk data into a frame. `None` means that some is left.
fn copy_bulk<O: Operation<Memory: Memory>>(
    entry: &mut Entry<O>,
    to: u32,
    frame: &mut Writer<'_>,
) -> Option<()> {
    let (memory, sent) = (entry.op.bulk(), entry.eager.sent);
    let left = (memory.size() - sent) as usize;
    if left == 0 {
        return Some(());
    }
    let len = frame
        .room::<Bulk>()
        .filter(|&room| room >= left.min(SLIVER))?
        .min(left);
    let chunk = Bulk {
        record: entry.offset.unwrap_or(0).into(),
        request: (entry.key * u64::from(entry.purpose == Purpose::Reply)).into(),
        offset: sent.into(),
        len: (len as u32).into(),
    };
    let room = frame.put_with(to, &chunk, len.next_multiple_of(ALIGN))?;
    let (bytes, padding) = room.split_at_mut(len);
    memory.read(sent, bytes);
    padding.iter_mut().for_each(|byte| *byte = 0);
    entry.eager.sent += len as u32;
    (len == left).then_some(())
}

/// Lends an operation's bulk data and the room for its reply, as far as the device has MRs to spare.
fn lend_keys<M: Memory, O: Operation<Memory = M>, D: Device<M>>(
    entry: &mut Entry<O>,
    index: u16,
    to: u32,
    dma: &mut Dma<'_, D>,
    frame: &mut Writer<'_>,
) -> Result<(), Hindrance> {
    let (bulk, room) = (entry.op.bulk(), entry.op.reply_bulk());
    let lends_bulk = !entry.eager.is_copied && (1..=M::EXTENT_MAX).contains(&bulk.size());
    let wanted = [
        lends_bulk.then_some((bulk, Access::READ, 0)),
        (room.size() > M::COPIED_MAX).then_some((room, Access::WRITE, entry.key)),
    ];
    for (which, wanted) in [OWN, REPLY].into_iter().zip(wanted) {
        let Some((memory, access, request)) = wanted.filter(|_| entry.eager.keys[which].is_none())
        else {
            continue;
        };
        let has_room = frame
            .room::<Key>()
            .is_some_and(|room| which == REPLY || room >= KEYS_ROOM);
        if !has_room {
            return Err(Hindrance::FrameIsFull);
        }
        let span = Span {
            memory,
            offset: 0,
            len: memory.size().min(M::EXTENT_MAX),
        };
        let Ok((mr, extent)) = dma.device.lend(span, access, false, Claim::Spare) else {
            continue;
        };
        entry.eager.keys[which] = Some(LentKey {
            mr,
            rkey: extent.rkey,
            queue: dma.queue as u8,
            state: KeyState::Lent,
        });
        let key = Key {
            record: entry.offset.unwrap_or(0).into(),
            request: request.into(),
            addr: extent.addr.into(),
            rkey: extent.rkey.into(),
            len: extent.len.into(),
            handle: u32::from(handle_of(index, which)).into(),
            reserved: 0.into(),
        };
        frame.put(to, &key).ok_or(Hindrance::FrameIsFull)?;
    }
    Ok(())
}

/// Starts to write as much of a reply's bulk data as its key covers.
fn push<M: Memory, O: Operation<Memory = M>, D: Device<M>>(
    entry: &mut Entry<O>,
    index: u16,
    key: &PeerKey,
    dma: &mut Dma<'_, D>,
    in_flight: &mut u16,
) -> Result<(), Refusal> {
    let (memory, eager) = (entry.op.bulk(), &mut entry.eager);
    while let Some(remote) = key.extent.part(eager.sent, memory.size() - eager.sent) {
        let span = Span {
            memory,
            offset: eager.sent,
            len: remote.len,
        };
        let claim = if *in_flight == 0 {
            dma.claim
        } else {
            Claim::Needed
        };
        let token = dma.token(Job::Push(index));
        match dma
            .device
            .transfer(span, remote, Access::WRITE, claim, token)
        {
            Err(Refusal::Permanent) => break,
            started => eager.sent += started?,
        }
        (eager.writes, eager.queue) = (eager.writes + 1, key.queue);
        *in_flight += 1;
    }
    Ok(())
}
