// SPDX-License-Identifier: GPL-2.0

//! A queue's work item, from the queue's start to its end.

use super::{polling::Next, Prepared, Queue};
use crate::{
    msg::{
        error::failure,
        transport::{Connection, Control, Ends, Event},
    },
    os::{cpu::NoSoftirq, task::NoIo, time::now_ms, work::Kick},
    proto::msg::{
        device::Done,
        queue::{Cursor, Stop},
        Error as Failure, Violation, NEVER,
    },
    rdma::qp::{Fault, QueuePair},
    stats,
};
use kernel::{
    prelude::*,
    sync::{atomic::Relaxed, Arc, ArcBorrow},
};

/// The session and the node of a queue. Only its work item calls these, with no spinlock held.
pub(in crate::msg) trait Owner: Send {
    /// Goes on with a frame at which the queue has stopped.
    fn receive(&self, frame: &[u8], cursor: &mut Cursor) -> Result<(), Violation>;
    /// The queue has news.
    fn poll(&self);
    /// Fails if the peer is no longer admitted. Drains a lane whose port is no longer to be used.
    fn check_admission(&self, ends: &Ends) -> Result<(), Ending>;
    /// The queue cannot go on. Its streams can move at once, but not its memory.
    fn stop(&self, why: Stop, broken_rule: Option<Violation>, ends: &Ends);
    /// No device touches any memory for the queue.
    fn down(&self);
}

/// Why a queue ends.
pub(in crate::msg) enum Ending {
    Stopped(Stop),
    Violation(Violation),
    Fault(Fault),
    Down(Error),
}

impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Down(error)
    }
}

pub(super) struct Life {
    owner: KBox<dyn Owner>,
    control: Control,
}

impl Prepared {
    /// Starts a queue that its session has taken.
    pub(in crate::msg) fn start(self, connection: Connection, owner: KBox<dyn Owner>) {
        let (queue, Connection { qp, control, .. }) = (&self.queue, connection);
        if !qp.sender.is_coherent() {
            queue.session.is_coherent.store(false, Relaxed);
        }
        queue.account.inc(stats::QUEUES);
        let mut life = queue.life.lock();
        qp.set_poller(queue.clone());
        queue.relay.redirect(Some(queue.clone()));
        let mut sending = queue.sending.lock();
        (sending.half, sending.refill) = (Some(qp.sender), Some(self.refill));
        drop(sending);
        let no_softirq = NoSoftirq::enter();
        queue.receiving.lock().half = Some(qp.receiver);
        drop(no_softirq);
        *life = Some(Life { owner, control });
        drop(life);
        queue.alert();
        queue.as_arc_borrow().call_thread();
    }
}

impl Life {
    #[cold]
    fn check_connection(&mut self, ends: &Ends) -> Result<(), Ending> {
        let _no_io = NoIo::enter();
        self.owner.check_admission(ends)?;
        loop {
            match self.control.event() {
                None => return Ok(()),
                Some(Event::Established(_)) => {}
                Some(Event::Rejected(_)) => return Err(ECONNRESET.into()),
                Some(Event::Down(error)) => return Err(error.into()),
            }
        }
    }
}

impl Queue {
    /// Works and polls for as long as that pays. Returns whether it must run again by itself.
    pub(super) fn serve(self: ArcBorrow<'_, Self>, life: &mut Life) -> Result<bool, Ending> {
        self.end_lingering();
        let mut slice_ends = None;
        loop {
            // Completions are taken after these two, so what the peer sent before it hung up counts.
            let (has_news, is_called) = (self.relay.take_news(), self.take_call());
            let is_suspect = is_called && self.check_standing()?;
            let next = self.poll_in_thread(&*life.owner, is_called, &mut slice_ends)?;
            if has_news {
                life.check_connection(&self.ends)?;
            }
            if is_called {
                self.report(&*life.owner, is_suspect && next != Next::Continue);
            }
            if next != Next::Poll {
                return Ok(next != Next::Sleep);
            }
        }
    }

    fn end_lingering(self: ArcBorrow<'_, Self>) {
        let sending = &mut *self.sending.lock();
        if sending.linger_until == NEVER {
            return;
        }
        if now_ms() < sending.linger_until {
            return self.kick_in(super::LINGER_MS);
        }
        sending.linger_until = NEVER;
        sending.machine.hurry();
        self.transmit(sending);
    }

    /// Fails if the session has stopped the queue. Returns whether the queue is suspect.
    fn check_standing(&self) -> Result<bool, Ending> {
        let machine = &self.sending.lock().machine;
        machine
            .stop()
            .map_or(Ok(machine.is_suspect()), |why| Err(Ending::Stopped(why)))
    }

    /// Tells the session what the queue has seen. A suspect one that `is_drained` is dead.
    fn report(&self, owner: &dyn Owner, is_drained: bool) {
        let mut sending = self.sending.lock();
        if is_drained {
            sending.machine.drained();
        }
        let has_news = sending.machine.has_news();
        drop(sending);
        if has_news {
            owner.poll();
        }
    }

    /// Destroys the queue pair, and only then lets the session use what the queue had borrowed.
    #[cold]
    pub(super) fn end(self: &Arc<Self>, life: &mut Option<Life>, ending: Ending) {
        let (_no_io, Some(Life { owner, control })) = (NoIo::enter(), life.take()) else {
            return;
        };
        let no_softirq = NoSoftirq::enter();
        let mut receiver = self.receiving.lock().half.take();
        drop(no_softirq);
        let (why, broken_rule) = match ending {
            Ending::Stopped(why) => (why, None),
            Ending::Violation(rule) => (Stop::Failed(Failure::Protocol), Some(rule)),
            Ending::Fault(Fault { error, .. }) | Ending::Down(error) => {
                (Stop::Failed(failure(error)), None)
            }
        };
        owner.stop(why, broken_rule, &self.ends);
        // A disconnect may have overtaken the completion that explains it.
        let fault = receiver.as_mut().and_then(|it| it.find_fault());

        let mut sending = self.sending.lock();
        let (sender, _refill) = (sending.half.take(), sending.refill.take());
        drop(sending);
        self.relay.redirect(None);
        drop(control);
        if let Some((sender, receiver)) = sender.zip(receiver) {
            let refused = fault.and_then(|it| sender.token_of(it.refused?));
            let mut remains = QueuePair { sender, receiver }.kill();
            if let Some((token, device)) = refused.zip(remains.bulk()) {
                self.sending
                    .lock()
                    .machine
                    .completed(token, Done::Refused, device);
            }
            self.teardown.take(remains);
        }
        owner.down();
        self.account.dec(stats::QUEUES);
        self.work.stop();
    }
}
