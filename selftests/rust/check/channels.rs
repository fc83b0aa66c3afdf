// SPDX-License-Identifier: GPL-2.0

//! Cases for opening channels, for small messages, and for each way to close.

use crate::{
    mailbox::Mailbox,
    nodes::{listen, End, Nodes, SERVICE},
    operations::operation,
    probe::{Event, Probe, HOLD, STALL},
};
use ferry::{
    Channel, ChannelRef, Flags, Handler, Incoming, Message, Options, Outcome, Service,
    CONNECT_DATA_MAX, INLINE_MAX,
};
use kernel::prelude::*;

fn receives(end: &End, data: &[u8]) -> Result {
    let message = take!(end.events, Event::Received(message) => message);
    ensure!(message.data == data && message.request.is_none());
    Ok(())
}

pub(crate) fn a_service_sees_the_peer_and_its_data(nodes: &Nodes) -> Result {
    let (near_address, far_address) = (nodes.near_address, nodes.far_address);
    let (events, seen) = (Mailbox::new()?, Mailbox::new()?);
    let to_seen = seen.clone();
    let _listener = listen(&nodes.far, &Options::default(), move |incoming| {
        let is_near = incoming.peer_has(near_address) && !incoming.peer_has(far_address);
        let (peer, has_data) = (*incoming.peer(), incoming.data() == b"hello");
        to_seen.put((
            peer,
            is_near,
            has_data,
            incoming.accept(Probe::new(&events)),
        ));
    })?;
    ensure!(listen(&nodes.far, &Options::default(), |_| ()).err() == Some(EEXIST));
    let too_long = nodes.connect(&[0; CONNECT_DATA_MAX + 1], &Options::default());
    ensure!(too_long.err() == Some(EMSGSIZE));

    let near = nodes.connect(b"hello", &Options::default())?;
    let (peer, far) = take!(seen, (peer, true, true, Ok(far)) => (peer, far));
    take!(near.events, Event::Connected);
    ensure!(peer.address == Some(near_address) && peer.node_id == far.peer()?.node_id);
    ensure!(near.channel.peer()?.address == Some(far_address));
    ensure!(near.channel.peer_has(far_address) && !near.channel.peer_has(near_address));
    Ok(())
}

pub(crate) fn a_refusal_has_a_reason(nodes: &Nodes) -> Result {
    let _listener = listen(&nodes.far, &Options::default(), |incoming| {
        if let &[reason] = incoming.data() {
            incoming.refuse(reason.into());
        }
    })?;
    for (data, reason) in [(&[42][..], 42), (&[], 0)] {
        let near = nodes.connect(data, &Options::default())?;
        take!(near.events, Event::Disconnected(EACCES));
        ensure!(near.channel.refusal() == reason && near.channel.send(b"") == Err(EPIPE));
    }
    Ok(())
}

pub(crate) fn a_stalled_channel_fills_and_resumes(nodes: &Nodes) -> Result {
    static LONGEST: [u8; INLINE_MAX] = [7; INLINE_MAX];
    let (near, far) = nodes.pair_with(&Options {
        window: 2 * INLINE_MAX as u32,
        flags: Flags::RESERVE | Flags::PIPELINE,
        cpu: Some(0),
        ..Options::default()
    })?;
    near.channel.send(STALL)?;
    take!(far.events, Event::Stalled);
    near.channel.send(&LONGEST)?;
    ensure!(near.channel.send(&LONGEST) == Err(EAGAIN));
    ensure!(!far.events.has(|event| matches!(event, Event::Received(_))));
    far.channel.resume();
    receives(&far, STALL)?;
    receives(&far, &LONGEST)?;
    take!(near.events, Event::Writable);
    take!(near.events, Event::Sent(1 | 2, Outcome::Delivered));

    near.channel.reconnect();
    near.channel.send(b"again")?;
    receives(&far, b"again")
}

pub(crate) fn a_half_closed_channel_still_receives(nodes: &Nodes) -> Result {
    let (near, far) = nodes.pair()?;
    near.channel.shutdown()?;
    ensure!(near.channel.send(b"late") == Err(EPIPE));
    take!(far.events, Event::Eof);
    far.channel.send(b"back")?;
    receives(&near, b"back")
}

pub(crate) fn a_graceful_close_delivers(nodes: &Nodes) -> Result {
    let ways: [fn(Channel<Probe>); 2] = [|channel| channel.close_graceful(30_000), drop];
    for close in ways {
        let (near, far) = nodes.pair()?;
        near.channel.send(STALL)?;
        take!(far.events, Event::Stalled);
        close(near.channel);
        far.channel.resume();
        receives(&far, STALL)?;
        take!(far.events, Event::Eof);
        take!(near.events, Event::Sent(1, Outcome::Delivered));
        take!(near.events, Event::Dropped);
    }
    Ok(())
}

pub(crate) fn close_and_abort_drop_the_handler(nodes: &Nodes) -> Result {
    let (near, far) = nodes.pair()?;
    near.channel.send(STALL)?;
    take!(far.events, Event::Stalled);
    near.channel.close();
    ensure!(near.events.has(|event| matches!(event, Event::Dropped)));
    take!(near.events, Event::Sent(1, Outcome::NotDelivered));
    take!(far.events, Event::Disconnected(ESHUTDOWN));

    let (near, far) = nodes.pair()?;
    near.channel.send(STALL)?;
    take!(far.events, Event::Stalled);
    near.channel.abort();
    take!(near.events, Event::Sent(1, Outcome::Unknown));
    take!(near.events, Event::Dropped);
    Ok(())
}

pub(crate) fn a_channel_may_be_closed_while_it_is_accepted(nodes: &Nodes) -> Result {
    let ways: [fn(Channel<Probe>); 3] = [Channel::close, Channel::abort, drop];
    for close in ways {
        let events = Mailbox::new()?;
        let to_events = events.clone();
        let _listener = listen(&nodes.far, &Options::default(), move |incoming| {
            let _ = incoming.accept(Probe::new(&to_events)).map(close);
        })?;
        let near = nodes.connect(&[], &Options::default())?;
        take!(events, Event::Dropped);
        take!(near.events, Event::Disconnected(_));
    }
    Ok(())
}

pub(crate) fn a_channel_may_be_closed_during_a_callback(nodes: &Nodes) -> Result {
    let ways: [fn(Channel<Probe>); 2] = [Channel::abort, drop];
    for close in ways {
        let (near, far) = nodes.pair()?;
        near.channel.send_bulk(operation(1, HOLD, 9000)?)?;
        take!(far.events, Event::Holding);
        close(far.channel);
        far.events.put(Event::Release);
        take!(far.events, Event::Dropped);
        // The callback has kept its buffer, so a second return would be a double free.
        ensure!(far.events.has(|event| matches!(event, Event::Received(_))));
        ensure!(!far
            .events
            .has(|event| matches!(event, Event::BufferReturned)));
    }
    Ok(())
}

pub(crate) fn a_served_channel_closes_itself(nodes: &Nodes) -> Result {
    let events = Mailbox::new()?;
    let to_events = events.clone();
    let _listener = listen(&nodes.far, &Options::default(), move |incoming| {
        let _ = incoming.serve(Probe::new(&to_events));
    })?;
    let near = nodes.connect(&[], &Options::default())?;
    take!(events, Event::Connected);
    take!(near.events, Event::Connected);
    near.channel.close();
    take!(events, Event::Disconnected(ESHUTDOWN));
    take!(events, Event::Dropped);
    Ok(())
}

/// A service whose callback neither sleeps nor locks.
pub(crate) struct Echo;

impl Service for Echo {
    type Handler = Echo;

    fn accept(&self, incoming: Incoming<'_, Echo>) {
        let _ = incoming.serve(Echo);
    }
}

#[vtable]
impl Handler for Echo {
    type OperationTag = ();
    type BufferTag = ();

    fn recv(&mut self, channel: &ChannelRef<Self>, message: &Message<'_>) -> Result {
        channel.send(message.data)
    }
}

pub(crate) fn an_atomic_handler_may_send(nodes: &Nodes) -> Result {
    let options = Options {
        flags: Flags::ATOMIC | Flags::ELASTIC,
        ..Options::default()
    };
    let _listener = nodes.far.listen(SERVICE, &options, Echo)?;
    let near = nodes.connect(&[], &Options::default())?;
    take!(near.events, Event::Connected);
    near.channel.send(b"echo")?;
    receives(&near, b"echo")?;

    // A handler without `get_buffer` takes no bulk data.
    near.channel.send_bulk(operation(1, &[], 9000)?)?;
    take!(near.events, Event::Disconnected(EMSGSIZE));
    Ok(())
}
