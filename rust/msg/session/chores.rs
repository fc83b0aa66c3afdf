// SPDX-License-Identifier: GPL-2.0

//! A session's work that may wait for memory or a mutex: making channels, dialling, and leaving.

use super::{Machine, Session, DIALS_MAX};
use crate::{
    msg::{host::failure, link::Link, Target},
    os::{
        task::NoIo,
        time::now_ms,
        work::{new_work, Kick, Task, Work},
    },
    path::Dest,
    proto::msg::{
        channel::Offer, lane_set::LaneSet, plan::Pair, ports::Medium, session::Dial,
        Error as Failure,
    },
};
use core::mem::take;
use kernel::{
    prelude::*,
    sync::{rcu, Arc},
};

/// The second work item of a session, which holds it until the session is removed.
#[pin_data]
pub(super) struct Chores {
    session: Arc<Session>,
    #[pin]
    work: Work<Self>,
}

impl Chores {
    pub(super) fn new(session: &Arc<Session>) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            session: session.clone(),
            work <- new_work!(&session.node.shared.control),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }
}

impl Session {
    /// Gives a peer the channel that it asks for, or the reason why not.
    #[inline(never)]
    fn serve(self: &Arc<Self>, offer: &Offer) {
        let channel = match offer.address {
            Some(address) if !self.node.has_address(address) => Err(Failure::Moved),
            _ => {
                let listener = self.node.listener_for(offer.service).ok_or(ENOENT);
                listener.and_then(|it| it.channel(offer)).map_err(failure)
            }
        };
        if let Ok(channel) = &channel {
            channel.set_session(self);
        }
        let answer = channel.as_ref().map_err(|&why| why);
        if let (false, Ok(channel)) = (self.with(|it| it.answer(offer, answer)), answer) {
            channel.as_arc_borrow().fail(Failure::Reset);
        }
    }

    /// Starts the dials that are due.
    fn dial_all(self: &Arc<Self>) {
        let now = now_ms();
        for _ in 0..DIALS_MAX {
            let Ok(dial) = self.with(|machine| machine.next_dial(now)) else {
                return;
            };
            if let Err(error) = self.dial(dial) {
                self.with(|it| it.dial_ended(dial, now, Some(failure(error))));
            }
            // The next dial may be due before the next tick.
            self.kick();
        }
    }

    #[inline(never)]
    fn dial(self: &Arc<Self>, dial: Dial) -> Result {
        let target = match dial {
            Dial::Anywhere => self.node.peers.lock().target(self).ok_or(EHOSTUNREACH)?,
            Dial::Between(Pair { peer, .. }, port) => {
                let dest = match peer.medium {
                    Medium::INFINIBAND => Dest::Gid(peer.address),
                    _ => Dest::Ip(peer.address.to_ip()),
                };
                Target::new(dest, port, self.class)
            }
        };
        let prepared = Link::prepare(&self.node)?;
        match self.state.lock().dials.iter_mut().find(|it| it.is_none()) {
            Some(free) => *free = Some(prepared.link.clone()),
            None => return Err(EBUSY),
        }
        prepared.dial(self, dial, target);
        Ok(())
    }
}

impl Task for Chores {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let (_no_io, session) = (NoIo::enter(), &this.session);
        let node = &session.node;
        // One channel of each kind a run, so that a peer cannot keep the rest from being done.
        let (finished, offer) = session.with(|machine| (machine.reap(), machine.next_offer()));
        drop(finished);
        if let Some(offer) = offer {
            session.serve(&offer);
        }
        if let Some(channel) = session.with(Machine::detach_misdirected) {
            node.redirect(session, &channel);
        }
        // This also kicks the next run, if a channel is left.
        let (has_news, must_announce) = session.locked(LaneSet::NONE, |state| {
            state.has_chores = false;
            (take(&mut state.has_news), take(&mut state.must_announce))
        });
        if has_news {
            node.peers.lock().review(node, session);
        }
        if must_announce {
            node.announce_to(session);
        }
        if !node.is_stopping() {
            session.dial_all();
        }
        if session.is_spent() && node.peers.lock().remove_if_spent(node, session) {
            this.work.stop();
            session.work.stop();
            let _chores = session.state.lock().chores.take();
            // A client that came from a channel in atomic context may still hold a reference,
            // which must not be the last.
            rcu::synchronize_rcu();
        }
    }
}
