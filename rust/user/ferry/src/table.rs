// SPDX-License-Identifier: GPL-2.0

//! Lists for people: aligned columns under a header.

use std::{fmt::Display, io::Write};

use ferry_netlink::text::printable;
use tabwriter::TabWriter;

/// A value, or `None` where there is nothing to tell.
pub type Cell = Option<String>;

/// A heading, and how to get an item's cell under it.
pub type Column<'a, T> = (&'static str, &'a dyn Fn(&T) -> Cell);

pub fn cell(value: impl Display) -> Cell {
    Some(value.to_string())
}

/// A cell that is empty if there is no value.
pub fn maybe(value: Option<impl Display>) -> Cell {
    value.and_then(cell)
}

/// Formats a table, with a line for each item. With no item there is no header either.
///
/// With a header, a column that is empty in every row is left out. Without a header, a script finds
/// the cells by their position, so every column stays.
pub fn lines<T>(
    items: &[T],
    columns: &[Column<'_, T>],
    with_header: bool,
) -> anyhow::Result<Vec<String>> {
    if items.is_empty() {
        return Ok(Vec::new());
    }
    let mut shown = columns.to_vec();
    shown.retain(|(_, cell_of)| !with_header || items.iter().any(|item| cell_of(item).is_some()));
    let mut aligned = TabWriter::new(Vec::new()).minwidth(0).padding(2);
    if with_header {
        let headings: Vec<_> = shown.iter().map(|(heading, _)| *heading).collect();
        writeln!(aligned, "{}", headings.join("\t"))?;
    }
    for item in items {
        let words = shown.iter().map(|(_, cell_of)| word(cell_of(item)));
        writeln!(aligned, "{}", Vec::from_iter(words).join("\t"))?;
    }
    let text = String::from_utf8(aligned.into_inner()?)?;
    Ok(text.lines().map(Into::into).collect())
}

/// A cell is exactly one word, so that a peer's host name cannot pose as further columns.
fn word(cell: Cell) -> String {
    match cell.filter(|text| !text.is_empty()) {
        Some(text) => printable(&text).replace(' ', r"\u{20}"),
        None => "-".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(names: &[&str], with_header: bool) -> Vec<String> {
        let columns: [Column<'_, &str>; 3] = [
            ("NAME", &|name| cell(name)),
            ("EMPTY", &|_| None),
            ("BYTES", &|name| cell(name.len())),
        ];
        lines(names, &columns, with_header).unwrap()
    }

    #[test]
    fn columns_are_aligned_by_width_and_empty_ones_left_out() {
        let expected = ["NAME     BYTES", "nœud-12  8", "-        0"];
        assert_eq!(table(&["nœud-12", ""], true), expected);
        assert!(table(&[], true).is_empty());
    }

    #[test]
    fn without_a_header_every_cell_keeps_its_place() {
        assert_eq!(table(&["a b\tc\n"], false), [r"a\u{20}b\tc\n  -  6"]);
    }
}
