#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# What idle nodes ask of the SA in an hour, which passes quickly on a counted guest's clock.
# kernels: stock
# counted: on
# timeout: 5400

# shellcheck source=selftests/lib.sh
. "$(dirname "$0")/../lib.sh"
# shellcheck source=selftests/msg/lib.sh
. "$SELFTESTS/msg/lib.sh"

# Either way the absent peers would need more than the budget.
absent=8 budget=1
[ -z "${FERRY_THOROUGH:-}" ] || absent=100 budget=12
watcher=1 client=2 server=3 bystander=4

# asked_at_most CA MOST
asked_at_most() {
	note "softib$1: $(sa_count "$1" requests) requests, $(sa_count "$1") of them for paths"
	holds "$(sa_count "$1" requests) <= $2 && $(sa_count "$1" path_tables) == 0"
}

nodes() {
	local name n

	for name in watcher client server; do
		wire_end $name "$(softib_gid ${!name})" "softib${!name}" && node_up $name || return
	done
	a=client b=server channel c || return
	for ((n = 1; n <= absent; n++)); do ulp "watch w$n client=watcher to=fe80::7:0:0:$n" || return; done
	await softib_is $watcher sa_path_gets -ge $absent
}

# With no notice of a port that comes, only the budget finds it.
absent_peer_is_found() {
	wire_end late "$(softib_gid 5)" softib5 && softib_plug 5 1 && await softib_active 5 &&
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

# Two subscriptions and ClassPortInfo are renewed, in the last eighth of 15 minutes.
upkeep=15
check "a port that has no peer only renews its subscriptions" asked_at_most $bystander $upkeep
check "an idle channel adds the renewals of its path" asked_at_most $client $((upkeep + 6))
check "and costs the other end no more" asked_at_most $server $((upkeep + 6))
check "$absent absent peers cost the port's budget" asked_at_most $watcher $((upkeep + 61 * budget))
check "the channel is still open" end_is c disconnected=0
must ferry set sa_notices off
check "a peer that comes is found without notices" absent_peer_is_found
