// SPDX-License-Identifier: GPL-2.0

//! Requests to the SA or to another port, and their replies.

use super::{post, release, Envelope, Handlers, RawAgent};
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

/// A reply of one MAD, or of many segments.
///
/// # Invariants
///
/// It owns a receive completion that the MAD layer has handed over.
pub(crate) struct Reply(NonNull<bindings::ib_mad_recv_wc>);

// SAFETY: It is plain memory, which any thread may free.
unsafe impl Send for Reply {}

impl Reply {
    pub(crate) fn first(&self) -> &Mad {
        // SAFETY: By the invariant. Each buffer holds at least a MAD.
        unsafe { &*self.0.as_ref().recv_buf.__bindgen_anon_1.mad.cast() }
    }

    /// Who has answered [`RequestAgent::ask_port`]. The MAD layer makes sure that the reply has a
    /// GRH, as the request had, but does not look at its source.
    pub(crate) fn sender(&self) -> Gid {
        // SAFETY: By the invariant. Each buffer has room for a GRH.
        unsafe {
            (&raw const (*self.0.as_ref().recv_buf.grh).sgid)
                .cast::<Gid>()
                .read()
        }
    }

    /// Bytes of data, and of one header.
    pub(crate) fn len(&self) -> usize {
        // SAFETY: By the invariant.
        unsafe { self.0.as_ref() }.mad_len.max(0) as usize
    }

    pub(crate) fn segments(&self) -> impl Iterator<Item = &Mad> {
        // SAFETY: By the invariant.
        let head = unsafe { &raw mut (*self.0.as_ptr()).rmpp_list };
        let mut link = head;
        core::iter::from_fn(move || {
            // SAFETY: The list is the reply's own, and each member is a buffer that holds a MAD.
            unsafe {
                link = Some((*link).next).filter(|&next| next != head)?;
                let buffer = container_of!(link, bindings::ib_mad_recv_buf, list);
                Some(&*(*buffer).__bindgen_anon_1.mad.cast())
            }
        })
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // SAFETY: By the invariant. It does not need the agent.
        unsafe { bindings::ib_free_recv_mad(self.0.as_ptr()) }
    }
}

struct Slot<T> {
    token: T,
    reply: Option<Reply>,
    /// The MAD layer has finished with the request.
    done: bool,
}

#[pin_data]
struct Shared<T> {
    /// By the context of the send buffer.
    #[pin]
    slots: SpinLockIrq<KVec<Option<Slot<T>>>>,
    waker: Waker,
}

/// Sends requests, each of which its owner knows by a `T`. Dropping it cancels them.
///
/// It is not registered for a class, which would cut the requests in flight to 16.
///
/// # Invariants
///
/// The agent's context is `shared`, which is dropped after it.
pub(crate) struct RequestAgent<T> {
    agent: RawAgent,
    shared: Pin<KBox<Shared<T>>>,
    last_transaction: u32,
}

impl<T: Send> RequestAgent<T> {
    /// An agent that has up to `limit` requests in flight, and wakes `waker` as they end.
    /// The SA's long replies need `rmpp`, with which the MAD layer refuses requests to a port.
    pub(crate) fn new(
        device: &Registered<'_>,
        port: u32,
        rmpp: bool,
        limit: usize,
        waker: Waker,
    ) -> Result<Self> {
        let mut slots = KVec::with_capacity(limit, GFP_KERNEL)?;
        (0..limit).try_for_each(|_| slots.push(None, GFP_KERNEL))?;
        let shared = pin_init!(Shared { slots <- new_spinlock_irq!(slots), waker });
        let shared = KBox::pin_init(shared, GFP_KERNEL)?;
        let context = ptr::from_ref::<Shared<T>>(&shared).cast();
        let handlers: Handlers = (Some(Self::on_sent), Some(Self::on_reply));
        // INVARIANT: The agent is made with this context.
        Ok(Self {
            // SAFETY: `Self` drops the context after the agent.
            agent: unsafe { RawAgent::new(device, port, None, rmpp, handlers, context) }?,
            shared,
            last_transaction: 0,
        })
    }

    /// Sends `mad` to the SA, once.
    pub(crate) fn ask_sa(&mut self, to: SaAddress, mad: Mad, timeout_ms: u32, token: T) -> Result {
        self.send(mad, (timeout_ms, 0), token, |agent| {
            // SAFETY: The agent is registered.
            let handle = unsafe { bindings::ib_create_sa_ah(agent, to.lid, to.sl, to.prefix) };
            Ok((handle, to.pkey_index))
        })
    }

    /// Sends `mad` along `path`, addressed as a ULP would address it but always with a GRH. Each
    /// try waits for `timeout_ms`.
    pub(crate) fn ask_port(
        &mut self,
        mut path: PathRecord,
        mad: Mad,
        (timeout_ms, retries): (u32, u8),
        token: T,
    ) -> Result {
        // A hop limit of 1 asks for a GRH, and stays in the subnet.
        path.hop_limit = path.hop_limit.max(1);
        self.send(mad, (timeout_ms, retries), token, |agent| {
            let (mut attr, mut pkey_index) = (MaybeUninit::uninit(), 0);
            // SAFETY: The agent is registered, so its device, port and domain are valid. `path` has
            // C's layout. `attr` is used only once it has been initialised, and its reference to
            // the source GID is put here; the handle takes its own.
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

    /// Sends `mad` with a transaction ID of its own. `address` makes a new address handle for the
    /// registered agent that it is given, or an `ERR_PTR()`, and tells the P_Key's index.
    fn send(
        &mut self,
        mut mad: Mad,
        (timeout_ms, retries): (u32, u8),
        token: T,
        address: impl FnOnce(*mut bindings::ib_mad_agent) -> Result<(*mut bindings::ib_ah, u16)>,
    ) -> Result {
        let mut slots = self.shared.slots.lock();
        let (index, slot) = slots
            .iter_mut()
            .enumerate()
            .find(|(_, it)| it.is_none())
            .ok_or(EBUSY)?;
        *slot = Some(Slot {
            token,
            reply: None,
            done: false,
        });
        drop(slots);

        let agent = self.agent.0.as_ptr();
        self.last_transaction = self.last_transaction.wrapping_add(1);
        // SAFETY: The agent is registered, and this never changes.
        mad[8..12].copy_from_slice(&unsafe { (*agent).hi_tid }.to_be_bytes());
        mad[12..16].copy_from_slice(&self.last_transaction.to_be_bytes());
        let sent = address(agent).and_then(|(handle, pkey_index)| {
            let envelope = Envelope {
                handle,
                qpn: 1,
                pkey_index,
                timeout_ms: timeout_ms.clamp(1, i32::MAX as u32),
                retries,
                context: index,
            };
            // SAFETY: The agent's send handler is `on_sent`, and the handle is new.
            unsafe { post(agent, envelope, &mad) }
        });
        sent.inspect_err(|_| self.shared.slots.lock()[index] = None)
    }

    /// Takes a request that has ended, with its reply if it got one.
    pub(crate) fn poll(&mut self) -> Option<(T, Option<Reply>)> {
        let mut slots = self.shared.slots.lock();
        let slot = slots
            .iter_mut()
            .find_map(|slot| slot.take_if(|slot| slot.done))?;
        Some((slot.token, slot.reply))
    }

    /// # Safety
    ///
    /// Only for the MAD layer to call, for the agent of a `Self`.
    unsafe extern "C" fn on_reply(
        agent: *mut bindings::ib_mad_agent,
        request: *mut bindings::ib_mad_send_buf,
        completion: *mut bindings::ib_mad_recv_wc,
    ) {
        // INVARIANT: A receive handler owns the completion.
        let mut reply = NonNull::new(completion).map(Reply);
        // SAFETY: By the invariant of `Self`. Any request is valid during the call.
        let (shared, request) =
            unsafe { (&*(*agent).context.cast::<Shared<T>>(), request.as_ref()) };
        if let Some(request) = request {
            if let Some(Some(slot)) = shared.slots.lock().get_mut(request.context[0] as usize) {
                core::mem::swap(&mut slot.reply, &mut reply);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::on_reply`].
    unsafe extern "C" fn on_sent(
        agent: *mut bindings::ib_mad_agent,
        completion: *mut bindings::ib_mad_send_wc,
    ) {
        // SAFETY: By the invariant of `Self`, and the completion is valid during the call.
        let (shared, buffer) = unsafe {
            (
                &*(*agent).context.cast::<Shared<T>>(),
                (*completion).send_buf,
            )
        };
        // SAFETY: The buffer is valid until it is released.
        let index = unsafe { (*buffer).context[0] } as usize;
        if let Some(Some(slot)) = shared.slots.lock().get_mut(index) {
            slot.done = true;
        }
        shared.waker.as_arc_borrow().wake();
        // SAFETY: This is its send handler.
        unsafe { release(buffer) };
    }
}
