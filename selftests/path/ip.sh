#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Paths on RoCE equal rdma_cm's, paths on iWARP need only a route, and both follow changes.
# kernels: debug

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

ipl() { ip -n left "$@"; }
ipr() { ip -n right "$@"; }

# to ADDRESS "FIELD=VALUE..." [KEY=VALUE...]
to() {
	# shellcheck disable=SC2086 # The fields are words.
	tell ask "to=$1" "${@:3}" && has "$said" $2
}

# agrees ADDRESS [KEY=VALUE...]: the record, the device and the interface.
agrees() {
	local found

	await to "$1" wire=2 "${@:2}" && found=${said% wire=*} && tell ask "to=$1" via=rdma_cm "${@:2}" &&
		equal "$found" "${said% wire=*}"
}

# A RoCE GID appears some time after its address.
port_has() { matches "$(in_netns left ferry port list)" "[ ,]$1(,|$|"$'\n'")"; }

add_address() { link_up "$@" && defer ip -n "$1" address delete "$3" dev "$2"; }

neighbour() {
	says -EAGAIN ask to=10.0.0.2 via=lookup &&
		to 10.0.0.2 "source=$from_neighbour dmac=$(link_mac right veth_r0) dev=rxe_l0" &&
		to 10.0.0.2 "source=$from_cache" via=lookup context=hardirq && agrees 10.0.0.2 &&
		to ::ffff:10.0.0.2 "source=$from_cache" && agrees 10.0.0.1
}

ipv6() {
	add_address left veth_l0 2001:db8::1/64 && add_address right veth_r0 2001:db8::2/64 &&
		add_address left veth_l0 fe80::1/64 && add_address right veth_r0 fe80::2/64 &&
		await port_has 2001:db8::1 && await port_has fe80::1 && agrees 2001:db8::2 &&
		await to fe80::2 "sgid=fe80::1 dmac=$(link_mac right veth_r0)" from=fe80::1 &&
		says -ENETUNREACH ask to=fe80::2
}

vlan() {
	ipl link add link veth_l0 name vlan_l type vlan id 7 && defer remove_link left vlan_l &&
		ipr link add link veth_r0 name vlan_r type vlan id 7 && defer remove_link right vlan_r &&
		link_up left vlan_l 10.7.0.1/24 && link_up right vlan_r 10.7.0.2/24 &&
		await port_has 10.7.0.1 && agrees 10.7.0.2
}

set_mac() { ipr link set "$1" address "$2" && ipl neighbour replace "$3" dev "$4" lladdr "$2" nud stale; }

gateway() {
	says -ENETUNREACH ask to=10.9.9.9 && ipl route add 10.9.0.0/16 via 10.0.0.2 &&
		defer ipl route flush root 10.9.0.0/16 && agrees 10.9.9.9 && tell watch to=10.9.9.9 &&
		await latest dev=rxe_l0 && set_mac veth_r0 02:00:00:00:00:09 10.0.0.2 veth_l0 &&
		to 10.9.9.9 dmac=02:00:00:00:00:09 && to 10.0.0.2 wire=2 &&
		ipl route add 10.9.9.0/24 via 10.0.1.2 && to 10.9.9.9 dev=rxe_l1 && agrees 10.9.9.9 &&
		await latest dev=rxe_l1 && to 10.0.0.2 wire=2 via=lookup &&
		ipl route flush root 10.9.0.0/16 && says -ENETUNREACH ask to=10.9.9.9 &&
		await latest -ENETUNREACH
}

next_hop_object() {
	ipl nexthop add id 5 via 10.0.0.2 dev veth_l0 && defer ipl nexthop delete id 5 &&
		ipl route add 10.8.0.0/16 nhid 5 && to 10.8.0.1 dev=rxe_l0 &&
		ipl nexthop replace id 5 via 10.0.1.2 dev veth_l1 && to 10.8.0.1 dev=rxe_l1
}

mac_changes() {
	tell watch to=10.0.0.2 && await latest dev=rxe_l0 && to 10.0.1.2 wire=2 &&
		set_mac veth_r0 02:00:00:00:00:07 10.0.0.2 veth_l0 &&
		to 10.0.0.2 dmac=02:00:00:00:00:07 && await latest dmac=02:00:00:00:00:07 &&
		to 10.0.1.2 wire=2 via=lookup
}

mtu_changes() {
	to 10.0.0.2 mtu=0x83 && ipl link set veth_l0 mtu 9000 && defer ipl link set veth_l0 mtu 1500 &&
		to 10.0.0.2 mtu=0x85
}

sources() {
	add_address left veth_l0 10.0.0.5/24 && await port_has 10.0.0.5 &&
		agrees 10.0.0.2 from=10.0.0.5 && says -EADDRNOTAVAIL ask to=10.0.0.2 from=10.0.0.99 &&
		to 10.0.0.2 dev=rxe_l0 dev=rxe_l0 && says -ENETUNREACH ask to=10.0.0.2 dev=rxe_r0 &&
		says -EADDRNOTAVAIL ask to=10.0.0.2 pkey=0x8001 && says -ENETUNREACH ask to=127.0.0.1
}

silent_neighbour() { says -EHOSTUNREACH ask to=10.0.0.77; }

namespaces_are_apart() {
	to 10.0.0.2 dev=rxe_l0 && netns=right to 10.0.0.2 dev=rxe_r0 &&
		netns='' says -ENETUNREACH ask to=10.0.0.2 &&
		not matches "$(in_netns right ferry path list)" rxe_l0
}

link_goes_down() {
	to 10.0.1.2 dev=rxe_l1 && ipl link set veth_l1 down && says -ENETUNREACH ask to=10.0.1.2 &&
		ipl link set veth_l1 up && await to 10.0.1.2 dev=rxe_l1
}

# An id that lives until rdma_cm tells of the removal may put its GID after the table has gone.
device_goes() {
	tell watch to=10.0.1.2 && await latest dev=rxe_l1 && trace rdma_cma/cm_event_handler &&
		trace rdma_cma/cm_id_destroy && tell start to=10.0.1.100 via=resolve count=5 &&
		remove_rdma left rxe_l1 && tell finish && matches "$said" '^5 -E' &&
		lines_match $tracing/trace 'cm_id_destroy.*dst=10\.0\.1\.100' -ge 1 &&
		lines_match $tracing/trace DEVICE_REMOVAL -eq 0 && await logged -ENETUNREACH &&
		tell clear && add_rdma left rxe rxe_l1 veth_l1 && await latest dev=rxe_l1
}

iwarp() {
	local netns=

	siw_link 0 && to 10.1.0.77 "wire=3 source=$from_route sgid=::ffff:10.1.0.1 dev=siw_a0" &&
		to 10.1.0.77 "source=$from_cache" via=lookup &&
		to 10.1.0.1 "sgid=::ffff:10.1.0.2 dev=siw_b0" from=10.1.0.2 &&
		link_up '' veth_a0 10.1.0.5/24 && to 10.1.0.77 dev=siw_a0 from=10.1.0.5 &&
		ip address delete 10.1.0.5/24 dev veth_a0 &&
		says -EADDRNOTAVAIL ask to=10.1.0.77 from=10.1.0.5 &&
		ip address delete 10.1.0.1/24 dev veth_a0 && to 10.1.0.77 dev=siw_b0
}

# The veth goes only when nothing holds its namespace.
namespace_is_let_go() {
	add_netns brief && add_veth brief veth_x 10.5.0.1/24 '' veth_y 10.5.0.2/24 &&
		hold_netns brief && netns=brief says -ENETUNREACH ask to=10.5.0.2 &&
		release_netns brief && remove_netns brief && await not ip link show veth_y
}

group() {
	tell join dev=rxe_l0 to=239.1.2.3 && await latest ::ffff:239.1.2.3 member=::ffff:10.0.0.1 mtu=3 &&
		matches "$(ipl maddress show dev veth_l0)" 239.1.2.3 && ipl link set veth_l0 down &&
		await logged ENETRESET && ipl link set veth_l0 up && await logged_times 2 member= &&
		tell stop && not matches "$(ipl maddress show dev veth_l0)" 239.1.2.3 &&
		says -EINVAL join dev=rxe_l0 to=10.0.0.2
}

forget_paths() { admin flush /run/netns/left; }

must rxe_pair
must rxe_link 1
must ferry_up
must hold_netns left
must hold_netns right
netns=left

scenario "a namespace's first question ends even under the RTNL" \
	says -ETIMEDOUT ask to=10.0.0.99 context=rtnl timeout=200
scenario "a neighbour's record is rdma_cm's, and is cached" neighbour
scenario "IPv6, global and link-local" ipv6
scenario "a VLAN" vlan
scenario "a gateway, as its MAC address and the routes change" gateway
scenario "a next-hop object is replaced" next_hop_object
scenario "a peer's MAC address changes, and no other path goes" mac_changes
scenario "the MTU changes" mtu_changes
scenario "a source or a device can be chosen" sources
scenario "a neighbour that does not answer has no path" silent_neighbour
scenario "namespaces have their own paths" namespaces_are_apart
scenario "a link goes down and up" link_goes_down
scenario "an IP group is joined, and again after the link was down" group
scenario "a device goes with queries pending, and comes back" device_goes
scenario "iWARP needs only a route" iwarp
scenario "the cache does not hold a namespace" namespace_is_let_go
