// SPDX-License-Identifier: GPL-2.0

//! Asking the SA for paths, comparing its answers, and fetching all paths to one host.

use std::collections::{BTreeMap, HashMap};

use ferry_netlink::{Errno, Hints, PathRecord, Result};

use super::{
    client::{Sa, REQUEST_COST},
    model::Model,
    partitions::may_talk,
};
use crate::{
    sa::Request,
    snapshot::{Class, Route, Selector, Slot},
};

/// How many equal answers in a row show that the SA does not choose the SL at random.
const STEADY_ANSWERS: usize = 24;
/// How often an SA that chooses among up to 8 SLs is asked before one of them counts as not among
/// those.
const VARYING_ANSWERS: usize = 128;

/// A query as a node would send it. The ends are GUIDs.
#[derive(Clone, Copy)]
pub struct PathQuery {
    pub source: u64,
    pub dest: u64,
    pub hints: Hints,
}

/// The classes that have paths to one host for one kind of query.
pub struct Sources {
    pub classes: Vec<Class>,
    pub may_ask_table: bool,
}

/// The SA and the model of what it has said.
pub struct Fetcher {
    pub sa: Sa,
    pub model: Model,
    /// DFSSSP spreads each of its layers over several SLs, and picks one at random for each answer.
    /// This has the pairs of SLs that have been tested, and whether the two are in one layer.
    pub sl_pairs: HashMap<(u8, u8), bool>,
}

impl Fetcher {
    pub fn ask(&mut self, query: &PathQuery) -> Result<Option<Route>> {
        let (sgid, dgid) = (self.model.gid(query.source), self.model.gid(query.dest));
        let record = self.sa.path(sgid, dgid, &query.hints)?;
        Ok(record.and_then(|record| self.model.route(record, &query.hints)))
    }

    /// Whether `known` is an answer that the SA gives to `query`, which has just got `answer`.
    pub fn agrees(
        &mut self,
        query: &PathQuery,
        known: Option<Route>,
        answer: Option<Route>,
    ) -> Result<bool> {
        let Some((old, new)) = known.zip(answer).filter(|_| known != answer) else {
            return Ok(known == answer);
        };
        let (old, new) = (old.fields(), new.fields());
        if (PathRecord { sl: new.sl, ..old }) != new {
            return Ok(false);
        }
        let pair = (old.sl.min(new.sl), old.sl.max(new.sl));
        if let Some(&are_alike) = self.sl_pairs.get(&pair) {
            return Ok(are_alike);
        }
        // The SA has to give both SLs again. Otherwise a reroute may have come in between.
        let mut seen = Vec::new();
        let mut are_alike = false;
        while !are_alike && seen.len() < VARYING_ANSWERS {
            seen.push(self.ask(query)?);
            are_alike = seen.contains(&known) && seen.last() == Some(&answer);
            if seen.len() == STEADY_ANSWERS && seen.iter().all(|route| *route == seen[0]) {
                break;
            }
        }
        self.sl_pairs.insert(pair, are_alike);
        Ok(are_alike)
    }

    /// The routes from or to one host, by the GUID of the other end.
    pub fn ask_table(
        &mut self,
        source: Option<u64>,
        dest: Option<u64>,
        hints: &Hints,
    ) -> Result<HashMap<u64, Route>> {
        let gid = |guid: Option<u64>| guid.map(|guid| self.model.gid(guid));
        let records: Vec<PathRecord> =
            self.sa
                .ask_table(&Request::paths(gid(source), gid(dest), hints))?;
        // The SA has looked at every port, however few have a path.
        self.sa
            .charge(self.model.members.len().saturating_sub(records.len()) as u64);
        let entry = |record: PathRecord| {
            let other = if source.is_some() {
                record.dgid
            } else {
                record.sgid
            };
            Some((other.guid(), self.model.route(record, hints)?))
        };
        // Of several paths to one port, a single query would get the first.
        Ok(records.into_iter().rev().filter_map(entry).collect())
    }

    /// The routes to `dest` by source; `None` from an SA that insists on a source, as the standard
    /// allows.
    pub fn ask_paths_to(
        &mut self,
        dest: u64,
        hints: &Hints,
    ) -> Result<Option<HashMap<u64, Route>>> {
        match self.ask_table(None, Some(dest), hints) {
            Err(refusal) if refusal.is(Errno::EIO) => Ok(None),
            routes => routes.map(Some),
        }
    }

    /// For each kind of query that has paths to `dest`, the classes that have tables for it.
    pub fn sources_of(&self, dest: u64) -> BTreeMap<Selector, Sources> {
        let mut sources: BTreeMap<Selector, Sources> = BTreeMap::new();
        let Some(own) = self
            .model
            .members
            .get(&dest)
            .map(|member| &member.facts.attachment.pkeys)
        else {
            return sources;
        };
        for (&class, state) in self
            .model
            .classes
            .iter()
            .filter(|(_, state)| state.has_table())
        {
            for selector in self.model.selectors(state) {
                if may_talk(state.pkeys(), own, selector.pkey) {
                    let new = || Sources {
                        classes: Vec::new(),
                        may_ask_table: self.model.peers(own, selector.pkey).may_ask_table,
                    };
                    sources
                        .entry(selector)
                        .or_insert_with(new)
                        .classes
                        .push(class);
                }
            }
        }
        sources
    }

    /// Fills in the paths to a host that has come or moved.
    pub fn fetch_dest(&mut self, dest: u64) -> Result<()> {
        let Some(slot): Option<Slot> = self.model.members.get(&dest).map(|member| member.slot)
        else {
            return Ok(());
        };
        for (
            selector,
            Sources {
                classes,
                may_ask_table,
            },
        ) in self.sources_of(dest)
        {
            let hints = self.model.hints(selector);
            let is_table_cheaper = self.model.members.len() < classes.len() * REQUEST_COST as usize;
            let table = if may_ask_table && is_table_cheaper {
                self.ask_paths_to(dest, &hints)?
            } else {
                None
            };
            for class in classes {
                let source = self
                    .model
                    .classes
                    .get(&class)
                    .and_then(|state| state.source_for(dest));
                let route = match (source, &table) {
                    (None, _) => continue,
                    (Some(source), Some(table)) => table.get(&source).copied(),
                    (Some(source), None) => self.ask(&PathQuery {
                        source,
                        dest,
                        hints,
                    })?,
                };
                self.model.store(class, selector, slot, route);
            }
        }
        Ok(())
    }
}
