// SPDX-License-Identifier: GPL-2.0

//! The access rules: who may resolve, who may force an SA query, and at what rate.

use ferry_netlink::Errno;
use nix::unistd::{Group, User};
use serde::Deserialize;

use crate::{credentials::Credentials, shares::Rate};

const DEFAULT_RATE: u32 = 200;
const DEFAULT_TOTAL_RATE: u32 = 1000;

/// An `[[access]]` table of `ferryd.toml`, before its names are looked up.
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

/// A user or a group.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a name or a numeric ID")]
enum Identity {
    Number(u32),
    Name(String),
}

/// What a client may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub resolve: bool,
    pub query_sa: bool,
    /// The limit on queries that miss the cache. Root has no limit.
    pub rate: Option<Rate>,
}

/// An `[[access]]` table, with its names turned into IDs.
#[derive(Debug)]
pub struct Rule {
    /// The user and group IDs; `None` for everybody.
    members: Option<(Vec<u32>, Vec<u32>)>,
    grant: Grant,
}

impl Rule {
    /// Looks the user and group names up in NSS, which may block.
    pub fn new(text: RuleText) -> Result<Self, String> {
        if text.resolve == Some(false) && text.query_sa {
            return Err("query-sa needs resolve".into());
        }
        let is_for_everybody = text.users.is_none() && text.groups.is_none();
        let users = ids("user", text.users, |name| {
            Ok(User::from_name(name)?.map(|user| user.uid.into()))
        })?;
        let groups = ids("group", text.groups, |name| {
            Ok(Group::from_name(name)?.map(|group| group.gid.into()))
        })?;
        let rate = Rate::new(text.rate.unwrap_or(DEFAULT_RATE), text.burst);
        Ok(Self {
            members: (!is_for_everybody).then_some((users, groups)),
            grant: Grant {
                resolve: text.resolve.unwrap_or(true),
                query_sa: text.query_sa,
                rate: Some(rate),
            },
        })
    }

    fn applies_to(&self, credentials: &Credentials) -> bool {
        let is_member = |group| credentials.groups.contains(group);
        self.members.as_ref().is_none_or(|(users, groups)| {
            users.contains(&credentials.uid) || groups.iter().any(is_member)
        })
    }
}

/// Turns users or groups into IDs. A name that `find` does not know may be a quoted number.
fn ids(
    kind: &str,
    identities: Option<Vec<Identity>>,
    find: impl Fn(&str) -> nix::Result<Option<u32>>,
) -> Result<Vec<u32>, String> {
    let id = |identity| match identity {
        Identity::Number(id) => Ok(id),
        Identity::Name(name) => {
            let failure =
                |errno: Errno| format!("cannot look up the {kind} '{name}': {}", errno.desc());
            let found = find(&name).map_err(failure)?.or(name.parse().ok());
            found.ok_or(format!("there is no {kind} '{name}'"))
        }
    };
    identities.into_iter().flatten().map(id).collect()
}

/// All the access rules. Each `Setup` owns one policy, which never changes.
#[derive(Debug)]
pub struct Policy {
    rules: Vec<Rule>,
    /// The limit for all users together, since one person can hold many user IDs.
    pub total: Rate,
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

    /// Whether any rule lists this group.
    pub fn names_group(&self, group: u32) -> bool {
        let mut members = self.rules.iter().filter_map(|rule| rule.members.as_ref());
        members.any(|(_, groups)| groups.contains(&group))
    }

    /// Root may do anything. Any other user gets the grant of the first rule that applies, and is
    /// refused if no rule does.
    pub fn grant(&self, credentials: &Credentials) -> Grant {
        let is_root = credentials.uid == 0;
        let applies = |rule: &&Rule| !is_root && rule.applies_to(credentials);
        match self.rules.iter().find(applies) {
            Some(rule) => rule.grant,
            None => Grant {
                resolve: is_root,
                query_sa: is_root,
                rate: None,
            },
        }
    }
}
