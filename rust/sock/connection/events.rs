// SPDX-License-Identifier: GPL-2.0

//! The callbacks of a connection's channel. All but `connected` and `disconnected` are atomic.

use super::{
    inbound::{Arrival, ArrivalTag},
    outbound::{Chunk, ChunkTag},
    Connection, Phase,
};
use crate::{os::Wake, wire};
use ferry::{ChannelRef, Handler, Message};
use kernel::{prelude::*, sync::Arc};

/// The handler of one channel. A connection has several in turn if the listener was busy.
pub(crate) struct Events(Arc<Connection>);

impl Events {
    pub(crate) fn new(connection: Arc<Connection>) -> Self {
        connection.lock().live_channels += 1;
        Self(connection)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.live_channels -= 1;
        // The namespace's timers may keep the connection for another second.
        if state.live_channels == 0 && state.orphan_ticks.is_some() {
            state.payer = None;
        }
        state.wake(Wake::Ioctls);
    }
}

#[vtable]
impl Handler for Events {
    type OperationTag = ChunkTag;
    type BufferTag = ArrivalTag;

    fn connected(&mut self, channel: &ChannelRef<Self>) {
        self.0.lock().fabric_address = channel.peer().ok().and_then(|peer| peer.address);
        self.0.handle_connected();
    }

    fn recv(&mut self, _: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        if message.data == wire::RESET {
            self.0.lock().reset_by_peer();
            return Ok(());
        }
        self.0.handle_data(message.data)
    }

    fn get_buffer(&mut self, _: &ChannelRef<Self>, message: &Message<'_>) -> Result<KBox<Arrival>> {
        self.0.lend_buffer(message.bulk_len)
    }

    fn recv_bulk(&mut self, _: &ChannelRef<Self>, _: &Message<'_>, buffer: KBox<Arrival>) {
        let mut state = self.0.lock();
        state.inbound.end_loan();
        state.handle_arrival(buffer);
    }

    fn put_buffer(&mut self, buffer: KBox<Arrival>) {
        let mut state = self.0.lock();
        state.inbound.end_loan();
        state.inbound.free(buffer);
    }

    fn done(&mut self, _: &ChannelRef<Self>, chunk: KBox<Chunk>) {
        self.0.lock().handle_done(chunk);
    }

    fn writable(&mut self, _: &ChannelRef<Self>) {
        let mut state = self.0.lock();
        state.transmit();
        state.handle_writable_for_ioctls();
    }

    fn signal(&mut self, _: &ChannelRef<Self>, bits: u64) {
        let mut state = self.0.lock();
        if bits & wire::SIGNAL_PROGRAM != 0 {
            state.signals.deliver();
        }
        if let Some(received) = wire::received_by_closed(bits) {
            state.is_peer_closed = true;
            state.is_reset_due |= received != state.outbound.total_sent();
        }
        state.is_reset_due |= bits & wire::SIGNAL_RESET != 0;
        state.check_reset();
    }

    fn eof(&mut self, _: &ChannelRef<Self>) {
        let mut state = self.0.lock();
        state.has_eof |= state.phase == Phase::Open;
        state.check_reset();
        state.wake(Wake::All);
    }

    fn disconnected(&mut self, channel: &ChannelRef<Self>, error: Error) {
        let mut state = self.0.lock();
        if state.phase == Phase::Connecting {
            drop(state);
            return self.0.handle_dial_failure(error, channel.refusal());
        }
        let is_orderly = state.has_eof && matches!(error, ESHUTDOWN | ECONNRESET);
        if is_orderly && !state.is_reset_due && state.outbound.unsent() == 0 {
            // As in TCP, the program learns that the peer has gone only when it sends again.
            state.is_peer_closed = true;
            state.outbound.discard();
            state.channel = None;
            state.wake(Wake::Ioctls);
        } else if error == ETIMEDOUT {
            state.lose_peer(error);
        } else {
            state.reset_by_peer();
        }
    }
}
