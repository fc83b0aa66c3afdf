// SPDX-License-Identifier: GPL-2.0

//! Operations and buffers: memory that moves into Ferry, and comes back in a callback.

use crate::{
    bindings::{self, ferry_channel, ferry_op, ferry_outcome, ferry_vec, kvec, sized},
    handler::Callbacks,
    ChannelRef, Handler, RequestId,
};
use core::ptr;
use kernel::{alloc::Flags, container_of, error::to_result, prelude::*};

/// What became of a message or an operation, as in `enum ferry_outcome`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The peer's client accepted the message, or all data was transferred.
    Delivered,
    /// The peer's client has not accepted the message, and never will.
    NotDelivered,
    /// The message was sent, and may have been delivered.
    Unknown,
}

impl Outcome {
    pub(crate) fn from_raw(raw: ferry_outcome) -> Self {
        match raw {
            bindings::FERRY_DELIVERED => Self::Delivered,
            bindings::FERRY_NOT_DELIVERED => Self::NotDelivered,
            _ => Self::Unknown,
        }
    }
}

/// A length for Ferry, which refuses one that did not fit as too long.
fn saturated(len: usize) -> u32 {
    len.try_into().unwrap_or(u32::MAX)
}

/// Describes the first `len` bytes of a vector's allocation. The result points to `entry`.
fn describe(entry: &mut kvec, bytes: &mut KVVec<u8>, len: usize) -> ferry_vec {
    if len == 0 {
        return ferry_vec::default();
    }
    entry.iov_base = bytes.as_mut_ptr().cast();
    entry.iov_len = len;
    ferry_vec {
        entries: ptr::from_mut(entry).cast(),
        type_: bindings::FERRY_VEC_KVEC,
        nents: 1,
        offset: 0,
        len: saturated(len),
    }
}

/// Memory for the bulk data of a message that arrives.
pub struct Buffer<T> {
    /// The bulk data, once the message has arrived.
    pub bytes: KVVec<u8>,
    /// For the client's use.
    pub tag: T,
    entry: kvec,
}

// SAFETY: Only Ferry follows the pointer in `entry`, while it owns the buffer.
unsafe impl<T: Send> Send for Buffer<T> {}

impl<T> Buffer<T> {
    /// An empty buffer with room for `capacity` bytes. Any context that `flags` allow.
    pub fn new(capacity: usize, tag: T, flags: Flags) -> Result<KBox<Self>> {
        let bytes = if flags.contains(GFP_KERNEL) {
            KVVec::with_capacity(capacity, flags)?
        } else {
            // `kvmalloc()` would fall back to `vmalloc()`, whose locks a softirq must not take.
            let (start, len, capacity) =
                KVec::<u8>::with_capacity(capacity, flags)?.into_raw_parts();
            // SAFETY: The parts are a vector's, and `kvfree()` and `kvrealloc()` take memory from
            // `kmalloc()`.
            unsafe { KVVec::from_raw_parts(start, len, capacity) }
        };
        let buffer = Self {
            bytes,
            tag,
            entry: kvec::default(),
        };
        Ok(KBox::new(buffer, flags)?)
    }

    /// Gives up the buffer, whose capacity is at least `len`. Returns its `bulk_vec` and its
    /// `bulk_context`.
    pub(crate) fn lend(this: KBox<Self>, len: usize) -> (ferry_vec, *mut c_void) {
        let raw = KBox::into_raw(this);
        // SAFETY: The pointer is from a box that nobody else has.
        let this = unsafe { &mut *raw };
        this.bytes.clear();
        (describe(&mut this.entry, &mut this.bytes, len), raw.cast())
    }

    /// # Safety
    ///
    /// `context` must be from [`Self::lend`]. Ferry must have finished with the buffer, and have
    /// filled its first `len` bytes.
    pub(crate) unsafe fn take_back(context: *mut c_void, len: usize) -> KBox<Self> {
        // SAFETY: The caller hands back the box that `lend` gave up with a length of 0, and
        // guarantees that `len` bytes of its capacity are initialised.
        unsafe {
            let mut this = KBox::from_raw(context.cast::<Self>());
            this.bytes.inc_len(len);
            this
        }
    }
}

/// A call that completes later, with its memory. The members are those of `struct ferry_op`, and
/// the length of each vector is the size that Ferry uses.
pub struct Operation<T> {
    /// The inline part of a message, request or reply.
    pub data: KVec<u8>,
    /// The bulk data to send or write, or the buffer to read into.
    pub bulk: KVVec<u8>,
    /// For a request, the buffer for the reply's inline part. It comes back cut to the reply.
    pub reply: KVec<u8>,
    /// For a request, the buffer for the reply's bulk data. It comes back cut to the reply.
    pub reply_bulk: KVVec<u8>,
    /// Give up after this long. 0 is never.
    pub timeout_ms: u32,
    /// For the client's use.
    pub tag: T,
    is_request: bool,
    entries: [kvec; 2],
    raw: ferry_op,
}

// SAFETY: Only Ferry follows the pointers in `entries` and `raw`, while it owns the operation.
unsafe impl<T: Send> Send for Operation<T> {}

impl<T> Operation<T> {
    /// An operation with empty vectors. Any context that `flags` allow.
    pub fn new(tag: T, flags: Flags) -> Result<KBox<Self>> {
        let operation = Self {
            data: KVec::new(),
            bulk: KVVec::new(),
            reply: KVec::new(),
            reply_bulk: KVVec::new(),
            timeout_ms: 0,
            tag,
            is_request: false,
            entries: Default::default(),
            raw: ferry_op::default(),
        };
        Ok(KBox::new(operation, flags)?)
    }

    /// How the operation has completed.
    pub fn status(&self) -> Result {
        to_result(self.raw.status)
    }

    /// What became of the operation, once it has completed.
    pub fn outcome(&self) -> Outcome {
        Outcome::from_raw(self.raw.outcome)
    }

    /// Gives up the operation, for a call on `channel`.
    pub(crate) fn lend<H: Handler>(this: KBox<Self>, channel: &ChannelRef<H>) -> *mut ferry_op {
        let raw = KBox::into_raw(this);
        // SAFETY: The pointer is from a box that nobody else has.
        let this = unsafe { &mut *raw };
        let [bulk, reply_bulk] = &mut this.entries;
        let bulk_len = this.bulk.len();
        let reply_bulk_len = this.reply_bulk.len();
        this.raw = sized!(ferry_op {
            done: Some(Callbacks::<H>::done),
            context: ptr::from_ref(channel).cast_mut().cast(),
            data: this.data.as_ptr().cast(),
            len: saturated(this.data.len()),
            timeout_ms: this.timeout_ms,
            reply: this.reply.as_mut_ptr().cast(),
            reply_size: saturated(this.reply.len()),
            bulk_vec: describe(bulk, &mut this.bulk, bulk_len),
            reply_vec: describe(reply_bulk, &mut this.reply_bulk, reply_bulk_len),
        });
        // SAFETY: This only computes the address of a member of the box.
        unsafe { &raw mut (*raw).raw }
    }

    /// # Safety
    ///
    /// `raw` must be from [`Self::lend`], and Ferry must have refused it or finished with it.
    unsafe fn take_back(raw: *mut ferry_op) -> KBox<Self> {
        // SAFETY: The caller hands back the member of the box that `lend` gave up.
        unsafe { KBox::from_raw(container_of!(raw, Self, raw)) }
    }

    /// # Safety
    ///
    /// `raw` must be from [`Self::lend`], and be the argument of its `done` callback.
    pub(crate) unsafe fn complete(raw: *mut ferry_op) -> KBox<Self> {
        // SAFETY: Ferry has finished with an operation when it calls `done`.
        let mut this = unsafe { Self::take_back(raw) };
        let operation = &mut *this;
        if operation.is_request {
            operation.reply.truncate(operation.raw.reply_len as usize);
            operation
                .reply_bulk
                .truncate(operation.raw.reply_bulk_len as usize);
        }
        this
    }
}

/// Names an outstanding operation, for [`ChannelRef::cancel`]. Once the operation has completed, a
/// later one may get the same ID.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OperationId(usize);

/// An operation that Ferry did not take, and why.
pub struct Rejected<T> {
    /// After `EAGAIN`, [`Handler::writable`] is called.
    pub error: Error,
    /// The operation, unchanged.
    pub operation: KBox<Operation<T>>,
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

type Owned<H> = KBox<Operation<<H as Handler>::OperationTag>>;
type Submitted<H> = Result<OperationId, Rejected<<H as Handler>::OperationTag>>;

/// These calls are for any context. An operation that Ferry takes comes back in [`Handler::done`].
impl<H: Handler> ChannelRef<H> {
    /// `call` gets a valid handle, and an operation that is Ferry's until its `done` callback.
    fn submit(
        &self,
        mut operation: Owned<H>,
        is_request: bool,
        call: impl FnOnce(*mut ferry_channel, *mut ferry_op) -> c_int,
    ) -> Submitted<H> {
        operation.is_request = is_request;
        let op = Operation::lend(operation, self);
        match self.try_with_raw(|raw| call(raw, op)) {
            Ok(()) => Ok(OperationId(op.addr())),
            Err(error) => Err(Rejected {
                error,
                // SAFETY: Ferry has refused the operation.
                operation: unsafe { Operation::take_back(op) },
            }),
        }
    }

    /// Sends a message with bulk data.
    pub fn send_bulk(&self, operation: Owned<H>) -> Submitted<H> {
        // SAFETY: `submit` passes a valid handle and an operation that Ferry may keep.
        self.submit(operation, false, |raw, op| unsafe {
            bindings::ferry_send_sg(raw, op)
        })
    }

    /// Sends a request. The operation completes with the reply.
    pub fn request(&self, operation: Owned<H>) -> Submitted<H> {
        // SAFETY: `submit` passes a valid handle and an operation that Ferry may keep.
        self.submit(operation, true, |raw, op| unsafe {
            bindings::ferry_request(raw, op)
        })
    }

    /// Answers a request, with bulk data or with a completion.
    pub fn reply_bulk(&self, request: RequestId, operation: Owned<H>) -> Submitted<H> {
        // SAFETY: `submit` passes a valid handle and an operation that Ferry may keep.
        let call = |raw, op| unsafe { bindings::ferry_reply(raw, request.id, op) };
        self.submit(operation, false, call)
    }

    /// Fills `operation.bulk` from the peer's region `key`, starting at `offset`.
    pub fn read(&self, key: u64, offset: u64, operation: Owned<H>) -> Submitted<H> {
        // SAFETY: `submit` passes a valid handle and an operation that Ferry may keep.
        let call = |raw, op| unsafe { bindings::ferry_read(raw, key, offset, op) };
        self.submit(operation, false, call)
    }

    /// Writes `operation.bulk` to the peer's region `key`, starting at `offset`.
    pub fn write(&self, key: u64, offset: u64, operation: Owned<H>) -> Submitted<H> {
        // SAFETY: `submit` passes a valid handle and an operation that Ferry may keep.
        let call = |raw, op| unsafe { bindings::ferry_write(raw, key, offset, op) };
        self.submit(operation, false, call)
    }

    /// Makes an operation complete with `ECANCELED`. Fails with `ENOENT` if that is too late.
    pub fn cancel(&self, id: OperationId) -> Result {
        let op = ptr::without_provenance_mut(id.0);
        // SAFETY: The handle is valid, and Ferry only compares the operation's address.
        self.try_with_raw(|raw| unsafe { bindings::ferry_cancel(raw, op) })
    }
}
