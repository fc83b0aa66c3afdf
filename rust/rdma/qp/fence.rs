// SPDX-License-Identifier: GPL-2.0

//! Proof that a write on iWARP has landed, where it completes as soon as TCP has the data.
//!
//! A read behind the write gives that proof. It cannot read what was written, which may be lent for
//! writing only, and it cannot be empty: siw answers an empty read that had to queue with the data
//! of its previous work request. So each end registers a few bytes that mean nothing, and names them
//! at the end of its private data.

use kernel::prelude::*;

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

/// The address and the key, in little-endian order.
pub(super) type FenceTrailer = [u8; 12];

/// What the peer reads, and where this end's reads land.
pub(super) struct WriteFence {
    own: RemoteRange,
    peer: Option<RemoteRange>,
    /// These three are dropped in this order. The CPU never touches the bytes.
    mr: Mr,
    _table: SgTable,
    _bytes: KVec<u8>,
}

impl WriteFence {
    pub(super) fn new(domain: &ProtectionDomain) -> Result<Self> {
        let bytes = KVec::from_elem(0u8, LEN as usize, GFP_KERNEL)?;
        let mut table = SgTable::new(domain, 1)?;
        let mut mr = Mr::new(domain, 1)?;
        // SAFETY: The bytes are from `kmalloc` and outlive the table. The MR is new.
        let own = unsafe {
            let memory = ClientMemory::new(MemoryList::Flat(bytes.as_ptr()), 1, 0, LEN)?;
            table.select(ClientRange::new(memory, 0, LEN), MapLimit::Pages);
            mr.map(&mut table, Direction::Both, MappingKind::Transfer)?
        };
        Ok(Self {
            own,
            peer: None,
            mr,
            _table: table,
            _bytes: bytes,
        })
    }

    /// The request that has to precede the first frame.
    pub(super) fn register_verb(&self) -> Verb {
        Verb::Register {
            mr: self.mr.as_ptr(),
            key: self.own.rkey,
            access: remote_flags(Access::BOTH),
        }
    }

    pub(super) fn trailer(&self) -> FenceTrailer {
        let mut trailer = FenceTrailer::default();
        trailer[..8].copy_from_slice(&self.own.addr.to_le_bytes());
        trailer[8..].copy_from_slice(&self.own.rkey.to_le_bytes());
        trailer
    }

    /// Notes the peer's fence. A peer that names a false one refuses the reads, and loses its lane.
    pub(super) fn handle_private_data(&mut self, private_data: &[u8]) {
        self.peer = private_data.split_last_chunk().and_then(|(rest, rkey)| {
            Some(RemoteRange {
                addr: u64::from_le_bytes(*rest.last_chunk()?),
                rkey: u32::from_le_bytes(*rkey),
                len: LEN,
            })
        });
    }

    /// The read that follows a write.
    pub(super) fn read_verb(&self) -> Result<(Verb, bindings::ib_sge)> {
        let sink = bindings::ib_sge {
            addr: self.own.addr,
            length: LEN,
            lkey: self.mr.local_key(),
        };
        Ok((Verb::Read(self.peer.ok_or(EINVAL)?), sink))
    }
}
