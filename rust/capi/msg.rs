// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` for nodes, clients and listeners, and `ferry_connect()`.
//!
//! A handle is the address of an object in an `Arc`. A node or client handle owns a reference. A
//! listener, watch or channel handle does not: its node or client holds a reference for as long as
//! the header says that the handle is valid.
//!
//! In the `# Safety` sections, *valid attributes* are null, or a structure with as many bytes as
//! its `size`. Each pointer in the structure is null or points to what the header describes, and
//! the caller holds a reference to any namespace that it names.

mod callbacks;
mod channel;
mod memory;
mod service_watch;
mod watch;

use self::callbacks::ClientOps;
use super::{
    args::{read_grown, read_sized},
    check_signatures, dest, handle, services,
};
use crate::{
    bindings,
    msg::{
        ChannelConfig, Client, Listener, Name, Node, NodeChoice, NodeConfig, PeerTarget, PollMode,
    },
    os::{cpu, foreign::Foreign, net::Net, task::NoIo},
    path::Dest,
    proto::msg as proto,
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

/// The default of `ferry_connect_attr.timeout_ms`.
const CONNECT_TIMEOUT_MS: u32 = 30_000;
/// The flags that both `ferry_listen()` and `ferry_connect()` take.
const COMMON_FLAGS: u32 = bindings::FERRY_CHANNEL_RESERVE
    | bindings::FERRY_CHANNEL_ATOMIC
    | bindings::FERRY_CHANNEL_ELASTIC
    | bindings::FERRY_CHANNEL_PIPELINE;

static_assert!(proto::SERVICE_MAX == bindings::FERRY_SERVICE_MAX as usize);
static_assert!(proto::INLINE_MAX == bindings::FERRY_INLINE_MAX as usize);
static_assert!(proto::CONNECT_DATA_MAX == bindings::FERRY_CONNECT_DATA_MAX as usize);
static_assert!(proto::BULK_MAX == bindings::FERRY_BULK_MAX);
static_assert!(proto::WINDOW_MIN == bindings::FERRY_WINDOW_MIN);
static_assert!(proto::WINDOW_MAX == bindings::FERRY_WINDOW_MAX);
static_assert!(proto::DEPTH_MAX == bindings::FERRY_DEPTH_MAX);
static_assert!(proto::REGIONS_MAX == bindings::FERRY_REGIONS_MAX as usize);
static_assert!(proto::CHANNELS_MAX == bindings::FERRY_CHANNELS_MAX as usize);

/// Takes a new reference to a handle's object.
///
/// # Safety
///
/// `handle` must be the handle of a `T`, and stay valid during the call.
unsafe fn arc_from_handle<T, H>(handle: *mut H) -> Arc<T> {
    // SAFETY: A valid handle points to a `T` in an `Arc`, to which the handle, a node or a client
    // holds a reference.
    unsafe { ArcBorrow::<T>::from_raw(handle.cast()) }.into()
}

/// # Safety
///
/// `text` must be null or a C string.
unsafe fn read_name(text: *const c_char) -> Result<Name> {
    if text.is_null() {
        return Err(EINVAL);
    }
    // SAFETY: `text` is not null, so the caller guarantees a C string. `Name` copies the bytes.
    Name::new(unsafe { CStr::from_char_ptr(text) }.to_bytes()).ok_or(EINVAL)
}

fn port_number(port: u32) -> Result<u16> {
    port.try_into().map_err(|_| EINVAL)
}

/// Converts an `enum ferry_poll_mode`, and checks the reserved member that follows it.
fn poll_mode(mode: u32, reserved: u32) -> Result<Option<PollMode>> {
    match (mode, reserved) {
        (bindings::FERRY_POLL_DEFAULT, 0) => Ok(None),
        (bindings::FERRY_POLL_INTERRUPT, 0) => Ok(Some(PollMode::Interrupt)),
        (bindings::FERRY_POLL_BUSY, 0) => Ok(Some(PollMode::Busy)),
        (bindings::FERRY_POLL_ADAPTIVE, 0) => Ok(Some(PollMode::Adaptive)),
        _ => Err(EINVAL),
    }
}

fn or_default(value: u32, default: u32) -> u32 {
    match value {
        0 => default,
        _ => value,
    }
}

fn channel_config(
    service: Name,
    window: u32,
    depth: u32,
    flags: u64,
    ops: &bindings::ferry_channel_ops,
) -> Result<ChannelConfig> {
    let has = |flag: u32| flags & u64::from(flag) != 0;
    if flags & !u64::from(COMMON_FLAGS) != 0 {
        return Err(EINVAL);
    }
    Ok(ChannelConfig {
        service,
        window: or_default(window, bindings::FERRY_WINDOW_DEFAULT),
        depth: or_default(depth, bindings::FERRY_DEPTH_DEFAULT),
        reserve: has(bindings::FERRY_CHANNEL_RESERVE),
        reports_delivery: ops.sent.is_some(),
        takes_bulk: ops.get_buffer.is_some(),
        atomic: has(bindings::FERRY_CHANNEL_ATOMIC),
        elastic: has(bindings::FERRY_CHANNEL_ELASTIC),
        pipeline: has(bindings::FERRY_CHANNEL_PIPELINE),
        cpu: None,
    })
}

/// # Safety
///
/// `attr` must be valid attributes, with `num_addrs` destinations at `addrs`. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_node_create(
    attr: *const bindings::ferry_node_attr,
) -> *mut bindings::ferry_node {
    handle(|| {
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_sized(attr) }?;
        if attr.addrs.is_null() || !(1..=bindings::FERRY_NODE_ADDRS_MAX).contains(&attr.num_addrs) {
            return Err(EINVAL);
        }
        let mut addrs = KVec::new();
        for index in 0..attr.num_addrs as usize {
            // SAFETY: The caller passes `num_addrs` destinations, and holds any namespace it names.
            match unsafe { dest::read(attr.addrs.add(index), attr.net) }? {
                Dest::Name(_) => return Err(EINVAL),
                addr => addrs.push(addr, GFP_KERNEL)?,
            }
        }
        let config = NodeConfig {
            // SAFETY: In valid attributes, the name is null or a C string.
            name: Some(unsafe { read_name(attr.name) }?),
            // SAFETY: The caller holds the namespace, if it names one.
            net: unsafe { Net::from_raw(attr.net) },
            addrs,
            port: port_number(attr.port)?,
            poll_mode: poll_mode(attr.poll_mode, attr.reserved)?,
        };
        // SAFETY: The caller links to this symbol, and so depends on this module.
        let node = unsafe { services() }.msg.create_node(config)?;
        Ok(Arc::into_raw(node))
    })
}

/// # Safety
///
/// `node` must be a handle from `ferry_node_create()`, and must not be used again. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_node_destroy(node: *mut bindings::ferry_node) {
    // SAFETY: The handle is from `Arc::into_raw` for a `Node`, and the caller gives it up.
    let node = unsafe { Arc::<Node>::from_raw(node.cast()) };
    // SAFETY: The caller links to this symbol, and so depends on this module.
    unsafe { services() }.msg.destroy_node(&node);
}

/// # Safety
///
/// `attr` must be valid attributes, whose `node` is null or a valid handle. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_client_register(
    attr: *const bindings::ferry_client_attr,
) -> *mut bindings::ferry_client {
    handle(|| {
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_sized(attr) }?;
        let node = if attr.node.is_null() {
            // SAFETY: The caller holds the namespace, if it names one.
            NodeChoice::DefaultOf(unsafe { Net::from_raw(attr.net) })
        } else {
            // SAFETY: The member is not null, so the caller guarantees a valid handle of a `Node`.
            NodeChoice::Node(unsafe { arc_from_handle(attr.node) })
        };
        // SAFETY: In valid attributes, the name is null or a C string.
        let name = unsafe { read_name(attr.name) }?;
        let hint = poll_mode(attr.poll_hint, attr.reserved)?.unwrap_or_default();
        // SAFETY: The caller links to this symbol, and so depends on this module.
        let client = unsafe { services() }.msg.register(name, node, hint)?;
        Ok(Arc::into_raw(client))
    })
}

/// # Safety
///
/// `client` must be a handle from `ferry_client_register()`, and must not be used again. Process
/// context.
#[no_mangle]
unsafe extern "C" fn ferry_client_unregister(client: *mut bindings::ferry_client) {
    // SAFETY: The handle is from `Arc::into_raw` for a `Client`, and the caller gives it up.
    let client = unsafe { Arc::<Client>::from_raw(client.cast()) };
    // SAFETY: The caller links to this symbol, and so depends on this module.
    unsafe { services() }.msg.unregister(&client);
}

/// # Safety
///
/// `client` must be a valid handle, and `attr` valid attributes. The callbacks must stay callable
/// until the service is withdrawn and its last channel is closed. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_listen(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_listen_attr,
) -> *mut bindings::ferry_listener {
    handle(|| {
        // SAFETY: The caller passes a valid handle of a `Client`.
        let client = unsafe { arc_from_handle::<Client, _>(client) };
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_sized(attr) }?;
        // SAFETY: In valid attributes, the table is null or a sized structure. The caller keeps the
        // callbacks callable for as long as the listener or one of its channels can call them.
        let handler = unsafe { ClientOps::new(attr.ops, attr.context, attr.accept) }?;
        // SAFETY: In valid attributes, the name is null or a C string.
        let service = unsafe { read_name(attr.service) }?;
        let config = channel_config(service, attr.window, attr.depth, attr.flags, &handler.ops)?;
        let listener = client.listen(config, KBox::new(handler, GFP_KERNEL)?)?;
        Ok(Arc::as_ptr(&listener))
    })
}

/// # Safety
///
/// `listener` must be a valid handle from `ferry_listen()`, and must not be used again. Process
/// context.
#[no_mangle]
unsafe extern "C" fn ferry_unlisten(listener: *mut bindings::ferry_listener) {
    // SAFETY: The caller passes a valid handle of a `Listener`.
    unsafe { arc_from_handle::<Listener, _>(listener) }.withdraw();
}

/// # Safety
///
/// `client` must be a valid handle, and `attr` valid attributes. The callbacks must stay callable
/// until the channel is closed. Process context.
#[no_mangle]
unsafe extern "C" fn ferry_connect(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_connect_attr,
) -> *mut bindings::ferry_channel {
    handle(|| {
        let _no_io = NoIo::enter();
        let oldest_size = core::mem::offset_of!(bindings::ferry_connect_attr, cpu);
        // SAFETY: The caller passes a valid handle of a `Client`.
        let client = unsafe { arc_from_handle::<Client, _>(client) };
        // SAFETY: The caller passes null or a sized structure, which is valid with any bytes.
        let attr = unsafe { read_grown(attr, oldest_size) }?;
        let cpu_flag = u64::from(bindings::FERRY_CHANNEL_CPU);
        let cpu = (attr.flags & cpu_flag != 0).then_some(attr.cpu);
        let is_reserved_used = attr.reserved.iter().any(|&byte| byte != 0)
            || attr.reserved2 != 0
            || attr.reserved3 != 0;
        if is_reserved_used || !cpu.is_none_or(cpu::exists) {
            return Err(EINVAL);
        }
        // SAFETY: In valid attributes, the table is null or a sized structure. The caller keeps the
        // callbacks callable until the channel is closed.
        let handler = unsafe { ClientOps::new(attr.ops, attr.context, None) }?;
        // SAFETY: In valid attributes, the name is null or a C string.
        let service = unsafe { read_name(attr.service) }?;
        let target = PeerTarget {
            // SAFETY: In valid attributes, this is null or a valid destination. The client's node
            // holds its namespace.
            dest: unsafe { dest::read(attr.dest, client.node.net.as_ptr()) }?,
            // SAFETY: In valid attributes, this is null or a valid destination.
            source: unsafe { dest::read_source(attr.source, &client.node.net) }?,
            port: port_number(attr.port)?,
            pkey: attr.pkey,
            traffic_class: attr.traffic_class,
        };
        let flags = attr.flags & !cpu_flag;
        let mut config = channel_config(service, attr.window, attr.depth, flags, &handler.ops)?;
        config.cpu = cpu;
        let timeout_ms = or_default(attr.timeout_ms, CONNECT_TIMEOUT_MS);
        if attr.data_len > bindings::FERRY_CONNECT_DATA_MAX {
            return Err(EMSGSIZE);
        }
        // SAFETY: In valid attributes, this is null or `data_len` bytes that are readable during
        // the call. The `Foreign` is dropped within the call.
        let data = unsafe { Foreign::new(attr.data, attr.data_len as usize) }?;
        let handler = KBox::new(handler, GFP_KERNEL)?;
        let channel = client.connect(&target, config, &data, timeout_ms, handler)?;
        Ok(Arc::as_ptr(&channel))
    })
}

check_signatures!(
    ferry_node_create,
    ferry_node_destroy,
    ferry_client_register,
    ferry_client_unregister,
    ferry_listen,
    ferry_unlisten,
    ferry_connect,
);
