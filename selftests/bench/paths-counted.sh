#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures the instructions of a hit in the path cache, as a multiple of those of a lookup in a bare
# rhashtable.
# Set-up: 40,000 preloaded paths on softib, in a guest whose clock counts instructions.
#
# kernels: stock
# figures: insn_path_hit_vs_rhashtable
# counted: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

bench=/sys/kernel/debug/ferry_bench_paths
entries=40000
declare -A picoseconds=()

# count CONTENDER: a first run warms the entries, and a second is timed. A nanosecond is one
# instruction.
count() {
	echo "$1 $entries 400000" >$bench/run && echo "$1 $entries 300000" >$bench/run &&
		picoseconds[$1]=$(<$bench/picoseconds) &&
		figure "path.insn.$1" $((picoseconds[$1] / 1000))
}

must softib_up 3
must sm_move_lid 0 2 9
must load_module rdma_ferry
must load_module ferry_bench_paths
must prints $entries path_preload softib1 "$(softib_gid 1)" "$(softib_lid 1)" fe80::1:0:0 9 $entries 0
must count table
must count ferry
figure insn_path_hit_vs_rhashtable "$(ratio "${picoseconds[ferry]}" "${picoseconds[table]}")"
