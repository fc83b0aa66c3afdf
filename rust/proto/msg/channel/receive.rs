// SPDX-License-Identifier: GPL-2.0

//! What comes to a channel from its queues: chunks, and the completions of its devices' work.

use super::lender::refusal;
use super::{Callbacks, Channel, Incoming, Phase};
use crate::proto::msg::device::{Device, Done, Job, SLOTS};
use crate::proto::msg::frame::{Accept, Chunk, Close, Lend, RESERVE, SEEN};
use crate::proto::msg::hello::KEYS;
use crate::proto::msg::set::QueueSet;
use crate::proto::msg::{require, Error, Host, Violation, WINDOW_MIN};

/// What a chunk leaves for its queue to do.
pub(crate) enum Sequel<H: Host> {
    None,
    /// The channel has no memory in which to lend, and so nothing to lend: send this for it.
    Answer(u32, Lend),
    /// The chunk's bytes are one message, for the host to deliver from where they are.
    Deliver(Callbacks<H>, Incoming),
}

impl<H: Host> Channel<H> {
    /// Handles a chunk that its session need not see. One that breaks the protocol ends the channel.
    #[inline(always)]
    pub(crate) fn receive<D: Device<H::Memory>>(
        &mut self,
        queue: usize,
        device: &mut D,
        (chunk, rest): (&Chunk, &[u8]),
    ) -> Result<Sequel<H>, Violation> {
        let is_usual = self.phase == Phase::Open && self.peer_is_open && self.route.home.has(queue);
        let result = match chunk {
            _ if !is_usual && self.ignores(queue, chunk) => Ok(Sequel::None),
            Chunk::Data(data) if self.phase == Phase::Open => {
                self.receive_data(data.offset.get(), rest)
            }
            Chunk::Ack(ack) if self.phase >= Phase::Open => {
                self.acknowledge(ack.taken.get()).map(|()| Sequel::None)
            }
            Chunk::Bulk(bulk) if self.phase >= Phase::Open && self.features & KEYS != 0 => {
                self.receive_bulk(bulk, rest).map(|()| Sequel::None)
            }
            _ => self.dispatch(queue, device, chunk),
        };
        result.inspect_err(|_| self.lose(Error::Protocol))
    }

    /// Notes a chunk that comes early, late or by another queue. Returns whether that is all.
    #[inline(never)]
    fn ignores(&mut self, queue: usize, chunk: &Chunk) -> bool {
        if self.phase == Phase::Open && !self.peer_is_open {
            self.peer_is_open = true;
            self.route_loans();
        }
        let is_stream = matches!(chunk, Chunk::Data(_) | Chunk::Ack(_));
        if is_stream && !self.opener && self.ready_among(self.route.usable).has(queue) {
            let mut route = self.route;
            route.home = QueueSet::of(queue);
            self.set_route(route);
        }
        // Its `Reset` has overtaken this on another queue.
        self.ending.peer_forgot
    }

    #[inline(always)]
    fn receive_data(&mut self, at: u64, bytes: &[u8]) -> Result<Sequel<H>, Violation> {
        if self.config.atomic {
            if let Some((callbacks, message)) = self.start_delivery(at, bytes) {
                return Ok(Sequel::Deliver(callbacks, message));
            }
        }
        self.store(at, bytes).map(|()| Sequel::None)
    }

    #[inline(always)]
    pub(super) fn store(&mut self, at: u64, bytes: &[u8]) -> Result<(), Violation> {
        if !self.inbound.store(at, bytes, self.config.window)? {
            self.grow_inbound();
        }
        Ok(())
    }

    #[inline(never)]
    fn dispatch<D: Device<H::Memory>>(
        &mut self,
        queue: usize,
        device: &mut D,
        chunk: &Chunk,
    ) -> Result<Sequel<H>, Violation> {
        require(self.phase >= Phase::Open, "channel is not open")?;
        match chunk {
            Chunk::Data(_) => {}
            Chunk::Signal(signal) => self.signals.receive(signal)?,
            Chunk::SignalAck(ack) => self.signals.acknowledge(ack)?,
            Chunk::Borrow(borrow) => {
                if !self.bulk.lender.borrow(queue, borrow)? {
                    let answer = refusal(borrow.slot.get() as u8, Error::NoKey);
                    return Ok(Sequel::Answer(self.remote, answer));
                }
            }
            Chunk::Return(back) => self.bulk.lender.take_back(queue, back.slot.get())?,
            Chunk::Lend(lend) => self.bulk.borrower.lend(queue, lend)?,
            Chunk::Recall(recall) => {
                let slot = recall.slot.get() as usize;
                require(slot < SLOTS, "no such slot")?;
                self.bulk
                    .borrower
                    .recall(QueueSet::of(queue), slot..slot + 1);
            }
            _ if self.features & KEYS == 0 => return Err(Violation("unknown kind of chunk")),
            Chunk::Key(key) => self.receive_key(queue, key),
            Chunk::Release(release) => {
                self.receive_release(release, &mut self.dma(queue, device))?
            }
            Chunk::RecallKeys(_) => self.receive_recall(queue),
            Chunk::ReturnKeys(_) => self.receive_return(queue)?,
            Chunk::Rewind(rewind) => self.rewind(rewind.offset.get()),
            _ => {}
        }
        Ok(Sequel::None)
    }

    /// Follows a run of [`Self::receive`].
    #[inline(always)]
    pub(crate) fn received<D: Device<H::Memory>>(&mut self, queue: usize, device: &mut D) {
        self.advance();
        self.work(queue, device);
    }

    /// Handles a chunk that opens or ends the channel. `queue` brought it, if that is one of its own.
    pub(crate) fn receive_control(
        &mut self,
        queue: QueueSet,
        chunk: &Chunk,
    ) -> Result<(), Violation> {
        let result = match chunk {
            Chunk::Reset(_) => {
                self.lose(Error::Reset);
                self.ending.peer_forgot = true;
                self.bulk.lender.peer_gone();
                queue
                    .into_iter()
                    .for_each(|queue| self.keys_returned(queue));
                Ok(())
            }
            _ if self.ending.peer_forgot => Ok(()),
            Chunk::Close(close) => self.closed_by_peer(close),
            Chunk::Accept(accept) => self.accepted_by_peer(accept),
            _ => Ok(()),
        };
        if result.is_err() {
            self.lose(Error::Protocol);
        }
        self.advance();
        result
    }

    /// Work that it gave a queue's device has ended.
    pub(crate) fn completed(&mut self, queue: usize, job: Job, done: Done) {
        match (job, done) {
            (Job::Transfer(track), _) => self.bulk.borrower.done(queue, track.into(), done),
            // The queue is about to end, after which the data is borrowed.
            (_, Done::Refused) => {}
            (Job::Loan(slot), _) => {
                self.bulk.lender.reclaimed(queue, slot);
                self.wakes.revokers = true;
            }
            (Job::Key(handle), _) => self.key_reclaimed(handle),
            (Job::Push(index), _) => {
                self.recalls.landed(queue);
                if let Some(entry) = self.ops.get_mut(index) {
                    entry.eager.writes = entry.eager.writes.saturating_sub(1);
                }
            }
            (Job::Fetch(position), Done::Moved(len)) => {
                self.recalls.landed(queue);
                self.bulk.fetches.moved(position, len);
            }
            (Job::Fetch(_), Done::Reclaimed) => {}
        }
        self.advance();
    }

    fn accepted_by_peer(&mut self, accept: &Accept) -> Result<(), Violation> {
        let (from, window) = (accept.from.get(), accept.window.get());
        require(self.opener && from != 0, "acceptance of nothing")?;
        if self.phase != Phase::Opening {
            // A late `Open` has made a second end, so the peer has forgotten the first.
            if from != self.remote {
                self.lose(Error::Reset);
            }
            return Ok(());
        }
        let agreed = (WINDOW_MIN..=self.config.window).contains(&window);
        require(agreed, "window out of range")?;
        self.config.window = window;
        if accept.flags.get() & RESERVE != 0 {
            self.config.reserve = true;
            self.stop_being_elastic();
        }
        (self.phase, self.remote, self.due.open) = (Phase::Open, from, false);
        self.client.connect();
        Ok(())
    }

    fn closed_by_peer(&mut self, close: &Close) -> Result<(), Violation> {
        if self.phase == Phase::Opening {
            if self.address.is_some() && close.status.get() == Error::Moved.code() {
                self.misdirected = true;
                return Ok(());
            }
            self.remote = close.from.get();
        } else if self.opener && close.from == 0 && close.flags.get() & SEEN != 0 {
            // It refuses a copy of an `Open` that was accepted on another lane.
            return Ok(());
        }
        self.acknowledge(close.taken.get())?;
        let error = Error::from_code(close.status.get()).unwrap_or(Error::Closed);
        self.ending.error.get_or_insert(error);
        self.ending.peer_closed = true;
        self.shut(Error::Closed);
        self.settle_all();
        match close.flags.get() & SEEN {
            0 => self.due.close = true,
            _ => self.phase = Phase::Gone,
        }
        Ok(())
    }
}
