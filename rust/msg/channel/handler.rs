// SPDX-License-Identifier: GPL-2.0

//! A channel's callbacks. `struct ferry_channel_ops` says what each one means.

use super::{Buffer, Channel};
use crate::{
    msg::info::PeerInfo,
    proto::msg::{
        channel::{IncomingMessage, OpResult},
        Outcome,
    },
};
use kernel::{prelude::*, sync::ArcBorrow};

/// The client's side of one channel. Its methods are called one at a time. They may sleep, but for
/// those of an atomic channel's traffic.
pub(crate) trait ChannelHandler: Send {
    /// A peer wants the channel. After an error nothing else is called.
    fn accept(&mut self, _channel: ArcBorrow<'_, Channel>, _peer: &PeerInfo) -> Result {
        Ok(())
    }

    fn connected(&mut self, _channel: ArcBorrow<'_, Channel>) {}

    /// Gives room for bulk data. `EAGAIN` stalls the channel; `None` says that it takes none.
    fn get_buffer(
        &mut self,
        _channel: ArcBorrow<'_, Channel>,
        _message: &IncomingMessage,
        _data: &[u8],
    ) -> Option<Result<Buffer>> {
        None
    }

    fn put_buffer(&mut self, _: ArcBorrow<'_, Channel>, _: &IncomingMessage, _: &Buffer) {}

    /// Takes a message. `EAGAIN` stalls the channel, and any other error ends it.
    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        message: &IncomingMessage,
        data: &[u8],
        buffer: Option<&Buffer>,
    ) -> Result;

    fn sent(&mut self, _channel: ArcBorrow<'_, Channel>, _count: u32, _outcome: Outcome) {}

    /// The operation with this [`Op::token`](super::Op::token) is over.
    fn done(&mut self, _channel: ArcBorrow<'_, Channel>, _token: usize, _result: &OpResult) {}

    fn writable(&mut self, _channel: ArcBorrow<'_, Channel>) {}

    fn signal(&mut self, _channel: ArcBorrow<'_, Channel>, _bits: u64) {}

    /// The channel has ended, and must still be closed.
    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, error: Error);

    fn closed(&mut self, _channel: ArcBorrow<'_, Channel>) {}
}

/// The client's side of a service.
pub(crate) trait HandlerFactory: Send + Sync {
    /// Makes the handler of a channel that a peer asks for.
    fn new_handler(&self) -> Result<KBox<dyn ChannelHandler>>;
}
