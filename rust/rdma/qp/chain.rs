// SPDX-License-Identifier: GPL-2.0

//! Work requests that wait to be posted together, with one ring of the doorbell.

use core::{mem::ManuallyDrop, ptr};

use kernel::{error::to_result, prelude::*};

use crate::{bindings, rdma::Extent};

const REQUESTS: usize = 16;
const SGES: usize = 64;

/// What a work request does.
#[derive(Clone, Copy)]
pub(super) enum Verb {
    Send,
    /// A send whose one entry has a CPU address. The data is copied when it is posted.
    SendInline,
    Write(Extent),
    Read(Extent),
    /// A read that invalidates the region into which it reads.
    ReadAndInvalidate(Extent, u32),
    Register {
        mr: *mut bindings::ib_mr,
        key: u32,
        access: u32,
    },
    Invalidate(u32),
}

enum Request {
    Plain(bindings::ib_send_wr),
    Rdma(bindings::ib_rdma_wr),
    Register(bindings::ib_reg_wr),
}

/// # Invariants
///
/// Neither vector is reallocated, and each request's `sg_list` points into `sges`.
pub(super) struct Chain {
    requests: KVec<Request>,
    sges: KVec<bindings::ib_sge>,
}

// SAFETY: The pointers are into the chain's own vectors, and to regions, which any thread may use.
unsafe impl Send for Chain {}

impl Chain {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            requests: KVec::with_capacity(REQUESTS, GFP_KERNEL)?,
            sges: KVec::with_capacity(SGES, GFP_KERNEL)?,
        })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether a request with this many entries can be added.
    pub(super) fn has_room(&self, sges: usize) -> bool {
        self.requests.len() < REQUESTS && self.sges.len() + sges <= SGES
    }

    /// Adds a request. One that is not `signalled` completes only if it fails.
    pub(super) fn push(
        &mut self,
        verb: Verb,
        sges: &[bindings::ib_sge],
        id: u64,
        signalled: bool,
    ) -> Result {
        let first = self.sges.len();
        for sge in sges {
            self.sges
                .push_within_capacity(bindings::ib_sge { ..*sge })
                .map_err(|_| ENOSPC)?;
        }
        let mut wr = bindings::ib_send_wr {
            // INVARIANT: The entries were just added.
            sg_list: self.sges.as_mut_ptr().wrapping_add(first),
            num_sge: sges.len() as c_int,
            ..Default::default()
        };
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(id);
        if signalled {
            wr.send_flags = bindings::IB_SEND_SIGNALED as c_int;
        }
        let rdma = |wr, opcode, remote: Extent| {
            Request::Rdma(bindings::ib_rdma_wr {
                wr: bindings::ib_send_wr { opcode, ..wr },
                remote_addr: remote.addr,
                rkey: remote.rkey,
            })
        };
        let request = match verb {
            Verb::Send | Verb::SendInline => {
                wr.opcode = bindings::IB_WR_SEND;
                if matches!(verb, Verb::SendInline) {
                    wr.send_flags |= bindings::IB_SEND_INLINE as c_int;
                }
                Request::Plain(wr)
            }
            Verb::Write(remote) => rdma(wr, bindings::IB_WR_RDMA_WRITE, remote),
            Verb::Read(remote) => rdma(wr, bindings::IB_WR_RDMA_READ, remote),
            Verb::ReadAndInvalidate(remote, key) => {
                wr.ex.invalidate_rkey = ManuallyDrop::new(key);
                rdma(wr, bindings::IB_WR_RDMA_READ_WITH_INV, remote)
            }
            Verb::Register { mr, key, access } => {
                wr.opcode = bindings::IB_WR_REG_MR;
                let access = access as c_int;
                Request::Register(bindings::ib_reg_wr {
                    wr,
                    mr,
                    key,
                    access,
                })
            }
            Verb::Invalidate(key) => {
                wr.opcode = bindings::IB_WR_LOCAL_INV;
                wr.ex.invalidate_rkey = ManuallyDrop::new(key);
                Request::Plain(wr)
            }
        };
        self.requests
            .push_within_capacity(request)
            .map_err(|_| ENOSPC)
    }

    /// Posts the requests and empties the chain. On failure, some may have been posted.
    ///
    /// # Safety
    ///
    /// `qp` must be live. All memory and regions that the requests name must stay valid until they
    /// have completed or `qp` has been destroyed.
    pub(super) unsafe fn post(&mut self, qp: *mut bindings::ib_qp) -> Result {
        let mut first: *mut bindings::ib_send_wr = ptr::null_mut();
        for request in self.requests.iter_mut().rev() {
            let head = match request {
                Request::Plain(wr) => wr,
                Request::Rdma(rdma) => &mut rdma.wr,
                Request::Register(register) => &mut register.wr,
            };
            head.next = first;
            first = head;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: Each request has the type that its opcode asks for, and by the invariant its
        // entries are valid. The driver copies both. The caller vouches for the rest.
        let status = unsafe { bindings::ib_post_send(qp, first) };
        self.requests.clear();
        self.sges.clear();
        to_result(status)
    }
}
