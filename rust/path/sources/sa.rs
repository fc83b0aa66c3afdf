// SPDX-License-Identifier: GPL-2.0

//! Fetches on InfiniBand: of paths and tables from the SA, and of confirmations from destinations.

mod client;
mod confirmer;
mod subscriptions;

use self::{
    client::{SaClient, SaRequest},
    confirmer::Confirmer,
};
use crate::{
    os::{random, task::cond_resched, time::now_ms, trace_path as trace},
    path::{
        cache::{Entry, PortView, Value},
        context::Context,
        pending::{trace_fetch, Deadline, Fetches, Pending, Stage},
        query::{Answer, Source},
    },
    proto::{
        backoff,
        path::{
            invalidation::{Stamp, Validity},
            key::{Key, Kind},
            sa::{self, Pattern, Status},
        },
    },
    rdma::{mad::MadReply, PathRecord},
};
use kernel::prelude::*;

/// The first and the longest pause after an SA has said that it is busy.
const BUSY_MS: u64 = 50;
const BUSY_MAX_MS: u64 = 128 * BUSY_MS;

/// The [`SaClient`] of each InfiniBand port. [`Sources`](super::Sources) has one such list.
#[derive(Default)]
pub(crate) struct SaClients(KVec<SaClient>);

impl SaClients {
    pub(crate) fn add_port(&mut self, port: PortView) -> Result {
        Ok(self.0.push(SaClient::new(port), GFP_KERNEL)?)
    }

    /// Destroys the port's MAD agents, and restarts the fetches that were using them.
    pub(crate) fn remove_port(&mut self, fetches: &mut Fetches, serial: u32) {
        self.0.retain(|client| client.port.serial != serial);
        fetches.restart_on_port(serial);
    }

    /// A port has been read again. With `must_reset_sa`, all its requests are cancelled, and their
    /// fetches start again.
    pub(crate) fn update_port(
        &mut self,
        cx: &Context,
        fetches: &mut Fetches,
        port: &PortView,
        must_reset_sa: bool,
    ) {
        let Some(client) = self.client(port.serial) else {
            return;
        };
        client.port = port.clone();
        if must_reset_sa {
            client.reset(cx);
            fetches.restart_on_port(port.serial);
        }
    }

    /// Has every port end its subscriptions, before the module is unloaded.
    pub(crate) fn unsubscribe(&mut self) {
        self.0.iter_mut().for_each(SaClient::unsubscribe);
    }

    pub(super) fn note_lid(&mut self, serial: u32, lid: u16) {
        if let Some(client) = self.client(serial) {
            client.note_lid(lid);
        }
    }

    fn client(&mut self, serial: u32) -> Option<&mut SaClient> {
        let mut clients = self.0.iter_mut();
        clients.find(|client| client.port.serial == serial)
    }

    /// Fails with `ENODEV` if the port has gone, and with `ENETDOWN` if it is not active.
    pub(super) fn active_client(&mut self, serial: u32) -> Result<&mut SaClient> {
        let client = self.client(serial).ok_or(ENODEV)?;
        client.port.has_sa().then_some(client).ok_or(ENETDOWN)
    }

    /// Sends each port's own requests, and those of queued fetches as far as there is room.
    pub(super) fn send(&mut self, cx: &Context, pending: &mut Pending, next_run: &mut Deadline) {
        for client in &mut self.0 {
            client.check_silence(cx, next_run);
            client.send_own_requests(cx, &mut pending.refresher, next_run);
            send_requests(cx, pending, client);
            // The requests may have started the timer for the SA's silence.
            client.check_silence(cx, next_run);
            send_confirmations(cx, pending, client);
        }
    }

    /// Takes the replies and timeouts that the MAD agents have collected.
    pub(crate) fn handle_completions(&mut self, cx: &Context, pending: &mut Pending) {
        for client in &mut self.0 {
            while let Some((key, reply)) = client.next_reply(cx) {
                handle_reply(cx, pending, client, &key, reply.as_ref());
            }
            while let Some((key, is_confirmed)) = client.confirmer().and_then(Confirmer::poll) {
                pending.complete_confirmation(cx, &key, is_confirmed);
            }
        }
    }
}

fn send_requests(cx: &Context, pending: &mut Pending, client: &mut SaClient) {
    while let Some(key) = client.next_request() {
        let Some(fetch) = pending.fetch_at(&key, Stage::Queued) else {
            continue;
        };
        // An event from here on invalidates the answer.
        fetch.asked = cx.cache.stamp();
        let pattern = fetch
            .pattern
            .unwrap_or_else(|| Pattern::of(&key, &fetch.hints));
        let mad = pattern.request(key.kind == Kind::Table);
        let sent = client.send(SaRequest::Fetch(key), mad, fetch.attempts);
        trace_fetch(&cx.cache, trace::ask, &key, Source::Sa, sent);
        pending.fetches.set_stage_or_retry(&key, Stage::Sent, sent);
    }
}

fn send_confirmations(cx: &Context, pending: &mut Pending, client: &mut SaClient) {
    while let Some(key) = client.next_confirmation() {
        let Some(fetch) = pending.fetch_at(&key, Stage::Queued) else {
            continue;
        };
        let sent = match (fetch.path_to_confirm, client.confirmer()) {
            (Some(path), Some(confirmer)) => confirmer.send(&key, path),
            _ => Err(ENETDOWN),
        };
        match sent {
            // A path that cannot even be sent along counts as not confirmed.
            Err(error) if error != ENOMEM => pending.complete_confirmation(cx, &key, false),
            _ => pending.fetches.set_stage_or_retry(&key, Stage::Sent, sent),
        }
    }
}

fn records(reply: &MadReply) -> impl Iterator<Item = PathRecord> + '_ {
    sa::records(reply.segments(), reply.len()).map(|record| PathRecord::unpack(&record))
}

/// Handles the SA's reply to the fetch for `key`, or with `None` the request's timeout.
fn handle_reply(
    cx: &Context,
    pending: &mut Pending,
    client: &mut SaClient,
    key: &Key,
    reply: Option<&MadReply>,
) {
    let Some(fetch) = pending.fetches.get_at(key, Stage::Sent) else {
        return;
    };
    let (asked, hints) = (fetch.asked, fetch.hints);
    let value = match reply.map(|reply| (Status::of(reply.first()), reply)) {
        Some((Status::Success, reply)) if key.kind == Kind::Table => {
            return handle_table(cx, pending, client, key, asked, reply);
        }
        Some((Status::Success, reply)) => match records(reply).next() {
            Some(record) if key.kind == Kind::Verbatim => {
                return handle_verbatim(cx, pending, &client.port, key, asked, record);
            }
            Some(mut record) if record.dgid == key.dest && record.dlid() != 0 => {
                client.port.strip_echoed_hints(&hints, &mut record);
                client.note_lid(record.dlid());
                Value::InfiniBandPath(record.details())
            }
            _ => return handle_refusal(cx, pending, key, asked),
        },
        Some((Status::Absent, _)) if key.kind == Kind::Table => Value::Table(0),
        Some((Status::Absent, _)) => Value::Negative(EHOSTUNREACH),
        Some((Status::Refused, _)) => return handle_refusal(cx, pending, key, asked),
        busy_or_timeout => {
            // The timeout itself backs off, so after a timeout there is no further pause.
            let pause_ms = busy_or_timeout.map_or(0, |_| {
                let delay_ms = backoff::delay_ms(BUSY_MS, fetch.attempts, BUSY_MAX_MS);
                backoff::with_jitter(delay_ms, random::u32())
            });
            fetch.attempts = fetch.attempts.saturating_add(1);
            let stage = Stage::Paused(now_ms() + pause_ms);
            return pending.fetches.set_stage(key, stage);
        }
    };
    pending.complete(cx, key, Entry::new(value, Source::Sa, asked));
}

/// The SA has refused a request, or its reply makes no sense. That fails the fetch, unless an event
/// since `asked` would have outdated any other answer too.
fn handle_refusal(cx: &Context, pending: &mut Pending, key: &Key, asked: Stamp) {
    let refusal = Entry::new(Value::Negative(EIO), Source::Sa, asked);
    match cx.cache.validity(&cx.cache.view(), key, &refusal) {
        Validity::Valid => pending.fail(cx, key, EIO),
        _ => pending.fetches.restart(key),
    }
}

/// No entry can hold a verbatim query's whole record, so the fetch's only waiter gets it directly.
fn handle_verbatim(
    cx: &Context,
    pending: &mut Pending,
    port: &PortView,
    key: &Key,
    asked: Stamp,
    record: PathRecord,
) {
    // The key does not name the destination, so the check in `complete` would not be enough.
    if port.invalidations.validity(Some(&record.dgid), asked) != Validity::Valid {
        return pending.fetches.restart(key);
    }
    let fetch = pending.fetches.get(key);
    if let Some(&id) = fetch.and_then(|fetch| fetch.waiters.first()) {
        pending.answer(id, Ok(Answer::Path(port.path(record, Source::Sa))));
    }
    let value = Value::InfiniBandPath(record.details());
    pending.complete(cx, key, Entry::new(value, Source::Sa, asked));
}

/// Installs the paths of a table.
fn handle_table(
    cx: &Context,
    pending: &mut Pending,
    client: &mut SaClient,
    table: &Key,
    asked: Stamp,
    reply: &MadReply,
) {
    let port = &client.port;
    if port.invalidations.validity(None, asked) != Validity::Valid {
        return pending.fetches.restart(table);
    }
    let fetch = pending.fetches.get(table);
    // A table that nobody waits for only refreshes the paths that are cached, and adds none.
    let is_refresh = fetch.is_none_or(|fetch| fetch.waiters.is_empty());
    let (mut installed, mut size, mut highest_lid) = (0, 0, 0);
    let fits = |record: &PathRecord| record.sgid == table.source && port.accepts_record(record);
    for record in records(reply).filter(fits) {
        size += 1;
        highest_lid = record.dlid().max(highest_lid);
        let key = Key::path(port.serial, table.source, record.dgid, table.pkey);
        let entry = Entry::new(Value::InfiniBandPath(record.details()), Source::Sa, asked);
        let is_valid = port.invalidations.validity(Some(&record.dgid), asked) == Validity::Valid;
        let outcome = cx.cache.paths.with(|entries| {
            // A table may have several paths to one port. A single query would get the first.
            let old = entries.get(&key);
            let is_wanted = old.map_or(!is_refresh, |old| old.asked != asked);
            (is_valid && is_wanted).then(|| entries.install(&cx.cache, &key, entry))
        });
        if let Some(outcome) = outcome {
            installed += u32::from(outcome.is_ok());
            pending.note_installed(cx, &key, &entry, outcome);
        }
        cond_resched();
    }
    if let Some(queue) = pending.refresher.queue(port.serial) {
        queue.on_table(table, size, is_refresh);
    }
    client.note_lid(highest_lid);
    cx.report_everything();
    if is_refresh {
        // The table's own entry would claim that the cache has all its paths.
        pending.abort(cx, table, ECANCELED);
    } else {
        let entry = Entry::new(Value::Table(installed), Source::Sa, asked);
        pending.complete(cx, table, entry);
    }
}
