// SPDX-License-Identifier: GPL-2.0

//! The daemon's sockets: bound here, or handed over by systemd.

use std::{
    fs::{self, Permissions},
    io::ErrorKind,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{bail, ensure, Context};
use tokio::net::{UnixListener, UnixStream};

const IBACM_REMEDY: &str = "stop it with 'systemctl disable --now ibacm.socket ibacm.service'";

/// Which socket a client came through.
///
/// ibacm has one socket under two names. Here they are two, which tells a
/// program that is about to connect from a tool that only asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    IbAcme,
    Librdmacm,
    Ferry,
}

impl Door {
    const ALL: [Self; 3] = [Self::IbAcme, Self::Librdmacm, Self::Ferry];

    fn file_name(self) -> &'static str {
        match self {
            Self::IbAcme => "ibacm-unix.sock",
            Self::Librdmacm => "ibacm.sock",
            Self::Ferry => ferry_netlink::daemon::SOCKET,
        }
    }

    pub fn at(path: &Path) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|door| path.file_name() == Some(door.file_name().as_ref()))
    }
}

/// The sockets that this process bound. Dropping it removes them.
#[derive(Default)]
pub struct SocketFiles(Vec<PathBuf>);

impl Drop for SocketFiles {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

/// Binds the sockets, unless another daemon is serving any of them.
pub async fn bind(
    directory: &Path,
    serve_librdmacm: bool,
) -> anyhow::Result<(Vec<UnixListener>, SocketFiles)> {
    let paths = Door::ALL.map(|door| (door, directory.join(door.file_name())));
    for (_, path) in &paths {
        ensure_nobody_serves(path).await?;
    }

    let mut files = SocketFiles::default();
    let mut listeners = Vec::new();
    for (door, path) in paths {
        let failure = || format!("cannot listen on {}", path.display());
        remove_leftover(&path).with_context(failure)?;
        if door != Door::Librdmacm || serve_librdmacm {
            listeners.push(UnixListener::bind(&path).with_context(failure)?);
            files.0.push(path.clone());
            // The access rules decide, and not the file's mode.
            fs::set_permissions(&path, Permissions::from_mode(0o666)).with_context(failure)?;
        }
    }
    Ok((listeners, files))
}

async fn ensure_nobody_serves(path: &Path) -> anyhow::Result<()> {
    let pid = match UnixStream::connect(path).await {
        Ok(stream) => stream
            .peer_cred()
            .ok()
            .and_then(|credentials| credentials.pid()),
        // ibacm listens with no backlog, so a busy one refuses to wait.
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        Err(_) => return Ok(()),
    };
    let path = path.display();
    match pid.and_then(|pid| Some((pid, program_name(pid)?))) {
        Some((pid, name)) if name == "ferryd" => {
            bail!("another ferryd (pid {pid}) is serving {path}")
        }
        Some((pid, name)) => {
            bail!("ibacm is running: {name} (pid {pid}) is serving {path}; {IBACM_REMEDY}")
        }
        None => bail!("ibacm is running: it is serving {path}; {IBACM_REMEDY}"),
    }
}

/// In its TCP modes ibacm has no unix socket, and points librdmacm to its port in a file.
pub fn ensure_no_tcp_ibacm(directory: &Path) -> anyhow::Result<()> {
    let pid = fs::read_to_string(directory.join("ibacm.pid"))
        .ok()
        .and_then(|it| it.trim().parse().ok());
    if let Some(pid) = pid.filter(|&pid| program_name(pid).as_deref() == Some("ibacm")) {
        bail!("ibacm is running (pid {pid}); {IBACM_REMEDY}");
    }
    let port_file = directory.join("ibacm.port");
    if port_file.exists() && fs::remove_file(&port_file).is_err() {
        log::warn!(
            "remove {}: while it is there, librdmacm does not ask ferryd",
            port_file.display()
        );
    }
    Ok(())
}

fn program_name(pid: i32) -> Option<String> {
    Some(
        fs::read_to_string(format!("/proc/{pid}/comm"))
            .ok()?
            .trim_end()
            .to_owned(),
    )
}

/// Removes a dead daemon's socket or link, and nothing else.
fn remove_leftover(path: &Path) -> anyhow::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    ensure!(
        metadata.file_type().is_socket() || metadata.is_symlink(),
        "it exists and is not a socket"
    );
    Ok(fs::remove_file(path)?)
}
