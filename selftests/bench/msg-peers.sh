#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures how the time for peers to connect to one node grows from 1,000 peers to 10,000.
# Set-up: nodes on softib.
#
# kernels: stock
# figures: msg_connect_cost_10k_vs_1k
# memory: 6144
# timeout: 3600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/bench.sh"

rounds=${FERRY_BENCH_ROUNDS:-3}
many=${FERRY_BENCH_PEERS:-10000}
few=$((many / 10))
times=()

# connect COUNT: connects that many new nodes, and appends the microseconds to `times`.
connect() {
	local began

	load_peers "$1" || return
	began=${EPOCHREALTIME/./}
	set_peers callers "$1" || return
	times+=($((${EPOCHREALTIME/./} - began)))
	note "$1 peers connected in $((times[-1] / 1000)) ms"
}

must on_softib
must load_module rdma_ferry
must ferry set node_max_accepted "$many"
for ((round = 0; round < rounds; round++)); do must scoped connect $few; done
ranked "${times[@]}"
must scoped connect "$many"
figure "msg.connect.${few}_ms" $((median / 1000))
figure "msg.connect.${many}_ms" $((times[-1] / 1000))
((many != 10000)) || figure msg_connect_cost_10k_vs_1k "$(ratio "${times[-1]}" "$median")"
