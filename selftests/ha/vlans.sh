#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that each physical port gets exactly one lane, however many VLANs and addresses it has and
# whichever of them reaches the peer, and that a drained port is not used through another VLAN.
# Set-up: the default nodes of two namespaces, joined by two rxe cables. The last scenario uses siw.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# vlans NETNS LINK NET HOST ID...: creates a VLAN for each ID, with the address 172.NET.ID.HOST/24.
vlans() {
	local id

	for id in "${@:5}"; do
		echo "link add link $2 name $2.$id up type vlan id $id"
		echo "address add 172.$3.$id.$4/24 dev $2.$id"
	done | ip ${1:+-n "$1"} -batch -
}

# lanes_go NETNS REGEX: the lanes that are up there match, as a list of "DEVICE PEER-ADDRESS" with
# commas.
lanes_go() {
	local listing

	listing=$(rows in_netns "$1" ferry lane list --state up |
		awk '{ for (i = 1; i < NF; i += 2) f[$i] = $(i + 1); print f["dev"], f["to"] }' | sort)
	matches "${listing//$'\n'/, }" "^$2\$"
}

defaults_connect() {
	default_nodes_up
	channel c
}

second_cable_has_lane() {
	defaults_connect
	await lanes_go left "rxe_l0/1 10.0.0.2, rxe_l1/1 $1"
	exchange_messages c
}

every_vlan_is_dialled() {
	local id

	second_cable_has_lane 10.0.1.2
	for id in {1..9}; do
		ulp connect "v$id" service=c client=a "to=172.16.$id.2"
		ulp_wait "v$id" connected=1
	done
	await lanes_go left "rxe_l0/1 [0-9.]+, rxe_l1/1 10.0.1.2"
	exchange_messages c
}

# A lane between another pair of addresses would bring the drained cable back into use.
drained_port_stays_idle() {
	local id

	second_cable_has_lane 10.0.1.2
	id=$(ferry_at a -H lane list --dev rxe_l0 | awk '{ print $1 }')
	ferry_at a lane disable "$id"
	await lanes_go left 'rxe_l1/1 10.0.1.2'
	# If Ferry were going to dial the first cable again, it would do so before it redials the
	# other lane.
	read_node_counter lanes_started
	ulp reconnect c
	await node_counter_exceeds lanes_started "$REPLY"
	exchange_messages c
	await lanes_go left 'rxe_l1/1 10.0.1.2'
}

# siw works only in the initial namespace, so there the default node talks to a node with addresses
# of its own.
iwarp_vlan_is_announced() {
	ulp "client a; node b addrs=10.1.0.2,172.30.5.2 port=7000; client b node=b"
	ulp "listen c client=b; connect c client=a to=10.1.0.2 port=7000"
	channel_wait c
	await iwarp_lane_to 172.30.5.2
}

iwarp_lane_to() { matches "$(rows ferry lane list --state up)" " to $1 "; }

must rxe_pair
must rxe_link 1
must define_node a 10.0.0.1 rxe_l0 left
must define_node b 10.0.0.2 rxe_r0 right
must load_module ferry_check
must relax_timeouts 10000

must vlans left veth_l0 16 1 {1..9}
scenario "nine VLANs on the first adapter leave the second its lane" second_cable_has_lane 10.0.1.2
must vlans right veth_r0 16 2 {1..9}
scenario "VLANs that both nodes have make no more lanes on one cable" second_cable_has_lane 10.0.1.2
scenario "nor do clients that dial each of them" every_vlan_is_dialled
scenario "a cable that is drained is not used by way of another VLAN" drained_port_stays_idle

must ip -n right address delete 10.0.1.2/24 dev veth_r1
must vlans left veth_l1 17 1 {1..8} 99
must vlans right veth_r1 17 2 {11..18} 99
scenario "the one subnet that two ports share is found among many" second_cable_has_lane 172.17.99.2

must siw_link 0
must siw_link 1
must ip -batch - <<<$'address flush dev veth_a1\naddress flush dev veth_b1'
must vlans '' veth_a1 30 1 5
must vlans '' veth_b1 30 2 5
echo 1 | tee /proc/sys/net/ipv4/conf/veth_[ab]1.5/accept_local >/dev/null
scenario "an iWARP port whose only address is on a VLAN gets a lane" iwarp_vlan_is_announced
