#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that when a lane dies, its traffic moves to another lane with nothing lost, repeated or
# reordered. Lanes die by dropping all packets in one or both directions, or by losing their link.
# Writes that the old lane has delayed never land, and traffic survives the loss of every lane.
# Set-up: two nodes under load, on the RoCE and InfiniBand rails of lib/ha.sh.
#
# kernels: debug
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# A failover on InfiniBand reports the lane's path to the path service as failed.
reports_its_path() {
	events_forget
	fails_over blackhole ib0 rxe0
	await event_shown '[ab]' "path-failed dev softib[13]/1 gid fe80::200:0:0:[24]01"
	await event_shown a "lane-down node a .*dev softib1/1 at ${rail_address[b ib0]} error E[A-Z]+"
}

# A lane that has failed and come back can take over when the other lane fails.
fails_back() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	blackhole rxe0
	await lanes_are 1 a state=up channels=2 to=10.0.1.2
	heal
	await lanes_are 1 a 'state=@(up|probation)' to=10.0.0.2
	blackhole rxe1
	await lanes_are 1 a channels=2 to=10.0.0.2
	await_load c d
	stop_load c d
}

# All that c sends, its shutdown included, goes into the lane that has just died. b also announces
# an InfiniBand port, which a cannot reach.
closes_across_a_failover() {
	choose_ports a rxe0 rxe1
	choose_ports b rxe0 rxe1 ib0
	nodes_up
	channel c
	lanes_up 2
	lanes_are 1 a state=up channels=1
	lane_field 0 dev
	blackhole "rxe${REPLY:5:1}"
	ulp start c kind=mixed len=8-19 bulk=0,20000 reply_room=3000 parallel=12
	ulp_wait c accepted=12
	ulp linger c
	ulp_wait c closed=1
	end_fails c.0 ESHUTDOWN
	end_is c.0 received=12 eof=1
	end_is c delivered=12 failed=0
	channel d
	ulp "has d addr=10.0.0.2; has d addr=::ffff:10.0.1.2; has d.0 addr=10.0.1.1"
	ulp_fails ENOENT has d "addr=${rail_address[b ib0]}"
	ulp_fails ENOENT has d addr=10.0.0.1
}

lossy_and_slow_rails() {
	nodes_on rxe0 rxe1
	two_busy_lanes
	netem rxe0 loss 3%
	netem rxe1 delay 5ms 2ms
	await_load c d
	await_load c d
	stop_load c d
}

# The lane that dies carries no channel, but does carry a stripe of each large message.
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
	stop_load c
}

# The first session is ended, so the second can know of b's other port only if the node has
# remembered that port.
starts_on_a_dead_rail() {
	nodes_on ib0 ib1
	channel c
	await lanes_are 4 a state=up
	ferry_at a peer end --node a
	await prints '' ferry_at a peer --node a
	link_down ib0
	channel d
	exchange_messages d
}

all_lanes_die() {
	nodes_on rxe0 ib0
	two_busy_lanes
	link_down rxe0
	link_down ib0
	await lanes_are 0 a state=up
	heal
	await_load c d
	stop_load c d
}

# The old lane's packets are delayed until their operations have been repeated on the other lane,
# and the regions hold newer patterns. A late write would then fail the audit.
late_packets() {
	local before

	nodes_on rxe0 ib0
	two_busy_lanes
	delay rxe0 $((2500 * FERRY_SLOWDOWN))
	before=$(bytes_passed)
	await lanes_are 1 a state=up channels=2 dev=softib1/1
	await_load c d
	await has_passed $((before + 1000))
	await_load c d
	stop_load c d
}

bytes_passed() { tc -n left -s -j qdisc show dev veth_l0 | jq '.[0].bytes'; }

has_passed() { holds "$(bytes_passed) >= $1"; }

must rails_up
must load_module ferry_check
must relax_timeouts 1000
must monitors_start

scenario "RoCE: a lane loses everything" fails_over blackhole rxe0 rxe1
scenario "RoCE: a lane loses everything one way" fails_over one_way rxe1 rxe0
scenario "RoCE: a link goes down" fails_over link_down rxe0 rxe1
scenario "InfiniBand: a lane loses everything, and reports its path" reports_its_path
scenario "InfiniBand: a lane loses its acknowledgements" fails_over one_way ib0 rxe0
scenario "InfiniBand: a cable is pulled" fails_over link_down ib0 rxe0
scenario "InfiniBand: a connect tries the other port that its peer had" starts_on_a_dead_rail
scenario "writes that the old lane held up do not land" late_packets
scenario "the lane that came back takes over from the other" fails_back
scenario "a graceful close outlasts its lane, and so does its address" closes_across_a_failover
scenario "loss on one lane and delay on the other harm nothing" lossy_and_slow_rails
scenario "a lane dies under striped bulk data" stripe_is_cut
scenario "traffic outlasts the loss of all lanes" all_lanes_die
