#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures how the time to preload a dump grows from 40,000 paths to 400,000, and ferryd's memory
# for each host in a hosts file.
# Set-up: ten softib adapters under OpenSM, and generated files.
#
# figures: preload_cost_400k_vs_40k resolver_bytes_per_host
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"
. "$SELFTESTS/lib/bench.sh"

# A subnet has fewer than 49,152 LIDs, so 400,000 paths take ten local ports.
ports=10
times=()
must softib_up "$ports"

# write_dump PATHS: writes a dump of that many paths, with an equal share from each local port.
write_dump() {
	local ca

	for ((ca = 0; ca < ports; ca++)); do echo "$(softib_guid "$ca") $(softib_lid "$ca")"; done |
		awk -v others=$(($1 / ports)) '{
			printf "Channel Adapter %s, base LID %d, \"local\", port 1\n", $1, $2
			for (i = 0; i < others; i++) printf "0x%04X : 0  : 4   : 3\n", 1024 + i
		} END {
			for (i = 0; i < others; i++)
				printf "Channel Adapter 0x0002c903%08x, base LID %d, \"node%d\", port 1\n",
					i, 1024 + i, i
		}' >"$TMP/routes.$1"
}

# time_preload PATHS: adds the microseconds from ferryd's start to its "ready" to times[PATHS].
time_preload() {
	local began line log

	load_module rdma_ferry || return
	began=${EPOCHREALTIME/./}
	exec {log}< <(exec ferryd --config "$ferryd_config" --routes "$TMP/routes.$1" 2>&1)
	defer stop_process $!
	while read -r -u "$log" line && [ "$line" != 'ferryd: ready' ]; do :; done
	times[$1]+=" $((${EPOCHREALTIME/./} - began))"
	exec {log}<&-
	prints "$1" counter path_entries
}

ferryd_configure '[[provider]]' 'type = "dns"'
write_dump 40000
write_dump 400000
for _ in 1 2 3; do
	must scoped time_preload 40000
	must scoped time_preload 400000
done
# shellcheck disable=SC2086 # Lists.
ranked ${times[40000]} && small=$median && ranked ${times[400000]} && large=$median
figure preload_40k_ms $((small / 1000))
figure preload_400k_ms $((large / 1000))
figure preload_cost_400k_vs_40k "$(ratio "$large" "$small")"

hosts=400000
awk -v hosts=$((hosts - 1)) 'BEGIN {
	for (i = 0; i < hosts; i++)
		printf "node%06d.cluster.example fe80::2:c903:%x:%x\n", i, i / 65536, i % 65536
}' >"$TMP/hosts"
echo "last.cluster.example $(softib_gid 1)" >>"$TMP/hosts"
must load_module rdma_ferry
AWAIT_SECONDS=300 must ferryd_start --hosts "$TMP/hosts"
must ferryd_logged "read $hosts hosts"
must resolves_to 1 last.cluster.example
resident() { awk '$1 == "VmRSS:" { print $2 * 1024 }' "/proc/$ferryd_pid/status"; }
figure resolver_bytes_per_host "$(ratio "$(resident)" "$hosts")"
for _ in 1 2 3; do AWAIT_SECONDS=300 must ferryd_reload; done
figure resolver_bytes_per_host_after_reloads "$(ratio "$(resident)" "$hosts")"
