// SPDX-License-Identifier: GPL-2.0

//! The functions that the C glue calls. Each converts its arguments, and calls the logic.

use super::{
    bindings::{self, ferry_sock_endpoint, iov_iter, seq_file, sock, socket, vm_area_struct},
    sock::to_raw,
    Address, Child, NetRef, OpenSocket, Sock,
};
use crate::{
    connection::{CallFlags, Segment},
    listing,
    namespace::Namespace,
    socket::{Kind, Socket},
    users::Users,
};
use core::{marker::PhantomData, net::SocketAddr, ptr, slice};
use kernel::{
    error::{from_result, to_result},
    iov::{IovIterDest, IovIterSource},
    mm::virt::VmaNew,
    prelude::*,
    seq_file::SeqFile,
    sync::{Arc, ArcBorrow},
    types::ForeignOwnable,
};

/// The registration of `IPPROTO_FERRY`, and the state of each namespace.
pub(crate) struct Protocol {
    _users: Arc<Users>,
}

impl Protocol {
    pub(crate) fn register(users: Arc<Users>) -> Result<Self> {
        // SAFETY: The module registers once. The result keeps `users` until it has unregistered.
        to_result(unsafe { bindings::ferry_glue_start(Arc::as_ptr(&users).cast_mut().cast()) })?;
        Ok(Self { _users: users })
    }
}

impl Drop for Protocol {
    fn drop(&mut self) {
        // SAFETY: `register` has succeeded. The module is being unloaded, so no socket is open.
        unsafe { bindings::ferry_glue_stop() }
    }
}

/// The socket that TCP would give a connection between these endpoints to, if it is one of ours.
pub(crate) fn find_listener(
    net: &NetRef,
    from: SocketAddr,
    to: SocketAddr,
    kind: Kind,
) -> Option<Arc<Socket>> {
    // SAFETY: `net` is alive. The helper returns null, or a state with a new reference.
    unsafe {
        let is_packet = kind == Kind::Packet;
        let state =
            bindings::ferry_glue_find_listener(net.0, &to_raw(from), &to_raw(to), is_packet);
        Arc::try_from_foreign(state)
    }
}

/// # Safety
///
/// `raw` must be from `Arc::<T>::into_foreign`, and its reference must outlive the result.
unsafe fn borrow<'a, T: 'static>(raw: *mut c_void) -> ArcBorrow<'a, T> {
    // SAFETY: The caller's guarantee is the one that `borrow` needs.
    unsafe { <Arc<T> as ForeignOwnable>::borrow(raw) }
}

fn status(result: Result) -> c_int {
    from_result(|| result.map(|()| 0))
}

/// `None` leaves the call to TCP. The kernel keeps the length of a call below `INT_MAX`.
fn count_or_tcp(result: Option<Result<usize>>) -> c_int {
    result.map_or(bindings::FERRY_SOCK_USE_TCP, |result| {
        from_result(|| result?.try_into().map_err(|_| EOVERFLOW))
    })
}

fn status_or_tcp(result: Option<Result>) -> c_int {
    result.map_or(bindings::FERRY_SOCK_USE_TCP, status)
}

/// Defines entry points, and checks their types against `glue.h`.
macro_rules! entry_points {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $ret:ty)? $body:block)*) => {$(
        /// # Safety
        ///
        /// Only the glue may call this. It passes the arguments of the operation that it serves.
        /// A `state` is from `ferry_sock_new` and a `netns` from `ferry_sock_netns_new`, and the
        /// glue holds their references until it gives them back.
        #[no_mangle]
        unsafe extern "C" fn $name($($arg: $type),*) $(-> $ret)? $body

        const _: [unsafe extern "C" fn($($type),*) $(-> $ret)?; 2] = [$name, bindings::$name];
    )*};
}

/// Defines the entry points whose first argument is a socket's state, and whose second may be the
/// socket itself. Their bodies see both as safe values.
macro_rules! socket_entry_points {
    ($(fn $name:ident($state:ident $(, $sock:ident)?; $($arg:ident: $type:ty),*) -> $ret:ty
        $body:block)*) => {
        entry_points! {$(
            fn $name($state: *mut c_void $(, $sock: *mut socket)? $(, $arg: $type)*) -> $ret {
                // SAFETY: The glue passes the state of a socket that is open during the call.
                let $state = unsafe { borrow::<Socket>($state) };
                // INVARIANT: The glue passes the socket of the system call that is running.
                $(let $sock = OpenSocket($sock, PhantomData);)?
                $body
            }
        )*}
    };
}

entry_points! {
    fn ferry_sock_netns_new(users: *mut c_void) -> *mut c_void {
        // SAFETY: This is the pointer from `Protocol::register`, which keeps the `Arc`.
        let users = unsafe { ArcBorrow::<Users>::from_raw(users.cast()) };
        Namespace::new(users.into()).map_or(ptr::null_mut(), Arc::into_foreign)
    }

    fn ferry_sock_netns_tick(netns: *mut c_void) -> bool {
        // SAFETY: The glue stops the ticks before it frees the namespace's state.
        unsafe { borrow::<Namespace>(netns) }.tick()
    }

    fn ferry_sock_netns_free(netns: *mut c_void) {
        // SAFETY: The glue gives its reference back.
        unsafe { Arc::<Namespace>::from_foreign(netns) }.stop();
    }

    fn ferry_sock_netns_next_id(netns: *mut c_void, from: u64) -> u64 {
        // SAFETY: The glue removes the files before it frees the namespace's state.
        let namespace = unsafe { borrow::<Namespace>(netns) };
        namespace.socket_from(from).map_or(0, |socket| socket.id)
    }

    fn ferry_sock_netns_show(netns: *mut c_void, id: u64, file: *mut seq_file) {
        // SAFETY: The glue removes the files before it frees the namespace's state, and calls this
        // from the `show` of `file`.
        let (namespace, file) = unsafe { (borrow::<Namespace>(netns), SeqFile::from_raw(file)) };
        listing::show(&namespace, id, file);
    }

    fn ferry_sock_netns_show_counters(netns: *mut c_void, file: *mut seq_file) {
        // SAFETY: The glue removes the files before it frees the namespace's state, and calls this
        // from the `show` of `file`.
        let (namespace, file) = unsafe { (borrow::<Namespace>(netns), SeqFile::from_raw(file)) };
        listing::show_counters(&namespace, file);
    }

    fn ferry_sock_new(netns: *mut c_void, sk: *mut sock, is_packet: bool) -> *mut c_void {
        // SAFETY: `sk` is an open TCP socket, which keeps its namespace and the module.
        let (namespace, sock) = unsafe { (borrow::<Namespace>(netns), Sock::new(sk)) };
        let kind = if is_packet { Kind::Packet } else { Kind::Stream };
        Socket::new(namespace.into(), sock, kind).map_or(ptr::null_mut(), Arc::into_foreign)
    }

    fn ferry_sock_hold(state: *mut c_void) {
        // SAFETY: The glue holds the lock that keeps the state in its socket.
        Arc::from(unsafe { borrow::<Socket>(state) }).into_foreign();
    }

    fn ferry_sock_release(state: *mut c_void, sock: *mut socket) {
        // INVARIANT: The glue releases TCP's socket only after this call.
        let open = (!sock.is_null()).then_some(OpenSocket(sock, PhantomData));
        // SAFETY: The glue gives its reference back.
        unsafe { Arc::<Socket>::from_foreign(state) }.release(open);
    }

    fn ferry_sock_segment_hold(segment: *mut c_void) {
        // SAFETY: The mapping that is being copied has a reference from `ferry_sock_mmap`.
        Arc::from(unsafe { borrow::<Segment>(segment) }).into_foreign();
    }

    fn ferry_sock_segment_put(segment: *mut c_void) {
        // SAFETY: The mapping gives its reference back.
        drop(unsafe { Arc::<Segment>::from_foreign(segment) });
    }
}

socket_entry_points! {
    fn ferry_sock_check_bind(socket;) -> c_int {
        status(socket.check_bind())
    }

    fn ferry_sock_connect(socket, open; raw: *mut c_void, len: c_int, may_block: bool) -> c_int {
        // INVARIANT: The kernel has copied `len` bytes of the address for this call.
        let address = Address { raw, len, call: PhantomData };
        status(socket.connect(open, address, may_block))
    }

    fn ferry_sock_listen(socket, open; backlog: c_int) -> c_int {
        status(socket.listen(open, backlog))
    }

    fn ferry_sock_accept(socket, open; child: *mut socket, may_block: bool) -> c_int {
        // INVARIANT: `accept()` passes a new socket, with the listener's operations.
        let child = Child { listener: open, child, is_empty: true };
        status(socket.accept(open, child, may_block))
    }

    fn ferry_sock_shutdown(socket, open; how: c_int) -> c_int {
        status(socket.shutdown(open, how))
    }

    fn ferry_sock_name(socket; peer: c_int, out: *mut ferry_sock_endpoint) -> c_int {
        // `accept()` passes 2, and wants the peer's address even if the connection has ended.
        let name = socket.connection().map(|connection| match peer {
            0 => Ok(connection.local),
            1 => connection.peer_name(),
            _ => Ok(connection.peer),
        });
        // SAFETY: The glue passes a local for the result.
        status_or_tcp(name.map(|name| name.map(|name| unsafe { out.write(to_raw(name)) })))
    }

    fn ferry_sock_poll(socket, open;) -> u32 {
        socket.poll(open)
    }

    fn ferry_sock_send(socket, open; data: *mut iov_iter, flags: u32) -> c_int {
        // SAFETY: This is the iterator of a `sendmsg`, which is a source and is ours for the call.
        let data = unsafe { IovIterSource::from_raw(data) };
        count_or_tcp(socket.send(open, data, CallFlags(flags)))
    }

    fn ferry_sock_recv(socket, open; data: *mut iov_iter, flags: u32, is_cut: *mut bool) -> c_int {
        // SAFETY: This is the iterator of a `recvmsg`, which is a destination and is ours for the
        // call. The glue passes a local for `is_cut`.
        let (data, is_cut) = unsafe { (IovIterDest::from_raw(data), &mut *is_cut) };
        count_or_tcp(socket.recv(open, data, CallFlags(flags), is_cut))
    }

    fn ferry_sock_ioctl(socket, open; command: u32, argument: c_ulong) -> c_int {
        status_or_tcp(socket.ioctl(open, command, UserPtr::from_addr(argument)))
    }

    fn ferry_sock_set_option(socket, open; name: c_int, value: *const u8, len: usize) -> c_int {
        // SAFETY: The glue passes a local array, of which it has filled `len` bytes.
        let value = unsafe { slice::from_raw_parts(value, len) };
        status(socket.set_option(open, name as u32, value))
    }

    fn ferry_sock_get_option(socket; name: c_int, value: *mut u8, size: usize) -> c_int {
        // SAFETY: The glue passes a local array of `size` zeros.
        let value = unsafe { slice::from_raw_parts_mut(value, size) };
        count_or_tcp(Some(socket.get_option(name as u32, value)))
    }

    fn ferry_sock_tcp_state(socket;) -> c_int {
        count_or_tcp(socket.connection().map(|connection| Ok(connection.tcp_state() as usize)))
    }

    fn ferry_sock_unread(socket;) -> c_int {
        count_or_tcp(socket.connection().map(|connection| Ok(connection.unread())))
    }

    fn ferry_sock_mmap(socket; vma: *mut vm_area_struct, offset: u64, out: *mut *mut c_void)
        -> c_int
    {
        // SAFETY: This is the area of an `mmap` operation, which is being set up.
        let segment = socket.mmap(unsafe { VmaNew::from_raw(vma) }, offset);
        // SAFETY: The glue passes the area's private pointer, which takes the reference.
        let store = |segment: Arc<Segment>| unsafe { out.write(segment.into_foreign()) };
        status_or_tcp(segment.map(|segment| segment.map(store)))
    }
}
