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

/// The kind of a client, as told by the socket that it connected to.
///
/// ibacm has one socket under two names. `ferryd` has a socket for each name, so it can tell
/// librdmacm, which is about to connect, from `ib_acme`, which only asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    IbAcme,
    Librdmacm,
    Ferry,
}

impl ClientKind {
    const ALL: [Self; 3] = [Self::IbAcme, Self::Librdmacm, Self::Ferry];

    fn file_name(self) -> &'static str {
        match self {
            Self::IbAcme => "ibacm-unix.sock",
            Self::Librdmacm => "ibacm.sock",
            Self::Ferry => ferry_netlink::daemon::SOCKET,
        }
    }

    /// The kind of client that connects to `path`; `None` if no socket of `ferryd` has that name.
    pub fn of_socket(path: &Path) -> Option<Self> {
        let has_name = |kind: &Self| path.file_name() == Some(kind.file_name().as_ref());
        Self::ALL.into_iter().find(has_name)
    }
}

/// The files of the sockets that this process bound. Dropping the value removes them.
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
    let paths =
        ClientKind::ALL.map(|client_kind| (client_kind, directory.join(client_kind.file_name())));
    for (_, path) in &paths {
        ensure_nobody_serves(path).await?;
    }

    let mut files = SocketFiles::default();
    let mut listeners = Vec::new();
    for (client_kind, path) in paths {
        let failure = || format!("cannot listen on {}", path.display());
        remove_leftover(&path).with_context(failure)?;
        if client_kind != ClientKind::Librdmacm || serve_librdmacm {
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
        Ok(stream) => stream.peer_cred().ok().and_then(|server| server.pid()),
        // ibacm listens with no backlog, so connecting to a busy ibacm fails with EAGAIN.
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

/// Fails if ibacm runs in one of its TCP modes, in which it has no unix socket. It then points
/// librdmacm to its TCP port with the file `ibacm.port`, so a leftover file is removed.
pub fn ensure_no_tcp_ibacm(directory: &Path) -> anyhow::Result<()> {
    let text = fs::read_to_string(directory.join("ibacm.pid")).unwrap_or_default();
    let pid = text.trim().parse().ok();
    if let Some(pid) = pid.filter(|&pid| program_name(pid).as_deref() == Some("ibacm")) {
        bail!("ibacm is running (pid {pid}); {IBACM_REMEDY}");
    }
    let port_file = directory.join("ibacm.port");
    if port_file.exists() && fs::remove_file(&port_file).is_err() {
        let file = port_file.display();
        log::warn!("remove {file}: while it is there, librdmacm does not ask ferryd");
    }
    Ok(())
}

fn program_name(pid: i32) -> Option<String> {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
    Some(name.trim_end().to_owned())
}

/// Removes a socket or symbolic link that a dead daemon has left. Any other file is an error.
fn remove_leftover(path: &Path) -> anyhow::Result<()> {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(());
    };
    let is_leftover = metadata.file_type().is_socket() || metadata.is_symlink();
    ensure!(is_leftover, "it exists and is not a socket");
    Ok(fs::remove_file(path)?)
}
