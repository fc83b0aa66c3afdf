// SPDX-License-Identifier: GPL-2.0

//! Cases for destinations and the path service.

use crate::{mailbox::Mailbox, nodes::Nodes};
use core::net::{IpAddr, Ipv4Addr};
use ferry::{Dest, Gid, Net, PathWatch, Query, Transport};
use kernel::{prelude::*, str::CString, sync::Arc};

fn gid_of(dest: Dest<'_>) -> Option<Gid> {
    match dest {
        Dest::Ip(IpAddr::V4(ip)) => Some(ip.to_ipv6_mapped().octets()),
        _ => None,
    }
}

pub(crate) fn destinations_are_parsed_and_printed(_: &Nodes) -> Result {
    ensure!(Dest::parse(c"192.0.2.7")? == Dest::Ip(Ipv4Addr::new(192, 0, 2, 7).into()));
    ensure!(Dest::parse(c"fe80::7")? == Dest::Gid(((0xfe80u128 << 112) | 7).to_be_bytes()));
    ensure!(Dest::parse(c"store")? == Dest::Name(c"store"));
    ensure!(Dest::parse(c"two words") == Err(EINVAL));
    for text in [c"192.0.2.7", c"fe80::7", c"store"] {
        ensure!(*CString::try_from_fmt(fmt!("{}", Dest::parse(text)?))? == *text);
    }
    ensure!(crate::UNSET.value() == c"default");
    Ok(())
}

pub(crate) fn a_path_is_resolved_and_then_cached(nodes: &Nodes) -> Result {
    let query = Query::new(nodes.far_address, Net::INITIAL);
    ensure!(query.lookup().err() == Some(EAGAIN));
    let path = query.resolve(30_000)?;
    ensure!(path.transport == Transport::Roce && path.port == 1 && path.ifindex > 1);
    ensure!(Some(path.sgid) == gid_of(nodes.near_address));
    ensure!(Some(path.dgid) == gid_of(nodes.far_address));
    ensure!(path.pkey == 0xffff && path.dlid == 0 && !path.is_cached);
    let cached = query.lookup()?;
    ensure!(cached.is_cached && !cached.is_stale && cached.dgid == path.dgid);

    let back = Net::with_current(|net| Query::new(nodes.near_address, net).resolve(30_000))?;
    ensure!(back.sgid == path.dgid);
    let from_far = Query {
        sgid: path.dgid,
        ..query
    };
    ensure!(from_far.resolve(30_000).err() == Some(EADDRNOTAVAIL));
    Ok(())
}

pub(crate) fn a_query_calls_back_unless_it_is_dropped(nodes: &Nodes) -> Result {
    let answers = Mailbox::new()?;
    let ask = |dest| {
        let answers = answers.clone();
        Query::new(dest, Net::INITIAL).resolve_then(30_000, move |answer| answers.put(answer))
    };
    let answered = ask(nodes.far_address)?;
    ensure!(Some(take!(answers, Ok(path) => path.dgid)) == gid_of(nodes.far_address));
    drop(answered);
    drop(ask(Dest::parse(crate::SILENT.value())?)?);
    ensure!(ask(Dest::Name(c"")).err() == Some(EINVAL));
    ensure!(!answers.has(|_| true));
    // No closure is left that could still be called.
    ensure!(Arc::into_unique_or_drop(answers).is_some());
    Ok(())
}

pub(crate) fn a_path_watch_may_drop_itself(nodes: &Nodes) -> Result {
    let query = Query::new(nodes.far_address, Net::INITIAL);
    let (answers, own_watch) = (Mailbox::new()?, Mailbox::<PathWatch>::new()?);
    let (to_answers, from_case) = (answers.clone(), own_watch.clone());
    own_watch.put(query.watch(move |answer| {
        drop(from_case.take(|_| true));
        // KASAN reports this use of the closure if the drop has freed it.
        to_answers.put(answer);
    })?);
    ensure!(Some(take!(answers, Ok(path) => path.dgid)) == gid_of(nodes.far_address));

    let to_answers = answers.clone();
    let _watch = query.watch(move |answer| to_answers.put(answer))?;
    ensure!(take!(answers, Ok(path) => path.is_cached));
    Ok(())
}
