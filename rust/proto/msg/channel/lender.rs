// SPDX-License-Identifier: GPL-2.0

//! Memory that this end lets its peer read or write: regions, and the bulk data that it sends.
//!
//! The peer chooses what is in each slot, so a loan is only ever recalled to be rid of it.

use super::leases::Track;
use crate::proto::msg::device::{Access, Device, Dma, Job, MrId, Refusal, Span, SLOTS};
use crate::proto::msg::frame::{Borrow, Lend, Recall, Writer};
use crate::proto::msg::set::{QueueSet, CHANNEL_QUEUES};
use crate::proto::msg::{require, Error, Host, Memory, Violation, HANDSHAKE_TICKS};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    Lent(MrId),
    Returned(MrId),
    Reclaiming,
}

fn is_bulk(slot: usize) -> bool {
    Track::of_slot(slot) == Track::Bulk
}

/// The answer to a `Borrow` that cannot be served.
pub(crate) fn refusal(slot: u8, why: Error) -> Lend {
    Lend {
        slot,
        status: why.code().into(),
        ..Lend::default()
    }
}

#[derive(Clone, Copy, Default)]
struct Loan {
    state: State,
    /// Whose memory is lent, unless it is free.
    key: u64,
    /// A `Borrow` that is not yet served.
    asked: Option<(u64, u32)>,
    /// Its answer, until that is sent.
    answer: Option<Lend>,
    /// Ticks since the memory was wanted back.
    wanted: Option<u8>,
    recall_due: bool,
}

impl Loan {
    fn has_recall(&self) -> bool {
        self.recall_due && matches!(self.state, State::Lent(_))
    }

    fn has_work(&self) -> bool {
        match self.state {
            State::Free => self.asked.is_some(),
            State::Returned(_) => true,
            _ => false,
        }
    }

    /// The peer no longer uses the memory. Returns whether it was lent.
    fn take_back(&mut self) -> bool {
        let State::Lent(mr) = self.state else {
            return false;
        };
        self.state = State::Returned(mr);
        true
    }

    fn recall(&mut self) {
        if self.state != State::Free && self.wanted.is_none() {
            (self.wanted, self.recall_due) = (Some(0), true);
        }
    }

    fn free(&mut self) {
        (self.state, self.wanted, self.recall_due) = (State::Free, None, false);
    }

    /// Answers the `Borrow` that waits in a free slot, unless the device has to be asked again.
    fn serve<M: Memory, D: Device<M>>(
        &mut self,
        slot: usize,
        (key, offset): (u64, u32),
        (memory, access): (M, Access),
        dma: &mut Dma<'_, D>,
    ) -> Result<Lend, Refusal> {
        let Some(left) = memory.size().checked_sub(offset).filter(|&left| left > 0) else {
            return Ok(refusal(slot as u8, Error::Range));
        };
        let span = Span {
            memory: &memory,
            offset,
            len: left.min(M::EXTENT_MAX),
        };
        let (mr, extent) = match dma.device.lend(span, access, !is_bulk(slot), dma.claim) {
            Err(Refusal::Permanent) => return Ok(refusal(slot as u8, Error::Device)),
            lent => lent?,
        };
        (self.state, self.key) = (State::Lent(mr), key);
        Ok(Lend {
            addr: extent.addr.into(),
            rkey: extent.rkey.into(),
            len: extent.len.into(),
            size: memory.size().into(),
            slot: slot as u8,
            access: access.0,
            status: 0.into(),
        })
    }
}

/// What is lent on one queue.
#[derive(Default)]
struct Loans {
    loans: [Loan; SLOTS],
    /// Slots from here on have never been used, which shortens most searches.
    used: usize,
}

impl Loans {
    fn loans(&self) -> &[Loan] {
        &self.loans[..self.used]
    }

    fn loans_mut(&mut self) -> &mut [Loan] {
        &mut self.loans[..self.used]
    }

    fn borrow(&mut self, chunk: &Borrow) -> Result<(), Violation> {
        let slot = chunk.slot.get() as usize;
        let loan = self.loans.get_mut(slot).ok_or(Violation("no such slot"))?;
        let answered = loan.asked.is_none() && loan.answer.is_none();
        require(answered, "second request for one slot")?;
        loan.take_back();
        loan.asked = Some((chunk.key.get(), chunk.offset.get()));
        self.used = self.used.max(slot + 1);
        Ok(())
    }

    fn take_back(&mut self, slot: u32) -> bool {
        let loan = self.loans.get_mut(slot as usize);
        loan.is_some_and(|loan| loan.answer.is_none() && loan.take_back())
    }

    /// The peer has forgotten the channel, and so holds and wants nothing.
    fn peer_gone(&mut self) {
        for loan in self.loans_mut() {
            (loan.asked, loan.answer) = (None, None);
            loan.take_back();
        }
    }

    /// Whether a device can reach the bulk data of a record, or a region.
    fn holds(&self, bulk: bool, key: u64) -> bool {
        self.loans().iter().enumerate().any(|(slot, loan)| {
            is_bulk(slot) == bulk && loan.state != State::Free && loan.key == key
        })
    }

    fn recall(&mut self, bulk: bool, key: u64) {
        for (slot, loan) in self.loans_mut().iter_mut().enumerate() {
            if is_bulk(slot) == bulk && loan.key == key {
                loan.recall();
            }
        }
    }

    fn recall_all(&mut self) {
        self.loans_mut().iter_mut().for_each(Loan::recall);
    }

    /// Whether no device can reach any memory.
    fn is_quiet(&self) -> bool {
        self.loans().iter().all(|loan| loan.state == State::Free)
    }

    /// Returns whether the peer has kept a loan for too long.
    fn tick(&mut self) -> bool {
        let mut overdue = false;
        for ticks in self.loans.iter_mut().flat_map(|loan| &mut loan.wanted) {
            *ticks = ticks.saturating_add(1);
            overdue |= *ticks > HANDSHAKE_TICKS;
        }
        overdue
    }

    fn has_output(&self) -> bool {
        let mut loans = self.loans().iter();
        loans.any(|loan| loan.answer.is_some() || loan.has_recall())
    }

    fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        for (slot, loan) in (0u32..).zip(self.loans_mut()) {
            if let Some(answer) = loan.answer {
                frame.put(channel, &answer)?;
                loan.answer = None;
            }
            if loan.has_recall() {
                let recall = Recall {
                    slot: slot.into(),
                    ..Recall::default()
                };
                frame.put(channel, &recall)?;
                loan.recall_due = false;
            }
        }
        Some(())
    }

    /// Reclaims what has been returned, and lends what has been asked for.
    fn work<M: Memory, D: Device<M>>(
        &mut self,
        dma: &mut Dma<'_, D>,
        find: impl Fn(bool, u64) -> Result<(M, Access), Error>,
    ) -> Result<(), Refusal> {
        let mut result = Ok(());
        for (slot, loan) in self.loans_mut().iter_mut().enumerate() {
            if let State::Returned(mr) = loan.state {
                loan.state = State::Reclaiming;
                if dma.device.reclaim(mr, dma.token(Job::Loan(slot as u8))) {
                    loan.free();
                }
            }
            let (State::Free, Some(asked)) = (loan.state, loan.asked) else {
                continue;
            };
            let answer = match find(is_bulk(slot), asked.0) {
                Ok(found) => loan.serve(slot, asked, found, dma),
                Err(why) => Ok(refusal(slot as u8, why)),
            };
            match answer {
                Ok(answer) => (loan.asked, loan.answer) = (None, Some(answer)),
                Err(refusal) => result = Err(refusal),
            }
        }
        result
    }
}

/// What is lent on all queues.
pub(super) struct Lender<H: Host> {
    queues: H::Array<Loans>,
    /// The queues on which the peer has borrowed, which spares most channels any search.
    used: QueueSet,
    /// Those for whose frames, and for whose devices, it has something.
    pub(super) output: QueueSet,
    pub(super) commands: QueueSet,
}

/// One that has no room to lend in, as suits an idle elastic channel.
impl<H: Host> Default for Lender<H> {
    fn default() -> Self {
        Self {
            queues: Default::default(),
            used: QueueSet::NONE,
            output: QueueSet::NONE,
            commands: QueueSet::NONE,
        }
    }
}

impl<H: Host> Lender<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            queues: H::array(CHANNEL_QUEUES, Loans::default)?,
            ..Self::default()
        })
    }

    /// Changes the loans of a queue on which the peer has borrowed.
    fn on<R>(&mut self, queue: usize, f: impl FnOnce(&mut Loans) -> R) -> Option<R> {
        let loans = self
            .queues
            .get_mut(queue)
            .filter(|_| self.used.has(queue))?;
        let result = f(loans);
        self.output.set(queue, loans.has_output());
        let has_work = loans.loans().iter().any(Loan::has_work);
        self.commands.set(queue, has_work);
        Some(result)
    }

    #[inline(always)]
    fn each(&mut self, f: impl Fn(&mut Loans)) {
        for queue in self.used {
            self.on(queue, &f);
        }
    }

    #[inline(always)]
    fn any(&self, holds: impl Fn(&Loans) -> bool) -> bool {
        self.used.into_iter().any(|it| holds(&self.queues[it]))
    }

    /// Notes a `Borrow`. Returns whether it has room to.
    pub(super) fn borrow(&mut self, queue: usize, chunk: &Borrow) -> Result<bool, Violation> {
        require((chunk.slot.get() as usize) < SLOTS, "no such slot")?;
        self.used.set(queue, !self.queues.is_empty());
        let noted = self.on(queue, |loans| loans.borrow(chunk));
        Ok(noted.transpose()?.is_some())
    }

    pub(super) fn take_back(&mut self, queue: usize, slot: u32) -> Result<(), Violation> {
        let was_lent = self.on(queue, |loans| loans.take_back(slot));
        require(was_lent == Some(true), "return of what was not lent")
    }

    pub(super) fn is_used(&self) -> bool {
        !self.used.is_empty()
    }

    pub(super) fn peer_gone(&mut self) {
        self.each(Loans::peer_gone);
    }

    #[inline]
    pub(super) fn holds(&self, bulk: bool, key: u64) -> bool {
        self.any(|it| it.holds(bulk, key))
    }

    pub(super) fn recall(&mut self, bulk: bool, key: u64) {
        self.each(|it| it.recall(bulk, key));
    }

    pub(super) fn recall_all(&mut self) {
        self.each(Loans::recall_all);
    }

    pub(super) fn is_quiet(&self) -> bool {
        !self.any(|it| !it.is_quiet())
    }

    /// Whether nothing is lent, asked for or to be said.
    pub(super) fn is_idle(&self) -> bool {
        self.is_quiet() && (self.output | self.commands).is_empty()
    }

    /// Whether any loan is wanted back.
    pub(super) fn is_recalling(&self) -> bool {
        self.any(|it| it.loans().iter().any(|loan| loan.wanted.is_some()))
    }

    /// A queue pair is dead.
    pub(super) fn queue_down(&mut self, queue: usize) {
        self.on(queue, core::mem::take);
        self.used.set(queue, false);
    }

    /// Returns the queues on which the peer has kept a loan for too long.
    pub(super) fn tick(&mut self) -> QueueSet {
        let mut overdue = QueueSet::NONE;
        for queue in self.used {
            overdue.set(queue, self.queues[queue].tick());
        }
        overdue
    }

    pub(super) fn transmit(&mut self, queue: usize, to: u32, frame: &mut Writer<'_>) -> Option<()> {
        self.on(queue, |loans| loans.transmit(to, frame))
            .unwrap_or(Some(()))
    }

    /// Gives a queue's device its work. `find` looks up bulk data (`true`) or a region.
    pub(super) fn work<D: Device<H::Memory>>(
        &mut self,
        dma: &mut Dma<'_, D>,
        find: impl Fn(bool, u64) -> Result<(H::Memory, Access), Error>,
    ) -> Result<(), Refusal> {
        self.on(dma.queue, |loans| loans.work(dma, find))
            .unwrap_or(Ok(()))
    }

    pub(super) fn reclaimed(&mut self, queue: usize, slot: u8) {
        self.on(queue, |it| {
            it.loans.get_mut(usize::from(slot)).map(Loan::free)
        });
    }
}
