#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Ferry's polling, and its own cost, on softib, which costs little itself.
# kernels: stock
# timeout: 900

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/bench/lib.sh
. "$SELFTESTS/bench/lib.sh"

measures poll_rtt_vs_{,own_}interrupt msg_cost_ns

sends=(send_softirq send_workqueue)

polling() {
	local names=(ferry "${!poll_modes[@]}" "${sends[@]}")

	open_streams 64 1 "${names[@]}" && take_turns 100 "${names[@]}" || return
	report_round_trips msg.rtt.softib "${names[@]}"
	ranked "${round_trip[send_softirq]}" "${round_trip[send_workqueue]}"
	figure poll_rtt_vs_interrupt "$(ratio "${round_trip[ferry]}" "$least")"
	figure poll_rtt_vs_own_interrupt "$(ratio "${round_trip[ferry]}" "${round_trip[ferry_interrupt]}")"
	figure msg_added_latency_ns $(((round_trip[ferry] - least) / 2))
}

# Of a send call and a callback together, in a stream.
cost() {
	open_streams 64 512 ferry "${sends[@]}" && take_turns 100 ferry "${sends[@]}" || return
	report_rates msg.rate.softib ferry "${sends[@]}"
	figure msg_cost_ns $((1000000000000 / rate[ferry]))
}

must on_softib
must load_module ferry_bench
! selected poll_rtt_vs_{,own_}interrupt || must scoped polling
! selected msg_cost_ns || must scoped cost
