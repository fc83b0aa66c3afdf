// SPDX-License-Identifier: GPL-2.0

//! The types that the simulator lends to the protocol.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use ferry_proto::proto::msg::channel::{Channel, ChannelHandle, ScheduleRequest, Wakes};
use ferry_proto::proto::msg::queue::{Queue, QueueHandle};
use ferry_proto::proto::msg::{self, Error, Host, Memory, Operation};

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
    /// The index of its port.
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
    released: Cell<bool>,
    landed: Cell<usize>,
    is_watched: Cell<bool>,
}

/// A client's memory, which notices when a device could reach it at the wrong time.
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
        assert_eq!(
            self.0.mappings.get(),
            0,
            "memory given back while a device can reach it"
        );
        assert!(!self.0.released.replace(true), "memory given back twice");
        self.0.bytes.borrow().clone()
    }

    /// It is written to a region, and so must not land once it has been given back.
    pub fn watch(&self) {
        self.0.is_watched.set(true);
    }

    pub fn is_late(&self) -> bool {
        self.0.is_watched.get() && self.0.released.get()
    }

    pub fn map(&self, offset: u32, len: u32) -> Mapping {
        assert!(
            !self.0.released.get(),
            "memory mapped after it was given back"
        );
        assert!(
            len > 0 && offset + len <= self.size(),
            "mapping outside the memory"
        );
        self.0.mappings.set(self.0.mappings.get() + 1);
        Mapping {
            buffer: self.clone(),
            start: offset as usize,
            len: len as usize,
        }
    }

    /// Notes that its bytes up to `end` have been written to the peer.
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
        assert!(
            from.is_empty() || (is_free && self.is_copyable()),
            "a stray write"
        );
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
    /// Its entry in the ledger.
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
    /// With the client.
    Channel(usize, Wakes),
    /// With the port that it is for.
    Request(usize, ScheduleRequest),
    Port(usize),
}

pub type WakeList = Rc<RefCell<Vec<Wake>>>;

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

    /// Looks at the channel, which wakes nobody.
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
            self.wakes
                .borrow_mut()
                .push(Wake::Channel(self.client, wakes));
        }
        result
    }

    fn update<R>(&self, f: impl FnOnce(&mut Channel<SimHost>) -> R) -> R {
        let result = self.with(f);
        while let Some((port, request)) = self.channel.borrow_mut().poll_schedule_request() {
            self.wakes.borrow_mut().push(Wake::Request(port, request));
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

#[derive(Clone)]
pub struct SharedQueue {
    port: usize,
    pub queue: Rc<RefCell<Queue<SharedChannel>>>,
    wakes: WakeList,
}

impl SharedQueue {
    pub fn new(port: usize, queue: Queue<SharedChannel>, wakes: &WakeList) -> Self {
        Self {
            port,
            queue: Rc::new(queue.into()),
            wakes: wakes.clone(),
        }
    }
}

impl QueueHandle for SharedQueue {
    type Channel = SharedChannel;

    fn with<R>(&self, f: impl FnOnce(&mut Queue<SharedChannel>) -> R) -> R {
        let mut queue = self.queue.borrow_mut();
        let result = f(&mut queue);
        let has_work = queue.has_frame() || queue.has_lazy_frame() || queue.has_retry();
        if has_work || queue.needs_thread() || queue.is_suspect() || queue.stop_reason().is_some() {
            self.wakes.borrow_mut().push(Wake::Port(self.port));
        }
        result
    }

    fn queue_ref(&self) -> usize {
        self.port
    }

    fn vector_for(&self, cpu: u32) -> u32 {
        cpu % VECTORS
    }
}
