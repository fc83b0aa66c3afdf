// SPDX-License-Identifier: GPL-2.0

//! Proof that a write on iWARP has landed, where it completes as soon as TCP has the data.
//!
//! A read behind the write gives that proof. It cannot read what was written, which may be lent for
//! writing only, and it cannot be empty: siw answers an empty read that had to queue with the data
//! of its previous work request. So each end registers a few bytes that mean nothing, and names them
//! at the end of its private data.

use kernel::prelude::*;

use super::{chain::Verb, windows::Access};
use crate::{
    bindings,
    rdma::{
        dma::Direction,
        mr::Region,
        pd::Domain,
        sg::{ClientMemory, Purpose, Span},
        Extent,
    },
};

const LEN: u32 = 4;

/// The address and the key, in little-endian order.
pub(super) type Trailer = [u8; 12];

/// What the peer reads, and where this end's reads land.
pub(super) struct Fence {
    own: Extent,
    peer: Option<Extent>,
    region: Region,
    /// Dropped after the region. The CPU never touches it.
    _bytes: KVec<u8>,
}

impl Fence {
    pub(super) fn new(domain: &Domain) -> Result<Self> {
        let mut bytes = KVec::from_elem(0u8, LEN as usize, GFP_KERNEL)?;
        let mut region = Region::new(domain, 1)?;
        let mut list = bindings::scatterlist::default();
        // SAFETY: The bytes are from `kmalloc` and outlive the region, which is new, and copies
        // the list.
        let own = unsafe {
            bindings::sg_init_one(&mut list, bytes.as_mut_ptr().cast(), LEN);
            let span = Span {
                memory: ClientMemory::new(&mut list, 1, LEN)?,
                offset: 0,
                len: LEN,
            };
            region.load(span, Direction::Both, Purpose::Transfer)?
        };
        Ok(Self {
            own,
            peer: None,
            region,
            _bytes: bytes,
        })
    }

    /// The request that has to precede the first frame.
    pub(super) fn register(&self) -> Verb {
        Verb::Register {
            mr: self.region.as_ptr(),
            key: self.own.rkey,
            access: Access::ReadWrite.flags(),
        }
    }

    pub(super) fn trailer(&self) -> Trailer {
        let mut trailer = Trailer::default();
        trailer[..8].copy_from_slice(&self.own.addr.to_le_bytes());
        trailer[8..].copy_from_slice(&self.own.rkey.to_le_bytes());
        trailer
    }

    /// Notes the peer's fence. A peer that names a false one refuses the reads, and loses its lane.
    pub(super) fn meet(&mut self, private_data: &[u8]) {
        self.peer = private_data.split_last_chunk().and_then(|(rest, rkey)| {
            Some(Extent {
                addr: u64::from_le_bytes(*rest.last_chunk()?),
                rkey: u32::from_le_bytes(*rkey),
                len: LEN,
            })
        });
    }

    /// The read that follows a write.
    pub(super) fn read(&self) -> Result<(Verb, bindings::ib_sge)> {
        let sink = bindings::ib_sge {
            addr: self.own.addr,
            length: LEN,
            lkey: self.own.rkey,
        };
        Ok((Verb::Read(self.peer.ok_or(EINVAL)?), sink))
    }
}
