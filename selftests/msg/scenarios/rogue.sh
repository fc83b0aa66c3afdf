# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# The scenarios that msg/rogue.sh and msg/rogue-ip.sh share. The module ferry_rogue starts a Ferry
# node (the target) and a well-behaved peer (the bystander), and then breaks the protocol as a third
# node.

# The kernel's default rate limit allows this many lines in this many seconds.
log_burst=10 log_interval=5

# Prints the ID of each session that has a lane, and how many lanes it has had.
connected_sessions() { rows ferry peer list --state connected | awk '{ print $2, $NF }'; }

log_lines() { kernel_log | wc -l; }

# The rogue loses many more lanes than the rate limit allows lines in the log.
logs_little() {
	local before began=$SECONDS lines

	before=$(log_lines)
	run_case ferry_rogue a_peer_that_keeps_coming_back_loses_each_lane || return
	lines=$(($(log_lines) - before))
	kernel_log | tail -n "$lines"
	# Each interval may add a line that says how many lines were suppressed.
	((lines <= (log_burst + 1) * ((SECONDS - began) / log_interval + 2) && lines < 50))
}

# Version 2 has 15 kinds of chunk.
truncates_every_chunk() {
	local before

	before=$(counter protocol_errors) &&
		run_case ferry_rogue every_truncated_chunk_costs_the_lane &&
		prints $((before + 15)) counter protocol_errors
}

# These cases wait for one of the target's timeouts, so they run in the background.
waiting_cases=(
	a_peer_that_behaves_outlasts_one_that_falls_silent
	a_peer_that_never_speaks_is_disconnected
	a_refused_peer_that_goes_on_opens_nothing
	frames_without_credits_cost_the_lane
	a_burst_without_credits_costs_the_lane
	a_peer_that_keeps_writing_cannot_block_a_revocation
	bulk_data_is_out_of_reach_once_its_send_completes
)

# case_passed NAME PID: waits for a case that runs in the background, and shows its output if it
# fails.
case_passed() { wait "$2" || ! cat "$TMP/$1"; }

# Older versions of siw let a peer read any MR whose key it knows.
siw_checks_reads() { grep -q REMOTE_READ "$FERRY_LINUX/drivers/infiniband/sw/siw/siw_qp_tx.c"; }

# check_case TRANSPORT NAME
check_case() {
	local check=(check "$1: ${2//_/ }" run_case ferry_rogue "$2")

	if [ "$*" = "siw a_read_of_a_writable_region_is_stopped" ]; then
		given siw_checks_reads "this kernel's siw does not check the right to read" "${check[@]}"
	else
		"${check[@]}"
	fi
}

# rogue_suite TRANSPORT TARGET-ADDRESS ROGUE-ADDRESS SEED [TITLE FUNCTION]: runs all cases. The
# cases with random frames use seven seeds, starting at SEED. TITLE and FUNCTION add one more check.
rogue_suite() {
	local bystander cases name
	local -A pids

	must load_module rdma_ferry
	# A case serves one lane at a time, and under KASAN eight simultaneous handshakes take
	# seconds.
	must ferry set peer_silence_ms 12000
	must ferry set lane_timeout_ms 12000
	must load_module ferry_rogue "target=$2" "rogue=$3" "seed=$4" rounds=7
	bystander=$(connected_sessions)
	must matches "$bystander" $'^[^\n]+\n[^\n]+$'

	check "$1: a peer that proves no key is not admitted by default" \
		run_case ferry_rogue a_peer_without_a_key_is_not_admitted
	must ferry admit set --any
	check "$1: every truncated chunk is a violation" truncates_every_chunk
	[ $# = 4 ] || check "$1: $5" "$6"

	for name in "${waiting_cases[@]}"; do
		run_case ferry_rogue "$name" >"$TMP/$name" 2>&1 &
		pids[$name]=$!
	done
	mapfile -t cases </sys/kernel/debug/ferry_rogue/cases
	must test ${#cases[@]} -gt 0
	for name in "${cases[@]}"; do check_case "$1" "$name"; done
	for name in "${waiting_cases[@]}"; do
		check "$1: ${name//_/ }" case_passed "$name" "${pids[$name]}"
	done
	check "$1: only the bystander's first lane is left" await prints "$bystander" connected_sessions
}
