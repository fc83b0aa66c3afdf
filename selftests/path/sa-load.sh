#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that idle nodes put a bounded load on the SA. In an hour a port asks only for its
# subscriptions, for refreshes of the paths in use, and for absent peers within
# path_refresh_per_minute. A peer that appears is found even without notices.
# Set-up: six softib adapters, in a guest whose clock skips idle time so that the hour passes
# quickly.
#
# kernels: stock
# counted: on
# timeout: 5400

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/msg.sh"

# In both forms of the test, asking for every absent peer would exceed the budget.
absent=8 budget=1
[ -z "${FERRY_THOROUGH:-}" ] || absent=100 budget=12
watcher=1 client=2 server=3 bystander=4

# asked_at_most CA COUNT: the adapter has sent at most COUNT SA requests, and none for a table.
asked_at_most() {
	note "softib$1: $(sa_count "$1" requests) requests, $(sa_count "$1") of them for paths"
	holds "$(sa_count "$1" requests) <= $2 && $(sa_count "$1" path_tables) == 0"
}

nodes() {
	local name n

	for name in watcher client server; do
		define_node $name "$(softib_gid ${!name})" "softib${!name}" && node_up $name || return
	done
	a=client b=server channel c || return
	for ((n = 1; n <= absent; n++)); do ulp "watch w$n client=watcher to=fe80::7:0:0:$n" || return; done
	await softib_is $watcher sa_path_gets -ge $absent
}

# No notice announces the new port, so only the watch's periodic queries can find it.
absent_peer_is_found() {
	define_node late "$(softib_gid 5)" softib5 && softib_plug 5 1 && await softib_active 5 &&
		node_up late && ulp listen l client=late && AWAIT_SECONDS=1200 ulp_wait late joined=1
}

must softib_load 6
must softib_plug 5 0
must sm_start 0 --sweep 0
must await_subnet 0
must load_module ferry_check
must ferry set path_refresh_per_minute $budget
must nodes
must ulp "watch late client=watcher to=$(softib_gid 5)"
sa_reset
pause 3600

# Every port renews two subscriptions and ClassPortInfo, in the last eighth of each 15 minutes.
renewals=15
check "a port that has no peer only renews its subscriptions" asked_at_most $bystander $renewals
check "an idle channel adds the renewals of its path" asked_at_most $client $((renewals + 6))
check "and costs the other end no more" asked_at_most $server $((renewals + 6))
check "$absent absent peers cost the port's budget" \
	asked_at_most $watcher $((renewals + 61 * budget))
check "the channel is still open" end_is c disconnected=0
must ferry set sa_notices off
check "a peer that comes is found without notices" absent_peer_is_found
