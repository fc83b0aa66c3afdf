#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that unmodified users of ib_sa, such as IPoIB and rdma_cm, are served from the cache and
# are never worse off than without Ferry. A query that Ferry cannot answer in time is handed back to
# ib_sa. A wrong cached path is replaced before a ULP gets it. No query fails while Ferry loads or
# unloads.
# Set-up: four softib adapters under OpenSM, later with IPoIB. A preloaded path has pkt_life=0x0,
# the first OpenSM's paths have 0x92, and those of the restarted OpenSM have 0x91.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

served_from_the_cache() {
	query 1 2 && sm_pause_scoped 0 && asks_sa 0 query_finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa &&
		path_counter_is stock_answered -ge 1
}

# On a slow guest, some queries are handed back to ib_sa, which then asks the SA itself. Those
# requests are not Ferry's, and are subtracted. Each confirmation that comes too late costs Ferry
# one more.
mixed_users_share_a_request() {
	local requests back late own

	set_scoped path_recheck_ms 600000 && requests=$(path_counter sa_requests) &&
		back=$(path_counter stock_handed_back) && late=$(path_counter path_unconfirmed) &&
		sa_reset &&
		asker start dev=softib1 "to=${gids[2]}" via=mix count=999 &&
		asker_says "999 found" finish &&
		late=$(($(path_counter path_unconfirmed) - late)) &&
		path_counter_is sa_requests -le $((requests + 2 + late)) &&
		own=$(($(sa_count '*') - $(path_counter stock_handed_back) + back)) &&
		test "$own" -ge 1 && test "$own" -le $((1 + late))
}

burst_succeeds() {
	asker start dev=softib1 "to=${gids[2]}" via=ib_sa count=1000 service=1 service_step=1 \
		timeout=300000 context=softirq && asker_says "1000 found" finish
}

# If the responder said nothing, ib_sa would wait two seconds before it asked the SA.
slow_sa_is_handed_back() {
	local back

	back=$(path_counter stock_handed_back) && path_replies hold 1 &&
		asker start dev=softib1 "to=${gids[2]}" via=ib_sa &&
		await path_counter_is stock_handed_back -eq $((back + 1)) &&
		await softib_is 1 faults/replies/held -eq 2 && path_replies hold 0 &&
		asker_says "1 found" finish && await cached 1 2
}

failures_are_the_sas() {
	asker_says -EINVAL ask dev=softib1 "to=$absent_gid" via=ib_sa &&
		query_fails EINVAL 1 2 via=ib_sa pkey=0x8123
}

# ferry_stock queries ib_sa continuously. Writing "stop" fails if any of its queries has failed.
survives_loading_and_unloading() {
	local round

	ferry_down && load_module ferry_stock && echo "softib1 ${gids[2]}" >/sys/kernel/debug/ferry_stock/run ||
		return
	for round in 1 2; do
		modprobe rdma_ferry && await path_counter_is stock_answered -gt 20 && rmmod rdma_ferry ||
			! echo "in round $round" || return
	done
	echo stop >/sys/kernel/debug/ferry_stock/run && remove_module ferry_stock
}

restart_ipoib() {
	ip -n ib1 -batch - <<<$'link set ib1 down\nlink set ib1 up' && await ipoib_has_carrier 1
}

ipoib_needs_no_request() {
	set_scoped path_recheck_ms 600000 && asker warm && sa_reset && await ipoib_reaches 1 2 &&
		restart_ipoib && await ipoib_reaches 1 2 && prints 0 sa_count
}

rdma_cm_needs_no_request() {
	local expected asker_netns=ib1

	set_scoped path_recheck_ms 600000 && asker warm && sa_reset && asker ask to=192.0.2.3 &&
		has_fields "$said" dev=softib1 "dgid=${gids[2]}" &&
		expected=${said% | *} && asker ask to=192.0.2.3 via=rdma_cm &&
		equal "${said% | *}" "$expected" && prints 0 sa_count
}

# IPoIB asks for a path again only when it is restarted. One restart is enough without Ferry, so it
# has to be enough with Ferry.
ipoib_recovers_from_a_new_lid() {
	set_scoped path_recheck_ms 600000 && restart_ipoib && await ipoib_reaches 1 2 &&
		sm_move_lid 0 2 77 && cached 1 2 && not has_fields "$said" dlid=77 && restart_ipoib &&
		await ipoib_reaches 1 2 && query_finds dlid=77 1 2 via=lookup
}

# renumber CA LID: restarts OpenSM so that the adapter gets that LID. Unlike sm_move_lid, this is an
# ordinary restart that every port notices. The new subnet timeout shows in every path's pkt_life.
renumber() {
	local ca lid

	sm_stop 0
	for ca in 0 1 2 3; do
		lid=$(softib_lid $ca)
		[ $ca != "$1" ] || lid=$2
		printf '%s 0x%04x 0x%04x\n\n' "$(softib_guid $ca)" "$lid" "$lid"
	done >"$softib_run/sm0/guid2lid"
	sm_start 0 subnet_timeout=17 && await_subnet 0 && await softib_has_lid "$1" "$2"
}

# The new SA answers adapter 1 slowly, and adapter 3 not yet at all. It drops requests during its
# first sweep, so they need a short timeout. The three functions below check the state that this
# leaves.
ipoib_follows_a_slow_sa() {
	admin set sa_timeout_ms 1000 && asker warm && await ipoib_reaches 1 2 &&
		path_replies delay_ms 600 && sa_fault 3 replies hold 1 && renumber 2 22 &&
		await ipoib_reaches 1 2
}

slow_sa_is_waited_for() { query_finds pkt_life=0x91 1 0 via=ib_sa; }

unheard_sa_is_waited_for() {
	query_finds pkt_life=0x92 3 0 via=rec_get service=1 &&
		query_fails ETIMEDOUT 3 0 via=rec_get timeout=500 &&
		sa_fault 3 replies hold 0 && query_finds pkt_life=0x91 3 0 via=rec_get
}

doubted_path_outlasts_the_new_sa() {
	sm_pause_scoped 0 && query_finds pkt_life=0x92 3 1 via=rec_get &&
		query_fails ETIMEDOUT 3 2 via=rec_get timeout=1000
}

# wrong_lid_is_replaced VIA LID
wrong_lid_is_replaced() {
	prints 1 preload "${gids[2]}" "$2" 1 0 && query_finds "dlid=$2" 1 2 via=lookup &&
		query_finds "dlid=$(softib_lid 2)" 1 2 "via=$1" &&
		await query_finds "dlid=$(softib_lid 2)" 1 2 via=lookup
}

# The destination drops all packets and cannot confirm the path, but the SA still gives that path.
silent_destination_is_left_to_the_sa() {
	query 1 2 && softib_set 2 blackhole 1 &&
		asks_sa 1 query_finds "dlid=$(softib_lid 2)" 1 2 via=rec_get &&
		path_replies hold 1 && asker start dev=softib1 "to=${gids[2]}" via=rec_get &&
		softib_set 2 blackhole 0 && await softib_is 1 faults/replies/held -eq 1 &&
		path_replies hold 0 && asker_says "1 found" finish && await asks_sa 0 query 1 2 via=rec_get
}

path_outlasts_a_brief_silence() {
	query 1 2 && sm_pause_scoped 0 && softib_set 2 blackhole 1 &&
		query_fails ETIMEDOUT 1 2 via=ib_sa timeout=100 &&
		softib_set 2 blackhole 0 && query_finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa
}

expired_path_waits_for_a_paused_sa() {
	set_scoped path_ttl_ms 100 && query 1 2 && pause .1 && sm_pause_scoped 0 &&
		query_finds "dlid=$(softib_lid 2)" 1 2 via=rec_get &&
		query_finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa
}

# Each path is old enough to be rechecked, and is asked for more than once.
job_starts_for_nothing() {
	local ca

	set_scoped path_recheck_ms 3000 && asker warm dev=softib1 && pause 3 && sa_reset || return
	for ca in 0 1 2 3; do
		query 1 $ca via=ib_sa service=1 &&
			asker start dev=softib1 "to=${gids[ca]}" via=ib_sa count=8 service=2 service_step=1 &&
			asker_says "8 found" finish || return
	done
	prints 0 sa_count
}

# had_before [KEY=VALUE...]: a ULP has already been given a path that works, but whose packet
# lifetime differs from the SA's.
had_before() {
	set_scoped path_recheck_ms 100 && set_scoped path_refresh_per_minute 600 &&
		prints 1 preload "${gids[2]}" "$(softib_lid 2)" 1 0 &&
		asks_sa 0 query_finds pkt_life=0x0 1 2 via=ib_sa "$@" && pause .1
}

kept_path_is_checked_first() {
	had_before && path_replies delay_ms 400 && query_finds pkt_life=0x92 1 2 via=ib_sa
}

kept_path_does_without_its_check() {
	had_before && path_replies hold 1 && query_finds pkt_life=0x0 1 2 via=rec_get timeout=1100
}

# A restarted IPoIB asks for all its peers at once. If rechecks counted against
# path_refresh_per_minute, the first would use it up.
kept_paths_need_no_budget() {
	local ca

	set_scoped path_recheck_ms 100 && set_scoped path_refresh_per_minute 1 || return
	for ca in 0 2 3; do
		prints 1 preload "${gids[ca]}" "$(softib_lid $ca)" 1 0 &&
			query_finds pkt_life=0x0 1 $ca via=rec_get || return
	done
	pause .1
	for ca in 0 2 3; do query_finds pkt_life=0x92 1 $ca via=rec_get || return; done
}

connections_path_is_checked_later() {
	had_before service=1 && path_replies hold 1 &&
		query_finds pkt_life=0x0 1 2 via=ib_sa service=1 &&
		path_replies hold 0 && await query_finds pkt_life=0x92 1 2 via=lookup
}

# There are more wrong paths than a port may have confirmations in flight.
many_wrong_paths_end() {
	prints 100 preload "$absent_gid" 99 100 0 &&
		asker start dev=softib1 "to=$absent_gid" gid_step=1 via=rec_get count=100 &&
		asker_says "100 -EINVAL" finish
}

device_goes_while_confirming() {
	query 3 0 && sa_fault 3 replies hold 1 && softib_set 0 blackhole 1 &&
		asker start dev=softib3 "to=${gids[0]}" via=rec_get count=5 && softib_present 3 0 &&
		asker_says "5 -ENODEV" finish
}

checks_are_rate_limited() {
	local refreshed

	set_scoped path_recheck_ms 600000 && refreshed=$(path_counter path_refreshed) && query 1 2 &&
		asker start dev=softib1 "to=${gids[2]}" via=ib_sa count=100 &&
		asker_says "100 found" finish &&
		path_counter_is path_refreshed -eq "$refreshed"
}

# The RDMA core asks user space to resolve an address only if it is behind a gateway on IPoIB.
resolver_gives_a_routed_address() {
	local asker_netns=ib1

	echo "198.51.100.7 ${gids[0]}" >"$TMP/hosts"
	ferryd --hosts "$TMP/hosts" 2>/dev/null &
	defer stop_process $!
	ip -n ib1 route add 198.51.100.0/24 via 192.0.2.3 && await ferry resolve 198.51.100.7 &&
		asker ask to=198.51.100.7 via=rdma_cm timeout=$((2000 * FERRY_SLOWDOWN)) &&
		has_fields "$said" "dgid=${gids[0]}"
}

without_responder() { ferry_up responder=0 && query 1 2 && asks_sa 1 query 1 2 via=ib_sa; }

must softib_up 4
must ferry_up

path_scenario "ib_sa is answered while the SA is paused" served_from_the_cache
path_scenario "a mix of users causes one request of Ferry's" mixed_users_share_a_request
path_scenario "a burst of 1,000 succeeds" burst_succeeds
path_scenario "a slow SA's query is handed back, and Ferry's own fills the cache" \
	slow_sa_is_handed_back
path_scenario "what fails, fails as without Ferry" failures_are_the_sas
path_scenario "checks of repeated queries are rate-limited" checks_are_rate_limited
path_scenario "a job's start costs the SA nothing" job_starts_for_nothing
path_scenario "a path to a LID that nobody has is replaced at the first try" \
	wrong_lid_is_replaced ib_sa 99
path_scenario "and one to another port's LID" wrong_lid_is_replaced rec_get "$(softib_lid 3)"
path_scenario "many wrong paths at once all end" many_wrong_paths_end
path_scenario "a destination that does not answer is left to the SA, until it does" \
	silent_destination_is_left_to_the_sa
path_scenario "while the SA is paused, its path is held back but not lost" \
	path_outlasts_a_brief_silence
path_scenario "and expired paths are served" expired_path_waits_for_a_paused_sa
path_scenario "a ULP that keeps its path and asks again gets the SA's" kept_path_is_checked_first
path_scenario "or the cached one, if the SA takes too long" kept_path_does_without_its_check
path_scenario "however many paths it asks for" kept_paths_need_no_budget
path_scenario "a connection does not wait for the check" connections_path_is_checked_later
must ipoib_up 1
must ipoib_up 2
must hold_netns ib1
path_scenario "IPoIB starts and restarts with no request for a path" ipoib_needs_no_request
path_scenario "rdma_cm over IPoIB gets Ferry's record, with no request" rdma_cm_needs_no_request
path_scenario "the resolver answers the RDMA core's question about an address" \
	resolver_gives_a_routed_address
path_scenario "only the peer's LID changes, with no notice, and one restart heals IPoIB" \
	ipoib_recovers_from_a_new_lid
path_scenario "OpenSM restarts with a slow SA, and IPoIB follows its peer" ipoib_follows_a_slow_sa
check "a path from before is not served, though it works" slow_sa_is_waited_for
check "until the new SA first answers, only a connection gets it" unheard_sa_is_waited_for
check "if that SA then pauses, those that still work are served" scoped doubted_path_outlasts_the_new_sa
path_scenario "a device goes while its path is being confirmed" device_goes_while_confirming
path_scenario "no query fails while Ferry loads and unloads" survives_loading_and_unloading
check "with responder=0, ib_sa asks the SA" without_responder
