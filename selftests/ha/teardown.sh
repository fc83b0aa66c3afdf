#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that sessions with several lanes leave no RDMA resource or memory behind after a failover,
# after the removal of an adapter, or when the module is unloaded in the middle of a failover.
# Set-up: two nodes under load, on a RoCE rail and an InfiniBand rail of lib/ha.sh.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# One lane has just died, and neither node has noticed yet.
unloads_in_failover() {
	nodes_on rxe0 ib0
	two_busy_lanes
	watch_b w
	blackhole rxe0
	rmmod ferry_check rdma_ferry
	await prints "$unused" rdma_resources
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
unused=$(rdma_resources)
must load_module ferry_check
must relax_timeouts 500

scenario "a lane loses everything" fails_over blackhole rxe0 ib0
scenario "a channel ends a watch while their client is unregistered" unwatches_in_closed
scenario "an adapter is removed" fails_over unplug ib0 rxe0
check "nothing is left in rdma res" await prints "$unused" rdma_resources
scenario "the module is unloaded during a failover" unloads_in_failover
