#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that neither a failover nor a timeout waits for a stalled CM, or for an adapter that cannot
# free MRs. It also proves that a peer that is briefly short of resources costs neither a connection
# nor a lane, while an address at which nobody listens is still refused.
# Set-up: two nodes on the rails of lib/ha.sh, with softib's stalls and failslab.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/ha.sh"

# fails_over_stalled CONTROL: the lane that dies has reads and writes in flight, which are released
# only when that lane is torn down.
fails_over_stalled() {
	set_until_healed lane_timeout_ms 1000
	choose_ports a ib0 ib1
	choose_ports b ib0
	nodes_up
	two_busy_lanes
	stall_adapter "$1" a ib0
	stall_adapter "$1" b ib0
	softib_set 1 blackhole 1
	until_healed softib_set 1 blackhole 0
	await lanes_are 1 a state=up channels=2
	await_load c d
	stop_load c d
}

# times_out CONTROL: the channel fails in spite of the stall. For a swap device, that is the
# difference between an I/O error and a deadlock of the machine.
times_out() {
	nodes_on ib0
	channel c reserve=1
	start_load c
	await_load c
	stall_adapter "$1" a ib0
	set_until_healed lane_timeout_ms 1500
	set_until_healed peer_silence_ms 1500
	set_until_healed peer_timeout_ms 500
	blackhole ib0
	end_fails c ETIMEDOUT
	ulp close c
}

# The acceptor fails to create its first queue pairs, and the channel still connects.
acceptor_is_short() {
	nodes_on ib0
	# Each attempt tries three sizes of inline data.
	softib_set 3 fail_create_qp 7
	channel c
	prints 0 cat /sys/kernel/debug/softib/softib3/fail_create_qp
}

# failslab_set FILE VALUE: writes one of failslab's controls, until healed.
failslab_set() {
	local file=/sys/kernel/debug/failslab/$1

	until_healed tee_to "$file" "$(<"$file")"
	echo "$2" >"$file"
}

tee_to() { echo "$2" >"$1"; }

# rxe replies "receiver not ready" if it has no memory for a packet of its response to a READ. It
# does not survive that for the first packet, so `space` lets about a dozen of the 64 packets pass.
responder_is_short() {
	local text lost

	nodes_on rxe0
	channel c
	export_region c.0 size=65536
	end_run c kind=read "key=$key" bulk=65536
	read_node_counter lanes_lost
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
	read_node_counter lanes_lost
	equal "$REPLY" "$lost"
}

# Another node listens on the same adapter, so the peer's CM rejects the connection request without
# giving a reason.
nobody_listens() {
	ulp "client a netns=${netns_fd[a]}; client b; listen other client=a"
	ulp connect c client=a to=10.0.0.2
	end_fails c ECONNREFUSED
}

must rails_up
must load_module ferry_check
must relax_timeouts 10000

scenario "bulk data fails over while the CM is stalled" fails_over_stalled stall_cm
scenario "bulk data fails over while the adapter frees no MR" fails_over_stalled stall_dereg
scenario "a channel times out while the CM is stalled" times_out stall_cm
scenario "a channel times out while the adapter frees no MR" times_out stall_dereg
scenario "a channel connects although the acceptor cannot make a queue pair at first" \
	acceptor_is_short
if [ -d /sys/kernel/debug/failslab ]; then
	scenario "a lane outlasts a responder that is short of memory" responder_is_short
else
	skip "a lane outlasts a responder that is short of memory" "the kernel cannot fail allocations"
fi
scenario "an address at which nobody listens is still refused" nobody_listens
