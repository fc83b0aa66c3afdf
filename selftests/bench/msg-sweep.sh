#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Latency and throughput over message size on rxe, for scripts/plot.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

measures msg.sweep

rounds=${FERRY_BENCH_ROUNDS:-5}
# RTRS's largest message, with the chunks that it gets below.
rtrs_max=$((256 << 10))

# at_size BYTES
at_size() {
	local names=(ferry {send,write}_{softirq,workqueue} rds) name
	local window=$(((1 << 20) / $1))

	(($1 > rtrs_max)) || names+=(rtrs)
	open_streams "$1" $((window > 128 ? 128 : window < 4 ? 4 : window)) "${names[@]}" &&
		ping_pong "$1" "${names[@]}" || return
	for name in "${names[@]}"; do rates[$name]=''; done
	take_turns 60 "${names[@]}" && report_rates "msg.sweep.$1" "${names[@]}"
}

# ping_pong BYTES NAME...
ping_pong() {
	local -A windows=()
	local name

	for name in "${@:2}"; do windows[$name]=1; done
	take_turns 100 "${@:2}" && report_round_trips "msg.sweep.$1" "${@:2}"
}

must on_rxe
must load_module ferry_bench
must load_rtrs always_invalidate=0 sess_queue_depth=128 max_chunk_size=$((2 * rtrs_max))
must load_rds
for ((size = 64; size <= 1 << 20; size *= 4)); do must scoped at_size $size; done
