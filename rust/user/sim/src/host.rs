// SPDX-License-Identifier: GPL-2.0

//! The simulator's implementations of the traits that the protocol needs from its host.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use ferry_proto::proto::msg::channel::{Channel, ChannelHandle, OpAction, ScheduleRequest, Wakes};
use ferry_proto::proto::msg::queue::{Queue, QueueHandle};
use ferry_proto::proto::msg::{self, Error, Host, Memory, Operation, Time};

/// Completion vectors of each device.
const VECTORS: u32 = 2;

pub struct SimHost;

impl Host for SimHost {
    type Array<T> = Vec<T>;
    type Block<T> = Vec<T>;
    type Memory = Buffer;
    type Op = Op;
    type Buffer = Buffer;
    type Handler = ();
    /// The index of the queue's QP.
    type QueueRef = usize;

    fn alloc_block<T>(len: usize, fill: impl FnMut() -> T) -> Result<Vec<T>, Error> {
        Self::alloc_array(len, fill)
    }

    fn alloc_array<T>(len: usize, fill: impl FnMut() -> T) -> Result<Vec<T>, Error> {
        Ok(std::iter::repeat_with(fill).take(len).collect())
    }
}

/// Bytes that depend on `seed` and on their position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

#[derive(Debug, Default)]
struct Pages {
    bytes: RefCell<Vec<u8>>,
    mappings: Cell<u32>,
    /// The memory has been given back to its client.
    released: Cell<bool>,
    /// The number of bytes that have been written to the peer.
    landed: Cell<usize>,
    /// The memory is the source of a write to a region.
    is_write_source: Cell<bool>,
}

/// A client's memory. It panics if a device or the protocol can reach it at the wrong time.
#[derive(Clone, Debug, Default)]
pub struct Buffer(Rc<Pages>);

impl Buffer {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Rc::new(Pages {
            bytes: bytes.into(),
            ..Pages::default()
        }))
    }

    /// Gives the memory back to its client.
    pub fn release(&self) -> Vec<u8> {
        let mappings = self.0.mappings.get();
        assert_eq!(mappings, 0, "memory given back while it is mapped");
        assert!(!self.0.released.replace(true), "memory given back twice");
        self.0.bytes.borrow().clone()
    }

    /// Marks the memory as the source of a write to a region.
    pub fn mark_write_source(&self) {
        self.0.is_write_source.set(true);
    }

    /// Whether the memory's write to a region has completed, and so must not land any more.
    pub fn is_write_completed(&self) -> bool {
        self.0.is_write_source.get() && self.0.released.get()
    }

    pub fn map(&self, offset: u32, len: u32) -> Mapping {
        assert!(!self.0.released.get(), "mapping after the release");
        assert!(
            len > 0 && offset + len <= self.size(),
            "mapping out of range"
        );
        self.0.mappings.set(self.0.mappings.get() + 1);
        Mapping {
            buffer: self.clone(),
            start: offset as usize,
            len: len as usize,
        }
    }

    /// Records that the bytes up to `end` have been written to the peer.
    pub fn land(&self, end: usize) {
        self.0.landed.set(self.0.landed.get().max(end));
    }

    pub fn has_landed(&self) -> bool {
        self.0.landed.get() == self.size() as usize
    }
}

impl Memory for Buffer {
    const STRIPE_MIN: u32 = 512;
    const COPIED_MAX: u32 = 700;
    const LOAN_MAX: u32 = 8192;

    fn size(&self) -> u32 {
        self.0.bytes.borrow().len() as u32
    }

    /// One size in 16 stands for memory that the CPU cannot copy.
    fn is_copyable(&self) -> bool {
        self.size() % 16 != 7
    }

    fn read(&self, offset: u32, to: &mut [u8]) {
        assert!(!self.0.released.get() && self.is_copyable(), "a stray read");
        to.copy_from_slice(&self.0.bytes.borrow()[offset as usize..][..to.len()]);
    }

    fn write(&self, offset: u32, from: &[u8]) {
        // Unmapping a bounce buffer would undo the write.
        let is_free = !self.0.released.get() && self.0.mappings.get() == 0;
        let is_allowed = is_free && self.is_copyable();
        assert!(from.is_empty() || is_allowed, "a stray write");
        let mut bytes = self.0.bytes.borrow_mut();
        let room = bytes.iter_mut().skip(offset as usize);
        room.zip(from).for_each(|(to, from)| *to = *from);
    }
}

impl msg::Buffer for Buffer {
    type Memory = Self;

    fn memory(&self) -> &Self {
        self
    }
}

/// A range of a buffer that a device can reach until this is dropped.
pub struct Mapping {
    buffer: Buffer,
    start: usize,
    len: usize,
}

impl Mapping {
    pub fn bytes(&self) -> RefMut<'_, [u8]> {
        RefMut::map(self.buffer.0.bytes.borrow_mut(), |all| {
            &mut all[self.start..][..self.len]
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.buffer.0.mappings.set(self.buffer.0.mappings.get() - 1);
    }
}

#[derive(Debug, Default)]
pub struct Op {
    /// The operation's index in the history.
    pub entry: usize,
    pub data: Vec<u8>,
    pub bulk: Buffer,
    pub reply: Vec<u8>,
    pub reply_bulk: Buffer,
}

impl Operation for Op {
    type Memory = Buffer;
    type Cookie = Self;

    fn into_cookie(self) -> Self {
        self
    }

    fn data(&self) -> &[u8] {
        &self.data
    }

    fn bulk(&self) -> &Buffer {
        &self.bulk
    }

    fn reply(&mut self) -> &mut [u8] {
        &mut self.reply
    }

    fn reply_bulk(&self) -> &Buffer {
        &self.reply_bulk
    }
}

/// What a channel or a queue has asked of its host.
pub enum Wake {
    /// The wake-ups that this client's channel needs.
    Channel(usize, Wakes),
    /// A channel asks the queue of this QP to schedule it.
    Request(usize, ScheduleRequest),
    /// The queue of this QP has work.
    Qp(usize),
}

pub type WakeList = Rc<RefCell<Vec<Wake>>>;

/// A reference to a channel. The `RefCell` stands for the channel's lock.
#[derive(Clone)]
pub struct SharedChannel {
    pub client: usize,
    channel: Rc<RefCell<Channel<SimHost>>>,
    wakes: WakeList,
}

impl SharedChannel {
    pub fn new(client: usize, mut channel: Channel<SimHost>, wakes: &WakeList) -> Self {
        let buffers = msg::channel::ChannelBuffers::initial(channel.config());
        channel.init((), &mut buffers.expect("a valid config"));
        Self {
            client,
            channel: Rc::new(channel.into()),
            wakes: wakes.clone(),
        }
    }

    pub fn submit(&self, action: OpAction, op: Op, deadline: Time) -> Result<(), Error> {
        self.update(|channel| channel.submit(action, op, deadline))
    }

    /// Reads the channel without collecting its wake-ups.
    pub fn peek<R>(&self, f: impl FnOnce(&Channel<SimHost>) -> R) -> R {
        f(&self.channel.borrow())
    }
}

impl ChannelHandle for SharedChannel {
    type Host = SimHost;

    fn with<R>(&self, f: impl FnOnce(&mut Channel<SimHost>) -> R) -> R {
        let mut channel = self.channel.borrow_mut();
        let result = f(&mut channel);
        let wakes = channel.poll_wakes();
        if wakes != Wakes::default() {
            let wake = Wake::Channel(self.client, wakes);
            self.wakes.borrow_mut().push(wake);
        }
        result
    }

    fn update<R>(&self, f: impl FnOnce(&mut Channel<SimHost>) -> R) -> R {
        let result = self.with(f);
        while let Some((qp, request)) = self.channel.borrow_mut().poll_schedule_request() {
            self.wakes.borrow_mut().push(Wake::Request(qp, request));
            if request.is_last {
                break;
            }
        }
        result
    }

    fn cpu(&self) -> u32 {
        self.client as u32
    }
}

/// A reference to a queue. The `RefCell` stands for the queue's lock.
#[derive(Clone)]
pub struct SharedQueue {
    qp: usize,
    queue: Rc<RefCell<Queue<SharedChannel>>>,
    wakes: WakeList,
}

impl SharedQueue {
    pub fn new(qp: usize, queue: Queue<SharedChannel>, wakes: &WakeList) -> Self {
        Self {
            qp,
            queue: Rc::new(queue.into()),
            wakes: wakes.clone(),
        }
    }

    /// Borrows the queue. Unlike [`QueueHandle::with`], this does not wake the queue's QP.
    pub fn lock(&self) -> RefMut<'_, Queue<SharedChannel>> {
        self.queue.borrow_mut()
    }
}

impl QueueHandle for SharedQueue {
    type Channel = SharedChannel;

    fn with<R>(&self, f: impl FnOnce(&mut Queue<SharedChannel>) -> R) -> R {
        let mut queue = self.queue.borrow_mut();
        let result = f(&mut queue);
        let has_work = queue.has_frame() || queue.has_lazy_frame() || queue.has_retry();
        if has_work || queue.needs_thread() || queue.is_suspect() || queue.stop_reason().is_some() {
            self.wakes.borrow_mut().push(Wake::Qp(self.qp));
        }
        result
    }

    fn queue_ref(&self) -> usize {
        self.qp
    }

    fn vector_for(&self, cpu: u32) -> u32 {
        cpu % VECTORS
    }
}
