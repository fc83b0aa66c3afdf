// SPDX-License-Identifier: GPL-2.0

//! A hash map on `rhashtable`, whose readers take no lock and may be in any context.
//!
//! Readers use the [`Map`]. All changes go through a [`Writer`], which owns the nodes that it has
//! inserted. One map may have several writers, each under a lock of its own, provided that no two
//! writers use the same key.
//!
//! C header: [`include/linux/rhashtable.h`](srctree/include/linux/rhashtable.h)

use crate::bindings;
use core::{marker::PhantomData, ptr::NonNull};
use kernel::{
    alloc::{flags::__GFP_NOWARN, Flags},
    error::to_result,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        rcu, Arc,
    },
    types::Opaque,
};
use zerocopy::{Immutable, IntoBytes};

/// A key, which C hashes and compares as seven 64-bit words.
///
/// It must have 56 bytes, aligned to 8, which [`words`] checks at build time.
pub(crate) trait Key: Copy + Send + Sync + Immutable + IntoBytes {}

impl<K: Copy + Send + Sync + Immutable + IntoBytes> Key for K {}

type Words = [u64; bindings::FERRY_RCU_KEY_WORDS as usize];

fn words<K: Key>(key: &K) -> *const u64 {
    const { assert!(size_of::<K>() == size_of::<Words>()) };
    const { assert!(align_of::<K>() == align_of::<Words>()) };
    core::ptr::from_ref(key).cast()
}

/// An entry of a [`Map`]. Its key and value never change: a writer replaces the whole node.
///
/// # Invariants
///
/// The key in `head` is a valid `K`.
#[repr(C)]
pub(crate) struct Node<K, V> {
    head: Opaque<bindings::ferry_rcu_node>,
    /// The map does not interpret these. Readers may change them.
    pub(crate) flags: Atomic<u32>,
    /// The node's index in [`Writer::nodes`].
    position: Atomic<u32>,
    pub(crate) value: V,
    _key: PhantomData<K>,
}

impl<K, V> Node<K, V> {
    pub(crate) fn key(&self) -> &K {
        // SAFETY: The key is a valid `K` by the type invariant, and `words` has checked its size
        // and alignment. C writes only the other fields of `head`.
        unsafe { &*(&raw const (*self.head.get()).key).cast() }
    }
}

/// The readers' side of the map, shared with each [`Writer`].
///
/// # Invariants
///
/// - `table` is initialised if `ready` is set, as it is in every map that [`Map::new`] returns.
/// - The objects in `table` are `Node<K, V>`s from `KBox`es. A node is freed no sooner than an RCU
///   grace period after it has left the table.
#[pin_data(PinnedDrop)]
pub(crate) struct Map<K, V> {
    #[pin]
    table: Opaque<bindings::rhashtable>,
    ready: Atomic<bool>,
    _nodes: PhantomData<(K, V)>,
}

// SAFETY: An `rhashtable` is not tied to a thread, and the keys and values are `Send`.
unsafe impl<K: Send, V: Send> Send for Map<K, V> {}
// SAFETY: rhashtable allows concurrent use, and readers only get shared references.
unsafe impl<K: Sync, V: Sync> Sync for Map<K, V> {}

impl<K: Key, V: Copy> Map<K, V> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            table: Opaque::zeroed(),
            ready: Atomic::new(false),
            _nodes: PhantomData,
        });
        let map = Arc::pin_init(init, GFP_KERNEL)?;
        // SAFETY: The table is writable and pinned, and no other thread can reach it yet.
        to_result(unsafe { bindings::rcu_map_init(map.table.get()) })?;
        // INVARIANT: `rcu_map_init` has succeeded.
        map.ready.store(true, Relaxed);
        Ok(map)
    }

    pub(crate) fn get<'a>(&'a self, key: &K, _guard: &'a rcu::Guard) -> Option<&'a Node<K, V>> {
        // SAFETY: The table is initialised, `words` gives the seven words that C reads, and the
        // guard holds the RCU read lock. By the type invariant, the result is null or a node that
        // is not freed before the guard is dropped.
        unsafe {
            bindings::rcu_map_find(self.table.get(), words(key))
                .cast::<Node<K, V>>()
                .as_ref()
        }
    }
}

#[pinned_drop]
impl<K, V> PinnedDrop for Map<K, V> {
    fn drop(self: Pin<&mut Self>) {
        if self.ready.load(Relaxed) {
            // SAFETY: `ready` says that the table is initialised. Readers and writers hold a
            // reference to the map, so none is left.
            unsafe { bindings::rhashtable_destroy(self.table.get()) }
        }
    }
}

/// Owns some of the nodes of a [`Map`], and removes them when dropped. Process context.
///
/// The nodes have the positions from 0 to `len() - 1`, so that the writer's owner can scan them in
/// batches.
///
/// # Invariants
///
/// `nodes` holds exactly the nodes that this writer has in the table, each at its `position`.
pub(crate) struct Writer<K: Key, V: Copy> {
    map: Arc<Map<K, V>>,
    nodes: KVVec<NonNull<Node<K, V>>>,
}

// SAFETY: The writer owns its nodes, whose keys and values are `Send` and `Sync`, and `rhashtable`
// may be changed from any thread.
unsafe impl<K: Key, V: Copy + Send + Sync> Send for Writer<K, V> {}

impl<K: Key, V: Copy> Writer<K, V> {
    pub(crate) fn new(map: &Arc<Map<K, V>>) -> Self {
        Self {
            map: map.clone(),
            nodes: KVVec::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn at(&self, position: usize) -> Option<&Node<K, V>> {
        let node = self.nodes.get(position)?;
        // SAFETY: The node is in the table by the type invariant, and so has not been freed.
        // Removing it needs a mutable borrow of the writer, which the result rules out.
        Some(unsafe { node.as_ref() })
    }

    /// The position of the node with this key, unless the node is missing or is another writer's.
    pub(crate) fn position(&self, key: &K) -> Option<usize> {
        let guard = rcu::read_lock();
        let node = self.map.get(key, &guard)?;
        let position = node.position.load(Relaxed) as usize;
        core::ptr::eq(self.at(position)?, node).then_some(position)
    }

    pub(crate) fn get(&self, key: &K) -> Option<&Node<K, V>> {
        self.at(self.position(key)?)
    }

    /// Adds a node, or replaces the node with this key. Readers see either the old or the new node.
    ///
    /// `gfp` is for the node only. The call may sleep whatever `gfp` says.
    pub(crate) fn insert(&mut self, key: &K, value: V, flags: u32, gfp: Flags) -> Result {
        let old = self.get(key).map(|node| node.position.load(Relaxed));
        let position = match old {
            Some(position) => position,
            None => {
                self.nodes.reserve(1, GFP_KERNEL | __GFP_NOWARN)?;
                self.nodes.len().try_into()?
            }
        };
        // INVARIANT: The key is a copy of a `K`.
        let head = bindings::ferry_rcu_node {
            // SAFETY: `words` has checked the size and alignment, and `IntoBytes` rules out
            // padding.
            key: unsafe { words(key).cast::<Words>().read() },
            ..Default::default()
        };
        let node = Node {
            head: Opaque::new(head),
            flags: Atomic::new(flags),
            position: Atomic::new(position),
            value,
            _key: PhantomData,
        };
        let node = NonNull::from(KBox::leak(KBox::new(node, gfp | __GFP_NOWARN)?));
        let (table, raw) = (self.map.table.get(), node.as_ptr().cast());
        let slot = self.nodes.get_mut(position as usize);
        // SAFETY: The table is initialised. A `Node` starts with its `ferry_rcu_node`. The new node
        // is in no table, and any old node is in this table by the type invariant.
        let linked = to_result(unsafe {
            match &slot {
                Some(old) => bindings::rcu_map_replace(table, old.as_ptr().cast(), raw),
                None => bindings::rcu_map_insert(table, raw),
            }
        });
        // INVARIANT: A node that has entered the table is recorded, in room that was reserved.
        let unlinked = match (linked, slot) {
            (Err(_), _) => Some(node),
            (Ok(()), Some(slot)) => Some(core::mem::replace(slot, node)),
            (Ok(()), None) => self.nodes.push_within_capacity(node).ok().and(None),
        };
        if let Some(node) = unlinked {
            // SAFETY: The node is from a `KBox`, and so from `kmalloc()`. It is not in the table,
            // and `kfree_rcu()` waits for any reader that found it there. Keys and values are
            // `Copy`, so they need no drop.
            unsafe { bindings::rcu_map_free(node.as_ptr().cast()) };
        }
        linked
    }

    /// Removes the node at `position`. The last node moves to that position.
    pub(crate) fn remove_at(&mut self, position: usize) {
        let Some(&node) = self.nodes.get(position) else {
            return;
        };
        // INVARIANT: The last node's `position` is updated as the node moves.
        if let (Some(last), Some(slot)) = (self.nodes.pop(), self.nodes.get_mut(position)) {
            // SAFETY: `last` is still in the table, and so has not been freed.
            unsafe { last.as_ref() }
                .position
                .store(position as u32, Relaxed);
            *slot = last;
        }
        // SAFETY: The node is in the table by the type invariant, and has just left `nodes`, so it
        // is freed only once. It is from `kmalloc()` and needs no drop, and `kfree_rcu()` waits for
        // its readers.
        unsafe {
            bindings::rcu_map_remove(self.map.table.get(), node.as_ptr().cast());
            bindings::rcu_map_free(node.as_ptr().cast());
        }
    }

    /// Shrinks the array of nodes if less than a quarter of it is in use.
    pub(crate) fn trim(&mut self) {
        if self.nodes.capacity() / 4 > self.nodes.len() {
            // On failure the array keeps its size, which is harmless.
            let _ = self.nodes.shrink_to(0, GFP_KERNEL);
        }
    }
}

impl<K: Key, V: Copy> Drop for Writer<K, V> {
    fn drop(&mut self) {
        for position in (0..self.len()).rev() {
            self.remove_at(position);
            super::task::cond_resched();
        }
    }
}
