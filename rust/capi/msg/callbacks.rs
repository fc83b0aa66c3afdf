// SPDX-License-Identifier: GPL-2.0

//! A C client's callbacks, as a [`Handler`].

use crate::{
    bindings::{self, ferry_channel, ferry_channel_ops, ferry_msg, ferry_op, ferry_peer_info},
    capi::{args::read_sized, dest},
    msg::{Acceptor, Channel, Completion, Handler, Incoming, Outcome, Peer},
    path::Dest,
    proto::msg::hello::Identity,
    rdma::ClientMemory,
};
use core::ptr;
use kernel::{prelude::*, sync::ArcBorrow};

type Accept =
    unsafe extern "C" fn(*mut ferry_channel, *mut *mut c_void, *const ferry_peer_info) -> c_int;

/// # Invariants
///
/// The functions can be called as the header describes, with `context`.
pub(super) struct Callbacks {
    ops: ferry_channel_ops,
    context: *mut c_void,
    accept: Option<Accept>,
    /// The next message, once `get_buffer` has given it memory.
    buffered: Option<ferry_msg>,
}

// SAFETY: The header tells clients that callbacks come from any thread.
unsafe impl Send for Callbacks {}
// SAFETY: A shared one is only copied.
unsafe impl Sync for Callbacks {}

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

impl Callbacks {
    /// # Safety
    ///
    /// `ops` must be null or a valid table. Its functions and `accept` must take `context`, and
    /// stay for as long as the result or a handler made from it is called.
    pub(super) unsafe fn new(
        ops: *const ferry_channel_ops,
        context: *mut c_void,
        accept: Option<Accept>,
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
            buffered: None,
        })
    }

    pub(super) fn counts_sent(&self) -> bool {
        self.ops.sent.is_some()
    }

    fn message(&self, message: &Incoming, data: &[u8]) -> ferry_msg {
        let (sgl, nents, bulk_context) = match &self.buffered {
            Some(given) => (given.bulk.sgl, given.bulk.nents, given.bulk_context),
            None => (ptr::null_mut(), 0, ptr::null_mut()),
        };
        let len = message.bulk_len;
        ferry_msg {
            size: size_of::<ferry_msg>(),
            data: data.as_ptr().cast(),
            len: data.len() as u32,
            reply_room: message.reply_room,
            request: message.request,
            bulk: bindings::ferry_sg { sgl, nents, len },
            bulk_context,
        }
    }
}

impl Acceptor for Callbacks {
    fn handler(&self) -> Result<KBox<dyn Handler>> {
        // INVARIANT: It is a copy.
        let copy = Self {
            ops: ferry_channel_ops { ..self.ops },
            buffered: None,
            ..*self
        };
        Ok(KBox::new(copy, GFP_KERNEL)?)
    }
}

impl Handler for Callbacks {
    fn accept(&mut self, channel: ArcBorrow<'_, Channel>, peer: &Peer) -> Result {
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
        message: &Incoming,
        data: &[u8],
    ) -> Option<Result<ClientMemory>> {
        let mut msg = self.message(message, data);
        let status = call!(self.get_buffer(channel, &raw mut msg))?;
        Some(answer(status).map(|()| {
            // SAFETY: The client lends the list until `recv` takes the message or `put_buffer` is
            // called, and the channel does neither while a device has it.
            let memory =
                unsafe { ClientMemory::new(msg.bulk.sgl, msg.bulk.nents, message.bulk_len) };
            (msg.data, msg.bulk.len) = (ptr::null(), message.bulk_len);
            self.buffered = Some(msg);
            // Too little memory ends the channel, and is given back.
            memory.unwrap_or(ClientMemory::EMPTY)
        }))
    }

    fn put_buffer(&mut self, channel: ArcBorrow<'_, Channel>) {
        if let Some(msg) = self.buffered.take() {
            call!(self.put_buffer(channel, &raw const msg));
        }
    }

    fn receive(
        &mut self,
        channel: ArcBorrow<'_, Channel>,
        message: &Incoming,
        data: &[u8],
    ) -> Result {
        let msg = self.message(message, data);
        answer(call!(self.recv(channel, &raw const msg)).ok_or(EINVAL)?)?;
        self.buffered = None;
        Ok(())
    }

    fn sent(&mut self, channel: ArcBorrow<'_, Channel>, count: u32, outcome: Outcome) {
        let outcome = outcome_code(outcome);
        call!(self.sent(channel, count, outcome));
    }

    fn done(&mut self, channel: ArcBorrow<'_, Channel>, token: usize, result: &Completion) {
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
