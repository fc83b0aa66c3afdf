// SPDX-License-Identifier: GPL-2.0

//! Cases for operations, buffers and regions.

use crate::{
    nodes::{End, Nodes},
    probe::{Event, SHORT},
};
use ferry::{Access, Operation, Outcome, SharedMemory, BULK_MAX, INLINE_MAX};
use kernel::{page::PAGE_SIZE, prelude::*};

/// Several pages, and not a whole number of them.
const BULK_LEN: usize = 3 * PAGE_SIZE + 5;

/// Bytes that differ from one page to the next.
fn pattern(len: usize) -> Result<KVVec<u8>> {
    let mut bytes = KVVec::zeroed(len, GFP_KERNEL)?;
    for (index, byte) in bytes.iter_mut().enumerate() {
        *byte = (index % 251) as u8;
    }
    Ok(bytes)
}

pub(crate) fn operation(tag: u32, data: &[u8], bulk_len: usize) -> Result<KBox<Operation<u32>>> {
    let mut operation = Operation::new(tag, GFP_KERNEL)?;
    operation.data.extend_from_slice(data, GFP_KERNEL)?;
    operation.bulk = pattern(bulk_len)?;
    Ok(operation)
}

/// Waits for the end's next completion, which has to have this tag and status.
pub(crate) fn completes(end: &End, tag: u32, status: Result) -> Result<KBox<Operation<u32>>> {
    let done = take!(end.events, Event::Done(done) => done);
    if (done.tag, done.status()) != (tag, status) {
        pr_err!(
            "operation {} has {:?}, not {} {:?}\n",
            done.tag,
            done.status(),
            tag,
            status
        );
        return Err(EILSEQ);
    }
    Ok(done)
}

pub(crate) fn requests_get_inline_and_bulk_replies(nodes: &Nodes) -> Result {
    let (near, far) = nodes.pair()?;
    near.channel.send_bulk(operation(1, b"head", BULK_LEN)?)?;
    let message = take!(far.events, Event::Received(message) => message);
    ensure!(message.data == b"head" && message.bulk == pattern(BULK_LEN)?);
    let done = completes(&near, 1, Ok(()))?;
    ensure!(done.outcome() == Outcome::Delivered && done.bulk.len() == BULK_LEN);

    let ask = |tag| {
        let mut request = operation(tag, b"ask", 0)?;
        request.reply = KVec::zeroed(64, GFP_KERNEL)?;
        request.reply_bulk = KVVec::zeroed(2 * BULK_LEN, GFP_KERNEL)?;
        near.channel.request(request)?;
        take!(far.events, Event::Received(message) => message.request).ok_or(EILSEQ)
    };
    far.channel.reply(ask(2)?, b"small")?;
    let done = completes(&near, 2, Ok(()))?;
    ensure!(done.reply == b"small" && done.reply_bulk.is_empty());

    let request = ask(3)?;
    ensure!(request.reply_room == 2 * BULK_LEN);
    far.channel
        .reply_bulk(request, operation(4, b"large", BULK_LEN)?)?;
    let done = completes(&near, 3, Ok(()))?;
    ensure!(done.reply == b"large" && done.reply_bulk == pattern(BULK_LEN)?);
    completes(&far, 4, Ok(())).map(drop)
}

pub(crate) fn an_operation_comes_back_when_it_fails(nodes: &Nodes) -> Result {
    let (near, far) = nodes.pair()?;
    let too_long = operation(1, &pattern(INLINE_MAX + 1)?, 0)?;
    let rejected = near.channel.request(too_long).err().ok_or(EILSEQ)?;
    ensure!(rejected.error == EMSGSIZE && rejected.operation.data.len() == INLINE_MAX + 1);

    let id = near.channel.request(operation(2, b"ask", 0)?)?;
    take!(far.events, Event::Received(_));
    near.channel.cancel(id)?;
    completes(&near, 2, Err(ECANCELED))?;
    ensure!(near.channel.cancel(id) == Err(ENOENT));

    let mut hasty = operation(3, b"ask", 0)?;
    hasty.timeout_ms = 1;
    near.channel.request(hasty)?;
    completes(&near, 3, Err(ETIMEDOUT)).map(drop)
}

pub(crate) fn a_short_buffer_is_given_back(nodes: &Nodes) -> Result {
    let (near, far) = nodes.pair()?;
    near.channel.send_bulk(operation(1, SHORT, BULK_LEN)?)?;
    take!(far.events, Event::BufferReturned);
    ensure!(completes(&near, 1, Err(EPIPE))?.outcome() == Outcome::NotDelivered);
    take!(near.events, Event::Disconnected(ECONNABORTED));
    Ok(())
}

pub(crate) fn regions_are_read_written_and_revoked(nodes: &Nodes) -> Result {
    for len in [0, BULK_MAX + 1] {
        ensure!(SharedMemory::new(len, GFP_KERNEL).err() == Some(EINVAL));
    }
    let memory = SharedMemory::new(BULK_LEN + 9, GFP_KERNEL)?;
    ensure!(memory.size() == BULK_LEN + 9 && memory.pages().len() == 4);
    ensure!(memory.write(BULK_LEN + 9, &[0]) == Err(ERANGE));
    ensure!(memory.read(usize::MAX, &mut [0]) == Err(ERANGE));

    let (near, far) = nodes.pair()?;
    let region = far.channel.export(&memory, Access::ReadWrite)?;
    near.channel
        .write(region.key(), 9, operation(1, &[], BULK_LEN)?)?;
    near.channel.signal(0x50)?;
    take!(far.events, Event::Signal(0x50));
    let mut written = KVVec::zeroed(BULK_LEN, GFP_KERNEL)?;
    region.memory().read(9, &mut written)?;
    ensure!(written == pattern(BULK_LEN)?);
    completes(&near, 1, Ok(()))?;

    let read = |key| {
        near.channel
            .read(key, PAGE_SIZE as u64 - 2, operation(2, &[], 6)?)
            .map_err(Error::from)
    };
    memory.write(PAGE_SIZE - 2, b"across")?;
    read(region.key())?;
    ensure!(completes(&near, 2, Ok(()))?.bulk == b"across");

    let write_only = far.channel.export(&memory, Access::Write)?;
    read(write_only.key())?;
    completes(&near, 2, Err(EACCES))?;
    let key = region.key();
    drop(region);
    read(key)?;
    completes(&near, 2, Err(ENOKEY))?;

    // A region may outlive its channel.
    far.channel.close();
    drop(write_only);
    Ok(())
}
