// SPDX-License-Identifier: GPL-2.0

//! The two nodes that the cases share, and channels between them.

use crate::{
    mailbox::Mailbox,
    probe::{Event, Events, Probe},
};
use ferry::{Channel, Client, Dest, Incoming, Listener, Net, Options, PollMode, Service};
use kernel::prelude::*;

pub(crate) const SERVICE: &CStr = c"probe";

/// A service that leaves each channel to a closure.
pub(crate) struct Accept<F>(pub(crate) F);

impl<F: Fn(Incoming<'_, Probe>) + Send + Sync + 'static> Service for Accept<F> {
    type Handler = Probe;

    fn accept(&self, incoming: Incoming<'_, Probe>) {
        (self.0)(incoming);
    }
}

pub(crate) fn listen(
    client: &Client,
    options: &Options,
    accept: impl Fn(Incoming<'_, Probe>) + Send + Sync + 'static,
) -> Result<Listener> {
    client.listen(SERVICE, options, Accept(accept))
}

/// One end of a channel, and what its handler has seen.
pub(crate) struct End {
    pub(crate) channel: Channel<Probe>,
    pub(crate) events: Events,
}

/// A client on each node, and the nodes' addresses.
pub(crate) struct Nodes {
    pub(crate) near: Client,
    pub(crate) far: Client,
    pub(crate) near_address: Dest<'static>,
    pub(crate) far_address: Dest<'static>,
}

impl Nodes {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            near: Client::new(c"near", Net::INITIAL, PollMode::Interrupt)?,
            far: Net::with_current(|net| Client::new(c"far", net, PollMode::Interrupt))?,
            near_address: Dest::parse(crate::NEAR.value())?,
            far_address: Dest::parse(crate::FAR.value())?,
        })
    }

    /// Starts to connect the near node to the far node's service.
    pub(crate) fn connect(&self, data: &[u8], options: &Options) -> Result<End> {
        let (target, events) = (self.far_address.into(), Mailbox::new()?);
        let channel = self
            .near
            .connect(&target, SERVICE, data, options, Probe::new(&events))?;
        Ok(End { channel, events })
    }

    /// The near and the far end of a connected channel, whose listener has gone.
    pub(crate) fn pair_with(&self, options: &Options) -> Result<(End, End)> {
        let (events, accepted) = (Mailbox::new()?, Mailbox::new()?);
        let (to_events, to_accepted) = (events.clone(), accepted.clone());
        let _listener = listen(&self.far, options, move |incoming| {
            to_accepted.put(incoming.accept(Probe::new(&to_events)));
        })?;
        let near = self.connect(&[], options)?;
        let channel = take!(accepted, Ok(channel) => channel);
        take!(near.events, Event::Connected);
        take!(events, Event::Connected);
        Ok((near, End { channel, events }))
    }

    pub(crate) fn pair(&self) -> Result<(End, End)> {
        self.pair_with(&Options::default())
    }
}
