#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# What the admin of a node with two rails can see and do. Making the rails takes longer than most
# scenarios, so all share them.
# kernels: stock

# shellcheck source=selftests/admin/lib.sh
. "$(dirname "$0")/lib.sh"
# shellcheck source=selftests/admin/lib-doctor.sh
. "$SELFTESTS/admin/lib-doctor.sh"
# shellcheck source=selftests/admin/lib-inspect.sh
. "$SELFTESTS/admin/lib-inspect.sh"

require promtool

# visit TITLE FUNCTION: a scenario, after which its `afterwards` commands run even if it has failed.
visit() {
	: >"$TMP/afterwards"
	scenario "$@"
	must . "$TMP/afterwards"
}

must two_rails
visit "doctor: nothing listens" no_listener
visit "doctor: the port number differs" other_port_number
visit "doctor: two separate rails are healthy: idle, under traffic, and with one on standby" healthy
visit "doctor: so is a peer that has one port" one_port_there
visit "doctor: a stalled service is found from both ends" stalled_service
visit "doctor: a second adapter has no lane, until a rule leaves it out" dead_second_rail
visit "doctor: a rule excludes the port, and another matches none" rules_in_the_way
visit "doctor: the peer's MTU is smaller" smaller_mtu_there
visit "ferry node shows the ID, ports, clients and services" shows_the_node
visit "lists take filters, and a namespace by name or path" filters_lists
visit "an admin ends a session" ends_a_session
visit "ping, bench and doctor take a source" dials_from_a_source
visit "a link-local address is no host name" reaches_link_local
visit "promtool accepts the metrics, whatever a peer is called" metrics_are_valid
visit "the metrics tell a lost lane from a drained one" alerts_can_tell
visit "doctor: large packets are lost on the way" large_packets_lost
must mkdir -p /etc/modprobe.d
must mount -t tmpfs tmpfs /etc/modprobe.d
defer umount /etc/modprobe.d
visit "rules for ports are checked, set, and saved for the next load" keeps_rules
