// SPDX-License-Identifier: GPL-2.0

//! Which of the SA's notices a port subscribes to.
//!
//! The SA sends each notice to each subscriber, and has no filter for the ports that a subscriber
//! cares about. If every port subscribed, the SA's work would grow with the square of the fabric's
//! size. So by default a port subscribes only while it has seen no high LID. LIDs are unique, so
//! this bounds the number of subscribers without any coordination between the nodes.

/// The highest LID of a fabric that counts as small. OpenSM keeps track of 1,000 Reports at once.
pub const SMALL_FABRIC_LID: u16 = 1024;

/// The traps for a GID in service, a GID out of service, a multicast group created and a multicast
/// group deleted. A set of traps is a bit mask of indexes into this array.
pub const TRAPS: [u16; 4] = [64, 65, 66, 67];
const PORT_TRAPS: u8 = 0b0011;
const ALL_TRAPS: u8 = 0b1111;

/// The set of [`TRAPS`] to subscribe to.
///
/// `setting` is the value of `sa_notices`, and `has_subscriber` says whether a ULP wants notices.
/// `highest_lid` is the highest LID that the port has seen, divided by the number of LIDs of each
/// port.
pub fn wanted(setting: u32, has_subscriber: bool, highest_lid: u16) -> u8 {
    const AUTO: u32 = 0;
    const OFF: u32 = 1;
    match setting {
        OFF => 0,
        _ if has_subscriber => ALL_TRAPS,
        AUTO if highest_lid > SMALL_FABRIC_LID => 0,
        _ => PORT_TRAPS,
    }
}

/// The time over which the ports of a fabric spread their first requests to a new SM, so that the
/// requests do not all arrive at once.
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
        assert_eq!(
            [false, true].map(|ulp| wanted(0, ulp, 5)),
            [PORT_TRAPS, ALL_TRAPS]
        );
        assert_eq!(
            [0, 1, 2].map(|setting| wanted(setting, false, 40_000)),
            [0, 0, PORT_TRAPS]
        );
        assert_eq!(wanted(1, true, 5), 0);
    }
}
