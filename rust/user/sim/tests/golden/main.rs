// SPDX-License-Identifier: GPL-2.0

//! Proves that the protocol's bytes are those of `Documentation/protocol-v2*.txt`, which must never
//! change. Also has the tests that need exact control over each frame.

mod channels;
mod dials;
mod direct;
mod end;
mod features;
mod floods;
mod lifecycle;
mod sessions;

use ferry_proto::proto::msg::hello::Versions;
use std::collections::VecDeque;

/// The version that both ends speak, even if the code has later versions.
const VERSION_2: Versions = Versions { min: 2, max: 2 };

/// The remaining steps of one of the manual's conversations: a title and bytes for each.
struct Script(VecDeque<(&'static str, Vec<u8>)>);

impl Script {
    fn new(text: &'static str) -> Self {
        let mut steps = VecDeque::<(&str, Vec<u8>)>::new();
        for line in text.lines() {
            let line = line.split('#').next().unwrap();
            if line.starts_with(' ') {
                let parse = |hex| u8::from_str_radix(hex, 16).unwrap();
                let bytes = line.split_whitespace().map(parse);
                steps.back_mut().unwrap().1.extend(bytes);
            } else if !line.is_empty() {
                steps.push_back((line, Vec::new()));
            }
        }
        Self(steps)
    }

    /// Checks that `bytes` are those of the next step.
    fn expect(&mut self, bytes: &[u8]) {
        let (title, expected) = self.0.pop_front().expect("a further step");
        assert_eq!(
            format!("{bytes:02x?}"),
            format!("{expected:02x?}"),
            "{title}"
        );
    }
}
