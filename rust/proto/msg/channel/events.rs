// SPDX-License-Identifier: GPL-2.0

//! The events that a channel reports, and the client's answers to them.

use super::operations::{reply_room, OpResult};
use super::sizes::BufferSizes;
use super::stream::Record;
use crate::proto::msg::{Error, Host, Operation, Outcome};

/// Describes a message or request that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IncomingMessage {
    /// The length of the inline part.
    pub len: usize,
    /// The number of bulk bytes.
    pub bulk_len: u32,
    /// A request's ID, for [`OpAction::Reply`](super::OpAction::Reply), or 0 for a message.
    pub request: u64,
    /// The most bulk bytes that the reply may carry.
    pub reply_room: u32,
}

impl IncomingMessage {
    pub(super) fn of_record(record: &Record, request: u64) -> Self {
        Self {
            len: record.len,
            bulk_len: record.bulk_len,
            request,
            reply_room: reply_room(request),
        }
    }
}

/// The inline part of a message that is delivered from its frame. `record` is the whole record.
pub fn direct_data<'a>(message: &IncomingMessage, record: &'a [u8]) -> &'a [u8] {
    // The header takes 8 bytes, and a request's ID takes 8 more.
    let data = record.get(if message.request == 0 { 8 } else { 16 }..);
    data.and_then(|data| data.get(..message.len))
        .unwrap_or_default()
}

/// Something that the host has to handle with no lock held, usually by calling the client.
pub enum ChannelEvent<H: Host> {
    /// A peer wants to open the channel. Answer with
    /// [`answer_accept`](super::Channel::answer_accept).
    Accept,
    /// The channel can send.
    Connected,
    /// A message needs a buffer for its bulk data. Answer with
    /// [`answer_get_buffer`](super::Channel::answer_get_buffer).
    GetBuffer(IncomingMessage),
    /// A message has arrived, with any bulk data in its buffer. Answer with
    /// [`answer_receive`](super::Channel::answer_receive).
    Receive(IncomingMessage, Option<H::Buffer>),
    /// The client gets its buffer back, because the message will not be delivered.
    PutBuffer(IncomingMessage, H::Buffer),
    /// This many plain messages, in the order of their sending, had this outcome.
    /// [`Outcome::Delivered`] is reported only with
    /// [`reports_delivery`](super::ChannelConfig::reports_delivery).
    Sent(u32, Outcome),
    /// An operation has completed, and its memory belongs to the client again.
    Done(<H::Op as Operation>::Cookie, OpResult),
    /// A call that failed with [`Error::Again`] is worth making again.
    Writable,
    /// The peer has raised these bits.
    Signal(u64),
    /// The peer sends no more messages or requests, and the client has taken the last.
    Eof,
    /// The channel has ended. The client must still close it.
    Disconnected(Error),
    /// The last event. Without `owned`, the client never accepted the channel and is not told.
    Closed { owned: bool },
    /// The channel wants [`ChannelBuffers`](super::ChannelBuffers) of other sizes. Answer with
    /// [`answer_resize`](super::Channel::answer_resize).
    Resize(BufferSizes),
    /// The channel has made a step that needs no callback. Ask for the next event.
    Progress,
}

impl<H: Host> ChannelEvent<H> {
    /// Whether the event is *traffic*, which an atomic channel's client handles without sleeping.
    pub fn is_traffic(&self) -> bool {
        use ChannelEvent::{Accept, Closed, Connected, Disconnected, Resize};
        !matches!(
            self,
            Accept | Connected | Disconnected(_) | Closed { .. } | Resize(_)
        )
    }
}

/// Says which event is due, without the change of state that producing the [`ChannelEvent`] makes.
#[derive(Clone, Copy)]
pub(super) enum DueEvent {
    Sent,
    /// For the operation that has this index.
    Done(u16),
    PutBuffer,
    Signal,
    Writable,
    /// The head of the inbound stream can make progress.
    Head,
    /// The head has to wait, but a later record can make progress.
    LookAhead,
    Ending(EndingStep),
    Resize,
    Accept,
    Connected,
    Disconnected,
    Closed,
}

/// What a channel has to do because one of its ends has shut down or is closing gracefully.
#[derive(Clone, Copy)]
pub(super) enum EndingStep {
    Eof,
    /// Tell the peer from where its messages are discarded.
    StartDiscarding,
    /// Discard the head of the inbound stream.
    Discard,
    /// Make a peer that lacks the feature `SHUTDOWN` acknowledge all that it takes.
    AskForAck,
    /// Acknowledge what has been taken, since the peer's graceful close waits for that.
    FlushAck,
    /// The graceful close has nothing left to wait for.
    Close,
    /// The head is a message that follows the peer's `Shutdown`.
    RejectLateMessage,
}

impl DueEvent {
    /// Agrees with [`ChannelEvent::is_traffic`].
    pub(super) fn is_traffic(self) -> bool {
        use DueEvent::{Accept, Closed, Connected, Disconnected, Resize};
        !matches!(self, Accept | Connected | Disconnected | Closed | Resize)
    }
}

/// A client's answer to an incoming message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict<T> {
    /// The client has taken the message, or has provided a buffer for it.
    Take(T),
    /// The client wants the message again later. Delivery stops until the client resumes it or gets
    /// `Writable`. For a record after the head, only the look-ahead stops.
    Stall,
    /// The client ends the channel with this error.
    Fail(Error),
}
