// SPDX-License-Identifier: GPL-2.0

//! The doctor's checks of sessions, lanes and channels, which it samples until they look healthy or
//! `--wait` has passed.
//!
//! With a destination, a fault of another peer is only a warning.

use std::{
    thread,
    time::{Duration, Instant},
};

use ferry_netlink::{
    uapi::{FERRY_PRESENCE_DEAD, FERRY_PRESENCE_LEFT},
    Client, Errno, Error, Lane, Peer, Port,
};

use super::{adapters::Adapters, stalls::Stalls, Level, Report};
use crate::{
    commands::if_available,
    interfaces::scoped,
    output::port_name,
    sessions::{self, Session, Sessions},
};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub(super) const ALIGN_MTUS: &str =
    "give the interfaces at both ends, and every switch between them, the same MTU";

impl Report {
    pub(super) fn check_traffic(
        &mut self,
        client: &mut Client,
        destination: Option<&Peer>,
        ports: &[Port],
        wait: Duration,
    ) -> Result<(), Error> {
        let Some(channels) = if_available(client.channels())? else {
            return Ok(());
        };
        let mut stalls = Stalls::new(channels);
        let adapters = match destination {
            Some(peer) => Adapters::towards(client, peer, ports)?,
            None => None,
        };
        let began = Instant::now();
        // A healthy node is done after one interval, in which the peer tells of its other ports.
        let (sessions, adapter_report) = loop {
            thread::sleep(SAMPLE_INTERVAL);
            let sessions = sessions::read(client)?;
            stalls.retain_stalled(client.channels()?);
            let mut adapter_report = Report::default();
            let session = destination.and_then(|peer| sessions.get(&peer.session));
            if let (Some(adapters), Some(session)) = (&adapters, session) {
                adapters.check(session, &mut adapter_report);
            }
            let mut findings = adapter_report.0.iter();
            let has_all_lanes = findings.all(|finding| finding.level == Level::Ok);
            if (has_all_lanes && stalls.is_empty()) || began.elapsed() >= wait {
                break (sessions, adapter_report);
            }
        };

        let is_destination = |peer: &Peer| destination.is_some_and(|to| to.node_id == peer.node_id);
        self.check_destination_stayed(destination, &sessions);
        for session in sessions.values() {
            let is_probed = destination.is_some_and(|peer| peer.session == session.peer.session);
            self.check_session(session, is_destination(&session.peer), is_probed);
        }
        self.0.extend(adapter_report.0);
        for (peer, cause) in stalls.causes(&sessions, began.elapsed()) {
            let level = fault_level(destination.is_none() || is_destination(peer));
            self.add(level, "service", cause);
        }
        Ok(())
    }

    /// Reports a destination that has lost its connection since it answered the probe.
    fn check_destination_stayed(&mut self, destination: Option<&Peer>, sessions: &Sessions) {
        let Some(peer) = destination else { return };
        let session = sessions.get(&peer.session);
        if !session.is_some_and(|session| session.peer.connected) {
            let cause = format!(
                "{} answered, but has lost every lane since: see 'ferry monitor' and dmesg on both",
                name_of(peer)
            );
            self.error("connection", cause);
        }
    }

    /// `is_destination` holds for every session with the destination, and `is_probed` only for the
    /// session that the probe used.
    fn check_session(&mut self, session: &Session, is_destination: bool, is_probed: bool) {
        let peer = &session.peer;
        if peer.is(FERRY_PRESENCE_LEFT) {
            return;
        }
        if peer.is(FERRY_PRESENCE_DEAD) {
            let name = name_of(peer);
            let cause = format!(
                "{name} is silent, and taken for dead: run 'ferry doctor' with its address"
            );
            self.warn("peer", cause);
        }
        let level = fault_level(is_destination);
        for lane in &session.lanes {
            let name = lane_name(lane);
            let mtu = lane.mtu.map(|mtu| format!(" at MTU {mtu}"));
            let mtu = mtu.unwrap_or_default();
            if !lane.is_connected() && !lane.is_drained() && lane.failed_with(Errno::EMSGSIZE) {
                let cause = format!("{name} loses large packets at every MTU: {ALIGN_MTUS}");
                self.add(level, "mtu", cause);
            } else if lane.is_lost() {
                let cause = lane.error.as_ref().map(|error| format!(" ({error})"));
                let cause = cause.unwrap_or_default();
                self.warn("lane", format!("{name} is down{cause}"));
            } else if lane.is_drained() {
                let remedy = "run 'ferry lane enable' at the end that did it";
                self.warn("lane", format!("{name} is drained: {remedy}"));
            } else if lane.mtu_lowered {
                let cause = format!(
                    "{name} works only{mtu}: large packets are lost on the way, or the other \
                     end's MTU is smaller: {ALIGN_MTUS}"
                );
                self.add(level, "mtu", cause);
            } else if is_probed && lane.is_connected() {
                let state = if lane.standby { "stands by" } else { "is up" };
                self.ok("lane", format!("{name} {state}{mtu}"));
            }
        }
    }
}

/// A fault is an error if it concerns what the doctor was asked about, and otherwise a warning.
fn fault_level(is_relevant: bool) -> Level {
    if is_relevant {
        Level::Error
    } else {
        Level::Warning
    }
}

/// The peer's name for a message, with its address if that differs.
pub(super) fn name_of(peer: &Peer) -> String {
    let address = peer.dialled.clone().or(peer.address_text());
    let unnamed = format!("the peer of session {}", peer.session);
    match (&peer.host_name, address) {
        (Some(host), Some(address)) if *host != address => format!("{host} ({address})"),
        _ => peer.name().unwrap_or(unnamed),
    }
}

fn lane_name(lane: &Lane) -> String {
    let from = port_name(&lane.device, lane.port).unwrap_or("a port that is gone".into());
    let to = lane.remote.map(|remote| scoped(remote, lane.ifindex));
    let to = to.unwrap_or("its peer".into());
    format!("lane {}, from {from} to {to},", lane.id)
}
