// SPDX-License-Identifier: GPL-2.0

//! The doctor's checks of sessions, lanes and channels, which it watches until they settle.
//!
//! With a destination, a fault of another peer is only a warning.

use std::{
    thread,
    time::{Duration, Instant},
};

use ferry_netlink::{
    lane::Lane,
    peer::Peer,
    port::Port,
    uapi::{FERRY_PRESENCE_DEAD, FERRY_PRESENCE_LEFT},
    Client, Errno, Error,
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
        let mut stalls = Stalls::among(channels);
        let adapters = match destination {
            Some(peer) => Adapters::towards(client, peer, ports)?,
            None => None,
        };
        let began = Instant::now();
        // A healthy node is done after one interval, in which the peer tells of its other ports.
        let (sessions, of_adapters) = loop {
            thread::sleep(SAMPLE_INTERVAL);
            let sessions = sessions::read(client)?;
            stalls.drop_those_that_moved(client.channels()?);
            let mut of_adapters = Report::default();
            let session = destination.and_then(|peer| sessions.get(&peer.session));
            if let (Some(adapters), Some(session)) = (&adapters, session) {
                adapters.check(session, &mut of_adapters);
            }
            let is_whole = of_adapters.0.iter().all(|it| it.level == Level::Ok);
            if (is_whole && stalls.is_empty()) || began.elapsed() >= wait {
                break (sessions, of_adapters);
            }
        };

        let is_destination = |it: &Peer| destination.is_some_and(|to| to.node_id == it.node_id);
        self.check_destination_stayed(destination, &sessions);
        for session in sessions.values() {
            let is_probed = destination.is_some_and(|it| it.session == session.peer.session);
            self.check_session(session, is_destination(&session.peer), is_probed);
        }
        self.0.extend(of_adapters.0);
        for (peer, cause) in stalls.causes(&sessions, began.elapsed()) {
            let level = match destination.is_none() || is_destination(peer) {
                true => Level::Error,
                false => Level::Warning,
            };
            self.add(level, "service", cause);
        }
        Ok(())
    }

    fn check_destination_stayed(&mut self, destination: Option<&Peer>, sessions: &Sessions) {
        let is_connected = |it: &&Peer| {
            sessions
                .get(&it.session)
                .is_some_and(|it| it.peer.connected)
        };
        if let Some(peer) = destination.filter(|it| !is_connected(it)) {
            let cause = format!(
                "{} answered, but has lost every lane since: see 'ferry monitor' and dmesg on both",
                name_of(peer)
            );
            self.add(Level::Error, "connection", cause);
        }
    }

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
            self.add(Level::Warning, "peer", cause);
        }
        let level = match is_destination {
            true => Level::Error,
            false => Level::Warning,
        };
        for lane in &session.lanes {
            let name = lane_name(lane);
            let mtu = lane.mtu.map_or(String::new(), |it| format!(" at MTU {it}"));
            if !lane.is_connected() && !lane.is_drained() && lane.failed_with(Errno::EMSGSIZE) {
                let cause = format!("{name} loses large packets at every MTU: {ALIGN_MTUS}");
                self.add(level, "mtu", cause);
            } else if lane.is_lost() {
                let cause = lane
                    .error
                    .as_ref()
                    .map_or(String::new(), |it| format!(" ({it})"));
                self.add(Level::Warning, "lane", format!("{name} is down{cause}"));
            } else if lane.is_drained() {
                let remedy = "run 'ferry lane enable' at the end that did it";
                self.add(
                    Level::Warning,
                    "lane",
                    format!("{name} is drained: {remedy}"),
                );
            } else if lane.mtu_lowered {
                let cause = format!(
                    "{name} works only{mtu}: large packets are lost on the way, or the other \
                     end's MTU is smaller: {ALIGN_MTUS}"
                );
                self.add(level, "mtu", cause);
            } else if is_probed && lane.is_connected() {
                let state = if lane.standby { "stands by" } else { "is up" };
                self.add(Level::Ok, "lane", format!("{name} {state}{mtu}"));
            }
        }
    }
}

pub(super) fn name_of(peer: &Peer) -> String {
    match (&peer.host_name, peer.dialled.clone().or(peer.place())) {
        (Some(host), Some(place)) if *host != place => format!("{host} ({place})"),
        _ => peer
            .name()
            .unwrap_or(format!("the peer of session {}", peer.session)),
    }
}

fn lane_name(lane: &Lane) -> String {
    let from = port_name(&lane.device, lane.port).unwrap_or("a port that is gone".into());
    let to = lane
        .remote
        .map_or("its peer".into(), |it| scoped(it, lane.ifindex));
    format!("lane {}, from {from} to {to},", lane.id)
}
