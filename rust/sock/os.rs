// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of the C glue. All of the module's `unsafe` is in here.

mod bindings;
mod entry;
mod lock;
mod sock;
mod system;

pub(crate) use self::{
    bindings::constants,
    entry::{find_listener, Protocol},
    lock::{new_bh_lock, BhGuard, BhLock},
    sock::{Address, Child, OpenSocket, Route, Sock, Timeout, Wake},
    system::{
        append_from, limited_user, parameters, try_copy_from, wait_killable, wake_killable, Cgroup,
        EventFd, ModuleRef, NetRef,
    },
};
