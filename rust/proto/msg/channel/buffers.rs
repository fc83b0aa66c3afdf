// SPDX-License-Identifier: GPL-2.0

//! A channel's memory, and how that of an elastic channel grows and shrinks.
//!
//! The channel says what it wants by [`Event::Resize`](super::Event::Resize). The host allocates
//! that with no lock held, and the channel takes what still suits it.

use super::borrower::Borrower;
use super::fetch::Fetches;
use super::keys::Keys;
use super::lender::Lender;
use super::ops::{Ops, Slot};
use super::ring::Ring;
use super::{Callbacks, Channel, Config};
use crate::proto::msg::device::Access;
use crate::proto::msg::{Error, Host, INLINE_MAX, REGIONS_MAX};
use core::mem::{swap, take};

/// What an elastic channel starts with, which serves an exchange of a few small messages.
const RING_MIN: usize = 512;
const OPS_MIN: usize = 2;
/// Ticks without traffic after which an elastic channel shrinks.
const IDLE_TICKS: u8 = 4;

pub(super) struct Region<M> {
    pub(super) key: u64,
    pub(super) memory: M,
    pub(super) access: Access,
}

/// All that only bulk data and regions need.
pub(super) struct Bulk<H: Host> {
    pub(super) regions: H::Array<Option<Region<H::Memory>>>,
    pub(super) lender: Lender<H>,
    pub(super) borrower: Borrower<H>,
    pub(super) keys: Keys<H>,
    pub(super) fetches: Fetches<H>,
}

impl<H: Host> Default for Bulk<H> {
    fn default() -> Self {
        Self {
            regions: Default::default(),
            lender: Lender::default(),
            borrower: Borrower::default(),
            keys: Keys::default(),
            fetches: Fetches::default(),
        }
    }
}

impl<H: Host> Bulk<H> {
    fn new(config: &Config) -> Result<Self, Error> {
        let buffers = if config.pipeline { config.depth } else { 1 };
        Ok(Self {
            regions: H::array(REGIONS_MAX, || None)?,
            lender: Lender::new()?,
            borrower: Borrower::new()?,
            keys: Keys::new(config.depth, config.takes_bulk.then_some(config.window))?,
            fetches: Fetches::new(buffers as usize)?,
        })
    }

    /// Whether it has its memory.
    pub(super) fn exists(&self) -> bool {
        !self.regions.is_empty()
    }

    fn is_idle(&self) -> bool {
        let has_regions = self.regions.iter().any(Option::is_some);
        !has_regions && self.lender.is_idle() && self.borrower.is_idle() && self.fetches.is_empty()
    }
}

/// The sizes that a channel wants. A part that has none is to stay as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    outbound: Option<usize>,
    inbound: Option<usize>,
    ops: Option<usize>,
    bulk: Option<bool>,
}

impl Sizes {
    fn least(config: &Config) -> Self {
        match config.elastic {
            false => Self::most(config),
            true => Self {
                outbound: Some(RING_MIN),
                inbound: Some(RING_MIN),
                ops: Some(OPS_MIN),
                bulk: Some(false),
            },
        }
    }

    fn most(config: &Config) -> Self {
        Self {
            outbound: Some(config.window as usize),
            inbound: Some(config.window as usize),
            ops: Some(2 * config.depth as usize),
            bulk: Some(true),
        }
    }
}

/// Memory on its way to a channel, or back from it to be freed.
pub struct Buffers<H: Host> {
    outbound: Option<Ring<H>>,
    /// With the room into which callbacks copy a record.
    inbound: Option<(Ring<H>, H::Array<u8>)>,
    ops: Option<H::Array<Slot<H::Op>>>,
    bulk: Option<Bulk<H>>,
}

impl<H: Host> Buffers<H> {
    /// Allocates what a channel starts with.
    pub fn initial(config: &Config) -> Result<Self, Error> {
        config.check()?;
        Self::new(&Sizes::least(config), config)
    }

    /// Allocates what a channel has asked for.
    pub fn new(sizes: &Sizes, config: &Config) -> Result<Self, Error> {
        let inbound = |len: usize| {
            let ring = Ring::new(len)?;
            let scratch = H::bytes(ring.len().min(INLINE_MAX))?;
            Ok((ring, scratch))
        };
        let bulk = |exists| match exists {
            true => Bulk::new(config),
            false => Ok(Bulk::default()),
        };
        Ok(Self {
            outbound: sizes.outbound.map(Ring::new).transpose()?,
            inbound: sizes.inbound.map(inbound).transpose()?,
            ops: sizes.ops.map(Ops::<H>::slots).transpose()?,
            bulk: sizes.bulk.map(bulk).transpose()?,
        })
    }
}

/// How far a change of size has got.
#[derive(Default)]
pub(super) struct Resizing {
    wanted: Sizes,
    /// The host is to be asked now.
    pub(super) is_due: bool,
    /// The host has been asked and has not delivered, or has failed to.
    pub(super) is_pending: bool,
    has_failed: bool,
    has_grown: bool,
    idle_ticks: u8,
}

impl<H: Host> Channel<H> {
    #[cold]
    fn want(&mut self, change: impl FnOnce(&mut Sizes)) {
        change(&mut self.resizing.wanted);
        (self.resizing.is_due, self.resizing.is_pending) = (!self.resizing.has_failed, true);
    }

    /// Twice what is needed now, so that growth takes few steps.
    fn ring_for(&self, needed: u64) -> Option<usize> {
        Some((2 * needed).min(self.config.window.into()) as usize)
    }

    pub(super) fn grow_outbound(&mut self, needed: u64) {
        let len = self.ring_for(needed);
        self.want(|it| it.outbound = it.outbound.max(len));
    }

    pub(super) fn grow_inbound(&mut self) {
        let lacking = self.inbound.lacking();
        if let Some(needed) = lacking.filter(|&it| it > self.inbound.capacity() as u64) {
            let len = self.ring_for(needed);
            self.want(|it| it.inbound = it.inbound.max(len));
        }
    }

    pub(super) fn grow_ops(&mut self) {
        let len = (4 * self.ops.capacity()).min(2 * self.config.depth as usize);
        self.want(|it| it.ops = it.ops.max(Some(len)));
    }

    pub(super) fn grow_bulk(&mut self) {
        self.want(|it| it.bulk = Some(true));
    }

    /// Has the channel keep all its memory from now on.
    pub(super) fn stop_being_elastic(&mut self) {
        if take(&mut self.config.elastic) {
            let most = Sizes::most(&self.config);
            self.want(|it| *it = most);
        }
    }

    /// The part of the most memory that it may have, in `parts` of that, which it has now, or would
    /// have at most on the way to `sizes`. At least one.
    pub fn weight(&self, sizes: &Sizes, parts: u32) -> u32 {
        let (window, ring) = (self.config.window as usize, |it: Option<usize>| {
            it.map_or(0, usize::next_power_of_two)
        });
        let outbound = self.outbound.capacity().max(ring(sizes.outbound));
        let inbound = self.inbound.capacity().max(ring(sizes.inbound));
        let has_bulk = self.bulk.exists() || sizes.bulk == Some(true);
        let bytes = (outbound + inbound + window * usize::from(has_bulk)) * parts as usize;
        let weight = bytes.checked_div(3 * window).unwrap_or(0) as u32 + 1;
        weight.min(parts)
    }

    /// Whether it has all the memory that it was promised.
    pub(super) fn has_buffers(&self) -> bool {
        self.config.elastic || !self.resizing.is_pending
    }

    pub(super) fn wanted_sizes(&mut self) -> Sizes {
        self.resizing.is_due = false;
        self.resizing.wanted
    }

    /// Answers [`Event::Resize`](super::Event::Resize), and leaves in `buffers` what is to be freed.
    pub fn resize(
        &mut self,
        asked: &Sizes,
        buffers: Option<&mut Buffers<H>>,
        callbacks: &mut Callbacks<H>,
    ) {
        self.want_ticks();
        let Some(buffers) = buffers else {
            (self.resizing.has_failed, self.resizing.is_due) = (true, false);
            return;
        };
        self.exchange(buffers, callbacks);
        self.client.buffer_waits = false;
        let (wanted, least) = (&mut self.resizing.wanted, Sizes::least(&self.config));
        wanted.outbound.take_if(|it| Some(*it) == asked.outbound);
        wanted.inbound.take_if(|it| Some(*it) == asked.inbound);
        wanted.ops.take_if(|it| Some(*it) == asked.ops);
        wanted.bulk.take_if(|it| Some(*it) == asked.bulk);
        self.resizing.is_pending = *wanted != Sizes::default();
        self.resizing.is_due = self.resizing.is_pending;
        self.resizing.has_grown = self.bulk.exists()
            || Some(self.outbound.capacity().max(self.inbound.capacity())) > least.inbound
            || Some(self.ops.capacity()) > least.ops;
        self.due.rewind |= asked.inbound.is_some() && self.inbound.lacking().is_some();
        self.advance();
    }

    pub(super) fn exchange(&mut self, buffers: &mut Buffers<H>, callbacks: &mut Callbacks<H>) {
        if let Some(ring) = &mut buffers.outbound {
            self.outbound.resize(ring);
        }
        if let Some((ring, scratch)) = &mut buffers.inbound {
            let len = ring.len();
            self.inbound.resize(ring);
            if self.inbound.capacity() == len {
                swap(&mut callbacks.scratch, scratch);
            }
        }
        if let Some(slots) = &mut buffers.ops {
            self.ops.resize(slots);
        }
        let may_go = || self.ops.len() == 0 && self.bulk.is_idle();
        let suits = |bulk: &&mut Bulk<H>| match self.bulk.exists() {
            true => !bulk.exists() && may_go(),
            false => true,
        };
        if let Some(bulk) = buffers.bulk.as_mut().filter(suits) {
            swap(&mut self.bulk, bulk);
            self.route_loans();
        }
    }

    /// Lets a tick pass. Returns whether another is wanted.
    pub(super) fn tick_buffers(&mut self, has_traffic: bool) -> bool {
        let resizing = &mut self.resizing;
        resizing.is_due |= take(&mut resizing.has_failed);
        resizing.idle_ticks = resizing.idle_ticks.saturating_add(1) * u8::from(!has_traffic);
        if !self.config.elastic || !resizing.has_grown || resizing.is_pending {
            return resizing.is_pending;
        }
        let is_empty = self.ops.len() == 0 && self.outbound.used() + self.inbound.waiting() == 0;
        if resizing.idle_ticks < IDLE_TICKS {
            return true;
        }
        // The peer learns that its messages were taken, and so can shrink too.
        self.hurry_ack();
        self.bulk.borrower.return_all();
        let mut least = Sizes::least(&self.config);
        least.bulk.take_if(|_| !self.bulk.is_idle());
        let has_large_rings = self.outbound.capacity().max(self.inbound.capacity()) > RING_MIN;
        let may_free = has_large_rings || self.ops.capacity() > OPS_MIN || least.bulk.is_some();
        if is_empty && may_free {
            self.want(|it| *it = least);
        }
        true
    }
}
