#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Measures what a node asks of the SA when it has snapshots, how soon its kernel has a changed LID,
# and the SA's work for a collection.
# Set-up: a fat tree of 100 and of 1,000 hosts under OpenSM, with partitions and a QoS policy. The
# snapshots pass two tiers of nginx. Every setting of ferryd and of the caches has its default.
#
# figures: fabric_sa_requests_per_node fabric_change_ms fabric_collection
# timeout: 3600

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/fabric.sh"
. "$SELFTESTS/lib/bench.sh"

export AWAIT_SECONDS=1200
now_ms() { echo $((${EPOCHREALTIME/./} / 1000)); }
sm_cpu_ms() { awk '{ print ($14 + $15) * 10 }' "/proc/${sm_pid[0]}/stat"; }

collect() {
	local cpu

	must fabric_up fat-tree "$1" ftree "${with_policy[@]}"
	must make_keys
	must load_module rdma_ferry
	cpu=$(sm_cpu_ms)
	must collector_start primary 0 'routing = "ftree"' "$(policy_table)"
	must await collector_logged primary published
	figure "fabric_collection_sm_cpu_ms_$1" $(($(sm_cpu_ms) - cpu))
	figure "fabric_collection_requests_$1" "$(collector_counter primary collector_sa_requests)"
	figure "fabric_collection_records_$1" "$(collector_counter primary collector_sa_records)"
	note "$(grep published "$fabric/primary.run/log")"
}

# The node's adapter is away for long enough that the collector drops it, as in a reboot.
node_is_absent() {
	prints null ferryd --config "$ferryd_config" --look-up /dev/stdin \
		<<<"$(host_gid 5) $(softib_gid 1) pkey=0xffff"
}

boot_and_resolve() {
	ferryd_configure "$(provider_table "'http://127.0.0.1:8472/primary'")"
	must swept_after softib_present 1 0
	must await node_is_absent
	sa_reset
	must swept_after softib_present 1 1
	must await softib_active 1
	must ferryd_start
	must python3 -BS "$SELFTESTS/fabric/oracle.py" "$ferryd_config" 1000 --resolve-all
	figure fabric_sa_requests_per_node "$(sa_count 1)"
}

# From OpenSM's logging that its sweep is over, before which its SA answers nothing.
time_change() {
	local known

	must says dlid node_resolves 6
	must fabric_move_lid 6 "$1"
	until sm_is_master 0; do pause 0.2; done
	known=$(date -d "$(awk '/SUBNET UP/ { print $1, $2, $3 "." $4; exit }' "$softib_run/sm0/log")" +%s%3N)
	until [[ $(node_resolves 6) = *" dlid $1 "* ]]; do
		must holds "$(now_ms) - $known < 600000"
		pause 0.1
	done
	times+=($(($(now_ms) - known)))
	must await is_settled
}

# The collector has fetched every table again, so that a snapshot is newer than an event.
is_settled() {
	[ -n "${flushed:-}" ] || { ferry path flush "$(host_gid 7)" && flushed=1; } || return
	ferry path flush --dev softib1 && says 'source resolver' node_resolves 7 && flushed=''
}

scoped collect 100
collect 1000
must tiers_up
boot_and_resolve
times=()
for lid in 2001 2002 2003 2004 2005; do time_change $lid; done
ranked "${times[@]}"
note "the changes took ${times[*]} ms"
figure fabric_change_ms "$median"
figure fabric_change_ms_worst "$most"
