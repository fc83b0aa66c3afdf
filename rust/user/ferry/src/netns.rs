// SPDX-License-Identifier: GPL-2.0

//! Entering another network namespace, as `ip -n` does.

use std::{fs::File, path::Path};

use anyhow::{anyhow, Context};
use nix::{
    errno::Errno,
    mount::{mount, MsFlags},
    sched::{setns, unshare, CloneFlags},
};

const NETNS_DIR: &str = "/run/netns";

/// Enters the namespace that `ip netns` calls `name`, or whose file is `name` if that has a slash.
pub fn enter(name: &str) -> anyhow::Result<()> {
    let path = if name.contains('/') {
        name.into()
    } else {
        Path::new(NETNS_DIR).join(name)
    };
    let failure = || format!("cannot enter the network namespace {}", path.display());
    let file = File::open(&path).with_context(failure)?;
    setns(file, CloneFlags::CLONE_NEWNET)
        .map_err(|errno| match errno {
            Errno::EINVAL => anyhow!("it is not one"),
            Errno::EPERM => anyhow!("this needs CAP_SYS_ADMIN"),
            _ => anyhow!(errno.desc()),
        })
        .with_context(failure)?;
    // Ignore a failure. sysfs is only needed to tell why a port is down and which interfaces are
    // IPoIB's, and a container that forbids mounts should not lose every command for that.
    let _ = mount_own_sysfs();
    Ok(())
}

/// Mounts a new sysfs in a private mount namespace, since sysfs shows the devices of the network
/// namespace in which it was mounted.
fn mount_own_sysfs() -> nix::Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_SLAVE | MsFlags::MS_REC, NONE)?;
    mount(Some("sysfs"), "/sys", Some("sysfs"), MsFlags::empty(), NONE)
}
