#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the round trip, the throughput and the time to connect of Ferry's sockets, against
# rsockets and RDS, and the kernel's memory for an idle socket. Plain TCP is measured beside each.
# Set-up: one rxe cable between two namespaces. RDS works only in the initial namespace, and has an
# equal cable there.
#
# kernels: stock
# figures: sock_rtt_vs_best_peer sock_stream_vs_best_peer sock_connect_vs_rsockets sock_kib_idle
# timeout: 1200

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/sockets.sh"
. "$SELFTESTS/lib/bench.sh"

declare -A results=() medians=()
idle_sockets=10000

# cable_of CONTENDER: sets REPLY to the number of its cable.
cable_of() { if [ "$1" = rds ]; then REPLY=0; else REPLY=1; fi; }

# run_load CONTENDER LOAD MS: runs one round, and adds its result to `results`. A contender that
# uses RDMA has to have moved the round's bytes through its rxe device.
run_load() {
	local cable before output result bytes

	cable_of "$1" && cable=$REPLY && before=$(cable_bytes "$cable") &&
		output=$(socket_bench "$@" "10.2.$cable.1" "10.2.$cable.2") || return
	read -r result bytes <<<"$output"
	results[$1]+=" $result"
	[ "$1" = tcp ] || holds "$(cable_bytes "$cable") - $before >= $bytes"
}

# carried_by CONTENDER COMMAND...: runs the command, which must not get Ferry and TCP mixed up.
carried_by() {
	case $1 in
	ferry) over_ferry 1 "${@:2}" ;;
	tcp) over_tcp 1 "${@:2}" ;;
	*) "${@:2}" ;;
	esac
}

# compare LOAD MS UNIT DIVISOR CONTENDER...: lets the contenders take turns, reports each one's
# median in that unit, and sets `medians`.
compare() {
	local names=("${@:5}") round turn name

	results=()
	for ((round = 0; round < rounds; round++)); do
		for turn in "${!names[@]}"; do
			name=${names[(round + turn) % ${#names[@]}]}
			carried_by "$name" run_load "$name" "$1" "$2" ||
				! note "$name has failed" || return
		done
	done
	for name in "${names[@]}"; do
		# shellcheck disable=SC2086 # A list.
		ranked ${results[$name]}
		medians[$name]=$median
		note "$name: rounds from $(ratio "$least" "$4") to $(ratio "$most" "$4") $3"
		figure "sock.$1.$name.$3" "$(ratio "$median" "$4")"
	done
}

round_trips() {
	compare rtt 200 median_us 1000 ferry tcp rsockets rds || return
	ranked "${medians[rsockets]}" "${medians[rds]}"
	figure sock_rtt_vs_best_peer "$(ratio "${medians[ferry]}" "$least")"
}

streams() {
	compare stream 400 mib_per_second $((1 << 20)) ferry tcp rsockets rds || return
	ranked "${medians[rsockets]}" "${medians[rds]}"
	figure sock_stream_vs_best_peer "$(ratio "${medians[ferry]}" "$most")"
}

connects() {
	compare connect 200 median_us 1000 ferry tcp rsockets || return
	figure sock_connect_vs_rsockets "$(ratio "${medians[ferry]}" "${medians[rsockets]}")"
}

# kernel_kib: prints all memory that is neither free, nor a program's, nor a file's. Pages on the
# CPUs' own lists are free, but MemFree leaves them out.
kernel_kib() {
	awk '$1 == "MemTotal:" { kib += $2 }
		$1 ~ /^(MemFree|AnonPages|Cached|Buffers):$/ { kib -= $2 }
		$1 == "count:" { kib -= 4 * $2 }
		END { print kib }' /proc/meminfo /proc/zoneinfo
}

# Fails in the way that makes `await` give up at once if the process $1 has ended.
is_ready() { [ -s "$TMP/idle" ] || { ! process_ended "$1" || return 127; false; }; }

# hold_idle CONTENDER: opens idle connections, defers closing them, and sets kib_per_end.
hold_idle() {
	local before

	: >"$TMP/idle"
	before=$(kernel_kib)
	start_in_netns '' socket_bench "$1" idle $idle_sockets 10.2.1.1 10.2.1.2 >>"$TMP/idle"
	AWAIT_SECONDS=600 await is_ready $! &&
		kib_per_end=$(ratio $(($(kernel_kib) - before)) $((2 * idle_sockets)))
}

# TCP's sockets stay open meanwhile, since Ferry's would otherwise reuse the memory that they free.
idle_memory() {
	ulimit -n $((2 * idle_sockets + 100)) && over_tcp $idle_sockets hold_idle tcp &&
		figure sock.idle.tcp.kib "$kib_per_end" &&
		over_ferry $idle_sockets hold_idle ferry && figure sock_kib_idle "$kib_per_end"
}

must add_netns left
must add_netns right
must cable 1 left right
must load_socket_module
# This comes first, while the kernel's caches have few free objects that could hide an allocation.
! selected sock_kib_idle || must scoped idle_memory
if selected sock_{rtt,stream}_vs_best_peer; then
	must cable 0
	must load_rds
fi
must modprobe -a rdma_ucm ib_uverbs
! selected sock_rtt_vs_best_peer || must round_trips
! selected sock_stream_vs_best_peer || must streams
! selected sock_connect_vs_rsockets || must connects
