#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a peer can be reached by IPv4 or IPv6 address, by GID and by name, and that all of
# these lead to one session. A default node listens only while it has a service, uses the configured
# port number, and is separate from the nodes of other namespaces.
# Set-up: rxe, siw, and softib with and without IPoIB.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

listeners() { rdma resource show cm_id | awk '/ state LISTEN / { n++ } END { print n + 0 }'; }

# reaches DEST...: a channel to each destination reaches the same peer, over one session. That
# session has $lanes lanes, or one if the variable is unset.
reaches() {
	local dest name id=

	for dest; do
		name=c$((++channels))
		ulp "listen $name client=$b; connect $name client=$a to=$dest"
		channel_wait "$name"
		exchange_messages "$name"
		end_is "$name" "peer_id=${id:=${end[peer_id]}}"
	done
	await prints $((2 * ${lanes:-1})) queue_pairs
}

defaults_reach() {
	default_nodes_up
	reaches "$@"
}

listens_on_demand() {
	default_nodes_up
	connect_fails ECONNREFUSED early
	prints 0 listeners
	channel c
	not prints 0 listeners
	ulp reset
	prints 0 listeners
}

default_talks_to_itself() {
	default_nodes_up
	ulp "listen c client=$a; connect c client=$a to=${address[$a]}"
	channel_wait c
	exchange_messages c
	ulp "has c addr=fd00::1; has c.0 addr=fd00::1"
	ulp_fails ENOENT has c "addr=${address[$b]}"
}

# The lane is made by GID, so only the path cache can tell whose the address is.
has_a_cached_address() {
	reaches Storage "$(softib_gid 2)" 198.51.100.7
	ulp has "c$channels" addr=198.51.100.7
	ulp_fails ENOENT has "c$channels.0" addr=198.51.100.7
}

has_both_ipoib_addresses() {
	reaches 192.0.2.3
	ulp "has c$channels addr=192.0.2.3; has c$channels addr=$(softib_gid 2)"
	ulp "has c$channels.0 addr=192.0.2.2; has c$channels.0 addr=$(softib_gid 1)"
}

namespaces_are_apart() {
	default_nodes_up
	ulp "listen s client=$a; listen other client=$b"
	connect_fails ENOENT s
	ulp client outsider
	connect_fails ENETUNREACH other client=outsider
}

# Nodes with a port on siw and a port on softib have one session of two lanes.
two_addresses() {
	ulp "node $a addrs=$(softib_gid 0),${address[$a]}; client $a node=$a"
	ulp "node $b addrs=${address[$b]},$(softib_gid 2); client $b node=$b"
	lanes=2 reaches "${address[$b]}" "$(softib_gid 2)"
}

# port_setting OLD-PORT: default nodes listen on the configured port number, and not on the old one.
port_setting() {
	default_nodes_up
	channel c
	connect_fails ECONNREFUSED old service=c "port=$1"
	ulp "listen d client=$b; connect d client=$a to=${address[$b]} port=4321"
	channel_wait d
}

# Runs the echo modules of Documentation/examples. The client loads only if it gets its replies.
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

# The encoded timeout 15 means 134 ms. rxe does not report a queue pair's timeout, so a kprobe reads
# the value as it is set.
ack_timeout_is_short() {
	mount_tracefs
	echo 'p:ferry_test/modify rxe_modify_qp state=attr->qp_state timeout=attr->timeout:u8' >>"$tracing/kprobe_events"
	defer eval "echo 0 >$tracing/events/ferry_test/enable; echo -:ferry_test/modify >>$tracing/kprobe_events"
	echo 1 >"$tracing/events/ferry_test/enable"
	nodes_up
	channel c
	# State 3 is "ready to send", which each end enters once.
	equal "$(sed -nE 's/.* state=(0x)?3 timeout=//p' "$tracing/trace" | xargs)" "15 15"
}

has_btf() { [ -e /sys/kernel/btf/rdma_rxe ]; }

channels=0
for name in siw softib rxe; do must transport_up "$name"; done
must link_up left veth_l0 fd00::1/64
must link_up right veth_r0 fd00::2/64
must load_module ferry_check

scenario "nothing listens until a service is offered" listens_on_demand
scenario "on RoCE: by IPv4 address, IPv6 address and GID" defaults_reach 10.0.0.2 fd00::2 ::ffff:10.0.0.2
scenario "by IPv6 address first" defaults_reach fd00::2 10.0.0.2
scenario "a default node talks to itself" default_talks_to_itself
scenario "each namespace has its own services and routes" namespaces_are_apart
with_setting port 4321 scenario "the port number can be set" port_setting "$(ferry get port)"
given has_btf "the kprobe needs BTF" \
	scenario "on RoCE both ends retransmit well within lane_timeout_ms" scoped ack_timeout_is_short
check "the manual's example echoes" scoped example

transport_use siw
scenario "a node may have ports on two transports" two_addresses

transport_use softib
between_nodes "a name needs a resolver" connect_fails ESRCH c to=storage timeout_ms=1000
echo "storage $(softib_gid 2)" >"$TMP/hosts"
echo "198.51.100.7 $(softib_gid 2)" >>"$TMP/hosts"
must ferryd_up
between_nodes "on InfiniBand: by name, GID and an address that the resolver knows" \
	has_a_cached_address

must ipoib_up 1
must ipoib_up 2
transport_use ipoib
must define_node "$a" 192.0.2.2 softib1 ib1
must define_node "$b" 192.0.2.3 softib2 ib2
scenario "by IPoIB address, between namespaces" defaults_reach 192.0.2.3
between_nodes "and between nodes that have only an IPoIB address" has_both_ipoib_addresses
