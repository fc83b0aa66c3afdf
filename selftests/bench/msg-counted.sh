#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# The instructions of a 64-byte round trip on softib, against raw verbs.
# kernels: stock
# figures: insn_rtt_vs_raw insn_rtt_atomic_vs_raw
# counted: on

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

rounds=${FERRY_BENCH_ROUNDS:-3}
names=(ferry ferry_atomic send_softirq send_workqueue)

must on_softib
must load_module ferry_bench
must open_streams 64 1 "${names[@]}"
must take_turns 20 "${names[@]}"

# A nanosecond is an instruction.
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
