// SPDX-License-Identifier: GPL-2.0

//! Offering a service, and accepting or refusing its channels.

use crate::{
    bindings::{self, ferry_channel, ferry_peer_info, sized},
    client::{Gate, Registration},
    handler::Callbacks,
    Channel, ChannelRef, Client, Dest, Handler, Options, Peer,
};
use core::{marker::PhantomData, slice};
use kernel::{prelude::*, sync::Arc};

/// Decides which peers may open a channel.
pub trait Service: Send + Sync + 'static {
    /// The handler of the service's channels.
    type Handler: Handler;

    /// A peer is connecting. The channel is refused unless `incoming` is accepted or served. Calls
    /// may run concurrently, and may sleep.
    fn accept(&self, incoming: Incoming<'_, Self::Handler>);
}

/// A channel that a peer asks for.
///
/// # Invariants
///
/// `raw` is the argument of an `accept` callback that runs during `'a`. That callback accepts the
/// channel if `context` has been set, to Ferry's reference to a `ChannelRef<H>`.
pub struct Incoming<'a, H> {
    raw: *mut ferry_channel,
    peer: Peer,
    gate: &'a Arc<Gate>,
    context: &'a mut Option<*const c_void>,
    /// Invariant in `H`. The callbacks are those of `H`, and a supertype can be another handler.
    handler: PhantomData<fn(H) -> H>,
}

impl<'a, H: Handler> Incoming<'a, H> {
    /// Who is connecting.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Whether a lane has reached the peer at `address`.
    pub fn peer_has(&self, address: Dest<'_>) -> bool {
        // SAFETY: The handle is valid during the callback, and `address` is borrowed.
        unsafe { bindings::ferry_channel_peer_has(self.raw, &address.to_raw()) }
    }

    /// The data that the peer gave to [`Client::connect`].
    pub fn data(&self) -> &'a [u8] {
        let mut len = 0;
        // SAFETY: This is the `accept` callback, until whose return the data stays valid.
        unsafe {
            let start = bindings::ferry_connect_data(self.raw, &mut len);
            if len == 0 {
                return &[];
            }
            slice::from_raw_parts(start.cast(), len)
        }
    }

    /// Refuses the channel. The peer finds `reason` with [`ChannelRef::refusal`].
    pub fn refuse(self, reason: u32) {
        // SAFETY: This is the `accept` callback, which will refuse because `context` is not set.
        unsafe { bindings::ferry_refuse(self.raw, reason) };
    }

    fn admit(self, handler: H, closes_itself: bool) -> Result<Arc<ChannelRef<H>>> {
        let channel = ChannelRef::new(self.gate, handler, closes_itself)?;
        channel.set_raw(self.raw);
        // INVARIANT: This is Ferry's reference.
        *self.context = Some(Arc::into_raw(channel.clone()).cast());
        Ok(channel)
    }

    /// Accepts the channel, which can send once [`Handler::connected`] is called.
    pub fn accept(self, handler: H) -> Result<Channel<H>> {
        self.admit(handler, false).map(Channel::owning)
    }

    /// Accepts a channel that only its handler uses, and that closes when it is disconnected.
    pub fn serve(self, handler: H) -> Result {
        self.admit(handler, true).map(drop)
    }
}

/// The context of a service's `accept` callback.
struct Acceptor<S> {
    service: S,
    gate: Arc<Gate>,
}

/// # Safety
///
/// Only Ferry may call this, for a listener whose context is an `Acceptor<S>`.
unsafe extern "C" fn accept<S: Service>(
    raw: *mut ferry_channel,
    context: *mut *mut c_void,
    peer: *const ferry_peer_info,
) -> c_int {
    // SAFETY: Ferry passes valid pointers, and starts with the listener's context. That outlives
    // the listener, whose end waits for this callback.
    let (acceptor, peer) = unsafe { (&*(*context).cast::<Acceptor<S>>(), &*peer) };
    let mut accepted = None;
    acceptor.service.accept(Incoming {
        raw,
        peer: Peer::from_raw(peer),
        gate: &acceptor.gate,
        context: &mut accepted,
        handler: PhantomData,
    });
    let Some(channel) = accepted else {
        return EACCES.to_errno();
    };
    // SAFETY: Ferry passes a writable `context`, and gives its value to the channel's callbacks.
    unsafe { *context = channel.cast_mut() };
    0
}

/// A service on offer. Dropping the listener withdraws the service, and leaves its channels open. A
/// callback must not drop it.
pub struct Listener {
    _registration: Registration,
}

impl Client {
    /// Offers `service` under `name`. Its channels have `options` at this end.
    pub fn listen<S: Service>(
        &self,
        name: &CStr,
        options: &Options,
        service: S,
    ) -> Result<Listener> {
        let gate = self.gate.clone();
        let acceptor = Arc::new(Acceptor { service, gate }, GFP_KERNEL)?;
        let attr = sized!(ferry_listen_attr {
            service: name.as_char_ptr(),
            ops: &Callbacks::<S::Handler>::OPS,
            context: Arc::as_ptr(&acceptor).cast_mut().cast(),
            accept: Some(accept::<S>),
            window: options.window,
            depth: options.depth,
            flags: options.flags.0.into(),
        });
        // SAFETY: The client is registered, and the call copies what `attr` borrows. The
        // registration keeps the context until `ferry_unlisten()` has waited for `accept`.
        let _registration = unsafe {
            let start = || bindings::ferry_listen(self.raw, &attr).cast();
            Registration::new(self, acceptor, start, |raw| {
                bindings::ferry_unlisten(raw.cast())
            })
        }?;
        Ok(Listener { _registration })
    }
}
