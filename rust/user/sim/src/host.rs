// SPDX-License-Identifier: GPL-2.0

//! The types that the simulator lends to the protocol.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;

use ferry_proto::proto::msg::channel::{Channel, Request, Wakes};
use ferry_proto::proto::msg::session::Handle;
use ferry_proto::proto::msg::{Error, Host, Memory, Operation};

pub struct Simulated;

impl Host for Simulated {
    type Array<T> = Vec<T>;
    type Memory = Buffer;
    type Op = Op;

    fn array<T>(len: usize, fill: impl FnMut() -> T) -> Result<Vec<T>, Error> {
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

    pub fn is_released(&self) -> bool {
        self.0.released.get()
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
    const STRIP_MIN: u32 = 512;

    fn size(&self) -> u32 {
        self.0.bytes.borrow().len() as u32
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

/// The wake-ups that channels have asked for, by client.
pub type WakeList = Rc<RefCell<Vec<(usize, Wakes, Option<Request>)>>>;

#[derive(Clone)]
pub struct SharedChannel {
    pub client: usize,
    channel: Rc<RefCell<Channel<Simulated>>>,
    wakes: WakeList,
}

impl SharedChannel {
    pub fn new(client: usize, channel: Channel<Simulated>, wakes: &WakeList) -> Self {
        Self {
            client,
            channel: Rc::new(channel.into()),
            wakes: wakes.clone(),
        }
    }
}

impl Handle for SharedChannel {
    type Host = Simulated;

    fn with<R>(&self, f: impl FnOnce(&mut Channel<Simulated>) -> R) -> R {
        let mut channel = self.channel.borrow_mut();
        let result = f(&mut channel);
        let (wakes, request) = (channel.wakes(), channel.request());
        if wakes != Wakes::default() || request.is_some() {
            self.wakes.borrow_mut().push((self.client, wakes, request));
        }
        result
    }
}
