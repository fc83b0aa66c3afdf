// SPDX-License-Identifier: GPL-2.0

//! The sizes of a channel's memory.

use super::config::ChannelConfig;

/// The ring size and the number of operations with which an elastic channel starts. They suffice
/// for an exchange of a few small messages.
pub(super) const RING_MIN: usize = 512;
pub(super) const OPERATIONS_MIN: usize = 2;

/// The sizes that a channel wants for its four allocations. `None` leaves one as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferSizes {
    /// The bytes of each stream's ring.
    pub(super) outbound: Option<usize>,
    pub(super) inbound: Option<usize>,
    /// The elements of the table of operations.
    pub(super) operations: Option<usize>,
    /// Whether the bulk tables are allocated.
    pub(super) bulk_tables: Option<bool>,
}

impl BufferSizes {
    /// The sizes with which a channel starts, and to which an idle channel returns.
    pub(super) fn smallest(config: &ChannelConfig) -> Self {
        if !config.elastic {
            return Self::largest(config);
        }
        Self {
            outbound: Some(RING_MIN),
            inbound: Some(RING_MIN),
            operations: Some(OPERATIONS_MIN),
            bulk_tables: Some(false),
        }
    }

    /// The sizes with which a channel can use its whole window and depth.
    pub(super) fn largest(config: &ChannelConfig) -> Self {
        Self {
            outbound: Some(config.window as usize),
            inbound: Some(config.window as usize),
            // Replies have a quota of their own.
            operations: Some(2 * config.depth as usize),
            bulk_tables: Some(true),
        }
    }
}

/// The sizes that a channel's four allocations have at present.
#[derive(Clone, Copy)]
pub(super) struct Capacities {
    pub(super) outbound: usize,
    pub(super) inbound: usize,
    pub(super) operations: usize,
    pub(super) has_bulk_tables: bool,
}

impl Capacities {
    /// Whether a ring or the table of operations is larger than an elastic channel starts with.
    pub(super) fn exceeds_minimum(&self) -> bool {
        self.outbound.max(self.inbound) > RING_MIN || self.operations > OPERATIONS_MIN
    }

    /// See [`Channel::weight`](super::Channel::weight). The bulk tables count as one window.
    pub(super) fn weight(&self, wanted: &BufferSizes, window: usize, full_weight: u32) -> u32 {
        let ring_size = |wanted: Option<usize>| wanted.map_or(0, usize::next_power_of_two);
        let outbound = self.outbound.max(ring_size(wanted.outbound));
        let inbound = self.inbound.max(ring_size(wanted.inbound));
        let has_bulk_tables = self.has_bulk_tables || wanted.bulk_tables == Some(true);
        let bytes = outbound + inbound + window * usize::from(has_bulk_tables);
        let share = (bytes * full_weight as usize).checked_div(3 * window);
        (share.unwrap_or(0) as u32 + 1).min(full_weight)
    }
}
