// SPDX-License-Identifier: GPL-2.0

//! The ioctls of a `SOCK_SEQPACKET` socket: segments, transfers and signals.
//!
//! A segment is a region of the socket's channel, in pages that the kernel allocates and the
//! program maps. Nothing of the program's own memory is pinned, so a transfer copies its data.

use super::{
    outbound::{Chunk, ChunkTag},
    Connection, Events, Phase, State,
};
use crate::{
    os::{
        constants::*, new_bh_lock, wait_killable, wake_killable, BhLock, EventFd, OpenSocket, Wake,
    },
    users::Charge,
    wire,
};
use core::mem::take;
use ferry::{Access, ChannelRef, Region, SharedMemory};
use kernel::{
    mm::virt::{flags, VmaNew},
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc,
    uaccess::UserSlice,
};

/// The distance between segments, as `mmap()` addresses them.
const MAP_STRIDE: u64 = FERRY_SEGMENT_MAX as u64;

/// `struct ferry_segment`.
#[derive(FromBytes, IntoBytes, zerocopy_derive::Immutable)]
#[repr(C)]
struct ExportRequest {
    size: u64,
    access: u32,
    reserved: u32,
    key: u64,
    map_offset: u64,
}

/// `struct ferry_transfer`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct TransferRequest {
    key: u64,
    offset: u64,
    address: u64,
    length: u64,
}

static_assert!(size_of::<ExportRequest>() == size_of::<ferry_segment>());
static_assert!(size_of::<TransferRequest>() == size_of::<ferry_transfer>());

fn read_argument<T: FromBytes + IntoBytes>(argument: UserPtr) -> Result<T> {
    let mut value = T::new_zeroed();
    UserSlice::new(argument, size_of::<T>())
        .reader()
        .read_slice(value.as_mut_bytes())?;
    Ok(value)
}

/// Memory that counts against its user while it is exported or mapped.
pub(crate) struct Segment {
    memory: Arc<SharedMemory>,
    _charge: Charge,
}

struct Export {
    region: Region,
    segment: Arc<Segment>,
    map_offset: u64,
}

/// What a connection exports. `mmap()` takes the lock, so the program's memory is not touched
/// under it.
#[derive(Default)]
pub(super) struct Segments {
    exports: KVec<Export>,
    next_map_offset: u64,
}

/// Where an operation comes back to the ioctl that waits for it.
#[pin_data]
pub(super) struct Transfer {
    #[pin]
    completed: BhLock<Option<KBox<Chunk>>>,
    /// The operation outlives an ioctl whose task is killed.
    _charge: Charge,
}

impl Transfer {
    pub(super) fn complete(&self, operation: KBox<Chunk>) {
        *self.completed.lock() = Some(operation);
        wake_killable(self);
    }
}

/// The part of the ioctls that is under the connection's spinlock.
#[derive(Default)]
pub(super) struct Signals {
    eventfd: Option<EventFd>,
    /// A signal has come while there was no eventfd.
    is_pending: bool,
    /// An ioctl waits for the channel to become writable.
    has_waiter: bool,
}

impl Signals {
    pub(super) fn deliver(&mut self) {
        match &self.eventfd {
            Some(eventfd) => eventfd.signal(),
            None => self.is_pending = true,
        }
    }
}

impl State {
    /// The channel may take calls that it has refused.
    pub(super) fn handle_writable_for_ioctls(&mut self) {
        if take(&mut self.signals.has_waiter) {
            self.wake(Wake::Ioctls);
        }
    }

    /// Fails with `EAGAIN` while the channel of an accepted socket is not connected yet.
    fn channel_for_ioctl(&self) -> Result<&ChannelRef<Events>> {
        match (self.phase, &self.channel) {
            (Phase::Connecting, _) => Err(ENOTCONN),
            (Phase::Open, Some(_)) if !self.outbound.has_started() => Err(EAGAIN),
            (Phase::Open, Some(channel)) => Ok(channel),
            _ => Err(EPIPE),
        }
    }
}

impl Connection {
    /// Makes a call on the channel, and waits for as long as it fails with `EAGAIN`.
    fn call_channel<R>(
        &self,
        open: OpenSocket<'_>,
        mut call: impl FnMut(&ChannelRef<Events>) -> Result<R>,
    ) -> Result<R> {
        let mut result = Err(EAGAIN);
        open.wait_forever(|| {
            let mut state = self.lock();
            result = state.channel_for_ioctl().and_then(&mut call);
            let has_to_wait = matches!(result, Err(EAGAIN));
            state.signals.has_waiter |= has_to_wait;
            !has_to_wait
        })?;
        result
    }

    fn charge(&self, bytes: usize) -> Result<Charge> {
        let mut charge = self.lock().payer.as_ref().ok_or(ENOTCONN)?.empty_charge();
        charge.set(bytes)?;
        Ok(charge)
    }

    fn export(&self, open: OpenSocket<'_>, argument: UserPtr) -> Result {
        let mut request: ExportRequest = read_argument(argument)?;
        const READ_WRITE: u32 = FERRY_SEGMENT_READ | FERRY_SEGMENT_WRITE;
        let access = match (request.access, request.reserved) {
            (FERRY_SEGMENT_READ, 0) => Access::Read,
            (FERRY_SEGMENT_WRITE, 0) => Access::Write,
            (READ_WRITE, 0) => Access::ReadWrite,
            _ => return Err(EINVAL),
        };
        let size = checked_size(request.size)?;
        let segment = Segment {
            _charge: self.charge(size.next_multiple_of(PAGE_SIZE))?,
            memory: SharedMemory::new(size, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?,
        };
        let segment = Arc::new(segment, GFP_KERNEL_ACCOUNT)?;
        let region = self.call_channel(open, |channel| channel.export(&segment.memory, access))?;
        request.key = region.key();
        {
            let mut segments = self.segments.lock();
            let map_offset = segments.next_map_offset;
            segments.next_map_offset = map_offset.checked_add(MAP_STRIDE).ok_or(ENOSPC)?;
            request.map_offset = map_offset;
            segments.exports.push(
                Export {
                    region,
                    segment,
                    map_offset,
                },
                GFP_KERNEL_ACCOUNT,
            )?;
        }
        let mut writer = UserSlice::new(argument, size_of_val(&request)).writer();
        writer
            .write_slice(request.as_bytes())
            .inspect_err(|_| _ = self.revoke(request.key))
    }

    fn revoke(&self, key: u64) -> Result {
        let mut segments = self.segments.lock();
        let index = segments
            .exports
            .iter()
            .position(|export| export.region.key() == key);
        let export = segments.exports.remove(index.ok_or(ENOKEY)?)?;
        // Revoking waits for the peer.
        drop(segments);
        drop(export);
        Ok(())
    }

    pub(super) fn drop_segments(&self) {
        let _exports = take(&mut self.segments.lock().exports);
    }

    fn transfer(&self, open: OpenSocket<'_>, argument: UserPtr, is_write: bool) -> Result {
        let request: TransferRequest = read_argument(argument)?;
        let len = checked_size(request.length)?;
        let address = request.address.try_into().map_err(|_| EFAULT)?;
        let memory = UserSlice::new(UserPtr::from_addr(address), len);
        let _charge = self.charge(len)?;
        let init = pin_init!(Transfer { completed <- new_bh_lock!(None), _charge });
        let transfer = Arc::pin_init(init, GFP_KERNEL_ACCOUNT)?;
        let mut operation = Chunk::new(ChunkTag::default(), GFP_KERNEL_ACCOUNT)?;
        operation.tag.transfer = Some(transfer.clone());
        operation.bulk = KVVec::zeroed(len, GFP_KERNEL_ACCOUNT | __GFP_NOWARN)?;
        let (mut reader, mut writer) = memory.reader_writer();
        if is_write {
            reader.read_slice(&mut operation.bulk)?;
        }
        let mut unsent = Some(operation);
        self.call_channel(open, |channel| {
            let operation = unsent.take().ok_or(EINVAL)?;
            let submitted = if is_write {
                channel.write(request.key, request.offset, operation)
            } else {
                channel.read(request.key, request.offset, operation)
            };
            submitted.map_err(|rejected| {
                unsent = Some(rejected.operation);
                rejected.error
            })
        })?;
        // A signal would restart the call, and with it the transfer.
        wait_killable(&*transfer, || transfer.completed.lock().is_some())?;
        let operation = transfer.completed.lock().take().ok_or(EINVAL)?;
        operation.status()?;
        if !is_write {
            writer.write_slice(&operation.bulk)?;
        }
        Ok(())
    }

    fn set_eventfd(&self, argument: UserPtr) -> Result {
        let eventfd = match read_argument(argument)? {
            -1 => None,
            fd => Some(EventFd::from_fd(fd)?),
        };
        let mut state = self.lock();
        state.signals.eventfd = eventfd;
        if take(&mut state.signals.is_pending) {
            state.signals.deliver();
        }
        Ok(())
    }

    pub(crate) fn ioctl(&self, open: OpenSocket<'_>, command: u32, argument: UserPtr) -> Result {
        match command {
            FERRY_SOCK_EXPORT => self.export(open, argument),
            FERRY_SOCK_REVOKE => self.revoke(read_argument(argument)?),
            FERRY_SOCK_READ => self.transfer(open, argument, false),
            FERRY_SOCK_WRITE => self.transfer(open, argument, true),
            FERRY_SOCK_SIGNAL => {
                self.call_channel(open, |channel| channel.signal(wire::SIGNAL_PROGRAM))
            }
            FERRY_SOCK_EVENTFD => self.set_eventfd(argument),
            _ => Err(ENOTTY),
        }
    }

    /// Maps part of the segment that `offset` is in. The mapping has to keep the result.
    pub(crate) fn map_segment(&self, area: &VmaNew, offset: u64) -> Result<Arc<Segment>> {
        // A private mapping would stop showing the peer's writes.
        if area.flags() & flags::MAYSHARE == 0 {
            return Err(EINVAL);
        }
        let within = offset % MAP_STRIDE;
        let segments = self.segments.lock();
        let export = segments
            .exports
            .iter()
            .find(|export| export.map_offset == offset - within);
        let segment = export.ok_or(EINVAL)?.segment.clone();
        drop(segments);
        let addresses = (area.start()..area.end()).step_by(PAGE_SIZE);
        let first = within as usize / PAGE_SIZE;
        let pages = segment
            .memory
            .pages()
            .get(first..first + addresses.len())
            .ok_or(EINVAL)?;
        area.set_dontexpand();
        let area = area.set_mixedmap();
        for (address, page) in addresses.zip(pages) {
            area.vm_insert_page(address, page)?;
        }
        Ok(segment)
    }
}

/// The size of a segment or a transfer.
fn checked_size(size: u64) -> Result<usize> {
    match size {
        0 => Err(EINVAL),
        1..=MAP_STRIDE => Ok(size as usize),
        _ => Err(EMSGSIZE),
    }
}
