// SPDX-License-Identifier: GPL-2.0

//! The path service: queries, their answers, and watches on them.

use crate::{
    bindings::{
        self, ferry_path, ferry_path_query, ferry_watch, read_member, sa_path_rec_ib, sized,
        write_member,
    },
    client::CallbackContext,
    watch::hold,
    Dest, Gid, Net,
};
use kernel::{
    error::{from_err_ptr, to_result},
    prelude::*,
    sync::Arc,
};

/// The kind of fabric that a path is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// InfiniBand.
    InfiniBand,
    /// RDMA over Converged Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
}

/// An answer of the path service, as in `struct ferry_path`. Numbers are in host order.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Path {
    /// The kind of fabric.
    pub transport: Transport,
    /// The source GID, or the source IP address as a GID.
    pub sgid: Gid,
    /// The destination GID, or the destination IP address as a GID.
    pub dgid: Gid,
    /// The source LID on InfiniBand, and 0 elsewhere.
    pub slid: u16,
    /// The destination LID on InfiniBand, and 0 elsewhere.
    pub dlid: u16,
    /// The partition.
    pub pkey: u16,
    /// The service level.
    pub sl: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// An `enum ib_mtu`.
    pub mtu: u8,
    /// An `enum ib_rate`.
    pub rate: u8,
    /// The packet lifetime, as an exponent.
    pub packet_life_time: u8,
    /// The source port's number on its device.
    pub port: u32,
    /// The network interface on RoCE and iWARP, and 0 elsewhere.
    pub ifindex: i32,
    /// The answer came from the cache.
    pub is_cached: bool,
    /// The path has expired or predates an SM change, and has not been refreshed yet.
    pub is_stale: bool,
}

impl Path {
    /// `raw` is a path that Ferry has filled in.
    fn from_raw(raw: &ferry_path) -> Self {
        let record = &raw.rec;
        let transport = match raw.wire.into() {
            bindings::FERRY_WIRE_INFINIBAND => Transport::InfiniBand,
            bindings::FERRY_WIRE_ROCE => Transport::Roce,
            _ => Transport::Iwarp,
        };
        // SAFETY: A GID is 16 bytes in any of its forms.
        let (sgid, dgid) = unsafe { (read_member(&record.sgid), read_member(&record.dgid)) };
        // SAFETY: The record of an InfiniBand path has the `ib` member of its union.
        let read_lids = || unsafe { read_member::<sa_path_rec_ib, _>(&record.__bindgen_anon_1) };
        let lids = (transport == Transport::InfiniBand).then(read_lids);
        Self {
            transport,
            sgid,
            dgid,
            slid: lids.as_ref().map_or(0, |lids| u16::from_be(lids.slid)),
            dlid: lids.as_ref().map_or(0, |lids| u16::from_be(lids.dlid)),
            pkey: u16::from_be(record.pkey),
            sl: record.sl,
            traffic_class: record.traffic_class,
            mtu: record.mtu,
            rate: record.rate,
            packet_life_time: record.packet_life_time,
            port: raw.port,
            ifindex: raw.ifindex,
            is_cached: u32::from(raw.source) == bindings::FERRY_SOURCE_CACHE,
            is_stale: u32::from(raw.flags) & bindings::FERRY_PATH_STALE != 0,
        }
    }

    /// # Safety
    ///
    /// The arguments must be those of a `ferry_path_fn` that is running.
    unsafe fn from_callback(status: c_int, raw: *const ferry_path) -> Result<Self> {
        to_result(status)?;
        // SAFETY: With a status of 0, Ferry passes a path that is valid during the callback.
        Ok(Self::from_raw(unsafe { &*raw }))
    }
}

/// A question to the path service, as in `struct ferry_path_query`. Zero lets Ferry choose.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    /// The destination.
    pub dest: Dest<'a>,
    /// The network namespace.
    pub net: Net<'a>,
    /// The source GID, or the source IP address as a GID.
    pub sgid: Gid,
    /// The partition.
    pub pkey: u16,
    /// For the SA's QoS policy.
    pub service_id: u64,
    /// For the SA's QoS policy.
    pub qos_class: u16,
    /// For the SA's QoS policy.
    pub traffic_class: u8,
    /// The path must also work from the destination back to the source.
    pub is_reversible: bool,
}

impl<'a> Query<'a> {
    /// A query that leaves all else to Ferry.
    pub fn new(dest: Dest<'a>, net: Net<'a>) -> Self {
        Self {
            dest,
            net,
            sgid: Gid::default(),
            pkey: 0,
            service_id: 0,
            qos_class: 0,
            traffic_class: 0,
            is_reversible: false,
        }
    }

    /// The result points to the name and the namespace that `self` borrows.
    fn to_raw(self) -> ferry_path_query {
        let mut sgid = bindings::ib_gid::default();
        // SAFETY: A GID's union has a member of 16 bytes.
        unsafe { write_member(&mut sgid, self.sgid) };
        sized!(ferry_path_query {
            dest: self.dest.to_raw(),
            net: self.net.0,
            flags: u32::from(self.is_reversible) * bindings::FERRY_QUERY_REVERSIBLE,
            sgid,
            service_id: self.service_id,
            pkey: self.pkey,
            qos_class: self.qos_class,
            traffic_class: self.traffic_class,
        })
    }

    /// Looks in the cache only, and fails with `EAGAIN` if the answer is not there. Any context.
    pub fn lookup(&self) -> Result<Path> {
        let mut path = sized!(ferry_path {});
        // SAFETY: The query's pointers are borrowed, and `path` has the size that it states.
        to_result(unsafe { bindings::ferry_path_lookup(&self.to_raw(), &mut path) })?;
        Ok(Path::from_raw(&path))
    }

    /// Finds the path, and waits at most `timeout_ms` for it; 0 is 10 seconds.
    pub fn resolve(&self, timeout_ms: u32) -> Result<Path> {
        let mut path = sized!(ferry_path {});
        // SAFETY: The query's pointers are borrowed, and `path` has the size that it states.
        let status =
            unsafe { bindings::ferry_path_resolve_sync(&self.to_raw(), timeout_ms, &mut path) };
        to_result(status).map(|()| Path::from_raw(&path))
    }

    /// Finds the path in the background, and calls `done` unless the result is dropped first.
    pub fn resolve_then<F>(&self, timeout_ms: u32, done: F) -> Result<PendingQuery>
    where
        F: FnOnce(Result<Path>) + Send + 'static,
    {
        let context = KBox::into_raw(KBox::new(done, GFP_KERNEL)?).cast();
        let mut id = 0;
        // SAFETY: The call copies the query. The context is the box that `resolved` consumes.
        let status = unsafe {
            let (query, gfp) = (self.to_raw(), bindings::GFP_KERNEL);
            bindings::ferry_path_resolve(
                &query,
                timeout_ms,
                gfp,
                Some(resolved::<F>),
                context,
                &mut id,
            )
        };
        // SAFETY: After a failure there is no callback, so the box is still ours.
        to_result(status).inspect_err(|_| unsafe { discard::<F>(context) })?;
        // INVARIANT: The callback or `discard` consumes the box.
        Ok(PendingQuery {
            id,
            context,
            discard: discard::<F>,
        })
    }

    /// Calls `changed` with the first answer, and whenever the path changes, fails or comes back.
    pub fn watch<F>(&self, changed: F) -> Result<PathWatch>
    where
        F: Fn(Result<Path>) + Send + Sync + 'static,
    {
        let callback = Arc::new(changed, GFP_KERNEL)?;
        let context = Arc::as_ptr(&callback).cast_mut().cast();
        // SAFETY: The call copies the query. The result keeps the context until it has unwatched.
        let raw =
            unsafe { bindings::ferry_path_watch(&self.to_raw(), Some(path_changed::<F>), context) };
        Ok(PathWatch {
            raw: from_err_ptr(raw)?,
            _callback: callback,
        })
    }
}

/// # Safety
///
/// Only Ferry may call this, once, for a query whose context is an `F` from `KBox::into_raw`.
unsafe extern "C" fn resolved<F: FnOnce(Result<Path>)>(
    status: c_int,
    path: *const ferry_path,
    context: *mut c_void,
) {
    // SAFETY: This is the query's one callback, so it owns the box.
    let (done, answer) = unsafe {
        (
            KBox::from_raw(context.cast::<F>()),
            Path::from_callback(status, path),
        )
    };
    KBox::into_inner(done)(answer);
}

/// # Safety
///
/// `context` must be an `F` from `KBox::into_raw`, whose callback will never run.
unsafe fn discard<F>(context: *mut c_void) {
    // SAFETY: The caller owns the box, since the callback does not.
    drop(unsafe { KBox::from_raw(context.cast::<F>()) });
}

/// A query in the background. Dropping this cancels the query, or waits for its callback.
///
/// # Invariants
///
/// `context` is valid for `discard` if the callback of the query `id` is prevented.
pub struct PendingQuery {
    id: u64,
    context: *mut c_void,
    discard: unsafe fn(*mut c_void),
}

// SAFETY: Any thread may cancel a query, and the callback in `context` is `Send`.
unsafe impl Send for PendingQuery {}
// SAFETY: No method takes `&self`.
unsafe impl Sync for PendingQuery {}

impl Drop for PendingQuery {
    fn drop(&mut self) {
        // SAFETY: Any ID may be cancelled. If that prevents the callback, the type invariant makes
        // the context ours.
        unsafe {
            if bindings::ferry_path_cancel(self.id) {
                (self.discard)(self.context);
            }
        }
    }
}

/// # Safety
///
/// Only Ferry may call this, for a watch whose context is an `F` in an `Arc`.
unsafe extern "C" fn path_changed<F: Fn(Result<Path>)>(
    status: c_int,
    path: *const ferry_path,
    context: *mut c_void,
) {
    // SAFETY: The `PathWatch` keeps the context while callbacks can start.
    let (callback, answer) = unsafe { (hold::<F>(context), Path::from_callback(status, path)) };
    callback(answer);
}

/// A watch on a path. Dropping the watch ends it, and waits for its callback.
pub struct PathWatch {
    raw: *mut ferry_watch,
    _callback: CallbackContext,
}

// SAFETY: Any thread may end a watch.
unsafe impl Send for PathWatch {}
// SAFETY: No method takes `&self`.
unsafe impl Sync for PathWatch {}

impl Drop for PathWatch {
    fn drop(&mut self) {
        // SAFETY: The watch is from `ferry_path_watch()`, and only this drop ends it.
        unsafe { bindings::ferry_path_unwatch(self.raw) };
    }
}
