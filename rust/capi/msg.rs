// SPDX-License-Identifier: GPL-2.0

//! The functions of `<rdma/ferry_msg.h>` that make and end things.
//!
//! A node or client handle owns a reference. A listener, watch or channel handle does not: its
//! node or client keeps it alive for as long as the header says that the handle is valid.

mod callbacks;
mod channel;
mod memory;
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
    os::{cpu, net::Net, task::NoIo},
    path::Dest,
    proto::msg as proto,
};
use kernel::{
    prelude::*,
    sync::{Arc, ArcBorrow},
};

const CONNECT_TIMEOUT_MS: u32 = 30_000;
/// The flags that either end may have.
const FLAGS: u32 = bindings::FERRY_CHANNEL_RESERVE
    | bindings::FERRY_CHANNEL_ATOMIC
    | bindings::FERRY_CHANNEL_ELASTIC
    | bindings::FERRY_CHANNEL_PIPELINE;

static_assert!(proto::SERVICE_MAX == bindings::FERRY_SERVICE_MAX as usize);
static_assert!(proto::INLINE_MAX == bindings::FERRY_INLINE_MAX as usize);
static_assert!(proto::BULK_MAX == bindings::FERRY_BULK_MAX);
static_assert!(proto::WINDOW_MIN == bindings::FERRY_WINDOW_MIN);
static_assert!(proto::WINDOW_MAX == bindings::FERRY_WINDOW_MAX);
static_assert!(proto::DEPTH_MAX == bindings::FERRY_DEPTH_MAX);
static_assert!(proto::REGIONS_MAX == bindings::FERRY_REGIONS_MAX as usize);
static_assert!(proto::CHANNELS_MAX == bindings::FERRY_CHANNELS_MAX as usize);

/// # Safety
///
/// `handle` must have been made from a `T`, and be valid.
unsafe fn arc_from_handle<T, H>(handle: *mut H) -> Arc<T> {
    // SAFETY: A valid handle points to a `T` in an `Arc` that has a reference.
    unsafe { ArcBorrow::<T>::from_raw(handle.cast()) }.into()
}

/// # Safety
///
/// `text` must be null or a C string.
unsafe fn read_name(text: *const c_char) -> Result<Name> {
    // SAFETY: By the contract, as it is not null.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_char_ptr(text) });
    text.and_then(|text| Name::new(text.to_bytes()))
        .ok_or(EINVAL)
}

fn port_number(port: u32) -> Result<u16> {
    port.try_into().map_err(|_| EINVAL)
}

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
    Some(value).filter(|&value| value != 0).unwrap_or(default)
}

fn config(
    service: Name,
    window: u32,
    depth: u32,
    flags: u64,
    ops: &ClientOps,
) -> Result<ChannelConfig> {
    let has = |flag: u32| flags & u64::from(flag) != 0;
    if flags & !u64::from(FLAGS) != 0 {
        return Err(EINVAL);
    }
    Ok(ChannelConfig {
        service,
        window: or_default(window, bindings::FERRY_WINDOW_DEFAULT),
        depth: or_default(depth, bindings::FERRY_DEPTH_DEFAULT),
        reserve: has(bindings::FERRY_CHANNEL_RESERVE),
        confirm: ops.has_sent_callback(),
        takes_bulk: ops.takes_bulk(),
        atomic: has(bindings::FERRY_CHANNEL_ATOMIC),
        elastic: has(bindings::FERRY_CHANNEL_ELASTIC),
        pipeline: has(bindings::FERRY_CHANNEL_PIPELINE),
        cpu: None,
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_node_create(
    attr: *const bindings::ferry_node_attr,
) -> *mut bindings::ferry_node {
    handle(|| {
        // SAFETY: The caller passes valid attributes.
        let attr = unsafe { read_sized(attr) }?;
        if attr.addrs.is_null() || !(1..=bindings::FERRY_NODE_ADDRS_MAX).contains(&attr.num_addrs) {
            return Err(EINVAL);
        }
        let mut addrs = KVec::new();
        for index in 0..attr.num_addrs as usize {
            // SAFETY: There are `num_addrs` destinations, and the caller holds any namespace.
            match unsafe { dest::read(attr.addrs.add(index), attr.net) }? {
                Dest::Name(_) => return Err(EINVAL),
                addr => addrs.push(addr, GFP_KERNEL)?,
            }
        }
        // SAFETY: The members of valid attributes are valid, and the caller holds the module.
        let (name, net, services) =
            unsafe { (read_name(attr.name)?, Net::from_raw(attr.net), services()) };
        let config = NodeConfig {
            name: Some(name),
            net,
            addrs,
            port: port_number(attr.port)?,
            poll_mode: poll_mode(attr.poll_mode, attr.reserved)?,
        };
        let node = services.msg.create_node(config)?;
        Ok(Arc::into_raw(node))
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_node_destroy(node: *mut bindings::ferry_node) {
    // SAFETY: The caller gives up the handle with its reference, and holds the module.
    let (node, services) = unsafe { (Arc::<Node>::from_raw(node.cast()), services()) };
    services.msg.destroy_node(&node);
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_client_register(
    attr: *const bindings::ferry_client_attr,
) -> *mut bindings::ferry_client {
    handle(|| {
        // SAFETY: The caller passes valid attributes, and holds the module.
        let (attr, services) = unsafe { (read_sized(attr)?, services()) };
        let home = match attr.node.is_null() {
            // SAFETY: The caller holds the namespace, if it names one.
            true => NodeChoice::DefaultOf(unsafe { Net::from_raw(attr.net) }),
            // SAFETY: It is a node's handle.
            false => NodeChoice::Node(unsafe { arc_from_handle(attr.node) }),
        };
        // SAFETY: It is a member of valid attributes.
        let name = unsafe { read_name(attr.name) }?;
        let hint = poll_mode(attr.poll_hint, attr.reserved)?.unwrap_or_default();
        services.msg.register(name, home, hint).map(Arc::into_raw)
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_client_unregister(client: *mut bindings::ferry_client) {
    // SAFETY: The caller gives up the handle with its reference, and holds the module.
    let (client, services) = unsafe { (Arc::<Client>::from_raw(client.cast()), services()) };
    services.msg.unregister(&client);
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_listen(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_listen_attr,
) -> *mut bindings::ferry_listener {
    handle(|| {
        // SAFETY: The caller passes a client's handle and valid attributes.
        let (client, attr) = unsafe { (arc_from_handle::<Client, _>(client), read_sized(attr)?) };
        // SAFETY: They are members of valid attributes, and the callbacks stay until the client
        // has unregistered.
        let (service, callbacks) = unsafe {
            let callbacks = ClientOps::new(attr.ops, attr.context, attr.accept)?;
            (read_name(attr.service)?, callbacks)
        };
        let config = config(service, attr.window, attr.depth, attr.flags, &callbacks)?;
        let listener = client.listen(config, KBox::new(callbacks, GFP_KERNEL)?)?;
        Ok(Arc::as_ptr(&listener))
    })
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_unlisten(listener: *mut bindings::ferry_listener) {
    // SAFETY: The caller passes a listener's handle.
    unsafe { arc_from_handle::<Listener, _>(listener) }.withdraw();
}

/// # Safety
///
/// As the header says.
#[no_mangle]
unsafe extern "C" fn ferry_connect(
    client: *mut bindings::ferry_client,
    attr: *const bindings::ferry_connect_attr,
) -> *mut bindings::ferry_channel {
    handle(|| {
        let _no_io = NoIo::enter();
        let least = core::mem::offset_of!(bindings::ferry_connect_attr, cpu);
        // SAFETY: The caller passes a client's handle and valid attributes.
        let (client, attr) = unsafe {
            (
                arc_from_handle::<Client, _>(client),
                read_grown(attr, least)?,
            )
        };
        let cpu_flag = u64::from(bindings::FERRY_CHANNEL_CPU);
        let cpu = (attr.flags & cpu_flag != 0).then_some(attr.cpu);
        let is_reserved_used = attr.reserved.iter().any(|&byte| byte != 0) || attr.reserved2 != 0;
        if is_reserved_used || !cpu.is_none_or(cpu::exists) {
            return Err(EINVAL);
        }
        // SAFETY: They are members of valid attributes, and the callbacks stay until the channel
        // is closed.
        let (service, dest, source, callbacks) = unsafe {
            let (net, callbacks) = (
                &client.node.net,
                ClientOps::new(attr.ops, attr.context, None)?,
            );
            (
                read_name(attr.service)?,
                dest::read(attr.dest, net.as_ptr())?,
                dest::read_source(attr.source, net)?,
                callbacks,
            )
        };
        let target = PeerTarget {
            dest,
            source,
            port: port_number(attr.port)?,
            pkey: attr.pkey,
            traffic_class: attr.traffic_class,
        };
        let config = config(
            service,
            attr.window,
            attr.depth,
            attr.flags & !cpu_flag,
            &callbacks,
        )?;
        let config = ChannelConfig { cpu, ..config };
        let timeout_ms = or_default(attr.timeout_ms, CONNECT_TIMEOUT_MS);
        let handler = KBox::new(callbacks, GFP_KERNEL)?;
        let channel = client.connect(&target, config, timeout_ms, handler)?;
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
