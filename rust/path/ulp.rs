// SPDX-License-Identifier: GPL-2.0

//! The parts of the path service that call ULPs back.
//!
//! A ULP's callback may sleep, so none is made by the engine. Each query, subscriber and membership
//! has a work item of its own on the workqueue `ferry_path_calls`, so that one callback delays no
//! other.

mod callbacks;
mod multicast;
mod notices;
mod responder;

pub(crate) use self::{
    callbacks::{Callbacks, PathCallback},
    multicast::{Groups, Membership},
    notices::{Notice, Subscriber},
    responder::Responder,
};
