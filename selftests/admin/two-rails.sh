#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that an admin can diagnose and manage a node. `ferry doctor` names each fault on the way to
# a service, and no fault where there is none. Lists, filters, source addresses and rules for ports
# work, and the Prometheus metrics are valid. The scenarios are in scenarios/.
# Set-up: two namespaces joined by two rxe cables, which all scenarios share.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/admin.sh"
. "$SELFTESTS/admin/scenarios/doctor.sh"
. "$SELFTESTS/admin/scenarios/inspect.sh"

require promtool

must two_rails
scenario "doctor: nothing listens" no_listener
scenario "doctor: the port number differs" other_port_number
scenario "doctor: two separate rails are healthy: idle, under traffic, and with one on standby" \
	healthy
scenario "doctor: so is a peer that has one port" one_port_there
scenario "doctor: a stalled service is found from both ends" stalled_service
scenario "doctor: a second adapter has no lane, until a rule leaves it out" dead_second_rail
scenario "doctor: a rule excludes the port, and another matches none" rules_in_the_way
scenario "doctor: the peer's MTU is smaller" smaller_mtu_there
scenario "ferry node shows the ID, ports, clients and services" shows_the_node
scenario "lists take filters, and a namespace by name or path" filters_lists
scenario "an admin ends a session" ends_a_session
scenario "ping, bench and doctor take a source" dials_from_a_source
scenario "a link-local address is no host name" reaches_link_local
scenario "promtool accepts the metrics, whatever a peer is called" metrics_are_valid
scenario "the metrics tell a lost lane from a drained one" alerts_can_tell
scenario "doctor: large packets are lost on the way" large_packets_lost
must mkdir -p /etc/modprobe.d
must mount -t tmpfs tmpfs /etc/modprobe.d
defer umount /etc/modprobe.d
scenario "rules for ports are checked, set, and saved for the next load" keeps_rules
