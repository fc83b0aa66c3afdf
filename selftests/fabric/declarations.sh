#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that a collector that has been told nothing, or something wrong, still gives nodes only the
# SA's answers; that it keeps to its rate; and that it names a wrong key.
# Set-up: a torus of 16 hosts under OpenSM with a QoS policy. One ferryd collects and serves.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/fabric.sh"

collect() {
	[ -z "$ferryd_pid" ] || ferryd_stop
	rm -rf "$fabric/primary" "$fabric/cache"
	ferryd_configure "$(provider_table "'$fabric/primary'" 'poll-ms = 200')" \
		"$(collector_table primary softib0 "$@")"
	# shellcheck disable=SC2119 # The daemon needs no more options.
	ferryd_start
}

# look_up SOURCE DEST [HINT...]: prints the snapshot's path between two passive hosts.
look_up() {
	ferryd --config "$ferryd_config" --look-up /dev/stdin \
		<<<"$(host_gid "$1") $(host_gid "$2") pkey=0xffff ${*:3}"
}

must fabric_up torus-2d 16 torus-2QoS "${with_policy[@]}"
must make_keys
must load_module rdma_ferry

must collect
check "with no declaration, each port gets its own table" await ferryd_logged '16 hosts in 16 classes'
check "which does not answer a query with a service ID" prints null look_up 5 6 service-id=1
check "but one without" says '"mtu":3' look_up 5 6
check "a port with one P_Key needs none in a query" says '"pkey":65535' \
	ferryd --config "$ferryd_config" --look-up /dev/stdin <<<"$(host_gid 6) $(host_gid 7)"
check "and the node gets the SA's answer to both" oracle --kernel-only

# Host 5 is in the policy's port group, and host 13 on the same switch is not.
must collect 'routing = "torus-2QoS"' "$(policy_table | grep -v port-groups)"
must await ferryd_logged published
check "a port group that is left out is found before anything is published" \
	ferryd_logged 'port-groups is wrong.*16 hosts in 16 classes'
check "ferry doctor reports it" says 'the collector of default: routing or port-groups' ferry doctor
check "and nodes get the SA's paths" oracle

must collect 'samples = 200' "$(policy_table | sed 's/"5-7"//')"
check "samples find a class that is left out" await ferryd_logged 'collector.qos. lacks a range'
check "such queries then go to the SA" await prints null look_up 6 7 qos-class=5

# A request counts as 16 records. A budget may be 5 seconds ahead, and then overdrawn by one step,
# of which the inventory is the largest.
keeps_its_rate() {
	local began=$SECONDS cost

	collect 'rate = 400' && await ferryd_logged published &&
		cost=$((16 * $(counter collector_sa_requests --daemon) + $(counter collector_sa_records --daemon))) &&
		holds "$cost <= 400 * ($SECONDS - $began + 1 + 3)" && holds "$cost > 400 * 4"
}
check "the collector keeps to its rate" keeps_its_rate

echo 0x1234 >"$fabric/sa-key"
must collect "sa-key-file = '$fabric/sa-key'"
check "a wrong SA key is named" await ferryd_logged 'cannot read the P_Keys.*check sa-key-file'
