// SPDX-License-Identifier: GPL-2.0

//! Calling ULPs back. Each has a work item of its own, so one that sleeps delays no other.

use super::{
    events::{Feed, Report},
    serial, Asked, Errand, Lost, Path, Service,
};
use crate::{
    os::work::{new_work, Kick, Task, Work},
    rdma::{DeviceId, Gid},
};
use kernel::{
    alloc::Flags,
    new_mutex, new_spinlock_irq,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{Arc, Mutex, SpinLockIrq},
};

/// Takes answers. A path's device stays registered during the call. It is dropped in any context.
pub(crate) trait Receiver: Send + Sync {
    fn receive(&self, answer: Result<&Path>);
}

pub(super) type Calls = RBTree<u64, Arc<Call>>;

enum Phase {
    Starting,
    Waiting(Asked),
    /// To be completed with `EINTR`.
    Aborted,
    /// The last callback has begun, or has been prevented.
    Over,
}

/// A question whose answers go to a [`Receiver`].
#[pin_data]
pub(super) struct Call {
    id: u64,
    follows: bool,
    service: Arc<Service>,
    receiver: KBox<dyn Receiver>,
    #[pin]
    phase: SpinLockIrq<Phase>,
    #[pin]
    work: Work<Self>,
}

impl Call {
    fn next_answer(&self) -> Option<Result<Path>> {
        let mut phase = self.phase.lock();
        let answer = match &*phase {
            Phase::Waiting(asked) => asked.take()?,
            Phase::Aborted => Err(EINTR),
            Phase::Starting | Phase::Over => return None,
        };
        if !self.follows {
            *phase = Phase::Over;
        }
        Some(answer)
    }
}

impl Task for Call {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        match this.next_answer() {
            None => return,
            Some(Err(error)) => this.receiver.receive(Err(error)),
            Some(Ok(path)) => {
                let port = this.service.view().port_at(path.device, path.port).cloned();
                match port.as_ref().and_then(|port| port.device.registered()) {
                    Some(_registered) => this.receiver.receive(Ok(&path)),
                    // The removal will bring another answer.
                    None if this.follows => {}
                    None => this.receiver.receive(Err(ENODEV)),
                };
            }
        }
        if !this.follows {
            this.service.forget_call(this.id);
        }
    }
}

impl Service {
    /// Gives the answers to `errand` to `receiver`, in any context that `gfp` suits. The call's ID
    /// goes to `announce` before the first.
    pub(crate) fn call(
        self: &Arc<Self>,
        (errand, timeout_ms): (Errand, u32),
        receiver: KBox<dyn Receiver>,
        gfp: Flags,
        announce: impl FnOnce(u64),
    ) -> Result<u64> {
        let (id, follows) = (serial(), matches!(errand, Errand::Follow(_)));
        let init = pin_init!(Call {
            id,
            follows,
            service: self.clone(),
            receiver,
            phase <- new_spinlock_irq!(Phase::Starting),
            work <- new_work!(&self.queue),
        });
        let call = Arc::pin_init(init, gfp)?;
        let node = RBTreeNode::new(id, call.clone(), gfp)?;
        let asked = self.ask(errand, timeout_ms, Some(call.clone()), gfp)?;
        self.calls.lock().insert(node);
        announce(id);
        if let phase @ Phase::Starting = &mut *call.phase.lock() {
            *phase = Phase::Waiting(asked);
        }
        call.kick();
        Ok(id)
    }

    fn forget_call(&self, id: u64) {
        let _call = self.calls.lock().remove_node(&id);
    }

    /// Ends a call, and waits for its receiver unless that is the caller. Returns whether it was
    /// still waiting.
    pub(crate) fn cancel(&self, id: u64) -> bool {
        let Some(call) = self.calls.lock().get(&id).cloned() else {
            return false;
        };
        let phase = core::mem::replace(&mut *call.phase.lock(), Phase::Over);
        call.work.stop();
        // A receiver that cancels itself is still running, so others must still find it.
        if call.follows || !call.work.is_current() {
            self.forget_call(id);
        }
        !matches!(phase, Phase::Over)
    }

    /// Has a call that is still waiting complete with `EINTR`. Any context.
    pub(crate) fn abort(&self, id: u64) {
        let Some(call) = self.calls.lock().get(&id).cloned() else {
            return;
        };
        if let phase @ (Phase::Starting | Phase::Waiting(_)) = &mut *call.phase.lock() {
            *phase = Phase::Aborted;
        }
        call.kick();
    }
}

/// What the SA has reported.
pub(crate) struct Notice {
    /// It stays registered while the notice is being received.
    pub(crate) device: DeviceId,
    pub(crate) port: u32,
    pub(crate) trap: u16,
    pub(crate) gid: Gid,
}

type NoticeReceiver = KBox<dyn Fn(Result<&Notice, Lost>) + Send + Sync>;

/// Passes notices on, until it is stopped.
#[pin_data]
pub(crate) struct Subscriber {
    service: Arc<Service>,
    receiver: NoticeReceiver,
    #[pin]
    feed: Mutex<Option<Feed>>,
    #[pin]
    work: Work<Self>,
}

impl Subscriber {
    pub(crate) fn new(service: &Arc<Service>, receiver: NoticeReceiver) -> Result<Arc<Self>> {
        let init = pin_init!(Self {
            service: service.clone(),
            receiver,
            feed <- new_mutex!(None),
            work <- new_work!(&service.queue),
        });
        let this = Arc::pin_init(init, GFP_KERNEL)?;
        let mut feed = this.feed.lock();
        *feed = Some(service.feed(this.clone())?);
        drop(feed);
        Ok(this)
    }

    /// Waits for the receiver, unless that is the caller.
    pub(crate) fn stop(&self) {
        *self.feed.lock() = None;
        // The ports may now need fewer traps.
        self.service.kick();
        self.work.stop();
    }

    fn pass_on(&self, report: &Report) -> Option<()> {
        let port = self.service.view().port(report.port)?.clone();
        let device = port.device.registered()?;
        (self.receiver)(Ok(&Notice {
            device: device.id(),
            port: port.number,
            trap: report.trap,
            gid: report.gid,
        }));
        Some(())
    }
}

impl Task for Subscriber {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let next = (*this.feed.lock()).as_mut().and_then(Feed::next);
        match next {
            None => return,
            Some(Ok(report)) => _ = this.pass_on(&report),
            Some(Err(lost)) => (this.receiver)(Err(lost)),
        }
        this.kick();
    }
}
