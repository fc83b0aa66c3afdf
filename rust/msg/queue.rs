// SPDX-License-Identifier: GPL-2.0

//! A queue: one queue pair of a lane, and the two locks that a message takes beside its channel's.
//!
//! | who | holds | does | module |
//! |---|---|---|---|
//! | a client, or the session | `sending` | builds and posts frames, unless a poller is at work | this one |
//! | the poller: a softirq, or the work item | `receiving`, and mostly `sending` | takes completions, makes atomic callbacks, and then posts | `completions` |
//! | the work item | `life` | polls for a while, fetches the session, and ends the queue | `polling`, `life` |
//! | [`Refill`] | nothing | makes MRs | `refill` |

mod completions;
mod life;
mod polling;
mod refill;

pub(super) use self::life::{Ending, Owner};
use self::{completions::Receiving, life::Life, refill::Refill};
use super::{
    channel::{ChannelRef, Transmitter},
    info::SessionInfo,
    transport::{Connection, Ends, Relay},
};
use crate::{
    account::Account,
    os::{
        cpu,
        time::now_ms,
        trace_msg as trace,
        work::{new_work, Disposal, Kick, Task, Work, Workqueue},
    },
    proto::msg::{
        channel::Request,
        handshake::Handshake,
        lane::VECTORS_MAX,
        queue::{self as proto, QueueHandle},
        NEVER,
    },
    rdma::qp::{DeadQueuePair, SendHalf},
    stats,
};
use kernel::{
    new_mutex, new_spinlock, new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{Atomic, Full, Relaxed},
        Arc, ArcBorrow, Mutex, SpinLock, SpinLockIrq,
    },
};

type Machine = proto::Queue<ChannelRef>;

/// How long an `Ack` waits for a frame that takes it along. The timer rounds this up to a jiffy.
const LINGER_MS: u64 = 1;
/// Attempts at a frame that find nothing to send, after which the work item takes over.
const EMPTY_MAX: u32 = 4;
/// How long a queue keeps MRs that it does not use.
const TRIM_MS: u64 = 10_000;

/// The workqueues of all queues.
pub(super) struct Workqueues {
    /// Per CPU, so that a frame goes from polling through a callback to the answer in one thread.
    pub(super) polling: Workqueue,
    pub(super) refill: Workqueue,
    pub(super) teardown: Workqueue,
}

struct Sending {
    machine: Machine,
    /// These two are there from the queue's start to its end.
    half: Option<SendHalf>,
    refill: Option<Arc<Refill>>,
    is_refilling: bool,
    /// When lazy chunks are to leave, and when to see whether the MRs have been used.
    linger_until: u64,
    trim_at: u64,
}

/// Its session keeps it until it has ended. From then on it may be dropped in any context.
#[pin_data]
pub(super) struct Queue {
    #[pin]
    sending: SpinLockIrq<Sending>,
    /// Taken in a softirq, or with softirqs off.
    #[pin]
    receiving: SpinLock<Receiving>,
    /// Only the work item takes this, once the queue has started.
    #[pin]
    life: Mutex<Option<Life>>,
    /// The work item has more to do than to poll.
    is_called: Atomic<bool>,
    /// When the device woke the work item in place of the softirq, or 0. It only guides polling.
    woken_at: Atomic<u64>,
    /// It does not look for a less crowded CPU to poll on.
    keeps_cpu: Atomic<bool>,
    relay: Arc<Relay>,
    session: Arc<SessionInfo>,
    /// The session's, a step nearer.
    account: Arc<Account>,
    pub(super) ends: Ends,
    /// Those of its device.
    numa_node: i32,
    vectors: u32,
    teardown: Arc<Disposal<DeadQueuePair>>,
    #[pin]
    work: Work<Self>,
}

/// A queue that has all its memory, and may be offered to its session.
pub(super) struct Prepared {
    pub(super) queue: Arc<Queue>,
    refill: Arc<Refill>,
}

impl Queue {
    pub(super) fn prepare(
        workqueues: &Workqueues,
        session: &Arc<SessionInfo>,
        connection: &Connection,
        handshake: &Handshake,
    ) -> Result<Prepared> {
        let teardown = Disposal::new(&workqueues.teardown)?;
        let init = pin_init!(Self {
            sending <- new_spinlock_irq!(Sending {
                machine: Machine::new(handshake),
                half: None,
                refill: None,
                is_refilling: false,
                linger_until: NEVER,
                trim_at: 0,
            }),
            receiving <- new_spinlock!(Receiving::new(connection)),
            life <- new_mutex!(None),
            is_called: Atomic::new(false),
            woken_at: Atomic::new(0),
            keeps_cpu: Atomic::new(false),
            relay: connection.relay.clone(),
            session: session.clone(),
            account: session.account.clone(),
            ends: connection.ends,
            numa_node: connection.qp.numa_node(),
            vectors: connection.qp.vectors().min(VECTORS_MAX),
            teardown,
            work <- new_work!(&workqueues.polling),
        });
        let queue = Arc::pin_init(init, GFP_KERNEL)?;
        let refill = Refill::new(&queue, &workqueues.refill)?;
        Ok(Prepared { queue, refill })
    }

    /// Has the queue check whether it is still admitted.
    pub(super) fn alert(&self) {
        self.relay.alert();
    }

    fn call_thread(self: ArcBorrow<'_, Self>) {
        self.is_called.store(true, Relaxed);
        self.kick();
    }

    fn take_call(&self) -> bool {
        self.is_called.load(Relaxed) && self.is_called.xchg(false, Full)
    }

    /// Posts what there is to post, and asks for whatever else the queue needs. It ends each hold of
    /// the lock.
    fn transmit(self: ArcBorrow<'_, Self>, sending: &mut Sending) {
        let (machine, Some(sender)) = (&mut sending.machine, sending.half.as_deref_mut()) else {
            return;
        };
        machine.retry(&mut sender.bulk);
        // Credits and send buffers bound the frames, and `EMPTY_MAX` the turns that give none.
        let mut empty = 0;
        while machine.has_frame() && empty < EMPTY_MAX {
            let Some((buffer, device)) = sender.next_frame() else {
                break;
            };
            let Some(frame) = machine.transmit(buffer, device) else {
                empty += 1;
                continue;
            };
            trace::frame(self.session.serial, true, frame.len);
            self.account.inc(stats::FRAMES_SENT);
            sender.send(frame);
        }
        sender.flush();
        if sender.bulk.take_overrun() || empty == EMPTY_MAX {
            machine.device_freed();
            self.call_thread();
        }
        if sender.bulk.pool.has_order() && !core::mem::replace(&mut sending.is_refilling, true) {
            sending.refill.iter().for_each(Kick::kick);
        }
        if machine.has_lazy_frame() && sending.linger_until == NEVER {
            sending.linger_until = now_ms() + LINGER_MS;
            self.kick_in(LINGER_MS);
        }
        if machine.wants_thread() {
            self.call_thread();
        }
    }
}

impl Transmitter for Queue {
    fn request(self: ArcBorrow<'_, Self>, request: Request) {
        let mut sending = self.sending.lock();
        sending.machine.request(request);
        self.transmit(&mut sending);
    }

    fn request_later(self: ArcBorrow<'_, Self>, request: Request) {
        self.sending.lock().machine.request(request);
        self.call_thread();
    }

    fn poll_if_dense(self: ArcBorrow<'_, Self>) {
        self.start_polling_if_dense();
    }
}

impl QueueHandle for Arc<Queue> {
    type Channel = ChannelRef;

    fn with<R>(&self, f: impl FnOnce(&mut Machine) -> R) -> R {
        let (sending, now) = (&mut *self.sending.lock(), now_ms());
        let result = f(&mut sending.machine);
        // The session's ticks bring an idle queue here.
        if let Some(sender) = sending.half.as_mut().filter(|_| now >= sending.trim_at) {
            sender.bulk.pool.trim();
            sending.trim_at = now + TRIM_MS;
        }
        self.as_arc_borrow().transmit(sending);
        if sending.machine.stop().is_some() || sending.machine.is_suspect() {
            self.as_arc_borrow().call_thread();
        }
        result
    }

    fn reference(&self) -> Arc<dyn Transmitter> {
        self.clone()
    }

    fn vector_for(&self, cpu: u32) -> u32 {
        cpu::place_of(cpu, self.numa_node, self.vectors)
            .or(cpu.checked_rem(self.vectors))
            .unwrap_or(0)
    }

    fn keep_cpu(&self) {
        self.keeps_cpu.store(true, Relaxed);
    }
}

impl Task for Queue {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let mut life = this.life.lock();
        match (*life)
            .as_mut()
            .map(|life| this.as_arc_borrow().serve(life))
        {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) if this.work.is_on_wrong_cpu() => this.kick_in(0),
            Some(Ok(true)) => this.kick(),
            Some(Err(ending)) => this.end(&mut life, ending),
        }
    }
}
