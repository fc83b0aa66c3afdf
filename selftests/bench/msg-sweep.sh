#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures round trips and throughput at each message size, for scripts/plot. It also reports
# Ferry's throughput at its worst size, as a share of that of the better of RTRS and RDS.
# Set-up: one rxe cable.
#
# kernels: stock
# figures: msg_sweep_worst_vs_best_peer msg.sweep
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

rounds=${FERRY_BENCH_ROUNDS:-15}
# RTRS's largest message, given the max_chunk_size with which it is loaded below.
rtrs_max=$((256 << 10))

# By size: Ferry's throughput in thousandths of the better of RTRS and RDS.
shares=()

# at_size BYTES
at_size() {
	local peers=(rds) names=() name ferry=ferry depth=$(((1 << 20) / $1))

	depth=$((depth > 128 ? 128 : depth < 4 ? 4 : depth))
	(($1 > rtrs_max)) || peers+=(rtrs)
	(($1 <= 4096)) || ferry=ferry_pipeline
	# Only the plot needs raw verbs and round trips.
	! selected msg.sweep || names=({send,write}_{softirq,workqueue})
	open_stream ferry $ferry "$1" $depth && open_streams "$1" $depth "${names[@]}" "${peers[@]}" ||
		return
	names+=(ferry "${peers[@]}")
	! selected msg.sweep || ping_pong "$1" "${names[@]}" || return
	for name in "${names[@]}"; do rates[$name]=''; done
	rate[rtrs]=0
	take_turns 60 "${names[@]}" && report_rates "msg.sweep.$1" "${names[@]}" || return
	ranked "${rate[rds]}" "${rate[rtrs]}"
	shares+=($((1000 * rate[ferry] / most)))
	note "$1 bytes: $(ratio "${shares[-1]}" 1000) of the best peer"
}

# ping_pong BYTES NAME...
ping_pong() {
	local -A depths=()
	local name

	for name in "${@:2}"; do depths[$name]=1; done
	take_turns 100 "${@:2}" && report_round_trips "msg.sweep.$1" "${@:2}"
}

must on_rxe
must load_module ferry_bench
must load_rtrs always_invalidate=0 sess_queue_depth=128 max_chunk_size=$((2 * rtrs_max))
must load_rds
choose_sizes 64 256 $((1 << 10)) $((4 << 10)) $((16 << 10)) $((64 << 10)) $((256 << 10)) $((1 << 20))
for size in "${sizes[@]}"; do must scoped at_size "$size"; done
figure_worst msg_sweep_worst_vs_best_peer "${shares[@]}"
