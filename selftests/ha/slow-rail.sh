#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a rail that is slow but healthy is not declared dead under load, and that its channels
# move to the fast rail.
# Set-up: softib, with one port at a and two at b, one of which is limited to 250 kB/s.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# On the slow rail, a channel's four messages in flight take eight times lane_timeout_ms.
slow_rail() {
	local name started

	choose_ports a ib0
	choose_ports b ib0 ib1
	nodes_up
	channel c pipeline=1
	lanes_up 2
	channel d pipeline=1
	lanes_in_use 2
	read_node_counter lanes_started
	started=$REPLY
	softib_fault ib1 rc/bytes_per_s 250000 0
	for name in c d; do ulp start "$name" kind=sg len=8 bulk=500000 count=0; done
	await lanes_are 1 a "to=${rail_address[b ib0]}" channels=2
	await lanes_are 1 a "to=${rail_address[b ib1]}" channels=0 state=up failures=0
	end_advances c.0 8
	end_advances d.0 8
	stop_load c d
	lanes_are 2 a state=up failures=0
	lanes_are 2 b state=up failures=0
	read_node_counter lanes_started
	equal "$REPLY" "$started"
}

must rails_up
must load_module ferry_check
must relax_timeouts 1000

scenario "a slow rail stays up, and its channels move to the fast one" slow_rail
