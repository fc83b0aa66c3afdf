// SPDX-License-Identifier: GPL-2.0

//! Each version on the wire, byte for byte as the manual shows it. These bytes must never change.

mod version_1;
mod version_2;

use std::collections::VecDeque;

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
