// SPDX-License-Identifier: GPL-2.0

//! The counters and histograms that `ferry stats` shows.
//!
//! Code counts through a namespace's [`Account`](crate::account::Account), or through the
//! [`Counter`] itself for what belongs to no namespace.

use crate::os::counter::Counter;

/// How a counter's value behaves.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StatKind {
    /// A count of events, which only grows.
    Total,
    /// A gauge, which goes up and down.
    Level,
}

/// A counter and its description.
pub(crate) struct Stat {
    /// In upper case here, in lower case for users.
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) kind: StatKind,
    pub(crate) counter: Counter,
}

/// Defines a [`Counter`] for each line, and [`ALL`]. `scripts/abi/interfaces.py` reads the lines by
/// pattern.
macro_rules! stats {
    ($($kind:ident $name:ident: $help:literal,)*) => {
        #[expect(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Index { $($name),* }

        $(
            #[doc = $help]
            pub(crate) const $name: Counter = Counter::at::<{ Index::$name as usize }>();
        )*

        pub(crate) const ALL: &[Stat] = &[
            $(Stat { name: stringify!($name), help: $help, kind: StatKind::$kind, counter: $name }),*
        ];
    };
}

stats! {
    Total PATH_HITS: "Questions answered from the cache",
    Total PATH_MISSES: "Questions that the cache could not answer",
    Total PATH_MERGED: "Misses that joined a query in flight",
    Total PATH_STALE: "Hits on a stale entry",
    Total PATH_EVICTED: "Entries dropped for want of room or memory",
    Total PATH_EXPIRED: "Entries dropped for their age",
    Total PATH_INVALIDATED: "Entries dropped because of an event",
    Total PATH_REFRESHED: "Queries that renewed an entry in use",
    Total PATH_REFUSED: "Questions refused because too many were waiting",
    Total PATH_CONFIRMED: "Paths that their destination confirmed for stock ULPs",
    Total PATH_UNCONFIRMED: "Paths whose destination did not answer when asked to confirm them",
    Total PATH_FROM_SA: "Paths that the SA gave",
    Total PATH_FROM_RESOLVER: "Paths, names and addresses that the resolver gave",
    Total PATH_FROM_NEIGHBOUR: "Paths found in the neighbour table",
    Total PATH_FROM_ROUTE: "Paths found in the routing table",
    Level PATH_ENTRIES: "InfiniBand paths in the cache",
    Level ADDRESS_ENTRIES: "Names, and IP addresses with their paths, in the cache",
    Level PATH_WAITING: "Questions that wait for an answer",
    Total SA_REQUESTS: "Requests sent to the SA",
    Total SA_TIMEOUTS: "Requests that the SA did not answer in time",
    Total SA_NOTICES: "Notices received from the SA",
    Total RESOLVER_QUESTIONS: "Questions put to a resolver",
    Total RESOLVER_TIMEOUTS: "Questions that a resolver did not answer in time",
    Level STOCK_RESPONDER: "1 if Ferry answers ib_sa, and 0 if it was loaded with responder=0",
    Total STOCK_ANSWERED: "Queries of ib_sa that Ferry answered",
    Total STOCK_HANDED_BACK: "Queries of ib_sa that Ferry left to it",
    Level SESSIONS: "Sessions with peers",
    Level CHANNELS: "Channels that have not been closed",
    Level QUEUES: "Queue pairs that carry traffic, in all lanes",
    Level MRS: "Memory regions in the pools of those queue pairs",
    Total MESSAGES_SENT: "Messages, requests and replies accepted from clients",
    Total MESSAGES_RECEIVED: "Messages and requests that clients took",
    Total SENDS_BLOCKED: "Sends that found the window or the depth used up",
    Total OUTCOMES_NOT_DELIVERED: "Messages and operations that were certainly not delivered",
    Total OUTCOMES_UNKNOWN: "Messages and operations whose fate is not known",
    Total FRAMES_SENT: "Frames sent",
    Total FRAMES_RECEIVED: "Frames received",
    Total POLL_HITS: "Waits for a completion that polling ended, with no interrupt",
    Total BULK_BYTES: "Bytes that this end read or wrote by RDMA",
    Total BYTES_BOUNCED: "Bytes of bulk data that were copied because their memory was in small pieces",
    Total BYTES_REPLAYED: "Bytes of messages that were sent again on another lane",
    Total LANES_STARTED: "Lanes that began to carry traffic",
    Total LANES_LOST: "Lanes that failed, or that the peer ended",
    Total FAILOVERS: "Lanes that were lost while their session had another",
    Total PEERS_DIED: "Times that a peer was taken for dead",
    Total NODE_ID_CLASHES: "Peers that had the same ID as this node or as another peer",
    Total LANES_NOT_CONNECTED: "Attempts to set a lane up that failed",
    Total LANES_REFUSED: "Requests for a lane that this end refused",
    Total LANES_WITHOUT_MRS: "Lanes on a device that cannot register memory for bulk data",
    Total QUEUES_NOT_CONNECTED: "Attempts to add a queue to a lane that failed",
    Total PROTOCOL_ERRORS: "Lanes ended because the peer broke the protocol",
}

/// The number of buckets that have an upper bound. One more bucket takes all longer times.
const BOUNDED_BUCKETS: usize = 22;
/// The upper bound of the first bucket. Each further bound is double, up to about 8 seconds.
const FIRST_BOUND_NS: u64 = 4000;

/// A histogram of durations. It uses consecutive counters, after those of [`ALL`]: one for the sum,
/// and then one for each bucket.
pub(crate) struct Histogram {
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    /// The sum of all durations, in nanoseconds.
    pub(crate) sum: Counter,
}

impl Histogram {
    pub(crate) fn bounds_ns() -> impl Iterator<Item = u64> {
        (0..BOUNDED_BUCKETS).map(|index| FIRST_BOUND_NS << index)
    }

    pub(crate) fn buckets(&self) -> impl Iterator<Item = Counter> + '_ {
        (0..=BOUNDED_BUCKETS).filter_map(|index| self.sum.offset(1 + index))
    }

    /// The first bucket whose bound is at least `ns`, or else the last bucket.
    pub(crate) fn bucket_of(&self, ns: u64) -> Option<Counter> {
        let doublings = u64::BITS - (ns.saturating_sub(1) / FIRST_BOUND_NS).leading_zeros();
        self.sum.offset(1 + BOUNDED_BUCKETS.min(doublings as usize))
    }
}

pub(crate) const OPERATION_LATENCY: Histogram = Histogram {
    name: "operation_latency",
    help: "From the start of a request, reply, bulk message, read or write until its completion",
    sum: Counter::at::<{ ALL.len() }>(),
};

pub(crate) const PATH_MISS_LATENCY: Histogram = Histogram {
    name: "path_miss_latency",
    help: "From a question that the cache could not answer until its answer or failure",
    sum: Counter::at::<{ ALL.len() + BOUNDED_BUCKETS + 2 }>(),
};

pub(crate) const HISTOGRAMS: [Histogram; 2] = [OPERATION_LATENCY, PATH_MISS_LATENCY];

/// Fails the build if the histograms need more counters than there are.
const _LAST_BUCKET: Counter = Counter::at::<{ ALL.len() + 2 * (BOUNDED_BUCKETS + 2) - 1 }>();
