// SPDX-License-Identifier: GPL-2.0

//! Which marks concern which entries.

use super::{
    entry::{Entry, Finding},
    port::Port,
    view::View,
    Readable, Source,
};
use crate::{
    os::{net::NetId, time::now_ms},
    proto::path::{
        key::{Key, Kind},
        ledger::Standing,
        life::Age,
    },
};

impl Readable {
    pub(super) fn age(&self, view: &View, key: &Key, entry: &Entry) -> Age {
        let standing = self.standing(view, key, entry);
        Age::of(standing, entry.expires, || entry.grace(), now_ms())
    }

    pub(super) fn standing(&self, view: &View, key: &Key, entry: &Entry) -> Standing {
        match key.sa_port().map(|serial| view.port(serial)) {
            Some(Some(port)) if key.kind == Kind::Path => self.path_standing(port, key, entry),
            Some(Some(port)) => port.ledger.standing(None, entry.asked),
            None if self.stands_in_realm(view, key, entry) == Some(true) => Standing::Current,
            _ => Standing::Void,
        }
    }

    pub(super) fn path_standing(&self, port: &Port, key: &Key, entry: &Entry) -> Standing {
        if entry.source == Source::Resolver
            && self
                .root
                .ledger
                .is_path_withdrawn(&key.subject, entry.asked)
        {
            return Standing::Void;
        }
        port.ledger.standing(Some(&key.subject), entry.asked)
    }

    /// `None` if its namespace or port has gone.
    fn stands_in_realm(&self, view: &View, key: &Key, entry: &Entry) -> Option<bool> {
        let (subject, asked) = (&key.subject, entry.asked);
        let ledger = &view.realm(NetId(key.scope()?.net))?.ledger;
        if key.kind == Kind::Sibling {
            return Some(!ledger.is_flushed(asked));
        }
        let is_routed = matches!(entry.source, Source::Neighbour | Source::Route);
        if ledger.is_void(subject, asked)
            || is_routed && ledger.is_rerouted(subject, &entry.hop, asked)
        {
            return Some(false);
        }
        Some(match entry.finding {
            // Removing an address removes its local route.
            Finding::Ip { sgid, .. } if ledger.is_rerouted(&sgid, &entry.hop, asked) => false,
            Finding::Ip { port, sgid, .. } => {
                let ledger = &view.port(port)?.ledger;
                [subject, &sgid]
                    .into_iter()
                    .all(|end| ledger.standing(Some(end), asked) != Standing::Void)
            }
            Finding::Address(_) => true,
            // No new address of a RoCE port, perhaps a container's, brings a neighbour to life.
            Finding::Absent(_) if entry.source == Source::Neighbour => {
                !self.subnets_changed.is_after(asked)
            }
            Finding::Gid(alias) if alias.device == 0 && alias.pkey == 0 => true,
            // These depend on which ports there are.
            Finding::Gid(_) => !self.subnets_changed.is_after(asked),
            _ => !self.ports_changed.is_after(asked),
        })
    }
}
