// SPDX-License-Identifier: GPL-2.0

//! Sets of a session's lanes.

use core::ops::{BitAnd, BitOr, Sub};

/// Most lanes of a session at once.
pub const LANES_MAX: usize = u8::BITS as usize;

/// Lanes, by their index below [`LANES_MAX`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LaneSet(u8);

impl LaneSet {
    /// No lane.
    pub const NONE: Self = Self(0);

    /// Just this one.
    pub fn of(lane: usize) -> Self {
        Self(1 << (lane % LANES_MAX))
    }

    /// Whether there is none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// How many there are.
    pub fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// Whether this one is among them.
    pub fn has(self, lane: usize) -> bool {
        !(self & Self::of(lane)).is_empty()
    }

    pub(super) fn set(&mut self, lane: usize, member: bool) {
        *self = (*self - Self::of(lane)) | Self::of(lane).when(member);
    }

    /// These if the condition holds, and else none.
    pub(super) fn when(self, condition: bool) -> Self {
        Self(self.0 * u8::from(condition))
    }

    /// Those for which `keep` holds.
    pub(super) fn that(self, keep: impl Fn(usize) -> bool) -> Self {
        self.into_iter().fold(Self::NONE, |set, lane| {
            set | Self::of(lane).when(keep(lane))
        })
    }
}

impl BitOr for LaneSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for LaneSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for LaneSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// The members of a [`LaneSet`], lowest first.
pub struct Members(u8);

impl Iterator for Members {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let lowest = (self.0 != 0).then(|| self.0.trailing_zeros() as usize % LANES_MAX)?;
        self.0 &= self.0 - 1;
        Some(lowest)
    }
}

impl IntoIterator for LaneSet {
    type Item = usize;
    type IntoIter = Members;

    fn into_iter(self) -> Members {
        Members(self.0)
    }
}
