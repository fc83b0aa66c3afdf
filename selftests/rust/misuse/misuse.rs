// SPDX-License-Identifier: GPL-2.0

//! Mistakes that the Rust API turns into compile errors. `compile.sh` enables one at a time.
//!
//! Each `cfg` line names a mistake, and the one error that it has to cause. Beside the mistake is
//! its twin: the same call in a place where it is right. With no mistake the file compiles.

#![forbid(unsafe_code)]
#![allow(missing_docs)]

use ferry::{Channel, ChannelRef, Dest, Handler, Incoming, Message, Operation, Service};
use kernel::prelude::*;

module! {
    type: Ulp,
    name: "misuse",
    license: "GPL",
}

impl kernel::Module for Ulp {
    fn init(_: &'static ThisModule) -> Result<Self> {
        Ok(Self)
    }
}

type Request = KBox<Operation<()>>;

fn look<T>(_: T) {}
fn keep<T: 'static>(_: T) {}

pub fn close(channel: Channel<Ulp>) -> Result {
    channel.send(b"")?;
    channel.close();
    #[cfg(misuse = "send_after_close")] // E0382
    channel.send(b"")?;
    Ok(())
}

pub fn abort(channel: Channel<Ulp>) -> Result {
    channel.send(b"")?;
    channel.abort();
    #[cfg(misuse = "send_after_abort")] // E0382
    channel.send(b"")?;
    Ok(())
}

pub fn close_graceful(channel: Channel<Ulp>) -> Result {
    channel.send(b"")?;
    channel.close_graceful(0);
    #[cfg(misuse = "send_after_a_graceful_close")] // E0382
    channel.send(b"")?;
    Ok(())
}

pub fn close_while_borrowed(channel: Channel<Ulp>) -> Result {
    let borrowed: &ChannelRef<Ulp> = &channel;
    borrowed.send(b"")?;
    channel.close();
    #[cfg(misuse = "send_on_a_borrow_after_close")] // E0505
    borrowed.send(b"")?;
    Ok(())
}

pub fn submit(channel: &Channel<Ulp>, mut request: Request) -> Result {
    request.bulk.clear();
    channel.request(request)?;
    #[cfg(misuse = "change_an_operation_after_submitting_it")] // E0382
    request.bulk.clear();
    Ok(())
}

pub fn ask_about_the_peer(channel: &Channel<Ulp>, address: Dest<'_>) {
    channel.peer_has(address);
    #[cfg(misuse = "make_a_sleeping_call_on_a_callbacks_channel")] // E0599
    ChannelRef::<Ulp>::peer_has(channel, address);
}

/// The first type is a subtype of the second, yet each may have its own callbacks.
pub fn change_handler(incoming: Incoming<'_, for<'a> fn(&'a u8)>) {
    #[cfg(misuse = "accept_with_a_supertype_of_the_handler")] // E0308
    let incoming: Incoming<'_, fn(&'static u8)> = incoming;
    look(incoming);
}

pub struct Ulp;

#[vtable]
impl Handler for Ulp {
    type OperationTag = ();
    type BufferTag = ();

    fn connected(&mut self, channel: &ChannelRef<Self>) {
        look(channel);
        #[cfg(misuse = "keep_a_callbacks_channel")] // E0521
        keep(channel);
    }

    fn recv(&mut self, _: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        keep(message.request);
        look(message.data);
        #[cfg(misuse = "keep_a_messages_data")] // E0521
        keep(message.data);
        Ok(())
    }
}

impl Service for Ulp {
    type Handler = Ulp;

    fn accept(&self, incoming: Incoming<'_, Ulp>) {
        look(incoming.data());
        #[cfg(misuse = "keep_the_connect_data")] // E0521
        keep(incoming.data());
        keep(incoming.accept(Ulp));
        #[cfg(misuse = "refuse_after_accepting")] // E0382
        incoming.refuse(1);
    }
}

pub fn put_off(incoming: Incoming<'_, Ulp>) {
    look(&incoming);
    #[cfg(misuse = "keep_an_incoming_channel")] // E0521
    keep(incoming);
}
