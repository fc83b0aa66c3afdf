#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that no request is lost while devices are removed and added again and again under traffic.
# FERRY_REMOVALS is the number of removals for each transport; scripts/soak raises it.
# Set-up: a pair of nodes on each of rxe, siw and softib, all at once.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

: "${FERRY_REMOVALS:=6}"

# replug NODE: removes the node's device, and adds it again.
replug() {
	local lock status=0

	if [ "$transport" = softib ]; then
		# OpenSM ignores a switch that sends many traps, so it is told to sweep.
		device_present "$1" 0 && softib_present "${device[$1]#softib}" 1 && sm_sweep 0 &&
			await rdma_active "${device[$1]}"
		return
	fi
	# The rdma tool can overlook a device if another is removed while it lists them.
	exec {lock}>"$TMP/rdma-tool"
	flock "$lock" && device_present "$1" 0 && device_present "$1" 1 || status=1
	exec {lock}>&-
	return "$status"
}

# removes TRANSPORT: one removal in three hits a lane that carries traffic. The others hit a random
# step of setting up a new lane.
removes() {
	local round node

	transport_use "$1"
	for ((round = 0; round < FERRY_REMOVALS; round++)); do
		node=$a
		((round % 2)) || node=$b
		replug "$node" || ! echo "$transport does not come back in round $round" || return
		if ((round % 3 == 2)); then
			end_advances "$transport.0" 2 || ! echo "$transport stalls in round $round" || return
		else
			pause "0.0$((RANDOM % 100))"
		fi
	done
}

all_at_once() {
	local name pid pids=()

	for name in "${transports[@]}"; do
		transport_use "$name"
		nodes_up
		channel "$name"
		ulp start "$name" kind=request len=8 bulk=0,5000 reply_room=5000,0 count=0 burst=2 gap_us=30000
	done
	for name in "${transports[@]}"; do
		removes "$name" &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do wait "$pid"; done
	for name in "${transports[@]}"; do
		ulp stop "$name"
		audit_whole "$name"
	done
}

for name in rxe siw softib; do must transport_up "$name"; done
must load_module ferry_check
scenario "a device of each transport is removed $FERRY_REMOVALS times" all_at_once
