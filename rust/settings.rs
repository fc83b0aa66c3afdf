// SPDX-License-Identifier: GPL-2.0

//! The module's settings: their names and limits, the words for their values, and which values
//! contradict each other.
//!
//! The tools compile this file too, so a module parameter, `ferry set` and `ferryd.toml` take and
//! refuse the same values. It uses only `core`. The values in force are in `parameters.rs`.

use core::{ffi::CStr, fmt};

/// The description of one setting, whose value is a number within limits. Each is a constant below.
#[derive(Debug, PartialEq, Eq)]
pub struct Setting {
    /// The position in [`ALL`].
    pub index: usize,
    /// In lower case, with `_` between its words.
    pub name: &'static str,
    /// One line for the admin.
    pub help: &'static str,
    /// The default.
    pub initial: u32,
    /// The lowest value.
    pub minimum: u32,
    /// The highest value.
    pub maximum: u32,
    /// Names for the values 0, 1, 2 and so on. Empty if the values are plain numbers.
    words: &'static [&'static str],
}

impl Setting {
    /// Finds a setting by its name in any case, with `-` or `_` between the words.
    pub fn find(name: &[u8]) -> Option<&'static Self> {
        let plain = name.iter().map(|&byte| match byte {
            b'-' => b'_',
            _ => byte.to_ascii_lowercase(),
        });
        ALL.iter()
            .find(|setting| setting.name.bytes().eq(plain.clone()))
    }

    /// Whether the setting is on or off.
    pub fn is_switch(&self) -> bool {
        (self.minimum, self.maximum) == (0, 1)
    }

    /// The value, if it is within the limits.
    pub fn check(&self, value: u64) -> Option<u32> {
        let value = u32::try_from(value).ok()?;
        (self.minimum..=self.maximum)
            .contains(&value)
            .then_some(value)
    }

    /// Reads a value as an admin types it: a number, one of the setting's words, or `default`.
    pub fn parse<'a>(&'a self, text: &'a str) -> Result<u32, BadValue<'a>> {
        let is_text = |word: &&str| word.eq_ignore_ascii_case(text);
        let value = match (switch(text), self.words.iter().position(is_text)) {
            _ if is_text(&"default") => Some(self.initial.into()),
            (_, Some(value)) => Some(value as u64),
            (Some(true), _) if self.is_switch() => Some(1),
            // "off" means 0, as in `path_grace_ms=off`. The limits refuse it where 0 makes no
            // sense.
            (Some(false), _) if self.words.is_empty() => Some(0),
            _ => number(text),
        };
        value.and_then(|value| self.check(value)).ok_or(BadValue {
            setting: self,
            text,
            value,
        })
    }
}

/// Reads a decimal number, or a hexadecimal one after `0x`.
pub fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Reads `on`, `off` and their synonyms.
pub fn switch(text: &str) -> Option<bool> {
    let is_any = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let is_on = is_any(["on", "yes", "true"]);
    (is_on || is_any(["off", "no", "false"])).then_some(is_on)
}

/// Text that is not a valid value of a setting. It prints as a sentence that lists the valid
/// values.
#[derive(Debug)]
pub struct BadValue<'a> {
    setting: &'a Setting,
    text: &'a str,
    value: Option<u64>,
}

impl BadValue<'_> {
    /// Whether the text sets `protocol_version_max` to 1. A configuration file from an earlier
    /// release may do so, and `ferryd` then leaves the setting out and does not reject the file.
    pub fn is_obsolete(&self) -> bool {
        *self.setting == PROTOCOL_VERSION_MAX && self.value == Some(1)
    }
}

impl fmt::Display for BadValue<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let setting = self.setting;
        write!(out, "{} ", setting.name)?;
        match setting.words.split_last() {
            _ if self.is_obsolete() => {
                return out.write_str("cannot be 1: Ferry no longer speaks that version");
            }
            _ if setting.is_switch() => out.write_str("is on or off")?,
            Some((last, others)) => {
                out.write_str("is ")?;
                others.iter().try_for_each(|word| write!(out, "{word}, "))?;
                write!(out, "{last} or from 0 to {}", setting.maximum)?;
            }
            None if setting.minimum == setting.maximum => write!(out, "is {}", setting.minimum)?,
            None => write!(out, "is from {} to {}", setting.minimum, setting.maximum)?,
        }
        write!(out, ", not '{}'", self.text)
    }
}

/// A rule between two settings: `low` must not be above `high`.
#[derive(Debug)]
pub struct Pair {
    /// The setting that must not have the higher value.
    pub low: &'static Setting,
    /// The setting that limits `low`.
    pub high: &'static Setting,
    /// The rule and its reason, as a C string so that netlink can return it in an extended
    /// acknowledgement.
    pub rule: &'static CStr,
}

/// Values that break the rule of a [`Pair`].
#[derive(Debug)]
pub struct Contradiction {
    /// The rule that is broken.
    pub pair: &'static Pair,
    low: u32,
    /// The value of `pair.high`, and so the most that `pair.low` may have.
    pub high: u32,
}

impl fmt::Display for Contradiction {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pair, low, high } = self;
        let rule = pair.rule.to_str().unwrap_or_default();
        write!(out, "{rule} ({low} is above {high})")
    }
}

/// A value for each setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Values([u32; ALL.len()]);

impl Values {
    /// Calls `value_of` for each setting.
    pub fn new(value_of: impl Fn(&Setting) -> u32) -> Self {
        Self(core::array::from_fn(|index| value_of(&ALL[index])))
    }

    /// These values, with that of `setting` replaced.
    pub fn with(mut self, setting: &Setting, value: u32) -> Self {
        self.0[setting.index] = value;
        self
    }

    /// Fails with the first rule that the values break.
    pub fn check(&self) -> Result<(), Contradiction> {
        PAIRS.iter().try_for_each(|pair| {
            let (low, high) = (self.0[pair.low.index], self.0[pair.high.index]);
            (low <= high)
                .then_some(())
                .ok_or(Contradiction { pair, low, high })
        })
    }
}

const fn lower_case<const LEN: usize>(text: &str) -> [u8; LEN] {
    let (mut bytes, mut at) = ([0; LEN], 0);
    while at < LEN {
        bytes[at] = text.as_bytes()[at].to_ascii_lowercase();
        at += 1;
    }
    bytes
}

/// Defines a constant for each setting, [`ALL`] and `for_each_setting!`.
///
/// Each line has the name, the default, the limits, the help text and any words for the values.
/// `scripts/abi/interfaces.py` reads the lines by pattern.
macro_rules! settings {
    ($(
        $name:ident = $initial:literal in $minimum:literal..=$maximum:literal: $help:literal
        $([$($word:literal),*])?,
    )*) => {
        #[expect(non_camel_case_types)]
        #[allow(clippy::upper_case_acronyms)]
        enum Index {
            $($name,)*
        }

        $(
            #[doc = $help]
            pub const $name: Setting = Setting {
                index: Index::$name as usize,
                name: {
                    const NAME: [u8; stringify!($name).len()] = lower_case(stringify!($name));
                    match core::str::from_utf8(&NAME) {
                        Ok(name) => name,
                        Err(_) => panic!("a setting's name is ASCII"),
                    }
                },
                help: $help,
                initial: $initial,
                minimum: $minimum,
                maximum: $maximum,
                words: &[$($($word),*)?],
            };
        )*

        /// Every setting.
        pub const ALL: &[Setting] = &[$($name),*];

        /// Calls a macro with the name of each setting's constant.
        #[allow(unused_macros, reason = "only the module declares parameters")]
        macro_rules! for_each_setting {
            ($then:ident) => { $($then!($name);)* };
        }
    };
}

settings! {
    PATH_MAX_ENTRIES = 524_288 in 1..=16_777_216: "InfiniBand paths that the cache holds, and as many addresses",
    PATH_MAX_WAITING = 16_384 in 1..=1_048_576: "Questions that may wait for an answer",
    PATH_TTL_MS = 900_000 in 100..=604_800_000: "Longest life of an entry",
    PATH_NEGATIVE_TTL_MS = 2_000 in 0..=600_000: "How long the lack of a path is remembered",
    PATH_GRACE_MS = 600_000 in 0..=86_400_000: "How long past expiry a silent SA's paths serve",
    PATH_RECHECK_MS = 10_000 in 100..=86_400_000: "Least time between checks of a stock ULP's path",
    PATH_REFRESH_PER_MINUTE = 12 in 1..=600_000: "Requests of a port to the SA that nobody waits for",
    SA_MAX_IN_FLIGHT = 32 in 1..=128: "Requests that a port has in flight to the SA",
    SA_TIMEOUT_MS = 1_000 in 10..=60_000: "Wait for the SA before the first retry",
    RESOLVER_TIMEOUT_MS = 200 in 1..=60_000: "Wait for the resolver before the fabric is asked",
    RESOLVER_NAME_TIMEOUT_MS = 8_000 in 1..=120_000: "Wait for the resolver to look a name up",
    LANE_TIMEOUT_MS = 360 in 40..=600_000: "How long a lane may not answer while another does",
    PEER_SILENCE_MS = 4_000 in 1_500..=600_000: "Silence after which a peer or a lane is dead",
    PEER_TIMEOUT_MS = 30_000 in 500..=86_400_000: "How long channels outlast their last lane",
    PROTOCOL_VERSION_MIN = 2 in 1..=2: "Lowest version of the protocol that a new lane may have",
    PROTOCOL_VERSION_MAX = 2 in 2..=2: "Highest version of the protocol that a new lane may have",
    POLL_MODE = 0 in 0..=2: "How lanes wait for completions: 0 adaptive, 1 interrupt, 2 busy"
        ["adaptive", "interrupt", "busy"],
    POLL_US = 3_000 in 1..=100_000: "Longest wait for a completion that adaptive polling bridges",
    NODE_MAX_PEERS = 16_384 in 1..=16_384: "Sessions of one node: one for each peer and class",
    SESSION_MAX_CHANNELS = 16_384 in 1..=16_384: "Channels of one session",
    NODE_MAX_ACCEPTED = 4_096 in 0..=262_144: "Channels that peers may have open on one node",
    PORT = 7_470 in 1..=65_535: "Port number on which nodes listen, and which they dial",
    ECHO = 0 in 0..=1: "Whether this namespace answers ferry ping",
    SA_NOTICES = 0 in 0..=2: "Whether ports subscribe to the SA's notices: 0 auto, 1 off, 2 on"
        ["auto", "off", "on"],
}

const PAIRS: &[Pair] = &[Pair {
    low: &LANE_TIMEOUT_MS,
    high: &PEER_SILENCE_MS,
    rule:
        c"lane_timeout_ms cannot be above peer_silence_ms, after which any silent lane is given up",
}];
