// SPDX-License-Identifier: GPL-2.0

//! The traits that a client implements. `struct ferry_channel_ops` in `include/rdma/ferry.h`
//! documents each callback.

use super::{Buffer, Channel};
use crate::{
    msg::info::PeerInfo,
    proto::msg::{
        channel::{IncomingMessage, OpResult},
        Outcome,
    },
};
use kernel::{prelude::*, sync::ArcBorrow};

/// The client's callbacks for one channel, which are called one at a time. They may sleep, except
/// for an atomic channel's callbacks for traffic, which run with softirqs off.
pub(crate) trait ChannelHandler: Send {
    /// Decides whether to accept a channel that a peer opens. No callback follows an error.
    fn accept(&mut self, _channel: ArcBorrow<'_, Channel>, _peer: &PeerInfo) -> Result {
        Ok(())
    }

    fn connected(&mut self, _channel: ArcBorrow<'_, Channel>) {}

    /// Supplies a buffer for a message's bulk data. `EAGAIN` stalls the channel. `None` means that
    /// the client takes no bulk data.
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

    /// The operation with this [`Op::token`](super::Op::token) has ended.
    fn done(&mut self, _channel: ArcBorrow<'_, Channel>, _token: usize, _result: &OpResult) {}

    fn writable(&mut self, _channel: ArcBorrow<'_, Channel>) {}

    fn signal(&mut self, _channel: ArcBorrow<'_, Channel>, _bits: u64) {}

    /// The peer sends no more messages, and `receive` has taken the last.
    fn eof(&mut self, _channel: ArcBorrow<'_, Channel>) {}

    /// The channel has ended. The client still has to close it.
    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, error: Error);

    fn closed(&mut self, _channel: ArcBorrow<'_, Channel>) {}
}

/// The client's side of a listener.
pub(crate) trait HandlerFactory: Send + Sync {
    /// Makes the handler for a channel that a peer opens. The session worker calls this, and it may
    /// sleep.
    fn new_handler(&self) -> Result<KBox<dyn ChannelHandler>>;
}
