// SPDX-License-Identifier: GPL-2.0

//! The life of one connection, from a dial or a request to the end of its lane.
//!
//! Each of its three stages has a work item on a workqueue of its own: a [`Connector`] sets the
//! connection up, the [`Link`] runs the lane, and a [`Teardown`] frees what is left. The first and
//! the last may wait for the CM or for memory. When memory is short a workqueue has only its rescuer
//! thread, so they would otherwise stop the lanes that are to write that memory out.

mod greeting;
mod setup;
mod teardown;

use self::{
    setup::Setup,
    teardown::{Remains, Teardown},
};
use super::{
    lane::{Ending, Lane},
    wire::{Request, Waker},
    Node, Session, Target,
};
use crate::{
    os::{
        once::{ReadOnce, WriteOnce},
        task::NoIo,
        work::{new_work, Kick, Task, Wake, Work},
    },
    proto::msg::{
        hello::Terms,
        session::{Dial, Wanted},
    },
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Release},
        Arc, ArcBorrow, Mutex,
    },
};

enum State {
    Connecting(Arc<Connector>),
    Lane(Lane),
    Over,
}

/// A connection. Until it is over, its session or its node keeps it alive.
#[pin_data]
pub(super) struct Link {
    /// Once there is a lane, only the work item takes this.
    #[pin]
    state: Mutex<State>,
    /// There may be news of the connection, its path or the policy, which traffic does not look for.
    news: Atomic<bool>,
    /// What its session has for its lane. Written under the session's lock.
    wanted: Atomic<u32>,
    teardown: Arc<Teardown>,
    #[pin]
    work: Work<Self>,
}

/// Sets a link's connection up. Until that is done, the link passes each wake-up on to it.
#[pin_data]
struct Connector {
    link: Arc<Link>,
    /// Only the work item takes this, once the link has started.
    #[pin]
    setup: Mutex<Option<KBox<Setup>>>,
    #[pin]
    work: Work<Self>,
}

/// Wakes a link for anything but a completion.
struct Herald(Arc<Link>);

impl Wake for Herald {
    fn wake(self: ArcBorrow<'_, Self>) {
        self.0.alert();
    }
}

impl Link {
    /// Makes a link that has yet to start.
    pub(super) fn prepare(node: &Arc<Node>) -> Result<Prepared> {
        let teardown = Teardown::new(&node.shared.teardown)?;
        let init = pin_init!(Self {
            state <- new_mutex!(State::Over),
            news: Atomic::new(false),
            wanted: Atomic::new(0),
            teardown,
            work <- new_work!(&node.shared.lanes),
        });
        let link = Arc::pin_init(init, GFP_KERNEL)?;
        let herald: Waker = Arc::new(Herald(link.clone()), GFP_KERNEL)?;
        let setup = KBox::new(Setup::new(node.clone(), herald), GFP_KERNEL)?;
        let owner = link.clone();
        let init = pin_init!(Connector {
            link: owner,
            setup <- new_mutex!(None),
            work <- new_work!(&node.shared.connecting),
        });
        let connector = Arc::pin_init(init, GFP_KERNEL)?;
        Ok(Prepared {
            link,
            connector,
            setup,
        })
    }

    pub(super) fn alert(self: &Arc<Self>) {
        self.news.store(true, Release);
        self.kick();
    }

    #[inline]
    pub(super) fn wanted(&self) -> Wanted {
        Wanted(self.wanted.read_once())
    }

    /// Returns whether any of it is new. What is not has had its kick, or waits for a completion.
    #[inline]
    pub(super) fn set_wanted(&self, wanted: Wanted) -> bool {
        let is_new = wanted.0 & !self.wanted().0 != 0;
        self.wanted.write_once(wanted.0);
        is_new
    }

    #[inline]
    pub(super) fn take_news(&self) -> bool {
        self.news.read_once() && self.news.xchg(false, Full)
    }
}

/// Start it without the lock of the node's peers, which a link takes under its own.
#[must_use]
pub(super) struct Prepared {
    pub(super) link: Arc<Link>,
    connector: Arc<Connector>,
    setup: KBox<Setup>,
}

impl Prepared {
    pub(super) fn dial(mut self, session: &Arc<Session>, dial: Dial, target: Target) {
        self.setup.dial(session.clone(), dial, target);
        self.start();
    }

    pub(super) fn accept(mut self, request: Request, terms: Terms) {
        self.setup.accept(request, terms);
        self.start();
    }

    fn start(self) {
        *self.connector.setup.lock() = Some(self.setup);
        *self.link.state.lock() = State::Connecting(self.connector.clone());
        self.connector.kick();
    }
}

impl Task for Link {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let mut state = this.state.lock();
        match &mut *state {
            State::Connecting(connector) => connector.kick(),
            State::Lane(lane) => match lane.run(this) {
                Ok(true) if this.work.is_astray() => this.kick_in(0),
                Ok(true) => this.kick(),
                Ok(false) => {}
                Err(ending) => end(&mut state, this, ending),
            },
            State::Over => {}
        }
    }
}

#[cold]
fn end(state: &mut State, link: &Link, ending: Ending) {
    let _no_io = NoIo::enter();
    if let State::Lane(lane) = core::mem::replace(state, State::Over) {
        link.teardown.start(Remains::Lane(lane.destroy(ending)));
    }
    link.work.stop();
}

impl Task for Connector {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let (_no_io, link) = (NoIo::enter(), &this.link);
        let mut slot = this.setup.lock();
        let Some(mut setup) = slot.take() else {
            return;
        };
        match setup.advance(link) {
            Ok(None) => *slot = Some(setup),
            Ok(Some(lane)) => {
                *link.state.lock() = State::Lane(lane);
                link.alert();
            }
            Err(why) => {
                *link.state.lock() = State::Over;
                link.work.stop();
                let why = setup.fail(link, why);
                link.teardown
                    .start(Remains::Setup(setup, link.clone(), why));
            }
        }
    }
}
