// SPDX-License-Identifier: GPL-2.0

//! Printing, for people or as JSON.

use std::{
    fmt::{self, Display},
    io::{self, BufWriter, Write},
};

use ferry_netlink::text::printable;
use serde::Serialize;

use crate::table::{self, Column};

/// The output format that the global options have chosen. Results are printed through it, and it
/// escapes whatever a terminal would act on.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
    /// Tables have a header.
    pub header: bool,
}

impl Output {
    /// Prints `value` as one line of JSON, or else `lines`.
    pub fn print(
        self,
        value: &impl Serialize,
        lines: impl IntoIterator<Item = impl Display>,
    ) -> anyhow::Result<()> {
        if self.json {
            print_lines([serde_json::to_string(value)?], escape_json)
        } else {
            print_lines(lines, printable)
        }
    }

    /// Prints a JSON array, or a table.
    pub fn list<T: Serialize>(self, items: &[T], columns: &[Column<'_, T>]) -> anyhow::Result<()> {
        let lines = if self.json {
            Vec::new()
        } else {
            table::lines(items, columns, self.header)?
        };
        self.print(&items, lines)
    }

    /// Ends a command that has nothing to tell: with JSON, an empty object.
    pub fn done(self) -> anyhow::Result<()> {
        self.print(&serde_json::Map::new(), None::<&str>)
    }
}

fn print_lines(
    lines: impl IntoIterator<Item = impl Display>,
    escape: fn(&str) -> String,
) -> anyhow::Result<()> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    for line in lines {
        writeln!(stdout, "{}", escape(&line.to_string()))?;
    }
    Ok(stdout.flush()?)
}

/// JSON lets DEL and the C1 controls through, and terminals act on them.
fn escape_json(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => ascii.push(byte.into()),
            _ => ascii += &format!("\\u{unit:04x}"),
        }
    }
    ascii
}

/// Writes ` label value` if there is a value.
pub fn field(out: &mut fmt::Formatter, label: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(out, " {label} {value}"))
}

/// `DEV/PORT`, or as much of it as is known.
pub fn port_name(device: &Option<String>, port: Option<u32>) -> Option<String> {
    let device = device.as_ref()?;
    Some(port.map_or_else(|| device.clone(), |port| format!("{device}/{port}")))
}

/// The key under which JSON holds a counter or a setting.
pub fn json_key(name: &str) -> String {
    name.replace('-', "_")
}

pub fn pkey_text(pkey: u16) -> String {
    format!("{pkey:#06x}")
}

pub fn pkey_list(pkeys: &[u16]) -> String {
    let texts: Vec<_> = pkeys.iter().copied().map(pkey_text).collect();
    texts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\u{1b}[2J\n\u{7f}\u{9b}\u{202e}b";

    #[test]
    fn text_shows_control_characters_as_escapes() {
        assert_eq!(printable(HOSTILE), r"a\u{1b}[2J\n\u{7f}\u{9b}\u{202e}b");
        assert_eq!(printable("nœud 'a' \"b\""), "nœud 'a' \"b\"");
    }

    #[test]
    fn json_is_printable_ascii_and_means_the_same() {
        let text = format!("{HOSTILE}\u{1f6a2}");
        let json = escape_json(&serde_json::to_string(&text).unwrap());
        let is_printable = |byte| (b' '..=b'~').contains(&byte);
        assert!(json.bytes().all(is_printable), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}
