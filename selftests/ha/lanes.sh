#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a session has a lane for each pair of ports, also across transports, and spreads its
# channels and stripes its bulk data over them. Lanes come and go with their devices, an admin can
# drain them without loss, and a lane that flaps is kept on probation.
# Set-up: two nodes on the rails of lib/ha.sh, and at the end on a siw rail.
#
# kernels: stock
# timeout: 600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# Two ports at each node make four lanes, and four channels use one lane each.
every_pair() {
	local from to

	nodes_on ib0 ib1
	channel c
	lanes_up 4
	for from in ib0 ib1; do
		for to in ib0 ib1; do
			lanes_are 1 a "dev=${rail_device[a $from]}/1" "from=${rail_address[a $from]}" \
				"to=${rail_address[b $to]}"
		done
	done
	prints 8 queue_pairs
	matches "$(rows ferry_at a peer list)" 'presence alive .* version 2 channels 1 lanes-up 4 '
	ferry_at a --json lane list | jq -e 'map(select(.node == "a")) | length == 4 and
		all(.state == "up" and .transport == "infiniband" and .error == null and
			.queues >= 1 and has("speed"))'
	for name in d e f; do channel "$name"; done
	lanes_in_use 4
	for name in c d e f; do exchange_messages "$name"; done
}

# A channel's messages use one lane, so bulk data on both lanes can only come from striping.
striping() {
	nodes_on rxe0 rxe1
	channel c
	lanes_up 2
	end_run c kind=sg len=8 bulk=1048576 count=2
	audit_whole c
	lanes_are 2 b 'bulk-bytes=[1-9][0-9][0-9][0-9][0-9]+([0-9])'
}

# across_transports RAIL RAIL: each rail has one lane, and the traffic survives the removal of ib0.
across_transports() {
	nodes_on "$@"
	two_busy_lanes
	lanes_are 1 a "dev=${rail_device[a $1]}/1"
	lanes_are 1 a "dev=${rail_device[a $2]}/1"
	unplug ib0
	await_load c d
	stop_load c d
}

with_iwarp() {
	netns[a]='' netns_fd=()
	across_transports siw0 ib0
}

# A default node uses every port of its namespace, including those that appear later.
new_cable() {
	choose_ports b rxe0
	ulp "client a netns=${netns_fd[a]}; client b"
	channel c
	start_load c
	until_healed remove_link left veth_l2
	until_healed remove_rdma left rxe_l2
	until_healed remove_rdma '' rxe_r2
	rxe_cable 2
	await is_listed 'state up .* dev rxe_l2/1 from 10.0.2.1 to 10.0.2.2 '
	await_load c
	heal
	await not is_listed 'state up .* to 10.0.2.2 '
	await_load c
	stop_load c
}

is_listed() { matches "$(rows ferry_at a lane list | tr '\n' '|')" "${1//.\*/[^|]*}"; }

# plugged_in RAIL NODE: the node's port on that rail is missing at the start, appears, and goes
# again.
plugged_in() {
	unplug "$1" "$2"
	nodes_on rxe0 "$1"
	channel c
	channel d
	start_load c d
	lanes_up 1
	heal
	lanes_up 2
	lanes_in_use 2
	await_load c d
	unplug "$1" "$2"
	lanes_up 1
	await_load c d
	stop_load c d
}

# An attempt to connect across the two subnets gets no answer, and holds a queue pair until it times
# out. So count only those that are ready to send.
connected_queue_pairs() { rdma resource show qp | grep -c ' type RC state RTS '; }

# Every connected queue pair belongs to one of the two ends of the lane that is up.
one_lane_is_connected() { lanes_are 1 a state=up "queues=$(($(connected_queue_pairs) / 2))"; }

# A disabled lane hands over its channels and frees its queue pairs, with no failure counted.
drains() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	ferry_at a lane disable --device rxe_l0/1
	await lanes_are 1 a state=disabled to=10.0.0.2 channels=0
	await lanes_are 1 a state=up channels=2
	await one_lane_is_connected
	await_load c d
	lanes_are 1 b state=up

	ferry_at a lane enable --device rxe_l0
	lanes_up 2
	lanes_in_use 2
	stop_load c d
	lanes_are 2 a failures=0
	lanes_are 2 b failures=0
}

# Disabling a session's last lane needs --force, and the traffic resumes when it is enabled.
last_lane() {
	local id

	nodes_on rxe0
	channel c
	lanes_up 1
	lane_field 0 id
	id=$REPLY
	fails_saying "cannot disable lane $id: .*last lane.*--force" ferry_at b lane disable "$id"
	fails_saying 'cannot enable lane 999999: .*no such lane' ferry_at b lane enable 999999
	fails_saying 'no such lane' ferry_at a lane disable --force "$id"
	fails_saying 'rxe_r1 has no lane' ferry_at b lane disable --device rxe_r1
	start_load c
	ferry_at b lane disable --force "$id"
	await prints 0 queue_pairs
	ferry_at b lane enable "$id"
	await_load c
	stop_load c
}

# A lane that keeps failing gets no channels while on probation. Each failure doubles the probation,
# which starts at a second.
flaps() {
	local round

	nodes_on rxe0 ib0
	channel c
	lanes_up 2
	channel d
	for round in 1 2 3 4; do
		link_down rxe0
		await lanes_are 0 a dev=rxe_l0/1 'state=@(up|probation)'
		((round > 1)) || matches "$(ferry_at a doctor)" 'warning +lane +lane [0-9]+, from rxe_l0/1 to 10.0.0.2, is down'
		heal
		await lanes_are 1 a dev=rxe_l0/1 'state=@(up|probation)'
	done
	lanes_are 1 a dev=rxe_l0/1 state=probation channels=0 failures=4
	lane_field 0 probation-ms
	holds "$REPLY > 2000"
	exchange_messages c
	exchange_messages d
	lanes_up 2
	lanes_in_use 2
}

must rails_up
must load_module ferry_check
must relax_timeouts 10000

scenario "two ports at each node make four lanes, and channels spread over them" every_pair
scenario "large bulk data is striped" striping
scenario "RoCE and InfiniBand serve one session" across_transports rxe0 ib0
scenario "a device that the peer gets joins the session, and leaves it" plugged_in rxe1 b
scenario "so does an adapter of this node" plugged_in ib0 a
scenario "a default node uses a new cable" new_cable
scenario "a disabled lane is drained, and is used again once it is enabled" drains
scenario "the last lane is disabled only by force, and loses nothing" last_lane
scenario "a flapping lane is held back" flaps

must siw_link 0
define_port a siw0 10.1.0.1 siw_a0
define_port b siw0 10.1.0.2 siw_b0
scenario "iWARP and InfiniBand serve one session" with_iwarp
