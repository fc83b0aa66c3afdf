// SPDX-License-Identifier: GPL-2.0

//! The list of channels that need their session's attention.
//!
//! A channel cannot take its session's mutex, so it adds itself to the session's inbox and wakes
//! the session. The inbox is a stack that is linked through the channels, so that needs no memory.

use super::{Channel, ChannelRef, ChannelState};
use crate::{msg::info::SessionInfo, rdma::Waker};
use core::mem::take;
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{Arc, ArcBorrow, SpinLockIrq},
};

#[derive(Default)]
struct InboxStack {
    top: Option<ChannelRef>,
    /// Wakes the session's work item. `None` before the inbox is opened and after it is closed.
    session: Option<Waker>,
}

/// A session's inbox, which the session and its channels share. Once the inbox is closed, it may be
/// dropped in any context.
#[pin_data]
pub(in crate::msg) struct SessionInbox {
    pub(in crate::msg) info: Arc<SessionInfo>,
    /// May be taken under a channel's lock.
    #[pin]
    stack: SpinLockIrq<InboxStack>,
}

/// A channel's link in an inbox's stack. The channel's lock guards it.
#[derive(Default)]
pub(super) struct InboxLink {
    is_listed: bool,
    below: Option<ChannelRef>,
}

impl SessionInbox {
    pub(in crate::msg) fn new(info: Arc<SessionInfo>) -> Result<Arc<Self>> {
        let init = pin_init!(Self { info, stack <- new_spinlock_irq!(InboxStack::default()) });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Lets channels add themselves and wake `session`. The caller must call [`Self::close`] later.
    pub(in crate::msg) fn open(&self, session: Waker) {
        self.stack.lock().session = Some(session);
    }

    pub(in crate::msg) fn close(&self) {
        let _session = self.stack.lock().session.take();
        self.drain(|_| ());
    }

    /// Adds a channel to its session's inbox, unless the channel is in an inbox already.
    pub(super) fn push(channel: ArcBorrow<'_, Channel>, state: &mut ChannelState) {
        let inbox = match &state.inbox {
            Some(inbox) if !state.inbox_link.is_listed => inbox,
            _ => return,
        };
        let stack = &mut *inbox.stack.lock();
        if let Some(session) = &stack.session {
            state.inbox_link = InboxLink {
                is_listed: true,
                below: stack.top.replace(channel.into()),
            };
            session.as_arc_borrow().wake();
        }
    }

    /// Empties the inbox, and calls `visit` with each channel's ID. No spinlock is held in `visit`.
    pub(in crate::msg) fn drain(&self, mut visit: impl FnMut(u32)) {
        let mut next = self.stack.lock().top.take();
        while let Some(channel) = next {
            let mut state = channel.state.lock();
            next = take(&mut state.inbox_link).below;
            let inbox = state.inbox.as_deref();
            if inbox.is_some_and(|inbox| core::ptr::eq(inbox, self)) {
                let id = state.proto.local_id();
                drop(state);
                visit(id);
            } else {
                // The channel has moved to another session, whose inbox it could not join while it
                // was listed here.
                Self::push(channel.as_arc_borrow(), &mut state);
            }
        }
    }
}
