// SPDX-License-Identifier: GPL-2.0

//! Which of the SA's notices a port subscribes to.
//!
//! The SA sends each notice to each subscriber, and has no filter for the ports that a subscriber
//! cares about. If every port subscribed, its work would grow with the square of the fabric's size.
//! LIDs are unique, so a limit on them bounds the subscribers with no word between the nodes.

/// The highest LID of a fabric that counts as small. OpenSM keeps track of 1,000 Reports at once.
pub const SMALL_FABRIC_LID: u16 = 1024;

/// A port has come or gone, and a multicast group has. A set of them is a mask of their positions.
pub const TRAPS: [u16; 4] = [64, 65, 66, 67];
const OF_PORTS: u8 = 0b0011;
const ALL: u8 = 0b1111;

/// The traps to subscribe to, by the setting `sa_notices`.
///
/// `highest_lid` is the highest that the port has seen, divided by the LIDs that each port has.
pub fn wanted(setting: u32, has_subscriber: bool, highest_lid: u16) -> u8 {
    const AUTO: u32 = 0;
    const OFF: u32 = 1;
    match setting {
        OFF => 0,
        _ if has_subscriber => ALL,
        AUTO if highest_lid > SMALL_FABRIC_LID => 0,
        _ => OF_PORTS,
    }
}

/// Over how many milliseconds the ports spread their first requests to a new SM.
pub fn spread_ms(highest_lid: u16) -> u32 {
    const MS_FOR_EACH_PORT: u32 = 4;
    u32::from(highest_lid.max(SMALL_FABRIC_LID)) * MS_FOR_EACH_PORT
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subscribers_do_not_grow_with_the_fabric() {
        // The worst case: no port has heard of any LID but its own.
        let subscribers = |ports| {
            (1..=ports)
                .filter(|&lid| wanted(0, false, lid) != 0)
                .count()
        };
        assert_eq!([100, 2_000, 40_000].map(subscribers), [100, 1024, 1024]);
    }

    #[test]
    fn groups_are_only_for_ulps_that_listen() {
        assert_eq!([false, true].map(|ulp| wanted(0, ulp, 5)), [OF_PORTS, ALL]);
        assert_eq!(
            [0, 1, 2].map(|setting| wanted(setting, false, 40_000)),
            [0, 0, OF_PORTS]
        );
        assert_eq!(wanted(1, true, 5), 0);
    }
}
