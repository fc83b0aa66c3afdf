// SPDX-License-Identifier: GPL-2.0

//! The names and addresses that the kernel has from this daemon.
//!
//! The kernel can be told to drop one destination or everything, preloaded paths included. So to
//! take back just the answers that an event has made wrong, the daemon has to remember them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use ferry_netlink::{
    path::{Destination, Query},
    port::Port,
};

use crate::{
    fair::{self, Account, Permit, Pool},
    port_id::PortId,
    steering::{self, Assignment},
};

/// The longest that an answer lives if there is no room to remember it.
const UNRECORDED_LIFETIME: Duration = Duration::from_secs(60);
/// The highest `path_ttl_ms`, for an answer whose lifetime is left to the kernel.
const LIFETIME_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Stands for a question in [`Given`].
pub type Key = u64;

struct Record {
    query: Query,
    /// A port of the device that the question named. The kernel's entry stays with that device.
    device: Option<PortId>,
    /// From [`steering::grounds`].
    grounds: u64,
    expires: Instant,
    _room: Permit,
}

pub struct Given {
    records: HashMap<Key, Record>,
    hasher: RandomState,
    room: Pool,
    swept: Instant,
}

impl Default for Given {
    fn default() -> Self {
        Self {
            records: HashMap::new(),
            hasher: RandomState::new(),
            room: Pool::new(fair::REMEMBERED_ANSWERS),
            swept: Instant::now(),
        }
    }
}

impl Given {
    /// Remembers an answer that is to have `lifetime`, and returns the lifetime that it may have.
    pub fn record(
        &mut self,
        account: Account,
        (query, ports): (&Query, &[Port]),
        grounds: u64,
        lifetime: Option<Duration>,
    ) -> Option<Duration> {
        let now = Instant::now();
        if now.duration_since(self.swept) >= SWEEP_INTERVAL {
            self.records.retain(|_, record| record.expires > now);
            self.swept = now;
        }
        let is_named = |port: &&Port| query.from.device.as_ref() == Some(&port.device);
        let device = ports.iter().find(is_named).map(PortId::of);
        let key = self.hasher.hash_one((
            query.destination.to_string(),
            (device, query.from.port, query.sgid, query.hints.pkey),
        ));
        self.records.remove(&key);
        let longest = lifetime.unwrap_or(LIFETIME_MAX).min(LIFETIME_MAX);
        let Some(room) = self.room.try_acquire(account) else {
            return Some(longest.min(UNRECORDED_LIFETIME));
        };
        let record = Record {
            query: query.clone(),
            device,
            grounds,
            expires: now + longest,
            _room: room,
        };
        self.records.insert(key, record);
        lifetime
    }

    pub fn keys(&self) -> Vec<Key> {
        self.records.keys().copied().collect()
    }

    /// If the answer may be wrong by now, forgets it and returns what has to be withdrawn.
    pub fn review(
        &mut self,
        key: Key,
        providers: &[Assignment],
        ports: &[Port],
    ) -> Option<Destination> {
        let record = self.records.get_mut(&key)?;
        if let Some(port) = record.device.and_then(|device| device.find(ports)) {
            record.query.from.device = Some(port.device.clone());
        }
        if steering::grounds(providers, ports, &record.query) == record.grounds {
            return None;
        }
        let record = self.records.remove(&key)?;
        (record.expires > Instant::now()).then_some(record.query.destination)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fair::Limits,
        testing::{infiniband, name, roce, Site},
    };

    /// The names that are withdrawn if the ports change so, after the kernel has asked for each.
    fn withdrawn(test: &str, change: impl Fn(&mut [Port])) -> Vec<String> {
        let files = [
            ("scoped", "scoped fe80::1"),
            ("dormant", "shadowed fe80::2"),
            (
                "all",
                "shadowed fe80::3\nplain fe80::4\n[pkey=2]\nred fe80::5\n[]\nred fe80::6",
            ),
        ];
        let setup = Site::new(test, &files).setup(
            "[[provider]]\ntype = 'hosts'\nfile = 'scoped'\ndevice = 'a'\n\
             [[provider]]\ntype = 'hosts'\nfile = 'dormant'\ndevice = 'c'\n\
             [[provider]]\ntype = 'hosts'\nfile = 'all'\n\
             [[provider]]\ntype = 'nodes'\n[[provider]]\ntype = 'dns'",
        );
        let mut ports = [infiniband("a", 1), infiniband("b", 2), roce("r", 1)];
        let mut queries = ["scoped", "shadowed", "plain", "red", "node", "node-at-b"].map(name);
        queries[5].from.device = Some("b".into());
        let mut given = Given::default();
        for query in &queries {
            let grounds = steering::grounds(&setup.providers, &ports, query);
            assert_eq!(
                given.record(Account::ROOT, (query, &ports), grounds, None),
                None
            );
        }
        change(&mut ports);
        let keys = given.keys().into_iter();
        let wrong = keys.filter_map(|key| given.review(key, &setup.providers, &ports));
        let mut names: Vec<_> = wrong.map(|it| it.to_string()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_rename_withdraws_the_names_of_the_providers_that_it_concerns() {
        assert_eq!(
            withdrawn("to", |it| it[1].device = "c".into()),
            ["shadowed"]
        );
        assert_eq!(
            withdrawn("from", |it| it[0].device = "z".into()),
            ["scoped"]
        );
    }

    #[test]
    fn an_event_withdraws_only_what_it_has_changed() {
        assert_eq!(withdrawn("address", |it| it[2] = roce("r", 2)), [""; 0]);
        assert_eq!(withdrawn("lid", |it| it[0].lid = 9), [""; 0]);
        assert_eq!(withdrawn("down", |it| it[0].active = false), ["scoped"]);
        assert_eq!(
            withdrawn("pkey", |it| it[0].pkeys.push(0x8002)),
            ["node", "red"]
        );
    }

    #[test]
    fn a_user_who_has_filled_its_share_shortens_only_its_own_answers() {
        let mut given = Given {
            room: Pool::new(Limits {
                user: 1,
                ..fair::REMEMBERED_ANSWERS
            }),
            ..Given::default()
        };
        let mut record = |uid, text| given.record(Account::new(uid), (&name(text), &[]), 0, None);
        assert_eq!([record(7, "a"), record(7, "a")], [None, None]);
        assert_eq!(record(7, "b"), Some(UNRECORDED_LIFETIME));
        assert_eq!([record(8, "b"), record(0, "c")], [None, None]);
    }
}
