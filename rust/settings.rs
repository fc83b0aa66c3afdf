// SPDX-License-Identifier: GPL-2.0

//! The module's settings, which `ferry set` changes at run time.

use crate::os::once::ReadOnce;
use kernel::{
    prelude::*,
    sync::atomic::{Atomic, Relaxed},
};

/// A number within limits.
pub(crate) struct Setting {
    /// In upper case here, in lower case for users.
    pub(crate) name: &'static str,
    pub(crate) help: &'static str,
    pub(crate) initial: u32,
    pub(crate) minimum: u32,
    pub(crate) maximum: u32,
    value: Atomic<u32>,
}

impl Setting {
    pub(crate) const fn new(
        name: &'static str,
        help: &'static str,
        initial: u32,
        minimum: u32,
        maximum: u32,
    ) -> Self {
        Self {
            name,
            help,
            initial,
            minimum,
            maximum,
            value: Atomic::new(initial),
        }
    }

    #[inline]
    pub(crate) fn get(&self) -> u32 {
        self.value.read_once()
    }

    pub(crate) fn check(&self, value: u64) -> Result<u32> {
        let value = u32::try_from(value).ok();
        value
            .filter(|it| (self.minimum..=self.maximum).contains(it))
            .ok_or(ERANGE)
    }

    /// Takes a value from [`Self::check`].
    pub(crate) fn set(&self, value: u32) {
        self.value.store(value, Relaxed);
    }
}

macro_rules! settings {
    ($($name:ident = $initial:literal in $minimum:literal..=$maximum:literal: $help:literal,)*) => {
        $(
            #[doc = $help]
            pub(crate) static $name: Setting =
                Setting::new(stringify!($name), $help, $initial, $minimum, $maximum);
        )*

        pub(crate) static ALL: &[&Setting] = &[$(&$name),*];
    };
}

settings! {
    PATH_MAX_ENTRIES = 524_288 in 1..=16_777_216: "Entries that the cache holds",
    PATH_MAX_WAITING = 16_384 in 1..=1_048_576: "Questions that may wait for an answer",
    PATH_TTL_MS = 900_000 in 100..=604_800_000: "Longest life of an entry",
    PATH_NEGATIVE_TTL_MS = 2_000 in 0..=600_000: "How long the lack of a path is remembered",
    PATH_GRACE_MS = 600_000 in 0..=86_400_000: "How long past expiry a silent SA's paths serve",
    PATH_RECHECK_MS = 10_000 in 100..=86_400_000: "Least time between checks of a stock ULP's path",
    PATH_REFRESH_PER_MINUTE = 12 in 1..=600_000: "Queries that a port may spend on renewing paths",
    SA_MAX_IN_FLIGHT = 32 in 1..=128: "Requests that a port has in flight to the SA",
    SA_TIMEOUT_MS = 1_000 in 10..=60_000: "Wait for the SA before the first retry",
    RESOLVER_TIMEOUT_MS = 200 in 1..=60_000: "Wait for the resolver before the fabric is asked",
    RESOLVER_NAME_TIMEOUT_MS = 8_000 in 1..=120_000: "Wait for the resolver to look a name up",
    LANE_TIMEOUT_MS = 360 in 40..=600_000: "How long a lane may not answer while another does",
    PEER_SILENCE_MS = 4_000 in 1_500..=600_000: "Silence after which a peer or a lane is dead",
    PEER_TIMEOUT_MS = 30_000 in 500..=86_400_000: "How long channels outlast their last lane",
    PROTOCOL_VERSION_MIN = 1 in 1..=2: "Lowest version of the protocol that a new lane may have",
    PROTOCOL_VERSION_MAX = 2 in 1..=2: "Highest version of the protocol that a new lane may have",
    POLL_MODE = 0 in 0..=2: "How lanes wait for completions: 0 adaptive, 1 interrupt, 2 busy",
    POLL_US = 3_000 in 1..=100_000: "Longest wait for a completion that adaptive polling bridges",
    NODE_MAX_ACCEPTED = 4_096 in 0..=262_144: "Channels that peers may have open on one node",
    PORT = 7_470 in 1..=65_535: "Port number on which nodes start to listen, and which they dial",
}
