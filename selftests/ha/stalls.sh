#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Neither failover nor a timeout waits for the CM or for a sick adapter. A node that is short of
# resources does not pass for one that does not listen.
# kernels: debug

# shellcheck source=selftests/ha/lib.sh
. "$(dirname "$0")/lib.sh"

# The load has reads and writes under way on the lane that dies, which only its end releases.
fails_over() {
	setting lane_timeout_ms 1000
	ports a ib0 ib1
	ports b ib0
	nodes_up
	two_busy_lanes
	stall "$1" a ib0
	stall "$1" b ib0
	softib_set 1 blackhole 1
	until_healed softib_set 1 blackhole 0
	await lanes_are 1 a state=up channels=2
	flows c d
	settle c d
}

# This is what ends a swap device's I/O with an error, rather than the machine with a deadlock.
times_out() {
	nodes_on ib0
	channel c reserve=1
	load c
	flows c
	stall "$1" a ib0
	setting lane_timeout_ms 1500
	setting peer_silence_ms 1500
	setting peer_timeout_ms 500
	blackhole ib0
	end_fails c ETIMEDOUT
	ulp close c
}

acceptor_is_short() {
	nodes_on ib0
	# Each attempt tries three sizes of inline data.
	softib_set 3 fail_create_qp 7
	channel c
	prints 0 cat /sys/kernel/debug/softib/softib3/fail_create_qp
}

# failslab_set FILE VALUE: until healed.
failslab_set() {
	local file=/sys/kernel/debug/failslab/$1

	until_healed tee_to "$file" "$(<"$file")"
	echo "$2" >"$file"
}

tee_to() { echo "$2" >"$1"; }

# rxe says "receiver not ready" if it has no memory for a packet of the answer to a READ. It does not
# survive that for the first packet, so `space` lets about a dozen of the 64 pass.
responder_is_short() {
	local text lost

	nodes_on rxe0
	channel c
	region c.0 size=65536
	end_run c kind=read "key=$key" bulk=65536
	stat_of lanes_lost
	lost=$REPLY
	mapfile -t text < <(grep -F '[rdma_rxe]' /proc/kallsyms | sort | grep -A 1 -w '[tT] rxe_receiver')
	failslab_set require-start "0x${text[0]%% *}"
	failslab_set require-end "0x${text[1]%% *}"
	failslab_set stacktrace-depth 32
	failslab_set verbose 0
	failslab_set space 32768
	failslab_set times 1
	failslab_set probability 100
	end_run c kind=read "key=$key" bulk=65536
	await prints 1 cat /sys/class/infiniband/rxe_l0/ports/1/hw_counters/rcvd_rnr_err
	end_is c failed=0
	stat_of lanes_lost
	equal "$REPLY" "$lost"
}

# The peer's kernel refuses this with no reason, since another node listens on the same adapter.
nobody_listens() {
	ulp "client a netns=${netns_fd[a]}; client b; listen other client=a"
	ulp connect c client=a to=10.0.0.2
	end_fails c ECONNREFUSED
}

must rails_up
must load_module ferry_check
must patience 10000

trial "bulk data fails over while the CM is stalled" fails_over stall_cm
trial "bulk data fails over while the adapter frees no MR" fails_over stall_dereg
trial "a channel times out while the CM is stalled" times_out stall_cm
trial "a channel times out while the adapter frees no MR" times_out stall_dereg
trial "a channel connects although the acceptor cannot make a queue pair at first" acceptor_is_short
if [ -d /sys/kernel/debug/failslab ]; then
	trial "a lane outlasts a responder that is short of memory" responder_is_short
else
	skip "a lane outlasts a responder that is short of memory" "the kernel cannot fail allocations"
fi
trial "an address at which nobody listens is still refused" nobody_listens
