// SPDX-License-Identifier: GPL-2.0

//! The daemon's own counters, which `ferry stats --daemon` prints.

use std::sync::atomic::{AtomicU64, Ordering};

use ferry_netlink::Counter;

macro_rules! stats {
    ($($variant:ident: $name:literal, $help:literal;)*) => {
        #[derive(Clone, Copy)]
        pub enum Stat {
            $(#[doc = $help] $variant,)*
        }

        const DESCRIPTIONS: &[(&str, &str)] = &[$(($name, $help),)*];
    };
}

stats! {
    Questions: "questions", "Questions from the kernel.";
    Answers: "answers", "Questions that a provider answered.";
    Late: "late_answers", "Answers for which the kernel had stopped waiting.";
    Preloaded: "preloaded_paths", "Paths that the kernel took from a dump.";
    Withdrawn: "withdrawn_answers", "Names and addresses taken back, because a port had changed or a file had come.";
    Overruns: "overruns", "Times that questions were lost and the daemon attached again.";
    Connections: "connections", "Connections from clients.";
    Refused: "refused_connections", "Connections closed at once, because there were too many.";
    Requests: "requests", "Requests from clients.";
    Denied: "denied", "Requests that the access rules refused.";
    RateLimited: "rate_limited", "Requests beyond a user's rate.";
    ProxyQueries: "proxy_queries", "Clients' queries to the SA that the access rules allowed.";
    ProxyRequests: "proxy_sa_requests", "Those that went to the SA.";
    SnapshotBytes: "snapshot_bytes", "Bytes of snapshots fetched from mirrors.";
    SnapshotUpdates: "snapshot_updates", "Times that a partition's snapshot was replaced by a newer one.";
    SnapshotRefusals: "snapshot_refusals", "Files refused as damaged, forged, replayed or of another fabric.";
    CollectorRequests: "collector_sa_requests", "The collector's requests to the SA.";
    CollectorRecords: "collector_sa_records", "Records in the replies to those.";
    CollectorVersions: "collector_versions", "Versions of partitions that the collector has published.";
    CollectorSamples: "collector_samples", "Paths that the collector has compared with the SA's answer.";
    CollectorMismatches: "collector_mismatches", "Those that were out of date, missing or wrongly shared.";
    Reloads: "reloads", "Reloads that worked.";
    FailedReloads: "failed_reloads", "Reloads that left the old data in force.";
}

/// The value of each [`Stat`]. The `Daemon` owns the only instance.
#[derive(Default)]
pub struct Stats([AtomicU64; DESCRIPTIONS.len()]);

impl Stats {
    pub fn count(&self, stat: Stat) {
        self.add(stat, 1);
    }

    pub fn add(&self, stat: Stat, amount: u64) {
        self.0[stat as usize].fetch_add(amount, Ordering::Relaxed);
    }

    pub fn counters(&self) -> Vec<Counter> {
        let counter = |(&(name, help), value): (&(&str, &str), &AtomicU64)| Counter {
            name: name.into(),
            value: value.load(Ordering::Relaxed),
            help: help.into(),
            gauge: false,
        };
        DESCRIPTIONS.iter().zip(&self.0).map(counter).collect()
    }
}
