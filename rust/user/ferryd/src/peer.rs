// SPDX-License-Identifier: GPL-2.0

//! Who is at the other end of a client's connection.

use std::{fs, io, os::unix::net::UnixDatagram};

use nix::{
    getsockopt_impl, libc,
    sys::socket::{getsockopt, sockopt::GetStruct},
};
use tokio::net::UnixStream;

/// A process may have 65,536 groups, and each of its connections would keep a copy. Beyond this
/// many only those are kept that the rules name, so a later reload may miss one.
const UNNAMED_GROUPS_MAX: usize = 128;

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
    pub fn of(stream: &UnixStream, is_named: impl Fn(u32) -> bool) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let mut groups = vec![credentials.gid()];
        if uid != 0 {
            let status = credentials
                .pid()
                .map(|pid| fs::read(format!("/proc/{pid}/status")));
            let status = status.and_then(Result::ok).unwrap_or_default();
            let all = supplementary_groups(&String::from_utf8_lossy(&status), uid);
            groups.extend(worth_keeping(&all, is_named));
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

fn worth_keeping(groups: &[u32], is_named: impl Fn(u32) -> bool) -> Vec<u32> {
    let (first, further) = groups.split_at(groups.len().min(UNNAMED_GROUPS_MAX));
    let mut kept = first.to_vec();
    kept.extend(further.iter().filter(|&&group| is_named(group)));
    // The kernel sorts the groups, but lets them repeat.
    kept.dedup();
    kept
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
    use super::*;

    #[test]
    fn of_very_many_groups_those_stay_that_a_rule_names() {
        let groups: Vec<_> = (0..60_000).chain([60_000; 5000]).collect();
        let kept = worth_keeping(&groups, |group| group == 60_000);
        assert_eq!(kept[UNNAMED_GROUPS_MAX..], [60_000]);
    }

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
