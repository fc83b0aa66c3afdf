// SPDX-License-Identifier: GPL-2.0

//! Runs the fuzz targets' checks on seeded mutations of their samples.

use std::{fs, panic};

use fastrand::Rng;
use ferry_fuzz::targets;

const SEEDS: u64 = 5000;
const FRAGMENTS: &[&[u8]] = &[
    b"\0",
    b"\0\0\0\0",
    b"\xff\xff",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\r",
    b"\n",
    b" ",
    b"#",
    b":",
    b".",
    b"\"",
    b"0",
    b"0x",
    b"-1",
    b"99999999999999999999",
    b"\x1b",
    b"\xc2\x9b",
];

fn mutate(rng: &mut Rng, data: &mut Vec<u8>) {
    let start = rng.usize(..=data.len());
    let end = data.len().min(start + rng.usize(..24));
    let fragment = FRAGMENTS[rng.usize(..FRAGMENTS.len())].iter().copied();
    match rng.u8(..8) {
        0 => data.truncate(start),
        1 => drop(data.drain(start..end)),
        2 => drop(data.splice(start..start, data[start..end].to_vec())),
        3 => drop(data.splice(start..end, fragment)),
        4 => drop(data.splice(start..start, fragment)),
        5 => data[start..]
            .iter_mut()
            .zip(fragment)
            .for_each(|(to, from)| *to = from),
        _ => data[start..]
            .iter_mut()
            .take(1)
            .for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

#[test]
fn every_parser_keeps_its_promises() {
    for target in targets() {
        let name = target.name;
        assert!((target.check)(&target.sample), "{name} refuses its sample");
        let mut accepted = 0;
        for seed in 0..SEEDS {
            let (mut rng, mut data) = (Rng::with_seed(seed), target.sample.clone());
            (0..rng.u8(1..5)).for_each(|_| mutate(&mut rng, &mut data));
            let verdict = panic::catch_unwind(|| (target.check)(&data));
            let failure = |_| panic!("{name}, seed {seed}: {}", data.escape_ascii());
            accepted += u64::from(verdict.unwrap_or_else(failure));
        }
        // The mutations must exercise both the parser's successes and its errors.
        let both_sides = SEEDS / 100..SEEDS - SEEDS / 100;
        assert!(both_sides.contains(&accepted), "{name} accepts {accepted}");
    }
}

#[test]
fn every_check_is_a_fuzz_target() {
    let manifest = fs::read_to_string("Cargo.toml").unwrap();
    for name in targets().iter().map(|target| target.name) {
        assert!(
            manifest.contains(&format!("fuzz_targets/{name}.rs")),
            "{name}"
        );
    }
}
