// SPDX-License-Identifier: GPL-2.0

//! Joining InfiniBand multicast groups through ib_sa, which shares a port's memberships.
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

/// A `struct ib_sa_mcmember_rec`. Numbers of more than a byte are big-endian.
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
        // SAFETY: The layouts are the same, and any integers are a valid `Self`.
        unsafe { record.cast::<Self>().read() }
    }

    /// For C to read.
    pub(crate) fn as_ptr(&self) -> *const bindings::ib_sa_mcmember_rec {
        ptr::from_ref(self).cast()
    }
}

#[pin_data(PinnedDrop)]
struct Shared {
    #[pin]
    client: Opaque<bindings::ib_sa_client>,
    #[pin]
    news: SpinLockIrq<Option<Result<GroupRecord>>>,
    waker: Waker,
}

#[pinned_drop]
impl PinnedDrop for Shared {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: It was registered as it was made, and this waits for its one member to be freed.
        unsafe { bindings::ib_sa_unregister_client(self.client.get()) }
    }
}

/// One attempt to join a group, and the membership that may follow. Dropping it leaves, and may
/// sleep. A device's removal waits for that.
///
/// # Invariants
///
/// The member is valid, and its context is `shared`, which is dropped after it has been freed.
pub(crate) struct Join {
    member: NonNull<bindings::ib_sa_multicast>,
    shared: Pin<KBox<Shared>>,
}

// SAFETY: ib_sa does its own locking.
unsafe impl Send for Join {}

impl Join {
    /// `mask` is big-endian, and says which components of `record` count.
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
        let shared = pin_init!(Shared {
            // SAFETY: The slot is writable and pinned.
            client <- Opaque::ffi_init(|slot| unsafe { bindings::ib_sa_register_client(slot) }),
            news <- new_spinlock_irq!(None),
            waker,
        });
        let shared = KBox::pin_init(shared, GFP_KERNEL)?;
        // SAFETY: The device is registered and has this port, the record is copied, and `Self`
        // keeps the client and the context until the member has been freed.
        let member = from_err_ptr(unsafe {
            bindings::ib_sa_join_multicast(
                shared.client.get(),
                device.as_ptr(),
                port,
                record.as_ptr().cast_mut(),
                mask,
                bindings::GFP_KERNEL,
                Some(Self::on_news),
                ptr::from_ref::<Shared>(&shared).cast_mut().cast(),
            )
        })?;
        // INVARIANT: It was made with this context.
        let member = NonNull::new(member).ok_or(ENOMEM)?;
        Ok(Self { member, shared })
    }

    /// Takes the latest news. After an error there is no more.
    pub(crate) fn poll(&self) -> Option<Result<GroupRecord>> {
        self.shared.news.lock().take()
    }

    /// # Safety
    ///
    /// Only for ib_sa to call, with the member of a `Self`.
    unsafe extern "C" fn on_news(status: c_int, member: *mut bindings::ib_sa_multicast) -> c_int {
        // SAFETY: By the invariant.
        let (shared, record) = unsafe {
            (
                &*(*member).context.cast::<Shared>(),
                GroupRecord::from_raw(&raw const (*member).rec),
            )
        };
        *shared.news.lock() = Some(to_result(status).map(|()| record));
        shared.waker.as_arc_borrow().wake();
        0
    }
}

impl Drop for Join {
    fn drop(&mut self) {
        // SAFETY: By the invariant. It waits for the callback, which never has ib_sa free it.
        unsafe { bindings::ib_sa_free_multicast(self.member.as_ptr()) }
    }
}
