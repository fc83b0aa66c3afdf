// SPDX-License-Identifier: GPL-2.0

//! Telling a client what becomes of peers.
//!
//! A watch has no queue that could overflow. It compares the roster with what it has told.

use super::{
    roster::{Change, Member, Roster},
    Client, Target,
};
use crate::os::{
    task::NoIo,
    work::{new_work, Kick, Task, Work},
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
};

/// The client's side of a watch. It is called one at a time, and may sleep.
pub(crate) trait Observer: Send + Sync {
    fn tell(&self, member: &Member);
}

/// How much of the roster a watch has told.
#[derive(Default)]
pub(super) struct Progress {
    /// The serial number of the latest change that it has seen, and the roster's when it started.
    told: u64,
    start: Option<u64>,
    /// It has told of a peer that was alive, and of one that never answered.
    has_met: bool,
    has_mourned: bool,
}

impl Progress {
    pub(super) fn next_of_all(&mut self, roster: &Roster) -> Option<Member> {
        let start = *self.start.get_or_insert(roster.serial());
        let is_news = |it: &&Member| it.serial > self.told && (it.serial > start || it.is_alive());
        let news = roster.members().iter().filter(is_news);
        let mut member = *news.min_by_key(|member| member.serial)?;
        self.told = member.serial;
        if member.serial <= start {
            member.change = Change::Joined;
        }
        Some(member)
    }

    pub(super) fn next_of(&mut self, member: &Member) -> Option<Member> {
        let mut member = Some(*member).filter(|it| it.serial != self.told && !it.lapsed)?;
        self.told = member.serial;
        if member.is_alive() && !core::mem::replace(&mut self.has_met, true) {
            member.change = Change::Joined;
        }
        Some(member)
    }

    pub(super) fn never_answered(&mut self) -> Option<Member> {
        let is_news = self.told == 0 && !core::mem::replace(&mut self.has_mourned, true);
        let mut nobody = Member::default();
        nobody.change = Change::Died;
        is_news.then_some(nobody)
    }
}

/// A watch. Its node keeps it alive until it is stopped.
#[pin_data]
pub(crate) struct Watch {
    pub(super) client: Arc<Client>,
    observer: KBox<dyn Observer>,
    #[pin]
    progress: Mutex<Progress>,
    #[pin]
    work: Work<Self>,
}

impl Watch {
    /// Watches whoever is at `target`, or with none every peer of the client's node.
    pub(crate) fn start(
        client: &Arc<Client>,
        target: Option<Target>,
        observer: KBox<dyn Observer>,
    ) -> Result<Arc<Self>> {
        let (_no_io, node) = (NoIo::enter(), &client.node);
        let init = pin_init!(Self {
            client: client.clone(),
            observer,
            progress <- new_mutex!(Progress::default()),
            work <- new_work!(&node.shared.callbacks),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        node.shared.add_caller(this.work.id())?;
        let target = target.map(Target::with_default_port);
        let found = target.as_ref().and_then(|it| node.cached_whereabouts(it));
        let mut peers = node.peers.lock();
        let added = match client.is_stopping() {
            true => Err(ESHUTDOWN),
            false => peers.add_watch(&this, target.as_ref(), found),
        };
        added.inspect_err(|_| node.shared.remove_caller(this.work.id()))?;
        Ok(this)
    }

    /// Ends it, and waits for its callback unless that is the caller.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.work.stop();
        if !self.work.is_current() {
            self.finish();
        }
    }

    /// Follows the last callback.
    fn finish(self: &Arc<Self>) {
        let node = &self.client.node;
        node.shared.remove_caller(self.work.id());
        node.peers.lock().remove_watch(self);
    }
}

impl Task for Watch {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let peers = &this.client.node.peers;
        let Some(member) = peers.lock().news_for(this, &mut this.progress.lock()) else {
            return;
        };
        this.observer.tell(&member);
        match this.work.is_stopped() {
            true => this.finish(),
            false => this.kick(),
        }
    }
}
