// SPDX-License-Identifier: GPL-2.0

//! Who is at the other end of a client's connection.

use std::{fs, io, os::unix::net::UnixDatagram};

use nix::{
    getsockopt_impl, libc,
    sys::socket::{getsockopt, sockopt::GetStruct},
};
use tokio::net::UnixStream;

#[derive(Clone, Copy)]
struct NetnsCookie;

getsockopt_impl!(
    NetnsCookie,
    libc::SOL_SOCKET,
    libc::SO_NETNS_COOKIE,
    u64,
    GetStruct<u64>
);

#[derive(Clone, Debug, Default)]
pub struct Peer {
    pub uid: u32,
    /// The effective group, and the supplementary ones.
    pub groups: Vec<u32>,
    /// It is in another network namespace, where addresses mean something else.
    pub is_foreign: bool,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let mut groups = vec![credentials.gid()];
        if uid != 0 {
            let status = credentials
                .pid()
                .map(|pid| fs::read(format!("/proc/{pid}/status")));
            let status = status.and_then(Result::ok).unwrap_or_default();
            groups.extend(supplementary_groups(&String::from_utf8_lossy(&status), uid));
        }
        // An accepted unix socket belongs to the namespace of its client.
        let own = getsockopt(&UnixDatagram::unbound()?, NetnsCookie)?;
        Ok(Self {
            uid,
            groups,
            is_foreign: getsockopt(stream, NetnsCookie)? != own,
        })
    }
}

/// The process ID may have been reused since the connection was made, so the
/// groups count only if every ID of the process is still that user's.
fn supplementary_groups(status: &str, uid: u32) -> Vec<u32> {
    let numbers = |field: &str| -> Vec<u32> {
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .unwrap_or_default();
        line.split_whitespace()
            .filter_map(|id| id.parse().ok())
            .collect()
    };
    if numbers("Uid:") == [uid; 4] {
        numbers("Groups:")
    } else {
        Vec::new()
    }
}

#[cfg(test)]
mod tests {
    use super::supplementary_groups;

    #[test]
    fn groups_count_only_while_the_process_is_the_users() {
        let status = "Name:\trping\nUid:\t1000\t1000\t1000\t1000\nGroups:\t4 27 \n";
        assert_eq!(supplementary_groups(status, 1000), [4, 27]);
        assert_eq!(supplementary_groups(status, 1001), [0; 0]);
        assert_eq!(
            supplementary_groups("Uid:\t1000\t0\t0\t0\nGroups:\t4\n", 1000),
            [0; 0]
        );
    }
}
