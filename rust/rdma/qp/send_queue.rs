// SPDX-License-Identifier: GPL-2.0

//! A send queue: how full it is, and the work requests that wait for one ring of its doorbell.

use core::{mem::ManuallyDrop, ptr};

use kernel::{prelude::*, sync::Arc};

use super::tag::{WrId, WrTag};
use crate::{bindings, proto::msg::device::RemoteRange, rdma::cq::CqContext};

const REQUESTS: usize = 16;
const SGES: usize = 48;

/// What a work request does.
#[derive(Clone, Copy)]
pub(super) enum Verb {
    /// If it `is_inline`, its one entry has a CPU address, and the data is copied when it is posted.
    Send {
        is_inline: bool,
        invalidate: Option<u32>,
    },
    Write(RemoteRange),
    Read(RemoteRange),
    /// A read that invalidates the MR into which it reads.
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

/// # Invariants
///
/// Neither vector is reallocated, and each request's `sg_list` points into `sges`. `qp` is null or
/// live, and all that the requests name stays valid until they have completed or `qp` is destroyed.
pub(super) struct SendQueue {
    qp: *mut bindings::ib_qp,
    requests: KVec<WorkRequest>,
    sges: KVec<bindings::ib_sge>,
    depth: u16,
    /// Wrapping counts of requests: all, up to the latest signalled one, and those that have left.
    pushed: u16,
    signalled: u16,
    retired: u16,
    context: Arc<CqContext>,
}

// SAFETY: The pointers are into the chain's own vectors, and to objects that any thread may use.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub(super) fn new(handlers: Arc<CqContext>, depth: u16) -> Result<Self> {
        Ok(Self {
            qp: ptr::null_mut(),
            requests: KVec::with_capacity(REQUESTS, GFP_KERNEL)?,
            sges: KVec::with_capacity(SGES, GFP_KERNEL)?,
            depth,
            pushed: 0,
            signalled: 0,
            retired: 0,
            context: handlers,
        })
    }

    /// # Safety
    ///
    /// `qp` must be live until [`Self::shut_down`]. Whatever is pushed must name only memory and MRs that
    /// stay valid until its request has completed or `qp` is destroyed.
    pub(super) unsafe fn attach(&mut self, qp: *mut bindings::ib_qp) {
        self.qp = qp;
    }

    /// Posts nothing more, and never has room again.
    pub(super) fn shut_down(&mut self) {
        (self.qp, self.depth) = (ptr::null_mut(), 0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Whether so many requests may be pushed. If not, a completion will follow.
    pub(super) fn has_room(&self, count: u16) -> bool {
        self.pushed.wrapping_sub(self.retired).saturating_add(count) <= self.depth
    }

    /// A completion stands for all earlier requests too.
    pub(super) fn retire(&mut self, id: WrId) {
        self.retired = id.count();
    }

    /// Starts the request that is next in the send queue. Enough are signalled to keep that turning.
    fn header(&mut self, tag: WrTag, signal: bool) -> bindings::ib_send_wr {
        let mut wr = bindings::ib_send_wr::default();
        self.pushed = self.pushed.wrapping_add(1);
        wr.__bindgen_anon_1.wr_id = ManuallyDrop::new(WrId::new(tag, self.pushed).0);
        if signal || self.pushed.wrapping_sub(self.signalled) >= self.depth / 4 {
            (wr.send_flags, self.signalled) = (bindings::IB_SEND_SIGNALED as c_int, self.pushed);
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

    /// Adds a request. One that is not to `signal` may complete only if it fails.
    pub(super) fn push(&mut self, verb: Verb, sges: &[bindings::ib_sge], tag: WrTag, signal: bool) {
        if self.requests.len() == REQUESTS || self.sges.len() + sges.len() > SGES {
            self.post();
        }
        let mut wr = self.header(tag, signal);
        wr.sg_list = self.sges.as_mut_ptr().wrapping_add(self.sges.len());
        wr.num_sge = sges.len() as c_int;
        // INVARIANT: The request is added only with its entries.
        let mut copies = sges.iter().map(|sge| bindings::ib_sge { ..*sge });
        if !copies.all(|sge| self.sges.push_within_capacity(sge).is_ok())
            || self
                .requests
                .push_within_capacity(Self::request(wr, verb))
                .is_err()
        {
            self.fail();
        }
    }

    /// Posts what has been pushed, and then a request with one entry.
    pub(super) fn post_with(
        &mut self,
        verb: Verb,
        mut sge: bindings::ib_sge,
        tag: WrTag,
        signal: bool,
    ) {
        let mut wr = self.header(tag, signal);
        (wr.sg_list, wr.num_sge) = (&mut sge, 1);
        let mut last = Self::request(wr, verb);
        self.post_before(last.header());
    }

    /// Posts what has been pushed.
    pub(super) fn post(&mut self) {
        if !self.is_empty() {
            self.post_before(ptr::null_mut());
        }
    }

    /// `first` is null, or a request that lasts for the call.
    fn post_before(&mut self, mut first: *mut bindings::ib_send_wr) {
        for request in self.requests.iter_mut().rev() {
            let header = request.header();
            header.next = first;
            first = header;
        }
        // SAFETY: Each request has the type that its opcode asks for, and the driver copies it with
        // its entries. The rest is by the invariant.
        if !self.qp.is_null() && unsafe { bindings::ib_post_send(self.qp, first) } != 0 {
            self.fail();
        }
        self.requests.clear();
        self.sges.clear();
    }

    /// A request that was lost leaves a hole, and a later completion would be taken to stand for it.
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
