// SPDX-License-Identifier: GPL-2.0

//! What the protocol asks of a queue's device, beyond frames.
//!
//! Each loan and each transfer takes an MR from the queue's pool. No call sleeps. Whatever is
//! outstanding when the queue dies ends with the queue, and has no completion.

/// Loans that the peer can ask one end of a channel for, on one queue.
pub(super) const LOAN_SLOTS: usize = 9;
/// MRs that a channel with a reserve has on each queue: one for each slot, one each for a transfer
/// of borrowed bulk data and of a region, and one for a transfer by key.
pub const RESERVED_MRS: u32 = LOAN_SLOTS as u32 + 3;

/// What a peer may do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u8);

impl Access {
    /// It may read.
    pub const READ: Self = Self(1);
    /// It may write.
    pub const WRITE: Self = Self(2);
    /// It may do both.
    pub const BOTH: Self = Self(3);

    /// Whether this includes `wanted`.
    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// Registered memory, as the peer of its owner addresses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteRange {
    /// The address of its first byte.
    pub addr: u64,
    /// Its remote key.
    pub rkey: u32,
    /// Its length.
    pub len: u32,
}

impl RemoteRange {
    /// Up to `len` bytes after the first `skip`, unless that leaves none.
    pub(super) fn subrange(&self, skip: u32, len: u32) -> Option<Self> {
        let len = self.len.checked_sub(skip)?.min(len);
        (len > 0).then_some(Self {
            addr: self.addr.wrapping_add(skip.into()),
            rkey: self.rkey,
            len,
        })
    }
}

/// A range of a client's memory.
pub struct LocalRange<'a, M> {
    /// The memory.
    pub memory: &'a M,
    /// Where in it the range starts.
    pub offset: u32,
    /// The most bytes that it has.
    pub len: u32,
}

/// Names an MR of one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MrId(pub u32);

/// How badly an MR is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MrPriority {
    /// For a key that was not asked for, which must leave some for those that are.
    Optional,
    /// Work waits for it.
    Needed,
    /// It is one of those that [`QueueDevice::reserve`] set aside.
    Reserved,
}

/// Why a device has not started some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceRefusal {
    /// The send queue is full, so a completion will follow.
    SendQueueFull,
    /// MRs or DMA addresses are short. The host gets more if it can.
    NoResources,
    /// It never will.
    Permanent,
}

/// What an MR does for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MrJob {
    /// The loan in this slot.
    Loan(u8),
    /// A piece of the transfer on this track.
    Transfer(u8),
    /// The key with this handle.
    Key(u16),
    /// A write of the bulk data of the reply with this index.
    ReplyWrite(u16),
    /// A read into the buffer with this index.
    BulkRead(u16),
}

/// Names outstanding work in its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkToken {
    /// The channel's place in its session, which is not reused while work is outstanding.
    pub(super) channel_index: u16,
    pub(super) job: MrJob,
}

/// How outstanding work has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkResult {
    /// The peer cannot touch the memory.
    Reclaimed,
    /// So many bytes are in place.
    Transferred(u32),
    /// A device refused a transfer, which has ended the queue.
    AccessError,
}

/// One queue pair and its MRs. A call may cover less than is asked, but at least one byte.
pub trait QueueDevice<M> {
    /// Sets [`RESERVED_MRS`] aside.
    fn reserve(&mut self) -> Result<(), DeviceRefusal>;

    /// Undoes one [`Self::reserve`], none of whose MRs is in use.
    fn unreserve(&mut self);

    /// Lets the peer at the start of `span`, by the time that the next frame arrives.
    ///
    /// If it `is_shared`, the CPU goes on using the memory.
    fn lend(
        &mut self,
        span: LocalRange<'_, M>,
        access: Access,
        is_shared: bool,
        claim: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal>;

    /// Takes lent memory back. Returns whether that is done, or else completes with `token`.
    fn reclaim(&mut self, mr: MrId, token: WorkToken) -> bool;

    /// Starts to read `remote` into `span`, or to write it from there, and returns the length.
    fn transfer(
        &mut self,
        span: LocalRange<'_, M>,
        remote: RemoteRange,
        access: Access,
        claim: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal>;

    /// Nanoseconds, for timing transfers.
    fn now_ns(&self) -> u64;
}

/// A queue's device, as one channel uses it.
pub(super) struct DmaContext<'a, D> {
    pub(super) device: &'a mut D,
    /// The queue's index in the channel.
    pub(super) queue: usize,
    pub(super) channel_index: u16,
    /// [`MrPriority::Reserved`] if the channel has its reserve on this queue.
    pub(super) priority: MrPriority,
}

impl<D> DmaContext<'_, D> {
    pub(super) fn token(&self, job: MrJob) -> WorkToken {
        let channel_index = self.channel_index;
        WorkToken { channel_index, job }
    }
}
