#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Sessions of several lanes fail over and end, and leave nothing behind.
# kernels: debug
# kmemleak: on

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

# shellcheck source=selftests/ha/lib-failover.sh
. "$SELFTESTS/ha/lib-failover.sh"

# One lane is mute, and neither node knows yet.
unloads_in_failover() {
	nodes_on rxe0 ib0
	two_busy_lanes
	watch_b w
	blackhole rxe0
	rmmod ferry_check rdma_ferry
	await prints "$unused" resources
}

unwatches_in_closed() {
	nodes_on rxe0
	channel c
	ulp watch w client=a "to=${address[b]}" until=c
	ulp_wait w joined=1
	ulp unregister a
	end_is w closed=1 violations=0
}

must rails_up
unused=$(resources)
must load_module ferry_check
must patience 500

trial "a lane loses everything" fails_over blackhole rxe0 ib0
trial "a channel ends a watch while their client is unregistered" unwatches_in_closed
trial "an adapter is removed" fails_over unplug ib0 rxe0
check "nothing is left in rdma res" await prints "$unused" resources
trial "the module is unloaded during a failover" unloads_in_failover
