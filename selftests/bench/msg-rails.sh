#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the throughput of a session with a fast rail and a rail a tenth as fast, as a share of
# the throughput of the fast rail alone. It fails if the slow rail costs a lane.
# Set-up: two rxe cables, each of which is the slow one in turn.
#
# kernels: stock
# figures: msg_unequal_rails_vs_fast_alone
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

rounds=${FERRY_BENCH_ROUNDS:-25}
# For each size and slow rail: the ratio in thousandths.
shares=()

# shape CABLE [PARAMETER...]: applies netem to both directions.
shape() { netem_set a "veth_a$1" "${@:2}" && netem_set b "veth_b$1" "${@:2}"; }

# open_alone CABLE SIZE DEPTH: opens the stream `alone`, between two nodes that have no other rail.
open_alone() {
	local from=10.2.$1.1@${from#*@} to=10.2.$1.2@${to#*@}

	open_stream alone ferry_pipeline "$2" "$3"
}

# with_slow_rail CABLE SIZE: measures with that cable slowed down. The choice matters, because a
# session always starts on cable 0.
with_slow_rail() {
	local depth=$(($2 < 256 << 10 ? 16 : 4)) lost bits

	lost=$(counter lanes_lost) && open_alone $((1 - $1)) "$2" $depth && take_turns 100 alone ||
		return
	# shellcheck disable=SC2086 # A list.
	ranked ${rates[alone]}
	bits=$((median * $2 * 8 / 1000 / 10)) rates[alone]=''
	note "$2 bytes: cable $1 is held to $((bits / 1000)) kbit/s"
	shape "$1" rate "${bits}bit" && defer shape "$1" || return

	# The first second, in which Ferry learns the lanes' speeds, is not timed.
	open_two_lanes both ferry_pipeline "$2" $depth && bench run both $depth 1000 &&
		take_turns 300 alone both || return
	report_rates "msg.rails.$2.slow$1" alone both
	shares+=($((1000 * rate[both] / rate[alone])))
	note "$2 bytes: $(ratio "${shares[-1]}" 1000) of the fast rail alone"
	check "no lane is lost with $2 bytes and cable $1 slow" prints "$lost" counter lanes_lost || :
}

must on_two_rxe_lanes
for cable in 0 1; do
	must netem_add a veth_a$cable
	must netem_add b veth_b$cable
done
must load_module ferry_bench
choose_sizes $((64 << 10)) $((1 << 20))
for size in "${sizes[@]}"; do
	for cable in 0 1; do must scoped with_slow_rail $cable "$size"; done
done
figure_worst msg_unequal_rails_vs_fast_alone "${shares[@]}"
