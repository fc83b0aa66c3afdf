// SPDX-License-Identifier: GPL-2.0

//! A channel: who owns it, and the calls on it that copy their data.

use crate::{
    bindings::{self, ferry_channel, sized},
    client::Gate,
    handler::Callbacks,
    Client, Dest, Handler, Peer, RequestId, Target,
};
use core::{
    cell::UnsafeCell,
    ops::{BitOr, Deref},
    ptr,
};
use kernel::{
    error::{from_err_ptr, to_result},
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc, Mutex,
    },
};

/// The `FERRY_CHANNEL_*` flags of one end of a channel.
#[derive(Clone, Copy, Default)]
pub struct Flags(pub(crate) u32);

impl Flags {
    /// Preallocate all that bulk data needs.
    pub const RESERVE: Self = Self(bindings::FERRY_CHANNEL_RESERVE);
    /// The [`Handler`]'s data-path callbacks do not sleep, and are called from the completion.
    pub const ATOMIC: Self = Self(bindings::FERRY_CHANNEL_ATOMIC);
    /// The buffers grow and shrink with the traffic.
    pub const ELASTIC: Self = Self(bindings::FERRY_CHANNEL_ELASTIC);
    /// The bulk data of several messages moves concurrently.
    pub const PIPELINE: Self = Self(bindings::FERRY_CHANNEL_PIPELINE);
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The options of one end of a channel, as in `ferry_connect_attr`. Zero selects a default.
#[derive(Clone, Copy, Default)]
pub struct Options {
    /// The bytes that may be sent and not yet delivered, each way.
    pub window: u32,
    /// The operations that this end may have outstanding.
    pub depth: u32,
    /// This end's flags.
    pub flags: Flags,
    /// The time allowed for connecting. A service ignores it.
    pub timeout_ms: u32,
    /// The CPU that the channel belongs to. A service ignores it.
    pub cpu: Option<u32>,
}

/// The calls on a channel that leave it open. Callbacks borrow one, and [`Channel`] dereferences to
/// one. This is also the context of the channel's C callbacks.
///
/// An atomic channel's callbacks get this type too, so a call that sleeps belongs on [`Channel`].
///
/// # Invariants
///
/// - The value is in an `Arc`, of which Ferry has a reference until the `closed` callback.
/// - Code outside this crate can borrow the value only from its `Channel`, or during a callback
///   other than `closed`. In both cases `raw` is set, and is valid while `gate` is open.
/// - Only callbacks touch `handler`, and Ferry makes them one at a time.
#[pin_data]
pub struct ChannelRef<H> {
    raw: Atomic<*mut c_void>,
    gate: Arc<Gate>,
    /// `None` after the last callback.
    pub(crate) handler: UnsafeCell<Option<H>>,
    /// The channel has no [`Channel`], and is closed when it is disconnected.
    pub(crate) closes_itself: bool,
    /// Set by the `closed` callback, so `raw` is valid for whoever holds the lock and finds false.
    #[pin]
    pub(crate) is_closed: Mutex<bool>,
}

// SAFETY: Threads take turns with the handler by the type invariant, which `Send` allows.
unsafe impl<H: Send> Sync for ChannelRef<H> {}

impl<H: Handler> ChannelRef<H> {
    pub(crate) fn new(gate: &Arc<Gate>, handler: H, closes_itself: bool) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            raw: Atomic::new(ptr::null_mut()),
            gate: gate.clone(),
            handler: UnsafeCell::new(Some(handler)),
            closes_itself,
            is_closed <- new_mutex!(false),
        });
        Arc::pin_init(init, GFP_KERNEL_ACCOUNT)
    }

    pub(crate) fn raw(&self) -> *mut ferry_channel {
        self.raw.load(Relaxed).cast()
    }

    /// The first callback may precede the return of `ferry_connect()`, so both set the handle.
    pub(crate) fn set_raw(&self, raw: *mut ferry_channel) {
        self.raw.store(raw.cast(), Relaxed);
    }

    /// Makes a call that does not sleep, with a valid handle, unless the client has gone.
    pub(crate) fn with_raw<R>(&self, f: impl FnOnce(*mut ferry_channel) -> R) -> Option<R> {
        self.gate.call(|| f(self.raw()))
    }

    /// [`Self::with_raw`] for a function that returns 0 or an error.
    pub(crate) fn try_with_raw(&self, f: impl FnOnce(*mut ferry_channel) -> c_int) -> Result {
        to_result(self.with_raw(f).ok_or(EPIPE)?)
    }

    /// Sends a message of up to [`INLINE_MAX`](crate::INLINE_MAX) bytes. After `EAGAIN`,
    /// [`Handler::writable`] is called. Any context.
    pub fn send(&self, data: &[u8]) -> Result {
        let start = data.as_ptr().cast();
        // SAFETY: The handle is valid, and the call copies the slice.
        self.try_with_raw(|raw| unsafe { bindings::ferry_send(raw, start, data.len()) })
    }

    /// Answers a request with a small reply. Fails as [`Self::send`] does. Any context.
    pub fn reply(&self, request: RequestId, data: &[u8]) -> Result {
        let (id, start) = (request.id, data.as_ptr().cast());
        // SAFETY: The handle is valid, and the call copies the slice.
        self.try_with_raw(|raw| unsafe { bindings::ferry_reply_copy(raw, id, start, data.len()) })
    }

    /// Sends no more messages. The peer gets [`Handler::eof`] after the last. Any context.
    pub fn shutdown(&self) -> Result {
        // SAFETY: The handle is valid.
        self.try_with_raw(|raw| unsafe { bindings::ferry_shutdown(raw) })
    }

    /// Raises signal bits at the other end, after every earlier write. Any context.
    pub fn signal(&self, bits: u64) -> Result {
        // SAFETY: The handle is valid.
        self.try_with_raw(|raw| unsafe { bindings::ferry_signal(raw, bits) })
    }

    /// Has the message that the handler stalled with `EAGAIN` offered again. Any context.
    pub fn resume(&self) {
        // SAFETY: The handle is valid.
        self.with_raw(|raw| unsafe { bindings::ferry_resume(raw) });
    }

    /// Replaces the lane on which the channel sends. Any context.
    pub fn reconnect(&self) {
        // SAFETY: The handle is valid.
        self.with_raw(|raw| unsafe { bindings::ferry_reconnect(raw) });
    }

    /// Who is at the other end. Any context.
    pub fn peer(&self) -> Result<Peer> {
        let mut info = sized!(ferry_peer_info {});
        // SAFETY: The handle is valid, and `info` has the size that it states.
        self.try_with_raw(|raw| unsafe { bindings::ferry_channel_peer(raw, &mut info) })?;
        Ok(Peer::from_raw(&info))
    }

    /// After a disconnect with `EACCES`, the service's reason, or 0. Any context.
    pub fn refusal(&self) -> u32 {
        // SAFETY: The handle is valid.
        self.with_raw(|raw| unsafe { bindings::ferry_refusal(raw) })
            .unwrap_or(0)
    }

    /// Charges an elastic channel's buffers to a memory cgroup. Any context.
    ///
    /// # Safety
    ///
    /// `memcg` must be null, or a `struct mem_cgroup` to which the caller holds a reference.
    pub unsafe fn charge(&self, memcg: *mut c_void) {
        // SAFETY: The handle is valid, and the caller vouches for `memcg`.
        self.with_raw(|raw| unsafe { bindings::ferry_channel_charge(raw, memcg.cast()) });
    }
}

/// The owner of an open channel. Dropping it is [`Channel::close_graceful`] with the default
/// timeout, and so is allowed in any context.
///
/// # Invariants
///
/// While `is_open`, only this value or the end of the client closes the channel.
pub struct Channel<H: Handler> {
    inner: Arc<ChannelRef<H>>,
    is_open: bool,
}

impl<H: Handler> Channel<H> {
    /// `inner` has its handle set, and does not close itself.
    pub(crate) fn owning(inner: Arc<ChannelRef<H>>) -> Self {
        Self {
            inner,
            is_open: true,
        }
    }

    /// Whether a lane has reached the peer at `address`.
    pub fn peer_has(&self, address: Dest<'_>) -> bool {
        // SAFETY: The gate is open and nobody else closes the channel, so the handle is valid.
        // `address` is borrowed.
        let ask = || unsafe { bindings::ferry_channel_peer_has(self.raw(), &address.to_raw()) };
        self.gate.call_sleeping(ask).unwrap_or(false)
    }

    /// Closes the channel, and discards what the peer has not taken. This waits until the handler
    /// has been dropped, unless the caller is a callback or the client is being dropped.
    pub fn close(mut self) {
        self.is_open = false;
        // SAFETY: The gate is open and nobody else closes the channel, so the handle is valid.
        let close = || unsafe { bindings::ferry_close(self.raw()) };
        self.gate.call_sleeping(close);
    }

    /// Closes the channel in the background, once all that was sent is delivered or `timeout_ms`
    /// have passed. Any context.
    pub fn close_graceful(mut self, timeout_ms: u32) {
        self.start_graceful_close(timeout_ms);
    }

    /// Closes the channel in the background, without waiting for a dead peer. Any context.
    pub fn abort(mut self) {
        self.is_open = false;
        // SAFETY: The handle is valid, because nobody else closes the channel.
        self.with_raw(|raw| unsafe { bindings::ferry_abort(raw) });
    }

    fn start_graceful_close(&mut self, timeout_ms: u32) {
        if core::mem::take(&mut self.is_open) {
            // SAFETY: The handle is valid, because nobody else closes the channel.
            self.with_raw(|raw| unsafe { bindings::ferry_close_graceful(raw, timeout_ms) });
        }
    }
}

impl<H: Handler> Deref for Channel<H> {
    type Target = ChannelRef<H>;

    fn deref(&self) -> &ChannelRef<H> {
        &self.inner
    }
}

impl<H: Handler> Drop for Channel<H> {
    fn drop(&mut self) {
        self.start_graceful_close(0);
    }
}

impl Client {
    /// Opens a channel to a service, and sends it `data` with the request. `handler` is told the
    /// result, perhaps before this call has returned.
    pub fn connect<H: Handler>(
        &self,
        target: &Target<'_>,
        service: &CStr,
        data: &[u8],
        options: &Options,
        handler: H,
    ) -> Result<Channel<H>> {
        let data_len = data.len().try_into().map_err(|_| EMSGSIZE)?;
        let cpu_flag = options.cpu.map_or(0, |_| bindings::FERRY_CHANNEL_CPU);
        let inner = ChannelRef::new(&self.gate, handler, false)?;
        let context = Arc::into_raw(inner.clone());
        let result = target.with_raw(|dest, source| {
            let attr = sized!(ferry_connect_attr {
                dest,
                source,
                service: service.as_char_ptr(),
                ops: &Callbacks::<H>::OPS,
                context: context.cast_mut().cast(),
                window: options.window,
                depth: options.depth,
                flags: (options.flags.0 | cpu_flag).into(),
                timeout_ms: options.timeout_ms,
                cpu: options.cpu.unwrap_or(0),
                port: target.port.into(),
                pkey: target.pkey,
                traffic_class: target.traffic_class,
                data: data.as_ptr().cast(),
                data_len,
            });
            // SAFETY: The client is registered, and the call copies what `attr` borrows. The
            // context is the reference that the callbacks of `Callbacks<H>` expect.
            from_err_ptr(unsafe { bindings::ferry_connect(self.raw, &attr) })
        });
        // SAFETY: After a failure there is no callback, so Ferry's reference is taken back here.
        inner.set_raw(result.inspect_err(|_| drop(unsafe { Arc::from_raw(context) }))?);
        Ok(Channel::owning(inner))
    }
}
