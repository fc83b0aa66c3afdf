#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that on each topology the paths that nodes are given equal single queries to the SA, field
# by field, with partitions and a QoS policy. That holds again after each kind of change.
# Set-up: 16 hosts under OpenSM, and one ferryd that both collects and serves softib1.
# FERRY_THOROUGH=1 uses 1,000 hosts. FERRY_SHAPES names the topologies to run.
#
# kernels: stock
# timeout: 900

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/fabric.sh"

hosts=16
[ -z "${FERRY_THOROUGH:-}" ] || export AWAIT_SECONDS=${AWAIT_SECONDS:-3600} hosts=1000
declare -A engines=([fat-tree]=ftree [ring]=dfsssp [torus-2d]=torus-2QoS [torus-3d]=torus-2QoS)

# The paths equal the SA's, and are not what they were before.
# shellcheck disable=SC2119 # The oracle compares everything.
follows() {
	local before=$answers

	"$@" && answers=$(oracle) && not equal "$answers" "$before"
}

change_partition() {
	sed -i "/$(softib_guid 2 | sed 's/^0x0*//')/d" "$fabric/partitions" &&
		echo "Tenant=0x2 : $(host_guid 7)=full;" >>"$fabric/partitions" && sm_sweep 0
}

change_policy() { sed -i 's/packet-life: 12/packet-life: 13/' "$fabric/qos-policy" && sm_sweep 0; }

move_lid() { fabric_move_lid 6 2000 && await_subnet 0; }

fail_over() {
	sm_start 2 "${sm_options[@]}" subnet_timeout=17 && await sm_is_standby 2 && sm_stop 0 &&
		await_subnet 2
}

all_from_the_snapshot() { ferry path flush && node_asks_sa 0 oracle --kernel-only; }

# DFSSSP chooses the SL by the two LIDs, so only there does each port need its own table.
shares_where_sure() {
	[[ $(<"$ferryd_log") =~ published\ $hosts\ hosts\ in\ ([0-9]+)\ classes ]] &&
		holds "(${BASH_REMATCH[1]} == $hosts) == $([ "$1" = dfsssp ] && echo 1 || echo 0)"
}

on_topology() {
	local answers='' engine=${engines[$1]}

	must fabric_up "$1" $hosts "$engine" "${with_policy[@]}"
	must make_keys
	must load_module rdma_ferry
	ferryd_configure "$(provider_table "'$fabric/primary'" 'poll-ms = 200' 'max-age-s = 86400')" \
		"$(collector_table primary softib0 "routing = '$engine'")" "$(policy_table)"
	must ferryd_start
	must await ferryd_logged published
	check "$1: the collection has put no error in the SM's log" not grep 'ERR 1F' "$softib_run/sm0/log"
	check "$1, $engine: nodes get the SA's paths" follows true
	note "$1: $answers"
	check "$1: ports share a table only where that is sure" shares_where_sure "$engine"
	check "$1: a host joins" follows swept_after softib_change "link $(host_port $hosts) 1"
	check "$1: a host leaves" follows swept_after softib_change "link $(host_port 9) 0"
	check "$1: a link fails" follows swept_after softib_change "link $narrow_link 0"
	check "$1: a partition changes" follows swept_after change_partition
	check "$1: the QoS policy changes" follows swept_after change_policy
	check "$1: a host gets another LID" follows move_lid
	check "$1: the SM fails over" follows fail_over
	check "$1: after all that, the node asks the SA for nothing" await all_from_the_snapshot
	check "$1: samples have been checked" counter_is collector_samples -gt 0 --daemon
	check "$1: and none has shown a declaration to be wrong" not ferryd_logged 'its own table'
}

for shape in ${FERRY_SHAPES:-fat-tree ring torus-2d torus-3d}; do scoped on_topology "$shape"; done
