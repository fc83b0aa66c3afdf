#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The path cache against a resolver in user space, and its memory.
# kernels: stock
# figures: path_hit_speedup_vs_user_responder path_stock_speedup_vs_user_responder
# figures: path_bytes_per_entry
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

bench=/sys/kernel/debug/ferry_bench_paths
declare -A samples=() medians=()

# sample SERIES CONTENDER ENTRIES CALLS
sample() { echo "${*:2}" >$bench/run && samples[$1]+="$(<$bench/picoseconds) "; }

# summarise SERIES...
summarise() {
	local series sorted

	for series; do
		mapfile -t sorted < <(tr ' ' '\n' <<<"${samples[$series]% }" | sort -n)
		medians[$series]=${sorted[${#sorted[@]} / 2]}
		note "$series: $((medians[$series] / 1000)) ns a call ($((sorted[0] / 1000)) to $((sorted[-1] / 1000)), ${#sorted[@]} runs)"
	done
}

ratio() { awk -v a="$1" -v b="$2" 'BEGIN { printf "%.2f", a / b }'; }

# ferry_with ENTRIES [PARAMETER...]
ferry_with() { load_module rdma_ferry "${@:2}" && load_module ferry_bench_paths && preload "$1"; }

preload() { prints "$1" path_preload softib1 "$(softib_gid 1)" "$(softib_lid 1)" fe80::1:0:0 9 "$1" 0; }

hits() {
	ferry_with 40000 && sample warm-up ferry 40000 1000000 || return
	for _ in {1..15}; do
		sample lookup ferry 40000 300000 || return
	done
}

# The responder gets each CPU in turn, and its better one counts.
user_responder() {
	local cpu

	ferry_with 40000 responder=0 || return
	for cpu in 0 1; do
		: >"$TMP/responder"
		taskset -c $cpu ls_responder >"$TMP/responder" &
		await test -s "$TMP/responder" && sample warm-up ib_sa 40000 500 &&
			sample "user_responder_cpu$cpu" ib_sa 40000 3000 || return
		stop_process $!
	done
}

ferry_responder() {
	ferry_with 40000 && sample warm-up ib_sa 40000 500 && sa_reset &&
		sample ferry_responder ib_sa 40000 3000 && prints 0 sa_count
}

# All that the kernel has taken from free memory, in KiB, once deferred frees are done.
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
