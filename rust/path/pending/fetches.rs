// SPDX-License-Identifier: GPL-2.0

//! The table of fetches. A fetch is the one attempt to get the entry for a key.
//!
//! ```text
//! Starting --> WithResolver --> Queued --> Sent --> completed
//!    ^   '----------------------^  |        ^ |
//!    |                             '> Paced-' |  (only addresses are paced)
//!    '---------------- Paused <---------------'  (a timeout, a busy SA, or no memory)
//! ```
//!
//! An event can send a fetch that is `WithResolver`, `Queued` or `Sent` back to `Starting`.

use super::deadline::{NEVER, RETRY_MS};
use crate::{
    account::{Account, Claim, Resource},
    os::{
        counter::Counter,
        fifo::Fifo,
        index::{Index, Slot},
        net::{Net, NetId},
        task::cond_resched,
        time::now_ms,
    },
    path::{cache::Cache, query::Source},
    proto::path::{
        dest::HostName,
        invalidation::Stamp,
        key::{Hints, Key},
        sa::Pattern,
    },
    rdma::PathDetails,
    settings, stats,
};
use kernel::{
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::Arc,
};

/// Where a fetch is.
///
/// The sources' queues hold only keys, and a key stays queued when its fetch moves on. So a source
/// checks the stage when it takes a key out.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Stage {
    /// In [`Fetches::starting`].
    #[default]
    Starting,
    /// The resolver has been sent the query with this ID.
    WithResolver { id: u64, deadline: u64 },
    /// In the queue of a port's SA client, or waiting for its route to be looked up.
    Queued,
    /// Waiting for its turn to solicit a neighbour.
    Paced,
    /// The SA, the destination or rdma_cm has been asked.
    Sent,
    /// To start again at this time.
    Paused(u64),
}

impl Stage {
    fn due(self) -> u64 {
        match self {
            Self::Paused(time) | Self::WithResolver { deadline: time, .. } => time,
            _ => NEVER,
        }
    }
}

/// There is at most one for each key. [`Fetches`] owns it.
#[derive(Default)]
pub(crate) struct Fetch {
    stage: Stage,
    /// When a source was last asked. The answer's entry gets this stamp.
    pub(crate) asked: Stamp,
    /// The requests that the SA has not answered, or has answered with "busy".
    pub(crate) attempts: u32,
    pub(crate) skips_resolver: bool,
    /// The hints of the first waiter, whether or not they are part of the key.
    pub(crate) hints: Hints,
    /// What a verbatim query asks the SA.
    pub(crate) pattern: Option<Pattern>,
    pub(crate) path_to_confirm: Option<PathDetails>,
    pub(crate) name: Option<KBox<HostName>>,
    /// Holds the namespace of a name or an address.
    pub(crate) net: Option<Net>,
    /// The IDs of the waiters that have joined. Some may have left since.
    pub(crate) waiters: KVVec<u64>,
    /// It is a refresh, or has only waiters that nobody waits for.
    pub(crate) is_in_background: bool,
    pub(super) started: u64,
    /// Its share of the quota of the first waiter's namespace. `None` until it is started.
    claim: Option<Claim>,
}

impl Fetch {
    /// A fetch in the background, with no waiter.
    pub(super) fn new(key: &Key) -> Self {
        Self {
            asked: Stamp::OLDEST,
            hints: key.hints(),
            is_in_background: true,
            started: now_ms(),
            ..Self::default()
        }
    }

    pub(crate) fn stage(&self) -> Stage {
        self.stage
    }

    /// The namespace that the fetch is charged to.
    pub(crate) fn payer(&self) -> NetId {
        let claim = self.claim.as_ref();
        claim.map_or_else(NetId::initial, |claim| claim.account.net)
    }

    /// Counts an event for that namespace.
    pub(crate) fn count(&self, counter: Counter) {
        if let Some(claim) = &self.claim {
            claim.account.inc(counter);
        }
    }
}

/// Fires a tracepoint about the fetch for `key`.
pub(crate) fn trace_fetch(
    cache: &Cache,
    tracepoint: fn(&CStr, u32, &[u8; 16], &CStr, Result),
    key: &Key,
    source: Source,
    result: Result,
) {
    let view = cache.view();
    let port = key.sa_port().and_then(|serial| view.port(serial));
    let name = port.map(|port| port.device.name());
    let device = name.as_ref().map_or(c"", |name| name.as_cstr());
    let source = match source {
        Source::Cache => c"nobody",
        Source::Resolver => c"resolver",
        Source::Sa => c"sa",
        Source::Neighbour => c"neighbour",
        Source::Route => c"route",
    };
    let number = port.map_or(0, |port| port.number);
    tracepoint(device, number, &key.dest.0, source, result);
}

/// An [`Index`] wants a serial number with each key. Here the key alone is unique.
pub(super) const NO_SERIAL: u64 = 1;

/// All fetches, with their timers. Changing a fetch's stage never fails.
#[derive(Default)]
pub(crate) struct Fetches {
    by_key: RBTree<Key, Fetch>,
    /// Every fetch and nothing else, by the time at which its stage ends.
    timers: Index<(u64, Key)>,
    /// The fetches that are with a resolver, by its namespace and the ID of their query.
    by_resolver_query: RBTree<(NetId, u64), Key>,
    starting: Fifo<Key>,
    /// Paced fetches that have got their first waiter in the foreground.
    promoted: Fifo<Key>,
}

impl Fetches {
    pub(crate) fn get(&self, key: &Key) -> Option<&Fetch> {
        self.by_key.get(key)
    }

    pub(crate) fn get_mut(&mut self, key: &Key) -> Option<&mut Fetch> {
        self.by_key.get_mut(key)
    }

    /// The fetch for `key`, if that fetch is at `stage`.
    pub(crate) fn get_at(&mut self, key: &Key, stage: Stage) -> Option<&mut Fetch> {
        self.get_mut(key).filter(|fetch| fetch.stage == stage)
    }

    /// Adds a fetch, and charges it to `account`. There must be no fetch for `key` yet.
    pub(super) fn start(&mut self, key: &Key, mut fetch: Fetch, account: &Arc<Account>) -> Result {
        // Fetches outlive their waiters, so the limit on waiters does not bound them.
        fetch.claim = account.claim(Resource::Fetches, 2 * settings::PATH_MAX_WAITING.get());
        if fetch.claim.is_none() {
            account.inc(stats::PATH_REFUSED);
            return Err(EBUSY);
        }
        let timer = Slot::new(GFP_KERNEL)?;
        self.by_key.try_create_and_insert(*key, fetch, GFP_KERNEL)?;
        self.timers.insert((NEVER, *key), NO_SERIAL, timer);
        self.restart(key);
        Ok(())
    }

    pub(super) fn remove(&mut self, key: &Key) -> Option<Fetch> {
        let fetch = self.by_key.remove(key)?;
        self.forget_resolver_query(key, fetch.stage);
        self.timers.remove((fetch.stage.due(), *key), NO_SERIAL);
        Some(fetch)
    }

    pub(crate) fn set_stage(&mut self, key: &Key, stage: Stage) {
        let Some(fetch) = self.by_key.get_mut(key) else {
            return;
        };
        let old = core::mem::replace(&mut fetch.stage, stage);
        if old.due() != stage.due() {
            self.timers
                .rekey(NO_SERIAL, (old.due(), *key), (stage.due(), *key));
        }
        self.forget_resolver_query(key, old);
    }

    /// Moves a fetch to `stage` if the step that leads there has succeeded, and otherwise has the
    /// fetch start again soon.
    pub(crate) fn set_stage_or_retry(&mut self, key: &Key, stage: Stage, step: Result) {
        match step {
            Ok(()) => self.set_stage(key, stage),
            Err(_) => self.retry_soon(key),
        }
    }

    pub(crate) fn retry_soon(&mut self, key: &Key) {
        self.set_stage(key, Stage::Paused(now_ms() + RETRY_MS));
    }

    /// Has a fetch ask again from the beginning. Its waiters stay with it.
    pub(crate) fn restart(&mut self, key: &Key) {
        let pushed = self.starting.push(*key);
        self.set_stage_or_retry(key, Stage::Starting, pushed);
    }

    /// Restarts the fetches that were queued for the port with this serial number, or sent from it.
    pub(crate) fn restart_on_port(&mut self, serial: u32) {
        let mut next = self.by_key.keys().next().copied();
        while let Some(cursor) = next.and_then(|key| self.by_key.cursor_lower_bound(&key)) {
            let (&key, &Fetch { stage, .. }) = cursor.current();
            next = cursor.peek_next().map(|(key, _)| *key);
            if key.sa_port() == Some(serial) && matches!(stage, Stage::Queued | Stage::Sent) {
                self.restart(&key);
                cond_resched();
            }
        }
    }

    /// Takes the keys of the fetches that are to start.
    pub(crate) fn take_starting(&mut self) -> Fifo<Key> {
        core::mem::take(&mut self.starting)
    }

    /// A waiter that somebody waits for has joined the fetch.
    pub(super) fn move_to_foreground(&mut self, key: &Key) {
        let Some(fetch) = self.by_key.get_mut(key) else {
            return;
        };
        if core::mem::take(&mut fetch.is_in_background) && fetch.stage == Stage::Paced {
            let pushed = self.promoted.push(*key);
            self.set_stage_or_retry(key, Stage::Paced, pushed);
        }
    }

    pub(crate) fn take_promoted(&mut self) -> Option<Key> {
        self.promoted.pop()
    }

    /// Has `send` give the resolver of its namespace the query `id`, and moves the fetch to
    /// [`Stage::WithResolver`]. After an error nothing has changed.
    pub(crate) fn send_to_resolver(
        &mut self,
        key: &Key,
        id: u64,
        deadline: u64,
        send: impl FnOnce(&Fetch) -> Result,
    ) -> Result {
        let fetch = self.by_key.get(key).ok_or(ENOENT)?;
        let memory = RBTreeNode::new((Self::resolver_net(key), id), *key, GFP_KERNEL)?;
        send(fetch)?;
        self.set_stage(key, Stage::WithResolver { id, deadline });
        self.by_resolver_query.insert(memory);
        Ok(())
    }

    /// The namespace whose resolver is asked about `key`.
    pub(crate) fn resolver_net(key: &Key) -> NetId {
        key.scope()
            .map_or_else(NetId::initial, |scope| NetId(scope.net))
    }

    fn forget_resolver_query(&mut self, key: &Key, stage: Stage) {
        if let Stage::WithResolver { id, .. } = stage {
            self.by_resolver_query
                .remove(&(Self::resolver_net(key), id));
        }
    }

    /// The key of the fetch that waits for the resolver of `net` to answer the query `id`.
    pub(crate) fn with_resolver(&self, net: NetId, id: u64) -> Option<Key> {
        self.by_resolver_query.get(&(net, id)).copied()
    }

    /// Restarts the fetches that wait for the resolver of `net`, which has gone or been replaced.
    pub(crate) fn restart_with_resolver(&mut self, net: NetId) {
        while let Some(cursor) = self.by_resolver_query.cursor_lower_bound(&(net, 0)) {
            let (&query, &key) = cursor.current();
            if query.0 != net {
                break;
            }
            self.by_resolver_query.remove(&query);
            self.restart(&key);
        }
    }

    /// A fetch whose stage has ended by `now`. The caller has to move the fetch on.
    pub(crate) fn first_overdue(&self, now: u64) -> Option<(Key, &Fetch)> {
        let ((_, key), _) = self.timers.first().filter(|((due, _), _)| *due <= now)?;
        Some((key, self.by_key.get(&key)?))
    }

    pub(super) fn next_due(&self) -> u64 {
        if !self.starting.is_empty() || !self.promoted.is_empty() {
            return 0;
        }
        self.timers.first().map_or(NEVER, |((due, _), _)| due)
    }
}
