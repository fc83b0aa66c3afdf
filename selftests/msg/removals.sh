#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Devices of every transport are removed again and again under traffic, of which nothing is lost.
# scripts/soak sets FERRY_REMOVALS, the number for each transport, to many more.
# kernels: stock

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

: "${FERRY_REMOVALS:=6}"

# replug NODE
replug() {
	local lock status=0

	if [ "$wire" = softib ]; then
		# OpenSM stops heeding a switch that sends many traps.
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

# One removal in three hits a lane that carries traffic. The others hit any step of a new one.
removes() {
	local round node

	wire_use "$1"
	for ((round = 0; round < FERRY_REMOVALS; round++)); do
		node=$a
		((round % 2)) || node=$b
		replug "$node" || ! echo "$wire does not come back in round $round" || return
		if ((round % 3 == 2)); then
			end_advances "$wire.0" 2 || ! echo "$wire stalls in round $round" || return
		else
			pause "0.0$((RANDOM % 100))"
		fi
	done
}

all_at_once() {
	local name pid pids=()

	for name in "${wires[@]}"; do
		wire_use "$name"
		nodes_up
		channel "$name"
		ulp start "$name" kind=request len=8 bulk=0,5000 reply_room=5000,0 count=0 burst=2 gap_us=30000
	done
	for name in "${wires[@]}"; do
		removes "$name" &
		pids+=($!)
	done
	for pid in "${pids[@]}"; do wait "$pid"; done
	for name in "${wires[@]}"; do
		ulp stop "$name"
		audit_whole "$name"
	done
}

for name in rxe siw softib; do must wire_up "$name"; done
must load_module ferry_check
scenario "a device of each transport is removed $FERRY_REMOVALS times" all_at_once
