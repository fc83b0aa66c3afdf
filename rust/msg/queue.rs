// SPDX-License-Identifier: GPL-2.0

//! A queue: one queue pair of a lane, with the protocol's state for it.
//!
//! The *poller* is the context that takes the queue's completions: the CQ's softirq, or with
//! softirqs off the queue's work item or a client's thread. These contexts use a queue:
//!
//! | context | holds | does | module |
//! |---|---|---|---|
//! | a sender, or the session | `sending` | posts frames, unless the poller is active | this |
//! | the poller | `receiving`, mostly `sending` | handles completions, then posts | `completions` |
//! | the work item | `worker` | polls, calls the session, ends the queue | `polling`, `worker` |
//! | a client's thread | `caller` | polls in place of the softirq | `caller` |
//! | [`MrRefill`] | `sending`, briefly | makes and frees MRs | `refill` |

mod caller;
mod completions;
mod polling;
mod refill;
mod worker;

pub(super) use self::worker::{EndReason, QueueOwner};
use self::{
    caller::CallerSlot, completions::ReceiveState, polling::AfterPoll, refill::MrRefill,
    worker::WorkerState,
};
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

/// How long a lazy `Ack` waits to share a frame. The timer rounds this up to a jiffy.
const LINGER_MS: u64 = 1;
/// After so many attempts that yield no frame, [`Queue::transmit`] leaves the rest to the work
/// item.
const EMPTY_ATTEMPTS_MAX: u32 = 4;
/// The interval at which a queue frees the MRs that it has not needed.
const TRIM_MS: u64 = 10_000;

/// The workqueues that all queues share.
pub(super) struct QueueWorkqueues {
    /// Runs the queues' own work items. It is per CPU, so that one thread can poll for a frame,
    /// make the callback and send the answer.
    pub(super) polling: Workqueue,
    pub(super) refill: Workqueue,
    pub(super) teardown: Workqueue,
}

struct SendState {
    proto: ProtoQueue,
    /// `sender` and `refill` are present from the queue's start to its end.
    sender: Option<SendHalf>,
    refill: Option<Arc<MrRefill>>,
    /// `refill` has been kicked or has set its timer, and has not yet found the pool satisfied.
    is_refilling: bool,
    /// When to send the lazy `Ack`s, or [`NEVER`].
    linger_until: u64,
    /// When next to free unused MRs.
    trim_at: u64,
}

/// One queue of a lane. Its session keeps it until it has ended. From then on it may be dropped in
/// any context.
#[pin_data]
pub(super) struct Queue {
    /// Taken in any context.
    #[pin]
    sending: SpinLockIrq<SendState>,
    /// Taken in a softirq, or with softirqs off.
    #[pin]
    receiving: SpinLock<ReceiveState>,
    /// Present from the queue's start to its end. After the start, only the work item takes this
    /// lock.
    #[pin]
    worker: Mutex<Option<WorkerState>>,
    /// The work item has more to do than to poll: it has to transmit, or to call the session.
    has_work: Atomic<bool>,
    /// When the device woke the work item instead of the softirq, or 0. Only the polling policy
    /// uses this.
    woken_at: Atomic<u64>,
    caller: CallerSlot,
    /// A channel has asked for this queue's CPU, so contention does not move the polling elsewhere.
    is_pinned: Atomic<bool>,
    waker: Arc<ConnectionWaker>,
    session: Arc<SessionInfo>,
    /// The session's account, kept here to save a load for each frame.
    account: Arc<Account>,
    pub(super) ends: ConnectionEnds,
    /// The device's NUMA node.
    numa_node: i32,
    /// The number of the device's completion vectors that Ferry uses.
    vectors: u32,
    teardown: Arc<Disposal<DeadQueuePair>>,
    #[pin]
    work: Work<Self>,
}

/// A queue that has all its memory, so that starting it cannot fail once its session has taken it.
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
                sender: None,
                refill: None,
                is_refilling: false,
                linger_until: NEVER,
                trim_at: 0,
            }),
            receiving <- new_spinlock!(ReceiveState::new(connection)),
            worker <- new_mutex!(None),
            has_work: Atomic::new(false),
            woken_at: Atomic::new(0),
            caller: CallerSlot::default(),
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

    /// Makes the work item check that the policy still allows the queue's peer and port.
    pub(super) fn recheck_admission(&self) {
        self.waker.notify();
    }

    fn wake_worker(self: ArcBorrow<'_, Self>) {
        self.has_work.store(true, Relaxed);
        self.kick();
    }

    fn take_has_work(&self) -> bool {
        self.has_work.load(Relaxed) && self.has_work.xchg(false, Full)
    }

    /// Posts the frames that are ready, and kicks the work items and the timer as needed. Call this
    /// after changing `sending`, before releasing the lock.
    fn transmit(self: ArcBorrow<'_, Self>, sending: &mut SendState) {
        let proto = &mut sending.proto;
        let Some(sender) = sending.sender.as_deref_mut() else {
            return;
        };
        proto.retry_refused(&mut sender.bulk);
        // The loop is bounded, since each frame uses up a credit and a send buffer.
        let mut empty_attempts = 0;
        while proto.has_frame() && empty_attempts < EMPTY_ATTEMPTS_MAX {
            let Some((buffer, device)) = sender.next_frame() else {
                break;
            };
            let Some(frame) = proto.poll_transmit(buffer, device) else {
                empty_attempts += 1;
                continue;
            };
            trace::frame(self.session.serial, true, frame.len);
            self.account.inc(stats::FRAMES_SENT);
            sender.send(frame);
        }
        sender.flush();
        // Both limits keep interrupts from staying off for long. No completion will resume the work
        // that they cut short, so the work item has to.
        if sender.bulk.take_bounce_limit_hit() || empty_attempts == EMPTY_ATTEMPTS_MAX {
            proto.handle_device_room();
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

    fn poll_in_caller(
        self: ArcBorrow<'_, Self>,
        max_us: u32,
        done: &mut dyn FnMut() -> bool,
    ) -> bool {
        self.poll_until(max_us, done)
    }
}

impl QueueHandle for Arc<Queue> {
    type Channel = ChannelRef;

    fn with<R>(&self, f: impl FnOnce(&mut ProtoQueue) -> R) -> R {
        let sending = &mut *self.sending.lock();
        let now = now_ms();
        let result = f(&mut sending.proto);
        // Trimming needs no timer, because the session's ticks bring even an idle queue here.
        if now >= sending.trim_at {
            if let Some(sender) = &mut sending.sender {
                sender.bulk.pool.trim();
                sending.trim_at = now + TRIM_MS;
            }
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
        cpu::spread_index_of(cpu, self.numa_node, self.vectors)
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
        let mut guard = this.worker.lock();
        let Some(worker) = &mut *guard else {
            return;
        };
        match this.as_arc_borrow().run_worker(worker) {
            Ok(AfterPoll::Sleep) => {}
            // Only a kick from the timer can move a running work item to another CPU.
            Ok(_) if this.work.is_on_wrong_cpu() => this.kick_in(0),
            Ok(_) => this.kick(),
            Err(end_reason) => this.end(&mut guard, end_reason),
        }
    }
}
