// SPDX-License-Identifier: GPL-2.0

//! Sharing a pool among parties, such as namespaces, whose number is not known in advance.
//!
//! A party may take more only while it holds less than what is still free. A party that is alone
//! therefore gets half of the pool. If `n` parties take all that they can, each settles at one part
//! in `n + 1`, which leaves one part for a newcomer.

/// The most that one party may hold, while all of them together hold `used`.
pub fn allowance(pool: u32, used: u32) -> u32 {
    pool.saturating_sub(used)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each party in turn gives back what it has, and takes all that it may.
    fn settle(pool: u32, parties: usize) -> Vec<u32> {
        let mut held = vec![0; parties];
        for party in (0..parties).cycle().take(50 * parties) {
            held[party] = 0;
            while held[party] < allowance(pool, held.iter().sum()) {
                held[party] += 1;
            }
        }
        held
    }

    #[test]
    fn greedy_parties_get_equal_parts_and_leave_one() {
        assert_eq!(settle(1000, 1), [500]);
        let held = settle(1000, 9);
        assert!(
            held.iter().all(|part| (95..=105).contains(part)),
            "{held:?}"
        );
        assert!(allowance(1000, held.iter().sum()) >= 95);
    }
}
