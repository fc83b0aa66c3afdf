// SPDX-License-Identifier: GPL-2.0

//! Asking a namespace's resolver, and turning its answers into entries.

use crate::{
    os::{serial::serial, time::now_ms, trace_path as trace},
    path::{
        cache::{Entry, GidMapping, Netns, PortView, Value, View},
        context::Context,
        pending::{trace_fetch, Fetch, Fetches},
        query::{Source, DEFAULT_TIMEOUT_MS},
        resolver::{ResolverAnswer, ResolverQuery, Topic},
    },
    proto::path::{
        invalidation::Stamp,
        key::{Hints, Key, Kind, PARTITION},
    },
    rdma::{Gid, PathRecord},
    settings, stats,
};
use kernel::prelude::*;

/// Whether a resolver's path is newer than every change of the fabric that concerns the path. One
/// without an age may be from a file of any age.
fn is_current(port: &PortView, key: &Key, age_ms: Option<u64>) -> bool {
    let produced = Stamp::at(age_ms.map_or(0, |age_ms| now_ms().saturating_sub(age_ms)));
    port.invalidations.trusts_preload(Some(&key.dest), produced)
}

/// The query to send for a fetch, but for its name. `None` if the fetch is not for a resolver.
fn query_for(
    view: &View,
    netns: &Netns,
    key: &Key,
    fetch: &Fetch,
) -> Option<ResolverQuery<'static>> {
    let (topic, timeout) = match key.kind {
        Kind::Name => (Topic::Names, &settings::RESOLVER_NAME_TIMEOUT_MS),
        Kind::Address | Kind::Mapping => (Topic::Addresses, &settings::RESOLVER_TIMEOUT_MS),
        Kind::Path if netns.resolver_answers(Topic::DatedPaths) => {
            (Topic::DatedPaths, &settings::RESOLVER_TIMEOUT_MS)
        }
        Kind::Path => (Topic::Paths, &settings::RESOLVER_TIMEOUT_MS),
        Kind::Table | Kind::Verbatim | Kind::Confirmation | Kind::PeerPort => return None,
    };
    let (device, port) = match key.scope() {
        // The netlink message has no attribute for the interface of a link-local address.
        Some(scope) if scope.ifindex != 0 => return None,
        Some(scope) => (view.first_port_of(scope.device), scope.port),
        None => {
            let port = view.port(key.sa_port()?)?;
            if topic == Topic::Paths && !is_current(port, key, None) {
                return None;
            }
            (Some(port), port.number)
        }
    };
    // A fetch that is retrying the SA has been past the resolver already.
    (!fetch.skips_resolver && fetch.attempts == 0).then(|| ResolverQuery {
        id: serial(),
        topic,
        name: None,
        dest: key.dest,
        device: device.map(|port| port.device.name()),
        port,
        // In a name's key, that field has half of the name's digest.
        sgid: if topic == Topic::Names {
            Gid::ZERO
        } else {
            key.source
        },
        pkey: key.pkey,
        hints: fetch.hints,
        timeout_ms: timeout.get(),
    })
}

/// Sends a starting fetch to the resolver. Returns false if the fetch has to go to the fabric
/// instead.
pub(super) fn ask(cx: &Context, fetches: &mut Fetches, key: &Key) -> bool {
    let view = cx.cache.view();
    let netns = view.netns(Fetches::resolver_net(key));
    let (Some(fetch), Some(netns)) = (fetches.get_mut(key), netns) else {
        return false;
    };
    // A route lookup goes by this stamp too. The SA's client takes a later one.
    fetch.asked = cx.cache.stamp();
    let query = query_for(&view, netns, key, fetch);
    let Some(query) = query.filter(|query| netns.resolver_answers(query.topic)) else {
        return false;
    };
    let deadline = now_ms() + u64::from(query.timeout_ms);
    let sent = fetches.send_to_resolver(key, query.id, deadline, |fetch| {
        let name = fetch.name.as_deref();
        netns.ask_resolver(&ResolverQuery { name, ..query })
    });
    match sent {
        Ok(()) => {
            netns.account.inc(stats::RESOLVER_QUESTIONS);
            trace_fetch(&cx.cache, trace::ask, key, Source::Resolver, Ok(()));
        }
        // Nobody else can answer for a name, so its fetch waits for room in the resolver's socket.
        Err(_) if key.kind == Kind::Name => fetches.retry_soon(key),
        Err(_) => return false,
    }
    true
}

fn record_fits(port: &PortView, key: &Key, record: &PathRecord) -> bool {
    port.accepts_record(record)
        && (record.sgid, record.dgid) == (key.source, key.dest)
        && (key.pkey == 0 || (key.pkey ^ record.pkey()) & PARTITION == 0)
        && (!key.is_reversible() || record.reversible != 0)
}

/// `None` if the resolver has declined or its path is out of date, and `EINVAL` if the answer does
/// not fit the key.
fn value_for(
    view: &View,
    key: &Key,
    hints: &Hints,
    answer: ResolverAnswer,
) -> Result<Option<Value>> {
    use ResolverAnswer::{Address, Declined, Record};
    Ok(Some(match (key.kind, answer) {
        // The resolver has the last word on names, so these two errors are cached.
        (Kind::Name, Declined(error)) if [ENOENT, ENOTUNIQ].contains(&error) => {
            Value::Negative(error)
        }
        (_, Declined(_)) => return Ok(None),
        (Kind::Name, Address(address)) => Value::Address(address),
        (
            Kind::Name | Kind::Address | Kind::Mapping,
            ResolverAnswer::Gid {
                dgid,
                device,
                port,
                pkey,
            },
        ) => {
            // A device that has gone since the resolver looked leaves the choice of port open.
            let device = device.and_then(|id| view.ports().find(|port| port.device.id() == id));
            Value::Gid(GidMapping {
                dgid,
                sgid: Gid::ZERO,
                device: device.map_or(0, |port| port.device_serial),
                port: device.map_or(0, |_| port),
                pkey,
            })
        }
        (Kind::Path, Record(mut record, age_ms)) => {
            let port = key
                .sa_port()
                .and_then(|serial| view.port(serial))
                .ok_or(EINVAL)?;
            // First, since a path from before the port's last change is late and not wrong.
            if !is_current(port, key, age_ms) {
                return Ok(None);
            }
            if !record_fits(port, key, &record) {
                return Err(EINVAL);
            }
            // A dated path is the SA's own answer.
            if age_ms.is_some() {
                port.strip_echoed_hints(hints, &mut record);
            }
            Value::InfiniBandPath(record.details())
        }
        _ => return Err(EINVAL),
    }))
}

/// The entry for the first of the resolver's `answers`, or `None` if the resolver has declined.
///
/// Further answers are further addresses of a name. This installs those itself.
pub(super) fn entry_for(
    cx: &Context,
    key: &Key,
    fetch: &Fetch,
    answers: &[ResolverAnswer],
    lifetime_ms: Option<u32>,
) -> Result<Option<Entry>> {
    let view = cx.cache.view();
    let (&first, others) = answers.split_first().ok_or(EINVAL)?;
    let Some(value) = value_for(&view, key, &fetch.hints, first)? else {
        return Ok(None);
    };
    let mut entry = Entry::new(value, Source::Resolver, fetch.asked).with_lifetime(lifetime_ms);
    entry.is_followed = matches!(first, ResolverAnswer::Record(_, Some(_)));
    let others = others.iter().filter(|_| key.kind == Kind::Name);
    for value in others.filter_map(|&answer| value_for(&view, key, &fetch.hints, answer).ok()?) {
        entry.other_addresses += 1;
        // A waiter needs this address only after the earlier ones have failed, which takes time.
        let mut other = Entry { value, ..entry };
        other.expires += u64::from(DEFAULT_TIMEOUT_MS);
        // Without memory the address is missing, and walks pass over it.
        let _ = cx.cache.install(&key.nth(entry.other_addresses), other);
    }
    Ok(Some(entry))
}
