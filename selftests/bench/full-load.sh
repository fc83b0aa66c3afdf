#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that full load, for FERRY_LOAD_MINUTES (10), causes no false failover: both lanes keep
# carrying data, no lane is lost or replaced, and every message arrives intact and in order.
# Set-up: one session on two rxe cables.
#
# kernels: stock
# figures: full_load_minutes
# timeout: 7200

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

minutes=${FERRY_LOAD_MINUTES:-10}
declare -A before=()

must on_two_rxe_lanes
must load_module ferry_bench
must start_streams $((16 << 20))
# The counts need not be 0: both ends may have dialled the second lane, and one of the two
# connections has then been dropped.
lost=$(counter lanes_lost) started=$(counter lanes_started)
for ((minute = 1; minute <= minutes; minute++)); do
	for cable in 0 1; do before[$cable]=$(cable_bytes $cable); done
	pause 60
	for cable in 0 1; do
		mib=$((($(cable_bytes $cable) - before[$cable]) >> 20))
		check "lane $cable carries $mib MiB in minute $minute" test $mib -gt 0
	done
	check "no lane is lost by minute $minute" prints "$lost" counter lanes_lost || break
done
check "every message arrives intact and in order" stop_streams
check "nothing fails over" prints 0 counter failovers
check "no lane is replaced" prints "$started" counter lanes_started
figure full_load_minutes "$minutes"
