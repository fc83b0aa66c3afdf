#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# When a lane dies its traffic moves, with nothing lost, repeated or reordered.
# kernels: debug
# timeout: 900

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

# shellcheck source=selftests/ha/lib-failover.sh
. "$SELFTESTS/ha/lib-failover.sh"

reports_its_path() {
	events_forget
	fails_over blackhole ib0 rxe0
	await event_shown '[ab]' "path-failed dev softib[13]/1 gid fe80::200:0:0:[24]01"
	await event_shown a "lane-down node a .*dev softib1/1 at ${rail_address[b ib0]} error E[A-Z]+"
}

there_and_back() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	blackhole rxe0
	await lanes_are 1 a state=up channels=2 to=10.0.1.2
	heal
	await lanes_are 1 a 'state=@(up|probation)' to=10.0.0.2
	blackhole rxe1
	await lanes_are 1 a channels=2 to=10.0.0.2
	flows c d
	settle c d
}

bad_wires() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	netem rxe0 loss 3%
	netem rxe1 delay 5ms 2ms
	flows c d
	flows c d
	settle c d
}

# The channel's own lane stays, or takes over: either way, part of each message is cut off.
stripe_is_cut() {
	nodes_on rxe0 rxe1
	channel c
	lanes_up 2
	ulp start c kind=request len=8 bulk=1048576 reply_room=600000 count=0 parallel=2
	ulp_wait c succeeded=1
	lanes_are 1 b state=up channels=0
	lane_field 0 dev
	blackhole "rxe${REPLY:5:1}"
	end_read c
	ulp_wait c "succeeded=$((end[succeeded] + 3))"
	settle c
}

# The session has ended, and with it all that its lanes knew.
starts_on_a_dead_rail() {
	nodes_on ib0 ib1
	channel c
	await lanes_are 4 a state=up
	ferry_at a peer end --node a
	await prints '' ferry_at a peer --node a
	link_down ib0
	channel d
	converse d
}

all_lanes_die() {
	nodes_on rxe0 ib0
	two_busy_lanes
	link_down rxe0
	link_down ib0
	await lanes_are 0 a state=up
	heal
	flows c d
	settle c d
}

must rails_up
must load_module ferry_check
must patience 1000
must monitors_start

trial "RoCE: a lane loses everything" fails_over blackhole rxe0 rxe1
trial "RoCE: a lane loses everything one way" fails_over one_way rxe1 rxe0
trial "RoCE: a link goes down" fails_over link_down rxe0 rxe1
trial "InfiniBand: a lane loses everything, and reports its path" reports_its_path
trial "InfiniBand: a lane loses its acknowledgements" fails_over one_way ib0 rxe0
trial "InfiniBand: a cable is pulled" fails_over link_down ib0 rxe0
trial "InfiniBand: a connect tries the other port that its peer had" starts_on_a_dead_rail
trial "writes that the old lane held up do not land" late_packets
trial "the lane that came back takes over from the other" there_and_back
trial "loss on one lane and delay on the other harm nothing" bad_wires
trial "a lane dies under striped bulk data" stripe_is_cut
trial "traffic outlasts the loss of all lanes" all_lanes_die
