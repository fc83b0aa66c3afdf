#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a client reaches its peer on an irregular network: with a dead rail, unequal MTUs, a
# switch that drops large packets, routes that depend on the source, one address on two ports, ports
# on standby or excluded, renamed devices, and a bond.
# Set-up: two namespaces joined by two rxe cables.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/admin.sh"

# reaches CHANNEL DEST [ARGUMENT...]: a new channel to DEST carries frames of full size.
reaches() {
	ulp "listen $1 client=b; connect $1 client=a to=$2 ${*:3}"
	channel_wait "$1"
	end_run "$1" len=4096 count=3
	audit_whole "$1"
}

# lane_has REGEX: the rows of left's lanes that are up match.
lane_has() { matches "$(rows left lane --state up)" "$1"; }

end_sessions() {
	left peer end --node '' && await lists_rows 0 left peer
}

name_with_a_dead_address() {
	default_nodes_up
	cut_second_rail
	ulp "listen c client=b; connect c client=a to=store timeout_ms=100000"
	printf '10.0.1.2 store\n10.0.0.2 store\n' >"$TMP/hosts"
	printf '[[provider]]\ntype = "dns"\n' >"$TMP/ferryd.toml"
	# shellcheck disable=SC2016 # The inner shell expands these.
	nsenter --net=/run/netns/left unshare --mount sh -c \
		'mount --bind "$0/hosts" /etc/hosts && exec ferryd --config "$0/ferryd.toml"' "$TMP" &
	# shellcheck disable=SC2064 # $! has to be expanded here.
	trap "stop_process $!" EXIT
	channel_wait c
	lane_has 'dev rxe_l0/1'
	ulp "connect d service=c client=a to=store"
	ulp_wait d connected=1
	matches "$(rows left peer)" 'lanes-started 1( |$)'
}

other_port_is_remembered() {
	default_nodes_up
	reaches c 10.0.1.2
	two_lanes
	end_sessions
	cut_second_rail
	ulp watch w client=a to=10.0.1.2
	reaches d 10.0.1.2
	lane_has 'dev rxe_l0/1'
	end_is w joined=0
}

# Another node answers on the remembered port, but does not have the dialled address.
remembered_port_has_a_new_owner() {
	default_nodes_up
	reaches c 10.0.1.2
	two_lanes
	ulp "unregister b"
	await lists_rows 0 left peer
	cut_second_rail
	node_up b
	ulp "listen d client=b; connect d client=a to=10.0.1.2 timeout_ms=5000"
	ulp_wait d disconnected=1
	end_is d connected=0
}

# A client's source address is used if it is local, and is refused otherwise.
source_is_named() {
	default_nodes_up
	ulp listen c client=b
	connect_fails EADDRNOTAVAIL d service=c source=10.0.0.77
	reaches e 10.0.1.2 source=10.0.1.1
}

# Only packets from 10.0.1.1 have a route to the address.
route_by_source() {
	ip_right address add 10.9.0.2/32 dev veth_r1
	ip_left route add 10.9.0.0/24 via 10.0.1.2 table 7
	ip_left rule add from 10.0.1.1 table 7
	default_nodes_up
	await says 'dev rxe_l1/1' left resolve -I 10.0.1.1 10.9.0.2
	reaches c 10.9.0.2 source=10.0.1.1
	ip_left rule delete from 10.0.1.1 table 7
	refuses '' left resolve -I 10.0.1.1 10.9.0.2
	ip_right address delete 10.9.0.2/32 dev veth_r1
}

one_address_on_both_ports() {
	local n

	for n in 0 1; do
		ip_left address add 192.0.2.1/32 dev veth_l$n
		ip_right address add 192.0.2.$((n + 2))/32 dev veth_r$n
		ip_left route add 192.0.2.$((n + 2)) dev veth_l$n src 192.0.2.1
		ip_right route add 192.0.2.1 dev veth_r$n metric $n
	done
	default_nodes_up
	await says 'dev rxe_l0/1 src 192.0.2.1' left resolve 192.0.2.2
	await says 'dev rxe_l1/1 src 192.0.2.1' left resolve 192.0.2.3
	ip_right route delete 192.0.2.1 dev veth_r0
	reaches c 192.0.2.3
	for n in 0 1; do
		ip_left address delete 192.0.2.1/32 dev veth_l$n
		ip_right address delete 192.0.2.$((n + 2))/32 dev veth_r$n
	done
}

# has_mtu MTU: the first rail's lane has that MTU at both ends.
has_mtu() {
	await lane_has "dev rxe_l0/1 [^"$'\n'"]*mtu $1"
	matches "$(rows right lane --dev rxe_r0)" "mtu $1"
}

# mtus LEFT-MTU RIGHT-MTU LANE-MTU: with those MTUs on the first cable, its lane gets LANE-MTU.
mtus() {
	ip_left link set veth_l0 mtu "$1"
	ip_right link set veth_r0 mtu "$2"
	default_nodes_up
	reaches c 10.0.0.2
	has_mtu "$3"
}

# lose_packets_with BITS: drops the IP packets whose length has those bits set, much as a switch
# with a small MTU would.
lose_packets_with() {
	tc -n right filter add dev veth_r0 ingress protocol ip u32 match u16 "$1" "$1" at 2 action drop
}

switch_has_no_jumbo_frames() {
	lose_packets_with 0x1000
	mtus 9000 9000 1024
}

no_full_frame_passes() {
	lose_packets_with 0x0400
	ulp "client a netns=${netns_fd[a]}"
	node_up b
	ulp listen c client=b
	connect_fails EMSGSIZE c timeout_ms=12000
}

# A port on standby carries channels only while the other port has failed.
standby_port() {
	ferry port rules set standby:interface=veth_r0
	default_nodes_up
	reaches c 10.0.0.2
	reaches d 10.0.0.2
	two_lanes
	await lane_has "dev rxe_l1/1 [^"$'\n'"]*channels 2"
	start_traffic c
	cut_second_rail
	await lane_has "dev rxe_l0/1 [^"$'\n'"]*channels 2"
	end_advances c.0
	netem_set left veth_l1
	await lane_has "dev rxe_l1/1 [^"$'\n'"]*channels 2"
	ulp "stop c; stop c.0"
	audit_whole c
}

# A port loses its lanes as soon as a rule excludes it, and the channel survives.
excluded_port() {
	default_nodes_up
	reaches c 10.0.1.2
	two_lanes
	ferry port rules set never:subnet=10.0.1.2/32
	await lists_rows 1 left lane --state up
	exchange_messages c
	ferry port rules set never:device='rxe_l*'
	await lists_rows 0 left lane --state up
	ferry port rules clear
	two_lanes
	end_is c disconnected=0
}

# Rules and filters apply to the new names of a device and an interface.
renamed() {
	ferry port rules set standby:device=rocep1
	default_nodes_up
	reaches c 10.0.0.2
	two_lanes
	rdma dev set rxe_l1 name rocep1
	ip_left link set veth_l1 name eth9
	await lists_rows 1 left lane --dev rocep1
	await lane_has 'role standby'
	ferry port rules set never:interface=eth9
	await lists_rows 1 left lane --state up
	ip_left link set eth9 name veth_l1
	rdma dev set rocep1 name rxe_l1
	two_lanes
	exchange_messages c
}

bond_up() {
	local side host=1

	add_veth left veth_l2 10.0.2.1/24 right veth_r2 10.0.2.2/24 && load_module bonding max_bonds=0 || return
	for side in left right; do
		ip -n $side -batch - <<-EOF || return
			address flush dev veth_${side::1}2
			link set veth_${side::1}2 down
			link add bond0 type bond mode active-backup
			link set veth_${side::1}2 master bond0
		EOF
		defer remove_link $side bond0
		link_up $side bond0 10.0.2.$((host++))/24 && add_rdma $side rxe rxe_${side::1}2 bond0 || return
	done
}

# A device on a bond gets a lane, as any other does.
bonded() {
	default_nodes_up
	reaches c 10.0.2.2
	await lists_rows 3 left lane --state up
}

# network_scenario TITLE FUNCTION [ARGUMENT...]: a scenario after which the rails and rules are
# reset.
network_scenario() {
	scenario "$@"
	must ferry port rules clear >/dev/null
	must heal_second_rail
	must tc -n right filter delete dev veth_r0 ingress
	must ip_left link set veth_l0 mtu 1500
	must ip_right link set veth_r0 mtu 1500
}

must two_rails
must tc -n right qdisc add dev veth_r0 clsact
network_scenario "a name's first address is dead, and the resolver starts late" \
	name_with_a_dead_address
network_scenario "a peer's other port is remembered, for channels" other_port_is_remembered
network_scenario "but does not lead to another node" remembered_port_has_a_new_owner
network_scenario "a client names its source" source_is_named
network_scenario "a route holds for one source" route_by_source
network_scenario "one address is on both ports" one_address_on_both_ports
network_scenario "the dialling end has the larger MTU" mtus 9000 1500 1024
network_scenario "the other end has" mtus 1500 9000 1024
network_scenario "both have jumbo frames" mtus 9000 9000 4096
network_scenario "but the switch has not" switch_has_no_jumbo_frames
network_scenario "a channel ends if no full frame passes" no_full_frame_passes
network_scenario "a port stands by until the other fails" standby_port
network_scenario "a port that is excluded loses its lanes at once" excluded_port
network_scenario "rules and filters follow a device and an interface that are renamed" renamed
must bond_up
network_scenario "a bond is a port like any other" bonded
