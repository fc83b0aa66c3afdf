#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# A rail that is slow but healthy is not failed under load, and loses its channels.
# kernels: stock

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

# A channel's four messages take this rail eight times as long as a lane may be mute.
slow_rail() {
	local name started

	ports a ib0
	ports b ib0 ib1
	nodes_up
	channel c pipeline=1
	lanes_up 2
	channel d pipeline=1
	spread 2
	stat_of lanes_started
	started=$REPLY
	softib_fault ib1 rc/bytes_per_s 250000 0
	for name in c d; do ulp start "$name" kind=sg len=8 bulk=500000 count=0; done
	await lanes_are 1 a "to=${rail_address[b ib0]}" channels=2
	await lanes_are 1 a "to=${rail_address[b ib1]}" channels=0 state=up failures=0
	end_advances c.0 8
	end_advances d.0 8
	settle c d
	lanes_are 2 a state=up failures=0
	lanes_are 2 b state=up failures=0
	stat_of lanes_started
	equal "$REPLY" "$started"
}

must rails_up
must load_module ferry_check
must patience 1000

trial "a slow rail stays up, and its channels move to the fast one" slow_rail
