// SPDX-License-Identifier: GPL-2.0

//! Tests of arrays and their lists, on a host that has only storage.

use super::*;
use crate::proto::msg::{Buffer, Memory, Operation};

/// The longest block that [`Heap`] makes.
const LONGEST: usize = 1024;

struct Heap;

impl Host for Heap {
    type Array<T> = Vec<T>;
    type Block<T> = Vec<T>;
    type Memory = Never;
    type Op = Never;
    type Buffer = Never;
    type Handler = ();
    type QueueRef = ();

    fn alloc_block<T>(len: usize, fill: impl FnMut() -> T) -> Result<Vec<T>, Error> {
        match len {
            ..=LONGEST => Self::alloc_array(len, fill),
            _ => Err(Error::NoMemory),
        }
    }

    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<Vec<T>, Error> {
        Ok(core::iter::repeat_with(fill).take(len).collect())
    }
}

#[derive(Clone)]
enum Never {}

impl Memory for Never {
    fn size(&self) -> u32 {
        match *self {}
    }

    fn is_copyable(&self) -> bool {
        match *self {}
    }

    fn read(&self, _: u32, _: &mut [u8]) {}

    fn write(&self, _: u32, _: &[u8]) {}
}

impl Buffer for Never {
    type Memory = Self;

    fn memory(&self) -> &Self {
        self
    }
}

impl Operation for Never {
    type Memory = Self;
    type Cookie = ();

    fn into_cookie(self) {}

    fn data(&self) -> &[u8] {
        match *self {}
    }

    fn bulk(&self) -> &Self {
        self
    }

    fn reply(&mut self) -> &mut [u8] {
        match *self {}
    }

    fn reply_bulk(&self) -> &Self {
        self
    }
}

impl Linked for [ListLink; 2] {
    fn link(&mut self, list: usize) -> &mut ListLink {
        &mut self[list]
    }
}

type Table = BlockArray<Heap, [ListLink; 2]>;

fn drain<const NUMBER: usize>(list: &mut IndexList<NUMBER>, table: &mut Table) -> Vec<usize> {
    core::iter::from_fn(|| list.pop(table)).collect()
}

#[test]
fn a_table_has_only_the_blocks_that_were_used() {
    let mut table = BlockArray::<Heap, u64>::default();
    *table.get_or_alloc(3).unwrap() = 7;
    *table.get_or_alloc(5000).unwrap() = 9;
    let found = [3, 2, 4, 5000, usize::MAX].map(|index| table.get(index).copied());
    assert_eq!(found, [Some(7), Some(0), None, Some(9), None]);
}

#[test]
fn a_table_that_cannot_grow_keeps_its_entries() {
    let mut table = BlockArray::<Heap, u64>::default();
    *table.get_or_alloc(3).unwrap() = 7;
    assert_eq!(table.get_or_alloc(512 * LONGEST), Err(Error::NoMemory));
    assert_eq!(table.get(3), Some(&7));
}

#[test]
fn an_entry_waits_once_in_each_list() {
    let mut table = Table::default();
    let mut one = IndexList::<0>::default();
    let mut other = IndexList::<1>::default();
    for index in [16_383, 0, 16_383, 5, 0] {
        table.get_or_alloc(index).unwrap();
        one.push(&mut table, index);
        other.push_front(&mut table, index);
    }
    // The block of this entry does not exist.
    one.push(&mut table, 2000);
    assert_eq!((one.first(), one.last()), (Some(16_383), Some(5)));
    assert_eq!(drain(&mut one, &mut table), [16_383, 0, 5]);
    assert_eq!(drain(&mut other, &mut table), [5, 0, 16_383]);
    one.push(&mut table, 5);
    assert_eq!(drain(&mut one, &mut table), [5]);
}
