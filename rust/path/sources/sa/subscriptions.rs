// SPDX-License-Identifier: GPL-2.0

//! A port's subscriptions to the SA's notices: one for each trap that [`notices`] wants.

use crate::{
    os::wait,
    path::{
        cache::{PortView, Subscription},
        context::Context,
        invalidation::port::NoticeHandler,
        pending::RETRY_MS,
    },
    proto::path::{
        notices::{self, TRAPS},
        sa::{self, Mad},
    },
    rdma::mad::ReportAgent,
    settings,
};
use kernel::prelude::*;

/// How often to check whether another MAD agent has stopped receiving the port's Reports.
const TAKEN_RETRY_MS: u64 = 10_000;

/// Each SA client has one. A trap is named by its index in [`TRAPS`], and sets of traps are masks.
#[derive(Default)]
pub(super) struct Subscriptions {
    /// Only one agent on a port can receive Reports, so this exists only while the SA may send any.
    reports: Option<ReportAgent<NoticeHandler>>,
    /// Another agent is receiving the Reports.
    is_taken: bool,
    wanted: u8,
    /// The subscriptions that the SA may have on record, whether or not it has replied.
    requested: u8,
    /// The subscriptions that the present SA has accepted.
    accepted: u8,
    /// The highest LID that the port has seen under this SM, as a measure of the fabric's size.
    pub(super) highest_lid: u16,
}

impl Subscriptions {
    /// Decides anew which traps are wanted, and returns those for which that has changed.
    pub(super) fn review(&mut self, cx: &Context, is_unloading: bool) -> u8 {
        let wanted = if is_unloading {
            0
        } else {
            let has_listener = cx.listeners.has_notice_listener();
            notices::wanted(settings::SA_NOTICES.get(), has_listener, self.highest_lid)
        };
        wanted ^ core::mem::replace(&mut self.wanted, wanted)
    }

    pub(super) fn wants(&self, trap: usize) -> bool {
        self.wanted & (1 << trap) != 0
    }

    /// The request that subscribes to a trap or ends the subscription, if either is needed. On
    /// failure, returns how many milliseconds to wait.
    pub(super) fn request(
        &mut self,
        cx: &Context,
        port: &PortView,
        trap: usize,
    ) -> Result<Option<Mad>, u64> {
        if self.wants(trap) {
            self.register_agent(cx, port)?;
            self.requested |= 1 << trap;
        }
        let is_on_record = self.requested & (1 << trap) != 0;
        Ok(is_on_record.then(|| sa::subscription_request(TRAPS[trap], self.wants(trap))))
    }

    fn register_agent(&mut self, cx: &Context, port: &PortView) -> Result<(), u64> {
        if self.reports.is_some() {
            return Ok(());
        }
        let handler = NoticeHandler {
            cx: cx.clone(),
            port: port.port.clone(),
        };
        let device = port.device.registered().ok_or(RETRY_MS)?;
        match ReportAgent::new(&device, port.number, handler) {
            Ok(agent) => {
                self.reports = Some(agent);
                self.is_taken = false;
                Ok(())
            }
            // The MAD layer refuses a second agent for the same method with this error.
            Err(error) if error == EINVAL => {
                if !core::mem::replace(&mut self.is_taken, true) {
                    let (name, port) = (device.name(), port.number);
                    pr_notice!(
                        "{}/{port}: another agent owns the SA's Reports, so paths only expire\n",
                        name.as_cstr()
                    );
                }
                Err(TAKEN_RETRY_MS)
            }
            Err(_) => Err(RETRY_MS),
        }
    }

    pub(super) fn on_accepted(&mut self, trap: usize) {
        self.accepted |= 1 << trap;
    }

    /// The request to unsubscribe has been answered or has timed out. It is not repeated: if the SA
    /// has missed it, later Reports to the port merely go unanswered.
    pub(super) fn on_unsubscribed(&mut self, trap: usize) {
        self.requested &= !(1 << trap);
        self.accepted &= !(1 << trap);
        if self.requested == 0 {
            self.reports = None;
        }
    }

    /// The SM has changed, or may have forgotten the port.
    pub(super) fn reset(&mut self) {
        self.accepted = 0;
        self.highest_lid = 0;
    }

    /// Copies the state into the port, where the admin sees it and the module's unloading waits on
    /// it.
    pub(super) fn publish(&self, cx: &Context, port: &PortView, has_sa: bool) {
        let state = match self.wanted {
            _ if !has_sa => Subscription::None,
            0 if self.requested == 0 => Subscription::Unwanted,
            _ if self.is_taken => Subscription::Taken,
            wanted if wanted == self.accepted && wanted == self.requested => Subscription::Active,
            _ => Subscription::Pending,
        };
        if port.subscription() != state {
            port.set_subscription(state);
            wait::wake(&*cx.shared);
        }
    }
}
