#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A peer is reached by IP address, GID or name, and all of them lead to one session.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

# The clients `a` and `b` use the default nodes of their namespaces.
defaults_up() { ulp "client $a netns=${netns_fd[$a]}; client $b netns=${netns_fd[$b]}"; }

listeners() { rdma resource show cm_id | awk '/ state LISTEN / { n++ } END { print n + 0 }'; }

# reaches DEST...: by each of them, and over one session with `lanes` lanes, or one.
reaches() {
	local dest name id=

	for dest; do
		name=c$((++channels))
		ulp "listen $name client=$b; connect $name client=$a to=$dest"
		channel_wait "$name"
		converse "$name"
		end_is "$name" "peer_id=${id:=${end[peer_id]}}"
	done
	await prints $((2 * ${lanes:-1})) queue_pairs
}

defaults_reach() {
	defaults_up
	reaches "$@"
}

listens_on_demand() {
	defaults_up
	connect_fails ECONNREFUSED early
	prints 0 listeners
	channel c
	not prints 0 listeners
	ulp reset
	prints 0 listeners
}

default_talks_to_itself() {
	defaults_up
	ulp "listen c client=$a; connect c client=$a to=${address[$a]}"
	channel_wait c
	converse c
}

namespaces_are_apart() {
	defaults_up
	ulp "listen s client=$a; listen other client=$b"
	connect_fails ENOENT s
	ulp client outsider
	connect_fails ENETUNREACH other client=outsider
}

two_addresses() {
	ulp "node $a addrs=$(softib_gid 0),${address[$a]}; client $a node=$a"
	ulp "node $b addrs=${address[$b]},$(softib_gid 2); client $b node=$b"
	lanes=2 reaches "${address[$b]}" "$(softib_gid 2)"
}

port_setting() {
	defaults_up
	channel c
	connect_fails ECONNREFUSED old service=c "port=$1"
	ulp "listen d client=$b; connect d client=$a to=${address[$b]} port=4321"
	channel_wait d
}

# The modules of Documentation/examples. The client loads only if it is answered.
example() {
	not in_netns left modprobe ferry_echo_client dest=10.0.0.2 || return
	in_netns right modprobe ferry_echo_server && defer rmmod ferry_echo_server || return
	in_netns left modprobe ferry_echo_client dest=10.0.0.2 text=ahoy count=2 &&
		rmmod ferry_echo_client && matches "$(kernel_log)" 'reply 2: ahoy'
}

ferryd_up() {
	ferryd --socket-dir "$TMP" --hosts "$TMP/hosts" 2>"$TMP/ferryd.log" &
	defer stop_process $!
	await grep -q 'ready$' "$TMP/ferryd.log"
}

# 15 stands for 134 ms. rxe does not show a queue pair's timeout, so a probe reads it as it is set.
ack_timeout_is_short() {
	local tracing=$TMP/tracing

	mkdir "$tracing"
	mount -t tracefs tracefs "$tracing"
	defer umount "$tracing"
	echo 'p:ferry_test/modify rxe_modify_qp state=attr->qp_state timeout=attr->timeout:u8' >>"$tracing/kprobe_events"
	defer eval "echo 0 >$tracing/events/ferry_test/enable; echo -:ferry_test/modify >>$tracing/kprobe_events"
	echo 1 >"$tracing/events/ferry_test/enable"
	nodes_up
	channel c
	# State 3 is "ready to send", which each end enters once.
	equal "$(sed -nE 's/.* state=(0x)?3 timeout=//p' "$tracing/trace" | xargs)" "15 15"
}

channels=0
for name in siw softib rxe; do must wire_up "$name"; done
must link_up left veth_l0 fd00::1/64
must link_up right veth_r0 fd00::2/64
must load_module ferry_check

scenario "nothing listens until a service is offered" listens_on_demand
scenario "on RoCE: by IPv4 address, IPv6 address and GID" defaults_reach 10.0.0.2 fd00::2 ::ffff:10.0.0.2
scenario "by IPv6 address first" defaults_reach fd00::2 10.0.0.2
scenario "a default node talks to itself" default_talks_to_itself
scenario "each namespace has its own services and routes" namespaces_are_apart
with_setting port 4321 scenario "the port number can be set" port_setting "$(ferry get port)"
scenario "on RoCE both ends retransmit well within lane_timeout_ms" scoped ack_timeout_is_short
check "the manual's example echoes" scoped example

wire_use siw
scenario "a node may have ports on two wires" two_addresses

wire_use softib
between_nodes "a name needs a resolver" connect_fails ESRCH c to=storage timeout_ms=1000
echo "storage $(softib_gid 2)" >"$TMP/hosts"
echo "198.51.100.7 $(softib_gid 2)" >>"$TMP/hosts"
must ferryd_up
between_nodes "on InfiniBand: by name, GID and an address that the resolver knows" \
	reaches Storage "$(softib_gid 2)" 198.51.100.7

must ipoib_up 1
must ipoib_up 2
wire_use ipoib
must wire_end "$a" 192.0.2.2 softib1 ib1
must wire_end "$b" 192.0.2.3 softib2 ib2
scenario "by IPoIB address, between namespaces" defaults_reach 192.0.2.3
between_nodes "and between nodes that have only an IPoIB address" reaches 192.0.2.3
