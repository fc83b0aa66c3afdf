// SPDX-License-Identifier: GPL-2.0

//! How messages and operations get their outcomes, and how a channel ends.
//!
//! Closing is a handshake in which each end states, once and for all, what its client has taken.
//! That is what makes outcomes certain. An end forgets the channel when it has the peer's
//! statement and knows that the peer has its own, or when the peer is lost.

use super::borrower::Upcoming;
use super::leases::Track;
use super::ops::{Completion, Purpose, Stage};
use super::transfer::{Place, Transfer};
use super::{Channel, Phase};
use crate::proto::msg::device::Access;
use crate::proto::msg::hello::KEYS;
use crate::proto::msg::{Error, Host, Memory, Operation as _, Outcome, Time, Violation};
use crate::proto::msg::{BULK_MAX, NEVER};
use core::mem::replace;

impl<H: Host> Channel<H> {
    /// Gives up whatever has passed its deadline.
    pub fn expire(&mut self, now: Time) {
        if now >= self.next_deadline {
            self.next_deadline = NEVER;
            if self.phase == Phase::Opening && now >= self.open_deadline {
                self.lose(self.open_error);
            } else if self.phase == Phase::Opening {
                self.wake_at(self.open_deadline);
            }
            for index in self.ops.indices() {
                match self.ops.get(index) {
                    Some(entry) if entry.stage == Stage::Settled => {}
                    Some(entry) if entry.deadline <= now => self.give_up(index, Error::TimedOut),
                    Some(entry) => self.wake_at(entry.deadline),
                    None => {}
                }
            }
            self.advance();
        }
        self.wakes.timer = self.next_deadline != NEVER;
    }

    /// Names what keeps it from opening, which it reports in place of a timeout.
    pub(crate) fn blame(&mut self, error: Error) {
        self.open_error = error;
    }

    /// Gives an operation its result, and starts to get its memory back.
    pub(super) fn settle(&mut self, index: u16, result: Completion) {
        let Some(entry) = self.ops.get_mut(index) else {
            return;
        };
        entry.result = result;
        Self::uncount_copy(&mut self.copied, entry);
        let record = entry.offset.filter(|_| !entry.is_remote());
        let is_held = !entry.eager.is_quiet();
        if is_held {
            self.recalls.recall(&entry.eager.keys);
        }
        self.ops.advance(index, Stage::Settled);
        self.client.reply_waits = false;
        if is_held || self.bulk.lender.is_used() || self.bulk.borrower.has_transfer() {
            self.recall_memory(index, record);
        }
    }

    #[inline(never)]
    fn recall_memory(&mut self, index: u16, record: Option<u64>) {
        self.want_ticks();
        if let Some(start) = record {
            self.bulk.lender.recall(true, start);
        }
        for track in Track::ALL {
            let transfer = self.bulk.borrower.transfer(track);
            if transfer.is_some_and(|transfer| transfer.op == Some(index)) {
                self.bulk.borrower.abandon(track);
            }
        }
    }

    /// Ends an operation without asking the peer.
    pub(super) fn give_up(&mut self, index: u16, error: Error) {
        let Some(entry) = self.ops.get(index) else {
            return;
        };
        let transfer = self.bulk.borrower.transfer(Track::Region);
        let started = transfer.is_some_and(|it| it.op == Some(index) && it.started);
        let outcome = match (entry.stage, entry.offset) {
            (Stage::Unsent | Stage::Posted, Some(start)) if !self.outbound.void(start) => {
                Outcome::Unknown
            }
            (Stage::Asked, _) => Outcome::Delivered,
            _ if started => Outcome::Unknown,
            _ => Outcome::NotDelivered,
        };
        self.settle(index, Completion::new(Err(error), outcome));
    }

    fn give_up_all(&mut self, stage: Stage) {
        while let Some((index, _)) = self.ops.first(stage) {
            self.give_up(index, Error::Ended);
        }
    }

    /// The peer's client has taken the records before `taken`.
    #[inline(always)]
    pub(super) fn acknowledge(&mut self, taken: u64) -> Result<(), Violation> {
        if self.ending.settled {
            return Ok(());
        }
        match self.config.confirm {
            true => self
                .client
                .count_sent(Outcome::Delivered, self.outbound.acknowledge(taken)?),
            false => self.outbound.acknowledge_plain(taken)?,
        }
        if self.ops.is_any(Stage::Posted) {
            self.acknowledge_operations(taken);
        }
        Ok(())
    }

    fn acknowledge_operations(&mut self, taken: u64) {
        while let Some((index, entry)) = self.ops.first(Stage::Posted) {
            if entry.offset >= Some(taken) {
                break;
            } else if entry.purpose != Purpose::Request {
                self.settle(index, Completion::new(Ok(()), Outcome::Delivered));
            } else if let Some(entry) = self.ops.get_mut(index) {
                Self::uncount_copy(&mut self.copied, entry);
                self.ops.advance(index, Stage::Asked);
            }
        }
    }

    /// Starts whatever has become possible. Follows every change of state.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        let waits = self.ops.is_any(Stage::Waiting) || self.ops.is_any(Stage::Remote);
        if waits || self.signals.is_holding() || self.bulk.borrower.has_transfer() {
            self.advance_operations();
        }
    }

    fn advance_operations(&mut self) {
        self.post_replies();
        self.advance_regions();
        let fetch = self.bulk.borrower.transfer(Track::Bulk);
        if fetch.and_then(Transfer::finished) == Some(Err(Error::Cancelled)) {
            self.bulk.borrower.clear(Track::Bulk);
        }
        self.borrow_ahead();
        if self.signals.is_holding() {
            let moving = self
                .bulk
                .borrower
                .transfer(Track::Region)
                .and_then(|it| it.op);
            let oldest = moving.and_then(|index| self.ops.get(index));
            self.signals
                .release(oldest.map_or(u64::MAX, |entry| entry.serial));
        }
    }

    /// Borrows the next bulk data for which the peer sends no key, while this record's is read.
    pub(super) fn borrow_ahead(&mut self) {
        if self.phase == Phase::Open && self.bulk.borrower.wants_upcoming() {
            let has_no_key =
                |&(_, len): &_| self.features & KEYS == 0 || len > H::Memory::EXTENT_MAX;
            if let Some((key, len)) = self.inbound.next_bulk().filter(has_no_key) {
                self.bulk.borrower.expect(Some(Upcoming { key, len }));
            }
        }
    }

    /// Takes reads and writes one at a time, which keeps them in order on any device.
    fn advance_regions(&mut self) {
        loop {
            if let Some(transfer) = self.bulk.borrower.transfer(Track::Region) {
                let (Some(result), Some(index)) = (transfer.finished(), transfer.op) else {
                    return;
                };
                match result {
                    Ok(()) => self.settle(index, Completion::new(Ok(()), Outcome::Delivered)),
                    Err(Error::Cancelled) => {}
                    Err(error) => self.give_up(index, error),
                }
                self.bulk.borrower.clear(Track::Region);
            }
            let Some((index, entry)) = self.ops.first(Stage::Remote) else {
                return;
            };
            // No region reaches this far, so the peer refuses it like any offset outside.
            let offset = entry.offset.unwrap_or(0).min(BULK_MAX.into()) as u32;
            let key = entry.key;
            let access = match entry.purpose {
                Purpose::Write => Access::WRITE,
                _ => Access::READ,
            };
            let (memory, place) = (entry.op.bulk(), Place { key, offset });
            let transfer = Transfer::new(memory.clone(), place, memory.size(), access, Some(index));
            self.bulk.borrower.start(Track::Region, transfer);
            self.want_ticks();
        }
    }

    /// Stops delivery both ways and starts the close handshake, with `reason` for the peer.
    pub(super) fn shut(&mut self, reason: Error) {
        if self.phase >= Phase::Closing {
            return;
        }
        // Until the peer has answered, there is no ID to send a `Close` to.
        let opening = replace(&mut self.phase, Phase::Closing) == Phase::Opening;
        if opening && self.remote == 0 {
            self.phase = Phase::Gone;
        }
        self.ending.reason = Some(reason);
        (self.due.open, self.due.close) = (false, true);
        self.give_up_all(Stage::Waiting);
        self.give_up_all(Stage::Remote);
        self.bulk
            .regions
            .iter_mut()
            .for_each(|region| *region = None);
        self.bulk.lender.recall_all();
        self.bulk.borrower.expect(None);
        self.bulk.borrower.abandon(Track::Bulk);
        self.bulk.borrower.return_all();
        self.bulk.fetches.forget_keys(|_| true);
        for (_, entry) in self.ops.all_mut() {
            self.recalls.recall(&entry.eager.keys);
        }
        self.want_ticks();
        if self.phase == Phase::Gone {
            self.settle_all();
        }
        self.advance();
    }

    /// Ends the channel for a reason that both clients are told.
    pub(super) fn abort(&mut self, error: Error) {
        self.ending.error.get_or_insert(error);
        self.shut(error);
    }

    /// Ends the channel with no further word from the peer.
    pub fn lose(&mut self, error: Error) {
        self.abort(error);
        self.phase = Phase::Gone;
        self.bulk.borrower.lift_fence();
        self.settle_all();
        self.advance();
    }

    /// Gives an outcome to all that is not acknowledged, now that no more will be.
    pub(super) fn settle_all(&mut self) {
        if replace(&mut self.ending.settled, true) {
            return;
        }
        let doubtful = match self.ending.peer_closed {
            true => self.outbound.acked(),
            false => self.outbound.departed(),
        };
        let unknown = self.outbound.plain_before(doubtful);
        let rest = self.outbound.plain_before(u64::MAX) - unknown;
        self.client.count_sent(Outcome::Unknown, unknown);
        self.client.count_sent(Outcome::NotDelivered, rest);
        self.give_up_all(Stage::Asked);
        while let Some((index, entry)) = self.ops.first(Stage::Posted) {
            let outcome = match entry.offset < Some(doubtful) {
                true => Outcome::Unknown,
                false => Outcome::NotDelivered,
            };
            self.settle(index, Completion::new(Err(Error::Ended), outcome));
        }
        self.give_up_all(Stage::Unsent);
    }

    /// Whether no device can touch any memory of this channel, once all its operations are settled.
    pub(super) fn is_quiet(&self) -> bool {
        let mut settled = self.ops.iter(Stage::Settled);
        let by_key = self.recalls.is_quiet() && settled.all(|(_, it)| it.eager.is_quiet());
        by_key && self.bulk.lender.is_quiet() && self.bulk.borrower.is_quiet()
    }

    /// Whether its session may forget it.
    pub(super) fn is_finished(&self) -> bool {
        self.phase == Phase::Gone && self.is_quiet()
    }
}
