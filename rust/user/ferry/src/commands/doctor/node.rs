// SPDX-License-Identifier: GPL-2.0

//! The doctor's checks of this node's own message service: admission, rules, devices and IDs.

use ferry_netlink::{Client, Counter, Error, Port};

use super::{Report, ADMIT_COMMANDS};
use crate::{
    commands::{admit::is_closed, if_available},
    port_rules,
};

impl Report {
    pub(super) fn check_admission(
        &mut self,
        client: &mut Client,
        ports: &[Port],
    ) -> Result<(), Error> {
        let Some(admission) = if_available(client.admission())? else {
            return Ok(());
        };
        let has_ethernet = ports.iter().any(|port| !port.is_infiniband());
        if admission.key_required && admission.keys == 0 {
            let cause = "a key is required and none is loaded, so no peer is admitted";
            self.warn("lane", cause);
        } else if is_closed(&admission) {
            // This is no fault on a node that only uses the path service.
            let state =
                format!("only this machine is admitted; to admit others, run {ADMIT_COMMANDS}");
            self.ok("admission", state);
        } else if admission.keys == 0 && admission.rules.prefixes.is_empty() && has_ethernet {
            let cause = "the rules name only partitions, so RoCE and iWARP admit everyone";
            self.warn("admission", cause);
        }
        Ok(())
    }

    pub(super) fn check_rules(&mut self, client: &mut Client) -> Result<(), Error> {
        let Some(text) = if_available(client.port_rules())? else {
            let cause = "the loaded module is older than this program: load it again";
            self.warn("module", cause);
            return Ok(());
        };
        let mut rules = port_rules::split(&text);
        if rules.is_empty() || if_available(port_rules::find_ports(client, &mut rules))?.is_none() {
            return Ok(());
        }
        // A rule for `all` may match nothing yet: it is there for the ports that come later.
        rules.retain(|rule| rule.ports.is_empty() && !rule.is_for_all());
        for rule in &rules {
            let cause = if rule.has_match {
                "decides for no port, as earlier rules match them first: reorder them"
            } else {
                "matches no port of this network namespace: compare it with 'ferry node'"
            };
            let (role, selector) = (&rule.role, &rule.selector);
            self.warn("rules", format!("the rule {role}:{selector} {cause}"));
        }
        Ok(())
    }

    /// Explains the counters that stay at 0 on a healthy node.
    pub(super) fn check_counters(&mut self, counters: &[Counter]) {
        if is_nonzero(counters, "node_id_clashes") {
            let cause = "a peer has had the same ID as another node: give each host a name of \
                         its own; dmesg has the address";
            self.warn("node", cause);
        }
        if is_nonzero(counters, "lanes_without_mrs") {
            let cause = "a lane has run on a device that cannot register memory, where large bulk \
                         data or a region ends its channel with EIO: use another device; dmesg \
                         has the name";
            self.warn("device", cause);
        }
    }
}

pub(super) fn is_nonzero(counters: &[Counter], name: &str) -> bool {
    let mut named = counters.iter().filter(|counter| counter.name == name);
    named.any(|counter| counter.value != 0)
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
