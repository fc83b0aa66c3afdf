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
    rdma::DeviceId,
    stats,
};
use kernel::{prelude::*, sync::Arc};

/// For each port. One that cannot send keeps its places, and must not use up those of another.
const LOBBY_MAX: usize = 256;

/// A request that is being answered, and the port at which it came.
pub(super) struct Caller {
    pub(super) link: Arc<Link>,
    at: (DeviceId, u32),
}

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
        let ends = request.ends().map_err(|_| Failure::Reset)?;
        self.shared.policy.lock().check_origin(&ends.origin)?;
        // The address has moved. The dialler tries again until its neighbour table knows where to.
        if request
            .ipoib_address()
            .is_some_and(|it| !self.has_address(it))
        {
            return Err(Failure::Reset);
        }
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
        let (link, at) = (prepared.link.clone(), (ends.device, ends.port));
        if lobby.iter().filter(|it| it.at == at).count() >= LOBBY_MAX {
            return Err(Failure::Reset);
        }
        let entered = lobby.push(Caller { link, at }, GFP_KERNEL);
        entered
            .map(|()| (prepared, terms))
            .map_err(|_| Failure::NoMemory)
    }

    pub(in crate::msg) fn leave_lobby(&self, link: &Arc<Link>) {
        self.lobby.lock().retain(|it| !Arc::ptr_eq(&it.link, link));
    }
}
