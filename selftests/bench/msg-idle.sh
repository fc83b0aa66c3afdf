#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the CPU time that idle sessions add to that of an idle guest.
# Set-up: one session of two rxe lanes, and then 1,000 peers on softib. Both ends of every session
# are in this guest.
#
# kernels: stock
# figures: idle_cpu_percent idle_cpu_percent_1000_peers
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

spells=${FERRY_BENCH_ROUNDS:-3}
declare -A shares=()

# The scheduler times every task exactly, whereas /proc/stat samples at each tick.
read_task_ns() {
	local fields

	task_ns=0
	while read -ra fields; do
		[[ ${fields[0]} != cpu* ]] || task_ns=$((task_ns + fields[7]))
	done </proc/schedstat
}

# Prints the nanoseconds of the interrupts that found a CPU idle, which no task pays for.
interrupt_ns() {
	awk '$1 != "<idle>-0" { next }
	     $5 ~ /_entry:$/ && !depth[$2]++ { began[$2] = $4 }
	     $5 ~ /_exit:$/ && depth[$2] && !--depth[$2] { sum += $4 - began[$2] }
	     END { printf "%d\n", sum * 1e9 }' "$tracing/trace"
}

# watch_guest SERIES: measures the whole guest's load for 4 seconds, in millionths of one CPU, and
# adds it to that series.
watch_guest() {
	local before began elapsed_us

	# Let the work that the previous step has left behind finish.
	pause 1
	: >"$tracing/trace"
	echo 1 >"$tracing/tracing_on"
	read_task_ns
	before=$task_ns began=${EPOCHREALTIME/./}
	pause 4
	read_task_ns
	echo 0 >"$tracing/tracing_on"
	elapsed_us=$((${EPOCHREALTIME/./} - began))
	not grep '^overrun: [1-9]' "$tracing"/per_cpu/*/stats || return
	shares[$1]+=" $(((task_ns - before + $(interrupt_ns)) * 1000 / elapsed_us))"
}

with_session() {
	local lost

	open_two_lanes idle ferry 64 1 && lost=$(counter lanes_lost) && watch_guest with &&
		prints "$lost" counter lanes_lost
}

# Sets `extra` to what the sessions add, in millionths of a CPU.
compare() {
	local without

	note "millionths of a CPU with the sessions:${shares[with]}; without:${shares[without]}"
	# shellcheck disable=SC2086 # Lists.
	ranked ${shares[without]} && without=$median && ranked ${shares[with]}
	extra=$((median > without ? median - without : 0)) shares=()
}

one_peer() {
	local spell

	on_two_rxe_lanes && load_module ferry_bench || return
	for ((spell = 0; spell < spells; spell++)); do
		watch_guest without && scoped with_session || return
	done
	compare
	figure idle_cpu_percent_both_ends "$(ratio $extra 10000)"
	figure idle_cpu_percent "$(ratio $extra 20000)"
}

many_peers() {
	local peers=${FERRY_BENCH_PEERS:-1000} spell lost

	on_softib && load_module rdma_ferry || return
	for ((spell = 0; spell < spells; spell++)); do watch_guest without || return; done
	load_peers "$peers" && set_peers callers "$peers" && lost=$(counter lanes_lost) || return
	for ((spell = 0; spell < spells; spell++)); do watch_guest with || return; done
	# Writing the count again fails if a channel has ended.
	prints "$lost" counter lanes_lost && set_peers callers "$peers" || return
	compare
	figure "idle_cpu_percent_${peers}_peers" "$(ratio $extra 10000)"
}

must mount_tracefs
defer eval ": >$tracing/set_event; echo 1 >$tracing/tracing_on"
defer eval "echo $(awk '{ print $1 }' "$tracing/buffer_size_kb") >$tracing/buffer_size_kb"
echo 8192 >"$tracing/buffer_size_kb"
for event in "$tracing"/events/{irq,irq_vectors}/*_{entry,exit}; do echo 1 >"$event/enable"; done
# Tracing would slow the set-up.
echo 0 >"$tracing/tracing_on"

! selected idle_cpu_percent || must scoped one_peer
! selected idle_cpu_percent_1000_peers || must scoped many_peers
