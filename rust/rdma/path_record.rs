// SPDX-License-Identifier: GPL-2.0

//! Path records, in the form that kernel ULPs use.
//!
//! C header: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h)

use super::Gid;
use crate::bindings;
use core::mem::MaybeUninit;
use kernel::prelude::*;
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// A `struct sa_path_rec` with no union or implicit padding, so that safe code can read and compare
/// it.
///
/// The private fields are big-endian or depend on `rec_type`, and have accessors.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub(crate) struct PathRecord {
    pub(crate) dgid: Gid,
    pub(crate) sgid: Gid,
    service_id: u64,
    flow_label: u32,
    pub(crate) hop_limit: u8,
    pub(crate) traffic_class: u8,
    pub(crate) reversible: u8,
    pub(crate) numb_path: u8,
    pkey: u16,
    qos_class: u16,
    pub(crate) sl: u8,
    pub(crate) mtu_selector: u8,
    pub(crate) mtu: u8,
    pub(crate) rate_selector: u8,
    pub(crate) rate: u8,
    pub(crate) packet_life_time_selector: u8,
    pub(crate) packet_life_time: u8,
    pub(crate) preference: u8,
    /// C's union: the LIDs on InfiniBand, or the next hop's MAC address on RoCE.
    link: [u8; 16],
    rec_type: u32,
    flags: u32,
    padding: u32,
}

/// Fails the build unless each field has the offset of C's field of that name, or of the name after
/// `=`.
macro_rules! same_offsets {
    ($($ours:ident $(= $theirs:ident)?),*) => { $(same_offsets!(@ $ours $($theirs)? $ours);)* };
    (@ $ours:ident $theirs:ident $($unused:ident)?) => {
        static_assert!(
            core::mem::offset_of!(PathRecord, $ours)
                == core::mem::offset_of!(bindings::sa_path_rec, $theirs)
        );
    };
}

static_assert!(size_of::<PathRecord>() == size_of::<bindings::sa_path_rec>());
same_offsets! {
    dgid, sgid, service_id, flow_label, hop_limit, traffic_class, reversible, numb_path, pkey,
    qos_class, sl, mtu_selector, mtu, rate_selector, rate, packet_life_time_selector,
    packet_life_time, preference, link = __bindgen_anon_1, rec_type, flags
}

/// The middle of a [`PathRecord`], which is all that a cache entry stores. The GIDs and the service
/// ID are in the entry's key.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(transparent)]
pub(crate) struct PathDetails([u64; 5]);

/// Another view of a [`PathRecord`], for splitting and joining it without `unsafe`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Parts {
    gids: [Gid; 2],
    service_id: u64,
    details: PathDetails,
    flags: u64,
}

/// The length of a record in a MAD.
const WIRE_LEN: usize = 64;

impl PathRecord {
    /// # Safety
    ///
    /// `record` must be valid for reading, with all of its bytes initialised.
    pub(crate) unsafe fn from_raw(record: *const bindings::sa_path_rec) -> Self {
        // SAFETY: The caller passes a readable, initialised record. The assertions above show that
        // `Self` has its layout, and any bytes are a valid `Self`.
        let record = unsafe { record.cast::<Self>().read() };
        Self {
            padding: 0,
            ..record
        }
    }

    pub(crate) fn from_parts(dgid: Gid, sgid: Gid, details: PathDetails) -> Self {
        zerocopy::transmute!(Parts {
            gids: [dgid, sgid],
            service_id: 0,
            details,
            flags: 0,
        })
    }

    /// As [`Self::from_parts`], but writes each part straight to `memory`. Returning a record makes
    /// the compiler assemble it on the stack first.
    pub(crate) fn from_parts_in<'a>(
        memory: &'a mut MaybeUninit<Self>,
        dgid: &Gid,
        sgid: &Gid,
        details: &PathDetails,
    ) -> &'a mut Self {
        let parts = memory.as_mut_ptr().cast::<Parts>();
        // SAFETY: `Parts` has the size and the alignment of a record, and no padding. Every field
        // of it is written, and any bytes are a valid record.
        unsafe {
            (*parts).gids[0] = *dgid;
            (*parts).gids[1] = *sgid;
            (*parts).service_id = 0;
            (*parts).details = *details;
            (*parts).flags = 0;
            memory.assume_init_mut()
        }
    }

    pub(crate) fn details(&self) -> PathDetails {
        let parts: Parts = zerocopy::transmute!(*self);
        parts.details
    }

    /// The record as C's type, for reading only.
    pub(crate) fn as_ptr(&self) -> *const bindings::sa_path_rec {
        core::ptr::from_ref(self).cast()
    }

    /// Converts a PathRecord in a MAD's wire format into an InfiniBand record.
    pub(crate) fn unpack(wire: &[u8; WIRE_LEN]) -> Self {
        let mut record = Self::default();
        // SAFETY: `ib_sa_unpack_path()` only reads the `WIRE_LEN` bytes of `wire`, although its
        // pointer is not `const`. `record` has the layout of `sa_path_rec`, and is valid with any
        // bytes.
        unsafe {
            bindings::ib_sa_unpack_path(wire.as_ptr().cast_mut().cast(), (&raw mut record).cast())
        };
        record
    }

    /// Converts the record into a MAD's wire format. The LIDs are 0 unless the record is
    /// InfiniBand's.
    pub(crate) fn pack(&self) -> [u8; WIRE_LEN] {
        let link = if self.is_ib() { self.link } else { [0; 16] };
        let mut record = Self { link, ..*self };
        let mut wire = [0; WIRE_LEN];
        // SAFETY: `record` has the layout of `sa_path_rec`, and `wire` has the `WIRE_LEN` bytes
        // that `ib_sa_pack_path()` reads and writes.
        unsafe { bindings::ib_sa_pack_path((&raw mut record).cast(), wire.as_mut_ptr().cast()) };
        wire
    }

    /// Clears what belongs to one RoCE connection rather than to its path.
    pub(crate) fn without_connection(self) -> Self {
        Self {
            service_id: 0,
            flow_label: 0,
            traffic_class: 0,
            sl: 0,
            packet_life_time: 0,
            ..self
        }
    }

    /// Whether a connection that was set up with this record still works, now that the path is
    /// `new`.
    ///
    /// The rate and the packet lifetime do not count. The SM derives them from the route, so they
    /// change whenever it routes around a link, and neither is in a packet.
    pub(crate) fn survives(&self, new: &Self) -> bool {
        let header = |path: &Self| {
            (
                path.dgid,
                path.sgid,
                path.link,
                path.rec_type,
                path.pkey,
                path.sl,
            )
        };
        header(self) == header(new) && self.mtu <= new.mtu
    }

    /// Whether this is an InfiniBand record.
    pub(crate) fn is_ib(&self) -> bool {
        self.rec_type == bindings::SA_PATH_REC_TYPE_IB
    }

    fn is_roce(&self) -> bool {
        matches!(
            self.rec_type,
            bindings::SA_PATH_REC_TYPE_ROCE_V1 | bindings::SA_PATH_REC_TYPE_ROCE_V2
        )
    }

    /// The destination LID, or 0 unless this is an InfiniBand record.
    pub(crate) fn dlid(&self) -> u16 {
        let [high, low, ..] = self.link;
        u16::from_be_bytes([high, low]) * u16::from(self.is_ib())
    }

    /// The source LID, or 0 unless this is an InfiniBand record.
    pub(crate) fn slid(&self) -> u16 {
        let [_, _, high, low, ..] = self.link;
        u16::from_be_bytes([high, low]) * u16::from(self.is_ib())
    }

    /// The next hop's MAC address, on RoCE.
    pub(crate) fn dmac(&self) -> Option<[u8; 6]> {
        let [_route_resolved, a, b, c, d, e, f, ..] = self.link;
        self.is_roce().then_some([a, b, c, d, e, f])
    }

    pub(crate) fn service_id(&self) -> u64 {
        u64::from_be(self.service_id)
    }

    pub(crate) fn set_service_id(&mut self, service_id: u64) {
        self.service_id = service_id.to_be();
    }

    pub(crate) fn flow_label(&self) -> u32 {
        u32::from_be(self.flow_label)
    }

    pub(crate) fn pkey(&self) -> u16 {
        u16::from_be(self.pkey)
    }

    pub(crate) fn set_pkey(&mut self, pkey: u16) {
        self.pkey = pkey.to_be();
    }

    pub(crate) fn qos_class(&self) -> u16 {
        u16::from_be(self.qos_class)
    }

    pub(crate) fn set_qos_class(&mut self, qos_class: u16) {
        self.qos_class = qos_class.to_be();
    }
}
