// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of the kernel's facilities that the `kernel` crate lacks, and a few containers.
//!
//! Nothing here calls the RDMA core or the module's services. Where the `kernel` crate has
//! something similar, the comment at the top of the file says why that is not used.

pub(crate) mod cgroup;
pub(crate) mod counter;
pub(crate) mod cpu;
pub(crate) mod crypto;
pub(crate) mod fair_queue;
pub(crate) mod fifo;
pub(crate) mod foreign;
pub(crate) mod genetlink;
pub(crate) mod global;
pub(crate) mod host;
pub(crate) mod index;
pub(crate) mod interface;
pub(crate) mod log;
pub(crate) mod net;
pub(crate) mod net_events;
mod notifier;
pub(crate) mod parameter;
pub(crate) mod random;
pub(crate) mod rcu_cell;
pub(crate) mod rcu_map;
pub(crate) mod route;
pub(crate) mod route_watch;
pub(crate) mod serial;
pub(crate) mod shrinker;
pub(crate) mod socket;
pub(crate) mod task;
pub(crate) mod time;
pub(crate) mod trace_msg;
pub(crate) mod trace_path;
pub(crate) mod wait;
pub(crate) mod work;
