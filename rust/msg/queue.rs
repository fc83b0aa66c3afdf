// SPDX-License-Identifier: GPL-2.0

//! A queue: one queue pair of a lane, and the two locks that a message takes beside its channel's.
//!
//! | who | holds | does | module |
//! |---|---|---|---|
//! | a client, or the session | `sending` | builds and posts frames, unless a poller is at work | this one |
//! | the poller: a softirq, or the work item | `receiving`, and mostly `sending` | takes completions, makes atomic callbacks, and then posts | `completions` |
//! | the work item | `worker` | polls for a while, fetches the session, and ends the queue | `polling`, `worker` |
//! | [`MrRefill`] | nothing | makes MRs | `refill` |

mod completions;
mod polling;
mod refill;
mod worker;

pub(super) use self::worker::{EndReason, QueueOwner};
use self::{completions::ReceiveState, refill::MrRefill, worker::WorkerState};
use super::{
    channel::{ChannelRef, Transmitter},
    connection::{Connection, ConnectionEnds, ConnectionWaker},
    info::SessionInfo,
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
        channel::ScheduleRequest,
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

type ProtoQueue = proto::Queue<ChannelRef>;

/// How long an `Ack` waits for a frame that takes it along. The timer rounds this up to a jiffy.
const LINGER_MS: u64 = 1;
/// Attempts at a frame that find nothing to send, after which the work item takes over.
const EMPTY_MAX: u32 = 4;
/// How long a queue keeps MRs that it does not use.
const TRIM_MS: u64 = 10_000;

/// The workqueues of all queues.
pub(super) struct QueueWorkqueues {
    /// Per CPU, so that a frame goes from polling through a callback to the answer in one thread.
    pub(super) polling: Workqueue,
    pub(super) refill: Workqueue,
    pub(super) teardown: Workqueue,
}

struct SendState {
    proto: ProtoQueue,
    /// These two are there from the queue's start to its end.
    half: Option<SendHalf>,
    refill: Option<Arc<MrRefill>>,
    is_refilling: bool,
    /// When lazy chunks are to leave, and when to see whether the MRs have been used.
    linger_until: u64,
    trim_at: u64,
}

/// Its session keeps it until it has ended. From then on it may be dropped in any context.
#[pin_data]
pub(super) struct Queue {
    #[pin]
    sending: SpinLockIrq<SendState>,
    /// Taken in a softirq, or with softirqs off.
    #[pin]
    receiving: SpinLock<ReceiveState>,
    /// Only the work item takes this, once the queue has started.
    #[pin]
    worker: Mutex<Option<WorkerState>>,
    /// The work item has more to do than to poll.
    has_work: Atomic<bool>,
    /// When the device woke the work item in place of the softirq, or 0. It only guides polling.
    woken_at: Atomic<u64>,
    /// It does not look for a less crowded CPU to poll on.
    is_pinned: Atomic<bool>,
    waker: Arc<ConnectionWaker>,
    session: Arc<SessionInfo>,
    /// The session's, a step nearer.
    account: Arc<Account>,
    pub(super) ends: ConnectionEnds,
    /// Those of its device.
    numa_node: i32,
    vectors: u32,
    teardown: Arc<Disposal<DeadQueuePair>>,
    #[pin]
    work: Work<Self>,
}

/// A queue that has all its memory, and may be offered to its session.
pub(super) struct PreparedQueue {
    pub(super) queue: Arc<Queue>,
    refill: Arc<MrRefill>,
}

impl Queue {
    pub(super) fn prepare(
        workqueues: &QueueWorkqueues,
        session: &Arc<SessionInfo>,
        connection: &Connection,
        handshake: &Handshake,
    ) -> Result<PreparedQueue> {
        let teardown = Disposal::new(&workqueues.teardown)?;
        let init = pin_init!(Self {
            sending <- new_spinlock_irq!(SendState {
                proto: ProtoQueue::new(handshake),
                half: None,
                refill: None,
                is_refilling: false,
                linger_until: NEVER,
                trim_at: 0,
            }),
            receiving <- new_spinlock!(ReceiveState::new(connection)),
            worker <- new_mutex!(None),
            has_work: Atomic::new(false),
            woken_at: Atomic::new(0),
            is_pinned: Atomic::new(false),
            waker: connection.waker.clone(),
            session: session.clone(),
            account: session.account.clone(),
            ends: connection.ends,
            numa_node: connection.qp.numa_node(),
            vectors: connection.qp.vectors().min(VECTORS_MAX),
            teardown,
            work <- new_work!(&workqueues.polling),
        });
        let queue = Arc::pin_init(init, GFP_KERNEL)?;
        let refill = MrRefill::new(&queue, &workqueues.refill)?;
        Ok(PreparedQueue { queue, refill })
    }

    /// Has the queue check whether it is still admitted.
    pub(super) fn recheck_admission(&self) {
        self.waker.notify();
    }

    fn wake_worker(self: ArcBorrow<'_, Self>) {
        self.has_work.store(true, Relaxed);
        self.kick();
    }

    fn take_work(&self) -> bool {
        self.has_work.load(Relaxed) && self.has_work.xchg(false, Full)
    }

    /// Posts what there is to post, and asks for whatever else the queue needs. It ends each hold of
    /// the lock.
    fn transmit(self: ArcBorrow<'_, Self>, sending: &mut SendState) {
        let (proto, Some(sender)) = (&mut sending.proto, sending.half.as_deref_mut()) else {
            return;
        };
        proto.retry_refused(&mut sender.bulk);
        // Credits and send buffers bound the frames, and `EMPTY_MAX` the turns that give none.
        let mut empty = 0;
        while proto.has_frame() && empty < EMPTY_MAX {
            let Some((buffer, device)) = sender.next_frame() else {
                break;
            };
            let Some(frame) = proto.poll_transmit(buffer, device) else {
                empty += 1;
                continue;
            };
            trace::frame(self.session.serial, true, frame.len);
            self.account.inc(stats::FRAMES_SENT);
            sender.send(frame);
        }
        sender.flush();
        if sender.bulk.take_bounce_limit_hit() || empty == EMPTY_MAX {
            proto.on_device_room();
            self.wake_worker();
        }
        if sender.bulk.pool.needs_refill() && !core::mem::replace(&mut sending.is_refilling, true) {
            sending.refill.iter().for_each(Kick::kick);
        }
        if proto.has_lazy_frame() && sending.linger_until == NEVER {
            sending.linger_until = now_ms() + LINGER_MS;
            self.kick_in(LINGER_MS);
        }
        if proto.needs_thread() {
            self.wake_worker();
        }
    }
}

impl Transmitter for Queue {
    fn schedule(self: ArcBorrow<'_, Self>, request: ScheduleRequest) {
        let mut sending = self.sending.lock();
        sending.proto.handle_schedule_request(request);
        self.transmit(&mut sending);
    }

    fn schedule_later(self: ArcBorrow<'_, Self>, request: ScheduleRequest) {
        self.sending.lock().proto.handle_schedule_request(request);
        self.wake_worker();
    }

    fn poll_if_dense(self: ArcBorrow<'_, Self>) {
        self.start_polling_if_dense();
    }
}

impl QueueHandle for Arc<Queue> {
    type Channel = ChannelRef;

    fn with<R>(&self, f: impl FnOnce(&mut ProtoQueue) -> R) -> R {
        let (sending, now) = (&mut *self.sending.lock(), now_ms());
        let result = f(&mut sending.proto);
        // The session's ticks bring an idle queue here.
        if let Some(sender) = sending.half.as_mut().filter(|_| now >= sending.trim_at) {
            sender.bulk.pool.trim();
            sending.trim_at = now + TRIM_MS;
        }
        self.as_arc_borrow().transmit(sending);
        if sending.proto.stop_reason().is_some() || sending.proto.is_suspect() {
            self.as_arc_borrow().wake_worker();
        }
        result
    }

    fn queue_ref(&self) -> Arc<dyn Transmitter> {
        self.clone()
    }

    fn vector_for(&self, cpu: u32) -> u32 {
        cpu::place_of(cpu, self.numa_node, self.vectors)
            .or(cpu.checked_rem(self.vectors))
            .unwrap_or(0)
    }

    fn pin_to_cpu(&self) {
        self.is_pinned.store(true, Relaxed);
    }
}

impl Task for Queue {
    fn work(&self) -> &Work<Self> {
        &self.work
    }

    fn run(this: &Arc<Self>) {
        let mut worker = this.worker.lock();
        match (*worker)
            .as_mut()
            .map(|worker| this.as_arc_borrow().run_worker(worker))
        {
            None | Some(Ok(false)) => {}
            Some(Ok(true)) if this.work.is_on_wrong_cpu() => this.kick_in(0),
            Some(Ok(true)) => this.kick(),
            Some(Err(end_reason)) => this.end(&mut worker, end_reason),
        }
    }
}
