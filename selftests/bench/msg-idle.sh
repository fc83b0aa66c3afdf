#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The CPU time that an idle session of two rxe lanes takes. Both its ends are in this guest.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

measures idle_cpu_percent

tracing=/sys/kernel/tracing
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

# watch_guest SERIES: adds the millionths of one CPU that all of the guest uses.
watch_guest() {
	local before began elapsed_us

	# For what the last step left to be done.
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

must on_two_rxe_lanes
must load_module ferry_bench
[ -d "$tracing/events" ] || must mount -t tracefs tracefs "$tracing"
defer eval ": >$tracing/set_event; echo 1 >$tracing/tracing_on"
for event in "$tracing"/events/{irq,irq_vectors}/*_{entry,exit}; do echo 1 >"$event/enable"; done

for _ in 1 2 3; do
	must watch_guest without
	must scoped with_session
done
note "millionths of a CPU with the session:${shares[with]}; without:${shares[without]}"
# shellcheck disable=SC2086 # Lists.
ranked ${shares[without]} && without=$median && ranked ${shares[with]}
both_ends=$((median > without ? median - without : 0))
figure idle_cpu_percent_both_ends "$(ratio $both_ends 10000)"
figure idle_cpu_percent "$(ratio $both_ends 20000)"
