#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that ferryd's access rules and rate limits decide which users may resolve or force an SA
# query, that an unprivileged user or the admin of a user namespace cannot bypass them through
# netlink, and that slow, flooding or numerous clients do not lock out others.
# Set-up: three softib adapters under OpenSM, and ferryd with a hosts file.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

# as_user UID[:GROUP,...] PROGRAM [ARGUMENT...]: runs the program as that user.
as_user() {
	local uid=${1%:*} groups=--clear-groups

	[[ $1 != *:* ]] || groups=--groups=${1#*:}
	setpriv --reuid "$uid" --regid "$uid" "$groups" "${@:2}"
}

must share_programs
must softib_up 3
must load_module rdma_ferry
gid1=$(softib_gid 1) gid2=$(softib_gid 2)

check "without ferryd a user cannot resolve" \
	asks_sa 0 refuses 'needs CAP_NET_ADMIN or ferryd' as_user 1000 ferry resolve "$gid1"
check "but sees the ports" says 'softib0/1 +infiniband +active' as_user 1000 ferry port list
check "and the counters" says path_hits as_user 1000 ferry stats
for command in 'path list' 'path flush' 'path warm' 'set path_ttl_ms 100'; do
	# shellcheck disable=SC2086 # It is several words.
	check "a user cannot run 'ferry $command'" \
		refuses 'CAP_NET_ADMIN|not permitted' as_user 1000 ferry $command
done
own_namespace=(unshare --user --map-root-user --net)
check "the admin of a user's own namespace cannot resolve" \
	asks_sa 0 refuses 'needs CAP_NET_ADMIN' as_user 1000 "${own_namespace[@]}" ferry resolve "$gid1"
check "nor attach a resolver" refuses 'no RDMA port' as_user 1000 "${own_namespace[@]}" \
	bash -c 'mkdir /tmp/own.$$ && trap "rm -r /tmp/own.$$" EXIT &&
		ferryd --socket-dir /tmp/own.$$ --config /dev/null'

has_own_namespace() { [ ! "/proc/$1/ns/net" -ef /proc/self/ns/net ]; }

# A kernel worker with every capability answers the netlink request, so Ferry has to check the
# sender's rights and not the worker's.
tenant_gets_only_its_own_paths() {
	local tenant enter

	"${own_namespace[@]}" sleep infinity &
	tenant=$!
	defer stop_process "$tenant"
	enter=(nsenter --target "$tenant" --user --net --preserve-credentials)
	await has_own_namespace "$tenant" && ip netns attach tenant "$tenant" || return
	defer ip netns delete tenant
	add_veth tenant veth_t 10.0.0.1/24 '' veth_h 10.0.0.2/24 && add_rdma tenant rxe rxe_t veth_t &&
		await says rxe_t "${enter[@]}" ferry resolve 10.0.0.2 &&
		asks_sa 0 refuses 'no RDMA port suits' "${enter[@]}" ferry resolve --dev softib0 "$gid1"
}
check "with a RoCE port, that admin gets its paths and none on InfiniBand" \
	scoped tenant_gets_only_its_own_paths

echo "alpha $gid1" >"$TMP/hosts"
hosts=('[[provider]]' 'type = "hosts"' 'file = "hosts"')
ferryd_configure "${hosts[@]}"
must ferryd_start
check "with no rules every user resolves" says "^$gid1 " as_user 1000 ferry resolve alpha
check "but cannot force a query" \
	asks_sa 0 refuses 'force an SA query' as_user 1000 ferry resolve --fresh alpha

ferryd_configure "${hosts[@]}" \
	'[[access]]' 'users = ["nobody"]' 'resolve = false' \
	'[[access]]' 'groups = [500]' 'query-sa = true' \
	'[[access]]' 'users = [1001, 1002]' 'rate = 0' 'burst = 4' \
	'[[access]]' 'users = [1003]' 'rate = 1' 'burst = 1'
must ferryd_reload
check "a supplementary group may force a query" \
	asks_sa 1 says 'source sa' as_user 1000:500 ferry resolve --fresh "$gid1"
check "through ib_acme too" says 'SA verification: success' as_user 1000:500 ib_acme -f n -d alpha -v
check "the first rule that names a user counts" \
	refuses 'not allow user 65534 to resolve' as_user 65534:500 ferry resolve alpha
check "a user whom no rule names is refused" \
	refuses 'not allow user 1000 to resolve' as_user 1000 ferry resolve alpha
acme_refuses() { matches "$(as_user "${@:2}" 2>&1)" "$1"; }
check "through ib_acme too" acme_refuses 'failed: .*not connected' 1000 ib_acme -f n -d alpha
check "ib_acme -v needs the right to force a query" \
	asks_sa 0 acme_refuses 'SA verification: failed' 1001 ib_acme -f n -d alpha -v
check "the refusals are counted" counter_is denied = 5 --daemon

questions=$(counter resolver_questions)
flood=$(as_user 1001 python3 -BS "$TMP/bin/acm.py" flood 160)
check "a flood is refused beyond the user's burst" matches "$flood" 'status 1 times 156'
check "and only the rest reaches the kernel" counter_is resolver_questions = $((questions + 4))
check "that user is told why" \
	asks_sa 0 refuses 'allows this user 0 uncached' as_user 1001 ferry resolve "$gid2"
check "and still gets what is cached" says "^$gid1 " as_user 1001 ferry resolve alpha
check "another user has an allowance of its own" says "^$gid2 " as_user 1002 ferry resolve "$gid2"
must refuses 'does not know' as_user 1003 ferry resolve first
check "an allowance fills again" await refuses 'does not know' as_user 1003 ferry resolve second

ferryd_configure 'total-rate = 0' "${hosts[@]}"
must ferryd_reload
check "all users together have a rate" refuses 'all users together' as_user 1004 ferry resolve third
check "root has none" resolves_to 1 alpha

must start_python "$TMP/idle.log" acm.py idle
check "slow, silent and deaf clients delay no other" says "dgid: $gid1" timeout 8 ib_acme -f n -d alpha
questions=$(counter questions --daemon)
python3 -BS "$scripts/acm.py" flood 480 >"$TMP/flood" 2>&1 &
flooder=$!
must await counter_is questions -gt "$questions" --daemon
check "a client is served during a flood" says "dgid: $gid1" ib_acme -f n -d alpha
must wait "$flooder"
check "and each of the flood's requests is answered" equal "$(<"$TMP/flood")" 'status 3 times 480'

# ferryd gets so few descriptors that 64 user IDs could take them all.
ferryd_stop
ferryd_wrapper=(prlimit --nofile=256)
ferryd_configure "${hosts[@]}"
must ferryd_start
must start_python "$TMP/crowd.log" acm.py crowd 64 unknown
check "many user IDs get only a share of the connections" \
	await ferryd_logged 'has its share of connections'
check "root connects beside them" says "dgid: $gid1" ib_acme -f n -d alpha
check "and so does another user" says "^$gid1 " as_user 1000 ferry resolve alpha
