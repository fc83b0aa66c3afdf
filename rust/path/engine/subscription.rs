// SPDX-License-Identifier: GPL-2.0

//! A port's subscriptions to the SA's notices, one for each trap that [`notices`] wants.

use super::RETRY_MS;
use crate::{
    os::wait,
    path::{port::Notices, PortView, Service, Subscription},
    proto::path::{
        notices::{self, TRAPS},
        sa::{self, Mad},
    },
    rdma::mad::ReportAgent,
    settings,
};
use kernel::{prelude::*, sync::Arc};

/// How often to look whether another agent has given Reports up.
const TAKEN_RETRY_MS: u64 = 10_000;

/// Part of a station. The sets are masks of positions in [`TRAPS`].
#[derive(Default)]
pub(super) struct Subscriptions {
    /// It is there only while the SA may send Reports, so that another agent can have them.
    reports: Option<ReportAgent<Notices>>,
    is_taken: bool,
    wanted: u8,
    /// Those that the SA may have on record, and those of them that it has accepted.
    requested: u8,
    accepted: u8,
    /// The highest LID that the port has seen under this SM, which tells the fabric's size.
    pub(super) highest_lid: u16,
}

impl Subscriptions {
    /// Decides anew what is wanted, and returns the traps for which that has changed.
    pub(super) fn review(&mut self, service: &Service, is_leaving: bool) -> u8 {
        let wanted = match is_leaving {
            true => 0,
            false => notices::wanted(
                settings::SA_NOTICES.get(),
                service.has_subscriber(),
                self.highest_lid,
            ),
        };
        wanted ^ core::mem::replace(&mut self.wanted, wanted)
    }

    pub(super) fn wants(&self, index: usize) -> bool {
        self.wanted & (1 << index) != 0
    }

    /// The request that brings the SA into line on one trap, if any. On failure, how long to wait.
    pub(super) fn request(
        &mut self,
        service: &Arc<Service>,
        port: &PortView,
        index: usize,
    ) -> Result<Option<Mad>, u64> {
        if self.wants(index) {
            self.claim_reports(service, port)?;
            self.requested |= 1 << index;
        }
        let is_on_record = self.requested & (1 << index) != 0;
        Ok(is_on_record.then(|| sa::subscription_request(TRAPS[index], self.wants(index))))
    }

    fn claim_reports(&mut self, service: &Arc<Service>, port: &PortView) -> Result<(), u64> {
        if self.reports.is_some() {
            return Ok(());
        }
        let notices = Notices {
            service: service.clone(),
            port: port.port.clone(),
        };
        let device = port.device.registered().ok_or(RETRY_MS)?;
        match ReportAgent::new(&device, port.number, notices) {
            Ok(agent) => (self.reports, self.is_taken) = (Some(agent), false),
            Err(error) if error == EINVAL => {
                if !core::mem::replace(&mut self.is_taken, true) {
                    let (name, port) = (device.name(), port.number);
                    pr_notice!(
                        "{}/{port}: another agent owns the SA's Reports, so paths only expire\n",
                        name.as_cstr()
                    );
                }
                return Err(TAKEN_RETRY_MS);
            }
            Err(_) => return Err(RETRY_MS),
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, index: usize) {
        self.accepted |= 1 << index;
    }

    /// An SA that has missed the request finds out when its Reports go unanswered.
    pub(super) fn end(&mut self, index: usize) {
        self.requested &= !(1 << index);
        self.accepted &= !(1 << index);
        if self.requested == 0 {
            self.reports = None;
        }
    }

    /// The SM has changed, or may have forgotten the port.
    pub(super) fn start_afresh(&mut self) {
        (self.accepted, self.highest_lid) = (0, 0);
    }

    /// Shows the state to the admin, and to the module's unloading.
    pub(super) fn publish(&self, service: &Service, port: &PortView, has_dialogue: bool) {
        let state = match self.wanted {
            _ if !has_dialogue => Subscription::None,
            0 if self.requested == 0 => Subscription::Unwanted,
            _ if self.is_taken => Subscription::Taken,
            wanted if wanted == self.accepted && wanted == self.requested => Subscription::Active,
            _ => Subscription::Pending,
        };
        if port.subscription() != state {
            port.set_subscription(state);
            wait::wake(service);
        }
    }
}
