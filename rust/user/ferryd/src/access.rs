// SPDX-License-Identifier: GPL-2.0

//! Who may resolve, who may force an SA query, and at what rate.

use std::{collections::HashMap, sync::Arc, time::Instant};

use ferry_netlink::{Errno, Error, Result};
use nix::unistd::{Group, User};
use serde::Deserialize;
use tokio::sync::Semaphore;

use crate::peer::Peer;

const DEFAULT_RATE: u32 = 200;
const DEFAULT_TOTAL_RATE: u32 = 1000;
/// Unless a rule says otherwise, an idle user saves up this many seconds of its rate.
const BURST_SECONDS: u32 = 10;

/// What one user can hold of the daemon, so that some is left for the others.
const CONNECTIONS_PER_USER: usize = 1024;
const WAITS_PER_USER: usize = 64;
const PREFETCHES_PER_USER: usize = 4096;
/// Idle accounts are dropped when there are more than this.
const ACCOUNTS_KEPT: usize = 1024;

/// An `[[access]]` table.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct RuleText {
    users: Option<Vec<Identity>>,
    groups: Option<Vec<Identity>>,
    resolve: Option<bool>,
    #[serde(default)]
    query_sa: bool,
    rate: Option<u32>,
    burst: Option<u32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name or a numeric ID")]
enum Identity {
    Number(u32),
    Name(String),
}

/// Requests a second, and how many can be saved up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Rate {
    per_second: u32,
    burst: u32,
}

impl Rate {
    fn new(per_second: u32, burst: Option<u32>) -> Self {
        Self {
            per_second,
            burst: burst.unwrap_or(per_second.saturating_mul(BURST_SECONDS)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub resolve: bool,
    pub query_sa: bool,
    /// Of the requests that the cache cannot answer. Root has none.
    rate: Option<Rate>,
}

#[derive(Debug)]
pub struct Rule {
    /// The user and group IDs; `None` for everybody.
    members: Option<(Vec<u32>, Vec<u32>)>,
    grant: Grant,
}

impl Rule {
    /// Looks the names up, which may block.
    pub fn new(text: RuleText) -> std::result::Result<Self, String> {
        let RuleText {
            users,
            groups,
            resolve,
            query_sa,
            rate,
            burst,
        } = text;
        if resolve == Some(false) && query_sa {
            return Err("query-sa needs resolve".into());
        }
        let is_for_everybody = users.is_none() && groups.is_none();
        let users = ids("user", users, |name| {
            Ok(User::from_name(name)?.map(|it| it.uid.into()))
        })?;
        let groups = ids("group", groups, |name| {
            Ok(Group::from_name(name)?.map(|it| it.gid.into()))
        })?;
        let rate = Some(Rate::new(rate.unwrap_or(DEFAULT_RATE), burst));
        Ok(Self {
            members: (!is_for_everybody).then_some((users, groups)),
            grant: Grant {
                resolve: resolve.unwrap_or(true),
                query_sa,
                rate,
            },
        })
    }

    fn applies_to(&self, peer: &Peer) -> bool {
        self.members.as_ref().is_none_or(|(users, groups)| {
            users.contains(&peer.uid) || groups.iter().any(|group| peer.groups.contains(group))
        })
    }
}

fn ids(
    kind: &str,
    identities: Option<Vec<Identity>>,
    find: impl Fn(&str) -> nix::Result<Option<u32>>,
) -> std::result::Result<Vec<u32>, String> {
    let id = |identity| match identity {
        Identity::Number(id) => Ok(id),
        Identity::Name(name) => match find(&name) {
            Ok(found) => found
                .or(name.parse().ok())
                .ok_or(format!("there is no {kind} '{name}'")),
            Err(errno) => Err(format!(
                "cannot look up the {kind} '{name}': {}",
                errno.desc()
            )),
        },
    };
    identities.into_iter().flatten().map(id).collect()
}

#[derive(Debug)]
pub struct Policy {
    rules: Vec<Rule>,
    /// For all users together, since one person can hold many user IDs.
    total: Rate,
}

impl Policy {
    /// Without rules, everybody may resolve.
    pub fn new(mut rules: Vec<Rule>, total_rate: Option<u32>) -> Self {
        if rules.is_empty() {
            let rate = Some(Rate::new(DEFAULT_RATE, None));
            rules.push(Rule {
                members: None,
                grant: Grant {
                    resolve: true,
                    query_sa: false,
                    rate,
                },
            });
        }
        Self {
            rules,
            total: Rate::new(total_rate.unwrap_or(DEFAULT_TOTAL_RATE), None),
        }
    }

    /// Root may do anything. For others the first rule that names them counts.
    pub fn grant(&self, peer: &Peer) -> Grant {
        let is_root = peer.uid == 0;
        let rule = self
            .rules
            .iter()
            .find(|rule| !is_root && rule.applies_to(peer));
        rule.map_or(
            Grant {
                resolve: is_root,
                query_sa: is_root,
                rate: None,
            },
            |rule| rule.grant,
        )
    }
}

/// A token bucket, which counts what was spent so that a new rate applies at once.
#[derive(Default)]
struct Bucket {
    spent: f64,
    updated: Option<(Instant, Rate)>,
}

impl Bucket {
    fn spent_at(&self, now: Instant) -> f64 {
        let refill = |(then, rate): (Instant, Rate)| {
            now.duration_since(then).as_secs_f64() * f64::from(rate.per_second)
        };
        (self.spent - self.updated.map_or(0.0, refill)).max(0.0)
    }

    fn has_room(&mut self, rate: Rate, now: Instant) -> bool {
        self.spent = self.spent_at(now);
        self.updated = Some((now, rate));
        self.spent + 1.0 <= f64::from(rate.burst)
    }
}

/// One user's share of the daemon.
pub struct Share {
    pub connections: Semaphore,
    /// Requests that wait in the kernel, each on a thread.
    pub waits: Semaphore,
    /// No-delay requests that were answered, and go on in the background.
    pub prefetches: Arc<Semaphore>,
}

struct Account {
    bucket: Bucket,
    share: Arc<Share>,
}

/// What each user has used. It outlives reloads and connections.
#[derive(Default)]
pub struct Accounts {
    users: HashMap<u32, Account>,
    total: Bucket,
}

impl Accounts {
    pub fn share(&mut self, uid: u32) -> Arc<Share> {
        self.account(uid).share.clone()
    }

    fn account(&mut self, uid: u32) -> &mut Account {
        if self.users.len() >= ACCOUNTS_KEPT && !self.users.contains_key(&uid) {
            let now = Instant::now();
            self.users
                .retain(|_, it| Arc::strong_count(&it.share) > 1 || it.bucket.spent_at(now) > 0.0);
        }
        let connections = if uid == 0 {
            Semaphore::MAX_PERMITS
        } else {
            CONNECTIONS_PER_USER
        };
        self.users.entry(uid).or_insert_with(|| Account {
            bucket: Bucket::default(),
            share: Arc::new(Share {
                connections: Semaphore::new(connections),
                waits: Semaphore::new(WAITS_PER_USER),
                prefetches: Arc::new(Semaphore::new(PREFETCHES_PER_USER)),
            }),
        })
    }

    /// Counts a request that the cache cannot answer, or refuses it with EDQUOT.
    pub fn charge(&mut self, policy: &Policy, peer: &Peer, now: Instant) -> Result<()> {
        let Some(rate) = policy.grant(peer).rate else {
            return Ok(());
        };
        let refuse = |who: &str, rate: Rate| {
            let limit = format!(
                "ferryd allows {who} {} uncached requests a second",
                rate.per_second
            );
            Err(Error::new(Errno::EDQUOT, limit))
        };
        if !self.account(peer.uid).bucket.has_room(rate, now) {
            return refuse("this user", rate);
        }
        if !self.total.has_room(policy.total, now) {
            return refuse("all users together", policy.total);
        }
        self.account(peer.uid).bucket.spent += 1.0;
        self.total.spent += 1.0;
        Ok(())
    }
}
