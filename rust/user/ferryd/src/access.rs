// SPDX-License-Identifier: GPL-2.0

//! Who may resolve, who may force an SA query, and at what rate.

use nix::unistd::{Group, User};
use serde::Deserialize;

use crate::{fair::Rate, peer::Peer};

const DEFAULT_RATE: u32 = 200;
const DEFAULT_TOTAL_RATE: u32 = 1000;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub resolve: bool,
    pub query_sa: bool,
    /// Of the requests that the cache cannot answer. Root has none.
    pub rate: Option<Rate>,
}

#[derive(Debug)]
pub struct Rule {
    /// The user and group IDs; `None` for everybody.
    members: Option<(Vec<u32>, Vec<u32>)>,
    grant: Grant,
}

impl Rule {
    /// Looks the names up, which may block.
    pub fn new(text: RuleText) -> Result<Self, String> {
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
) -> Result<Vec<u32>, String> {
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

    pub fn names_group(&self, group: u32) -> bool {
        let mut members = self.rules.iter().filter_map(|rule| rule.members.as_ref());
        members.any(|(_, groups)| groups.contains(&group))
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
