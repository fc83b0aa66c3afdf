// SPDX-License-Identifier: GPL-2.0

//! A channel's two streams of records, each kept in a ring buffer.
//!
//! An *offset* counts the bytes of one direction's stream from the start of the channel. Offsets
//! are the stream's sequence numbers, as in TCP, and a record is identified by the offset at which
//! it starts.

mod inbound;
mod outbound;
mod record;
mod ring;

pub(super) use inbound::Inbound;
pub(super) use outbound::Outbound;
pub(crate) use record::Record;
pub(super) use record::{RecordKind, OPERATION, PROMPT};
pub(super) use ring::ByteRing;
