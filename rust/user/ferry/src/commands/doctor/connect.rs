// SPDX-License-Identifier: GPL-2.0

//! The doctor's attempt to connect to the destination, and what each failure means.

use std::time::Duration;

use ferry_netlink::{
    nonzero, Admission, Client, Destination, Errno, Error, Path, Peer, Ping, Query, Selection,
    SettingValue,
};

use super::{traffic::ALIGN_MTUS, Report, ADMIT_COMMANDS};
use crate::{
    commands::{admit::is_closed, if_available},
    sessions,
};

/// Long enough for the module to try each smaller MTU.
const CONNECT_MS: u32 = 20_000;
/// The timeout of a probe whose port number is only a guess.
const GUESS_MS: u32 = 3000;
const SMALL_BYTES: u32 = 8;
/// The size of the largest ping. It fills a packet at every MTU.
const LARGE_BYTES: u32 = 4096;

impl Report {
    /// Connects to the destination. Returns the session, which lasts as long as `client` does.
    pub(super) fn check_connection(
        &mut self,
        client: &mut Client,
        query: &Query,
        path: &Path,
        port_number: Option<u16>,
    ) -> Result<Option<Peer>, Error> {
        // Test the privilege first: a ping that this user may not send fails with EPERM, as does a
        // ping that the peer does not admit.
        let Some(admission) = if_available(client.admission())? else {
            let cause = "only the path is checked: connecting needs CAP_NET_ADMIN";
            self.warn("connection", cause);
            return Ok(None);
        };
        let is_pinned = query.sgid.is_some() || query.from != Selection::default();
        let ping = Ping {
            destination: match &query.destination {
                Destination::Lid(_) => Destination::Gid(path.record.dgid),
                other => other.clone(),
            },
            source: is_pinned.then_some(path.record.sgid),
            port_number,
            pkey: query.hints.pkey,
            traffic_class: query.hints.traffic_class,
            size: SMALL_BYTES,
            timeout_ms: query.timeout_ms.unwrap_or(CONNECT_MS),
        };
        // A module that knows no rules for ports knows no probe either. With such a module only a
        // ping can connect, and it keeps no session if the peer has no echo service.
        let answer = match if_available(client.port_rules())? {
            Some(_) => client.probe(&ping),
            None => match client.ping(&Ping {
                source: None,
                ..ping.clone()
            }) {
                Err(error) if error.is(Errno::ENOENT) => return Ok(None),
                other => other.map(|(peer, _)| (peer, None)),
            },
        };
        match answer {
            Ok((peer, round_trip)) => {
                self.ok("connection", describe(&ping, &peer, round_trip));
                if round_trip.is_some() {
                    self.check_large_echo(client, &ping);
                }
                return Ok(Some(peer));
            }
            Err(error) if error.is(Errno::ECONNREFUSED) => {
                self.error("listener", why_refused(client, &ping, path)?);
            }
            Err(error) => {
                let cause = diagnose(client, &error, &ping.destination, &admission)?;
                self.error(failed_check(error.errno()), cause);
            }
        }
        Ok(None)
    }

    /// Checks that a large ping gets through. A lane tests its MTU as it connects, but the
    /// network's MTU may have fallen since.
    fn check_large_echo(&mut self, client: &mut Client, small: &Ping) {
        let large = Ping {
            size: LARGE_BYTES,
            ..small.clone()
        };
        if let Err(error) = client.probe(&large) {
            let peer = &small.destination;
            let cause = format!(
                "{peer} echoes {SMALL_BYTES} bytes but not {LARGE_BYTES} ({error}), so large \
                 packets are lost: {ALIGN_MTUS}"
            );
            self.error("mtu", cause);
        }
    }
}

fn describe(ping: &Ping, peer: &Peer, round_trip: Option<Duration>) -> String {
    let known = [
        peer.host_name.as_ref().map(|name| format!("host {name}")),
        peer.node_id.as_ref().map(|id| format!("ID {id}")),
        peer.version
            .map(|version| format!("protocol version {version}")),
        round_trip.map(|time| format!("round trip {:.1} us", time.as_secs_f64() * 1e6)),
    ];
    let known: Vec<_> = known.into_iter().flatten().collect();
    format!("{} answers: {}", ping.destination, known.join(", "))
}

/// Explains ECONNREFUSED. The refusal does not tell on which port number the peer listens, so this
/// probes the likely numbers: those of the peer's sessions, this node's own, and the default.
fn why_refused(client: &mut Client, ping: &Ping, path: &Path) -> Result<String, Error> {
    let peer = &ping.destination;
    let settings = client.settings()?;
    let setting = SettingValue::find(&settings, "port")?;
    let [own, default] =
        [setting.value, setting.initial].map(|value| value.try_into().unwrap_or(0));
    let tried = ping.port_number.and_then(nonzero).unwrap_or(own);

    let sessions = sessions::read(client)?.into_values();
    let stated = sessions
        .filter(|session| {
            session.has_address(path.record.dgid) || session.is_called(&peer.to_string())
        })
        .filter_map(|session| session.peer.port_number);
    let mut skipped = vec![0, tried];
    for number in stated.chain([own, default]) {
        if skipped.contains(&number) {
            continue;
        }
        skipped.push(number);
        if listens_on(client, ping, number) {
            let remedy = if number == own {
                "leave --port-number out".into()
            } else {
                format!("run 'ferry set port {number}' here, or 'ferry set port {own}' there")
            };
            return Ok(format!(
                "the port number differs: {peer} listens on {number}, not on {tried}: {remedy}"
            ));
        }
    }
    Ok(format!(
        "nothing listens on port number {tried} at {peer}: load rdma_ferry there, and start a \
         service or run 'ferry set echo on'; if it has one, the port number differs: compare \
         'ferry get port' on both"
    ))
}

fn listens_on(client: &mut Client, ping: &Ping, number: u16) -> bool {
    let guess = Ping {
        port_number: Some(number),
        timeout_ms: ping.timeout_ms.min(GUESS_MS),
        ..ping.clone()
    };
    // Only a node that listens can refuse with one of these errors.
    let reasons = [Errno::EPERM, Errno::EKEYREJECTED, Errno::EPROTONOSUPPORT];
    let failure = client.probe(&guess).err();
    failure.is_none_or(|error| reasons.contains(&error.errno()))
}

/// The name of the check under which a failed connection is reported.
fn failed_check(errno: Errno) -> &'static str {
    match errno {
        Errno::EPERM | Errno::EKEYREJECTED => "admission",
        Errno::EPROTONOSUPPORT => "version",
        Errno::EMSGSIZE => "mtu",
        Errno::ENONET => "rules",
        Errno::EBUSY => "lane",
        Errno::EUSERS | Errno::EMFILE => "limit",
        Errno::ESRCH => "resolver",
        _ => "connection",
    }
}

/// Explains a failed connection: its cause, and the remedy.
fn diagnose(
    client: &mut Client,
    error: &Error,
    peer: &Destination,
    admission: &Admission,
) -> Result<String, Error> {
    Ok(match error.errno() {
        Errno::EPERM if is_closed(admission) => {
            format!("this machine admits no other: run {ADMIT_COMMANDS}, here and on {peer}")
        }
        Errno::EPERM => format!(
            "{peer} does not admit this machine, or the rules here refuse it: \
             compare 'ferry admit' on both, and run {ADMIT_COMMANDS}"
        ),
        Errno::EKEYREJECTED => {
            format!("no cluster key is shared with {peer}: run 'ferry key load FILE' on both")
        }
        Errno::EPROTONOSUPPORT => {
            let settings = client.settings()?;
            let lowest = SettingValue::find(&settings, "protocol_version_min")?.value;
            let highest = SettingValue::find(&settings, "protocol_version_max")?.value;
            format!(
                "the versions differ: {peer} speaks none of the protocol's versions {lowest} to \
                 {highest}: upgrade the older node, or compare protocol_version_min and \
                 protocol_version_max in 'ferry get' on both"
            )
        }
        Errno::EMSGSIZE => format!("large packets to {peer} are lost at every MTU: {ALIGN_MTUS}"),
        Errno::ENONET => format!(
            "the rules for ports at one end exclude the port that leads to {peer}: compare \
             'ferry port rules' on both, or give an address of a port that they allow"
        ),
        Errno::ETIMEDOUT => format!(
            "{peer} has a path, but does not answer: check that it runs, that its RDMA device \
             is up, and that no firewall drops RoCE's UDP port 4791 or iWARP's TCP port"
        ),
        Errno::EBUSY => {
            format!("the lane to {peer} is drained: run 'ferry lane enable' at the end that did it")
        }
        Errno::EUSERS => format!(
            "this node or {peer} has no room for another peer: raise node_max_peers, or \
             compare 'rdma resource' with the device's limits"
        ),
        Errno::EMFILE => format!(
            "{peer} takes no more channels: raise node_max_accepted there, or \
             session_max_channels on both"
        ),
        Errno::ESRCH => format!("cannot connect to {peer}: {}", Error::no_resolver()),
        _ => format!("cannot connect to {peer}: {error}"),
    })
}
