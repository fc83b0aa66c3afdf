// SPDX-License-Identifier: GPL-2.0

//! How a channel gets its memory, and how an elastic channel grows and shrinks.
//!
//! A channel cannot allocate under its lock. It states the [`BufferSizes`] that it wants in a
//! [`Resize`](super::ChannelEvent::Resize) event, and the host allocates [`ChannelBuffers`] with no
//! lock held. The channel then swaps in the buffers that still suit it, and the host frees the
//! rest.

use super::bulk::BulkData;
use super::config::ChannelConfig;
use super::operations::OpStorage;
use super::sizes::BufferSizes;
use super::stream::{ByteRing, Inbound};
use crate::proto::msg::{Error, Host, INLINE_MAX};
use core::mem::take;

/// The ticks without traffic after which an elastic channel shrinks.
const IDLE_TICKS: u8 = 4;

/// Memory on its way to a channel, or on its way back to be freed.
pub struct ChannelBuffers<H: Host> {
    pub(super) outbound: Option<ByteRing<H>>,
    /// The ring, and a [`scratch`](super::ChannelCallbacks::scratch) buffer for its largest record.
    pub(super) inbound: Option<(ByteRing<H>, H::Array<u8>)>,
    pub(super) operations: Option<OpStorage<H>>,
    pub(super) bulk_tables: Option<BulkData<H>>,
}

impl<H: Host> ChannelBuffers<H> {
    /// Checks the settings, and allocates what a channel starts with.
    pub fn initial(config: &ChannelConfig) -> Result<Self, Error> {
        config.check()?;
        if config.elastic {
            Self::new(&BufferSizes::ELASTIC_MIN, config)
        } else {
            Self::new(&BufferSizes::largest(config), config)
        }
    }

    /// Allocates what a channel has asked for.
    pub fn new(sizes: &BufferSizes, config: &ChannelConfig) -> Result<Self, Error> {
        let new_inbound = |len: usize| {
            let ring = ByteRing::new(len)?;
            let scratch = H::alloc_bytes(ring.len().min(INLINE_MAX))?;
            Ok((ring, scratch))
        };
        let new_bulk_tables = |is_wanted| {
            if is_wanted {
                BulkData::with_tables(config)
            } else {
                Ok(BulkData::default())
            }
        };
        Ok(Self {
            outbound: sizes.outbound.map(ByteRing::new).transpose()?,
            inbound: sizes.inbound.map(new_inbound).transpose()?,
            operations: sizes.operations.map(OpStorage::new).transpose()?,
            bulk_tables: sizes.bulk_tables.map(new_bulk_tables).transpose()?,
        })
    }
}

/// Decides which sizes a channel asks its host for, and when.
#[derive(Default)]
pub(super) struct Resizer {
    wanted: BufferSizes,
    /// A [`Resize`](super::ChannelEvent::Resize) event is due.
    is_due: bool,
    /// `wanted` holds a size that the host has not supplied yet.
    is_pending: bool,
    /// The last allocation failed, so the next attempt waits for a tick.
    has_failed: bool,
    /// The channel has more memory than an elastic channel starts with.
    has_grown: bool,
    idle_ticks: u8,
}

impl Resizer {
    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    pub(super) fn is_pending(&self) -> bool {
        self.is_pending
    }

    #[cold]
    fn request_resize(&mut self) {
        self.is_due = !self.has_failed;
        self.is_pending = true;
    }

    /// Twice the bytes that are needed, up to the window, so that growth takes few steps.
    fn ring_size(needed: u64, config: &ChannelConfig) -> Option<usize> {
        Some((2 * needed).min(config.window.into()) as usize)
    }

    pub(super) fn grow_outbound(&mut self, needed: u64, config: &ChannelConfig) {
        self.wanted.outbound = self.wanted.outbound.max(Self::ring_size(needed, config));
        self.request_resize();
    }

    /// Asks for a larger inbound ring, if the present ring cannot hold the bytes that were dropped.
    pub(super) fn grow_inbound<H: Host>(&mut self, inbound: &Inbound<H>, config: &ChannelConfig) {
        let needed = inbound.needed_capacity();
        if let Some(needed) = needed.filter(|&needed| needed > inbound.capacity() as u64) {
            self.wanted.inbound = self.wanted.inbound.max(Self::ring_size(needed, config));
            self.request_resize();
        }
    }

    pub(super) fn grow_operations(&mut self, capacity: usize, config: &ChannelConfig) {
        let len = Some(4 * capacity).min(BufferSizes::largest(config).operations);
        self.wanted.operations = self.wanted.operations.max(len);
        self.request_resize();
    }

    pub(super) fn request_bulk_tables(&mut self) {
        self.wanted.bulk_tables = Some(true);
        self.request_resize();
    }

    /// Makes an elastic channel inelastic, and asks for all the memory that it may need.
    pub(super) fn make_inelastic(&mut self, config: &mut ChannelConfig) {
        if take(&mut config.elastic) {
            self.wanted = BufferSizes::largest(config);
            self.request_resize();
        }
    }

    /// Asks for the smallest sizes. The bulk tables stay unless `is_bulk_idle`.
    pub(super) fn shrink(&mut self, is_bulk_idle: bool) {
        self.wanted = BufferSizes::ELASTIC_MIN;
        if !is_bulk_idle {
            self.wanted.bulk_tables = None;
        }
        self.request_resize();
    }

    /// Returns the sizes for the [`Resize`](super::ChannelEvent::Resize) event that is due.
    pub(super) fn take_due(&mut self) -> BufferSizes {
        self.is_due = false;
        self.wanted
    }

    pub(super) fn on_allocation_failed(&mut self) {
        self.has_failed = true;
        self.is_due = false;
    }

    /// Records that the host has supplied these sizes. A size that was changed while the host was
    /// allocating stays wanted.
    pub(super) fn on_resized(&mut self, supplied: &BufferSizes, has_grown: bool) {
        clear_if_supplied(&mut self.wanted.outbound, supplied.outbound);
        clear_if_supplied(&mut self.wanted.inbound, supplied.inbound);
        clear_if_supplied(&mut self.wanted.operations, supplied.operations);
        clear_if_supplied(&mut self.wanted.bulk_tables, supplied.bulk_tables);
        self.is_pending = self.wanted != BufferSizes::default();
        self.is_due = self.is_pending;
        self.has_grown = has_grown;
    }

    /// Counts a tick, and retries a failed allocation. Returns whether the channel should shrink.
    pub(super) fn tick(&mut self, has_traffic: bool, config: &ChannelConfig) -> bool {
        self.is_due |= take(&mut self.has_failed);
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        if has_traffic {
            self.idle_ticks = 0;
        }
        config.elastic && self.has_grown && !self.is_pending && self.idle_ticks >= IDLE_TICKS
    }

    pub(super) fn needs_ticks(&self, config: &ChannelConfig) -> bool {
        self.is_pending || (config.elastic && self.has_grown)
    }
}

fn clear_if_supplied<T: PartialEq>(wanted: &mut Option<T>, supplied: Option<T>) {
    if *wanted == supplied {
        *wanted = None;
    }
}
