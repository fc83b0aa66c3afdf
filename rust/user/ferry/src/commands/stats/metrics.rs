// SPDX-License-Identifier: GPL-2.0

//! The metrics that Prometheus gets. Documentation/monitoring.rst lists them.

use std::collections::BTreeMap;

use ferry_netlink::{
    uapi::{
        FERRY_LANE_STATE_DISABLED, FERRY_LANE_STATE_UNREACHED, FERRY_PRESENCE_ALIVE,
        FERRY_PRESENCE_DEAD, FERRY_PRESENCE_LEFT,
    },
    Client, Counter, Lane, Peer, Port, Service,
};

use super::exposition::{sample, Exposition, Labels, Sample};
use crate::{
    commands::if_available,
    output::port_name,
    sessions::{self, Session, Sessions},
    sockets,
};

pub fn of_counters(out: &mut Exposition, prefix: &str, counters: &[Counter]) {
    for counter in counters {
        let name = format!("{prefix}_{}", counter.name);
        let samples = [sample(&[], counter.value)];
        if counter.gauge {
            out.gauge(&name, &counter.help, samples)
        } else {
            out.counter(&name, &counter.help, samples)
        }
    }
}

pub fn of_module(out: &mut Exposition, client: &mut Client) -> ferry_netlink::Result<()> {
    of_counters(out, "ferry", &client.counters()?);
    for histogram in if_available(client.histograms())?.unwrap_or_default() {
        out.histogram("ferry", &histogram);
    }
    of_ports(out, &client.ports()?);
    let sessions = if_available(sessions::read(client))?;
    // Without this, a collector that lacks the privilege would look like a node with no trouble.
    let help = "1 if the collector may see peers, lanes and services";
    let samples = [sample(&[], sessions.is_some())];
    out.gauge("ferry_collector_privileged", help, samples);
    if let Some(sessions) = &sessions {
        of_peers(out, sessions);
        of_lanes(out, sessions);
    }
    of_services(out, &if_available(client.services())?.unwrap_or_default());
    Ok(())
}

/// The module's `VIA_connects` and `VIA_accepts`, with VIA as a label.
pub fn of_sockets(out: &mut Exposition, counters: &[sockets::Counter]) {
    for (suffix, help) in [
        ("_connects", "Connections that Ferry's sockets have made"),
        ("_accepts", "Connections that Ferry's sockets have accepted"),
    ] {
        let samples = counters.iter().filter_map(|(name, value)| {
            Some(sample(&[("via", name.strip_suffix(suffix)?)], *value))
        });
        out.counter(&format!("ferry_socket{suffix}"), help, samples);
    }
}

fn of_ports(out: &mut Exposition, ports: &[Port]) {
    let of = |port: &Port, value: bool| {
        let (name, transport) = (port.to_string(), port.transport.to_string());
        sample(&[("port", &name), ("transport", &transport)], value)
    };
    let active = ports.iter().map(|port| of(port, port.active));
    out.gauge("ferry_port_active", "1 if the port is active", active);

    let with_sa = ports.iter().filter(|port| port.is_infiniband());
    let silent = with_sa.map(|port| of(port, port.sa_silent));
    let help = "1 if the SA has stopped answering the port";
    out.gauge("ferry_port_sa_silent", help, silent);
}

/// The labels of a peer. A peer may have several sessions: one for each class and incarnation.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PeerLabels {
    node: String,
    name: String,
    id: String,
}

impl PeerLabels {
    fn of(peer: &Peer) -> Self {
        Self {
            node: peer.node.clone().unwrap_or_default(),
            name: peer.name().unwrap_or_default(),
            id: peer.node_id.clone().unwrap_or_default(),
        }
    }

    fn sample(&self, more: &Labels<'_>, value: u64) -> Sample {
        let own: &Labels<'_> = &[
            ("node", &self.node),
            ("peer", &self.name),
            ("peer_id", &self.id),
        ];
        sample(&[own, more].concat(), value)
    }
}

/// How many lanes the session should have: the most that it has had. A peer that has left in good
/// order is not expected to have more than are up.
fn lanes_peak(peer: &Peer) -> u64 {
    if peer.is(FERRY_PRESENCE_LEFT) {
        peer.lanes_up.into()
    } else {
        peer.lanes_peak.max(peer.lanes_up).into()
    }
}

/// How many of the lanes missing from the peak the local admin has drained. A lane that the peer
/// drains lowers the peak instead.
///
/// Draining a device also disables its pairs that never had a lane. The count is capped, so that
/// those pairs cannot hide a lane that is lost.
fn lanes_drained(Session { peer, lanes }: &Session) -> u64 {
    let count = |is: fn(&Lane) -> bool| lanes.iter().filter(|lane| is(lane)).count() as u64;
    let shortfall = lanes_peak(peer) - u64::from(peer.lanes_up);
    let disabled = count(|lane| lane.is(FERRY_LANE_STATE_DISABLED));
    disabled.min(shortfall.saturating_sub(count(Lane::is_lost)))
}

/// Whether a peer with these sessions is dead. A dead session beside a live one belongs to an
/// earlier incarnation, or means that only one class has failed.
fn is_dead(sessions: &[&Session]) -> bool {
    let any_is = |presence| sessions.iter().any(|session| session.peer.is(presence));
    any_is(FERRY_PRESENCE_DEAD) && !any_is(FERRY_PRESENCE_ALIVE)
}

fn of_peers(out: &mut Exposition, sessions: &Sessions) {
    let mut peers = BTreeMap::<_, Vec<_>>::new();
    for session in sessions.values() {
        let labels = PeerLabels::of(&session.peer);
        peers.entry(labels).or_default().push(session);
    }
    let mut gauge = |name, help, value: &dyn Fn(&[&Session]) -> u64| {
        let samples = peers
            .iter()
            .map(|(peer, sessions)| peer.sample(&[], value(sessions)));
        out.gauge(&format!("ferry_peer_{name}"), help, samples);
    };
    let help = "1 if the peer has been silent for too long in all its sessions";
    gauge("dead", help, &|sessions| is_dead(sessions).into());

    let mut sum = |name, help, value: fn(&Session) -> u64| {
        gauge(name, help, &|all| all.iter().copied().map(value).sum());
    };
    sum("sessions", "Sessions with the peer", |_| 1);
    let help = "Channels with the peer";
    sum("channels", help, |session| session.peer.channels.into());
    let help = "Lanes to the peer that are connected";
    sum("lanes_up", help, |session| session.peer.lanes_up.into());
    let help = "The most lanes that the sessions with the peer have had";
    sum("lanes_peak", help, |session| lanes_peak(&session.peer));
    let help = "Lanes short of that peak because the admin has drained them";
    sum("lanes_drained", help, lanes_drained);
    let help = "Lanes to the peer on which large packets do not get through";
    sum("lanes_mtu_lowered", help, |session| {
        session.lanes.iter().filter(|lane| lane.mtu_lowered).count() as u64
    });
}

fn of_lanes(out: &mut Exposition, sessions: &Sessions) {
    let lanes: Vec<_> = sessions
        .values()
        .flat_map(|session| session.lanes.iter().map(|lane| (&session.peer, lane)))
        .filter(|(_, lane)| !lane.is(FERRY_LANE_STATE_UNREACHED))
        .map(|(peer, lane)| {
            let port = port_name(&lane.device, lane.port).unwrap_or_default();
            (PeerLabels::of(peer), port, lane)
        })
        .collect();
    let states =
        (lanes.iter()).map(|(_, port, lane)| sample(&[("port", port), ("state", lane.state)], 1u8));
    let help = "Lanes of the port, by their state";
    out.gauge("ferry_port_lanes", help, states);
    // A lane's counters restart with each connection, so a sum over lanes would not be a counter.
    let mut each = |name, help, value: fn(&Lane) -> u64| {
        let samples = lanes.iter().map(|(peer, port, lane)| {
            let id = lane.id.to_string();
            peer.sample(&[("port", port), ("lane", &id)], value(lane))
        });
        out.counter(&format!("ferry_lane_{name}"), help, samples);
    };
    let help = "Frames sent on the lane";
    each("frames_sent", help, |lane| lane.frames_sent);
    let help = "Frames received on the lane";
    each("frames_received", help, |lane| lane.frames_received);
    let help = "Bytes that this end read or wrote by RDMA on the lane";
    each("bulk_bytes", help, |lane| lane.bulk_bytes);
    let help = "Times that the lane was lost";
    each("failures", help, |lane| lane.failures.into());
}

fn of_services(out: &mut Exposition, services: &[Service]) {
    let each = |value: fn(&Service) -> u64| {
        services.iter().map(move |service| {
            let node = service.node.as_deref().unwrap_or_default();
            let labels = [
                ("node", node),
                ("client", &service.client),
                ("service", &service.service),
            ];
            sample(&labels, value(service))
        })
    };
    let mut gauge =
        |name, help, value| out.gauge(&format!("ferry_service_{name}"), help, each(value));
    let help = "1 if the client offers the service";
    gauge("listening", help, |service| service.listening.into());
    let help = "Channels of the service";
    gauge("channels", help, |service| service.channels.into());
    let help = "Channels of the service whose client has refused a message for now";
    gauge("channels_stalled", help, |service| service.stalled.into());

    let mut counter =
        |name, help, value| out.counter(&format!("ferry_service_{name}"), help, each(value));
    let help = "Messages sent on channels of the service";
    counter("messages_sent", help, |service| service.sent);
    let help = "Messages taken from channels of the service";
    counter("messages_received", help, |service| service.received);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `lanes` is "STATE [ERROR]".
    fn session(presence: &'static str, lanes_peak: u32, lanes: &[&'static str]) -> Session {
        let lane = |text: &&'static str| {
            let mut words = text.split(' ');
            Lane {
                state: words.next().unwrap(),
                error: words.next().map(Into::into),
                ..Lane::default()
            }
        };
        let lanes: Vec<_> = lanes.iter().map(lane).collect();
        let peer = Peer {
            presence,
            lanes_peak,
            lanes_up: lanes.iter().filter(|lane| lane.is_connected()).count() as u32,
            ..Peer::default()
        };
        Session { peer, lanes }
    }

    fn lanes_missing(presence: &'static str, peak: u32, lanes: &[&'static str]) -> u64 {
        let session = session(presence, peak, lanes);
        lanes_peak(&session.peer) - u64::from(session.peer.lanes_up) - lanes_drained(&session)
    }

    #[test]
    fn only_a_lane_that_nobody_meant_to_lose_is_missing() {
        assert_eq!(lanes_missing("alive", 2, &["up", "down ETIMEDOUT"]), 1);
        assert_eq!(lanes_missing("alive", 2, &["up"]), 1);
        let drained = ["up", "disabled", "disabled"];
        assert_eq!(lanes_missing("alive", 2, &drained), 0);
        assert_eq!(lanes_missing("alive", 1, &["up", "down EBUSY"]), 0);
        let one_lost = ["up", "down", "disabled", "disabled"];
        assert_eq!(lanes_missing("alive", 3, &one_lost), 1);
        assert_eq!(lanes_missing("left", 2, &["down", "down"]), 0);
    }

    #[test]
    fn what_carries_a_socket_is_a_label() {
        let mut out = Exposition::default();
        let counters = [("ferry_connects".into(), 1), ("tcp_accepts".into(), 2)];
        of_sockets(&mut out, &counters);
        let mut lines = out.lines();
        lines.retain(|line| !line.starts_with('#'));
        let expected = [
            r#"ferry_socket_connects_total{via="ferry"} 1"#,
            r#"ferry_socket_accepts_total{via="tcp"} 2"#,
        ];
        assert_eq!(lines, expected);
    }

    #[test]
    fn a_peer_with_a_live_session_is_not_dead() {
        let [dead, alive, left] =
            ["dead", "alive", "left"].map(|presence| session(presence, 1, &[]));
        assert!(is_dead(&[&dead, &left]));
        assert!(!is_dead(&[&dead, &alive]) && !is_dead(&[&left]));
    }
}
