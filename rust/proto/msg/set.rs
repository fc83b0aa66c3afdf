// SPDX-License-Identifier: GPL-2.0

//! Sets of a session's lanes, and of a channel's queues.

use core::ops::{BitAnd, BitOr, Sub};

/// The most lanes that a session has at once.
pub const LANES_MAX: usize = 8;
/// The most queues that one channel uses: in each lane, the first queue and one further queue.
pub const CHANNEL_QUEUES: usize = 2 * LANES_MAX;

/// Lanes, by their index in the session.
pub type LaneSet = BitSet<LANES_MAX>;
/// Queues, by their index in a channel: twice that of their lane, plus 1 for a further queue.
pub type QueueSet = BitSet<CHANNEL_QUEUES>;

/// The lane of the queue that a channel knows by this index.
pub(super) fn lane_of(queue: usize) -> usize {
    queue / 2
}

/// The indices by which a channel knows a lane's first queue and its further queue.
pub(super) fn queues_of(lane: usize) -> [usize; 2] {
    [2 * lane, 2 * lane + 1]
}

/// A set of indices below `N`, which is at most 16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BitSet<const N: usize>(u16);

impl<const N: usize> BitSet<N> {
    /// The empty set.
    pub const NONE: Self = Self(0);

    /// The set that has only `index`.
    pub fn of(index: usize) -> Self {
        Self(1 << (index % N))
    }

    /// Whether the set has no member.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The number of members.
    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// The lowest member.
    pub fn first(self) -> Option<usize> {
        self.into_iter().next()
    }

    /// Whether `index` is a member.
    pub fn contains(self, index: usize) -> bool {
        !(self & Self::of(index)).is_empty()
    }

    pub(super) fn set(&mut self, index: usize, member: bool) {
        *self = (*self - Self::of(index)) | Self::of(index).only_if(member);
    }

    /// This set if the condition holds, and else the empty set.
    pub(super) fn only_if(self, condition: bool) -> Self {
        Self(self.0 * u16::from(condition))
    }

    /// The members for which `keep` holds.
    pub(super) fn filter(self, keep: impl Fn(usize) -> bool) -> Self {
        self.into_iter().fold(Self::NONE, |set, index| {
            set | Self::of(index).only_if(keep(index))
        })
    }
}

impl<const N: usize> BitOr for BitSet<N> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl<const N: usize> BitAnd for BitSet<N> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl<const N: usize> Sub for BitSet<N> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// The members of a [`BitSet`], lowest first.
#[derive(Clone)]
pub struct BitSetIter<const N: usize>(u16);

impl<const N: usize> Iterator for BitSetIter<N> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        // The remainder changes nothing, but shows the compiler that the index is below `N`.
        let lowest = (self.0 != 0).then(|| self.0.trailing_zeros() as usize % N)?;
        self.0 &= self.0 - 1;
        Some(lowest)
    }
}

impl<const N: usize> IntoIterator for BitSet<N> {
    type Item = usize;
    type IntoIter = BitSetIter<N>;

    fn into_iter(self) -> BitSetIter<N> {
        BitSetIter(self.0)
    }
}
