#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the instructions of a 64-byte round trip through Ferry, as a multiple of those through
# raw verbs.
# Set-up: softib, in a guest whose clock counts instructions.
#
# kernels: stock
# figures: insn_rtt_vs_raw insn_rtt_atomic_vs_raw
# counted: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

rounds=${FERRY_BENCH_ROUNDS:-3}
names=(ferry ferry_atomic send_softirq send_workqueue)

must on_softib
must load_module ferry_bench
must open_streams 64 1 "${names[@]}"
must take_turns 20 "${names[@]}"

# On this guest's clock, a nanosecond is one instruction.
declare -A instructions=()
for name in "${names[@]}"; do
	# shellcheck disable=SC2086 # Lists.
	ranked ${round_trips[$name]} && instructions[$name]=$median && ranked ${rates[$name]}
	figure "msg.insn.softib.$name.median" "${instructions[$name]}"
	figure "msg.insn.softib.$name.mean" $((1000000000000 / median))
done
ranked "${instructions[send_softirq]}" "${instructions[send_workqueue]}"
figure insn_rtt_vs_raw "$(ratio "${instructions[ferry]}" "$least")"
figure insn_rtt_atomic_vs_raw "$(ratio "${instructions[ferry_atomic]}" "$least")"
