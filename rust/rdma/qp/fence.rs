// SPDX-License-Identifier: GPL-2.0

//! Proof that a write on iWARP has landed. The write itself completes as soon as TCP has the data.
//!
//! A read behind the write gives that proof. It cannot read what was written, which may be lent for
//! writing only. It cannot be empty either: siw answers an empty read that had to queue with the
//! data of its previous work request. So each end registers a *fence*, a few bytes whose contents
//! do not matter, and names the fence at the end of its private data.

use kernel::{prelude::*, sync::Arc};

use super::{bulk::remote_flags, send_queue::Verb};
use crate::{
    bindings,
    proto::msg::device::{Access, RemoteRange},
    rdma::{
        dma::Direction,
        memory::{ClientMemory, MemoryList},
        mr::Mr,
        pd::ProtectionDomain,
        sg::{ClientRange, MapLimit, MappingKind, SgTable},
    },
};

const LEN: u32 = 4;

/// The fence of one queue pair. The peer reads it, and this end's reads of the peer's fence land in
/// it.
pub(super) struct WriteFence {
    own: RemoteRange,
    peer: Option<RemoteRange>,
    /// These three are dropped in this order. The CPU never touches the bytes.
    mr: Mr,
    _table: SgTable,
    _bytes: KVec<u8>,
}

impl WriteFence {
    pub(super) fn new(domain: &Arc<ProtectionDomain>) -> Result<Self> {
        let bytes = KVec::from_elem(0u8, LEN as usize, GFP_KERNEL)?;
        let mut table = SgTable::new(domain, 1)?;
        let mut mr = Mr::new(domain, 1)?;
        // SAFETY: The `LEN` bytes are one `kmalloc()` allocation. They are dropped after the table,
        // which keeps the only copy of the result.
        let memory = unsafe { ClientMemory::new(MemoryList::Flat(bytes.as_ptr()), 1, 0, LEN) }?;
        table.select(ClientRange::new(memory, 0, LEN), MapLimit::Pages);
        // SAFETY: The table is of the same domain. The MR is new, so nothing names or reaches it.
        let own = unsafe {
            mr.map(
                &mut table,
                Direction::DMA_BIDIRECTIONAL,
                MappingKind::Transfer,
            )
        }?;
        Ok(Self {
            own,
            peer: None,
            mr,
            _table: table,
            _bytes: bytes,
        })
    }

    /// The work request that registers the fence. Post it before the first frame.
    pub(super) fn register_verb(&self) -> Verb {
        Verb::Register {
            mr: self.mr.as_ptr(),
            key: self.own.rkey,
            access: remote_flags(Access::BOTH),
        }
    }

    /// The end of the private data: the fence's address and rkey, in little-endian order.
    pub(super) fn trailer(&self) -> [u8; 12] {
        let mut trailer = [0; 12];
        trailer[..8].copy_from_slice(&self.own.addr.to_le_bytes());
        trailer[8..].copy_from_slice(&self.own.rkey.to_le_bytes());
        trailer
    }

    /// Records the peer's fence. If that is wrong, the peer's device refuses the first read, which
    /// ends the lane.
    pub(super) fn handle_private_data(&mut self, private_data: &[u8]) {
        self.peer = private_data.split_last_chunk().and_then(|(rest, rkey)| {
            Some(RemoteRange {
                addr: u64::from_le_bytes(*rest.last_chunk()?),
                rkey: u32::from_le_bytes(*rkey),
                len: LEN,
            })
        });
    }

    /// The read to post behind a write. Fails with `EINVAL` if the peer has named no fence.
    pub(super) fn read_verb(&self) -> Result<(Verb, bindings::ib_sge)> {
        let sink = bindings::ib_sge {
            addr: self.own.addr,
            length: LEN,
            lkey: self.mr.local_key(),
        };
        Ok((Verb::Read(self.peer.ok_or(EINVAL)?), sink))
    }
}
