// SPDX-License-Identifier: GPL-2.0

//! Passing a question to the providers that cover its port and partition, in order, until one of
//! them answers.

#[cfg(test)]
mod tests;

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Mutex,
    time::Duration,
};

use anyhow::anyhow;
use ferry_netlink::{
    partition, Answer, Destination, Errno, Error, Port, Query, Selection, Target, Topic,
};
use log::Level;
use tokio::time::{timeout, Instant};

use crate::{
    formats::FilePosition,
    lock,
    logging::Throttle,
    provider::{Ambiguous, LookupRequest, Prediction, Provider},
    shares::Waiter,
};

/// The timeout of a question that does not say how long the kernel waits.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an answer lives if an earlier provider, which might have answered otherwise, has
/// failed.
const FALLBACK_LIFETIME: Duration = Duration::from_secs(2);

/// The ports and the partition that a provider is used for; by default, all.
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
    fn request_for<'a>(
        &self,
        query: &Query,
        all_ports: &'a [Port],
        waiter: Option<&'a Waiter>,
    ) -> Option<LookupRequest<'a>> {
        let pkeys = query.hints.pkey.zip(self.pkey);
        if pkeys.is_some_and(|(asked, own)| partition(asked) != partition(own)) {
            return None;
        }
        let suits = |port: &&Port| port.active && query.allows(port) && self.covers(port);
        let ports: Vec<_> = all_ports.iter().filter(suits).collect();
        let (own_hints, mut query) = (query.hints, query.clone());
        query.hints.pkey = query.hints.pkey.or(self.pkey);
        (!ports.is_empty() || *self == Self::default()).then_some(LookupRequest {
            query,
            own_hints,
            ports,
            all_ports,
            waiter,
        })
    }

    /// Adds the scope to an answer, so that the kernel reaches the GID only from within the scope.
    fn restrict(&self, answer: &mut Answer, request: &LookupRequest) {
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

/// A provider with the common keys of its `[[provider]]` table, and its latest errors.
///
/// The `Setup` owns one for each provider. The main thread and the blocking pool share it.
pub struct ConfiguredProvider {
    /// The provider's `type`, for messages.
    pub kind: &'static str,
    pub provider: Box<dyn Provider>,
    pub scope: Scope,
    /// How long the kernel keeps the provider's answers and paths.
    pub lifetime: Option<Duration>,
    /// The table's position in `ferryd.toml`; empty for a provider from elsewhere.
    pub position: FilePosition,
    /// Why a file that had been missing could not be read when it appeared.
    pub load_error: Mutex<Option<String>>,
    /// What the latest poll has found wrong.
    pub poll_problems: Mutex<Vec<String>>,
    /// Why the latest lookup failed, if it did.
    last_error: Mutex<Option<String>>,
    pub log: Throttle,
}

impl ConfiguredProvider {
    pub fn new(kind: &'static str, provider: Box<dyn Provider>) -> Self {
        Self {
            kind,
            provider,
            scope: Scope::default(),
            lifetime: None,
            position: FilePosition::default(),
            load_error: Mutex::default(),
            poll_problems: Mutex::default(),
            last_error: Mutex::default(),
            log: Throttle::new(10),
        }
    }

    /// The lines for `ferry doctor`: the provider's missing files, and its latest errors.
    pub fn errors(&self) -> Vec<String> {
        let (kind, load_error) = (self.kind, lock(&self.load_error).clone());
        let missing = self.provider.missing_files().into_iter();
        let missing =
            missing.map(|file| format!("the {kind} provider waits for {}", file.display()));
        let problems = load_error
            .into_iter()
            .chain(lock(&self.poll_problems).clone());
        let problems = problems.map(|problem| format!("the {kind} provider: {problem}"));
        let last_error = lock(&self.last_error).clone();
        missing.chain(problems).chain(last_error).collect()
    }

    /// Runs one lookup, and records whether it failed.
    async fn ask(
        &self,
        request: &LookupRequest<'_>,
        time_limit: Duration,
    ) -> anyhow::Result<Option<Answer>> {
        let outcome = timeout(time_limit, self.provider.lookup(request)).await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("no answer in time")));

        // Only the first of a run of failures is logged, since any user can cause more.
        let kind = self.kind;
        let error = match &outcome {
            Err(error) if !error.is::<Ambiguous>() => {
                Some(format!("the {kind} provider: {error:#}"))
            }
            _ => None,
        };
        let before = std::mem::replace(&mut *lock(&self.last_error), error.clone());
        match (before, error) {
            (None, Some(error)) => self.log.warn(format_args!("{error}")),
            (Some(_), None) => self
                .log
                .log(Level::Info, format_args!("the {kind} provider works again")),
            _ => {}
        }
        outcome
    }
}

/// The providers to ask, each with its index and its request.
fn candidates<'a>(
    providers: &'a [ConfiguredProvider],
    ports: &'a [Port],
    query: &'a Query,
    waiter: Option<&'a Waiter>,
) -> impl Iterator<Item = (usize, &'a ConfiguredProvider, LookupRequest<'a>)> {
    let topic = Topic::of(&query.destination);
    let numbered = providers.iter().enumerate();
    numbered
        .filter(move |(_, configured)| configured.provider.topics().contains(&topic))
        .filter_map(move |(index, configured)| {
            let request = configured.scope.request_for(query, ports, waiter)?;
            Some((index, configured, request))
        })
}

/// A hash of all local state that [`answer`] depends on for this query. While the hash stays the
/// same, no event at a port and no file that has appeared has made the answer wrong.
pub fn fingerprint(providers: &[ConfiguredProvider], ports: &[Port], query: &Query) -> u64 {
    let mut digest = DefaultHasher::new();
    for (index, configured, request) in candidates(providers, ports, query, None) {
        match configured.provider.predict(&request) {
            Prediction::DependsOn(partitions) => (index, partitions).hash(&mut digest),
            Prediction::Certain(None) => {}
            Prediction::Certain(Some(mut answer)) => {
                configured.scope.restrict(&mut answer, &request);
                let gids: Vec<_> = answer.targets().map(Target::gid).collect();
                let Selection { device, port } = answer.from;
                (index, gids, answer.pkey, device, port).hash(&mut digest);
                break;
            }
        }
    }
    digest.finish()
}

/// Asks the providers in order, and returns the first answer.
///
/// Fails with ENOENT if no provider has an answer, and with ETIMEDOUT if a provider that might have
/// had one failed. The kernel caches only ENOENT. An ambiguous name gives ENOTUNIQ, with a message
/// that lists the machines.
pub async fn answer(
    providers: &[ConfiguredProvider],
    ports: &[Port],
    query: &Query,
    waiter: Option<&Waiter>,
) -> Result<Answer, Error> {
    // A source that is no port's GID is an IPoIB address. A provider's GID cannot be reached from
    // there, so decline, and let the kernel ask the neighbour table.
    let is_port_gid = |sgid| ports.iter().any(|port| port.gids.contains(&sgid));
    if matches!(query.destination, Destination::Address(_)) && !query.sgid.is_none_or(is_port_gid) {
        return Err(Errno::ENOENT.into());
    }
    let time_limit = query.timeout_ms.map(|ms| Duration::from_millis(ms.into()));
    let deadline = Instant::now() + time_limit.unwrap_or(DEFAULT_TIMEOUT);
    let topic = Topic::of(&query.destination);
    let mut candidates = Vec::from_iter(candidates(providers, ports, query, waiter)).into_iter();

    let mut failed = false;
    while let Some((_, configured, request)) = candidates.next() {
        // Give each provider only part of the time, so that one that hangs leaves some for the
        // rest.
        let left = deadline.saturating_duration_since(Instant::now());
        let share = if candidates.len() == 0 {
            left * 9 / 10
        } else {
            left * 2 / 3
        };
        match configured.ask(&request, share).await {
            Ok(Some(mut answer)) => {
                configured.scope.restrict(&mut answer, &request);
                // Only a name may stand for several targets.
                if topic != Topic::Names {
                    answer.others.clear();
                }
                let short_lifetime = failed.then_some(FALLBACK_LIFETIME);
                let own_lifetime = configured.lifetime.into_iter().chain(answer.lifetime).min();
                answer.lifetime = short_lifetime.or(own_lifetime);
                return Ok(answer);
            }
            Ok(None) => {}
            Err(error) => match error.downcast() {
                Ok(Ambiguous(message)) => return Err(Error::new(Errno::ENOTUNIQ, message)),
                Err(_) => failed = true,
            },
        }
    }
    if failed {
        return Err(Errno::ETIMEDOUT.into());
    }
    Err(Errno::ENOENT.into())
}
