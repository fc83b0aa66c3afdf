// SPDX-License-Identifier: GPL-2.0

//! A hash map whose readers take no lock and may be in any context.
//!
//! Each writer has keys of its own.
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

/// A key is 56 bytes, aligned to 8, that are equal only if the keys are.
pub(crate) trait Key: Copy + Send + Sync + Immutable + IntoBytes {}

impl<K: Copy + Send + Sync + Immutable + IntoBytes> Key for K {}

type Words = [u64; bindings::FERRY_RCU_KEY_WORDS as usize];

fn words<K: Key>(key: &K) -> *const u64 {
    const { assert!(size_of::<K>() == size_of::<Words>() && align_of::<K>() == align_of::<Words>()) };
    core::ptr::from_ref(key).cast()
}

/// A key and its value, which never change.
///
/// # Invariants
///
/// The key in `head` is a `K`.
#[repr(C)]
pub(crate) struct Node<K, V> {
    head: Opaque<bindings::ferry_rcu_node>,
    /// For the map's user.
    pub(crate) flags: Atomic<u32>,
    /// Where it is in [`Writer::nodes`].
    position: Atomic<u32>,
    pub(crate) value: V,
    _key: PhantomData<K>,
}

impl<K, V> Node<K, V> {
    pub(crate) fn key(&self) -> &K {
        // SAFETY: By the invariant. C never writes the key.
        unsafe { &*(&raw const (*self.head.get()).key).cast() }
    }
}

/// # Invariants
///
/// The table is initialised if `ready`. Its objects are `Node<K, V>`s from `KBox`es, which are
/// freed no sooner than a grace period after they have left it.
#[pin_data(PinnedDrop)]
pub(crate) struct Map<K, V> {
    #[pin]
    table: Opaque<bindings::rhashtable>,
    ready: Atomic<bool>,
    _nodes: PhantomData<(K, V)>,
}

// SAFETY: The table may be destroyed on any thread.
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
        // SAFETY: The table is pinned, and nobody else has it yet.
        to_result(unsafe { bindings::rcu_map_init(map.table.get()) })?;
        // INVARIANT: It has just been initialised.
        map.ready.store(true, Relaxed);
        Ok(map)
    }

    pub(crate) fn get<'a>(&'a self, key: &K, _guard: &'a rcu::Guard) -> Option<&'a Node<K, V>> {
        // SAFETY: The table is initialised, and the key has the size that it expects. By the
        // invariant, what it finds is a node that outlives the guard.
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
            // SAFETY: The table is initialised, and has no other user.
            unsafe { bindings::rhashtable_destroy(self.table.get()) }
        }
    }
}

/// Owns and numbers some nodes of a [`Map`], and removes them when dropped.
///
/// # Invariants
///
/// `nodes` has every node of the table that this writer has inserted, each at its `position`.
pub(crate) struct Writer<K: Key, V: Copy> {
    map: Arc<Map<K, V>>,
    nodes: KVVec<NonNull<Node<K, V>>>,
}

// SAFETY: The nodes may be changed and freed on any thread.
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
        // SAFETY: By the invariant. Only a mutable borrow of the writer takes a node out.
        Some(unsafe { node.as_ref() })
    }

    pub(crate) fn position(&self, key: &K) -> Option<usize> {
        let guard = rcu::read_lock();
        let node = self.map.get(key, &guard)?;
        let position = node.position.load(Relaxed) as usize;
        core::ptr::eq(self.at(position)?, node).then_some(position)
    }

    pub(crate) fn get(&self, key: &K) -> Option<&Node<K, V>> {
        self.at(self.position(key)?)
    }

    /// Adds a node, or replaces one so that readers see the old or the new.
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
            // SAFETY: `words` has checked the size and alignment, and a key has no padding.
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
        // SAFETY: The table is initialised, the new node is not in it, and any old one is.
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
            // SAFETY: It is from kmalloc, is not in the table, and needs no dropping.
            unsafe { bindings::rcu_map_free(node.as_ptr().cast()) };
        }
        linked
    }

    /// Removes a node. The last one takes its position.
    pub(crate) fn remove_at(&mut self, position: usize) {
        let Some(&node) = self.nodes.get(position) else {
            return;
        };
        // INVARIANT: The node that moves is told so.
        if let (Some(last), Some(slot)) = (self.nodes.pop(), self.nodes.get_mut(position)) {
            // SAFETY: It is in the table.
            unsafe { last.as_ref() }
                .position
                .store(position as u32, Relaxed);
            *slot = last;
        }
        // SAFETY: The node was in the table until here, is from kmalloc, and needs no dropping.
        unsafe {
            bindings::rcu_map_remove(self.map.table.get(), node.as_ptr().cast());
            bindings::rcu_map_free(node.as_ptr().cast());
        }
    }

    /// Gives back the room for nodes that have gone, if it is much.
    pub(crate) fn trim(&mut self) {
        if self.nodes.capacity() / 4 > self.nodes.len() {
            // A failure only keeps the room.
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
