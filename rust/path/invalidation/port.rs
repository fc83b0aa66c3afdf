// SPDX-License-Identifier: GPL-2.0

//! Port events from the RDMA core, and notices from the SA.

use crate::{
    events::{Event, EventKind},
    path::{cache::Port, context::Context, listeners::PortNotice},
    proto::path::sa::{self, Mad, SaNotice},
    rdma::{client::PortEvent, mad::ReportHandler, Transport},
    stats,
};
use kernel::sync::{
    atomic::{Full, Relaxed},
    Arc,
};

/// Handles a port's event, in process context.
///
/// This does not read the port's new state. It counts the event in [`Port::events`], which makes
/// the view unsettled until the engine has read the port, in [`super::topology`].
pub(crate) fn handle_event(cx: &Context, port: &Port, event: PortEvent) {
    use PortEvent::*;
    let is_infiniband = port.transport == Transport::InfiniBand;
    let stamp = cx.cache.stamp();
    match event {
        // A RoCE port's GIDs come and go with every IP address. The engine works out which has
        // gone.
        GidChanged if !is_infiniband => {}
        // The SM is only setting the port up. Cached paths go, but files to preload stay trusted.
        _ if !port.was_active.load(Relaxed) => port.invalidations.flush(stamp),
        SmChanged | Reregister => port.invalidations.sm_changed(stamp),
        _ => port.invalidations.port_changed(stamp),
    }
    if event == Active {
        port.was_active.store(true, Relaxed);
    }
    if matches!(event, Active | Down | GidChanged | PkeyChanged) {
        cx.cache.invalidate_port_choices(port.transport);
    }
    if matches!(event, Active | Down | LidChanged | SmChanged | Reregister) {
        port.subnet_events.fetch_add(1, Full);
    }
    // Last, so that an engine which sees this count also sees all of the above.
    port.events.fetch_add(1, Full);
    match event {
        _ if is_infiniband => cx.report_all_invalidated(),
        GidChanged => cx.wake_engine(),
        _ => cx.report_addresses_invalidated(),
    }
    cx.publish(port.event(event.into()));
    match event {
        Active | Down | GidChanged => cx.listeners.ports_changed(),
        LidChanged | PkeyChanged | SmChanged | Reregister => cx.listeners.subnet_changed(),
    }
}

/// Handles the Reports in which the SA sends notices to one port. The port's MAD agent owns it.
pub(crate) struct NoticeHandler {
    pub(crate) cx: Context,
    pub(crate) port: Arc<Port>,
}

impl ReportHandler for NoticeHandler {
    fn report(&self, lid: u16, mad: &Mad) -> Option<Mad> {
        let Self { cx, port } = self;
        // Any port of the subnet could send a Report, and so flush the cache.
        if u32::from(lid) != port.sm_lid.load(Relaxed) {
            return None;
        }
        if let Some(notice) = SaNotice::of(mad) {
            if notice.is_about_port() {
                port.invalidations
                    .gid_changed(&notice.gid, cx.cache.stamp());
                cx.request_sweep(&cx.cache.paths);
                cx.report_gid(port.serial, notice.gid);
            }
            stats::SA_NOTICES.inc();
            cx.publish(Event {
                trap: Some(notice.trap),
                ..port.event_about(EventKind::Notice, notice.gid)
            });
            cx.listeners.add_notice(PortNotice {
                port: port.serial,
                trap: notice.trap,
                gid: notice.gid,
            });
        }
        Some(sa::report_response(mad))
    }
}
