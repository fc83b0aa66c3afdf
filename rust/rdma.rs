// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of the RDMA core.
//!
//! They implement the traits through which the protocol uses a device and a client's memory, and do
//! not depend on either service. [`ClientMemory`] says where their safety rests on the protocol.

mod budget;
mod caps;
pub(crate) mod client;
pub(crate) mod cm;
mod cq;
mod device;
mod dma;
pub(crate) mod mad;
mod memory;
mod mr;
pub(crate) mod multicast;
mod path_record;
mod pd;
pub(crate) mod port;
pub(crate) mod qp;
mod scratch;
mod sg;

pub(crate) use crate::proto::gid::Gid;
pub(crate) use budget::{DeviceBudgets, NodeBudget, QpPriority};
pub(crate) use cq::{CqPoller, SoftirqDone, SoftirqRun};
pub(crate) use device::{Device, DeviceId, DeviceName, Registered, Transport};
pub(crate) use memory::{ClientMemory, MemoryList};
pub(crate) use path_record::{PathDetails, PathRecord};
pub(crate) use scratch::Scratch;

/// Tells the owner of a CM ID, a queue pair or a MAD agent that it has events to take. A waker is
/// called in any context, and perhaps under the driver's locks.
pub(crate) type Waker = kernel::sync::Arc<dyn crate::os::work::Wake>;
