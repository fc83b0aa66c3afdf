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
    /// The sizes with which an elastic channel starts, and to which it returns when idle.
    pub(super) const ELASTIC_MIN: Self = Self {
        outbound: Some(RING_MIN),
        inbound: Some(RING_MIN),
        operations: Some(OPERATIONS_MIN),
        bulk_tables: Some(false),
    };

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
