// SPDX-License-Identifier: GPL-2.0

//! A channel's operations, from their submission until the client is told their result.
//!
//! An *operation* is a message, request, reply, read or write that has a completion of its own.

mod eager;
mod pending;
mod request_id;
mod table;

pub(super) use eager::{KeyHandle, KeyRole};
pub use pending::{OpAction, OpResult};
pub(super) use pending::{OpKind, OpStage, PendingOp};
pub(super) use request_id::{operation_index, reply_room};
pub(super) use table::{OpStorage, Operations};
