#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that under `ferry run` stock saquery works for a user who cannot open umad, cached, merged
# and under ferryd's access rules, and that rdma_getaddrinfo() resolves the fabric's names.
# Set-up: four softib adapters under OpenSM with a QoS policy. The default P_Key is not at index 0.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

as_user() { setpriv --reuid "$1" --regid "$1" --clear-groups "${@:2}"; }
proxied() { as_user "$1" ferry run saquery -C softib1 "${@:2}"; }
name_path() { as_user 1000 ferry run ferry_name_path "$@"; }
describe() { echo -n "$2" >"/sys/class/infiniband/softib$1/node_desc"; }

printf '%s\n' 'Default=0x7fff, ipoib : ALL=full;' \
	"Storage=0x2, indx0, sl=3 : $(softib_guid 1)=full, $(softib_guid 2)=full;" >"$TMP/partitions"
printf '%s\n' qos-ulps 'default : 0' 'any, service-id 0x1060016 : 5' end-qos-ulps >"$TMP/policy"
must share_programs
must cp "$(dirname "$(PATH=${PATH#*:} command -v ferry)")"/{libferry-preload.so,ferry_name_path} "$TMP/bin/"
must softib_load 4
for ca in 0 1 2 3; do must describe $ca "node$ca mlx5_0"; done
must sm_start 0 -P "$TMP/partitions" -Q -Y "$TMP/policy"
must await_subnet 0
must prints 0x8002 softib_port 1 pkeys/0
must load_module rdma_ferry
ferryd_configure '[[provider]]' 'type = "nodes"' 'device = "softib1"' '[[provider]]' 'type = "dns"' \
	'[[access]]' 'users = [1001]' 'query-sa = true' '[[access]]' 'users = [1002]' 'resolve = false' \
	'[[access]]' 'users = [1003]' 'rate = 1' 'burst = 1' '[[access]]'
must ferryd_start

check "a name resolves although the default P_Key is not at index 0" resolves_to 2 node2
must refuses 'does not know' ferry resolve fresh
must describe 3 'fresh mlx5_0'
check "a name that the SA has just learnt resolves, long before the table is due" \
	await resolves_to 3 fresh

# same_as_direct USER ARGUMENT...: softib2 would send from the wrong partition, so root uses softib3.
same_as_direct() { prints "$(saquery -C softib3 -t 5000 "${@:2}")" proxied "$@"; }
ends="$(softib_gid 1)-$(softib_gid 2)"
check "the user cannot open umad" fails_saying 'umad_open_port' as_user 1000 saquery -C softib1
check "but saquery lists the nodes under ferry run" same_as_direct 1000
check "and gives a path" same_as_direct 1000 -p --sgid-to-dgid "$ends"
check "and finds its own port" says 'node2 mlx5_0' as_user 1000 ferry run saquery
check "other records need query-sa" fails_saying 'Permission denied' proxied 1000 LinkRecord
for record in LinkRecord PortInfoRecord MCMemberRecord LFTRecord; do
	check "with query-sa: $record" same_as_direct 1001 $record
done
check "only then is a key passed on" same_as_direct 1001 --smkey 1 PKeyTableRecord
check "and not otherwise" fails_saying 'Permission denied' proxied 1000 --smkey 1 NodeRecord
check "a user who may not resolve gets nothing" fails_saying umad_open_port proxied 1002
check "the paths between all ports are refused" fails_saying 'too long' proxied 1001 -p
check "so are a Set and a Delete" prints '1 1' as_user 1001 ferry run python3 -BS - <"$SELFTESTS/fabric/write.py"

floods() { for lid in 1 2 3 4 5 6 7 8; do proxied 1003 NodeRecord $lid >/dev/null || return; done; }
check "a user's rate applies" fails_saying 'quota' floods

# Three users ask while the SA's reply is held back, and a fourth time is at once after the reply.
merges() {
	local queries requests pids=()

	queries=$(counter proxy_queries --daemon) requests=$(counter proxy_sa_requests --daemon)
	sa_fault 1 replies attribute 0x35 && sa_fault 1 replies hold 1 && defer sa_faults_clear || return
	for user in 1000 1001 1004; do
		proxied $user -p --sgid-to-dgid "$(softib_gid 1)-$(softib_gid 3)" >"$TMP/merged.$user" &
		pids+=($!)
	done
	await counter_is proxy_queries -eq $((queries + 3)) --daemon && sa_faults_clear &&
		wait "${pids[@]}" && counter_is proxy_sa_requests -eq $((requests + 1)) --daemon &&
		equal "$(grep -l "$(softib_gid 3)" "$TMP"/merged.* | wc -l)" 3
}
check "equal queries share one request" asks_sa 1 scoped merges
is_cached() { proxied 1000 -c >/dev/null && sa_reset && proxied 1000 -c && prints 0 sa_count 1 class_port_info_requests; }
check "a reply is cached" await is_cached

# The kernel leaves a read of umad asleep when the device goes.
outlives_the_device() {
	local pid

	sa_reset && sa_fault 1 replies attribute 0x20 && sa_fault 1 replies hold 1 || return
	proxied 1001 LinkRecord 1 2>"$TMP/removed" &
	pid=$!
	await counter_is proxy_sa_requests -gt "$1" --daemon && softib_present 1 0 && not wait $pid &&
		sa_faults_clear && softib_present 1 1 && await_subnet 0 && await same_as_direct 1001 LinkRecord
}
check "a query fails when its adapter is removed, and holds up no later one" \
	outlives_the_device "$(counter proxy_sa_requests --daemon)"

path_to() { says "^$(softib_gid "$1") from $(softib_gid 1) dlid $(softib_lid "$1") .*$2" name_path "${@:3}"; }
check "a name has a path, though there is no IPoIB" path_to 2 'sl 0' node2 '' ffff
check "the service ID is a hint" path_to 2 'sl 5 .* service-id 0x1060016' node2 22 ffff
check "and so is the P_Key" path_to 2 'pkey 0x8002' node2 7471 8002
check "a name with no path in that partition says so" refuses 'No route to host' name_path node0 7471 8002

# librdmacm's own function fails unless there is a device with verbs for programs.
must load_module rdma_ucm
must add_veth '' veth_a 10.0.0.1/24 '' veth_b 10.0.1.1/24
must add_rdma '' rxe rxe_a veth_a
check "without ferry run, librdmacm does not know a fabric name" \
	refuses '[Nn]ame' as_user 1000 ferry_name_path node2
check "with it, the name still has its path" path_to 2 'sl 0' node2 '' ffff
check "another name goes on to the system's resolver" says 'has an IP address' name_path localhost
check "also from a library that a program has opened" \
	prints "node2 dgid $(softib_gid 2) dlid $(softib_lid 2)" \
	ferry run python3 -BS -c "$(sed 's/ctypes.CDLL("librdmacm.so.1", use_errno=True)/(ctypes.CDLL("librdmacm.so.1"), ctypes.CDLL(None))[1]/' "$scripts/getaddrinfo.py")" node2
echo '10.0.0.2 node2' >"$TMP/hosts"
must mount --bind "$TMP/hosts" /etc/hosts
defer umount /etc/hosts
check "a name keeps an IP address that an RDMA port reaches" says 'has an IP address' name_path node2
ferryd_stop
check "without ferryd, librdmacm works as before" says 'has an IP address' name_path node2
