#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures what Ferry gains from polling, its own cost for each message, and its gain from a second
# CPU compared with that of raw verbs.
# Set-up: softib, whose own cost is small enough for Ferry's to show.
#
# kernels: stock
# figures: poll_rtt_vs_own_interrupt msg_cost_ns msg_two_cpu_scaling_vs_raw
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

sends=(send_softirq send_workqueue)

polling() {
	local names=(ferry "${!poll_modes[@]}" "${sends[@]}")

	open_streams 64 1 "${names[@]}" && take_turns 100 "${names[@]}" || return
	report_round_trips msg.rtt.softib "${names[@]}"
	ranked "${round_trip[send_softirq]}" "${round_trip[send_workqueue]}"
	figure poll_rtt_vs_own_interrupt "$(ratio "${round_trip[ferry]}" "${round_trip[ferry_interrupt]}")"
	figure msg_added_latency_ns $(((round_trip[ferry] - least) / 2))
}

# Measures the time of one send call and one callback together, in a stream of messages.
cost() {
	open_streams 64 512 ferry "${sends[@]}" && take_turns 100 ferry "${sends[@]}" || return
	report_rates msg.rate.softib ferry "${sends[@]}"
	figure msg_cost_ns $((1000000000000 / rate[ferry]))
}

# on_cpus CONTENDER: runs a round of each of its two streams alone, and then a round of both
# together.
on_cpus() {
	sample "$1_0" 100 && sample "$1_1" 100 && bench pair "$1_0" "$1_1" 200 && record "$1_both"
}

# gain CONTENDER: prints the rate of both streams together, in thousandths of their mean rate alone.
gain() { echo $((2000 * rate[$1_both] / (rate[$1_0] + rate[$1_1]))); }

two_cpus() {
	local names=(ferry "${sends[@]}") name round raw=send_softirq

	for name in "${names[@]}"; do
		open_stream "${name}_0" "$name" 64 512 0 && open_stream "${name}_1" "$name" 64 512 1 || return
	done
	for ((round = 0; round < rounds; round++)); do
		for name in "${names[@]}"; do on_cpus "$name" || return; done
	done
	for name in "${names[@]}"; do
		report_rates msg.two_cpus.softib "$name"_{0,1,both}
		figure "msg.two_cpus.softib.$name.gain" "$(ratio "$(gain "$name")" 1000)"
	done
	((rate[send_softirq_both] >= rate[send_workqueue_both])) || raw=send_workqueue
	# On a busy host nothing gains, and the ratio would be 1 whatever Ferry does.
	(($(gain $raw) >= 1200)) || ! note "raw verbs gain too little from a second CPU" || return
	figure msg_two_cpu_scaling_vs_raw "$(ratio "$(gain ferry)" "$(gain $raw)")"
}

must on_softib
must load_module ferry_bench
! selected poll_rtt_vs_own_interrupt || must scoped polling
! selected msg_cost_ns || must scoped cost
! selected msg_two_cpu_scaling_vs_raw || must scoped two_cpus
