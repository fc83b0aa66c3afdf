// SPDX-License-Identifier: GPL-2.0

//! OpenSM's full path-record dump, which ibacm calls `opensm_full_v1`.
//!
//! ```text
//! Channel Adapter 0x0002c90300000001, base LID 2, "node1 mlx5_0", port 1
//! # LID  : SL : MTU : RATE
//! 0x0001 : 0  : 4   : 3
//! 0x0003 : UNREACHABLE
//! ```
//!
//! It has a block for each port, so it grows with the square of the fabric.
//! All of it is checked as it streams by; only local ports' blocks are kept.

use std::{collections::HashMap, ops::RangeInclusive};

use ferry_netlink::text::number;

use super::{quoted, Input, Problems};

pub const BYTES_MAX: u64 = 64 << 30;
const UNICAST_LIDS: RangeInclusive<u16> = 1..=0xbfff;
const NODE_TYPES: [&str; 3] = ["channel", "switch", "router"];

/// One row of a block: the path to a LID. The MTU and the rate are InfiniBand's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub dlid: u16,
    pub sl: u8,
    pub mtu: u8,
    pub rate: u8,
}

/// The paths from one port.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub lid: u16,
    pub routes: Vec<Route>,
}

/// What is kept of a dump. Each routes provider owns one.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Dump {
    /// Every port's GUID, by its base LID.
    pub guids: HashMap<u16, u64>,
    /// The blocks that were asked for, by the GUID of their port.
    pub blocks: HashMap<u64, Block>,
}

/// The latest row for a DLID, kept to find rows of one block that contradict each other.
#[derive(Clone, Copy, Default)]
struct Seen {
    line: u64,
    route: Option<Route>,
}

struct Parser<'a> {
    wanted: &'a [u64],
    dump: Dump,
    /// The line of each port's header, by its GUID.
    headers: HashMap<u64, u64>,
    /// The line of the current block's header, and its GUID if it is wanted.
    block: Option<(u64, Option<u64>)>,
    /// The latest row for each DLID, indexed by the DLID.
    rows: Vec<Seen>,
}

impl Dump {
    pub fn read(input: Input, wanted_guids: &[u64]) -> Result<Self, Problems> {
        let mut parser = Parser {
            wanted: wanted_guids,
            dump: Self::default(),
            headers: HashMap::new(),
            block: None,
            rows: Vec::new(),
        };
        input.lines(BYTES_MAX, |line, text| {
            if text.starts_with(|first: char| first.is_ascii_digit()) {
                parser.row(line, text)
            } else {
                parser.header(line, &text.to_ascii_lowercase())
            }
        })?;
        Ok(parser.dump)
    }
}

impl Parser<'_> {
    fn header(&mut self, line: u64, text: &str) -> Result<(), String> {
        // Even a wrong header starts a block, or its rows would all conflict.
        self.block = Some((line, None));
        let (guid, lid) = parse_header(text)?;
        if let Some(first) = self.headers.insert(guid, line) {
            return Err(format!(
                "port {guid:#018x} has a block already, at line {first}"
            ));
        }
        // A port that the SM could not configure has LID 0, and nothing leads to it.
        if lid == 0 {
            return Ok(());
        }
        if let Some(other) = self.dump.guids.insert(lid, guid) {
            let first = self.headers[&other];
            return Err(format!(
                "LID {lid} conflicts with port {other:#018x} at line {first}"
            ));
        }
        if self.wanted.contains(&guid) {
            self.dump.blocks.entry(guid).or_default().lid = lid;
            self.block = Some((line, Some(guid)));
        }
        Ok(())
    }

    fn row(&mut self, line: u64, text: &str) -> Result<(), String> {
        let (header_line, wanted) = self.block.ok_or("a path comes before any port's header")?;
        let (dlid, route) = parse_row(text)?;
        if self.rows.len() <= dlid.into() {
            self.rows.resize(usize::from(dlid) + 1, Seen::default());
        }
        let seen = &mut self.rows[usize::from(dlid)];
        if seen.line > header_line {
            if seen.route == route {
                return Ok(());
            }
            let first = seen.line;
            return Err(format!(
                "the path to LID {dlid:#06x} conflicts with line {first}"
            ));
        }
        *seen = Seen { line, route };
        if let Some(block) = wanted.and_then(|guid| self.dump.blocks.get_mut(&guid)) {
            block.routes.extend(route);
        }
        Ok(())
    }
}

/// Returns the GUID and the base LID. What follows them can be anything, since
/// a node chooses its own description.
fn parse_header(text: &str) -> Result<(u64, u16), String> {
    let words = |part| str::split_whitespace(part).collect::<Vec<_>>();
    let mut parts = text.split(',').map(words);
    let (guid, lid) = match (parts.next().as_deref(), parts.next().as_deref()) {
        (Some([kind, .., guid]), Some(["base", "lid", lid])) if NODE_TYPES.contains(kind) => {
            (*guid, *lid)
        }
        _ => {
            let expected = "'Channel Adapter GUID, base LID N, ...' or 'LID : SL : MTU : RATE'";
            return Err(format!("{} is not {expected}", quoted(text)));
        }
    };
    let guid = u64::from_str_radix(guid.strip_prefix("0x").unwrap_or(guid), 16)
        .ok()
        .filter(|&guid| guid != 0)
        .ok_or_else(|| format!("{} is not a GUID", quoted(guid)))?;
    Ok((guid, within("the base LID", lid, 0..=*UNICAST_LIDS.end())?))
}

/// Returns the DLID, and the path unless it is unreachable.
fn parse_row(text: &str) -> Result<(u16, Option<Route>), String> {
    let mut fields = text.split(':').map(str::trim);
    let dlid = within("the LID", fields.next().unwrap_or_default(), UNICAST_LIDS)?;
    match [fields.next(), fields.next(), fields.next(), fields.next()] {
        [Some(word), None, ..] if word.eq_ignore_ascii_case("unreachable") => Ok((dlid, None)),
        [Some(sl), Some(mtu), Some(rate), None] => {
            let route = Route {
                dlid,
                sl: within("the SL", sl, 0..=15)?,
                mtu: within("the MTU code", mtu, 1..=5)?,
                rate: within("the rate code", rate, 2..=63)?,
            };
            Ok((dlid, Some(route)))
        }
        _ => Err("a path is 'LID : SL : MTU : RATE' or 'LID : UNREACHABLE'".into()),
    }
}

/// Parses a number that has to be in `range`. `what` names it in the error.
fn within<T>(what: &str, text: &str, range: RangeInclusive<T>) -> Result<T, String>
where
    T: TryFrom<u64> + PartialOrd + std::fmt::Display,
{
    let (first, last) = (range.start(), range.end());
    let valid = number(text).ok().filter(|value| range.contains(value));
    valid.ok_or_else(|| format!("{what} is {}, not from {first} to {last}", quoted(text)))
}
