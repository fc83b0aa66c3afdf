// SPDX-License-Identifier: GPL-2.0

//! What a namespace has learnt of the addresses that it connects to, so that no connection waits
//! twice for a host without Ferry.
//!
//! An address counts as being without Ferry only once TCP has reached it where Ferry failed. A host
//! that is down, or whose server has not started, therefore gets Ferry as soon as it is up.

use crate::{
    namespace::{Lease, Namespace},
    wire::{self, Reason},
};
use core::net::IpAddr;
use ferry::{Channel, ChannelRef, Dest, Handler};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{Arc, Mutex},
    time::{Instant, Monotonic},
};

/// The most addresses that a namespace remembers.
const ENTRIES_MAX: usize = 4096;
/// How long a refusal is believed. Asking again costs only a round trip.
const REFUSAL_MS: i64 = 1000;
/// The least time between probes of a silent address, and the time that a probe has.
const PROBE_MS: u32 = 10_000;

/// How to connect to an address.
pub(crate) enum Advice {
    /// The address has answered before, so Ferry is worth waiting for.
    Ferry,
    /// Try Ferry, briefly.
    Unknown,
    Tcp(Reason),
}

struct Entry {
    /// Why Ferry failed, or `None` if the address has Ferry.
    failure: Option<Reason>,
    since: Instant<Monotonic>,
    /// Asks a silent address again, while connections go on using TCP.
    probe: Option<Channel<Probe>>,
}

/// One namespace's addresses. Process context.
#[pin_data]
pub(crate) struct Peers {
    #[pin]
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    entries: RBTree<IpAddr, Entry>,
    len: usize,
}

impl Table {
    /// Without memory the address stays unknown, which costs only time.
    fn set(&mut self, ip: IpAddr, failure: Option<Reason>) -> Option<&mut Entry> {
        let entry = Entry {
            failure,
            since: Instant::now(),
            probe: None,
        };
        if let Some(old) = self.entries.get_mut(&ip) {
            *old = entry;
            return self.entries.get_mut(&ip);
        }
        if self.len >= ENTRIES_MAX {
            // The new address's neighbour is as good as a random choice.
            let next = self
                .entries
                .cursor_lower_bound(&ip)
                .or(self.entries.cursor_front());
            let evicted = *next?.current().0;
            self.remove(evicted);
        }
        self.entries
            .try_create_and_insert(ip, entry, GFP_KERNEL_ACCOUNT)
            .ok()?;
        self.len += 1;
        self.entries.get_mut(&ip)
    }

    fn remove(&mut self, ip: IpAddr) {
        self.len -= usize::from(self.entries.remove(&ip).is_some());
    }
}

impl Entry {
    /// The caller holds the table's lock, which keeps the probe's answer back until it is stored.
    fn start_probe(&mut self, ip: IpAddr, lease: &Lease) {
        let probe = Probe {
            ip,
            namespace: lease.namespace.clone(),
        };
        let options = wire::channel_options(PROBE_MS);
        let target = Dest::Ip(ip).into();
        self.since = Instant::now();
        self.probe = lease.connect(&target, &[], &options, probe).ok();
    }
}

impl Peers {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { table <- new_mutex!(Table::default()) })
    }

    pub(crate) fn advise(&self, ip: IpAddr, lease: &Lease) -> Advice {
        let mut table = self.table.lock();
        let Some(entry) = table.entries.get_mut(&ip) else {
            return Advice::Unknown;
        };
        let age_ms = entry.since.elapsed().as_millis();
        match entry.failure {
            None => Advice::Ferry,
            Some(Reason::NoAnswer) => {
                if age_ms > PROBE_MS.into() {
                    entry.start_probe(ip, lease);
                }
                Advice::Tcp(Reason::NoAnswer)
            }
            Some(reason) if age_ms < REFUSAL_MS => Advice::Tcp(reason),
            Some(_) => Advice::Unknown,
        }
    }

    /// The sockets' service at `ip` has answered, or has connected to us.
    pub(crate) fn note_answer(&self, ip: IpAddr) {
        self.table.lock().set(ip, None);
    }

    /// Ferry has failed to reach `ip`, so the address is no longer worth a long wait.
    pub(crate) fn note_failure(&self, ip: IpAddr) {
        let mut table = self.table.lock();
        if table
            .entries
            .get(&ip)
            .is_some_and(|entry| entry.failure.is_none())
        {
            table.remove(ip);
        }
    }

    /// TCP has reached `ip` after Ferry failed for `reason`.
    pub(crate) fn note_tcp_only(&self, ip: IpAddr, reason: Reason, lease: &Lease) {
        let mut table = self.table.lock();
        // Another connection has had an answer since, or has started the probe.
        let known = table.entries.get(&ip).map(|entry| entry.failure);
        if let Some(None | Some(Reason::NoAnswer)) = known {
            return;
        }
        match reason {
            // The peer may only have been slow.
            Reason::NoAnswer => {
                if let Some(entry) = table.set(ip, Some(reason)) {
                    entry.start_probe(ip, lease);
                }
            }
            Reason::NoFerry | Reason::NotAdmitted => _ = table.set(ip, Some(reason)),
            _ => {}
        }
    }

    fn end_probe(&self, ip: IpAddr, error: Error) {
        let mut table = self.table.lock();
        match error {
            EACCES => _ = table.set(ip, None),
            // A node has answered, so a connection can ask for itself without a long wait. That is
            // not so after `ECONNREFUSED`, which takes a second on iWARP.
            ENOENT | EPERM | EKEYREJECTED => table.remove(ip),
            _ => {
                if let Some(entry) = table.entries.get_mut(&ip) {
                    entry.probe = None;
                }
            }
        }
    }
}

/// The handler of a channel with no connect data, which the sockets' service always refuses.
struct Probe {
    ip: IpAddr,
    namespace: Arc<Namespace>,
}

#[vtable]
impl Handler for Probe {
    type OperationTag = ();
    type BufferTag = ();

    fn connected(&mut self, _: &ChannelRef<Self>) {
        self.namespace.peers.end_probe(self.ip, EPROTO);
    }

    fn disconnected(&mut self, _: &ChannelRef<Self>, error: Error) {
        self.namespace.peers.end_probe(self.ip, error);
    }
}
