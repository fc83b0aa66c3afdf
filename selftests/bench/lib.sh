# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2034
# What the benchmarks of the message service share. Source this after selftests/lib.sh.
# msg/bench.h describes a stream, and Documentation/performance.rst the method.

# shellcheck source=selftests/lib-net.sh
. "$SELFTESTS/lib-net.sh"
# shellcheck source=selftests/softib/lib.sh
. "$SELFTESTS/softib/lib.sh"

control=/sys/kernel/debug/ferry_bench/control
rounds=${FERRY_BENCH_ROUNDS:-15}
# The two ends of the streams that are opened next.
from='' to=''
# A file that counts the bytes that leave `from`, where they could take a short cut.
wire_counter=
# By stream: its window; its rounds' results; and once they are reported, their medians.
declare -A windows=() round_trips=() rates=() round_trip_p99=() round_trip=() rate=()
declare -A poll_modes=([ferry_interrupt]=1 [ferry_busy]=2)

# selected KEY...: whether FERRY_BENCH asks for one of these figures.
selected() {
	local key

	for key; do [[ ! $key =~ ${FERRY_BENCH:-} ]] || return 0; done
	return 1
}

# choose_sizes BYTES...: sets `sizes` to those, unless FERRY_BENCH_SIZES names others.
choose_sizes() { read -ra sizes <<<"${FERRY_BENCH_SIZES:-$*}"; }

# worst KEY THOUSANDTHS...: the least of them. With some sizes left out, it is no figure.
worst() {
	ranked "${@:2}"
	if [ -z "${FERRY_BENCH_SIZES:-}" ]; then
		figure "$1" "$(ratio "$least" 1000)"
	else
		note "$1, of these sizes only: $(ratio "$least" 1000)"
	fi
}

# ratio A B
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

counter() { ferry stats | awk -v name="$1" '$1 == name { print $2 }'; }

# cable N [NETNS1 NETNS2]: rxe from veth_aN, 10.2.N.1, to veth_bN, 10.2.N.2, with
# RoCE's largest MTU. RTRS and RDS need both ends in the initial namespace.
cable() {
	add_veth "${2:-}" "veth_a$1" "10.2.$1.1/24" "${3:-}" "veth_b$1" "10.2.$1.2/24" &&
		cable_end "${2:-}" "a$1" "10.2.$1.2" "$(link_mac "${3:-}" "veth_b$1")" &&
		cable_end "${3:-}" "b$1" "10.2.$1.1" "$(link_mac "${2:-}" "veth_a$1")"
}

# cable_end NETNS NAME PEER PEER-MAC: with ARP over veth, rdma_resolve_addr() can
# wait out its whole timeout.
cable_end() {
	ip ${1:+-n "$1"} -batch - <<<"link set veth_$2 mtu 4200
		neighbour add $3 lladdr $4 dev veth_$2 nud permanent" &&
		{ [ -n "$1" ] || echo 1 >"/proc/sys/net/ipv4/conf/veth_$2/accept_local"; } &&
		add_rdma "$1" rxe "rxe_$2" "veth_$2"
}

# carried N: prints the bytes that rxe has put on that cable, both ways.
carried() {
	local counters=/sys/class/infiniband/rxe_a$1/ports/1/hw_counters

	echo 0 >"$counters/lifespan"
	echo $(($(<"$counters/sent_bytes") + $(<"$counters/rcvd_bytes")))
}

on_rxe() {
	cable 0 && from=10.2.0.1 to=10.2.0.2 wire_counter=/sys/class/net/veth_a0/statistics/tx_bytes
}

on_softib() { softib_up 3 && from=$(softib_gid 1) to=$(softib_gid 2); }

# Two cables between two namespaces, so that no other pair of ports meets.
on_two_rxe_lanes() {
	local a b

	add_netns a && add_netns b && cable 0 a b && cable 1 a b &&
		exec {a}</run/netns/a {b}</run/netns/b || return
	defer eval "exec $a<&- $b<&-"
	from=10.2.0.1,10.2.1.1@$a to=10.2.0.2,10.2.1.2@$b
}

# load_peers COUNT: on softib, a hub at `from` and that many nodes at `to`, not yet connected.
load_peers() { load_module ferry_bench_peers "from=$from" "to=$to" "peers=$1"; }

# set_peers FILE COUNT: see msg/ferry_bench_peers.c.
set_peers() { echo "$2" >"/sys/kernel/debug/ferry_bench_peers/$1"; }

# load_rtrs [PARAMETER-OF-THE-SERVER...]
load_rtrs() { load_module rtrs_server "$@" && load_module ferry_bench_rtrs; }

# It stays, since removing it after any traffic trips a warning in rds_ib_recv_exit().
load_rds() { modprobe rds_rdma; }

bench() { echo "$*" >$control || ! kernel_log | tail -n 5 >&2; }

# open_stream NAME CONTENDER SIZE WINDOW [CPU]: until the scope ends. Every byte of a
# first round is checked.
open_stream() {
	local before after

	bench open "${@:1:4}" "$from" "$to" "${@:5}" || return
	defer bench close "$1"
	windows[$1]=$4 round_trips[$1]='' rates[$1]=''
	[ -z "$wire_counter" ] || read -r before <"$wire_counter"
	bench warm "$1" "$4" 50 && read_round || return
	[ -n "$wire_counter" ] || return 0
	read -r after <"$wire_counter"
	((after - before >= messages * $3)) || ! echo "$1 did not cross the cable" >&2
}

# open_streams SIZE WINDOW NAME...: each is a contender, or Ferry in another mode of polling.
open_streams() {
	local name contender

	for name in "${@:3}"; do
		contender=${poll_modes[$name]:+ferry}
		open_stream "$name" "${contender:-$name}" "$1" "$2" || return
	done
}

# Sets these from the round that ended last.
read_round() { read -r messages elapsed_ns gap_ns median_ns p99_ns <$control; }

# sample NAME MS [WINDOW]
sample() {
	local mode=${poll_modes[$1]:-} status=0

	[ -z "$mode" ] || ferry set poll_mode "$mode" || return
	bench run "$1" "${3:-${windows[$1]}}" "$2" || status=$?
	[ -z "$mode" ] || ferry set poll_mode 0 || return
	((status == 0)) && record "$1"
}

# record NAME: the round that ended last.
record() {
	read_round || return
	round_trips[$1]+=" $median_ns" round_trip_p99[$1]=$p99_ns
	# In thousandths of a message each second, so that large messages have digits too.
	rates[$1]+=" $((messages * 1000000000 / (elapsed_ns / 1000)))"
}

# take_turns MS NAME...: all the rounds, each begun by another stream.
take_turns() {
	local names=("${@:2}") round turn

	for ((round = 0; round < rounds; round++)); do
		for turn in "${!names[@]}"; do
			sample "${names[(round + turn) % ${#names[@]}]}" "$1" || return
		done
	done
}

# report_round_trips PREFIX NAME...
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

# report_rates PREFIX NAME...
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

# lanes_are_up COUNT BEFORE: that many lanes, of two ends each, have started since.
lanes_are_up() { (($(counter lanes_started) - $2 >= 2 * $1)); }

# open_two_lanes NAME CONTENDER SIZE WINDOW: the first stream of a session, and both its lanes.
open_two_lanes() {
	local before

	before=$(counter lanes_started) && open_stream "$@" && await lanes_are_up 2 "$before"
}

# start_load BULK-SIZE: small messages, requests and bulk data, each both ways and
# without end, on six channels of one session. `load` names them.
start_load() {
	local way name from=$from to=$to open=open_two_lanes

	load=()
	for way in out back; do
		$open "small_$way" ferry 64 256 &&
			open_stream "requests_$way" ferry_request 1024 16 &&
			open_stream "bulk_$way" ferry "$1" 2 || return
		load+=({small,requests,bulk}_"$way")
		name=$from from=$to to=$name open=open_stream
	done
	for name in "${load[@]}"; do bench start "$name" "${windows[$name]}" || return; done
}

# Waits until all of the load is confirmed, and sets `longest_gap_ms`.
stop_load() {
	local name gaps=() summary=

	for name in "${load[@]}"; do
		bench stop "$name" && read_round || return
		gaps+=($((gap_ns / 1000000)))
		summary+=" $name $messages/${gaps[-1]}"
	done
	note "messages/longest gap in ms:$summary"
	ranked "${gaps[@]}"
	longest_gap_ms=$most
}
