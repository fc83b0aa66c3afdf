// SPDX-License-Identifier: GPL-2.0

//! A send queue's occupancy, and the chain of work requests that one `ib_post_send()` will post.

use core::{mem::ManuallyDrop, ptr};

use kernel::{prelude::*, sync::Arc};

use super::tag::{WrId, WrTag};
use crate::{
    bindings::{self, ib_sge},
    proto::msg::device::RemoteRange,
    rdma::cq::CqContext,
};

/// The most work requests and SGEs in one chain. A full chain is posted early.
const CHAIN_MAX: usize = 16;
const CHAIN_SGES_MAX: usize = 48;

/// What a work request does.
#[derive(Clone, Copy)]
pub(super) enum Verb {
    /// An inline send's one SGE has a CPU address, and posting the send copies the data.
    Send {
        is_inline: bool,
        invalidate: Option<u32>,
    },
    Write(RemoteRange),
    Read(RemoteRange),
    /// A read that then invalidates the MR into which it reads, which has this key.
    ReadAndInvalidate(RemoteRange, u32),
    Register {
        mr: *mut bindings::ib_mr,
        key: u32,
        access: u32,
    },
    Invalidate(u32),
}

enum WorkRequest {
    Plain(bindings::ib_send_wr),
    Rdma(bindings::ib_rdma_wr),
    Register(bindings::ib_reg_wr),
}

/// The send queue of one queue pair. It is part of the [`QpSender`](super::QpSender).
///
/// # Invariants
///
/// - Neither vector is reallocated, and each work request's `sg_list` points into `sges`.
/// - Whenever work requests are posted, `qp` is null or valid.
/// - The memory and MRs that a work request names stay valid until it has completed or `qp` is
///   destroyed.
pub(super) struct SendQueue {
    qp: *mut bindings::ib_qp,
    requests: KVec<WorkRequest>,
    sges: KVec<ib_sge>,
    depth: u16,
    /// Wrapping counts of work requests: all that were pushed, those up to the latest signalled
    /// one, and those that are known to have completed.
    pushed: u16,
    signalled: u16,
    retired: u16,
    context: Arc<CqContext>,
}

// SAFETY: The pointers are into the value's own vectors, or to a queue pair and MRs, which are not
// tied to a thread.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub(super) fn new(context: Arc<CqContext>, depth: u16) -> Result<Self> {
        Ok(Self {
            qp: ptr::null_mut(),
            requests: KVec::with_capacity(CHAIN_MAX, GFP_KERNEL)?,
            sges: KVec::with_capacity(CHAIN_SGES_MAX, GFP_KERNEL)?,
            depth,
            pushed: 0,
            signalled: 0,
            retired: 0,
            context,
        })
    }

    /// # Safety
    ///
    /// Until [`Self::shut_down`], `qp` must be valid whenever a method is called. Each work request
    /// must name only memory and MRs that stay valid until it has completed or `qp` is destroyed.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp) {
        self.qp = qp;
    }

    /// From this call on, nothing is posted and [`Self::has_room`] fails.
    pub(super) fn shut_down(&mut self) {
        self.qp = ptr::null_mut();
        self.depth = 0;
    }

    pub(super) fn has_unposted(&self) -> bool {
        !self.requests.is_empty()
    }

    /// Whether `count` work requests may be pushed. If not, a completion will follow.
    pub(super) fn has_room(&self, count: u16) -> bool {
        self.pushed.wrapping_sub(self.retired).saturating_add(count) <= self.depth
    }

    /// Frees the entries of a completed work request and of all earlier ones.
    pub(super) fn retire(&mut self, id: WrId) {
        self.retired = id.count();
    }

    /// Counts a work request, and starts its header. At least four in each `depth` are signalled,
    /// because only a completion frees entries.
    fn header(&mut self, tag: WrTag, signal: bool) -> bindings::ib_send_wr {
        let mut wr = bindings::ib_send_wr::default();
        self.pushed = self.pushed.wrapping_add(1);
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(WrId::new(tag, self.pushed).0);
        if signal || self.pushed.wrapping_sub(self.signalled) >= self.depth / 4 {
            wr.send_flags = bindings::IB_SEND_SIGNALED as c_int;
            self.signalled = self.pushed;
        }
        wr
    }

    fn request(mut wr: bindings::ib_send_wr, verb: Verb) -> WorkRequest {
        let rdma = |wr, opcode, remote: RemoteRange| {
            WorkRequest::Rdma(bindings::ib_rdma_wr {
                wr: bindings::ib_send_wr { opcode, ..wr },
                remote_addr: remote.addr,
                rkey: remote.rkey,
            })
        };
        match verb {
            Verb::Send {
                is_inline,
                invalidate,
            } => {
                wr.opcode = bindings::IB_WR_SEND;
                if let Some(key) = invalidate {
                    wr.opcode = bindings::IB_WR_SEND_WITH_INV;
                    wr.ex.invalidate_rkey = ManuallyDrop::new(key);
                }
                wr.send_flags |= c_int::from(is_inline) * bindings::IB_SEND_INLINE as c_int;
                WorkRequest::Plain(wr)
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
                WorkRequest::Register(bindings::ib_reg_wr {
                    wr,
                    mr,
                    key,
                    access,
                })
            }
            Verb::Invalidate(key) => {
                wr.opcode = bindings::IB_WR_LOCAL_INV;
                wr.ex.invalidate_rkey = ManuallyDrop::new(key);
                WorkRequest::Plain(wr)
            }
        }
    }

    /// Adds a work request to the chain. Without `signal`, it need have no completion on success.
    pub(super) fn push(&mut self, verb: Verb, sges: &[ib_sge], tag: WrTag, signal: bool) {
        if self.requests.len() == CHAIN_MAX || self.sges.len() + sges.len() > CHAIN_SGES_MAX {
            self.post();
        }
        let mut wr = self.header(tag, signal);
        wr.sg_list = self.sges.as_mut_ptr().wrapping_add(self.sges.len());
        wr.num_sge = sges.len() as c_int;
        let request = Self::request(wr, verb);
        // INVARIANT: The work request is added only after all of its SGEs.
        let mut copies = sges.iter().map(|sge| ib_sge { ..*sge });
        if !copies.all(|sge| self.sges.push_within_capacity(sge).is_ok())
            || self.requests.push_within_capacity(request).is_err()
        {
            self.fail();
        }
    }

    /// Posts the chain, followed by one more work request.
    pub(super) fn post_with(&mut self, verb: Verb, mut sge: ib_sge, tag: WrTag, signal: bool) {
        let mut wr = self.header(tag, signal);
        wr.sg_list = &mut sge;
        wr.num_sge = 1;
        let mut last = Self::request(wr, verb);
        self.post_before(Some(&mut last));
    }

    /// Posts the chain.
    pub(super) fn post(&mut self) {
        if self.has_unposted() {
            self.post_before(None);
        }
    }

    /// Links the chain in front of `last`, if there is one, and posts all of it.
    fn post_before(&mut self, last: Option<&mut WorkRequest>) {
        let mut first = last.map_or(ptr::null_mut(), |last| ptr::from_mut(last.header()));
        for request in self.requests.iter_mut().rev() {
            let header = request.header();
            header.next = first;
            first = header;
        }
        // SAFETY: By the type invariant, `qp` and all that the work requests name are valid. Each
        // work request has the structure that its opcode needs, and is borrowed with its SGEs for
        // the call, in which the driver copies both.
        if !self.qp.is_null() && unsafe { bindings::ib_post_send(self.qp, first) } != 0 {
            self.fail();
        }
        self.requests.clear();
        self.sges.clear();
    }

    /// Fails the queue pair after a work request could not be posted. Otherwise a later completion
    /// would be taken as proof that the lost work request had completed too.
    #[cold]
    fn fail(&mut self) {
        self.shut_down();
        self.context.report_error();
    }
}

impl WorkRequest {
    fn header(&mut self) -> &mut bindings::ib_send_wr {
        match self {
            Self::Plain(wr) => wr,
            Self::Rdma(rdma) => &mut rdma.wr,
            Self::Register(register) => &mut register.wr,
        }
    }
}
