// SPDX-License-Identifier: GPL-2.0

//! The doctor's checks of the message service: admission, lanes, devices and node IDs.

use ferry_netlink::{
    path::Query, peer::Ping, port::Port, uapi, value::Counter, Client, Errno, Error,
};

use super::{if_permitted, Level, Report};
use crate::{commands::admit::is_closed, output::port_name};

/// How long a destination has to say whether it admits this machine.
const CONNECT_MS: u32 = 5000;

const OPEN_IT: &str = "'ferry key load FILE', 'ferry admit set --subnet CIDR' or \
                       'ferry admit set --any'";

impl Report {
    pub(super) fn check_admission(
        &mut self,
        client: &mut Client,
        ports: &[Port],
    ) -> Result<(), Error> {
        let Some(admission) = if_permitted(client.admission())? else {
            return Ok(());
        };
        let has_ethernet = ports.iter().any(|port| !port.is_infiniband());
        if admission.key_required && admission.keys == 0 {
            let cause = "a key is required and none is loaded, so no peer is admitted";
            self.add(Level::Warning, "lane", cause);
        } else if is_closed(&admission) {
            // That is right for a node that only uses paths.
            let state = format!("only this machine is admitted; to admit others, run {OPEN_IT}");
            self.add(Level::Ok, "admission", state);
        } else if admission.keys == 0 && admission.rules.prefixes.is_empty() && has_ethernet {
            let cause = "the rules name only partitions, so RoCE and iWARP admit everyone";
            self.add(Level::Warning, "admission", cause);
        }
        Ok(())
    }

    /// Connects to the destination. Any other failure than a refusal may only mean that the
    /// destination has no service, or no Ferry.
    pub(super) fn check_admitted_by(
        &mut self,
        client: &mut Client,
        query: &Query,
    ) -> Result<(), Error> {
        // A ping that this user may not send fails with the same errno as one that is refused.
        let Some(admission) = if_permitted(client.admission())? else {
            return Ok(());
        };
        let ping = Ping {
            destination: query.destination.clone(),
            port_number: None,
            pkey: query.hints.pkey,
            traffic_class: None,
            size: 8,
            timeout_ms: CONNECT_MS,
        };
        let peer = &query.destination;
        let cause = match client.ping(&ping).map_err(|error| error.errno()) {
            Err(Errno::EPERM) if is_closed(&admission) => {
                format!("this machine admits no other: run {OPEN_IT}, here and on {peer}")
            }
            Err(Errno::EPERM) => format!(
                "{peer} does not admit this machine, or the rules here refuse it: \
                 compare 'ferry admit' on both, and run {OPEN_IT}"
            ),
            Err(Errno::EKEYREJECTED) => {
                format!("no cluster key is shared with {peer}: run 'ferry key load FILE' on both")
            }
            _ => return Ok(()),
        };
        self.add(Level::Error, "admission", cause);
        Ok(())
    }

    /// Explains the counters that stay at 0 on a healthy node.
    pub(super) fn check_counters(&mut self, counters: &[Counter]) {
        let has_counted = |name| counters.iter().any(|it| it.name == name && it.value != 0);
        if has_counted("node_id_clashes") {
            let cause = "a peer has had the same ID as another node: give each host a name of \
                         its own; dmesg has the address";
            self.add(Level::Warning, "node", cause);
        }
        if has_counted("lanes_without_mrs") {
            let cause = "a lane has run on a device that cannot register memory, where large bulk \
                         data or a region ends its channel with EIO: use another device; dmesg \
                         has the name";
            self.add(Level::Warning, "device", cause);
        }
    }

    pub(super) fn check_lanes(&mut self, client: &mut Client) -> Result<(), Error> {
        for lane in if_permitted(client.lanes())?.unwrap_or_default() {
            if !lane.is(uapi::FERRY_LANE_STATE_DOWN) {
                continue;
            }
            let from = port_name(&lane.device, lane.port).unwrap_or("a port that is gone".into());
            let to = lane.remote.map_or("its peer".into(), |it| it.to_string());
            let cause = lane.error.map_or(String::new(), |it| format!(" ({it})"));
            let down = format!("lane {}, from {from} to {to}, is down{cause}", lane.id);
            self.add(Level::Warning, "lane", down);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checks_that_warn(name: &str, value: u64) -> Vec<&'static str> {
        let mut report = Report::default();
        report.check_counters(&[Counter {
            name: name.into(),
            value,
            help: String::new(),
            gauge: false,
        }]);
        report.0.iter().map(|finding| finding.check).collect()
    }

    #[test]
    fn a_counter_is_explained_only_once_it_has_counted() {
        assert_eq!(checks_that_warn("lanes_without_mrs", 1), ["device"]);
        assert_eq!(checks_that_warn("node_id_clashes", 2), ["node"]);
        assert!(checks_that_warn("lanes_without_mrs", 0).is_empty());
        assert!(checks_that_warn("lanes_started", 1).is_empty());
    }
}
