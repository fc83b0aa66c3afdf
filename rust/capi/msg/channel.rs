// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` that use a channel.

use super::{
    callbacks::peer_info,
    memory::{client_memory, effective_vec},
    or_default,
};
use crate::{
    bindings::{self, ferry_channel, ferry_dest, ferry_op, ferry_peer_info, ferry_sg, ferry_vec},
    capi::{args::read_grown, check_signatures, dest, status},
    msg::{Channel, Op, OpAction},
    os::{
        cgroup::Cgroup,
        foreign::{Foreign, ForeignMut},
    },
    proto::msg::{device::Access, INLINE_MAX},
};
use core::mem::offset_of;
use kernel::{prelude::*, sync::ArcBorrow};

/// The default timeout of `ferry_close_graceful()`.
const GRACEFUL_TIMEOUT_MS: u32 = 60_000;

static_assert!(Access::READ.0 as u32 == bindings::FERRY_REGION_READ);
static_assert!(Access::WRITE.0 as u32 == bindings::FERRY_REGION_WRITE);

type DoneFn = unsafe extern "C" fn(*mut c_void) -> bool;

/// # Safety
///
/// `handle` must be a channel's handle that stays valid while the result is used.
unsafe fn channel<'a>(handle: *mut ferry_channel) -> ArcBorrow<'a, Channel> {
    // SAFETY: The handle points to a `Channel` in an `Arc`. The channel's client holds a reference
    // for as long as the handle is valid.
    unsafe { ArcBorrow::from_raw(handle.cast()) }
}

/// # Safety
///
/// `key` must be null or writable. `vec` must describe a list that stays valid, with its pages,
/// until the region is revoked or the channel has ended.
unsafe fn export(
    channel: ArcBorrow<'_, Channel>,
    vec: &ferry_vec,
    access: u32,
    key: *mut u64,
) -> Result {
    let access = Access(access.try_into().map_err(|_| EINVAL)?);
    if key.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: The caller keeps the list valid until the region is revoked or the channel has ended.
    // The protocol reports neither while it still uses the memory; see `ClientMemory`.
    let memory = unsafe { client_memory(vec, vec.len) }?;
    // SAFETY: `key` is not null, so the caller guarantees that it is writable.
    unsafe { key.write(channel.export(memory, access)?) };
    Ok(())
}

/// # Safety
///
/// `handle` must be a valid channel handle, and `raw` null or a sized structure. If this returns 0,
/// the structure, and the buffers and lists in it that `action` uses, must stay valid and be left
/// to Ferry until the operation's `done` is called.
unsafe fn submit(handle: *mut ferry_channel, action: OpAction, raw: *mut ferry_op) -> c_int {
    status(|| {
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let mut op = unsafe { read_grown(raw.cast_const(), offset_of!(ferry_op, bulk_vec)) }?;
        if op.done.is_none() || op.reserved != 0 {
            return Err(EINVAL);
        }
        // The members that `action` does not use are ignored.
        let bulk = effective_vec(&op.bulk, &op.bulk_vec);
        let mut reply_bulk = ferry_vec::default();
        match action {
            OpAction::Request => reply_bulk = effective_vec(&op.reply_bulk, &op.reply_vec),
            _ => op.reply_size = 0,
        }
        if let OpAction::Read { .. } | OpAction::Write { .. } = action {
            op.len = 0;
        }
        if op.len as usize > INLINE_MAX {
            return Err(EMSGSIZE);
        }
        // SAFETY: The caller leaves these buffers and lists to Ferry until `done` is called, and
        // the protocol stops using them before that; see `ClientMemory`. `data` and `reply` may be
        // one buffer, because the protocol has copied the data before it writes the reply.
        let lent = unsafe {
            Op {
                token: raw as usize,
                started_ns: 0,
                data: Foreign::new(op.data, op.len as usize)?,
                bulk: client_memory(&bulk, bulk.len)?,
                reply: ForeignMut::new(op.reply, INLINE_MAX.min(op.reply_size as usize))?,
                reply_bulk: client_memory(&reply_bulk, reply_bulk.len)?,
            }
        };
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.submit(action, lent, op.timeout_ms)
    })
}

/// Exports functions whose first argument is a channel's handle.
macro_rules! exports {
    ($(fn $name:ident($handle:ident $(, $arg:ident: $type:ty)*) $(-> $ret:ty)? $body:block)*) => {
        $(
            /// # Safety
            ///
            /// The handle must stay valid during the call, unless the call closes it. Every other
            /// pointer must be null or valid as `<rdma/ferry_msg.h>` describes it. An operation and
            /// its buffers must be left to Ferry until its `done` is called, and exported memory
            /// must stay valid until the region is revoked or the channel has ended.
            #[no_mangle]
            unsafe extern "C" fn $name($handle: *mut ferry_channel $(, $arg: $type)*)
                $(-> $ret)? $body
        )*
        check_signatures!($($name),*);
    };
}

exports! {
    fn ferry_close(handle) {
        // SAFETY: The caller passes a valid handle. `close` takes a reference of its own before it
        // does what makes the handle invalid.
        unsafe { channel(handle) }.close();
    }

    fn ferry_shutdown(handle) -> c_int {
        // SAFETY: The caller passes a valid handle.
        status(|| unsafe { channel(handle) }.shutdown())
    }

    fn ferry_close_graceful(handle, timeout_ms: u32) {
        // SAFETY: The caller passes a valid handle, which is used only to take a reference.
        let channel = unsafe { channel(handle) }.into();
        Channel::close_graceful(channel, or_default(timeout_ms, GRACEFUL_TIMEOUT_MS));
    }

    fn ferry_abort(handle) {
        // SAFETY: The caller passes a valid handle, which is used only to take a reference.
        Channel::abort(unsafe { channel(handle) }.into());
    }

    fn ferry_connect_data(handle, len: *mut usize) -> *const c_void {
        // SAFETY: The caller passes a valid handle. The data never changes, and lives as long as
        // the channel.
        let channel = unsafe { channel(handle) };
        let data = channel.connect_data();
        if !len.is_null() {
            // SAFETY: `len` is not null, so the caller guarantees that it is writable.
            unsafe { len.write(data.len()) };
        }
        data.as_ptr().cast()
    }

    fn ferry_refuse(handle, reason: u32) -> c_int {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.set_refusal(reason);
        EACCES.to_errno()
    }

    fn ferry_refusal(handle) -> u32 {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.refusal()
    }

    fn ferry_channel_peer_has(handle, addr: *const ferry_dest) -> bool {
        // SAFETY: The caller passes a valid handle, and null or a valid destination.
        unsafe { dest::read_address(addr).is_some_and(|addr| channel(handle).peer_has(&addr)) }
    }

    fn ferry_channel_charge(handle, memcg: *mut bindings::mem_cgroup) {
        // SAFETY: The caller passes a valid handle, and null or a cgroup that it holds.
        unsafe { channel(handle).cgroup.set_if_unknown(Cgroup::from_raw(memcg.cast())) };
    }

    fn ferry_channel_peer(handle, info: *mut ferry_peer_info) -> c_int {
        status(|| {
            if info.is_null() {
                return Err(EINVAL);
            }
            // SAFETY: `info` is not null, so it points to a structure whose size has been set.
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
            // SAFETY: `len` exceeds neither the caller's `size` nor the size of `filled`, which is
            // a local and so does not overlap `info`.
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
            // SAFETY: The caller passes a valid handle, and null or `len` bytes that are readable
            // during the call. The `Foreign` is dropped within the call.
            unsafe { channel(handle).send(&Foreign::new(data, len)?) }
        })
    }

    fn ferry_resume(handle) {
        // SAFETY: The caller passes a valid handle.
        unsafe { channel(handle) }.resume();
    }

    fn ferry_poll(handle, max_us: u32, done: Option<DoneFn>, context: *mut c_void) -> bool {
        let Some(done) = done else {
            return false;
        };
        // SAFETY: The caller passes a valid handle, and a function that takes `context`.
        unsafe { channel(handle).poll(max_us, &mut || done(context)) }
    }

    fn ferry_send_sg(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and leaves `op` to Ferry until its `done`.
        unsafe { submit(handle, OpAction::Send, op) }
    }

    fn ferry_request(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and leaves `op` to Ferry until its `done`.
        unsafe { submit(handle, OpAction::Request, op) }
    }

    fn ferry_reply(handle, request: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and leaves `op` to Ferry until its `done`.
        unsafe { submit(handle, OpAction::Reply { request }, op) }
    }

    fn ferry_reply_copy(handle, request: u64, data: *const c_void, len: usize) -> c_int {
        status(|| {
            if len > INLINE_MAX {
                return Err(EMSGSIZE);
            }
            // SAFETY: The caller passes a valid handle, and null or `len` bytes that are readable
            // during the call. The `Foreign` is dropped within the call.
            unsafe { channel(handle).reply_copy(request, &Foreign::new(data, len)?) }
        })
    }

    fn ferry_read(handle, key: u64, offset: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and leaves `op` to Ferry until its `done`.
        unsafe { submit(handle, OpAction::Read { key, offset }, op) }
    }

    fn ferry_write(handle, key: u64, offset: u64, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle, and leaves `op` to Ferry until its `done`.
        unsafe { submit(handle, OpAction::Write { key, offset }, op) }
    }

    fn ferry_cancel(handle, op: *mut ferry_op) -> c_int {
        // SAFETY: The caller passes a valid handle.
        status(|| unsafe { channel(handle) }.cancel(op as usize))
    }

    fn ferry_region_export(handle, sg: *const ferry_sg, access: u32, key: *mut u64) -> c_int {
        status(|| {
            // SAFETY: The caller passes null or a readable `ferry_sg`.
            let vec = effective_vec(unsafe { sg.as_ref() }.ok_or(EINVAL)?, &ferry_vec::default());
            // SAFETY: The caller passes a valid handle and a null or writable `key`. It keeps the
            // memory valid for as long as the region exists.
            unsafe { export(channel(handle), &vec, access, key) }
        })
    }

    fn ferry_region_export_vec(handle, vec: *const ferry_vec, access: u32, key: *mut u64) -> c_int {
        // SAFETY: The caller passes null or a readable `ferry_vec`.
        match unsafe { vec.as_ref() } {
            Some(vec) if vec.type_ != bindings::FERRY_VEC_NONE => {
                // SAFETY: The caller passes a valid handle and a null or writable `key`. It keeps
                // the memory valid for as long as the region exists.
                status(|| unsafe { export(channel(handle), vec, access, key) })
            }
            _ => EINVAL.to_errno(),
        }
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
