// SPDX-License-Identifier: GPL-2.0

//! The service that answers `ferry bench`.

use crate::{
    msg::{Buffer, Channel, ChannelHandler, HandlerFactory, IncomingMessage},
    rdma::Scratch,
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// A message that starts with this byte is sent back.
pub(super) const ECHO_MARK: u8 = 1;

/// The serving end of a channel to `ferry.bench`. It discards all but the marked messages.
///
/// The bulk data of all such channels goes to the same scratch memory, which is never read.
#[derive(Clone)]
pub(in crate::diag) struct BenchSink(pub(in crate::diag) Arc<Scratch>);

impl HandlerFactory for BenchSink {
    fn new_handler(&self) -> Result<KBox<dyn ChannelHandler>> {
        Ok(KBox::new(self.clone(), GFP_KERNEL)?)
    }
}

impl ChannelHandler for BenchSink {
    fn get_buffer(
        &mut self,
        _: ArcBorrow<'_, Channel>,
        message: &IncomingMessage,
        _: &[u8],
    ) -> Option<Result<Buffer>> {
        if message.bulk_len > Scratch::LEN {
            return None;
        }
        let memory = self.0.memory(message.bulk_len);
        let cookie = Default::default();
        Some(memory.map(|memory| Buffer { memory, cookie }))
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        _: &IncomingMessage,
        data: &[u8],
        _: Option<&Buffer>,
    ) -> Result {
        match data {
            [ECHO_MARK, ..] => channel.send(data),
            _ => Ok(()),
        }
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, _: Error) {
        channel.close();
    }
}
