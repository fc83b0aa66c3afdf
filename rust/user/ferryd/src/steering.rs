// SPDX-License-Identifier: GPL-2.0

//! Takes each of the kernel's questions to the providers that are assigned to
//! its port and partition, in order, until one answers.

#[cfg(test)]
mod tests;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Mutex,
    time::Duration,
};

use anyhow::anyhow;
use ferry_netlink::{
    path::{Destination, Query, Selection},
    port::{partition, Port},
    resolver::{Answer, Target, Topic},
    Errno, Error,
};
use log::Level;
use tokio::time::{timeout, Instant};

use crate::{
    fair::Sponsor,
    formats::Place,
    lock,
    logging::Throttle,
    provider::{Ambiguous, Forecast, Provider, Request},
};

/// For a question that does not say how long the kernel waits.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(5);
/// How long an answer lives if a provider that outranks its own has failed.
const DOUBTFUL_LIFETIME: Duration = Duration::from_secs(2);

/// The ports and the partition that a provider speaks for; by default, all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub device: Option<String>,
    pub port: Option<u32>,
    pub pkey: Option<u16>,
}

impl Scope {
    pub fn covers(&self, port: &Port) -> bool {
        port.matches(self.device.as_deref(), self.port)
            && self.pkey.is_none_or(|pkey| port.membership(pkey).is_some())
    }

    /// The request for a provider with this scope; `None` if the query is outside it.
    fn narrow<'a>(
        &self,
        query: &Query,
        all_ports: &'a [Port],
        sponsor: Option<&'a Sponsor>,
    ) -> Option<Request<'a>> {
        if query
            .hints
            .pkey
            .zip(self.pkey)
            .is_some_and(|(a, b)| partition(a) != partition(b))
        {
            return None;
        }
        let suits = |port: &&Port| port.active && query.allows(port) && self.covers(port);
        let ports: Vec<_> = all_ports.iter().filter(suits).collect();
        let mut query = query.clone();
        query.hints.pkey = query.hints.pkey.or(self.pkey);
        (!ports.is_empty() || *self == Self::default()).then_some(Request {
            query,
            ports,
            all_ports,
            sponsor,
        })
    }

    /// Keeps the kernel from reaching the answer's GID from outside the scope.
    fn confine(&self, answer: &mut Answer, request: &Request) {
        if !matches!(answer.target, Target::Gid(_)) {
            return;
        }
        answer.pkey = self.pkey.or(answer.pkey);
        if answer.from == Selection::default() {
            answer.from = Selection {
                device: self.device.clone(),
                port: self.port,
            };
        }
        if let (None, Some(_), Some(&port)) =
            (&answer.from.device, self.port, request.ports.first())
        {
            answer.from = port.into();
        }
    }
}

/// A provider, and what it is used for.
pub struct Assignment {
    pub kind: &'static str,
    pub provider: Box<dyn Provider>,
    pub scope: Scope,
    /// How long the kernel keeps what the provider says.
    pub lifetime: Option<Duration>,
    pub place: Place,
    /// Why a file that came late could not be read.
    pub late_error: Mutex<Option<String>>,
    last_error: Mutex<Option<String>>,
    log: Throttle,
}

impl Assignment {
    pub fn new(kind: &'static str, provider: Box<dyn Provider>) -> Self {
        Self {
            kind,
            provider,
            scope: Scope::default(),
            lifetime: None,
            place: Place::default(),
            late_error: Mutex::default(),
            last_error: Mutex::default(),
            log: Throttle::new(10),
        }
    }

    /// The files that the provider lacks, and why it failed if it did when it was last asked.
    pub fn troubles(&self) -> Vec<String> {
        let (kind, late_error) = (self.kind, lock(&self.late_error).clone());
        let missing = self.provider.missing_files().into_iter();
        let missing =
            missing.map(|file| format!("the {kind} provider waits for {}", file.display()));
        let late_error = late_error.map(|error| format!("the {kind} provider: {error}"));
        missing
            .chain(late_error)
            .chain(lock(&self.last_error).clone())
            .collect()
    }

    async fn ask(
        &self,
        request: &Request<'_>,
        patience: Duration,
    ) -> anyhow::Result<Option<Answer>> {
        let outcome = timeout(patience, self.provider.lookup(request)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("no answer in time")));

        // A failure is logged when it begins, since any user can have it repeated.
        let error = outcome
            .as_ref()
            .err()
            .filter(|error| !error.is::<Ambiguous>())
            .map(|error| format!("the {} provider: {error:#}", self.kind));
        let before = std::mem::replace(&mut *lock(&self.last_error), error.clone());
        match (before, error) {
            (None, Some(error)) => self.log.log(Level::Warn, format_args!("{error}")),
            (Some(_), None) => self.log.log(
                Level::Info,
                format_args!("the {} provider works again", self.kind),
            ),
            _ => {}
        }
        outcome
    }
}

/// The providers to ask, each with its index and its request.
fn candidates<'a>(
    providers: &'a [Assignment],
    ports: &'a [Port],
    query: &'a Query,
    sponsor: Option<&'a Sponsor>,
) -> impl Iterator<Item = (usize, &'a Assignment, Request<'a>)> {
    let topic = Topic::of(&query.destination);
    providers
        .iter()
        .enumerate()
        .filter(move |(_, it)| it.provider.topics().contains(&topic))
        .filter_map(move |(index, it)| Some((index, it, it.scope.narrow(query, ports, sponsor)?)))
}

/// A digest of all on this node that [`answer`] depends on. While it stays the same, no event at a
/// port and no file that came late has made the answer wrong.
pub fn grounds(providers: &[Assignment], ports: &[Port], query: &Query) -> u64 {
    let mut digest = DefaultHasher::new();
    for (index, assignment, request) in candidates(providers, ports, query, None) {
        match assignment.provider.forecast(&request) {
            Forecast::DependsOn(partitions) => (index, partitions).hash(&mut digest),
            Forecast::Certain(None) => {}
            Forecast::Certain(Some(mut answer)) => {
                assignment.scope.confine(&mut answer, &request);
                let gids: Vec<_> = answer.targets().map(Target::gid).collect();
                let Selection { device, port } = answer.from;
                (index, gids, answer.pkey, device, port).hash(&mut digest);
                break;
            }
        }
    }
    digest.finish()
}

/// Fails with ENOENT if no provider has an answer, and with ETIMEDOUT if one
/// that might have had it failed: the kernel remembers only the former.
/// ENOTUNIQ, whose message lists the claimants, is for an ambiguous name.
pub async fn answer(
    providers: &[Assignment],
    ports: &[Port],
    query: &Query,
    sponsor: Option<&Sponsor>,
) -> Result<Answer, Error> {
    // A provider's GID cannot be reached from an address of IPoIB's, but the neighbour can.
    let is_ports = |sgid| ports.iter().any(|port| port.gids.contains(&sgid));
    if matches!(query.destination, Destination::Address(_)) && !query.sgid.is_none_or(is_ports) {
        return Err(Errno::ENOENT.into());
    }
    let patience = query
        .timeout_ms
        .map_or(DEFAULT_PATIENCE, |ms| Duration::from_millis(ms.into()));
    let deadline = Instant::now() + patience;
    let topic = Topic::of(&query.destination);
    let mut candidates = candidates(providers, ports, query, sponsor)
        .collect::<Vec<_>>()
        .into_iter();

    let mut failed = false;
    while let Some((_, assignment, request)) = candidates.next() {
        // One that hangs leaves time for those after it.
        let left = deadline.saturating_duration_since(Instant::now());
        let share = if candidates.len() == 0 {
            left * 9 / 10
        } else {
            left * 2 / 3
        };
        match assignment.ask(&request, share).await {
            Ok(Some(mut answer)) => {
                assignment.scope.confine(&mut answer, &request);
                // An address has one owner.
                if topic != Topic::Names {
                    answer.others.clear();
                }
                let doubt = failed.then_some(DOUBTFUL_LIFETIME);
                answer.lifetime = doubt.or(assignment.lifetime).or(answer.lifetime);
                return Ok(answer);
            }
            Ok(None) => {}
            Err(error) => match error.downcast() {
                Ok(Ambiguous(claimants)) => return Err(Error::new(Errno::ENOTUNIQ, claimants)),
                Err(_) => failed = true,
            },
        }
    }
    Err(match failed {
        true => Errno::ETIMEDOUT.into(),
        false => Errno::ENOENT.into(),
    })
}
