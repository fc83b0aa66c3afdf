// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of the RDMA core. Nothing here knows of Ferry.

pub(crate) mod client;
pub(crate) mod cm;
mod cq;
mod device;
mod dma;
pub(crate) mod mad;
mod mr;
pub(crate) mod multicast;
mod path_record;
mod pd;
pub(crate) mod port;
pub(crate) mod qp;
mod scratch;
mod sg;

pub(crate) use crate::proto::gid::Gid;
pub(crate) use device::{Device, DeviceId, Name, Registered, Wire};
pub(crate) use mr::Extent;
pub(crate) use path_record::{PathDetails, PathRecord};
pub(crate) use scratch::Scratch;
pub(crate) use sg::{ClientMemory, Purpose, Span};

/// Tells the owner of a CM id or a queue pair to poll it. It is called in any context and under
/// the driver's locks.
pub(crate) type Waker = kernel::sync::Arc<dyn crate::os::work::Wake>;
