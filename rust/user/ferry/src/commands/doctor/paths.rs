// SPDX-License-Identifier: GPL-2.0

//! The doctor's checks of what resolving depends on: ports, the SA, ibacm and the resolver.

use std::{fs, os::unix::net::UnixStream};

use ferry_netlink::{
    daemon, interfaces::is_link_local, uapi, Destination, Errno, Error, Path, Port, Query,
    Resolution, FULL_MEMBER,
};

use super::{Level, Report};
use crate::{commands::path::PathView, output::pkey_list};

impl Report {
    /// Reports the outcome of resolving the destination. Returns the path, if there is one.
    pub(super) fn check_path(
        &mut self,
        answer: Result<Resolution, Error>,
        query: &Query,
        ports: &[Port],
    ) -> Option<Path> {
        let cause = match answer {
            Ok(Resolution::Path(path)) => {
                let level = if path.stale {
                    Level::Warning
                } else {
                    Level::Ok
                };
                self.add(level, "destination", PathView::from(&path));
                return Some(path);
            }
            Ok(Resolution::OffFabric(address)) => {
                let name = &query.destination;
                format!("{name} is {address}, which no RDMA port reaches")
            }
            Err(error) => diagnose(&error, query, ports),
        };
        self.error("destination", cause);
        None
    }

    pub(super) fn check_ports(&mut self, ports: &[Port]) {
        if ports.is_empty() {
            self.error("port", "this network namespace has no RDMA device");
        }
        // A spare port that is down keeps nothing from resolving.
        let any_works = ports.iter().any(|port| port_fault(port).is_none());
        for port in ports {
            match port_fault(port) {
                Some(fault) if any_works => self.warn("port", fault),
                Some(fault) => self.error("port", fault),
                None if port.subscription == uapi::FERRY_SUBSCRIPTION_TAKEN => {
                    let taken = "another program takes the SA's notices, so paths only expire";
                    self.warn("port", format!("{port} is active, but {taken}"));
                }
                None => self.ok("port", format!("{port} is active")),
            }
        }
    }

    /// `has_responder` tells whether the module answers the path queries of stock ULPs.
    pub(super) fn check_ibacm(&mut self, has_responder: bool) {
        let remedy = "systemctl disable --now ibacm.socket ibacm.service";
        let socket = daemon::socket_dir().join("ibacm-unix.sock");
        if let Some(pid) = find_process("ibacm") {
            let ibacm = format!("ibacm (pid {pid})");
            if has_responder {
                self.error("ibacm", format!("{ibacm} competes with Ferry: {remedy}"));
            } else {
                let kept = format!("{ibacm} serves stock ULPs, as the responder is off");
                self.ok("ibacm", kept);
            }
        } else if UnixStream::connect(&socket).is_ok() && daemon::status().is_err() {
            let holder = format!("a program other than ferryd holds {}", socket.display());
            self.warn("ibacm", format!("{holder}: {remedy}"));
        } else {
            self.ok("ibacm", "ibacm is not running");
        }
    }

    pub(super) fn check_resolver(&mut self, attached: bool) {
        if !attached {
            let cause = "ferryd is not attached, so names do not resolve";
            return self.warn("resolver", cause);
        }
        self.ok("resolver", "a resolver is attached");
        match daemon::status() {
            Ok(status) => {
                if let Some(error) = status.reload_error {
                    self.warn("resolver", format!("ferryd's last reload failed: {error}"));
                }
                for error in status.provider_errors {
                    self.warn("resolver", error);
                }
            }
            Err(error) => self.warn("resolver", error),
        }
    }
}

/// Why the port cannot resolve, if it cannot.
fn port_fault(port: &Port) -> Option<String> {
    if port.active {
        let sm = port.sm_lid;
        return port.sa_silent.then(|| {
            format!("the SA at LID {sm} does not answer {port}: is the subnet manager running?")
        });
    }
    let Port { device, number, .. } = port;
    let file = format!("/sys/class/infiniband/{device}/ports/{number}/phys_state");
    let has_link = fs::read_to_string(file).is_ok_and(|state| state.contains("LinkUp"));
    Some(match (port.is_infiniband(), has_link) {
        (true, true) => format!("{port} has a link, but no subnet manager has configured it"),
        (true, false) => format!("{port} has no link: check the cable and the switch port"),
        (false, _) => format!("{port} is down: check its network interface"),
    })
}

fn find_process(name: &str) -> Option<u32> {
    let pids = fs::read_dir("/proc").ok()?.flatten();
    let mut pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.find(|pid| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|comm| comm.trim_end() == name)
    })
}

/// Explains why a query has failed.
fn diagnose(error: &Error, query: &Query, ports: &[Port]) -> String {
    let destination = &query.destination;
    let is_on_subnet = |port: &&Port| port.active && port.is_infiniband();
    let subnet_ports: Vec<_> = ports.iter().filter(is_on_subnet).collect();
    let membership = |port: &&Port| format!("{port} has {}", pkey_list(&port.pkeys));
    let memberships = Vec::from_iter(subnet_ports.iter().map(membership)).join("; ");
    let has_member = |pkey| ports.iter().any(|port| port.membership(pkey).is_some());
    let is_address =
        matches!(destination, Destination::Address(_)) || destination.link_local().is_some();
    let lacks_interface =
        matches!(destination, Destination::Address(address) if is_link_local(*address));

    match (error.errno(), query.hints.pkey) {
        (Errno::EADDRNOTAVAIL, Some(pkey)) if !has_member(pkey) => {
            format!("no shared partition: no port here is in {pkey:#06x} ({memberships})")
        }
        // The SA gives the same answer for a port in another partition as for a port that does not
        // exist.
        (Errno::EHOSTUNREACH, _) if !subnet_ports.is_empty() && !is_address => {
            let mut pkeys = subnet_ports.iter().flat_map(|port| &port.pkeys);
            let limited = if pkeys.any(|pkey| pkey & FULL_MEMBER == 0) {
                "; two limited members, with P_Keys below 0x8000, cannot reach each other"
            } else {
                ""
            };
            format!(
                "the SA has no path to {destination}: there is no shared partition, or it is down \
                 ({memberships}{limited})"
            )
        }
        (Errno::ENOENT, _) if destination.is_host_name() => {
            format!("none of ferryd's providers knows the name {destination}")
        }
        _ if lacks_interface => format!(
            "cannot resolve {destination}: {error}; name its link, as in {destination}%INTERFACE"
        ),
        _ => format!("cannot resolve {destination}: {error}"),
    }
}
