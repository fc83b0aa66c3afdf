// SPDX-License-Identifier: GPL-2.0

//! Sending request MADs to the SA or to another port, and collecting their replies.

use super::{post, release, RawAgent, SendParams};
use crate::{
    bindings,
    proto::path::sa::Mad,
    rdma::{port::SaAddress, Gid, PathRecord, Registered, Waker},
};
use core::{
    mem::MaybeUninit,
    ptr::{self, NonNull},
};
use kernel::{container_of, error::to_result, new_spinlock_irq, prelude::*, sync::SpinLockIrq};

/// A reply: one MAD, or the segments of an RMPP transfer. It may outlive its agent.
///
/// # Invariants
///
/// It owns a receive completion that the MAD layer has handed over, with all of its buffers.
pub(crate) struct MadReply(NonNull<bindings::ib_mad_recv_wc>);

// SAFETY: The completion and its buffers are `kmalloc()` memory, which any thread may read and
// free.
unsafe impl Send for MadReply {}

impl MadReply {
    /// The only MAD, or the first segment.
    pub(crate) fn first(&self) -> &Mad {
        // SAFETY: By the type invariant, `self` owns the completion and its first buffer. A receive
        // buffer holds at least the 256 bytes of a `Mad`.
        unsafe { &*self.0.as_ref().recv_buf.__bindgen_anon_1.mad.cast() }
    }

    /// The source GID of a reply to [`RequestAgent::ask_port`].
    ///
    /// The MAD layer matches a reply only if it has a GRH, as the request had, but does not check
    /// the reply's source. The caller has to.
    pub(crate) fn sender(&self) -> Gid {
        // SAFETY: By the type invariant, `self` owns the completion and its first buffer. `grh`
        // points into that buffer for every MAD that QP1 has received. It is null only for a local
        // reply to a directed-route SMP, which the module never sends.
        unsafe {
            (&raw const (*self.0.as_ref().recv_buf.grh).sgid)
                .cast::<Gid>()
                .read()
        }
    }

    /// The length of the reassembled reply in bytes: one header, and the data of all segments.
    pub(crate) fn len(&self) -> usize {
        // SAFETY: By the type invariant, `self` owns the completion.
        unsafe { self.0.as_ref() }.mad_len.max(0) as usize
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &Mad> {
        // SAFETY: By the type invariant, `self` owns the completion.
        let head = unsafe { &raw mut (*self.0.as_ptr()).rmpp_list };
        let mut link = head;
        core::iter::from_fn(move || {
            // SAFETY: The iterator borrows `self`, which owns the list, so the list does not
            // change. Each link but the head is in an `ib_mad_recv_buf` that holds at least a
            // `Mad`.
            unsafe {
                link = Some((*link).next).filter(|&next| next != head)?;
                let buffer = container_of!(link, bindings::ib_mad_recv_buf, list);
                Some(&*(*buffer).__bindgen_anon_1.mad.cast())
            }
        })
    }
}

impl Drop for MadReply {
    fn drop(&mut self) {
        // SAFETY: By the type invariant, `self` owns the completion. `ib_free_recv_mad()` only
        // frees memory, so the agent may be gone.
        unsafe { bindings::ib_free_recv_mad(self.0.as_ptr()) }
    }
}

/// A request, from when it is sent until [`RequestAgent::poll`] takes it.
struct SentMad<T> {
    token: T,
    reply: Option<MadReply>,
    /// The MAD layer has finished with the request.
    done: bool,
}

/// What a [`RequestAgent`] shares with its handlers.
#[pin_data]
struct AgentContext<T> {
    /// One slot for each request that may be in flight. A send buffer's `context[0]` is its
    /// request's index here.
    #[pin]
    slots: SpinLockIrq<KVec<Option<SentMad<T>>>>,
    waker: Waker,
}

/// Sends requests from one port. The owner gives each request a token of type `T`, and gets the
/// token back with the result. Dropping the agent cancels its requests.
///
/// The agent is not registered for a management class. By default the MAD layer lets an agent of
/// the SA's class have 16 requests in flight, and an agent with no class 128.
///
/// # Invariants
///
/// The agent's context points to `context`, which is dropped after the agent.
pub(crate) struct RequestAgent<T> {
    agent: RawAgent,
    context: Pin<KBox<AgentContext<T>>>,
    last_transaction: u32,
}

impl<T: Send> RequestAgent<T> {
    /// Makes an agent that has up to `limit` requests in flight, and wakes `waker` as each ends.
    ///
    /// The SA's long replies need `rmpp`. The MAD layer does not let such an agent send a class
    /// that has no RMPP, so [`Self::ask_port`] needs an agent without `rmpp`.
    pub(crate) fn new(
        device: &Registered<'_>,
        port: u32,
        rmpp: bool,
        limit: usize,
        waker: Waker,
    ) -> Result<Self> {
        let mut slots = KVec::with_capacity(limit, GFP_KERNEL)?;
        (0..limit).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        let context = pin_init!(AgentContext { slots <- new_spinlock_irq!(slots), waker });
        let context = KBox::pin_init(context, GFP_KERNEL)?;
        let raw_context = ptr::from_ref::<AgentContext<T>>(&context).cast();
        // INVARIANT: The agent is made with this context.
        Ok(Self {
            // SAFETY: Both handlers expect an `AgentContext<T>` as the context. That is pinned, and
            // the order of the fields drops it after the agent.
            agent: unsafe {
                RawAgent::new(
                    device,
                    port,
                    None,
                    rmpp,
                    Some(Self::on_sent),
                    Some(Self::on_reply),
                    raw_context,
                )
            }?,
            context,
            last_transaction: 0,
        })
    }

    /// Sends `mad` to the SA, with no retry. Fails with `EBUSY` if all slots are in use.
    pub(crate) fn ask_sa(&mut self, to: SaAddress, mad: Mad, timeout_ms: u32, token: T) -> Result {
        self.send(mad, timeout_ms, 0, token, |agent| {
            // SAFETY: `send` passes the registered agent, whose device and protection domain are
            // valid.
            let handle = unsafe { bindings::ib_create_sa_ah(agent, to.lid, to.sl, to.prefix) };
            Ok((handle, to.pkey_index))
        })
    }

    /// Sends `mad` to QP1 at the end of `path`. The packet is addressed as a ULP would address it,
    /// but always has a GRH. Each try waits for `timeout_ms`.
    pub(crate) fn ask_port(
        &mut self,
        mut path: PathRecord,
        mad: Mad,
        timeout_ms: u32,
        retries: u8,
        token: T,
    ) -> Result {
        // A hop limit of 1 asks for a GRH, and stays in the subnet.
        path.hop_limit = path.hop_limit.max(1);
        self.send(mad, timeout_ms, retries, token, |agent| {
            let (mut attr, mut pkey_index) = (MaybeUninit::uninit(), 0);
            // SAFETY: `send` passes the registered agent, whose device, port and protection domain
            // are valid. `path` has the layout of `sa_path_rec`. `attr` is read only after
            // `ib_init_ah_attr_from_path()` has initialised it. Its reference to the source GID is
            // dropped here, and the address handle takes its own.
            unsafe {
                let (device, port) = ((*agent).device, (*agent).port_num.into());
                let pkey = path.pkey();
                to_result(bindings::ib_find_cached_pkey(
                    device,
                    port,
                    pkey,
                    &mut pkey_index,
                ))?;
                to_result(bindings::ib_init_ah_attr_from_path(
                    device,
                    port,
                    (&raw mut path).cast(),
                    attr.as_mut_ptr(),
                    ptr::null(),
                ))?;
                let flags = bindings::RDMA_CREATE_AH_SLEEPABLE;
                let handle = bindings::rdma_create_ah((*(*agent).qp).pd, attr.as_mut_ptr(), flags);
                bindings::rdma_destroy_ah_attr(attr.as_mut_ptr());
                Ok((handle, pkey_index))
            }
        })
    }

    /// Takes a slot, gives `mad` a new transaction ID, and posts it.
    ///
    /// `address` is called with the registered agent. It must return a new address handle for that
    /// agent, or an `ERR_PTR()`, and the index of the P_Key.
    fn send(
        &mut self,
        mut mad: Mad,
        timeout_ms: u32,
        retries: u8,
        token: T,
        address: impl FnOnce(*mut bindings::ib_mad_agent) -> Result<(*mut bindings::ib_ah, u16)>,
    ) -> Result {
        let mut slots = self.context.slots.lock();
        let (index, slot) = slots
            .iter_mut()
            .enumerate()
            .find(|(_, slot)| slot.is_none())
            .ok_or(EBUSY)?;
        *slot = Some(SentMad {
            token,
            reply: None,
            done: false,
        });
        drop(slots);

        let agent = self.agent.0.as_ptr();
        self.last_transaction = self.last_transaction.wrapping_add(1);
        // The MAD layer routes a reply to its agent by the upper half of the transaction ID.
        // SAFETY: The agent is registered, and `hi_tid` does not change after registration.
        mad[8..12].copy_from_slice(&unsafe { (*agent).hi_tid }.to_be_bytes());
        mad[12..16].copy_from_slice(&self.last_transaction.to_be_bytes());
        let sent = address(agent).and_then(|(handle, pkey_index)| {
            let params = SendParams {
                handle,
                qpn: 1,
                pkey_index,
                timeout_ms: timeout_ms.clamp(1, i32::MAX as u32),
                retries,
                context: index,
            };
            // SAFETY: The agent is registered, and its send handler calls `release`. `address` has
            // just made the address handle for this agent.
            unsafe { post(agent, params, &mad) }
        });
        sent.inspect_err(|_| self.context.slots.lock()[index] = None)
    }

    /// Takes a request that has ended, with its reply if it got one.
    pub(crate) fn poll(&mut self) -> Option<(T, Option<MadReply>)> {
        let mut slots = self.context.slots.lock();
        let slot = slots
            .iter_mut()
            .find_map(|slot| slot.take_if(|slot| slot.done))?;
        Some((slot.token, slot.reply))
    }

    /// Stores a reply in its request's slot. The MAD layer calls [`Self::on_sent`] afterwards.
    ///
    /// # Safety
    ///
    /// Only the MAD layer may call this, as the receive handler of a `RequestAgent<T>`.
    unsafe extern "C" fn on_reply(
        agent: *mut bindings::ib_mad_agent,
        request: *mut bindings::ib_mad_send_buf,
        completion: *mut bindings::ib_mad_recv_wc,
    ) {
        // INVARIANT: A receive handler owns the completion.
        let mut reply = NonNull::new(completion).map(MadReply);
        // SAFETY: By the type invariant the context is an `AgentContext<T>`, which outlives the
        // agent's handlers. `request` is null, or a send buffer whose send handler has not run yet.
        let (context, request) = unsafe {
            (
                &*(*agent).context.cast::<AgentContext<T>>(),
                request.as_ref(),
            )
        };
        if let Some(request) = request {
            if let Some(Some(slot)) = context.slots.lock().get_mut(request.context[0] as usize) {
                core::mem::swap(&mut slot.reply, &mut reply);
            }
        }
    }

    /// Ends a request that has been answered, has timed out, has failed or was cancelled.
    ///
    /// # Safety
    ///
    /// Only the MAD layer may call this, as the send handler of a `RequestAgent<T>`.
    unsafe extern "C" fn on_sent(
        agent: *mut bindings::ib_mad_agent,
        completion: *mut bindings::ib_mad_send_wc,
    ) {
        // SAFETY: By the type invariant the context is an `AgentContext<T>`, which outlives the
        // agent's handlers. `completion` is valid during the call.
        let (context, buffer) = unsafe {
            (
                &*(*agent).context.cast::<AgentContext<T>>(),
                (*completion).send_buf,
            )
        };
        // SAFETY: The buffer is from `post`, and is valid until it is released below.
        let index = unsafe { (*buffer).context[0] } as usize;
        if let Some(Some(slot)) = context.slots.lock().get_mut(index) {
            slot.done = true;
        }
        context.waker.as_arc_borrow().wake();
        // SAFETY: The buffer is from `post`, and the MAD layer calls the send handler once, when it
        // has finished with the buffer.
        unsafe { release(buffer) };
    }
}
