// SPDX-License-Identifier: GPL-2.0

//! The answers for names and addresses that the kernel has from this daemon.
//!
//! The kernel can be told to drop one destination, or everything including the preloaded paths. So
//! to withdraw just the answers that an event has made wrong, the daemon has to remember them.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use ferry_netlink::{Destination, Port, Query};

use crate::{
    dispatch::{self, ConfiguredProvider},
    port_id::PortId,
    shares::{self, Account, Permit, Pool},
};

/// The longest that an answer lives if there is no room to remember it.
const UNRECORDED_LIFETIME: Duration = Duration::from_secs(60);
/// The highest `path_ttl_ms`, for an answer whose lifetime is left to the kernel.
const LIFETIME_MAX: Duration = Duration::from_secs(7 * 24 * 3600);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// The hash of a question's destination, source and P_Key.
pub type AnswerKey = u64;

/// A question that has been answered.
struct AnswerEntry {
    query: Query,
    /// A port of the device that the question named. The kernel's cache entry stays with that
    /// device if the device is renamed.
    device: Option<PortId>,
    /// The [`dispatch::fingerprint`] at the time of the answer.
    fingerprint: u64,
    expires: Instant,
    _permit: Permit,
}

/// The answers that may still be in the kernel's cache. The `Answerer` owns the only table, under a
/// mutex. It is not a cache: no question is answered from it.
pub struct AnswerTable {
    records: HashMap<AnswerKey, AnswerEntry>,
    hasher: RandomState,
    /// Divides the entries among the users.
    quota: Pool,
    swept: Instant,
}

impl Default for AnswerTable {
    fn default() -> Self {
        Self {
            records: HashMap::new(),
            hasher: RandomState::new(),
            quota: Pool::new(shares::REMEMBERED_ANSWERS),
            swept: Instant::now(),
        }
    }
}

impl AnswerTable {
    /// Remembers an answer that is to have `lifetime`. Returns the lifetime to give the kernel,
    /// which is short if the account has no room to remember the answer.
    pub fn record(
        &mut self,
        account: Account,
        query: &Query,
        ports: &[Port],
        fingerprint: u64,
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
        let Some(permit) = self.quota.try_acquire(account) else {
            return Some(longest.min(UNRECORDED_LIFETIME));
        };
        let record = AnswerEntry {
            query: query.clone(),
            device,
            fingerprint,
            expires: now + longest,
            _permit: permit,
        };
        self.records.insert(key, record);
        lifetime
    }

    pub fn keys(&self) -> Vec<AnswerKey> {
        self.records.keys().copied().collect()
    }

    /// If the answer may have become wrong, forgets it and returns the destination to withdraw.
    pub fn revalidate(
        &mut self,
        key: AnswerKey,
        providers: &[ConfiguredProvider],
        ports: &[Port],
    ) -> Option<Destination> {
        let record = self.records.get_mut(&key)?;
        if let Some(port) = record.device.and_then(|device| device.find(ports)) {
            record.query.from.device = Some(port.device.clone());
        }
        if dispatch::fingerprint(providers, ports, &record.query) == record.fingerprint {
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
        shares::Limits,
        testing::{infiniband, name, roce, ConfigDir},
    };

    /// The names that are withdrawn after `change`, if the kernel has asked for each before it.
    fn withdrawn(test: &str, change: impl Fn(&mut [Port])) -> Vec<String> {
        let all = "shadowed fe80::3\nplain fe80::4\n[pkey=2]\nred fe80::5\n[]\nred fe80::6";
        let files = [
            ("scoped", "scoped fe80::1"),
            ("dormant", "shadowed fe80::2"),
            ("all", all),
        ];
        let setup = ConfigDir::new(test, &files).setup(
            "[[provider]]\ntype = 'hosts'\nfile = 'scoped'\ndevice = 'a'\n\
             [[provider]]\ntype = 'hosts'\nfile = 'dormant'\ndevice = 'c'\n\
             [[provider]]\ntype = 'hosts'\nfile = 'all'\n\
             [[provider]]\ntype = 'nodes'\n[[provider]]\ntype = 'dns'",
        );
        let mut ports = [infiniband("a", 1), infiniband("b", 2), roce("r", 1)];
        let mut queries = ["scoped", "shadowed", "plain", "red", "node", "node-at-b"].map(name);
        queries[5].from.device = Some("b".into());
        let mut table = AnswerTable::default();
        for query in &queries {
            let fingerprint = dispatch::fingerprint(&setup.providers, &ports, query);
            let lifetime = table.record(Account::ROOT, query, &ports, fingerprint, None);
            assert_eq!(lifetime, None);
        }
        change(&mut ports);
        let keys = table.keys().into_iter();
        let wrong = keys.filter_map(|key| table.revalidate(key, &setup.providers, &ports));
        let mut names: Vec<_> = wrong.map(|name| name.to_string()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_rename_withdraws_the_names_of_the_providers_that_it_concerns() {
        let names = withdrawn("to", |ports| ports[1].device = "c".into());
        assert_eq!(names, ["shadowed"]);
        let names = withdrawn("from", |ports| ports[0].device = "z".into());
        assert_eq!(names, ["scoped"]);
    }

    #[test]
    fn an_event_withdraws_only_what_it_has_changed() {
        let names = withdrawn("address", |ports| ports[2] = roce("r", 2));
        assert_eq!(names, [""; 0]);
        let names = withdrawn("lid", |ports| ports[0].lid = 9);
        assert_eq!(names, [""; 0]);
        let names = withdrawn("down", |ports| ports[0].active = false);
        assert_eq!(names, ["scoped"]);
        let names = withdrawn("pkey", |ports| ports[0].pkeys.push(0x8002));
        assert_eq!(names, ["node", "red"]);
    }

    #[test]
    fn a_user_who_has_filled_its_share_shortens_only_its_own_answers() {
        let mut table = AnswerTable {
            quota: Pool::new(Limits {
                user: 1,
                ..shares::REMEMBERED_ANSWERS
            }),
            ..AnswerTable::default()
        };
        let mut record = |uid, text| table.record(Account::new(uid), &name(text), &[], 0, None);
        assert_eq!([record(7, "a"), record(7, "a")], [None, None]);
        assert_eq!(record(7, "b"), Some(UNRECORDED_LIFETIME));
        assert_eq!([record(8, "b"), record(0, "c")], [None, None]);
    }
}
