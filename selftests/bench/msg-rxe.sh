#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures Ferry's round trip, message rate and bulk throughput against raw verbs, RTRS and RDS. It
# also measures a small message's round trip beside bulk data, and the cost of fragmented memory.
# Set-up: one rxe cable.
#
# kernels: stock
# figures: msg_rtt_vs_raw_verbs msg_rtt_vs_best_peer msg_rate_vs_best_peer
# figures: msg_bulk_vs_raw_write msg_rtt_beside_bulk_vs_bulk_time msg_fragments_vs_pages
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

sends=(send_softirq send_workqueue) writes=(write_softirq write_workqueue)

small_round_trip() {
	local names=(ferry "${!poll_modes[@]}")

	! selected msg_rtt_vs_raw_verbs || names+=("${sends[@]}")
	! selected msg_rtt_vs_best_peer || names+=(rtrs rds)
	open_streams 64 1 "${names[@]}" && take_turns 100 "${names[@]}" || return
	report_round_trips msg.rtt.rxe "${names[@]}"
	if selected msg_rtt_vs_raw_verbs; then
		ranked "${round_trip[send_softirq]}" "${round_trip[send_workqueue]}"
		figure msg_rtt_vs_raw_verbs "$(ratio "${round_trip[ferry]}" "$least")"
	fi
	if selected msg_rtt_vs_best_peer; then
		ranked "${round_trip[rtrs]}" "${round_trip[rds]}"
		figure msg_rtt_vs_best_peer "$(ratio "${round_trip[ferry]}" "$least")"
	fi
}

# The depth is RTRS's default, and that many messages fit in Ferry's window.
small_rate() {
	local names=(ferry "${sends[@]}" rtrs rds)

	open_streams 64 512 "${names[@]}" && take_turns 100 "${names[@]}" || return
	report_rates msg.rate.rxe "${names[@]}"
	ranked "${rate[send_softirq]}" "${rate[send_workqueue]}" "${rate[rtrs]}" "${rate[rds]}"
	figure msg_rate_vs_best_peer "$(ratio "${rate[ferry]}" "$most")"
}

# A round has few of these large messages, so a steady result takes more rounds.
bulk() {
	local rounds=$((3 * rounds))

	open_streams $((1 << 20)) 4 ferry "${writes[@]}" && take_turns 150 ferry "${writes[@]}" || return
	report_rates msg.bulk.rxe ferry "${writes[@]}"
	ranked "${rate[write_softirq]}" "${rate[write_workqueue]}"
	figure msg_bulk_vs_raw_write "$(ratio "${rate[ferry]}" "$most")"
}

# A large message is timed alone, since the small ones slow it down.
beside_bulk() {
	local round

	open_stream small ferry 64 1 && open_stream large ferry $((16 << 20)) 2 || return
	for ((round = 0; round < (rounds + 2) / 3; round++)); do
		sample large 1 1 && bench start large 2 && sample small 700 && bench stop large || return
	done
	report_round_trips msg.beside_bulk.rxe small large
	figure msg_rtt_beside_bulk_vs_bulk_time "$(ratio "${round_trip[small]}" "${round_trip[large]}")"
}

fragments() {
	local names=(ferry_pipeline ferry_pieces)

	open_streams $((64 << 10)) 16 "${names[@]}" && take_turns 100 "${names[@]}" || return
	report_rates msg.fragments.rxe "${names[@]}"
	figure msg_fragments_vs_pages "$(ratio "${rate[ferry_pieces]}" "${rate[ferry_pipeline]}")"
}

must on_rxe
must load_module ferry_bench
if selected msg_rtt_vs_best_peer msg_rate_vs_best_peer; then
	must load_rtrs always_invalidate=0
	must load_rds
fi
! selected msg_rtt_vs_{raw_verbs,best_peer} || must scoped small_round_trip
! selected msg_rate_vs_best_peer || must scoped small_rate
! selected msg_bulk_vs_raw_write || must scoped bulk
! selected msg_rtt_beside_bulk_vs_bulk_time || must scoped beside_bulk
! selected msg_fragments_vs_pages || must scoped fragments
