// SPDX-License-Identifier: GPL-2.0

//! What a channel's client calls to send, and to use regions and signals.

use super::bulk::{LoanKind, Region};
use super::callbacks::CallPermit;
use super::operations::{reply_room, OpAction, OpKind, OpStage, PendingOp};
use super::stream::{Record, RecordKind, OPERATION, PROMPT};
use super::{Channel, ChannelPhase};
use crate::proto::msg::{device::Access, Error, Host, Time, INLINE_MAX};
use crate::proto::msg::{Memory as _, Operation as _};

/// The client's calls.
impl<H: Host> Channel<H> {
    /// Sends a plain message, whose outcome is counted in a [`ChannelEvent::Sent`].
    pub fn send(&mut self, data: &[u8]) -> Result<(), Error> {
        if data.len() > INLINE_MAX {
            return Err(Error::TooBig);
        }
        self.check_connected(true)?;
        let record = Record {
            flags: if self.config.reports_delivery {
                PROMPT
            } else {
                0
            },
            ..Record::plain(data.len())
        };
        self.check_stream_room(record.size())?;
        self.outbound.push(&record, 0, data);
        self.activity.sent += 1;
        self.add_load(&record);
        self.took_fast_path = true;
        Ok(())
    }

    /// Answers a request with a reply that has no bulk data, no completion and no outcome.
    pub fn reply_copy(&mut self, request: u64, data: &[u8]) -> Result<(), Error> {
        if request == 0 {
            return Err(Error::Invalid);
        }
        if data.len() > INLINE_MAX {
            return Err(Error::TooBig);
        }
        self.check_connected(false)?;
        let record = Record {
            kind: RecordKind::Reply,
            flags: OPERATION,
            ..Record::plain(data.len())
        };
        self.check_stream_room(record.size())?;
        self.outbound.push_operation(&record, request, data);
        self.delivery.on_reply_submitted(request);
        self.bulk.release_reply_key(request);
        self.activity.sent += 1;
        self.add_load(&record);
        Ok(())
    }

    /// Starts an operation, which a [`ChannelEvent::Done`] gives back.
    pub fn submit(&mut self, action: OpAction, op: H::Op, deadline: Time) -> Result<(), Error> {
        let kind = OpKind::of(action);
        let record = kind.record(&op);
        match action {
            OpAction::Reply { request: 0 } => return Err(Error::Invalid),
            _ if kind.is_region_access() && record.bulk_len == 0 => return Err(Error::Invalid),
            _ if record.len > INLINE_MAX => return Err(Error::TooBig),
            OpAction::Reply { request } if record.bulk_len > reply_room(request) => {
                return Err(Error::TooBig);
            }
            _ => {}
        }
        self.check_connected(matches!(kind, OpKind::Message | OpKind::Request))?;
        if record.bulk_len > 0 || op.reply_bulk().size() > 0 {
            self.check_bulk_tables()?;
        }
        self.check_operation_room(kind == OpKind::Reply)?;
        let enters_stream = kind.first_stage() == OpStage::AwaitingEager;
        if enters_stream {
            self.check_stream_room(record.size())?;
        }

        let index = self.operations.insert(action, op, deadline);
        let index = index.ok_or(Error::Again)?;
        if let OpAction::Reply { request } = action {
            self.delivery.on_reply_submitted(request);
        }
        if enters_stream {
            self.append_record(index);
        }
        if !kind.is_region_access() {
            self.activity.sent += 1;
        }
        self.add_load(&record);
        self.arm_timer(deadline);
        self.advance();
        Ok(())
    }

    /// Cancels the operation that `is_selected` picks. Returns false if there is none, or if it has
    /// already completed.
    pub fn cancel(&mut self, is_selected: impl Fn(&H::Op) -> bool) -> bool {
        let is_match =
            |op: &PendingOp<H>| op.stage() != OpStage::Completed && is_selected(&op.payload);
        let Some(&mut PendingOp { index, .. }) = self.operations.iter_mut().find(|op| is_match(op))
        else {
            return false;
        };
        self.fail_operation(index, Error::Cancelled);
        self.advance();
        true
    }

    /// Exports `memory` as a region, under a key that has never been used.
    pub fn export(&mut self, key: u64, memory: H::Memory, access: Access) -> Result<(), Error> {
        if memory.size() == 0 || access.0 == 0 || !Access::BOTH.allows(access) {
            return Err(Error::Invalid);
        }
        self.check_connected(false)?;
        self.check_bulk_tables()?;
        self.bulk.regions.insert(Region {
            key,
            memory,
            access,
        })
    }

    /// Ends a region. Whatever the result, the peer can access the region while [`Self::is_lent`].
    pub fn revoke(&mut self, key: u64) -> Result<(), Error> {
        self.bulk.lender.recall(LoanKind::Region, key);
        self.request_ticks();
        self.bulk.regions.remove(key)
    }

    /// Whether a device can access any part of a region.
    pub fn is_lent(&self, key: u64) -> bool {
        self.bulk.lender.is_lent(LoanKind::Region, key)
    }

    /// Raises bits at the peer's client, once the writes that were submitted earlier have ended.
    pub fn signal(&mut self, bits: u64) -> Result<(), Error> {
        if bits == 0 {
            return Err(Error::Invalid);
        }
        self.check_connected(false)?;
        self.signals
            .defer(bits, self.operations.last_write_serial());
        self.advance();
        Ok(())
    }

    /// Ends a stall, or cancels the stall that a running callback is about to ask for.
    pub fn resume(&mut self) {
        self.delivery.resume();
    }

    /// Asks the session to replace the lane on which the channel sends.
    pub fn reconnect(&mut self) {
        if !self.is_opening() {
            self.activity.wants_reconnect = true;
            self.wakes.session = true;
        }
    }

    /// Fails unless the client may make a call now. `is_message` is for a message or a request.
    #[inline(always)]
    pub(super) fn check_connected(&self, is_message: bool) -> Result<(), Error> {
        if self.lifecycle.is_open() && self.client.permit == CallPermit::All {
            return Ok(());
        }
        match self.client.permit {
            _ if self.lifecycle.phase() > ChannelPhase::Open => Err(Error::Ended),
            CallPermit::NotYet => Err(Error::NotConnected),
            CallPermit::AllButMessages if !is_message => Ok(()),
            _ => Err(Error::Ended),
        }
    }

    /// Whether the window has room for a new record. Replies that wait for room have priority.
    pub(super) fn has_window_room(&self, size: u64) -> bool {
        self.outbound.fits_window(size, self.config.window)
            && !self.operations.has_any(OpStage::AwaitingWindow)
    }

    #[inline(always)]
    fn check_stream_room(&mut self, size: u64) -> Result<(), Error> {
        if self.has_window_room(size) && self.outbound.fits_ring(size) {
            return Ok(());
        }
        self.await_stream_room(size);
        Err(Error::Again)
    }

    #[cold]
    fn await_stream_room(&mut self, size: u64) {
        if self.has_window_room(size) {
            let needed = self.outbound.unacknowledged() + size;
            self.resizer.grow_outbound(needed, &self.config);
        }
        let shortage = self.client.shortage.get_or_insert_default();
        if shortage.record_size == 0 || (size as u32) < shortage.record_size {
            shortage.record_size = size as u32;
        }
    }

    fn check_operation_room(&mut self, is_reply: bool) -> Result<(), Error> {
        if self.operations.has_room(is_reply, self.config.depth) {
            return Ok(());
        }
        if self.operations.is_within_depth(is_reply, self.config.depth) {
            self.resizer
                .grow_operations(self.operations.capacity(), &self.config);
        }
        let shortage = self.client.shortage.get_or_insert_default();
        shortage.reply |= is_reply;
        shortage.operation |= !is_reply;
        Err(Error::Again)
    }

    fn check_bulk_tables(&mut self) -> Result<(), Error> {
        if self.bulk.has_tables() {
            return Ok(());
        }
        self.resizer.request_bulk_tables();
        self.client.shortage.get_or_insert_default().bulk_tables = true;
        Err(Error::Again)
    }
}
