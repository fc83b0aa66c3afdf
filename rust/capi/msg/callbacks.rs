// SPDX-License-Identifier: GPL-2.0

//! A C client's callbacks, as a [`ChannelHandler`].

use super::memory::{client_memory, effective_vec};
use crate::{
    bindings::{
        self, ferry_channel, ferry_channel_ops, ferry_msg, ferry_op, ferry_peer_info, ferry_vec,
    },
    capi::{args::read_sized, dest},
    msg::{
        Buffer, Channel, ChannelHandler, HandlerFactory, IncomingMessage, OpResult, Outcome,
        PeerInfo,
    },
    path::Dest,
    proto::msg::hello::Identity,
    rdma::ClientMemory,
};
use core::ptr;
use kernel::{prelude::*, sync::ArcBorrow};

type AcceptFn =
    unsafe extern "C" fn(*mut ferry_channel, *mut *mut c_void, *const ferry_peer_info) -> c_int;

/// # Invariants
///
/// The functions can be called as the header describes, with `context`.
pub(super) struct ClientOps {
    ops: ferry_channel_ops,
    context: *mut c_void,
    accept: Option<AcceptFn>,
}

// SAFETY: The header tells clients that callbacks come from any thread.
unsafe impl Send for ClientOps {}
// SAFETY: A shared one is only copied.
unsafe impl Sync for ClientOps {}

/// Calls an optional callback that takes the channel, the context and perhaps more.
macro_rules! call {
    ($self:ident.$callback:ident($channel:expr $(, $argument:expr)*)) => {
        $self.ops.$callback.map(|callback| {
            // SAFETY: By the invariant. The channel and the arguments outlive the call.
            unsafe { callback(handle($channel), $self.context $(, $argument)*) }
        })
    };
}

fn handle(channel: ArcBorrow<'_, Channel>) -> *mut ferry_channel {
    ptr::from_ref::<Channel>(&channel).cast_mut().cast()
}

/// A callback's answer. All errors but a stall mean the same.
fn answer(status: c_int) -> Result {
    match status {
        0 => Ok(()),
        _ if status == EAGAIN.to_errno() => Err(EAGAIN),
        _ => Err(ECONNABORTED),
    }
}

fn outcome_code(outcome: Outcome) -> bindings::ferry_outcome {
    match outcome {
        Outcome::Delivered => bindings::FERRY_DELIVERED,
        Outcome::NotDelivered => bindings::FERRY_NOT_DELIVERED,
        Outcome::Unknown => bindings::FERRY_UNKNOWN,
    }
}

pub(super) fn peer_info(identity: Identity, addr: &Dest, has_key: bool) -> ferry_peer_info {
    ferry_peer_info {
        size: size_of::<ferry_peer_info>(),
        node_id: identity.node,
        incarnation: identity.incarnation,
        addr: dest::to_c(addr, ptr::null()),
        flags: u64::from(has_key) * u64::from(bindings::FERRY_PEER_KEY_PROVED),
    }
}

impl ClientOps {
    /// # Safety
    ///
    /// `ops` must be null or a valid table. Its functions and `accept` must take `context`, and
    /// stay for as long as the result or a handler made from it is called.
    pub(super) unsafe fn new(
        ops: *const ferry_channel_ops,
        context: *mut c_void,
        accept: Option<AcceptFn>,
    ) -> Result<Self> {
        // SAFETY: By the contract.
        let ops = unsafe { read_sized(ops) }?;
        let unpaired = ops.get_buffer.is_some() && ops.put_buffer.is_none();
        if ops.disconnected.is_none() || unpaired {
            return Err(EINVAL);
        }
        // INVARIANT: By the contract.
        Ok(Self {
            ops,
            context,
            accept,
        })
    }

    pub(super) fn has_sent_callback(&self) -> bool {
        self.ops.sent.is_some()
    }

    pub(super) fn takes_bulk(&self) -> bool {
        self.ops.get_buffer.is_some()
    }
}

/// What `get_buffer` has set, for [`message`] to restore.
fn cookie(vec: &ferry_vec, context: *mut c_void) -> [u64; 4] {
    let join = |high: u32, low: u32| (u64::from(high) << 32) | u64::from(low);
    [
        vec.entries as u64,
        context as u64,
        join(vec.type_, vec.nents),
        join(vec.offset, vec.len),
    ]
}

fn message(message: &IncomingMessage, data: &[u8], buffer: Option<&Buffer>) -> ferry_msg {
    let mut msg = ferry_msg {
        size: size_of::<ferry_msg>(),
        data: data.as_ptr().cast(),
        len: message.len as u32,
        reply_room: message.reply_room,
        request: message.request,
        ..Default::default()
    };
    msg.bulk.len = message.bulk_len;
    if let Some([entries, context, list, range]) = buffer.map(|it| it.cookie) {
        msg.bulk_context = context as *mut c_void;
        match (list >> 32) as u32 {
            bindings::FERRY_VEC_NONE => {
                (msg.bulk.sgl, msg.bulk.nents) =
                    (entries as *mut bindings::scatterlist, list as u32)
            }
            type_ => {
                msg.bulk_vec = ferry_vec {
                    entries: entries as *const c_void,
                    type_,
                    nents: list as u32,
                    offset: (range >> 32) as u32,
                    len: range as u32,
                }
            }
        }
    }
    msg
}

impl HandlerFactory for ClientOps {
    fn new_handler(&self) -> Result<KBox<dyn ChannelHandler>> {
        // INVARIANT: It is a copy.
        let copy = Self {
            ops: ferry_channel_ops { ..self.ops },
            ..*self
        };
        Ok(KBox::new(copy, GFP_KERNEL)?)
    }
}

impl ChannelHandler for ClientOps {
    fn accept(&mut self, channel: ArcBorrow<'_, Channel>, peer: &PeerInfo) -> Result {
        self.accept.map_or(Ok(()), |accept| {
            let info = peer_info(peer.identity, &peer.addr, peer.has_key);
            // SAFETY: By the invariant. The arguments outlive the call.
            answer(unsafe { accept(handle(channel), &mut self.context, &info) })
        })
    }

    fn connected(&mut self, channel: ArcBorrow<'_, Channel>) {
        call!(self.connected(channel));
    }

    fn get_buffer(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        incoming: &IncomingMessage,
        data: &[u8],
    ) -> Option<Result<Buffer>> {
        let mut msg = message(incoming, data, None);
        let status = call!(self.get_buffer(channel, &raw mut msg))?;
        Some(answer(status).map(|()| {
            msg.bulk.len = incoming.bulk_len;
            let vec = effective_vec(&msg.bulk, &msg.bulk_vec);
            // SAFETY: The client lends the list until `recv` takes the message or `put_buffer` is
            // called, and the channel does neither while a device has it.
            let memory = unsafe { client_memory(&vec, vec.len.min(incoming.bulk_len)) };
            Buffer {
                // Too little memory ends the channel, and is given back.
                memory: memory.unwrap_or(ClientMemory::EMPTY),
                cookie: cookie(&vec, msg.bulk_context),
            }
        }))
    }

    fn put_buffer(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        incoming: &IncomingMessage,
        buffer: &Buffer,
    ) {
        let msg = ferry_msg {
            data: ptr::null(),
            ..message(incoming, &[], Some(buffer))
        };
        call!(self.put_buffer(channel, &raw const msg));
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        incoming: &IncomingMessage,
        data: &[u8],
        buffer: Option<&Buffer>,
    ) -> Result {
        let msg = message(incoming, data, buffer);
        answer(call!(self.recv(channel, &raw const msg)).ok_or(EINVAL)?)
    }

    fn sent(&mut self, channel: ArcBorrow<'_, Channel>, count: u32, outcome: Outcome) {
        let outcome = outcome_code(outcome);
        call!(self.sent(channel, count, outcome));
    }

    fn done(&mut self, channel: ArcBorrow<'_, Channel>, token: usize, result: &OpResult) {
        let op = token as *mut ferry_op;
        // SAFETY: A C client's tokens are the addresses of its operations, each of which is Ferry's
        // until its callback is called, and is reported once.
        unsafe {
            (*op).status = result
                .status
                .map_or_else(|why| Error::from(why).to_errno(), |()| 0);
            (*op).outcome = outcome_code(result.outcome);
            (*op).reply_len = result.reply_len;
            (*op).reply_bulk_len = result.reply_bulk_len;
            if let Some(done) = (*op).done {
                done(handle(channel), op);
            }
        }
    }

    fn writable(&mut self, channel: ArcBorrow<'_, Channel>) {
        call!(self.writable(channel));
    }

    fn signal(&mut self, channel: ArcBorrow<'_, Channel>, bits: u64) {
        call!(self.signal(channel, bits));
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, error: Error) {
        let errno = error.to_errno();
        call!(self.disconnected(channel, errno));
    }

    fn closed(&mut self, channel: ArcBorrow<'_, Channel>) {
        call!(self.closed(channel));
    }
}
