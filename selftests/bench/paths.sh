#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures how much faster a cache hit is than asking a responder in user space, both through
# Ferry's API and through ib_sa. It also measures the memory of a cache entry.
# Set-up: preloaded paths on softib, with the caller pinned to one CPU.
#
# kernels: stock
# figures: path_hit_speedup_vs_user_responder path_stock_speedup_vs_user_responder
# figures: path_bytes_per_entry
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

bench=/sys/kernel/debug/ferry_bench_paths
declare -A samples=() medians=()

# time_calls SERIES CONTENDER ENTRIES CALLS: times one run, and adds the picoseconds per call to the
# series.
time_calls() { echo "${*:2}" >$bench/run && samples[$1]+="$(<$bench/picoseconds) "; }

# summarise SERIES...: sets the median of each series in `medians`.
summarise() {
	local series

	for series; do
		# shellcheck disable=SC2086 # A list.
		ranked ${samples[$series]}
		medians[$series]=$median
		note "$series: $((median / 1000)) ns a call ($((least / 1000)) to $((most / 1000)))"
	done
}

# ferry_with ENTRIES [PARAMETER...]
ferry_with() { load_module rdma_ferry "${@:2}" && load_module ferry_bench_paths && preload "$1"; }

preload() { prints "$1" path_preload softib1 "$(softib_gid 1)" "$(softib_lid 1)" fe80::1:0:0 9 "$1" 0; }

hits() {
	ferry_with 40000 && time_calls warm-up ferry 40000 1000000 || return
	for _ in {1..15}; do
		time_calls lookup ferry 40000 300000 || return
	done
}

# The responder runs on each CPU in turn, and its better result counts.
user_responder() {
	local cpu

	ferry_with 40000 responder=0 || return
	for cpu in 0 1; do
		: >"$TMP/responder"
		taskset -c $cpu ls_responder >"$TMP/responder" &
		await test -s "$TMP/responder" && time_calls warm-up ib_sa 40000 500 &&
			time_calls "user_responder_cpu$cpu" ib_sa 40000 3000 || return
		stop_process $!
	done
}

ferry_responder() {
	ferry_with 40000 && time_calls warm-up ib_sa 40000 500 && sa_reset &&
		time_calls ferry_responder ib_sa 40000 3000 && prints 0 sa_count
}

# Prints the KiB of slab and vmalloc memory in use, once deferred frees have stopped changing it.
kernel_memory() {
	local now before=-1

	until now=$(awk '/^(Slab|VmallocUsed):/ { sum += $2 } END { print sum }' /proc/meminfo) &&
		((now == before)); do
		before=$now
		pause 6
	done
	echo "$now"
}

memory() {
	local before

	load_module rdma_ferry && before=$(kernel_memory) && preload 400000 &&
		figure path_bytes_per_entry $((($(kernel_memory) - before) * 1024 / 400000))
}

must softib_up 3
must sm_move_lid 0 2 9
must taskset -pc 1 $$ >/dev/null
must scoped memory
must scoped hits
for _ in {1..7}; do
	must scoped user_responder
	must scoped ferry_responder
done

summarise lookup user_responder_cpu{0,1} ferry_responder
user=$((medians[user_responder_cpu0] < medians[user_responder_cpu1] ?
	medians[user_responder_cpu0] : medians[user_responder_cpu1]))
figure path_hit_speedup_vs_user_responder "$(ratio $user "${medians[lookup]}")"
figure path_stock_speedup_vs_user_responder "$(ratio $user "${medians[ferry_responder]}")"
