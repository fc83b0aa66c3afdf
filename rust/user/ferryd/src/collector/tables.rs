// SPDX-License-Identifier: GPL-2.0

//! Fetching the table of one class. That can take many seconds, so it is done in steps, between
//! which the collector follows changes and writes heads.

use std::collections::HashMap;

use ferry_netlink::Result;

use super::{
    client::REQUEST_COST,
    inventory::adapters,
    partitions::Peers,
    paths::{Fetcher, PathQuery},
};
use crate::{
    sa::records::NodeRecord,
    snapshot::{files::unix_ms, Class, Route, Selector},
};

/// The most single queries in one step.
const STEP_QUERIES: usize = 64;

/// How far the fetch of a table has got.
pub struct Progress {
    pub began: u64,
    /// The rows that are left. The last is being fetched.
    pub selectors: Vec<Selector>,
    /// The lowest GUID to which that row's path has not been asked for.
    pub next_dest: u64,
}

/// The outcome of a step.
#[derive(PartialEq)]
pub enum Fetched {
    AsExpected,
    /// A path has changed in a table that was not doubted.
    Rerouted,
    /// The host that was to stand for the class is no longer as the model has it.
    SourceMoved(u64),
}

/// What one step has asked.
struct Step {
    answers: Vec<(PathQuery, Option<Route>)>,
    /// Where the row goes on, unless it is complete.
    next_dest: Option<u64>,
}

impl Fetcher {
    /// Goes on with the fetch of a class's table, or begins one.
    pub fn fetch_step(&mut self, class: Class) -> Result<Fetched> {
        if self
            .model
            .classes
            .get(&class)
            .is_some_and(|state| state.progress.is_none())
        {
            self.model.begin_fetch(class, unix_ms());
            self.sl_pairs.retain(|_, are_alike| *are_alike);
        }
        let Some(state) = self.model.classes.get(&class) else {
            return Ok(Fetched::AsExpected);
        };
        let place = state
            .progress
            .as_ref()
            .and_then(|progress| Some((*progress.selectors.last()?, progress.next_dest)));
        let (Some(&source), Some((selector, next_dest))) = (state.members.first(), place) else {
            self.model.advance_fetch(class, None);
            return Ok(Fetched::AsExpected);
        };
        let is_settled = state.is_settled();
        let peers = self.model.peers(state.pkeys(), selector.pkey);
        let first = PathQuery {
            source,
            dest: next_dest,
            hints: self.model.hints(selector),
        };
        let step = self.ask_row(class, first, &peers)?;

        if step.answers.iter().any(|(_, answer)| answer.is_none()) && self.has_moved(source)? {
            return Ok(Fetched::SourceMoved(source));
        }
        let mut fetched = Fetched::AsExpected;
        for (query, answer) in step.answers {
            let Some(slot) = self.model.slot(query.source, query.dest) else {
                continue;
            };
            let known = self.model.stored(class, selector, slot);
            // Comparing may take many queries, and a doubted table is expected to differ.
            if is_settled && self.agrees(&query, known, answer)? {
                continue;
            }
            self.model.store(class, selector, slot, answer);
            if is_settled && known.and(answer).is_some() {
                fetched = Fetched::Rerouted;
            }
        }
        self.model.advance_fetch(class, step.next_dest);
        Ok(fetched)
    }

    /// Asks for the paths from `first.source` to `first.dest` and to peers with higher GUIDs.
    fn ask_row(&mut self, class: Class, first: PathQuery, peers: &Peers) -> Result<Step> {
        let source = first.source;
        let is_table_cheaper = self.model.members.len() < peers.host_count * REQUEST_COST as usize;
        let table: Option<HashMap<u64, Route>> = if peers.may_ask_table && is_table_cheaper {
            Some(self.ask_table(Some(source), None, &first.hints)?)
        } else {
            None
        };
        let members = self.model.members.range(first.dest..);
        let members = members
            .filter(|(&guid, member)| guid != source && peers.classes.contains(&member.class));
        let mut dests = members.map(|(&guid, _)| guid);
        let limit = if table.is_some() {
            usize::MAX
        } else {
            STEP_QUERIES
        };
        let mut queries = Vec::from_iter(
            dests
                .by_ref()
                .take(limit)
                .map(|dest| PathQuery { dest, ..first }),
        );
        let next_dest = dests.next();

        // The source's path to itself says nothing of its neighbours' paths to it.
        if next_dest.is_none() && peers.classes.contains(&class) {
            let neighbour = self
                .model
                .classes
                .get(&class)
                .and_then(|state| state.source_for(source));
            let to_source = |from| PathQuery {
                source: from,
                dest: source,
                ..first
            };
            queries.extend(neighbour.into_iter().chain([source]).map(to_source));
        }
        let mut answers = Vec::new();
        for query in queries {
            let answer = match &table {
                Some(table) if query.source == source => table.get(&query.dest).copied(),
                _ => self.ask(&query)?,
            };
            answers.push((query, answer));
        }
        Ok(Step { answers, next_dest })
    }

    /// Whether a host has left, or has another LID than in the model.
    fn has_moved(&mut self, guid: u64) -> Result<bool> {
        let node = adapters(self.sa.ask(&NodeRecord::of_port(guid))?).remove(&guid);
        let known = self
            .model
            .members
            .get(&guid)
            .map(|member| member.facts.node.lid);
        Ok(node.map(|node| node.lid) != known)
    }
}
