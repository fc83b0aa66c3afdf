// SPDX-License-Identifier: GPL-2.0

//! How a channel asks for its session, whose lock it cannot take.
//!
//! The channels that wait form a stack through their own state, so asking needs no memory.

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
    /// Absent once the session has been removed.
    session: Option<Waker>,
}

/// One for each session. Once it is closed, it may be dropped in any context.
#[pin_data]
pub(in crate::msg) struct SessionInbox {
    pub(in crate::msg) info: Arc<SessionInfo>,
    /// Taken under a channel's lock.
    #[pin]
    stack: SpinLockIrq<InboxStack>,
}

/// A channel's part in an inbox.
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

    /// Has `session` woken for each channel that asks. [`Self::close`] must follow.
    pub(in crate::msg) fn open(&self, session: Waker) {
        self.stack.lock().session = Some(session);
    }

    pub(in crate::msg) fn close(&self) {
        let _session = self.stack.lock().session.take();
        self.drain(|_| ());
    }

    /// Lists a channel in the inbox of its session.
    pub(super) fn push(channel: ArcBorrow<'_, Channel>, state: &mut ChannelState) {
        let Some(inbox) = state
            .session
            .as_ref()
            .filter(|_| !state.inbox_link.is_listed)
        else {
            return;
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

    /// Calls `visit` with the ID of each channel that has asked so far, and with no lock held.
    pub(in crate::msg) fn drain(&self, mut visit: impl FnMut(u32)) {
        let mut next = self.stack.lock().top.take();
        while let Some(channel) = next {
            let mut state = channel.state.lock();
            next = take(&mut state.inbox_link).below;
            if state
                .session
                .as_ref()
                .is_some_and(|it| core::ptr::eq(&**it, self))
            {
                let id = state.proto.local_id();
                drop(state);
                visit(id);
            } else {
                // The channel has moved, and could not ask its new session while it was listed here.
                Self::push(channel.as_arc_borrow(), &mut state);
            }
        }
    }
}
