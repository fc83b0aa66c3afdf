// SPDX-License-Identifier: GPL-2.0

//! Where a peer's request for a lane waits until the peer has proved who it is.

use super::Node;
use crate::{
    msg::{
        host::failure,
        link::{Link, Prepared},
        peers::Key,
        wire::Request,
    },
    proto::msg::{
        hello::{Terms, Versions},
        Error as Failure,
    },
    stats,
};
use kernel::{prelude::*, sync::Arc};

const LOBBY_MAX: usize = 256;

impl Node {
    /// Lets a request for a lane into the lobby, or refuses it.
    pub(super) fn admit(self: &Arc<Self>, request: Request) {
        match self.link_for(&request) {
            Ok((link, terms)) => link.accept(request, terms),
            Err(why) => {
                stats::LANES_REFUSED.inc();
                request.reject(why);
            }
        }
    }

    fn link_for(self: &Arc<Self>, request: &Request) -> Result<(Prepared, Terms), Failure> {
        let origin = request.ends().map_err(|_| Failure::Reset)?.origin;
        self.shared.policy.lock().check_origin(&origin)?;
        let terms = Terms::settle(Versions::default(), request.private_data())?;
        if !self
            .peers
            .lock()
            .has_room_for(Key::new(self, &terms, false))
        {
            return Err(Failure::TooManyPeers);
        }
        let prepared = Link::prepare(self).map_err(failure)?;
        let mut lobby = self.lobby.lock();
        if lobby.len() >= LOBBY_MAX {
            return Err(Failure::Reset);
        }
        let entered = lobby.push(prepared.link.clone(), GFP_KERNEL);
        entered
            .map(|()| (prepared, terms))
            .map_err(|_| Failure::NoMemory)
    }

    pub(in crate::msg) fn leave_lobby(&self, link: &Arc<Link>) {
        self.lobby.lock().retain(|other| !Arc::ptr_eq(other, link));
    }
}
