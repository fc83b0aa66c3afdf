// SPDX-License-Identifier: GPL-2.0

//! The SA's proxy: clients' read-only queries, cached, merged and paced.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use ferry_netlink::{Errno, Error, PathRecord, Port, Result};
use tokio::{
    sync::watch,
    task,
    time::{sleep_until, timeout, Instant},
};

use super::{
    records::{ClassPortInfo, NodeRecord},
    Connection, Reply, Request,
};
use crate::{caller::Caller, lock, port_id::PortId, shares::Account, stats::Stat};

/// How long a reply is served again, besides the time that [`RECORDS_PER_SECOND`] gives it.
const LIFETIME: Duration = Duration::from_secs(2);
/// The most that the searches of users other than root may take from the SA, all together.
const RECORDS_PER_SECOND: u32 = 5000;
/// After each search of theirs, the SA is left alone for this many times as long as it took.
const PAUSE_FACTOR: u32 = 4;
const PAUSE_MAX: Duration = Duration::from_secs(10);
const CACHE_BYTES_MAX: usize = 64 << 20;
/// What an entry counts for besides its reply. It also bounds the number of entries.
const ENTRY_BYTES: usize = 4096;
const GET_TIMEOUT: Duration = Duration::from_secs(4);
const TABLE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a search waits for its turn.
const QUEUE_TIME_MAX: Duration = Duration::from_secs(15);

/// The SA shows each port only what its partitions allow, so a reply holds for one port.
type Key = (PortId, Request);
type Outcome = Result<Arc<Reply>>;

/// A request that is on its way, or that has been answered.
struct Entry {
    outcome: watch::Receiver<Option<Outcome>>,
    /// `None` while the request is on its way.
    expires: Option<Instant>,
    bytes: usize,
}

impl Entry {
    fn is_live(&self, now: Instant) -> bool {
        self.expires.is_none_or(|expires| now < expires)
    }
}

/// The `Daemon` owns the only instance, and only the main thread uses it.
#[derive(Default)]
pub struct Proxy {
    entries: Mutex<HashMap<Key, Entry>>,
    /// Held while the SA searches for a user. It says when the next search may begin.
    next_search: tokio::sync::Mutex<Option<Instant>>,
}

/// Whether the request shows more of the fabric than resolving names and paths does.
fn needs_query_sa(request: &Request) -> bool {
    let is_resolving = request.is_for::<NodeRecord>()
        || request.is_for::<PathRecord>()
        || request.is_for::<ClassPortInfo>();
    request.is_trusted() || !is_resolving
}

fn time_for(reply: &Reply) -> Duration {
    Duration::from_secs(reply.count() as u64) / RECORDS_PER_SECOND
}

impl Proxy {
    /// Answers from the cache, joins an equal request that is on its way, or asks the SA.
    pub async fn ask(&self, caller: &Caller, port: &Port, request: Request) -> Outcome {
        caller.check(needs_query_sa(&request))?;
        if request.is_for_all_paths() {
            let cause = "a query for paths has to name a source or a destination";
            return Err(Error::new(Errno::E2BIG, cause));
        }
        caller.daemon.stats.count(Stat::ProxyQueries);
        let key = (PortId::of(port), request);
        let mut outcome = match self.find(&key) {
            Some(outcome) => outcome,
            None => self.start(caller, port, key).await?,
        };
        let outcome = outcome.wait_for(Option::is_some).await.ok();
        let outcome = outcome.and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(Errno::ECANCELED.into()))
    }

    /// Forgets the replies through a port, whose subnet has changed.
    pub fn forget(&self, port: PortId) {
        lock(&self.entries).retain(|(own, _), entry| *own != port || entry.expires.is_none());
    }

    fn find(&self, key: &Key) -> Option<watch::Receiver<Option<Outcome>>> {
        let entries = lock(&self.entries);
        let entry = entries
            .get(key)
            .filter(|entry| entry.is_live(Instant::now()));
        entry.map(|entry| entry.outcome.clone())
    }

    /// Fetches in a task of its own, since other clients may come to wait for the same reply.
    async fn start(
        &self,
        caller: &Caller,
        port: &Port,
        key: Key,
    ) -> Result<watch::Receiver<Option<Outcome>>> {
        caller.charge()?;
        let waiter = caller.waiter().await?;
        if let Some(outcome) = self.find(&key) {
            return Ok(outcome);
        }
        let (sender, outcome) = watch::channel(None);
        let entry = Entry {
            outcome: outcome.clone(),
            expires: None,
            bytes: 0,
        };
        lock(&self.entries).insert(key.clone(), entry);

        let (caller, port) = (caller.clone(), port.clone());
        tokio::spawn(async move {
            let _waiter = waiter;
            let proxy = &caller.daemon.proxy;
            let fetched = proxy.fetch_in_turn(&caller, port, key.1.clone()).await;
            proxy.finish(key, &fetched);
            sender.send_replace(Some(fetched));
        });
        Ok(outcome)
    }

    async fn fetch_in_turn(&self, caller: &Caller, port: Port, request: Request) -> Outcome {
        if request.is_cheap() || caller.account == Account::ROOT {
            return fetch(caller, port, request).await;
        }
        let turn = async {
            let next_search = self.next_search.lock().await;
            if let Some(time) = *next_search {
                sleep_until(time).await;
            }
            next_search
        };
        let busy = |_| Error::new(Errno::EBUSY, "too many queries are waiting for the SA");
        let mut next_search = timeout(QUEUE_TIME_MAX, turn).await.map_err(busy)?;
        let began = Instant::now();
        let outcome = fetch(caller, port, request).await;
        // A search that finds nothing is work for the SA too.
        let pause = (began.elapsed() * PAUSE_FACTOR).min(PAUSE_MAX);
        *next_search = Some(
            Instant::now()
                + outcome
                    .as_deref()
                    .map_or(pause, |reply| pause.max(time_for(reply))),
        );
        outcome
    }

    /// Keeps the reply, if it says something that lasts and there is room.
    fn finish(&self, key: Key, outcome: &Outcome) {
        let (mut entries, now) = (lock(&self.entries), Instant::now());
        entries.retain(|_, entry| entry.is_live(now));
        let used: usize = entries.values().map(|entry| entry.bytes).sum();
        match (outcome, entries.get_mut(&key)) {
            (Ok(reply), Some(entry))
                if !reply.is_busy() && used + reply.size() + ENTRY_BYTES <= CACHE_BYTES_MAX =>
            {
                entry.expires = Some(now + LIFETIME + time_for(reply));
                entry.bytes = reply.size() + ENTRY_BYTES;
            }
            _ => drop(entries.remove(&key)),
        }
    }
}

async fn fetch(caller: &Caller, port: Port, request: Request) -> Outcome {
    caller.daemon.stats.count(Stat::ProxyRequests);
    let time_limit = if request.is_table() {
        TABLE_TIMEOUT
    } else {
        GET_TIMEOUT
    };
    let asking = task::spawn_blocking(move || Connection::open(&port)?.ask(&request, time_limit));
    let reply = asking
        .await
        .map_err(|error| Error::new(Errno::EIO, error.to_string()))?;
    reply.map(Arc::new)
}
