// SPDX-License-Identifier: GPL-2.0

//! A channel's callbacks.

use crate::{
    bindings::{self, ferry_channel, ferry_channel_ops, ferry_msg, ferry_op, ferry_outcome},
    Buffer, ChannelRef, Operation, Outcome,
};
use core::{marker::PhantomData, slice};
use kernel::{error::from_result, prelude::*, sync::Arc};

/// Names a request, for its reply.
#[derive(Clone, Copy)]
pub struct RequestId {
    pub(crate) id: u64,
    /// The most bulk bytes that the reply may carry.
    pub reply_room: usize,
}

/// A message or request that has arrived.
pub struct Message<'a> {
    /// The inline part.
    pub data: &'a [u8],
    /// The length of the bulk data.
    pub bulk_len: usize,
    /// `None` for a message, which expects no reply.
    pub request: Option<RequestId>,
}

impl Message<'_> {
    /// # Safety
    ///
    /// `raw` must be the argument of `recv` or `get_buffer`, and the result must not outlive that.
    unsafe fn from_raw(raw: *const ferry_msg) -> Self {
        // SAFETY: Ferry keeps the structure and its data valid until the callback returns.
        let (raw, data) = unsafe {
            match (*raw).len {
                0 => (&*raw, &[][..]),
                len => (
                    &*raw,
                    slice::from_raw_parts((*raw).data.cast(), len as usize),
                ),
            }
        };
        Self {
            data,
            bulk_len: raw.bulk.len as usize,
            request: (raw.request != 0).then_some(RequestId {
                id: raw.request,
                reply_room: raw.reply_room as usize,
            }),
        }
    }
}

/// What a client does with a channel's events; `struct ferry_channel_ops` has the details.
///
/// The callbacks run one at a time, and may sleep unless the channel has
/// [`Flags::ATOMIC`](crate::Flags::ATOMIC). The handler is dropped after the channel has closed, in
/// process context.
#[vtable]
pub trait Handler: Send + Sized + 'static {
    /// The client's own part of each [`Operation`].
    type OperationTag: Send;
    /// The client's own part of each [`Buffer`].
    type BufferTag: Send;

    /// The channel can send.
    fn connected(&mut self, _channel: &ChannelRef<Self>) {}

    /// A message or request without bulk data has arrived. `EAGAIN` stalls the channel until it is
    /// resumed or becomes writable, and any other error disconnects it.
    fn recv(&mut self, _channel: &ChannelRef<Self>, _message: &Message<'_>) -> Result {
        Err(EOPNOTSUPP)
    }

    /// Gives a buffer with a capacity for `message.bulk_len` bytes, whose contents are discarded.
    /// Errors are as for [`Self::recv`].
    fn get_buffer(
        &mut self,
        _channel: &ChannelRef<Self>,
        _message: &Message<'_>,
    ) -> Result<KBox<Buffer<Self::BufferTag>>> {
        Err(EMSGSIZE)
    }

    /// A message or request has arrived, and `buffer` holds its bulk data.
    fn recv_bulk(
        &mut self,
        _channel: &ChannelRef<Self>,
        _message: &Message<'_>,
        _buffer: KBox<Buffer<Self::BufferTag>>,
    ) {
    }

    /// Returns a buffer whose message will not be delivered.
    fn put_buffer(&mut self, _buffer: KBox<Buffer<Self::BufferTag>>) {}

    /// The oldest `count` unreported messages of [`ChannelRef::send`] have had `outcome`.
    fn sent(&mut self, _channel: &ChannelRef<Self>, _count: u32, _outcome: Outcome) {}

    /// An operation has completed.
    fn done(
        &mut self,
        _channel: &ChannelRef<Self>,
        _operation: KBox<Operation<Self::OperationTag>>,
    ) {
    }

    /// A call that failed with `EAGAIN` is worth retrying.
    fn writable(&mut self, _channel: &ChannelRef<Self>) {}

    /// The peer has raised `bits`.
    fn signal(&mut self, _channel: &ChannelRef<Self>, _bits: u64) {}

    /// The peer will send no more messages.
    fn eof(&mut self, _channel: &ChannelRef<Self>) {}

    /// The channel could not be opened, or has ended. Its owner still has to close or drop it.
    fn disconnected(&mut self, _channel: &ChannelRef<Self>, _error: Error) {}
}

/// The C callbacks for a handler of type `H`.
///
/// Only Ferry may call them, for a channel whose context is a `ChannelRef<H>` from `Arc::into_raw`.
pub(crate) struct Callbacks<H>(PhantomData<H>);

/// Defines the callbacks that only pass their arguments on, to `$handler` with `$channel`.
macro_rules! callbacks {
    (
        |$handler:ident, $channel:ident|
        $(fn $name:ident($($arg:ident: $type:ty),*) $body:block)*
    ) => {$(
        /// # Safety
        ///
        /// See [`Callbacks`].
        unsafe extern "C" fn $name(
            raw: *mut ferry_channel,
            context: *mut c_void
            $(, $arg: $type)*
        ) {
            let call = |$handler: &mut H, $channel: &ChannelRef<H>| $body;
            // SAFETY: Ferry passes the channel's context, and this callback is not `closed`.
            unsafe { Self::enter(raw, context, call) }
        }
    )*};
}

impl<H: Handler> Callbacks<H> {
    /// A `sent` or `get_buffer` callback has a cost, so only a handler that wants one gets it.
    pub(crate) const OPS: ferry_channel_ops = ferry_channel_ops {
        size: size_of::<ferry_channel_ops>(),
        connected: Some(Self::connected),
        recv: Some(Self::recv),
        get_buffer: if H::HAS_GET_BUFFER {
            Some(Self::get_buffer)
        } else {
            None
        },
        put_buffer: Some(Self::put_buffer),
        sent: if H::HAS_SENT { Some(Self::sent) } else { None },
        writable: Some(Self::writable),
        signal: Some(Self::signal),
        disconnected: Some(Self::disconnected),
        closed: Some(Self::closed),
        eof: Some(Self::eof),
    };

    /// # Safety
    ///
    /// The caller must be a callback other than `closed`, of the channel with this `context`.
    unsafe fn enter<R: Default>(
        raw: *mut ferry_channel,
        context: *mut c_void,
        f: impl FnOnce(&mut H, &ChannelRef<H>) -> R,
    ) -> R {
        // SAFETY: Ferry's reference keeps the context alive until `closed`.
        let channel = unsafe { &*context.cast::<ChannelRef<H>>() };
        channel.set_raw(raw);
        // SAFETY: Only callbacks touch the handler, and they run one at a time.
        let handler = unsafe { &mut *channel.handler.get() };
        handler
            .as_mut()
            .map_or_else(R::default, |handler| f(handler, channel))
    }

    callbacks! {
        |handler, channel|

        fn connected() {
            handler.connected(channel);
        }

        fn sent(count: u32, outcome: ferry_outcome) {
            handler.sent(channel, count, Outcome::from_raw(outcome));
        }

        fn writable() {
            handler.writable(channel);
        }

        fn signal(bits: u64) {
            handler.signal(channel, bits);
        }

        fn eof() {
            handler.eof(channel);
        }
    }

    /// # Safety
    ///
    /// See [`Callbacks`].
    unsafe extern "C" fn recv(
        raw: *mut ferry_channel,
        context: *mut c_void,
        msg: *const ferry_msg,
    ) -> c_int {
        // SAFETY: `msg` is the argument of `recv`. If the message has bulk data, Ferry has filled
        // the buffer that `get_buffer` lent. The result is then 0, which takes that buffer back.
        let (message, buffer) = unsafe {
            let message = Message::from_raw(msg);
            let len = message.bulk_len;
            (
                message,
                (len != 0).then(|| Buffer::take_back((*msg).bulk_context, len)),
            )
        };
        let deliver = |handler: &mut H, channel: &ChannelRef<H>| match buffer {
            Some(buffer) => {
                handler.recv_bulk(channel, &message, buffer);
                0
            }
            None => from_result(|| handler.recv(channel, &message).map(|()| 0)),
        };
        // SAFETY: Ferry passes the channel's context, and this callback is not `closed`.
        unsafe { Self::enter(raw, context, deliver) }
    }

    /// # Safety
    ///
    /// See [`Callbacks`].
    unsafe extern "C" fn get_buffer(
        raw: *mut ferry_channel,
        context: *mut c_void,
        msg: *mut ferry_msg,
    ) -> c_int {
        // SAFETY: `msg` is the argument of `get_buffer`.
        let message = unsafe { Message::from_raw(msg) };
        let ask = |handler: &mut H, channel: &ChannelRef<H>| {
            let buffer = handler.get_buffer(channel, &message);
            Some(buffer.and_then(|buffer| {
                if buffer.bytes.capacity() < message.bulk_len {
                    handler.put_buffer(buffer);
                    return Err(EINVAL);
                }
                Ok(buffer)
            }))
        };
        from_result(|| {
            // SAFETY: Ferry passes the channel's context, and this callback is not `closed`.
            let buffer = unsafe { Self::enter(raw, context, ask) }.ok_or(EPIPE)??;
            // SAFETY: The callback may set these members, and the buffer is large enough.
            unsafe {
                ((*msg).bulk_vec, (*msg).bulk_context) = Buffer::lend(buffer, message.bulk_len)
            };
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// See [`Callbacks`].
    unsafe extern "C" fn put_buffer(
        raw: *mut ferry_channel,
        context: *mut c_void,
        msg: *const ferry_msg,
    ) {
        // SAFETY: Ferry has finished with the buffer that `get_buffer` lent. It passes the
        // channel's context, and this callback is not `closed`.
        unsafe {
            let buffer = Buffer::take_back((*msg).bulk_context, 0);
            Self::enter(raw, context, |handler, _| handler.put_buffer(buffer));
        }
    }

    /// # Safety
    ///
    /// See [`Callbacks`].
    unsafe extern "C" fn disconnected(raw: *mut ferry_channel, context: *mut c_void, error: c_int) {
        let report = |handler: &mut H, channel: &ChannelRef<H>| {
            handler.disconnected(channel, Error::from_errno(error));
            channel.closes_itself
        };
        // SAFETY: Ferry passes the channel's context, and this callback is not `closed`. The handle
        // is valid during the callback, and a channel that closes itself has no other owner.
        unsafe {
            if Self::enter(raw, context, report) {
                bindings::ferry_close(raw);
            }
        }
    }

    /// # Safety
    ///
    /// Only Ferry may call this, for an operation from [`Operation::lend`] on a channel of `H`.
    pub(crate) unsafe extern "C" fn done(raw: *mut ferry_channel, op: *mut ferry_op) {
        // SAFETY: Ferry has finished with the operation, whose context is the channel's. A
        // completion is one of the channel's callbacks.
        unsafe {
            let context = (*op).context;
            let operation = Operation::complete(op);
            Self::enter(raw, context, |handler, channel| {
                handler.done(channel, operation)
            });
        }
    }

    /// # Safety
    ///
    /// See [`Callbacks`].
    unsafe extern "C" fn closed(_: *mut ferry_channel, context: *mut c_void) {
        // SAFETY: This is the last callback, so it takes Ferry's reference back.
        let channel = unsafe { Arc::from_raw(context.cast::<ChannelRef<H>>()) };
        *channel.is_closed.lock() = true;
        // SAFETY: Only callbacks touch the handler, and they run one at a time.
        drop(unsafe { (*channel.handler.get()).take() });
    }
}
