// SPDX-License-Identifier: GPL-2.0

//! Turns the constants of the family's generated C header into Rust, so that
//! the YAML spec stays their only source.

use std::{env, error::Error, fmt::Write, fs, path::Path};

const HEADER: &str = "../../../include/uapi/rdma/ferry_netlink.h";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={HEADER}");
    let header = fs::read_to_string(HEADER)?;
    let mut rust = String::new();
    let mut lines = header.lines();

    while let Some(line) = lines.next() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", name, value] => {
                let is_text = value.starts_with('"');
                let kind = if is_text { "&str" } else { "usize" };
                writeln!(rust, "pub const {name}: {kind} = {value};")?;
            }
            ["enum", "{"] => {
                for (name, value) in enumerators(&mut lines)? {
                    let is_command = name.starts_with("FERRY_CMD_");
                    let kind = if is_command { "u8" } else { "u16" };
                    writeln!(rust, "pub const {name}: {kind} = {value};")?;
                }
            }
            ["enum", tag, "{"] => {
                let prefix = tag.to_uppercase() + "_";
                let mut names = Vec::new();
                for (name, value) in enumerators(&mut lines)? {
                    writeln!(rust, "pub const {name}: u32 = {value};")?;
                    let name = name.trim_start_matches(&prefix);
                    names.push((value, name.to_lowercase().replace('_', "-")));
                }
                writeln!(
                    rust,
                    "pub const {prefix}LABELS: &[(u32, &str)] = &{names:?};"
                )?;
            }
            _ => {}
        }
    }
    let output = Path::new(&env::var("OUT_DIR")?).join("uapi.rs");
    Ok(fs::write(output, rust)?)
}

/// Reads to the end of an enum, leaving out the generator's `_MAX` markers.
fn enumerators<'a>(
    lines: &mut impl Iterator<Item = &'a str>,
) -> Result<Vec<(&'a str, u32)>, Box<dyn Error>> {
    let mut found = Vec::new();
    let mut next = 0;
    for line in lines.take_while(|line| !line.starts_with('}')) {
        let line = line.trim().trim_end_matches(',');
        if !line.starts_with("FERRY_") || line.contains('(') {
            continue;
        }
        let (name, value) = match line.split_once(" = ") {
            Some((name, value)) => (name, value.parse()?),
            None => (line, next),
        };
        found.push((name, value));
        next = value + 1;
    }
    Ok(found)
}
