// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` that use a channel.

use super::{
    callbacks::peer_info,
    memory::{client_memory, effective_vec},
};
use crate::{
    bindings::{self, ferry_channel, ferry_op, ferry_peer_info, ferry_sg, ferry_vec},
    capi::{args::read_grown, check_signatures, status},
    msg::{Channel, Op, OpAction},
    os::foreign::{Foreign, ForeignMut},
    proto::msg::{device::Access, INLINE_MAX},
};
use core::mem::offset_of;
use kernel::{prelude::*, sync::ArcBorrow};

static_assert!(Access::READ.0 as u32 == bindings::FERRY_REGION_READ);
static_assert!(Access::WRITE.0 as u32 == bindings::FERRY_REGION_WRITE);

/// # Safety
///
/// `handle` must be a channel's, and valid.
unsafe fn channel<'a>(handle: *mut ferry_channel) -> ArcBorrow<'a, Channel> {
    // SAFETY: Until the handle is invalid, the channel's client has a reference.
    unsafe { ArcBorrow::from_raw(handle.cast()) }
}

/// # Safety
///
/// `handle` must be a channel's, and `key` null or writable. The caller lends the memory until the
/// region is revoked or the channel has ended.
unsafe fn export(
    handle: *mut ferry_channel,
    vec: Option<ferry_vec>,
    access: u32,
    key: *mut u64,
) -> c_int {
    status(|| {
        let access = Access(access.try_into().map_err(|_| EINVAL)?);
        let vec = vec.filter(|_| !key.is_null()).ok_or(EINVAL)?;
        // SAFETY: By the contract. The channel reports neither end while a device has the memory.
        unsafe { key.write(channel(handle).export(client_memory(&vec, vec.len)?, access)?) };
        Ok(())
    })
}

/// # Safety
///
/// `handle` must be a channel's. `raw` must be null or a valid operation, which with all that
/// `action` uses of it is Ferry's until it is done.
unsafe fn submit(handle: *mut ferry_channel, action: OpAction, raw: *mut ferry_op) -> c_int {
    status(|| {
        // SAFETY: By the contract.
        let mut op = unsafe { read_grown(raw.cast_const(), offset_of!(ferry_op, bulk_vec)) }?;
        if op.done.is_none() || op.reserved != 0 {
            return Err(EINVAL);
        }
        let (bulk, mut room) = (effective_vec(&op.bulk, &op.bulk_vec), ferry_vec::default());
        match action {
            OpAction::Request => room = effective_vec(&op.reply_bulk, &op.reply_vec),
            _ => op.reply_size = 0,
        }
        if let OpAction::Read { .. } | OpAction::Write { .. } = action {
            op.len = 0;
        }
        if op.len as usize > INLINE_MAX {
            return Err(EMSGSIZE);
        }
        // SAFETY: By the contract. The channel drops these, and gets its devices to let go of the
        // lists, before it reports the operation. It has copied the data by the time that it
        // writes the reply, so the two may be one buffer.
        let lent = unsafe {
            Op {
                token: raw as usize,
                started_ns: 0,
                data: Foreign::new(op.data, op.len as usize)?,
                bulk: client_memory(&bulk, bulk.len)?,
                reply: ForeignMut::new(op.reply, INLINE_MAX.min(op.reply_size as usize))?,
                reply_bulk: client_memory(&room, room.len)?,
            }
        };
        // SAFETY: By the contract.
        unsafe { channel(handle) }.submit(action, lent, op.timeout_ms)
    })
}

/// Exports functions whose callers keep to the header, and which take a channel's handle first.
macro_rules! exports {
    ($(fn $name:ident($handle:ident $(, $arg:ident: $type:ty)*) $(-> $result:ty)? $body:block)*) => {
        $(
            /// # Safety
            ///
            /// As the header says.
            #[no_mangle]
            unsafe extern "C" fn $name($handle: *mut ferry_channel $(, $arg: $type)*)
                $(-> $result)? $body
        )*
        check_signatures!($($name),*);
    };
}

exports! {
    fn ferry_close(handle) {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.close();
    }

    fn ferry_channel_peer(handle, info: *mut ferry_peer_info) -> c_int {
        status(|| {
            if info.is_null() {
                return Err(EINVAL);
            }
            // SAFETY: The caller has set the size.
            let size = unsafe { (*info).size };
            if size < offset_of!(ferry_peer_info, flags) {
                return Err(EINVAL);
            }
            // SAFETY: The caller passes a valid handle.
            let peer = unsafe { channel(handle) }.peer().ok_or(ENOTCONN)?;
            let filled = ferry_peer_info {
                size,
                ..peer_info(peer.identity, &peer.addr, peer.has_key)
            };
            let len = size.min(size_of_val(&filled));
            // SAFETY: Both structures have `len` bytes, and `filled` is a local.
            unsafe { info.cast::<u8>().copy_from_nonoverlapping((&raw const filled).cast(), len) };
            Ok(())
        })
    }

    fn ferry_reconnect(handle) {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.reconnect();
    }

    fn ferry_send(handle, data: *const c_void, len: usize) -> c_int {
        status(|| {
            if len > INLINE_MAX {
                return Err(EMSGSIZE);
            }
            // SAFETY: The caller passes a valid handle, and data that lasts for the call.
            unsafe { channel(handle).send(&Foreign::new(data, len)?) }
        })
    }

    fn ferry_resume(handle) {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.resume();
    }

    fn ferry_send_sg(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and hands the operation over.
        unsafe { submit(handle, OpAction::Send, op) }
    }

    fn ferry_request(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and hands the operation over.
        unsafe { submit(handle, OpAction::Request, op) }
    }

    fn ferry_reply(handle, request: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and hands the operation over.
        unsafe { submit(handle, OpAction::Reply { request }, op) }
    }

    fn ferry_read(handle, key: u64, offset: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and hands the operation over.
        unsafe { submit(handle, OpAction::Read { key, offset }, op) }
    }

    fn ferry_write(handle, key: u64, offset: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and hands the operation over.
        unsafe { submit(handle, OpAction::Write { key, offset }, op) }
    }

    fn ferry_cancel(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle.
        status(|| unsafe { channel(handle) }.cancel(op as usize))
    }

    fn ferry_region_export(handle, sg: *const ferry_sg, access: u32, key: *mut u64) -> c_int {
        // SAFETY: The caller passes a valid handle, a description or null, and room for the key.
        unsafe { export(handle, sg.as_ref().map(|sg| effective_vec(sg, &Default::default())), access, key) }
    }

    fn ferry_region_export_vec(handle, vec: *const ferry_vec, access: u32, key: *mut u64) -> c_int {
        // SAFETY: The caller passes a description or null.
        let vec = unsafe { vec.as_ref() }.filter(|it| it.type_ != bindings::FERRY_VEC_NONE);
        // SAFETY: The caller passes a valid handle, and room for the key.
        unsafe { export(handle, vec.map(|it| ferry_vec { ..*it }), access, key) }
    }

    fn ferry_region_revoke(handle, key: u64) -> c_int {
        // SAFETY: The caller passes a valid handle.
        status(|| unsafe { channel(handle) }.revoke(key))
    }

    fn ferry_signal(handle, bits: u64) -> c_int {
        // SAFETY: The caller passes a valid handle.
        status(|| unsafe { channel(handle) }.signal(bits))
    }
}
