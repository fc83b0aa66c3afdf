// SPDX-License-Identifier: GPL-2.0

//! What the protocol needs from a queue's device, apart from sending frames.
//!
//! Each loan and each transfer takes an MR from the queue's pool. All calls are made under the
//! queue's lock, and must not sleep. Work that is outstanding when the queue dies ends with the
//! queue, and has no completion.

/// The number of loans that the peer can ask one end of a channel for, on one queue.
pub(super) const LOAN_SLOTS: usize = 9;
/// The MRs that a channel with a reserve has on each queue: one for each slot, one each for a
/// transfer of borrowed bulk data and of a region, and one for a transfer by an eager key.
pub const RESERVED_MRS: u32 = LOAN_SLOTS as u32 + 3;

/// What a peer may do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u8);

impl Access {
    /// The peer may read.
    pub const READ: Self = Self(1);
    /// The peer may write.
    pub const WRITE: Self = Self(2);
    /// The peer may read and write.
    pub const BOTH: Self = Self(3);

    /// Whether this includes `wanted`.
    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// Registered memory, as the peer of its owner addresses it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteRange {
    /// The address of the first byte.
    pub addr: u64,
    /// The remote key.
    pub rkey: u32,
    /// The length in bytes.
    pub len: u32,
}

impl RemoteRange {
    /// Up to `len` bytes after the first `skip`, or `None` if that range is empty.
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
    /// The offset of the range in the memory.
    pub offset: u32,
    /// The most bytes in the range. The memory may end sooner.
    pub len: u32,
}

/// Names an MR of one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MrId(pub u32);

/// How badly an MR is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MrPriority {
    /// The MR is for an eager key, which must leave some MRs for the loans that the peer asks for.
    Optional,
    /// Work waits for the MR.
    Needed,
    /// The MR is one of those that [`QueueDevice::reserve`] has set aside.
    Reserved,
}

/// Why a device has not started some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceRefusal {
    /// The send queue is full, so a completion will follow.
    SendQueueFull,
    /// MRs or DMA addresses are short. The host gets more MRs if it can.
    NoResources,
    /// The device can never do this work.
    Permanent,
}

/// What an MR does for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MrJob {
    /// The loan in this slot.
    Loan(u8),
    /// A piece of the transfer on this track.
    Transfer(u8),
    /// The eager key with this handle.
    Key(u16),
    /// A write of the bulk data of the reply with this index.
    ReplyWrite(u16),
    /// A read into the buffer with this index.
    BulkRead(u16),
}

/// Identifies outstanding work. The device gives it back with the work's completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkToken {
    /// The channel's index in its session, which is not reused while work is outstanding.
    pub(super) channel_index: u16,
    pub(super) job: MrJob,
}

/// How outstanding work has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkResult {
    /// The peer can no longer access the lent memory.
    Reclaimed,
    /// This many bytes have been read or written.
    Transferred(u32),
    /// A device refused a transfer, which has ended the queue.
    AccessError,
}

/// One queue pair and its MRs. A loan or transfer may cover fewer bytes than were asked for, but
/// covers at least one.
pub trait QueueDevice<M> {
    /// Sets [`RESERVED_MRS`] aside.
    fn reserve(&mut self) -> Result<(), DeviceRefusal>;

    /// Undoes one [`Self::reserve`], none of whose MRs is in use.
    fn unreserve(&mut self);

    /// Registers memory from the start of `local`. The peer can access it by the time that the next
    /// frame arrives. With `is_shared`, this node's CPU goes on using the memory meanwhile.
    fn lend(
        &mut self,
        local: LocalRange<'_, M>,
        access: Access,
        is_shared: bool,
        priority: MrPriority,
    ) -> Result<(MrId, RemoteRange), DeviceRefusal>;

    /// Takes lent memory back. Returns `true` if that is done, and else completes with `token`.
    fn reclaim(&mut self, mr: MrId, token: WorkToken) -> bool;

    /// Starts to read `remote` into `local`, or to write `local` to `remote`. Returns the length.
    fn transfer(
        &mut self,
        local: LocalRange<'_, M>,
        remote: RemoteRange,
        access: Access,
        priority: MrPriority,
        token: WorkToken,
    ) -> Result<u32, DeviceRefusal>;

    /// The time in nanoseconds, for timing transfers.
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
    /// Makes the token for work of this channel.
    pub(super) fn token(&self, job: MrJob) -> WorkToken {
        let channel_index = self.channel_index;
        WorkToken { channel_index, job }
    }
}
