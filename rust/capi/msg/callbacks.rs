// SPDX-License-Identifier: GPL-2.0

//! A C client's callbacks, as a [`ChannelHandler`].

use super::memory::{client_memory, effective_vec};
use crate::{
    bindings::{
        self, ferry_channel, ferry_channel_ops, ferry_msg, ferry_op, ferry_peer_info, ferry_vec,
    },
    capi::{args::read_grown, dest, status},
    msg::{
        Buffer, Channel, ChannelHandler, HandlerFactory, IncomingMessage, OpResult, Outcome,
        PeerInfo,
    },
    path::Dest,
    proto::msg::hello::Identity,
    rdma::ClientMemory,
};
use core::{mem::offset_of, ptr};
use kernel::{prelude::*, sync::ArcBorrow};

type AcceptFn =
    unsafe extern "C" fn(*mut ferry_channel, *mut *mut c_void, *const ferry_peer_info) -> c_int;

/// A copy of a client's callbacks, with their context. A listener has one, which it copies for each
/// channel that it accepts. A channel calls its own copy one callback at a time.
///
/// # Invariants
///
/// Whenever a method of [`ChannelHandler`] is called, the functions in `ops` and `accept` can be
/// called with `context`, as the header describes.
pub(super) struct ClientOps {
    pub(super) ops: ferry_channel_ops,
    context: *mut c_void,
    accept: Option<AcceptFn>,
}

// SAFETY: The module never dereferences `context`, and only passes it to the callbacks, which the
// header does not tie to a thread.
unsafe impl Send for ClientOps {}
// SAFETY: The methods that take `&self` only read the fields. Making a callback takes `&mut self`.
unsafe impl Sync for ClientOps {}

/// Calls a callback with the channel, the context and any further arguments. Gives `None` if the
/// client has no such callback.
macro_rules! call {
    ($self:ident.$callback:ident($channel:expr $(, $argument:expr)*)) => {
        $self.ops.$callback.map(|callback| {
            // SAFETY: The invariant of `ClientOps` allows calling the callback with `context`.
            // The channel is borrowed, and any pointer argument is to a local of the caller.
            unsafe { callback(handle($channel), $self.context $(, $argument)*) }
        })
    };
}

fn handle(channel: ArcBorrow<'_, Channel>) -> *mut ferry_channel {
    ptr::from_ref::<Channel>(&channel).cast_mut().cast()
}

/// Converts a callback's return value. `EAGAIN` stalls the channel, and all other errors are alike.
fn callback_result(status: c_int) -> Result {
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
    /// `ops` must be null or a sized structure. Its functions and `accept` must be callable with
    /// `context` for as long as the result, or a handler made from it, is called.
    pub(super) unsafe fn new(
        ops: *const ferry_channel_ops,
        context: *mut c_void,
        accept: Option<AcceptFn>,
    ) -> Result<Self> {
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let ops = unsafe { read_grown(ops, offset_of!(ferry_channel_ops, eof)) }?;
        let lacks_put_buffer = ops.get_buffer.is_some() && ops.put_buffer.is_none();
        if ops.disconnected.is_none() || lacks_put_buffer {
            return Err(EINVAL);
        }
        // INVARIANT: The caller keeps the functions callable for as long as the result is called.
        Ok(Self {
            ops,
            context,
            accept,
        })
    }
}

/// Packs what the client has set in `get_buffer`, so that [`message_for_c`] can restore it.
fn cookie(vec: &ferry_vec, context: *mut c_void) -> [u64; 4] {
    let join = |high: u32, low: u32| (u64::from(high) << 32) | u64::from(low);
    [
        vec.entries as u64,
        context as u64,
        join(vec.type_, vec.nents),
        join(vec.offset, vec.len),
    ]
}

/// Builds a `ferry_msg`. With a `buffer`, the bulk members are as `get_buffer` set them.
fn message_for_c(message: &IncomingMessage, data: &[u8], buffer: Option<&Buffer>) -> ferry_msg {
    let mut msg = ferry_msg {
        size: size_of::<ferry_msg>(),
        data: data.as_ptr().cast(),
        len: message.len as u32,
        reply_room: message.reply_room,
        request: message.request,
        ..Default::default()
    };
    msg.bulk.len = message.bulk_len;
    if let Some([entries, context, list, range]) = buffer.map(|buffer| buffer.cookie) {
        msg.bulk_context = context as *mut c_void;
        match (list >> 32) as u32 {
            bindings::FERRY_VEC_NONE => {
                msg.bulk.sgl = entries as *mut bindings::scatterlist;
                msg.bulk.nents = list as u32;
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
        // INVARIANT: The caller of `ClientOps::new` keeps the functions callable for copies too.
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
            // SAFETY: By the type invariant, `accept` can be called with `context`. The channel is
            // borrowed, and the other two pointers are valid during the call.
            callback_result(unsafe { accept(handle(channel), &mut self.context, &info) })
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
        let mut msg = message_for_c(incoming, data, None);
        let status = call!(self.get_buffer(channel, &raw mut msg))?;
        Some(callback_result(status).map(|()| {
            // The length is Ferry's to set, but the callback could have changed it.
            msg.bulk.len = incoming.bulk_len;
            let vec = effective_vec(&msg.bulk, &msg.bulk_vec);
            // SAFETY: The header makes the client lend a list of the stated type until `recv`
            // accepts the message or `put_buffer` is called. The protocol does neither while it
            // still uses the memory; see `ClientMemory`.
            let memory = unsafe { client_memory(&vec, vec.len.min(incoming.bulk_len)) };
            Buffer {
                // An invalid buffer counts as too short. The protocol then ends the channel, and
                // returns the buffer by `put_buffer`.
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
        let mut msg = message_for_c(incoming, &[], Some(buffer));
        msg.data = ptr::null();
        call!(self.put_buffer(channel, &raw const msg));
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        incoming: &IncomingMessage,
        data: &[u8],
        buffer: Option<&Buffer>,
    ) -> Result {
        let msg = message_for_c(incoming, data, buffer);
        callback_result(call!(self.recv(channel, &raw const msg)).ok_or(EINVAL)?)
    }

    fn sent(&mut self, channel: ArcBorrow<'_, Channel>, count: u32, outcome: Outcome) {
        let outcome = outcome_code(outcome);
        call!(self.sent(channel, count, outcome));
    }

    fn done(&mut self, channel: ArcBorrow<'_, Channel>, token: usize, result: &OpResult) {
        let op = token as *mut ferry_op;
        let status = status(|| Ok(result.status?));
        // SAFETY: `submit` makes each token from the address of a `ferry_op`, which is Ferry's
        // until its `done` is called. Each operation is reported once, and even the oldest
        // `ferry_op` has these members. The channel is borrowed for the call.
        unsafe {
            (*op).status = status;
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

    fn eof(&mut self, channel: ArcBorrow<'_, Channel>) {
        call!(self.eof(channel));
    }

    fn disconnected(&mut self, channel: ArcBorrow<'_, Channel>, error: Error) {
        let errno = error.to_errno();
        call!(self.disconnected(channel, errno));
    }

    fn closed(&mut self, channel: ArcBorrow<'_, Channel>) {
        call!(self.closed(channel));
    }
}
