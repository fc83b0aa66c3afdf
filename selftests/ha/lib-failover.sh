# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154
# Scenarios of failover that both kernels run.

# fails_over FAULT RAIL OTHER-RAIL: the traffic goes on while the fault lasts.
fails_over() {
	local failovers

	nodes_on "$2" "$3"
	two_busy_lanes
	stat_of failovers
	failovers=$REPLY
	"$1" "$2"
	await lanes_are 1 a state=up channels=2 "dev=${rail_device[a $3]}/1"
	flows c d
	await stat_exceeds failovers "$failovers"
	settle c d
}

# The old lane's packets are held up until the operations in them have been done again on
# the other lane, and the regions hold newer patterns.
late_packets() {
	local before

	nodes_on rxe0 ib0
	two_busy_lanes
	delay rxe0 $((2500 * FERRY_SLOWDOWN))
	before=$(bytes_passed)
	await lanes_are 1 a state=up channels=2 dev=softib1/1
	flows c d
	await has_passed $((before + 1000))
	flows c d
	settle c d
}

bytes_passed() { tc -n left -s -j qdisc show dev veth_l0 | jq '.[0].bytes'; }

has_passed() { holds "$(bytes_passed) >= $1"; }
