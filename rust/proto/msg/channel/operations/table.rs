// SPDX-License-Identifier: GPL-2.0

//! The table that holds a channel's operations.

use super::eager::EagerState;
use super::pending::{OpAction, OpKind, OpResult, OpStage, PendingOp};
use super::request_id::{new_request_id, operation_index};
use crate::proto::msg::{Error, Host, Memory as _, Operation as _, Time};
use core::iter::successors;
use core::mem::{replace, swap};

const STAGES: usize = OpStage::Completed as usize + 1;

/// An element of the table. It is on the list of its operation's stage, or on the free list.
struct ListNode<H: Host> {
    op: Option<PendingOp<H>>,
    previous: Option<u16>,
    next: Option<u16>,
}

/// A doubly linked list of table indices.
#[derive(Clone, Copy, Default)]
struct StageList {
    first: Option<u16>,
    last: Option<u16>,
}

/// The memory for a table, allocated with no lock held and given to [`Operations::swap_storage`].
pub(crate) struct OpStorage<H: Host>(H::Array<ListNode<H>>);

impl<H: Host> OpStorage<H> {
    /// Allocates `len` elements, linked into a free list.
    pub(crate) fn new(len: usize) -> Result<Self, Error> {
        let mut next_indices = 1..len as u16;
        let nodes = H::alloc_array(len, || ListNode {
            op: None,
            previous: None,
            next: next_indices.next(),
        });
        nodes.map(Self)
    }
}

/// A channel's operations, each named by its index in this table.
///
/// The table is allocated in advance, so submitting an operation allocates nothing. There is one
/// list for each [`OpStage`], in the order in which operations entered the stage.
///
/// Replies have a quota apart from the operations that this end initiates. An end whose own
/// requests have used up its depth can therefore still answer the peer's.
pub(crate) struct Operations<H: Host> {
    nodes: H::Array<ListNode<H>>,
    lists: [StageList; STAGES],
    /// The head of the free list, which is linked by `next`.
    free: Option<u16>,
    /// The number of initiated operations and the number of replies, indexed by `is_reply`.
    counts: [u32; 2],
    /// The serial number of the latest operation, and that of the latest write.
    last_serial: u64,
    last_write_serial: u64,
}

impl_default!(Operations<H>: nodes, lists, free, counts, last_serial, last_write_serial);

impl<H: Host> Operations<H> {
    pub(crate) fn capacity(&self) -> usize {
        self.nodes.len()
    }

    /// Moves to `storage`, and leaves the old storage there. Operations keep their indices, so a
    /// table that is not empty can only grow, and ignores storage that is not larger.
    pub(crate) fn swap_storage(&mut self, storage: &mut OpStorage<H>) {
        let nodes = &mut storage.0;
        let old_len = self.nodes.len();
        if self.is_empty() {
            self.free = (!nodes.is_empty()).then_some(0);
        } else if old_len < nodes.len() {
            nodes[..old_len].swap_with_slice(&mut self.nodes);
            // Put the added elements, which are already linked, at the front of the free list.
            let last = nodes.len() - 1;
            nodes[last].next = self.free.replace(old_len as u16);
        } else {
            return;
        }
        swap(&mut self.nodes, nodes);
    }

    pub(crate) fn len(&self) -> u32 {
        self.counts[0] + self.counts[1]
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The number of operations that are not replies.
    pub(crate) fn initiated(&self) -> u32 {
        self.counts[0]
    }

    pub(crate) fn last_write_serial(&self) -> u64 {
        self.last_write_serial
    }

    /// Whether the quota allows another reply, or another operation that is not a reply.
    pub(crate) fn is_within_depth(&self, is_reply: bool, depth: u32) -> bool {
        self.counts[usize::from(is_reply)] < depth
    }

    /// Whether both the quota and the storage allow another operation.
    pub(crate) fn has_room(&self, is_reply: bool, depth: u32) -> bool {
        self.is_within_depth(is_reply, depth) && self.free.is_some()
    }

    pub(crate) fn has_any(&self, stage: OpStage) -> bool {
        self.lists[stage as usize].first.is_some()
    }

    pub(crate) fn get(&self, index: u16) -> Option<&PendingOp<H>> {
        self.nodes.get(usize::from(index))?.op.as_ref()
    }

    pub(crate) fn get_mut(&mut self, index: u16) -> Option<&mut PendingOp<H>> {
        self.nodes.get_mut(usize::from(index))?.op.as_mut()
    }

    /// The oldest operation in a stage.
    pub(crate) fn first(&self, stage: OpStage) -> Option<&PendingOp<H>> {
        self.get(self.lists[stage as usize].first?)
    }

    /// The operations in a stage, oldest first.
    pub(crate) fn in_stage(&self, stage: OpStage) -> impl Iterator<Item = &PendingOp<H>> {
        let first = self.lists[stage as usize].first;
        successors(first, |&index| self.nodes[usize::from(index)].next)
            .filter_map(|index| self.get(index))
    }

    /// All operations. This scans the whole table.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut PendingOp<H>> {
        self.nodes.iter_mut().filter_map(|node| node.op.as_mut())
    }

    /// The request that has this ID, if the request still waits for its reply.
    pub(crate) fn find_request(&self, request: u64) -> Option<&PendingOp<H>> {
        let op = self.get(operation_index(request))?;
        let is_waiting = op.kind == OpKind::Request && op.stage != OpStage::Completed;
        (is_waiting && op.id == request).then_some(op)
    }

    /// Adds an operation in its first stage, and returns its index. The caller has checked
    /// [`Self::has_room`].
    #[inline(always)]
    pub(crate) fn insert(&mut self, action: OpAction, op: H::Op, deadline: Time) -> Option<u16> {
        let index = self.free?;
        let kind = OpKind::of(action);
        let stage = kind.first_stage();
        self.free = self.node(index).next;
        self.counts[usize::from(kind == OpKind::Reply)] += 1;
        self.last_serial += 1;
        let serial = self.last_serial;
        if kind == OpKind::Write {
            self.last_write_serial = serial;
        }
        let (id, offset) = match action {
            OpAction::Send => (0, None),
            OpAction::Request => {
                let reply_room = op.reply_bulk().size();
                (new_request_id(index, serial, reply_room), None)
            }
            OpAction::Reply { request } => (request, None),
            OpAction::Read { key, offset } | OpAction::Write { key, offset } => (key, Some(offset)),
        };
        self.link(index, stage);
        self.node(index).op = Some(PendingOp {
            index,
            payload: op,
            eager: EagerState::default(),
            kind,
            stage,
            deadline,
            serial,
            id,
            offset,
            result: OpResult::SUCCESS,
        });
        Some(index)
    }

    /// Moves an operation to the end of a stage's list.
    #[inline(always)]
    pub(crate) fn set_stage(&mut self, index: u16, stage: OpStage) {
        if let Some(op) = self.get_mut(index) {
            let old_stage = replace(&mut op.stage, stage);
            self.unlink(index, old_stage);
            self.link(index, stage);
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, index: u16) -> Option<PendingOp<H>> {
        let op = self.node(index).op.take()?;
        self.unlink(index, op.stage);
        self.counts[usize::from(op.kind == OpKind::Reply)] -= 1;
        self.node(index).next = self.free.replace(index);
        Some(op)
    }

    fn node(&mut self, index: u16) -> &mut ListNode<H> {
        &mut self.nodes[usize::from(index)]
    }

    fn link(&mut self, index: u16, stage: OpStage) {
        let last = self.lists[stage as usize].last.replace(index);
        let node = self.node(index);
        node.previous = last;
        node.next = None;
        match last {
            Some(last) => self.node(last).next = Some(index),
            None => self.lists[stage as usize].first = Some(index),
        }
    }

    fn unlink(&mut self, index: u16, stage: OpStage) {
        let ListNode { previous, next, .. } = *self.node(index);
        match previous {
            Some(previous) => self.node(previous).next = next,
            None => self.lists[stage as usize].first = next,
        }
        match next {
            Some(next) => self.node(next).previous = previous,
            None => self.lists[stage as usize].last = previous,
        }
    }
}
