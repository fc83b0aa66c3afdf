# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Sets the peer in rogue/ on a Ferry node. Source this after selftests/lib.sh.

# shellcheck source=selftests/lib-cases.sh
. "$SELFTESTS/lib-cases.sh"

# What the kernel's default rate limit lets through.
log_burst=10 log_interval=5

# The sessions that have a lane, and how many they have had.
lanes() { ferry peer list | awk '$2 == "connected" { print $1, $NF }'; }

log_lines() { kernel_log | wc -l; }

# Many times as many lanes are lost as lines may be logged.
logs_little() {
	local before began=$SECONDS lines

	before=$(log_lines)
	run_case ferry_rogue a_peer_that_keeps_coming_back_loses_each_lane || return
	lines=$(($(log_lines) - before))
	kernel_log | tail -n "$lines"
	# Each interval may also say how much it has suppressed.
	((lines <= (log_burst + 1) * ((SECONDS - began) / log_interval + 2) && lines < 100))
}

protocol_errors() { ferry stats | awk '$1 == "protocol_errors" { print $2 }'; }

# Version 2 has 15 kinds of chunk.
truncates_every_chunk() {
	local before

	before=$(protocol_errors) && run_case ferry_rogue every_truncated_chunk_costs_the_lane &&
		prints $((before + 15)) protocol_errors
}

# rogue_suite WIRE TARGET-ADDRESS ROGUE-ADDRESS [UNLISTED-CASE...]
rogue_suite() {
	local bystander name

	must load_module rdma_ferry
	must ferry set protocol_version_min 2
	# It attends to one lane at a time.
	must ferry set lane_timeout_ms 60000
	must load_module ferry_rogue "target=$2" "rogue=$3" "rounds=$((FERRY_SLOWDOWN > 1 ? 5 : 20))"
	bystander=$(lanes)
	must matches "$bystander" $'^[^\n]+\n[^\n]+$'

	check "$1: a peer that proves no key is not admitted by default" \
		run_case ferry_rogue a_peer_without_a_key_is_not_admitted
	must ferry admit set --any

	check_cases ferry_rogue "$1: "
	for name in "${@:4}"; do check "$1: ${name//_/ }" run_case ferry_rogue "$name"; done
	check "$1: every truncated chunk is a violation" truncates_every_chunk
	check "$1: 100 bad lanes leave a rate-limited log" logs_little
	check "$1: only the bystander's first lane is left" await prints "$bystander" lanes
}
