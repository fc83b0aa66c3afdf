// SPDX-License-Identifier: GPL-2.0

//! Joining InfiniBand multicast groups through ib_sa.
//!
//! The SA knows only one membership for each port and group. ib_sa counts the machine's users of
//! that membership, so joins must go through ib_sa and not through the module's own MAD agents.
//!
//! C header: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h)

use super::{Gid, Registered, Waker};
use crate::bindings;
use core::ptr::{self, NonNull};
use kernel::{
    error::{from_err_ptr, to_result},
    new_spinlock_irq,
    prelude::*,
    sync::SpinLockIrq,
    types::Opaque,
};
use zerocopy_derive::FromBytes;

/// A `struct ib_sa_mcmember_rec` that safe code can read and compare. Fields of more than one byte
/// are big-endian.
#[derive(Clone, Copy, PartialEq, FromBytes)]
#[repr(C, align(8))]
pub(crate) struct GroupRecord {
    pub(crate) mgid: Gid,
    pub(crate) port_gid: Gid,
    pub(crate) qkey: u32,
    mlid: u16,
    mtu_selector: u8,
    pub(crate) mtu: u8,
    traffic_class: u8,
    pub(crate) pkey: u16,
    rate_selector: u8,
    rate: u8,
    packet_life_time_selector: u8,
    packet_life_time: u8,
    sl: u8,
    flow_label: u32,
    pub(crate) hop_limit: u8,
    scope: u8,
    pub(crate) join_state: u8,
    proxy_join: u8,
}

static_assert!(size_of::<GroupRecord>() == size_of::<bindings::ib_sa_mcmember_rec>());
static_assert!(
    core::mem::offset_of!(GroupRecord, join_state)
        == core::mem::offset_of!(bindings::ib_sa_mcmember_rec, join_state)
);

impl GroupRecord {
    /// # Safety
    ///
    /// `record` must be valid for reading.
    pub(crate) unsafe fn from_raw(record: *const bindings::ib_sa_mcmember_rec) -> Self {
        // SAFETY: The caller passes a readable record. `Self` has the same fields in the same
        // order, and any values of them are valid.
        unsafe { record.cast::<Self>().read() }
    }

    /// The record as C's type, for reading only.
    pub(crate) fn as_ptr(&self) -> *const bindings::ib_sa_mcmember_rec {
        ptr::from_ref(self).cast()
    }
}

/// What a [`Join`] shares with its callback.
#[pin_data(PinnedDrop)]
struct JoinContext {
    #[pin]
    client: Opaque<bindings::ib_sa_client>,
    /// The last result that ib_sa has reported, until `Join::poll` takes it.
    #[pin]
    result: SpinLockIrq<Option<Result<GroupRecord>>>,
    waker: Waker,
}

#[pinned_drop]
impl PinnedDrop for JoinContext {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: The initialiser has registered the client. Its only member, if there was one, has
        // been freed by `Join`'s drop, so the call does not wait for long.
        unsafe { bindings::ib_sa_unregister_client(self.client.get()) }
    }
}

/// One attempt to join a group, and the membership that results from it.
///
/// Dropping it leaves the group, and may sleep. ib_sa holds up the device's removal until then.
///
/// # Invariants
///
/// `member` is valid. Its context points to `context`, which is dropped after `member` has been
/// freed.
pub(crate) struct Join {
    member: NonNull<bindings::ib_sa_multicast>,
    context: Pin<KBox<JoinContext>>,
}

// SAFETY: Any thread may free an `ib_sa_multicast` or unregister an `ib_sa_client`, and the other
// fields of the context are `Send`.
unsafe impl Send for Join {}

impl Join {
    /// Starts to join. `waker` is woken whenever [`Self::poll`] has a result. Process context.
    ///
    /// `mask` is big-endian, and says which components of `record` are set.
    pub(crate) fn new(
        device: &Registered<'_>,
        port: u32,
        record: &GroupRecord,
        mask: u64,
        waker: Waker,
    ) -> Result<Self> {
        if device.transport(port) != Some(super::Transport::InfiniBand) {
            return Err(EINVAL);
        }
        let context = pin_init!(JoinContext {
            // SAFETY: `ffi_init` passes a slot that is writable and pinned.
            client <- Opaque::ffi_init(|slot| unsafe { bindings::ib_sa_register_client(slot) }),
            result <- new_spinlock_irq!(None),
            waker,
        });
        let context = KBox::pin_init(context, GFP_KERNEL)?;
        // SAFETY: The device is registered, and `transport` has checked the port, which ib_sa does
        // not. The record is only copied. The result keeps the client and the context until the
        // member has been freed.
        let member = from_err_ptr(unsafe {
            bindings::ib_sa_join_multicast(
                context.client.get(),
                device.as_ptr(),
                port,
                record.as_ptr().cast_mut(),
                mask,
                bindings::GFP_KERNEL,
                Some(Self::on_result),
                ptr::from_ref::<JoinContext>(&context).cast_mut().cast(),
            )
        })?;
        // INVARIANT: The member has just been made with this context.
        let member = NonNull::new(member).ok_or(ENOMEM)?;
        Ok(Self { member, context })
    }

    /// Takes the latest result: the group's record once the port has joined, or an error if the
    /// join has failed or the membership was lost. No result comes after an error.
    pub(crate) fn poll(&self) -> Option<Result<GroupRecord>> {
        self.context.result.lock().take()
    }

    /// # Safety
    ///
    /// Only ib_sa may call this, with the member of a `Join`.
    unsafe extern "C" fn on_result(status: c_int, member: *mut bindings::ib_sa_multicast) -> c_int {
        // SAFETY: `ib_sa_free_multicast()` waits for this callback, so the member is valid, and by
        // the type invariant so is its context. ib_sa does not change the record during the
        // callback.
        let (context, record) = unsafe {
            (
                &*(*member).context.cast::<JoinContext>(),
                GroupRecord::from_raw(&raw const (*member).rec),
            )
        };
        *context.result.lock() = Some(to_result(status).map(|()| record));
        context.waker.as_arc_borrow().wake();
        // Any other value would make ib_sa free the member, which `Join` owns.
        0
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        // SAFETY: The member is valid by the type invariant, since `on_result` never has ib_sa free
        // it. The call waits for a running callback, so the context can be dropped afterwards.
        unsafe { bindings::ib_sa_free_multicast(self.member.as_ptr()) }
    }
}
