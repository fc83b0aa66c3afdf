// SPDX-License-Identifier: GPL-2.0

//! The processes that have sockets open.

use std::{collections::HashMap, fs, path::Path};

use anyhow::Context;
use serde::Serialize;

#[derive(Serialize)]
pub struct Process {
    pub name: String,
    pub pid: u32,
    /// The process's first descriptor for the socket.
    pub fd: u32,
}

/// The processes of each socket's inode. A process that ends meanwhile is left out, and so is one
/// that this user may not inspect.
pub fn by_inode() -> anyhow::Result<HashMap<u64, Vec<Process>>> {
    let mut owners = HashMap::<_, Vec<Process>>::new();
    for entry in fs::read_dir("/proc")
        .context("cannot read /proc")?
        .flatten()
    {
        let directory = entry.path();
        let Some(pid) = number_of(&directory) else {
            continue;
        };
        let comm = fs::read(directory.join("comm"));
        let (Ok(comm), Ok(descriptors)) = (comm, fs::read_dir(directory.join("fd"))) else {
            continue;
        };
        let name = String::from_utf8_lossy(comm.strip_suffix(b"\n").unwrap_or(&comm));
        for link in descriptors.flatten().map(|descriptor| descriptor.path()) {
            let Some((inode, fd)) = socket_inode(&link).zip(number_of(&link)) else {
                continue;
            };
            let processes = owners.entry(inode).or_default();
            if processes.last().is_none_or(|last| last.pid != pid) {
                let name = name.to_string();
                processes.push(Process { name, pid, fd });
            }
        }
    }
    Ok(owners)
}

fn number_of(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.parse().ok()
}

fn socket_inode(link: &Path) -> Option<u64> {
    let target = fs::read_link(link).ok()?;
    let inode = target.to_str()?.strip_prefix("socket:[")?;
    inode.strip_suffix(']')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::os::{
        fd::AsRawFd,
        unix::{fs::MetadataExt, net::UnixDatagram},
    };

    use super::*;

    #[test]
    fn a_process_owns_its_socket_once_however_many_descriptors_it_has() {
        let socket = UnixDatagram::unbound().unwrap();
        let _duplicate = socket.try_clone().unwrap();
        let link = format!("/proc/self/fd/{}", socket.as_raw_fd());
        let inode = fs::metadata(link).unwrap().ino();
        let owners = by_inode().unwrap();
        let pids: Vec<_> = owners[&inode].iter().map(|process| process.pid).collect();
        assert_eq!(pids, [std::process::id()]);
    }
}
