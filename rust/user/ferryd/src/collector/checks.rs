// SPDX-License-Identifier: GPL-2.0

//! Comparing what nodes would be given with what the SA says now, and finding out why they differ.

use fastrand::Rng;
use ferry_netlink::{Hints, Result};

use super::paths::{Fetcher, PathQuery};
use crate::{
    snapshot::{Class, Qos, Route, Selector},
    stats::Stat,
};

/// rdma_cm's service IDs for TCP's port space, without the port.
const RDMA_CM_SERVICES: u64 = 0x0106_0000;

/// More than one, since a mismatch may only show that its source has just left.
const MISMATCHES_MAX: usize = 16;

/// Why the SA's answer is not the stored one.
#[derive(Debug, PartialEq)]
pub enum Cause {
    /// The SA tells apart hints that `[collector.qos]` does not.
    HintsDiffer,
    /// The SA tells the source from this other host of its class.
    SourcesDiffer(u64),
    /// The table lacks a path that the SA has.
    Gap(Class),
    /// The SA has changed its answer. The stored one has been removed.
    Outdated,
}

/// An absent hint, a value that is in common use, or one at the edge of a declared range.
fn random_value(rng: &mut Rng, common: u64, edges: Vec<u64>) -> Option<u64> {
    match rng.u8(..4) {
        0 => None,
        1 => Some(common),
        _ => rng.choice(edges).or(Some(common)),
    }
}

impl Fetcher {
    /// The class, row and slot from which a node would be answered. `None` if the model knows that
    /// the place is empty or out of date.
    fn place(&self, query: &PathQuery) -> Option<(Class, Selector, u16)> {
        let class = self.model.members.get(&query.source)?.class;
        let state = self.model.classes.get(&class)?;
        let is_settled = state.is_settled() && !self.model.unfetched_dests.contains(&query.dest);
        let selector = Selector {
            pkey: query.hints.pkey.unwrap_or(0),
            profile: self.model.rules.coverage.profile(&query.hints)?,
        };
        Some((class, selector, self.model.slot(query.source, query.dest)?)).filter(|_| is_settled)
    }

    fn differs(&mut self, query: &PathQuery, answer: Option<Route>) -> Result<bool> {
        let Some((class, selector, slot)) = self.place(query) else {
            return Ok(false);
        };
        self.sa.count(Stat::CollectorSamples);
        Ok(!self.agrees(query, self.model.stored(class, selector, slot), answer)?)
    }

    fn random_query(&self, rng: &mut Rng, guids: &[u64]) -> Option<PathQuery> {
        let source = *rng.choice(guids)?;
        let class = self
            .model
            .classes
            .get(&self.model.members.get(&source)?.class)?;
        let selector = rng.choice(self.model.selectors(class))?;
        let peer_class = rng.choice(self.model.peers(class.pkeys(), selector.pkey).classes)?;
        let dest = *rng.choice(&self.model.classes.get(&peer_class)?.members)?;
        let mut hints = self.model.hints(selector);
        let edges = match &self.model.rules.coverage.qos {
            Qos::Unknown => {
                return Some(PathQuery {
                    source,
                    dest,
                    hints,
                })
            }
            Qos::Off => Default::default(),
            Qos::Declared(axes) => axes.each_ref().map(|axis| Vec::from_iter(axis.edges())),
        };
        let [ids, qos_classes, traffic_classes] = edges;
        // Low values are the likeliest to be in a policy.
        let (id, class) = (
            RDMA_CM_SERVICES + rng.u64(..=0xffff),
            rng.u64(..=0xff) >> rng.u8(..8),
        );
        hints = Hints {
            service_id: random_value(rng, id, ids),
            qos_class: random_value(rng, class, qos_classes).map(|class| class.min(0xfff) as u16),
            traffic_class: random_value(rng, class, traffic_classes)
                .map(|class| class.min(0xff) as u8),
            ..hints
        };
        Some(PathQuery {
            source,
            dest,
            hints,
        })
    }

    /// Sends random queries, and returns the first whose answer is not the stored one.
    pub fn check_samples(&mut self, rng: &mut Rng, count: u32) -> Result<Option<PathQuery>> {
        let guids = Vec::from_iter(self.model.members.keys().copied());
        for _ in 0..count {
            let query = self
                .random_query(rng, &guids)
                .filter(|query| self.place(query).is_some());
            let Some(query) = query.filter(|_| self.sa.budgets.changes.has_room()) else {
                continue;
            };
            let answer = self.ask(&query)?;
            if self.differs(&query, answer)? {
                return Ok(Some(query));
            }
        }
        Ok(None)
    }

    /// Checks the paths from every host to `dest`, and returns the first few that differ. At the cost
    /// of one table for each kind of query, this shows any host that does not belong in its class.
    pub fn check_paths_to(&mut self, dest: u64) -> Result<Vec<PathQuery>> {
        let mut wrong = Vec::new();
        for (selector, sources) in self.sources_of(dest) {
            let states = sources
                .classes
                .iter()
                .filter_map(|class| self.model.classes.get(class));
            let settled = states.filter(|state| state.is_settled());
            let guids = Vec::from_iter(settled.flat_map(|state| state.members.clone()));
            if guids.is_empty() || !sources.may_ask_table {
                continue;
            }
            let hints = self.model.hints(selector);
            let Some(routes) = self.ask_paths_to(dest, &hints)? else {
                break;
            };
            for source in guids {
                let query = PathQuery {
                    source,
                    dest,
                    hints,
                };
                if wrong.len() < MISMATCHES_MAX
                    && self.differs(&query, routes.get(&source).copied())?
                {
                    wrong.push(query);
                }
            }
        }
        Ok(wrong)
    }

    /// Asks twice, since the SM may change its answer between two queries.
    fn are_told_apart(&mut self, one: &PathQuery, other: &PathQuery) -> Result<bool> {
        for _ in 0..2 {
            let (first, second) = (self.ask(one)?, self.ask(other)?);
            if self.agrees(other, first, second)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `None` if the answers no longer differ.
    pub fn find_cause(&mut self, query: &PathQuery) -> Result<Option<Cause>> {
        self.sl_pairs.clear();
        let answer = self.ask(query)?;
        let (Some((class, selector, slot)), true) =
            (self.place(query), self.differs(query, answer)?)
        else {
            return Ok(None);
        };
        let example = PathQuery {
            hints: self.model.hints(selector),
            ..*query
        };
        if self.are_told_apart(query, &example)? {
            return Ok(Some(Cause::HintsDiffer));
        }
        // The host that the table was fetched for, or that the next fetch will be for.
        let state = self.model.classes.get(&class);
        let model_query = match state.and_then(|state| state.members.first()) {
            Some(&first) if query.source == query.dest => Some(PathQuery {
                source: first,
                dest: first,
                ..example
            }),
            _ => state
                .and_then(|state| state.source_for(query.dest))
                .map(|source| PathQuery { source, ..example }),
        };
        if let Some(other) = model_query {
            if self.are_told_apart(&example, &other)? {
                return Ok(Some(Cause::SourcesDiffer(other.source)));
            }
        }
        if self.model.stored(class, selector, slot).is_none() {
            return Ok(Some(Cause::Gap(class)));
        }
        self.model.store(class, selector, slot, None);
        Ok(Some(Cause::Outdated))
    }
}
