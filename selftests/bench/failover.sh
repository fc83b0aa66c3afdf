#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the longest gap in delivery when one of two lanes starts to drop all packets under load,
# for Ferry and for RTRS.
# Set-up: two rxe cables.
#
# kernels: stock
# figures: failover_ms failover_ms_rtrs
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

# lose CABLE PERCENT [DELAY]: after the delay, sets the packet loss at both ends of the cable. The
# caller sets `left` and `right` to the namespaces of the ends.
lose() {
	local first rule="root ${netem_base[*]} loss $2"

	{ pause "${3:-0}" && echo "qdisc change dev veth_a$1 $rule"; } | tc ${left:+-n "$left"} -batch - &
	first=$!
	{ pause "${3:-0}" && echo "qdisc change dev veth_b$1 $rule"; } | tc ${right:+-n "$right"} -batch - &&
		wait "$first"
}

prepare_cables() {
	local cable

	for cable in 0 1; do
		netem_add "$left" veth_a$cable && netem_add "$right" veth_b$cable || return
	done
}

# black_hole CABLE: silently drops all packets until the scope ends. The delay lets both tc
# processes start before either acts, because while a cable is cut in only one direction, the end
# that notices first can tell the other.
black_hole() { lose "$1" 100% 2 && defer lose "$1" 0%; }

# is_loaded CABLE: in half a second the cable carries far more than keepalives.
is_loaded() {
	local before

	before=$(cable_bytes "$1") && pause .5 && (($(cable_bytes "$1") - before > 20000))
}

has_lost_lanes() { (($(counter lanes_lost) > $1)); }

# ferry_fails_over CABLE
ferry_fails_over() {
	local lost

	start_streams $((256 << 10)) && lost=$(counter lanes_lost) &&
		await is_loaded 0 && await is_loaded 1 && prints "$lost" counter lanes_lost &&
		black_hole "$1" || return
	# Asking at once would take CPU time from the failover.
	pause 1.5
	await has_lost_lanes "$lost" && stop_streams && gaps+=("$longest_gap_ms")
}

ferry_failover() {
	local gaps=() cable left=a right=b

	on_two_rxe_lanes && prepare_cables || return
	for cable in 0 1 0 1; do scoped ferry_fails_over $cable || return; done
	ranked "${gaps[@]}"
	note "the cuts: ${gaps[*]} ms"
	figure failover_ms "$most"
}

# RTRS takes half a minute to fail over, so it gets only one cut. The writes are small, because
# larger ones need a registration, which rxe repeats whenever it retransmits. That would break the
# healthy path too.
rtrs_failover() {
	local from=10.2.0.1,10.2.1.1 to=10.2.0.2,10.2.1.2 left='' right=''
	local paths=/sys/class/rtrs-client/rtrs/paths

	# shellcheck disable=SC2119 # The server has its defaults.
	cable 0 && cable 1 && prepare_cables && load_rtrs &&
		open_stream rtrs rtrs 2048 16 && bench start rtrs 16 &&
		await is_loaded 0 && await is_loaded 1 && black_hole 1 || return
	pause 1.5
	bench stop rtrs && read_round && grep -qx connected $paths/*10.2.0.2/state &&
		grep -qvx connected $paths/*10.2.1.2/state &&
		figure failover_ms_rtrs $((gap_ns / 1000000))
}

must load_module ferry_bench
! selected failover_ms || must scoped ferry_failover
! selected failover_ms_rtrs || must scoped rtrs_failover
