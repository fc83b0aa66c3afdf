// SPDX-License-Identifier: GPL-2.0

//! A ring buffer of bytes.

use crate::proto::msg::frame::ALIGN;
use crate::proto::msg::{Error, Host};
use core::ops::Range;

/// Holds the latest bytes of a stream, addressed by their offset in the stream.
///
/// The ring has no head or tail: its owner knows which offsets are valid. Its length is 0 or a
/// power of two.
pub(crate) struct ByteRing<H: Host>(H::Array<u8>);

impl_default!(ByteRing<H>: 0);

impl<H: Host> ByteRing<H> {
    /// Allocates a ring of at least `len` bytes.
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        H::alloc_bytes(len.next_power_of_two()).map(Self)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn index(&self, offset: u64) -> usize {
        offset as usize & self.0.len().wrapping_sub(1)
    }

    /// Up to `len` bytes from `offset` on, split where the ring wraps.
    pub(crate) fn slices(&self, offset: u64, len: usize) -> [&[u8]; 2] {
        let index = self.index(offset);
        let (start, end) = self.0.split_at_checked(index).unwrap_or_default();
        let first = len.min(end.len());
        [&end[..first], &start[..(len - first).min(start.len())]]
    }

    /// Stores `bytes`, which must not be longer than the ring, at `offset`.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: u64, bytes: &[u8]) {
        let index = self.index(offset);
        let rest = self.0.get_mut(index..);
        match rest.and_then(|rest| rest.get_mut(..bytes.len())) {
            Some(room) => room.copy_from_slice(bytes),
            None => self.write_wrapped(index, bytes),
        }
    }

    #[cold]
    fn write_wrapped(&mut self, index: usize, bytes: &[u8]) {
        let (start, end) = self.0.split_at_mut_checked(index).unwrap_or_default();
        let (first, wrapped) = bytes.split_at(bytes.len().min(end.len()));
        end[..first.len()].copy_from_slice(first);
        start[..wrapped.len()].copy_from_slice(wrapped);
    }

    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) {
        let rest = self.0.get(self.index(offset)..);
        match rest.and_then(|rest| rest.get(..bytes.len())) {
            Some(stored) => bytes.copy_from_slice(stored),
            None => self.read_wrapped(offset, bytes),
        }
    }

    #[cold]
    fn read_wrapped(&self, offset: u64, bytes: &mut [u8]) {
        let [first, wrapped] = self.slices(offset, bytes.len());
        bytes[..first.len()].copy_from_slice(first);
        bytes[first.len()..][..wrapped.len()].copy_from_slice(wrapped);
    }

    /// The 8 bytes at an aligned offset. An aligned word never wraps.
    pub(super) fn word(&self, offset: u64) -> [u8; ALIGN] {
        let rest = self.0.get(self.index(offset)..);
        let word = rest.and_then(<[u8]>::first_chunk);
        word.copied().unwrap_or_default()
    }

    pub(super) fn set_word(&mut self, offset: u64, value: &[u8]) {
        let index = self.index(offset);
        self.0[index..][..ALIGN].copy_from_slice(value);
    }

    /// Copies the bytes in `kept` to `other` and swaps the two rings. Does nothing if `other` is
    /// too small for those bytes.
    pub(super) fn swap_keeping(&mut self, other: &mut Self, kept: Range<u64>) {
        let len = (kept.end - kept.start) as usize;
        if len <= other.len() {
            let [first, wrapped] = self.slices(kept.start, len);
            other.write(kept.start, first);
            other.write(kept.start + first.len() as u64, wrapped);
            core::mem::swap(self, other);
        }
    }
}
