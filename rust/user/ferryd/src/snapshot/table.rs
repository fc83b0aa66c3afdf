// SPDX-License-Identifier: GPL-2.0

//! The paths from one class of hosts to all hosts of a partition.
//!
//! Paths differ in little but their ends. So a row has a short list of [`Route`]s, and for each
//! destination one byte that chooses among them.

use std::collections::{BTreeMap, BTreeSet};

use ferry_netlink::{Gid, PathRecord};
use ring::digest::{digest, SHA256};
use serde::{Deserialize, Serialize};

use super::hosts::{Slot, SLOTS};

/// The slot of the path from a host to itself, which crosses no link.
pub const LOOPBACK: Slot = 0;

/// Where a PathRecord's fields begin that are neither the service ID nor a GID.
const ROUTE_AT: usize = 40;

/// A path without its ends. Its LIDs are offsets from the base LIDs of the two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Route([u8; PathRecord::LENGTH - ROUTE_AT]);

impl Route {
    /// `slid` and `dlid` are the base LIDs of the record's ends.
    pub fn of(record: &PathRecord, slid: u16, dlid: u16) -> Self {
        let relative = PathRecord {
            slid: record.slid.wrapping_sub(slid),
            dlid: record.dlid.wrapping_sub(dlid),
            ..*record
        };
        let bytes = relative.to_bytes();
        Self(std::array::from_fn(|index| bytes[ROUTE_AT + index]))
    }

    /// The path between two ports, each a GID and a base LID.
    pub fn record(&self, source: (Gid, u16), dest: (Gid, u16)) -> PathRecord {
        let mut bytes = [0; PathRecord::LENGTH];
        bytes[ROUTE_AT..].copy_from_slice(&self.0);
        let relative = PathRecord::from_bytes(&bytes);
        PathRecord {
            sgid: source.0,
            dgid: dest.0,
            slid: source.1.wrapping_add(relative.slid),
            dlid: dest.1.wrapping_add(relative.dlid),
            ..relative
        }
    }

    /// The fields that do not depend on the ends.
    pub fn fields(&self) -> PathRecord {
        self.record(Default::default(), Default::default())
    }
}

/// The queries that one row of a table answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Selector {
    /// The query's P_Key, or 0 if it has none.
    pub pkey: u16,
    /// See [`super::Coverage::profile`].
    pub profile: u8,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Row {
    routes: Vec<Route>,
    /// For each slot, 0 if there is no path, or else 1 more than the index in `routes`.
    cells: Vec<u8>,
}

impl Row {
    fn get(&self, slot: Slot) -> Option<Route> {
        let cell = self.cells.get(usize::from(slot))?.checked_sub(1)?;
        self.routes.get(usize::from(cell)).copied()
    }

    /// The cell for `route`. It is 0 if the row has 255 other routes in use, and the SA will then
    /// be asked for that path.
    fn cell_for(&mut self, route: Route) -> u8 {
        if let Some(index) = self.routes.iter().position(|known| *known == route) {
            return index as u8 + 1;
        }
        if let Ok(cell) = u8::try_from(self.routes.len() + 1) {
            self.routes.push(route);
            return cell;
        }
        let mut is_used = [false; 256];
        self.cells
            .iter()
            .for_each(|&cell| is_used[usize::from(cell)] = true);
        let free = (1..=u8::MAX).find(|&cell| !is_used[usize::from(cell)]);
        free.inspect(|&cell| self.routes[usize::from(cell) - 1] = route)
            .unwrap_or(0)
    }

    fn set(&mut self, slot: Slot, route: Option<Route>) {
        let index = usize::from(slot);
        self.cells.resize(self.cells.len().max(index + 1), 0);
        self.cells[index] = 0;
        self.cells[index] = route.map_or(0, |route| self.cell_for(route));
    }
}

/// A difference between two tables, with the route that the newer table has.
pub type Cell = (Selector, Slot, Option<Route>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Table {
    /// The [`pkeys_digest`] of each host of the class. The SA chooses among a port's partitions,
    /// so the table does not hold for a port that has other P_Keys by now.
    pub pkeys: u64,
    rows: BTreeMap<Selector, Row>,
}

/// Identifies a set of P_Keys.
pub fn pkeys_digest(pkeys: &[u16]) -> u64 {
    let sorted = BTreeSet::from_iter(pkeys);
    let bytes = Vec::from_iter(sorted.into_iter().flat_map(|pkey| pkey.to_be_bytes()));
    let hash = digest(&SHA256, &bytes);
    u64::from_be_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default())
}

impl Table {
    pub fn new(pkeys: &[u16]) -> Self {
        Self {
            pkeys: pkeys_digest(pkeys),
            rows: BTreeMap::new(),
        }
    }

    pub fn get(&self, selector: Selector, slot: Slot) -> Option<Route> {
        self.rows.get(&selector)?.get(slot)
    }

    pub fn set(&mut self, selector: Selector, slot: Slot, route: Option<Route>) {
        if self.get(selector, slot) != route {
            self.rows.entry(selector).or_default().set(slot, route);
        }
    }

    /// Every route to one destination.
    pub fn routes_to(&self, slot: Slot) -> impl Iterator<Item = (Selector, Route)> + '_ {
        let rows = self.rows.iter();
        rows.filter_map(move |(selector, row)| Some((*selector, row.get(slot)?)))
    }

    /// What has to be set in `old` to make this table.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = Cell> + 'a {
        static EMPTY: Row = Row {
            routes: Vec::new(),
            cells: Vec::new(),
        };
        let selectors = BTreeSet::from_iter(self.rows.keys().chain(old.rows.keys()).copied());
        selectors.into_iter().flat_map(move |selector| {
            let [new, old] = [self, old].map(|table| table.rows.get(&selector).unwrap_or(&EMPTY));
            // The usual case, in which equal bytes mean equal routes, is much the faster.
            let has_same_numbers = new.routes.starts_with(&old.routes);
            let slots = 0..new.cells.len().max(old.cells.len());
            slots
                .filter(move |&slot| {
                    !has_same_numbers || new.cells.get(slot) != old.cells.get(slot)
                })
                .map(|slot| slot as Slot)
                .filter(|&slot| new.get(slot) != old.get(slot))
                .map(move |slot| (selector, slot, new.get(slot)))
        })
    }

    /// Whether a table from a file is within the limits that the methods rely on.
    pub(super) fn is_well_formed(&self) -> bool {
        self.rows.values().all(|row| {
            row.routes.len() <= usize::from(u8::MAX)
                && row.cells.len() <= usize::from(*SLOTS.end()) + 1
                && row
                    .cells
                    .iter()
                    .all(|&cell| usize::from(cell) <= row.routes.len())
        })
    }

    pub(super) fn row_count(&self) -> usize {
        self.rows.len()
    }
}

/// Tables are equal if they give the same answers.
impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.pkeys == other.pkeys && self.changes_since(other).next().is_none()
    }
}
