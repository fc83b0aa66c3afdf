# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# Benchmarks: choosing and summarising figures, and driving the module ferry_bench. That module
# sends a stream of messages over a contender, such as Ferry, raw verbs, RTRS or RDS, for a timed
# round. bench/msg/bench.h describes a stream, and Documentation/performance.rst the method. A
# stream's DEPTH is the most messages that it has in flight. Source this file after system.sh.
#
# Globals:
#   rounds               how many rounds take_turns gives each stream
#   sizes                set by choose_sizes
#   least, median, most  set by ranked
#   from, to             the addresses of the two ends of the streams that are opened next
#   tx_bytes_file        if not empty, a file that counts the bytes sent on the cable
#   depths               by stream, its depth
#   round_trips, rates   by stream, a list with the result of each round
#   round_trip_p99       by stream, the 99th percentile of its last round
#   round_trip, rate     by stream, the median of those results, once they are reported
#   poll_modes           by the name of a stream of Ferry's, the poll_mode that it runs with

bench_control=/sys/kernel/debug/ferry_bench/control
rounds=${FERRY_BENCH_ROUNDS:-15}
from='' to='' tx_bytes_file=''
declare -A depths=() round_trips=() rates=() round_trip_p99=() round_trip=() rate=()
declare -A poll_modes=([ferry_interrupt]=1 [ferry_busy]=2)

#
# Figures
#

# selected KEY...: FERRY_BENCH is unset, or matches one of the keys.
selected() {
	local key

	for key; do [[ ! $key =~ ${FERRY_BENCH:-} ]] || return 0; done
	return 1
}

# choose_sizes BYTES...: sets `sizes` to the arguments, unless FERRY_BENCH_SIZES names other sizes.
choose_sizes() { read -ra sizes <<<"${FERRY_BENCH_SIZES:-$*}"; }

# ratio A B: prints A / B with three decimals.
ratio() { printf '%d.%03d\n' $(($1 / $2)) $(($1 * 1000 / $2 % 1000)); }

# ranked NUMBER...: sets `least`, `median` and `most`.
ranked() {
	local sorted=() number at

	for number; do
		for ((at = ${#sorted[@]}; at > 0 && sorted[at - 1] > number; at--)); do
			sorted[at]=${sorted[at - 1]}
		done
		sorted[at]=$number
	done
	least=${sorted[0]} median=${sorted[$# / 2]} most=${sorted[-1]}
}

# figure_worst KEY THOUSANDTHS...: reports the least of the ratios, which are one for each size. If
# FERRY_BENCH_SIZES has changed the sizes, the result is only a note.
figure_worst() {
	ranked "${@:2}"
	if [ -z "${FERRY_BENCH_SIZES:-}" ]; then
		figure "$1" "$(ratio "$least" 1000)"
	else
		note "$1, of these sizes only: $(ratio "$least" 1000)"
	fi
}

#
# Networks
#

# cable N [NETNS1 NETNS2]: creates rxe devices on a cable from veth_aN, 10.2.N.1, to veth_bN,
# 10.2.N.2, with RoCE's largest MTU. RTRS and RDS need both ends in the initial namespace.
cable() {
	add_veth "${2:-}" "veth_a$1" "10.2.$1.1/24" "${3:-}" "veth_b$1" "10.2.$1.2/24" &&
		cable_end "${2:-}" "a$1" "10.2.$1.2" "$(link_mac "${3:-}" "veth_b$1")" &&
		cable_end "${3:-}" "b$1" "10.2.$1.1" "$(link_mac "${2:-}" "veth_a$1")"
}

# Takes NETNS NAME PEER-ADDRESS PEER-MAC. The neighbour entry is permanent, because with ARP over
# veth rdma_resolve_addr() can wait for its whole timeout.
cable_end() {
	ip ${1:+-n "$1"} -batch - <<<"link set veth_$2 mtu 4200
		neighbour add $3 lladdr $4 dev veth_$2 nud permanent" &&
		{ [ -n "$1" ] || echo 1 >"/proc/sys/net/ipv4/conf/veth_$2/accept_local"; } &&
		add_rdma "$1" rxe "rxe_$2" "veth_$2"
}

# cable_bytes N: prints the bytes that rxe has sent on that cable, in both directions together.
cable_bytes() {
	local counters=/sys/class/infiniband/rxe_a$1/ports/1/hw_counters

	echo 0 >"$counters/lifespan"
	echo $(($(<"$counters/sent_bytes") + $(<"$counters/rcvd_bytes")))
}

# on_rxe: creates cable 0, and points `from` and `to` at its ends.
on_rxe() {
	cable 0 && from=10.2.0.1 to=10.2.0.2 tx_bytes_file=/sys/class/net/veth_a0/statistics/tx_bytes
}

# on_softib: creates a subnet, and points `from` and `to` at adapters 1 and 2.
on_softib() { softib_up 3 && from=$(softib_gid 1) to=$(softib_gid 2); }

# on_two_rxe_lanes: creates cables 0 and 1, and gives `from` and `to` a port on each. The ends are
# in the namespaces a and b, so that only two pairs of ports can reach each other.
on_two_rxe_lanes() {
	local a b

	add_netns a && add_netns b && cable 0 a b && cable 1 a b &&
		exec {a}</run/netns/a {b}</run/netns/b || return
	defer eval "exec $a<&- $b<&-"
	from=10.2.0.1,10.2.1.1@$a to=10.2.0.2,10.2.1.2@$b
}

#
# Modules
#

# load_peers COUNT: on softib, starts one node at `from` and COUNT nodes at `to`, not yet connected.
load_peers() { load_module ferry_bench_peers "from=$from" "to=$to" "peers=$1"; }

# set_peers FILE COUNT: writes one of the controls that bench/msg/ferry_bench_peers.c describes.
set_peers() { echo "$2" >"/sys/kernel/debug/ferry_bench_peers/$1"; }

# load_rtrs [SERVER-PARAMETER...]: loads RTRS and its contender.
load_rtrs() { load_module rtrs_server "$@" && load_module ferry_bench_rtrs; }

# load_rds: loads RDS, and never removes it. Removing it after any traffic triggers a warning in
# rds_ib_recv_exit().
load_rds() { modprobe rds_rdma; }

#
# Streams
#

# bench COMMAND...: runs one command of ferry_bench.
bench() { echo "$*" >$bench_control || ! kernel_log | tail -n 5 >&2; }

# open_stream NAME CONTENDER SIZE DEPTH [CPU]: opens a stream, and defers closing it. It runs a
# first round in which every byte is verified. If tx_bytes_file is set, it also verifies that the
# data crossed the cable and took no short cut.
open_stream() {
	local before after

	bench open "${@:1:4}" "$from" "$to" "${@:5}" || return
	defer bench close "$1"
	depths[$1]=$4 round_trips[$1]='' rates[$1]=''
	[ -z "$tx_bytes_file" ] || read -r before <"$tx_bytes_file"
	bench warm "$1" "$4" 50 && read_round || return
	[ -n "$tx_bytes_file" ] || return 0
	read -r after <"$tx_bytes_file"
	((after - before >= messages * $3)) || ! echo "$1 did not cross the cable" >&2
}

# open_streams SIZE DEPTH NAME...: opens a stream for each name, which is a contender or a key of
# poll_modes.
open_streams() {
	local name contender

	for name in "${@:3}"; do
		contender=${poll_modes[$name]:+ferry}
		open_stream "$name" "${contender:-$name}" "$1" "$2" || return
	done
}

# read_round: sets messages, elapsed_ns, gap_ns, median_ns and p99_ns from the last round.
read_round() { read -r messages elapsed_ns gap_ns median_ns p99_ns <$bench_control; }

# sample NAME MS [DEPTH]: runs one round of the stream, and records it.
sample() {
	local mode=${poll_modes[$1]:-} status=0

	[ -z "$mode" ] || ferry set poll_mode "$mode" || return
	bench run "$1" "${3:-${depths[$1]}}" "$2" || status=$?
	[ -z "$mode" ] || ferry set poll_mode 0 || return
	((status == 0)) && record "$1"
}

# record NAME: adds the last round to the results of that name.
record() {
	read_round || return
	round_trips[$1]+=" $median_ns" round_trip_p99[$1]=$p99_ns
	# The unit is a thousandth of a message per second, so that slow streams keep their
	# precision.
	rates[$1]+=" $((messages * 1000000000 / (elapsed_ns / 1000)))"
}

# take_turns MS NAME...: runs all rounds of the streams, interleaved. The order rotates, so that no
# stream always runs first.
take_turns() {
	local names=("${@:2}") round turn

	for ((round = 0; round < rounds; round++)); do
		for turn in "${!names[@]}"; do
			sample "${names[(round + turn) % ${#names[@]}]}" "$1" || return
		done
	done
}

# report_round_trips PREFIX NAME...: prints each stream's figures for latency, and sets round_trip.
report_round_trips() {
	local name

	for name in "${@:2}"; do
		# shellcheck disable=SC2086 # A list.
		ranked ${round_trips[$name]}
		round_trip[$name]=$median
		note "$name: rounds from $(ratio "$least" 1000) to $(ratio "$most" 1000) us"
		figure "$1.$name.median_us" "$(ratio "$median" 1000)"
		figure "$1.$name.p99_us" "$(ratio "${round_trip_p99[$name]}" 1000)"
	done
}

# report_rates PREFIX NAME...: prints each stream's figure for its message rate, and sets `rate`.
report_rates() {
	local name

	for name in "${@:2}"; do
		# shellcheck disable=SC2086 # A list.
		ranked ${rates[$name]}
		rate[$name]=$median
		note "$name: rounds from $((least / 1000)) to $((most / 1000)) messages a second"
		figure "$1.$name.per_second" "$(ratio "$median" 1000)"
	done
}

# $1 lanes have started since the counter was $2. Each lane is counted at both of its ends.
lanes_have_started() { (($(counter lanes_started) - $2 >= 2 * $1)); }

# open_two_lanes NAME CONTENDER SIZE DEPTH: opens a session's first stream, and waits for both
# lanes.
open_two_lanes() {
	local before

	before=$(counter lanes_started) && open_stream "$@" && await lanes_have_started 2 "$before"
}

# start_streams BULK-SIZE: starts endless small messages, requests and bulk data in each direction,
# on six channels of one session. It sets load_streams to their names.
start_streams() {
	local way name from=$from to=$to open=open_two_lanes

	load_streams=()
	for way in out back; do
		$open "small_$way" ferry 64 256 &&
			open_stream "requests_$way" ferry_request 1024 16 &&
			open_stream "bulk_$way" ferry "$1" 2 || return
		load_streams+=({small,requests,bulk}_"$way")
		name=$from from=$to to=$name open=open_stream
	done
	for name in "${load_streams[@]}"; do bench start "$name" "${depths[$name]}" || return; done
}

# stop_streams: stops those streams, waits until all their messages are confirmed, and sets
# longest_gap_ms to the longest pause in delivery.
stop_streams() {
	local name gaps=() summary=

	for name in "${load_streams[@]}"; do
		bench stop "$name" && read_round || return
		gaps+=($((gap_ns / 1000000)))
		summary+=" $name $messages/${gaps[-1]}"
	done
	note "messages/longest gap in ms:$summary"
	ranked "${gaps[@]}"
	longest_gap_ms=$most
}
