// SPDX-License-Identifier: GPL-2.0

//! Which paths the P_Keys rule out, so that the collector does not ask for them.
//!
//! OpenSM logs an error for each pair of ports that have some partition in common, but not the one
//! in the query. It does so for every such port in a table too, which would fill the SM's disk.

use std::collections::BTreeSet;

use ferry_netlink::partition;

use super::model::Model;
use crate::snapshot::Class;

const FULL_MEMBER: u16 = 0x8000;

/// The valid entries of a port's P_Key table.
pub type Pkeys = BTreeSet<u16>;

/// Whether two ports may talk in the partition of `pkey`, or with 0 in any partition.
pub fn may_talk(one: &Pkeys, other: &Pkeys, pkey: u16) -> bool {
    let may_talk_in = |pkey: u16| {
        let (limited, full) = (partition(pkey), pkey | FULL_MEMBER);
        let is_member = |pkeys: &Pkeys| pkeys.contains(&limited) || pkeys.contains(&full);
        is_member(one) && is_member(other) && (one.contains(&full) || other.contains(&full))
    };
    match pkey {
        0 => one.iter().copied().any(may_talk_in),
        _ => may_talk_in(pkey),
    }
}

/// The hosts that one port may talk to with one P_Key.
pub struct Peers {
    pub classes: BTreeSet<Class>,
    pub host_count: usize,
    /// Whether a table of the port's paths would be free of pairs that the SA takes for errors.
    pub may_ask_table: bool,
}

impl Model {
    pub fn peers(&self, own: &Pkeys, pkey: u16) -> Peers {
        let is_error = |other: &Pkeys| may_talk(own, other, 0) && !may_talk(own, other, pkey);
        let mut peers = Peers {
            classes: BTreeSet::new(),
            host_count: 0,
            may_ask_table: may_talk(own, own, pkey) && !self.switch_pkeys.iter().any(is_error),
        };
        for (&class, state) in &self.classes {
            if may_talk(own, state.pkeys(), pkey) {
                peers.classes.insert(class);
                peers.host_count += state.members.len();
            }
            peers.may_ask_table &= !is_error(state.pkeys());
        }
        peers
    }
}
