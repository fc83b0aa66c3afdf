// SPDX-License-Identifier: GPL-2.0

//! What the protocol asks of a queue's device, beyond frames.
//!
//! Each loan and each transfer takes an MR from the queue's pool. No call sleeps. Whatever is
//! outstanding when the queue dies ends with the queue, and has no completion.

/// Loans that the peer can ask one end of a channel for, on one queue.
pub(super) const SLOTS: usize = 9;
/// MRs that a channel with a reserve has on each queue: one for each slot, one each for a transfer
/// of borrowed bulk data and of a region, and one for a transfer by key.
pub const RESERVED_MRS: u32 = SLOTS as u32 + 3;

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
pub struct Extent {
    /// The address of its first byte.
    pub addr: u64,
    /// Its remote key.
    pub rkey: u32,
    /// Its length.
    pub len: u32,
}

impl Extent {
    /// Up to `len` bytes after the first `skip`, unless that leaves none.
    pub(super) fn part(&self, skip: u32, len: u32) -> Option<Self> {
        let len = self.len.checked_sub(skip)?.min(len);
        (len > 0).then_some(Self {
            addr: self.addr.wrapping_add(skip.into()),
            rkey: self.rkey,
            len,
        })
    }
}

/// A range of a client's memory.
pub struct Span<'a, M> {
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
pub enum Claim {
    /// For a key that was not asked for, which must leave some for those that are.
    Spare,
    /// Work waits for it.
    Needed,
    /// It is one of those that [`Device::reserve`] set aside.
    Reserved,
}

/// Why a device has not started some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The send queue is full, so a completion will follow.
    Full,
    /// MRs or DMA addresses are short. The host gets more if it can.
    Short,
    /// It never will.
    Permanent,
}

/// What an MR does for a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Job {
    /// The loan in this slot.
    Loan(u8),
    /// A piece of the transfer on this track.
    Transfer(u8),
    /// The key with this handle.
    Key(u16),
    /// A write of the bulk data of the reply with this index.
    Push(u16),
    /// A read into the buffer with this index.
    Fetch(u16),
}

/// Names outstanding work in its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    /// The channel's place in its session, which is not reused while work is outstanding.
    pub(super) place: u16,
    pub(super) job: Job,
}

/// How outstanding work has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Done {
    /// The peer cannot touch the memory.
    Reclaimed,
    /// So many bytes are in place.
    Moved(u32),
    /// A device refused a transfer, which has ended the queue.
    Refused,
}

/// One queue pair and its MRs. A call may cover less than is asked, but at least one byte.
pub trait Device<M> {
    /// Sets [`RESERVED_MRS`] aside.
    fn reserve(&mut self) -> Result<(), Refusal>;

    /// Undoes one [`Self::reserve`], none of whose MRs is in use.
    fn unreserve(&mut self);

    /// Lets the peer at the start of `span`, by the time that the next frame arrives.
    ///
    /// If it `is_shared`, the CPU goes on using the memory.
    fn lend(
        &mut self,
        span: Span<'_, M>,
        access: Access,
        is_shared: bool,
        claim: Claim,
    ) -> Result<(MrId, Extent), Refusal>;

    /// Takes lent memory back. Returns whether that is done, or else completes with `token`.
    fn reclaim(&mut self, mr: MrId, token: Token) -> bool;

    /// Starts to read `remote` into `span`, or to write it from there, and returns the length.
    fn transfer(
        &mut self,
        span: Span<'_, M>,
        remote: Extent,
        access: Access,
        claim: Claim,
        token: Token,
    ) -> Result<u32, Refusal>;

    /// Nanoseconds, for timing transfers.
    fn now_ns(&self) -> u64;
}

/// A queue's device, as one channel uses it.
pub(super) struct Dma<'a, D> {
    pub(super) device: &'a mut D,
    /// The queue's index in the channel.
    pub(super) queue: usize,
    pub(super) place: u16,
    /// [`Claim::Reserved`] if the channel has its reserve on this queue.
    pub(super) claim: Claim,
}

impl<D> Dma<'_, D> {
    pub(super) fn token(&self, job: Job) -> Token {
        let place = self.place;
        Token { place, job }
    }
}
