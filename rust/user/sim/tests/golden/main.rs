// SPDX-License-Identifier: GPL-2.0

//! The protocol on the wire, byte for byte as the manual shows it. These bytes must never change.

mod channels;
mod dials;
mod direct;
mod end;
mod features;
mod floods;
mod sessions;

use ferry_proto::proto::msg::hello::Versions;
use std::collections::VecDeque;

/// What both ends speak, whatever later versions the code has.
const VERSION_2: Versions = Versions { min: 2, max: 2 };

/// The titles and bytes of one of the manual's conversations.
struct Script(VecDeque<(&'static str, Vec<u8>)>);

impl Script {
    fn new(text: &'static str) -> Self {
        let mut steps = VecDeque::<(&str, Vec<u8>)>::new();
        for line in text.lines() {
            let line = line.split('#').next().unwrap();
            if line.starts_with(' ') {
                let bytes = line
                    .split_whitespace()
                    .map(|it| u8::from_str_radix(it, 16).unwrap());
                steps.back_mut().unwrap().1.extend(bytes);
            } else if !line.is_empty() {
                steps.push_back((line, Vec::new()));
            }
        }
        Self(steps)
    }

    fn expect(&mut self, bytes: &[u8]) {
        let (title, expected) = self.0.pop_front().expect("a further step");
        assert_eq!(
            format!("{bytes:02x?}"),
            format!("{expected:02x?}"),
            "{title}"
        );
    }
}
