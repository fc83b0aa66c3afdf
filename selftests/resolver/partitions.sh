#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that names resolve to paths in a partition that both ends share, that the P_Key and service
# ID of a query or a provider are honoured, and that `ferry doctor` explains a missing partition.
# Set-up: four softib adapters under an OpenSM with a QoS policy. Only the SM's adapter is a full
# member of the default partition.
#
# kernels: stock

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/resolver.sh"

# The SM is on the last adapter, so that the first, where paths start, is a limited member.
cat >"$TMP/partitions" <<EOF
Default=0x7fff: ALL=limited, SELF=full;
blue=0x0001: $(softib_guid 0)=full, $(softib_guid 1)=full;
red=0x0002: $(softib_guid 0)=full, $(softib_guid 1)=full;
EOF
printf '%s\n' qos-ulps 'default : 0' 'any, service-id 0x1234 : 3' end-qos-ulps >"$TMP/qos"
must softib_load 4
must sm_start 3 -P "$TMP/partitions" -Q -Y "$TMP/qos"
must await_subnet 3
must load_module rdma_ferry

printf '%s\n' "friend $(softib_gid 1)" "stranger $(softib_gid 2)" \
	'[pkey = 8002]' "section $(softib_gid 1) 0x48 0x80" >"$TMP/hosts"
echo "redfriend $(softib_gid 1)" >"$TMP/red"
ferryd_configure '[[provider]]' 'type = "hosts"' 'file = "hosts"' \
	'[[provider]]' 'type = "hosts"' 'file = "red"' 'pkey = 0x8002' \
	'[[provider]]' 'type = "nodes"'
must ferryd_start

from_0_to_1="^$(softib_gid 1) dev softib0/1 "
check "the SA has no path in the default partition" not sa_path 0 1 --pkey 0x7fff
check "a name resolves with no source and no partition" \
	says "$from_0_to_1.* pkey 0x8001 .* verified" ferry resolve --verify friend
check "so does a node's description" says "$from_0_to_1.* pkey 0x8001 " ferry resolve softib1
check "ib_acme gets the same" says 'pkey: 0x8001' ib_acme -f n -d friend
check "a P_Key is honoured" says ' pkey 0x8002 .* verified' ferry resolve --verify --pkey 0x8002 friend
check "a service ID is honoured" \
	says ' sl 3 .* verified' ferry resolve --verify --service-id 0x1234 friend
check "and another gets its own SL" says ' sl 0 ' ferry resolve --service-id 0x1235 friend
check "a provider's names are reached in its partition" says ' pkey 0x8002 ' ferry resolve redfriend
check "and are unknown in another" refuses 'does not know' ferry resolve --pkey 0x8001 redfriend
check "a hosts file's section gives the partition" says ' pkey 0x8002 ' ferry resolve section

check "the doctor finds that no partition is shared" \
	refuses 'no shared partition.*limited members' ferry doctor --dev softib0 stranger
check "and that no port is in a partition" \
	refuses 'no port here is in 0x8009' ferry doctor --pkey 0x8009 friend

echo "green=0x0003: $(softib_guid 0)=full, $(softib_guid 2)=full;" >>"$TMP/partitions"
sm_sweep 3
check "a new partition is followed" await says ' pkey 0x8003 ' ferry resolve --dev softib0 stranger

must await softib_has_pkey 2 0x8003
dump_routes 5 >"$TMP/routes"
ferryd_configure '[[provider]]' 'type = "routes"' 'file = "routes"' 'device = "softib0"'
must ferryd_reload
check "a limited member's dump is not preloaded unasked" ferryd_logged 'give the provider a pkey'
echo 'pkey = 0x8002' >>"$ferryd_config"
must ferry path flush
touch "$TMP/routes"
must ferryd_reload
check "a dump is preloaded into its provider's partition" \
	asks_sa 0 says ' pkey 0x8002 sl 5 ' ferry resolve --pkey 0x8002 "$(softib_gid 1)"
