# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# The scenarios of admin/two-rails.sh for `ferry node`, filtered lists, source addresses, rules for
# ports and metrics.

# This host name would break a table, a terminal and a Prometheus label if it were not escaped.
hostile=$'st"o\\re 1\e'

two_services() {
	default_nodes_up
	channel c
	channel d
	two_lanes
}

shows_the_node() {
	says 'incarnation +none.*7470, not listening' right node
	two_services
	end_run c len=8 count=5
	end_read c
	json_has "length == 1 and (.[0] | .node_id == \"$(printf %016x "${end[peer_id]}")\" and
		.host_name == \"$HOSTNAME\" and .port_number == 7470 and .listening and .sessions == 1 and
		any(.ports[]; [.device, .interface, .address, .role] == [\"rxe_r1\", \"veth_r1\", \"10.0.1.2\", \"use\"]) and
		.clients == [{client: \"b\", channels: 2, watches: 0}] and
		any(.services[]; .service == \"c\" and .listening and .received == 5))" right -j node
	says 'rxe_r1/1 +roce +active +use +veth_r1 +10.0.1.2.* c +b +yes +1 +0 +0 +5' right node
}

filters_lists() {
	two_services
	lists_rows 1 left peer --peer "$HOSTNAME" --state alive --dev rxe_l1
	lists_rows 1 left peer --peer 10.0.1.2
	lists_rows 0 left peer --peer 10.0.1.1
	lists_rows 1 left lane --dev rxe_l1/1 --peer 10.0.0.2
	lists_rows 1 left channel --service d --client a --state open
	lists_rows 0 left channel --session 99999
	lists_rows 2 ferry -n /run/netns/right channel
	refuses 'cannot enter the network namespace /run/netns/middle' ferry -n middle peer
	exits_with 2 'options after the action' left peer --session 1 end 2
}

ends_a_session() {
	default_nodes_up
	channel c
	exits_with 2 'give either sessions' left peer end
	refuses 'cannot end session 99999: there is no such session' left peer end 99999
	refuses 'no session matches' left peer end --state dead
	end_is c disconnected=0
	says '^session [0-9]+ is ended$' left peer end --peer 10.0.0.2
	ulp_wait c disconnected=1
}

dials_from_a_source() {
	default_nodes_up
	until_healed right set echo off
	right set echo on
	says '1 received' left ping -c 1 -I veth_l1 10.0.1.2
	says ' src 10.0.1.1 ' left resolve -I rxe_l1/1 10.0.1.2
	refuses 'cannot ping' left ping -c 1 --source 10.0.0.77 10.0.0.2
	refuses 'cannot measure' left bench -I 10.0.0.77 10.0.0.2
	refuses 'error +destination' left doctor -I 10.0.0.77 10.0.0.2
	refuses 'the source eth9 is no IP address' left ping -I eth9 10.0.0.2
}

reaches_link_local() {
	link_up left veth_l1 fe80::1/64
	link_up right veth_r1 fe80::2/64
	default_nodes_up
	ulp listen c client=b
	await says '^fe80::2%veth_l1 dev rxe_l1/1 .* verified' left resolve --verify --as gid fe80::2%veth_l1
	await refuses ': the node has no echo service' left ping --as ip fe80::2%veth_l1
	says 'ok +connection +fe80::2%veth_l1 answers' left doctor --wait 60000 fe80::2%veth_l1
	left path flush fe80::2%veth_l1
	refuses 'there is no interface eth9' left ping fe80::2%eth9
	refuses 'error +destination .*there is no interface eth9' left doctor fe80::2%eth9
}

# has_metric NAME LABEL-REGEX VALUE: the metrics that `scrape` has read include that sample.
has_metric() { matches $'\n'"$(<"$TMP/metrics")"$'\n' $'\n'"ferry_$1(\{[^}]*$2[^}]*\})? $3"$'\n'; }

scrape() { left stats --prometheus >"$TMP/metrics"; }

# lane_metrics_are UP DRAINED: the metrics show that many of the peer's two lanes in each state.
lane_metrics_are() {
	scrape && has_metric peer_lanes_peak '' 2 && has_metric peer_lanes_up '' "$1" &&
		has_metric peer_lanes_drained '' "$2"
}

# The metrics distinguish a lane that an admin has drained from a lane that was lost.
alerts_can_tell() {
	two_services
	left lane disable --device rxe_l1
	await lane_metrics_are 1 1
	left lane enable --device rxe_l1
	await lane_metrics_are 2 0
	cut_second_rail
	ulp "start c len=8 count=0 burst=1 gap_us=50000; start d len=8 count=0 burst=1 gap_us=50000"
	await lane_metrics_are 1 0
	has_metric peer_dead '' 0
}

# shellcheck disable=SC2016 # The dollars are awk's.
metrics_are_valid() {
	until_healed hostname "$HOSTNAME"
	printf %s "$hostile" >/proc/sys/kernel/hostname
	two_services
	ulp "connect e service=c client=a to=10.0.0.2 traffic_class=32"
	ulp_wait e connected=1
	end_run c kind=request len=8 count=3
	scrape
	promtool check metrics <"$TMP/metrics"
	prints '' awk '!/^#/ { sub(/ [^ ]*$/, ""); if (seen[$0]++) print }' "$TMP/metrics"
	matches "$(<"$TMP/metrics")" 'ferry_peer_sessions\{peer="st[^}]*\} 2'
	has_metric port_lanes 'port="rxe_l0/1",state="up"' 2
	has_metric service_messages_sent_total 'client="a",service="c"' 3
	has_metric operation_latency_seconds_count '' '[1-9][0-9]*'
	matches "$(rows left peer)" ' host st[^ ]* id [0-9a-f]{16} '

	in_netns left setpriv --bounding-set -net_admin ferry stats --prometheus >"$TMP/metrics"
	has_metric collector_privileged '' 0
	has_metric port_active 'port="rxe_l0/1"' 1
	has_metric sessions '' 2
}

# The test has mounted a tmpfs over /etc/modprobe.d.
keeps_rules() {
	local rules='standby:device=rxe_l1/1,never:subnet=192.0.2.0/24'

	refuses 'sometimes:all' ferry port rules set --save use:all sometimes:all
	says "add --save, or put 'options rdma_ferry ports=$rules'" ferry port rules set "${rules%,*}" "${rules#*,}"
	prints $'role standby selector device=rxe_l1/1 ports rxe_l1/1\nrole never selector subnet=192.0.2.0/24' \
		rows left port rules
	says 'rxe_l1/1 +roce +active +standby' left node
	prints '' ls -A /etc/modprobe.d
	ferry port rules set --save "$rules"
	rmmod ferry_check rdma_ferry
	modprobe ferry_check
	lists_rows 2 ferry port rules
	ferry port rules clear --save
	lists_rows 0 ferry port rules
	prints '' ls -A /etc/modprobe.d
}
