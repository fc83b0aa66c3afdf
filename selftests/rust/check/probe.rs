// SPDX-License-Identifier: GPL-2.0

//! A handler that reports each of its callbacks.

use crate::mailbox::Mailbox;
use ferry::{Buffer, ChannelRef, Handler, Message, Operation, Outcome, RequestId};
use kernel::{prelude::*, sync::Arc};

/// A message with this inline part stalls its channel, once.
pub(crate) const STALL: &[u8] = b"stall";
/// A message with this inline part gets a buffer that is too short.
pub(crate) const SHORT: &[u8] = b"short";
/// Bulk data with this inline part keeps its callback running until there is an [`Event::Release`].
pub(crate) const HOLD: &[u8] = b"hold";

pub(crate) enum Event {
    Connected,
    Stalled,
    Holding,
    /// From the case to the handler.
    Release,
    Received(Received),
    BufferReturned,
    Sent(u32, Outcome),
    Done(KBox<Operation<u32>>),
    Writable,
    Signal(u64),
    Eof,
    Disconnected(Error),
    Dropped,
}

pub(crate) struct Received {
    pub(crate) data: KVec<u8>,
    pub(crate) bulk: KVVec<u8>,
    pub(crate) request: Option<RequestId>,
}

pub(crate) type Events = Arc<Mailbox<Event>>;

pub(crate) struct Probe {
    events: Events,
    has_stalled: bool,
}

impl Probe {
    pub(crate) fn new(events: &Events) -> Self {
        Self {
            events: events.clone(),
            has_stalled: false,
        }
    }

    fn report(&self, message: &Message<'_>, bulk: KVVec<u8>) -> Result {
        let mut data = KVec::new();
        data.extend_from_slice(message.data, GFP_KERNEL)?;
        let request = message.request;
        self.events.put(Event::Received(Received {
            data,
            bulk,
            request,
        }));
        Ok(())
    }
}

#[vtable]
impl Handler for Probe {
    type OperationTag = u32;
    /// The length that the buffer was asked for.
    type BufferTag = usize;

    fn connected(&mut self, _: &ChannelRef<Self>) {
        self.events.put(Event::Connected);
    }

    fn recv(&mut self, _: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        if message.data == STALL && !core::mem::replace(&mut self.has_stalled, true) {
            self.events.put(Event::Stalled);
            return Err(EAGAIN);
        }
        self.report(message, KVVec::new())
    }

    fn get_buffer(
        &mut self,
        _: &ChannelRef<Self>,
        message: &Message<'_>,
    ) -> Result<KBox<Buffer<usize>>> {
        let capacity = if message.data == SHORT {
            1
        } else {
            message.bulk_len
        };
        Buffer::new(capacity, message.bulk_len, GFP_KERNEL)
    }

    fn recv_bulk(
        &mut self,
        _: &ChannelRef<Self>,
        message: &Message<'_>,
        mut buffer: KBox<Buffer<usize>>,
    ) {
        if message.data == HOLD {
            self.events.put(Event::Holding);
            self.events.take(|event| matches!(event, Event::Release));
        }
        if buffer.tag == message.bulk_len {
            let _ = self.report(message, core::mem::take(&mut buffer.bytes));
        }
    }

    fn put_buffer(&mut self, buffer: KBox<Buffer<usize>>) {
        if buffer.bytes.is_empty() {
            self.events.put(Event::BufferReturned);
        }
    }

    fn sent(&mut self, _: &ChannelRef<Self>, count: u32, outcome: Outcome) {
        self.events.put(Event::Sent(count, outcome));
    }

    fn done(&mut self, _: &ChannelRef<Self>, operation: KBox<Operation<u32>>) {
        self.events.put(Event::Done(operation));
    }

    fn writable(&mut self, _: &ChannelRef<Self>) {
        self.events.put(Event::Writable);
    }

    fn signal(&mut self, _: &ChannelRef<Self>, bits: u64) {
        self.events.put(Event::Signal(bits));
    }

    fn eof(&mut self, _: &ChannelRef<Self>) {
        self.events.put(Event::Eof);
    }

    fn disconnected(&mut self, _: &ChannelRef<Self>, error: Error) {
        self.events.put(Event::Disconnected(error));
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.events.put(Event::Dropped);
    }
}
