// SPDX-License-Identifier: GPL-2.0

//! Memory that this end lets its peer read or write: regions, and the bulk data that it sends.
//!
//! The peer chooses what is in each slot, so a loan is only ever recalled to be rid of it.

use super::dma::{is_bulk, Access, Command, Done, EXTENT_MAX, SLOTS};
use super::frame::{Borrow, Lend, Recall, Writer};
use super::lane_set::{LaneSet, LANES_MAX};
use super::{require, Error, Host, Memory, Violation, HANDSHAKE_TICKS};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    Mapping,
    Lent,
    Returned,
    Reclaiming,
}

#[derive(Clone, Copy, Default)]
struct Loan {
    state: State,
    /// Whose memory the window holds, unless it is free.
    key: u64,
    /// A `Borrow` that is not yet served.
    asked: Option<(u64, u32)>,
    /// Its answer; incomplete while mapping.
    answer: Option<Lend>,
    /// Ticks since the memory was wanted back.
    wanted: Option<u8>,
    recall_due: bool,
}

impl Loan {
    fn has_answer(&self) -> bool {
        self.answer.is_some() && self.state != State::Mapping
    }

    fn has_recall(&self) -> bool {
        self.recall_due && self.state == State::Lent
    }

    fn has_command(&self, may_map: bool) -> bool {
        match self.state {
            State::Free => may_map && self.asked.is_some(),
            State::Returned => true,
            _ => false,
        }
    }

    fn recall(&mut self) {
        if self.state != State::Free && self.wanted.is_none() {
            (self.wanted, self.recall_due) = (Some(0), true);
        }
    }

    fn free(&mut self) {
        (self.state, self.wanted, self.recall_due) = (State::Free, None, false);
    }

    fn refuse(&mut self, slot: usize, why: Error) {
        self.asked = None;
        self.answer = Some(Lend {
            slot: slot as u8,
            status: why.code().into(),
            ..Lend::default()
        });
    }
}

/// What is lent on one lane.
#[derive(Default)]
pub(super) struct Loans {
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
        if loan.state == State::Lent {
            loan.state = State::Returned;
        }
        loan.asked = Some((chunk.key.get(), chunk.offset.get()));
        self.used = self.used.max(slot + 1);
        Ok(())
    }

    pub(super) fn take_back(&mut self, slot: u32) -> Result<(), Violation> {
        match self.loans.get_mut(slot as usize) {
            Some(loan) if loan.state == State::Lent && loan.answer.is_none() => {
                loan.state = State::Returned;
                Ok(())
            }
            _ => Err(Violation("return of what was not lent")),
        }
    }

    /// The peer has forgotten the channel, and so holds and wants nothing.
    fn peer_gone(&mut self) {
        for loan in self.loans_mut() {
            (loan.asked, loan.answer) = (None, None);
            if loan.state == State::Lent {
                loan.state = State::Returned;
            }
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
        loans.any(|loan| loan.has_answer() || loan.has_recall())
    }

    pub(super) fn transmit(&mut self, channel: u32, frame: &mut Writer<'_>) -> Option<()> {
        for (slot, loan) in (0u32..).zip(self.loans_mut()) {
            if let Some(answer) = loan.answer.filter(|_| loan.has_answer()) {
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

    fn has_command(&self, may_map: bool) -> bool {
        self.loans().iter().any(|loan| loan.has_command(may_map))
    }

    /// The next work for a slot's window. `find` looks up bulk data (`true`) or a region.
    pub(super) fn command<M: Memory>(
        &mut self,
        may_map: bool,
        find: impl Fn(bool, u64) -> Result<(M, Access), Error>,
    ) -> Option<(usize, Command<M>)> {
        for (slot, loan) in self.loans_mut().iter_mut().enumerate() {
            if !loan.has_command(may_map) {
                continue;
            }
            let (State::Free, Some((key, offset))) = (loan.state, loan.asked) else {
                loan.state = State::Reclaiming;
                return Some((slot, Command::Reclaim));
            };
            match find(is_bulk(slot), key) {
                Err(why) => loan.refuse(slot, why),
                Ok((memory, _)) if offset >= memory.size() => loan.refuse(slot, Error::Range),
                Ok((memory, access)) => {
                    (loan.state, loan.key) = (State::Mapping, key);
                    loan.answer = Some(Lend {
                        size: memory.size().into(),
                        slot: slot as u8,
                        access: access.0,
                        ..Lend::default()
                    });
                    let command = Command::Lend {
                        len: (memory.size() - offset).min(EXTENT_MAX),
                        memory,
                        offset,
                        access,
                    };
                    return Some((slot, command));
                }
            }
        }
        None
    }

    pub(super) fn done(&mut self, slot: usize, done: Done) {
        let loan = &mut self.loans[slot];
        match (done, &mut loan.answer) {
            (Done::Lent(extent), Some(answer)) => {
                answer.addr = extent.addr.into();
                answer.rkey = extent.rkey.into();
                answer.len = extent.len.into();
                (loan.state, loan.asked) = (State::Lent, None);
            }
            (Done::Lent(_), None) => loan.state = State::Returned,
            (Done::Refused, _) => {
                loan.free();
                loan.refuse(slot, Error::Device);
            }
            _ => {
                loan.answer = None;
                loan.free();
            }
        }
    }
}

/// What is lent on all lanes.
pub(super) struct Lender<H: Host> {
    lanes: H::Array<Loans>,
    /// The lanes on which the peer has borrowed, which spares most channels any search.
    used: LaneSet,
}

impl<H: Host> Lender<H> {
    pub(super) fn new() -> Result<Self, Error> {
        Ok(Self {
            lanes: H::array(LANES_MAX, Loans::default)?,
            used: LaneSet::NONE,
        })
    }

    pub(super) fn on(&mut self, lane: usize) -> &mut Loans {
        &mut self.lanes[lane]
    }

    fn each(&mut self, f: impl Fn(&mut Loans)) {
        self.used.into_iter().for_each(|lane| f(self.on(lane)));
    }

    #[inline(always)]
    fn lanes_where(&self, holds: impl Fn(&Loans) -> bool) -> LaneSet {
        match self.used.is_empty() {
            true => LaneSet::NONE,
            false => self.search(holds),
        }
    }

    #[inline(never)]
    fn search(&self, holds: impl Fn(&Loans) -> bool) -> LaneSet {
        self.used.that(|lane| holds(&self.lanes[lane]))
    }

    pub(super) fn borrow(&mut self, lane: usize, chunk: &Borrow) -> Result<(), Violation> {
        self.used.set(lane, true);
        self.on(lane).borrow(chunk)
    }

    pub(super) fn peer_gone(&mut self) {
        self.each(Loans::peer_gone);
    }

    pub(super) fn holds(&self, bulk: bool, key: u64) -> bool {
        !self.lanes_where(|it| it.holds(bulk, key)).is_empty()
    }

    pub(super) fn recall(&mut self, bulk: bool, key: u64) {
        self.each(|it| it.recall(bulk, key));
    }

    pub(super) fn recall_all(&mut self) {
        self.each(Loans::recall_all);
    }

    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.lanes_where(|it| !it.is_quiet()).is_empty()
    }

    /// A lane's queue pair is dead. Returns whether that has ended a loan.
    pub(super) fn lane_down(&mut self, lane: usize) -> bool {
        self.used.set(lane, false);
        !core::mem::take(self.on(lane)).is_quiet()
    }

    /// Returns the lanes on which the peer has kept a loan for too long.
    pub(super) fn tick(&mut self) -> LaneSet {
        let mut overdue = LaneSet::NONE;
        for lane in self.used {
            overdue.set(lane, self.on(lane).tick());
        }
        overdue
    }

    /// The lanes for whose frames it has something.
    #[inline(always)]
    pub(super) fn output(&self) -> LaneSet {
        self.lanes_where(Loans::has_output)
    }

    /// The lanes for whose devices it has something.
    #[inline(always)]
    pub(super) fn commands(&self, may_map: bool) -> LaneSet {
        self.lanes_where(|it| it.has_command(may_map))
    }
}
