// SPDX-License-Identifier: GPL-2.0

//! A client, and the gate that makes its objects safe to outlive it.

use crate::{
    bindings::{self, ferry_client, ferry_dest, sized},
    Dest,
};
use core::{marker::PhantomData, ptr};
use kernel::{
    error::from_err_ptr,
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        rcu, Arc, Completion, Mutex,
    },
    task::might_sleep,
};

/// A borrowed network namespace.
///
/// # Invariants
///
/// The pointer is null for the initial namespace, or else has a reference during `'a`.
#[derive(Clone, Copy)]
pub struct Net<'a>(pub(crate) *mut bindings::net, PhantomData<&'a ()>);

impl Net<'_> {
    /// The initial namespace.
    pub const INITIAL: Net<'static> = Net(ptr::null_mut(), PhantomData);

    /// Calls `f` with the current task's namespace, which in a module's `init` is that of `insmod`.
    /// A task that is exiting has none, and gets the initial one.
    pub fn with_current<R>(f: impl FnOnce(Net<'_>) -> R) -> R {
        // SAFETY: Only the task itself changes its `nsproxy`, which holds the namespace. It does
        // that in system calls and on exit, and so not during `f`.
        let proxy = unsafe { (*current!().as_ptr()).nsproxy.as_ref() };
        f(proxy.map_or(Net::INITIAL, |proxy| Net(proxy.net_ns, PhantomData)))
    }

    /// # Safety
    ///
    /// The caller must hold a reference to `net` for as long as the result is used.
    pub unsafe fn from_raw(net: *mut bindings::net) -> Self {
        Self(net, PhantomData)
    }
}

/// How a client would like its sessions' queues to wait for completions.
#[derive(Clone, Copy, Default)]
#[repr(u32)]
pub enum PollMode {
    /// Poll while the gaps between completions are short.
    #[default]
    Adaptive = bindings::FERRY_POLL_ADAPTIVE,
    /// Never poll.
    Interrupt = bindings::FERRY_POLL_INTERRUPT,
    /// Poll whenever the CPU is otherwise idle.
    Busy = bindings::FERRY_POLL_BUSY,
}

/// A peer, and the class in which to reach it. The members are those of `ferry_connect_attr`.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The peer's GID, IP address or name.
    pub dest: Dest<'a>,
    /// The local GID or IP address to connect from; `None` lets the route decide.
    pub source: Option<Dest<'a>>,
    /// The peer's port number; 0 for the module's `port` setting.
    pub port: u16,
    /// The partition; 0 lets Ferry choose.
    pub pkey: u16,
    /// The traffic class on InfiniBand, the ToS elsewhere.
    pub traffic_class: u8,
}

impl<'a> From<Dest<'a>> for Target<'a> {
    fn from(dest: Dest<'a>) -> Self {
        Self {
            dest,
            source: None,
            port: 0,
            pkey: 0,
            traffic_class: 0,
        }
    }
}

impl Target<'_> {
    /// Calls `f` with the destination and the source, which is null if there is none.
    pub(crate) fn with_raw<R>(&self, f: impl FnOnce(&ferry_dest, *const ferry_dest) -> R) -> R {
        let source = self.source.map(Dest::to_raw);
        let source = source.as_ref().map_or(ptr::null(), ptr::from_ref);
        f(&self.dest.to_raw(), source)
    }
}

/// The context of a listener's or a watch's callback.
pub(crate) type CallbackContext = Arc<dyn Send + Sync>;

/// Lets calls on a client's channels, listeners and watches through until the client is dropped.
///
/// Unregistering frees all of those, but their Rust owners may live on. Borrowing from the client
/// would prevent that, but then no module could keep a client and its channels in one structure.
#[pin_data]
pub(crate) struct Gate {
    /// Read under RCU, so that the calls on the data path write to nothing that CPUs share.
    is_open: Atomic<bool>,
    /// The sleeping calls in progress, and one more until the gate has closed.
    sleepers: Atomic<usize>,
    #[pin]
    is_empty: Completion,
    /// The contexts that Ferry may still call back with.
    #[pin]
    contexts: Mutex<KVec<CallbackContext>>,
}

impl Gate {
    /// Makes a call that does not sleep, unless the gate has closed.
    #[inline]
    pub(crate) fn call<R>(&self, f: impl FnOnce() -> R) -> Option<R> {
        let _rcu = rcu::read_lock();
        self.is_open.load(Relaxed).then(f)
    }

    /// Makes a call that may sleep, unless the gate has closed.
    pub(crate) fn call_sleeping<R>(&self, f: impl FnOnce() -> R) -> Option<R> {
        might_sleep();
        self.call(|| self.sleepers.add(1, Relaxed))?;
        let result = f();
        self.leave();
        Some(result)
    }

    fn leave(&self) {
        if self.sleepers.fetch_sub(1, Full) == 1 {
            self.is_empty.complete_all();
        }
    }

    /// On return no call is in progress, and none will start.
    fn close(&self) {
        self.is_open.store(false, Relaxed);
        rcu::synchronize_rcu();
        self.leave();
        self.is_empty.wait_for_completion();
    }

    fn forget(&self, context: &CallbackContext) {
        // The caller has a reference, so no destructor runs under the lock.
        self.contexts
            .lock()
            .retain(|kept| !Arc::ptr_eq(kept, context));
    }
}

/// A listener or watch of a client, which is ended when this value is dropped.
///
/// # Invariants
///
/// While `gate` is open, `raw` is valid for one call of `end`. Once `end` has returned, no callback
/// starts with `context`. Until then, or until the client is unregistered, `gate` keeps `context`.
pub(crate) struct Registration {
    gate: Arc<Gate>,
    context: CallbackContext,
    raw: *mut c_void,
    end: unsafe fn(*mut c_void),
}

// SAFETY: Any thread may end a listener or a watch.
unsafe impl Send for Registration {}
// SAFETY: No method takes `&self`.
unsafe impl Sync for Registration {}

impl Registration {
    /// # Safety
    ///
    /// `start` must return an error pointer, or a listener or watch of `client` that `end` ends.
    pub(crate) unsafe fn new(
        client: &Client,
        context: CallbackContext,
        start: impl FnOnce() -> *mut c_void,
        end: unsafe fn(*mut c_void),
    ) -> Result<Self> {
        let gate = client.gate.clone();
        gate.contexts.lock().push(context.clone(), GFP_KERNEL)?;
        let raw = from_err_ptr(start()).inspect_err(|_| gate.forget(&context))?;
        // INVARIANT: The caller guarantees what `raw` is, and the gate has the context.
        Ok(Self {
            gate,
            context,
            raw,
            end,
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: The gate is open, so `raw` is valid for this one call by the type invariant.
        let ended = self.gate.call_sleeping(|| unsafe { (self.end)(self.raw) });
        if ended.is_some() {
            self.gate.forget(&self.context);
        }
    }
}

/// A user of the message service, on the default node of a namespace, which it keeps alive.
///
/// Dropping the client ends its listeners, channels and watches, and waits for their callbacks, so
/// a callback must not drop it. Ferry drops handlers and closures in callbacks, so those must not
/// have its last reference either. Calls on channels that outlive the client fail with `EPIPE`.
///
/// # Invariants
///
/// `raw` is registered, and `gate` is open.
pub struct Client {
    pub(crate) raw: *mut ferry_client,
    pub(crate) gate: Arc<Gate>,
}

// SAFETY: The header ties no call on a client to a thread.
unsafe impl Send for Client {}
// SAFETY: Ferry locks what concurrent calls on a client share.
unsafe impl Sync for Client {}

impl Client {
    /// Registers a client. The admin sees its `name`.
    pub fn new(name: &CStr, net: Net<'_>, poll_hint: PollMode) -> Result<Self> {
        let gate = pin_init!(Gate {
            is_open: Atomic::new(true),
            sleepers: Atomic::new(1),
            is_empty <- Completion::new(),
            contexts <- new_mutex!(KVec::new()),
        });
        let gate = Arc::pin_init(gate, GFP_KERNEL)?;
        let attr = sized!(ferry_client_attr {
            name: name.as_char_ptr(),
            net: net.0,
            poll_hint: poll_hint as u32,
        });
        // SAFETY: The name and the namespace are borrowed for the call, which copies the one and
        // takes a reference to the other.
        let raw = from_err_ptr(unsafe { bindings::ferry_client_register(&attr) })?;
        Ok(Self { raw, gate })
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.gate.close();
        // SAFETY: The client is registered by the type invariant. The closed gate keeps everyone
        // from the objects that this call frees.
        unsafe { bindings::ferry_client_unregister(self.raw) };
        let _contexts = core::mem::take(&mut *self.gate.contexts.lock());
    }
}
