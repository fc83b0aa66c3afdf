// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers of the RDMA core. Nothing here knows of Ferry.

mod device;
mod path_record;

pub(crate) use crate::proto::gid::Gid;
pub(crate) use device::{Device, DeviceId, Name, Registered, Wire};
pub(crate) use path_record::PathRecord;
