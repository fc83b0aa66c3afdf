// SPDX-License-Identifier: GPL-2.0

//! The credentials of the process at the other end of a client's connection.

use std::{fs, io, os::unix::net::UnixDatagram};

use nix::{
    getsockopt_impl, libc,
    sys::socket::{getsockopt, sockopt::GetStruct},
};
use tokio::net::UnixStream;

/// A process may have 65,536 groups, and each of its connections would keep a copy. Beyond this
/// many, only the groups that the access rules name are kept, so rules from a later reload may miss
/// a group.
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

/// What the access rules know of a client. It is read once, when the connection is first served.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    pub uid: u32,
    /// The effective group, and the supplementary ones.
    pub groups: Vec<u32>,
    /// The client is in another network namespace, where addresses mean something else.
    pub in_other_netns: bool,
}

impl Credentials {
    /// `is_named` tells whether an access rule names a group.
    pub fn of(stream: &UnixStream, is_named: impl Fn(u32) -> bool) -> io::Result<Self> {
        let credentials = stream.peer_cred()?;
        let uid = credentials.uid();
        let mut groups = vec![credentials.gid()];
        if uid != 0 {
            let read_status = |pid| fs::read(format!("/proc/{pid}/status")).ok();
            let status = credentials.pid().and_then(read_status).unwrap_or_default();
            let all = supplementary_groups(&String::from_utf8_lossy(&status), uid);
            groups.extend(worth_keeping(&all, is_named));
        }
        // An accepted unix socket belongs to the namespace of its client.
        let own = getsockopt(&UnixDatagram::unbound()?, NetnsCookie)?;
        Ok(Self {
            uid,
            groups,
            in_other_netns: getsockopt(stream, NetnsCookie)? != own,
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

/// Parses the groups from `/proc/PID/status`. The process ID may have been reused since the
/// connection was made, so the groups count only if all four user IDs of the process are `uid`.
fn supplementary_groups(status: &str, uid: u32) -> Vec<u32> {
    let numbers = |field: &str| -> Vec<u32> {
        let line = status.lines().find_map(|line| line.strip_prefix(field));
        let ids = line.unwrap_or_default().split_whitespace();
        ids.filter_map(|id| id.parse().ok()).collect()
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
        let setuid = "Uid:\t1000\t0\t0\t0\nGroups:\t4\n";
        assert_eq!(supplementary_groups(setuid, 1000), [0; 0]);
    }
}
