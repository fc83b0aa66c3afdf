// SPDX-License-Identifier: GPL-2.0

//! Exponential back-off, for everything that is tried again: SA requests, joins and dials.

/// `first_ms`, doubled once for each of `failures`, but at most `longest_ms`.
pub fn delay_ms(first_ms: u64, failures: u32, longest_ms: u64) -> u64 {
    let factor = 2u64.saturating_pow(failures);
    first_ms.saturating_mul(factor).min(longest_ms)
}

/// A time from 0 to `most_ms`, so that nodes which have failed together do not retry together.
pub fn jitter_ms(most_ms: u64, random: u32) -> u64 {
    u64::from(random) % most_ms.saturating_add(1)
}

/// `delay_ms`, and up to a quarter more.
pub fn with_jitter(delay_ms: u64, random: u32) -> u64 {
    delay_ms + jitter_ms(delay_ms / 4, random)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_limit() {
        let delays = [0, 1, 3, 99].map(|failures| delay_ms(100, failures, 800));
        assert_eq!(delays, [100, 200, 800, 800]);
    }

    #[test]
    fn jitter_adds_at_most_a_quarter() {
        let delays = [0, 25, 26].map(|random| with_jitter(100, random));
        assert_eq!(delays, [100, 125, 100]);
    }
}
