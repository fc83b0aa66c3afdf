// SPDX-License-Identifier: GPL-2.0

//! Cases for watches, and for the end of a client.

use crate::{
    mailbox::Mailbox,
    nodes::{listen, Accept, Nodes, SERVICE},
    operations::{completes, operation},
    probe::{Event, Probe},
};
use ferry::{Access, Incoming, Options, PeerEvent, SharedMemory, Target, Watch};
use kernel::{prelude::*, sync::Arc};

pub(crate) fn a_service_watch_follows_the_listener(nodes: &Nodes) -> Result {
    let changes = Mailbox::new()?;
    let to_changes = changes.clone();
    let target = Target {
        source: Some(nodes.near_address),
        ..nodes.far_address.into()
    };
    // The far node listens on the fabric only while it has a service.
    let refuse = Accept(|_: Incoming<'_, Probe>| ());
    let _other = nodes.far.listen(c"other", &Options::default(), refuse)?;
    let report = move |change| to_changes.put(change);
    let watch = nodes.near.watch_service(&target, SERVICE, report)?;
    take!(changes, Err(ENOENT));
    let listener = listen(&nodes.far, &Options::default(), |_| ())?;
    ensure!(take!(changes, Ok(peer) => peer.address) == Some(nodes.far_address));
    drop(listener);
    take!(changes, Err(_));
    drop(watch);
    // The closure has gone with the watch.
    ensure!(Arc::into_unique_or_drop(changes).is_some());
    Ok(())
}

pub(crate) fn a_peer_watch_may_drop_itself(nodes: &Nodes) -> Result {
    let (near, _far) = nodes.pair()?;
    for target in [Some(&nodes.far_address.into()), None] {
        let (events, own_watch) = (Mailbox::new()?, Mailbox::<Watch>::new()?);
        let (to_events, from_case) = (events.clone(), own_watch.clone());
        own_watch.put(nodes.near.watch_peers(target, move |event, peer| {
            drop(from_case.take(|_| true));
            // KASAN reports this use of the closure if the drop has freed it.
            to_events.put((event, peer.node_id));
        })?);
        ensure!(take!(events, (PeerEvent::Joined, id) => id) == near.channel.peer()?.node_id);
    }
    Ok(())
}

pub(crate) fn objects_may_outlive_their_client(shared: &Nodes) -> Result {
    let nodes = Nodes::new()?;
    let [(closed, _a), (aborted, _b), (near, far)] = [nodes.pair()?, nodes.pair()?, nodes.pair()?];
    let memory = SharedMemory::new(1, GFP_KERNEL)?;
    let region = near.channel.export(&memory, Access::Read)?;
    far.channel.read(region.key(), 0, operation(1, &[], 1)?)?;
    completes(&far, 1, Ok(()))?;
    near.channel.request(operation(2, b"unanswered", 0)?)?;
    let listener = listen(&nodes.near, &Options::default(), |_| ())?;
    let peers = nodes.near.watch_peers(None, |_, _| ())?;
    let service = nodes
        .near
        .watch_service(&nodes.far_address.into(), c"none", |_| ())?;

    drop(nodes.near);
    ensure!(near.events.has(|event| matches!(event, Event::Dropped)));
    completes(&near, 2, Err(EPIPE))?;
    take!(far.events, Event::Disconnected(ESHUTDOWN));
    // The service has been withdrawn, although its listener is still here.
    listen(&shared.near, &Options::default(), |_| ())?;

    // Ferry has freed all that these values stood for, so KASAN reports any call that reaches it.
    ensure!(near.channel.send(b"") == Err(EPIPE) && near.channel.peer().is_err());
    ensure!(!near.channel.peer_has(nodes.far_address));
    ensure!(near.channel.export(&memory, Access::Read).err() == Some(EPIPE));
    let rejected = near
        .channel
        .send_bulk(operation(3, &[], 1)?)
        .err()
        .ok_or(EILSEQ)?;
    ensure!(rejected.error == EPIPE && rejected.operation.tag == 3);
    closed.channel.close();
    aborted.channel.abort();
    drop((near, region, listener, peers, service));
    Ok(())
}
