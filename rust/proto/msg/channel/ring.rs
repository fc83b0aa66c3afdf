// SPDX-License-Identifier: GPL-2.0

//! Rings of bytes and of entries.

use crate::proto::msg::frame::ALIGN;
use crate::proto::msg::{Error, Host};
use core::ops::Range;

/// The latest bytes of a stream, by their offset in it. Its length is 0 or a power of two.
pub(super) struct Ring<H: Host>(H::Array<u8>);

impl<H: Host> Default for Ring<H> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<H: Host> Ring<H> {
    pub(super) fn new(len: usize) -> Result<Self, Error> {
        H::bytes(len.next_power_of_two()).map(Self)
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn index(&self, offset: u64) -> usize {
        offset as usize & self.0.len().wrapping_sub(1)
    }

    /// Up to `len` bytes from `offset` on, as the part before the ring's end and the part after.
    #[inline(always)]
    pub(super) fn parts(&self, offset: u64, len: usize) -> [&[u8]; 2] {
        let (start, end) = self
            .0
            .split_at_checked(self.index(offset))
            .unwrap_or_default();
        let first = len.min(end.len());
        [&end[..first], &start[..(len - first).min(start.len())]]
    }

    /// `bytes` must not be longer than the ring.
    #[inline(always)]
    pub(super) fn write(&mut self, offset: u64, bytes: &[u8]) {
        let index = self.index(offset);
        match self
            .0
            .get_mut(index..)
            .and_then(|it| it.get_mut(..bytes.len()))
        {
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

    #[inline(always)]
    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) {
        match self
            .0
            .get(self.index(offset)..)
            .and_then(|it| it.get(..bytes.len()))
        {
            Some(stored) => bytes.copy_from_slice(stored),
            None => self.read_wrapped(offset, bytes),
        }
    }

    #[cold]
    fn read_wrapped(&self, offset: u64, bytes: &mut [u8]) {
        let [first, wrapped] = self.parts(offset, bytes.len());
        bytes[..first.len()].copy_from_slice(first);
        bytes[first.len()..][..wrapped.len()].copy_from_slice(wrapped);
    }

    /// The 8 bytes at an aligned offset, which never wrap.
    #[inline(always)]
    pub(super) fn word(&self, offset: u64) -> [u8; ALIGN] {
        let word = self
            .0
            .get(self.index(offset)..)
            .and_then(<[u8]>::first_chunk);
        word.copied().unwrap_or_default()
    }

    #[inline(always)]
    pub(super) fn set_word(&mut self, offset: u64, value: &[u8]) {
        let index = self.index(offset);
        self.0[index..][..ALIGN].copy_from_slice(value);
    }

    /// Changes places with another ring, if that has room for the bytes to be kept.
    pub(super) fn exchange(&mut self, other: &mut Self, kept: Range<u64>) {
        let len = (kept.end - kept.start) as usize;
        if len <= other.len() {
            let [first, wrapped] = self.parts(kept.start, len);
            other.write(kept.start, first);
            other.write(kept.start + first.len() as u64, wrapped);
            core::mem::swap(self, other);
        }
    }
}

/// Entries in the order of their arrival. Each has a position, which counts them and wraps.
pub(super) struct Fifo<H: Host, T> {
    /// Their number is 0 or a power of two.
    entries: H::Array<Option<T>>,
    head: u16,
    tail: u16,
}

impl<H: Host, T> Default for Fifo<H, T> {
    fn default() -> Self {
        Self {
            entries: Default::default(),
            head: 0,
            tail: 0,
        }
    }
}

impl<H: Host, T> Fifo<H, T> {
    pub(super) fn new(len: usize) -> Result<Self, Error> {
        Ok(Self {
            entries: H::array(len.next_power_of_two(), || None)?,
            ..Self::default()
        })
    }

    pub(super) fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head).into()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    /// The position of the oldest entry.
    pub(super) fn head(&self) -> u16 {
        self.head
    }

    /// The position that the next entry will have.
    pub(super) fn tail(&self) -> u16 {
        self.tail
    }

    fn index(&self, position: u16) -> usize {
        usize::from(position) & self.entries.len().wrapping_sub(1)
    }

    pub(super) fn get(&self, position: u16) -> Option<&T> {
        self.entries.get(self.index(position))?.as_ref()
    }

    pub(super) fn get_mut(&mut self, position: u16) -> Option<&mut T> {
        let index = self.index(position);
        self.entries.get_mut(index)?.as_mut()
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.get(self.head)
    }

    pub(super) fn back_mut(&mut self) -> Option<&mut T> {
        self.get_mut(self.tail.wrapping_sub(1))
    }

    /// The entries, in no order.
    pub(super) fn all(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().flatten()
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten()
    }

    /// Adds an entry, unless there is no room.
    pub(super) fn push(&mut self, entry: T) -> Option<&mut T> {
        let index = self.index(self.tail);
        let free = self.entries.get_mut(index).filter(|it| it.is_none())?;
        self.tail = self.tail.wrapping_add(1);
        Some(free.insert(entry))
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let index = self.index(self.head);
        let entry = self.entries.get_mut(index)?.take()?;
        self.head = self.head.wrapping_add(1);
        Some(entry)
    }
}
