// SPDX-License-Identifier: GPL-2.0

//! `ibacm_hosts.data`: on each line a name or an IP address, then a GID.
//!
//! ibssa's form of the file adds IPoIB's QP number and flags to a line, and divides the
//! lines among partitions:
//!
//! ```text
//! node1      fe80::2:c903:0:1
//! [pkey = 8002]
//! 192.0.2.7  fe80::2:c903:0:1  0x48  0x80
//! []
//! ```

mod table;

use std::{net::IpAddr, path::PathBuf};

use ferry_netlink::{
    partition,
    text::{in_brackets, is_dotted_number, number},
    uapi::FERRY_NAME_MAX,
    Gid,
};

use self::table::Insertion;
pub use self::table::{Hosts, Listing};
use super::{parse_pkey, quoted, FilePosition, Input, Problems, PROBLEMS_MAX};

pub const BYTES_MAX: u64 = 256 << 20;
const QPN_MAX: u32 = 0xff_ffff;

/// The names of the loopback address, as distributions have them in `/etc/hosts`.
const LOCALHOSTS: [&str; 5] = [
    "localhost",
    "localhost4",
    "localhost6",
    "ip6-localhost",
    "ip6-loopback",
];

/// The form in which a name is stored and compared.
pub fn canonical_name(name: &str) -> String {
    name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase()
}

/// The form in which an address is stored and compared.
pub fn canonical_address(address: IpAddr) -> String {
    address.to_canonical().to_string()
}

/// A name or an address, checked and in canonical form.
pub(super) struct Host {
    pub key: String,
    pub is_address: bool,
}

impl Host {
    pub fn parse(word: &str) -> Result<Self, String> {
        let address = word.parse().ok();
        let is_address = address.is_some();
        let key = address.map_or_else(|| canonical_name(word), canonical_address);
        if is_address {
            return Ok(Self { key, is_address });
        }

        let is_name_character =
            |character: &char| character.is_ascii_alphanumeric() || "-_.".contains(*character);
        let problem = if is_dotted_number(word) || word.contains(':') {
            format!("{} is not an IP address", quoted(word))
        } else if let Some(character) = key.chars().find(|found| !is_name_character(found)) {
            format!("{} is not a name: it has {character:?}", quoted(word))
        } else if key.split('.').any(str::is_empty) {
            format!("{} is not a name: it has a stray dot", quoted(word))
        } else if key.len() > FERRY_NAME_MAX {
            let name = quoted(word);
            format!("the name {name} is longer than {FERRY_NAME_MAX} bytes")
        } else {
            return Ok(Self { key, is_address });
        };
        Err(problem)
    }

    /// Whether every machine calls itself by this name or address, so that it cannot stand for a
    /// remote port.
    pub fn is_localhost(&self) -> bool {
        if let Ok(address) = self.key.parse::<IpAddr>() {
            return address.is_loopback();
        }
        let first = self.key.split('.').next().unwrap_or_default();
        LOCALHOSTS.contains(&first) || self.key.ends_with(".localhost")
    }
}

impl Hosts {
    /// Reads the files into one table. A `[pkey = X]` section ends with its file.
    pub fn load(files: &[PathBuf]) -> Result<Self, Problems> {
        let mut hosts = Self::default();
        let mut problems = Problems::default();
        for file in files {
            problems.record(Input::open(file).and_then(|input| hosts.read(input)));
        }
        problems.into_result().map(|()| hosts)
    }

    /// Adds the lines of one file to the table.
    pub fn read(&mut self, input: Input) -> Result<(), Problems> {
        let file = input.name().to_owned();
        let mut warnings = 0;
        let mut warn = |line, warning: String| {
            warnings += 1;
            match warnings {
                ..=PROBLEMS_MAX => log::warn!("{}: {warning}", FilePosition::line(&file, line)),
                _ => log::debug!("{}: {warning}", FilePosition::line(&file, line)),
            }
        };
        let mut partition = None;
        input.lines(BYTES_MAX, |line, text| {
            if text.starts_with('[') {
                partition = parse_section(text)?;
                return Ok(());
            }
            let (host, gid) = parse_line(text)?;
            let key = &host.key;
            // A file that a script has made from the fabric has such a line for each unnamed host.
            if host.is_localhost() {
                warn(line, format!("ignoring {key}: every machine is that"));
                return Ok(());
            }
            match self.insert(&host, Listing { gid, partition })? {
                Insertion::Added => {}
                Insertion::Replaced(old) => {
                    warn(line, format!("{key} is now {gid}, and not {old}"))
                }
                Insertion::TooMany => {
                    warn(line, format!("ignoring {gid}: {key} has too many GIDs"))
                }
            }
            Ok(())
        })
    }
}

/// The partition of `[pkey = X]`; `None` for `[]`.
fn parse_section(text: &str) -> Result<Option<u16>, String> {
    let wrong = || format!("{} is not '[pkey = X]' or '[]'", quoted(text));
    let inside = in_brackets(text).ok_or_else(wrong)?;
    let words = inside.split(|character: char| character == '=' || character.is_whitespace());
    match words.filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [key, pkey] if key.eq_ignore_ascii_case("pkey") => Ok(Some(partition(parse_pkey(pkey)?))),
        _ => Err(wrong()),
    }
}

/// A path has no use for ibssa's columns. They are checked so that a second GID, or a line that
/// has lost its ending, does not pass unseen.
fn check_ipoib_columns(columns: &[&str]) -> Result<(), String> {
    let is_expected = |index, word| match index {
        0 => number::<u32>(word).is_ok_and(|qpn| qpn <= QPN_MAX),
        1 => number::<u8>(word).is_ok(),
        _ => false,
    };
    let mut columns = columns.iter().enumerate();
    match columns.find(|&(index, word)| !is_expected(index, word)) {
        None => Ok(()),
        Some((_, word)) => Err(format!(
            "unexpected {}: a line has one name and one GID, then at most a QP number and flags",
            quoted(word)
        )),
    }
}

fn parse_line(text: &str) -> Result<(Host, Gid), String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let (name, gid, columns) = match words[..] {
        // OpenSM logs a GID with spaces around the colon between its halves.
        [name, prefix, ":", guid, ref rest @ ..] => (name, format!("{prefix}:{guid}"), rest),
        [name, gid, ref rest @ ..] => (name, gid.to_owned(), rest),
        [word] if word.contains([',', ';']) => {
            return Err("separate the name and the GID with a space or a tab".into());
        }
        [word] => {
            let word = quoted(word);
            return Err(format!("{word} is alone: a line has a name, then a GID"));
        }
        [] => return Err("the line is empty".into()),
    };

    check_ipoib_columns(columns)?;
    let host = Host::parse(name)?;
    let not_a_gid = |cause| Err(format!("{} is not a GID: {cause}", quoted(&gid)));
    let is_swapped = || name.contains(':') && Host::parse(&gid).is_ok_and(|host| !host.is_address);
    match gid.parse::<Gid>() {
        Err(_) if is_swapped() => not_a_gid("the name comes first, then the GID"),
        Err(cause) => not_a_gid(cause),
        Ok(gid) if gid.specified().is_none() => Err("the GID is zero".into()),
        Ok(gid) if gid.is_multicast() => Err(format!("{gid} is a multicast GID, not a port's")),
        Ok(gid) => Ok((host, gid)),
    }
}
