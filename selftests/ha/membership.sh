#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that watches and `ferry monitor` report peers that join, leave, die, return and restart. A
# peer that leaves is reported at once, and one that dies within 5 seconds. Losing one lane of two
# is no event, and no callback runs after its watch has ended.
# Set-up: two nodes on a RoCE rail and an InfiniBand rail of lib/ha.sh.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# b_up: starts b with a service, since a node listens only while it has one.
b_up() {
	node_up b
	ulp listen idle client=b
}

start() {
	choose_ports a rxe0 ib0
	choose_ports b rxe0 ib0
	events_forget
	node_up a
	b_up
}

cut_off() { blackhole rxe0 && blackhole ib0; }

# shown EVENT WATCH: the monitor has printed that event for the peer of the watch's last event.
shown() {
	local peer

	end_read "$2"
	printf -v peer 'peer %016x incarnation %016x' "${end[peer_id]}" "${end[peer_incarnation]}"
	await event_shown a "peer-$1 node a $peer( .*)?"
}

# The wait for `left` is much shorter than peer_silence_ms, so only b's Goodbye can end it.
joins_and_leaves() {
	local id incarnation

	start
	watch_b w
	shown joined w
	id=${end[peer_id]} incarnation=${end[peer_incarnation]}
	matches "$(rows ferry_at a peer list --node a)" 'presence alive .* watches 1 channels 0 '
	ulp destroy b
	AWAIT_SECONDS=10 ulp_wait w left=1
	shown left w
	matches "$(rows ferry_at a peer list --node a)" 'presence left .* watches 1 '

	b_up
	ulp_wait w events=3
	end_is w restarted=1 died=0 "peer_id=$id"
	not equal "${end[peer_incarnation]}" "$incarnation"
	shown restarted w
}

dies_and_returns() {
	local incarnation cut_at

	ferry set lane_timeout_ms 4000
	ferry set peer_silence_ms default
	until_healed relax_timeouts 10000
	start
	watch_b w
	lanes_up 2
	end_read w
	incarnation=${end[peer_incarnation]}
	cut_off
	read -r cut_at _ </proc/uptime
	ulp_wait w died=1
	shown died w
	holds "${end[event_ms]} - ${cut_at/./}0 <= 5000"
	matches "$(rows ferry_at a peer list --node a)" 'presence dead .* watches 1 channels 0 lanes-up 0 '
	heal
	ulp_wait w returned=1
	end_is w events=3 "peer_incarnation=$incarnation"
	shown returned w
}

# b restarts while it is cut off, so its Goodbye is lost.
restarts_unheard() {
	start
	watch_b w
	channel c
	cut_off
	ulp destroy b
	b_up
	heal
	ulp reconnect c
	ulp_wait w restarted=1
	end_is w joined=1 left=0 returned=0
	end_fails c ECONNRESET
	channel d
	exchange_messages d
}

# A peer that has never answered is reported as dead, and joins when it starts.
comes_late() {
	set_until_healed lane_timeout_ms 1500
	set_until_healed peer_silence_ms 1500
	choose_ports a rxe0
	choose_ports b rxe0
	node_up a
	ulp "watch w client=a to=${address[b]}"
	ulp_wait w died=1
	end_is w events=1 peer_id=0 peer_incarnation=0
	heal
	b_up
	ulp_wait w joined=1
}

# A watch with no destination reports each peer of its node, including one that has already joined.
watches_all() {
	start
	ulp watch early client=b
	channel c
	ulp watch late client=b
	end_read c.0
	local peer=("peer_id=${end[peer_id]}" "peer_incarnation=${end[peer_incarnation]}")

	lanes_up 2
	for name in early late; do ulp_wait "$name" joined=1; done
	ulp destroy a
	for name in early late; do
		ulp_wait "$name" left=1
		end_is "$name" events=2 "${peer[@]}"
	done
}

one_lane_is_enough() {
	set_until_healed lane_timeout_ms 4000
	set_until_healed peer_silence_ms 4000
	start
	watch_b w
	lanes_up 2
	blackhole rxe0
	await lanes_are 1 a state=down
	await lanes_are 1 b state=down
	end_is w events=1
}

# The ULP counts a violation if a callback runs after its watch has ended.
watches_end() {
	start
	watch_b slow sleep_ms=500
	ulp unwatch slow
	watch_b once once=1
	ulp_wait once closed=1
	watch_b witness
	ulp "client other node=a; watch orphan client=other to=${address[b]} sleep_ms=500"
	ulp_wait orphan joined=1
	ulp "unregister other; destroy b"
	ulp_wait witness left=1
	for name in slow once orphan; do end_is "$name" events=1 closed=1; done
}

must rails_up
must load_module ferry_check
must relax_timeouts 10000
must monitors_start

scenario "a peer with no channel joins, leaves at once, and restarts" joins_and_leaves
scenario "an idle peer dies within 5 s, and returns as the same" dies_and_returns
scenario "a peer that restarts unheard is found" restarts_unheard
scenario "a peer that has never answered is dead, and joins when it starts" comes_late
scenario "a watch with no destination reports the peers of its node" watches_all
scenario "an idle lane that dies is found, and its peer lives" one_lane_is_enough
scenario "a watch ends by a call, from its callback, or with its client" watches_end
