#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a path on RoCE equals the one that rdma_cm resolves, for IPv4, IPv6, VLANs and
# gateways, and that a path on iWARP needs only a route. Cached paths and watches track changes of
# routes, neighbours, MTUs, links and devices, and each namespace has its own paths.
# Set-up: two namespaces joined by two rxe cables. One scenario uses siw.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

# path_to ADDRESS "FIELD=VALUE..." [KEY=VALUE...]: the path to that address has those fields. In
# them, wire=2 is RoCE and wire=3 is iWARP.
path_to() {
	# shellcheck disable=SC2086 # The fields are words.
	asker ask "to=$1" "${@:3}" && has_fields "$said" $2
}

# agrees ADDRESS [KEY=VALUE...]: Ferry and rdma_cm give the same record, device and interface.
agrees() {
	local found

	await path_to "$1" wire=2 "${@:2}" && found=${said% wire=*} &&
		asker ask "to=$1" via=rdma_cm "${@:2}" &&
		equal "$found" "${said% wire=*}"
}

# port_has ADDRESS: a port in left has the address. A RoCE GID appears some time after its address.
port_has() { matches "$(in_netns left ferry port list)" "[ ,]$1(,|$|"$'\n'")"; }

add_address() { link_up "$@" && defer ip -n "$1" address delete "$3" dev "$2"; }

# A neighbour's path equals rdma_cm's, and is then served from the cache in any context.
neighbour() {
	asker_says -EAGAIN ask to=10.0.0.2 via=lookup &&
		path_to 10.0.0.2 "source=$from_neighbour dmac=$(link_mac right veth_r0) dev=rxe_l0" &&
		path_to 10.0.0.2 "source=$from_cache" via=lookup context=hardirq && agrees 10.0.0.2 &&
		path_to ::ffff:10.0.0.2 "source=$from_cache" && agrees 10.0.0.1
}

ipv6() {
	add_address left veth_l0 2001:db8::1/64 && add_address right veth_r0 2001:db8::2/64 &&
		add_address left veth_l0 fe80::1/64 && add_address right veth_r0 fe80::2/64 &&
		await port_has 2001:db8::1 && await port_has fe80::1 && agrees 2001:db8::2 &&
		await path_to fe80::2 "sgid=fe80::1 dmac=$(link_mac right veth_r0)" from=fe80::1 &&
		asker_says -ENETUNREACH ask to=fe80::2
}

vlan() {
	ip_left link add link veth_l0 name vlan_l type vlan id 7 && defer remove_link left vlan_l &&
		ip_right link add link veth_r0 name vlan_r type vlan id 7 &&
		defer remove_link right vlan_r &&
		link_up left vlan_l 10.7.0.1/24 && link_up right vlan_r 10.7.0.2/24 &&
		await port_has 10.7.0.1 && agrees 10.7.0.2
}

set_mac() {
	ip_right link set "$1" address "$2" &&
		ip_left neighbour replace "$3" dev "$4" lladdr "$2" nud stale
}

# A path through a gateway tracks the gateway's MAC address and the routes.
gateway() {
	asker_says -ENETUNREACH ask to=10.9.9.9 && ip_left route add 10.9.0.0/16 via 10.0.0.2 &&
		defer ip_left route flush root 10.9.0.0/16 && agrees 10.9.9.9 && asker watch to=10.9.9.9 &&
		await last_logged dev=rxe_l0 && set_mac veth_r0 02:00:00:00:00:09 10.0.0.2 veth_l0 &&
		path_to 10.9.9.9 dmac=02:00:00:00:00:09 && path_to 10.0.0.2 wire=2 &&
		ip_left route add 10.9.9.0/24 via 10.0.1.2 && path_to 10.9.9.9 dev=rxe_l1 &&
		agrees 10.9.9.9 &&
		await last_logged dev=rxe_l1 && path_to 10.0.0.2 wire=2 via=lookup &&
		ip_left route flush root 10.9.0.0/16 && asker_says -ENETUNREACH ask to=10.9.9.9 &&
		await last_logged -ENETUNREACH
}

next_hop_object() {
	ip_left nexthop add id 5 via 10.0.0.2 dev veth_l0 && defer ip_left nexthop delete id 5 &&
		ip_left route add 10.8.0.0/16 nhid 5 && path_to 10.8.0.1 dev=rxe_l0 &&
		ip_left nexthop replace id 5 via 10.0.1.2 dev veth_l1 && path_to 10.8.0.1 dev=rxe_l1
}

mac_changes() {
	asker watch to=10.0.0.2 && await last_logged dev=rxe_l0 && path_to 10.0.1.2 wire=2 &&
		set_mac veth_r0 02:00:00:00:00:07 10.0.0.2 veth_l0 &&
		path_to 10.0.0.2 dmac=02:00:00:00:00:07 && await last_logged dmac=02:00:00:00:00:07 &&
		path_to 10.0.1.2 wire=2 via=lookup
}

mtu_changes() {
	path_to 10.0.0.2 mtu=0x83 && ip_left link set veth_l0 mtu 9000 &&
		defer ip_left link set veth_l0 mtu 1500 &&
		path_to 10.0.0.2 mtu=0x85
}

# A query may name its source address or device, and fails if that cannot reach the destination.
sources() {
	add_address left veth_l0 10.0.0.5/24 && await port_has 10.0.0.5 &&
		agrees 10.0.0.2 from=10.0.0.5 && asker_says -EADDRNOTAVAIL ask to=10.0.0.2 from=10.0.0.99 &&
		path_to 10.0.0.2 dev=rxe_l0 dev=rxe_l0 &&
		asker_says -ENETUNREACH ask to=10.0.0.2 dev=rxe_r0 &&
		asker_says -EADDRNOTAVAIL ask to=10.0.0.2 pkey=0x8001 &&
		asker_says -ENETUNREACH ask to=127.0.0.1
}

silent_neighbour() { asker_says -EHOSTUNREACH ask to=10.0.0.77; }

namespaces_are_apart() {
	path_to 10.0.0.2 dev=rxe_l0 && asker_netns=right path_to 10.0.0.2 dev=rxe_r0 &&
		asker_netns='' asker_says -ENETUNREACH ask to=10.0.0.2 &&
		not matches "$(in_netns right ferry path list)" rxe_l0
}

link_goes_down() {
	path_to 10.0.1.2 dev=rxe_l1 && ip_left link set veth_l1 down &&
		asker_says -ENETUNREACH ask to=10.0.1.2 &&
		ip_left link set veth_l1 up && await path_to 10.0.1.2 dev=rxe_l1
}

# Ferry has to destroy its CM IDs before rdma_cm reports the removal to them. An ID that lives that
# long may drop its reference to a GID entry after the GID table has gone.
device_goes() {
	asker watch to=10.0.1.2 && await last_logged dev=rxe_l1 &&
		trace_events rdma_cma/cm_event_handler &&
		trace_events rdma_cma/cm_id_destroy && asker start to=10.0.1.100 via=resolve count=5 &&
		remove_rdma left rxe_l1 && asker finish && matches "$said" '^5 -E' &&
		lines_match $tracing/trace 'cm_id_destroy.*dst=10\.0\.1\.100' -ge 1 &&
		lines_match $tracing/trace DEVICE_REMOVAL -eq 0 && await asker_logged -ENETUNREACH &&
		asker clear && add_rdma left rxe rxe_l1 veth_l1 && await last_logged dev=rxe_l1
}

# A path on iWARP comes from the route alone, even for an address that nobody has.
iwarp() {
	local asker_netns=

	siw_link 0 && path_to 10.1.0.77 "wire=3 source=$from_route sgid=::ffff:10.1.0.1 dev=siw_a0" &&
		path_to 10.1.0.77 "source=$from_cache" via=lookup &&
		path_to 10.1.0.1 "sgid=::ffff:10.1.0.2 dev=siw_b0" from=10.1.0.2 &&
		link_up '' veth_a0 10.1.0.5/24 && path_to 10.1.0.77 dev=siw_a0 from=10.1.0.5 &&
		ip address delete 10.1.0.5/24 dev veth_a0 &&
		asker_says -EADDRNOTAVAIL ask to=10.1.0.77 from=10.1.0.5 &&
		ip address delete 10.1.0.1/24 dev veth_a0 && path_to 10.1.0.77 dev=siw_b0
}

# The veth pair disappears only when nothing holds a reference to its namespace.
namespace_is_let_go() {
	add_netns brief && add_veth brief veth_x 10.5.0.1/24 '' veth_y 10.5.0.2/24 &&
		hold_netns brief && asker_netns=brief asker_says -ENETUNREACH ask to=10.5.0.2 &&
		release_netns brief && remove_netns brief && await not ip link show veth_y
}

# A multicast group on RoCE is joined, is joined again after the link was down, and is left.
group() {
	asker join dev=rxe_l0 to=239.1.2.3 &&
		await last_logged ::ffff:239.1.2.3 member=::ffff:10.0.0.1 mtu=3 &&
		matches "$(ip_left maddress show dev veth_l0)" 239.1.2.3 && ip_left link set veth_l0 down &&
		await asker_logged ENETRESET && ip_left link set veth_l0 up &&
		await asker_logged_times 2 member= &&
		asker stop && not matches "$(ip_left maddress show dev veth_l0)" 239.1.2.3 &&
		asker_says -EINVAL join dev=rxe_l0 to=10.0.0.2
}

forget_paths() { admin flush /run/netns/left; }

must rxe_pair
must rxe_link 1
must ferry_up
must hold_netns left
must hold_netns right
asker_netns=left

path_scenario "a namespace's first query ends even under the RTNL" \
	asker_says -ETIMEDOUT ask to=10.0.0.99 context=rtnl timeout=200
path_scenario "a neighbour's record is rdma_cm's, and is cached" neighbour
path_scenario "IPv6, global and link-local" ipv6
path_scenario "a VLAN" vlan
path_scenario "a gateway, as its MAC address and the routes change" gateway
path_scenario "a next-hop object is replaced" next_hop_object
path_scenario "a peer's MAC address changes, and no other path goes" mac_changes
path_scenario "the MTU changes" mtu_changes
path_scenario "a source or a device can be chosen" sources
path_scenario "a neighbour that does not answer has no path" silent_neighbour
path_scenario "namespaces have their own paths" namespaces_are_apart
path_scenario "a link goes down and up" link_goes_down
path_scenario "an IP group is joined, and again after the link was down" group
path_scenario "a device goes with queries pending, and comes back" device_goes
path_scenario "iWARP needs only a route" iwarp
path_scenario "the cache does not hold a namespace" namespace_is_let_go
