// SPDX-License-Identifier: GPL-2.0

//! What the protocol asks of a lane's device, beyond frames.
//!
//! Each channel has [`WINDOWS`] windows on each lane. A window maps one extent of a client's memory
//! at a time, and has at most one command outstanding. Commands die with their lane.

/// Loans that one end of a channel makes on a lane.
pub(super) const SLOTS: usize = 9;
/// The slots for bulk data. The rest are for regions.
pub(super) const BULK_SLOTS: [usize; 2] = [0, 8];
/// Transfers that one end of a channel makes at once: one of bulk data, one for a region.
pub(super) const TRANSFERS: usize = 2;
/// A channel's windows: one for each loan, then one for each transfer.
pub const WINDOWS: usize = SLOTS + TRANSFERS;
/// The most that one command covers, so that a lane is never held for long.
pub const EXTENT_MAX: u32 = 1 << 20;

/// Whether a slot, or the window of the same index, lends bulk data and not regions.
pub fn is_bulk(slot: usize) -> bool {
    BULK_SLOTS.contains(&slot)
}

/// What a peer may do to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u8);

impl Access {
    /// It may read.
    pub const READ: Self = Self(1);
    /// It may write.
    pub const WRITE: Self = Self(2);

    /// Whether this includes `wanted`.
    pub fn allows(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// Registered memory, as the peer of its owner addresses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The address of its first byte.
    pub addr: u64,
    /// Its remote key.
    pub rkey: u32,
    /// Its length.
    pub len: u32,
}

/// Work for one window. The device may cover less than is asked, but at least one byte.
#[derive(Debug)]
pub enum Command<M> {
    /// Set aside all of the channel's windows. Ends with [`Done::Reserved`].
    Reserve,
    /// Let the peer at `len` bytes of `memory`. Ends with [`Done::Lent`].
    Lend {
        memory: M,
        offset: u32,
        len: u32,
        access: Access,
    },
    /// Invalidate and unmap what was lent. Ends with [`Done::Reclaimed`], or with the lane.
    Reclaim,
    /// Read `remote` into `memory`, or write it from there. Ends with [`Done::Moved`].
    Move {
        memory: M,
        offset: u32,
        remote: Extent,
        access: Access,
    },
}

/// How a [`Command`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Done {
    /// The windows exist.
    Reserved,
    /// The extent is valid by the time that the next frame arrives.
    Lent(Extent),
    /// The peer cannot touch the memory.
    Reclaimed,
    /// So many bytes are in place.
    Moved(u32),
    /// Nothing was done, for want of memory. It is tried again after a tick.
    Postponed,
    /// A device refused, and no longer touches the memory. It is never tried again.
    Refused,
}
