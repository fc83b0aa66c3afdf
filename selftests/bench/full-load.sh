#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Full load on two rxe lanes, for FERRY_LOAD_MINUTES (10), costs no lane.
# kernels: stock
# figures: full_load_minutes
# timeout: 7200

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

minutes=${FERRY_LOAD_MINUTES:-10}
declare -A before=()

must on_two_rxe_lanes
must load_module ferry_bench
must start_load $((16 << 20))
# Both ends may have dialled the second lane, and one connection has then made way.
lost=$(counter lanes_lost) started=$(counter lanes_started)
for ((minute = 1; minute <= minutes; minute++)); do
	for cable in 0 1; do before[$cable]=$(carried $cable); done
	pause 60
	for cable in 0 1; do
		mib=$((($(carried $cable) - before[$cable]) >> 20))
		check "lane $cable carries $mib MiB in minute $minute" test $mib -gt 0
	done
	check "no lane is lost by minute $minute" prints "$lost" counter lanes_lost || break
done
check "every message arrives intact and in order" stop_load
check "nothing fails over" prints 0 counter failovers
check "no lane is replaced" prints "$started" counter lanes_started
figure full_load_minutes "$minutes"
