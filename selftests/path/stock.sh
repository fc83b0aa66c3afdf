#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Unmodified users of ib_sa are served from the cache, and never left worse off.
# kernels: debug

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

served_from_the_cache() {
	path 1 2 && paused 0 && costs 0 finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa &&
		counter_is stock_answered -ge 1
}

# However slow the guest is, a request that is handed back is no second miss. But a confirmation that
# comes too late costs one more request.
mixed_users_share_a_request() {
	local requests back late own

	setting path_recheck_ms 600000 && requests=$(counter sa_requests) &&
		back=$(counter stock_handed_back) && late=$(counter path_unconfirmed) && sa_reset &&
		tell start dev=softib1 "to=${gids[2]}" via=mix count=999 && says "999 found" finish &&
		late=$(($(counter path_unconfirmed) - late)) &&
		counter_is sa_requests -le $((requests + 2 + late)) &&
		own=$(($(sa_count '*') - $(counter stock_handed_back) + back)) &&
		test "$own" -ge 1 && test "$own" -le $((1 + late))
}

burst_succeeds() {
	tell start dev=softib1 "to=${gids[2]}" via=ib_sa count=1000 service=1 service_step=1 \
		timeout=300000 context=softirq && says "1000 found" finish
}

# ib_sa would wait two seconds for a responder that says nothing.
slow_sa_is_handed_back() {
	local back

	back=$(counter stock_handed_back) && path_replies hold 1 &&
		tell start dev=softib1 "to=${gids[2]}" via=ib_sa &&
		await counter_is stock_handed_back -eq $((back + 1)) &&
		await softib_is 1 faults/replies/held -eq 2 && path_replies hold 0 &&
		says "1 found" finish && await cached 1 2
}

failures_are_the_sas() {
	says -EINVAL ask dev=softib1 "to=$nobody" via=ib_sa && fails EINVAL 1 2 via=ib_sa pkey=0x8123
}

# ferry_stock keeps asking ib_sa, and fails the "stop" if a query has failed.
survives_loading_and_unloading() {
	local round

	ferry_down && load_module ferry_stock && echo "softib1 ${gids[2]}" >/sys/kernel/debug/ferry_stock/run ||
		return
	for round in 1 2; do
		modprobe rdma_ferry && await counter_is stock_answered -gt 20 && rmmod rdma_ferry ||
			! echo "in round $round" || return
	done
	echo stop >/sys/kernel/debug/ferry_stock/run && remove_module ferry_stock
}

restart_ipoib() {
	ip -n ib1 -batch - <<<$'link set ib1 down\nlink set ib1 up' && await ipoib_has_carrier 1
}

ipoib_needs_no_request() {
	setting path_recheck_ms 600000 && tell warm && sa_reset && await ipoib_reaches 1 2 &&
		restart_ipoib && await ipoib_reaches 1 2 && prints 0 sa_count
}

rdma_cm_needs_no_request() {
	local expected netns=ib1

	setting path_recheck_ms 600000 && tell warm && sa_reset && tell ask to=192.0.2.3 &&
		has "$said" dev=softib1 "dgid=${gids[2]}" &&
		expected=${said% | *} && tell ask to=192.0.2.3 via=rdma_cm &&
		equal "${said% | *}" "$expected" && prints 0 sa_count
}

# IPoIB asks again only when it is restarted, and without Ferry once is enough.
ipoib_recovers_from_a_new_lid() {
	setting path_recheck_ms 600000 && restart_ipoib && await ipoib_reaches 1 2 &&
		sm_move_lid 0 2 77 && cached 1 2 && not has "$said" dlid=77 && restart_ipoib &&
		await ipoib_reaches 1 2 && finds dlid=77 1 2 via=lookup
}

# renumber CA LID: OpenSM restarts in the ordinary way. Its new timeout is in every path.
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

# The new SA is slow for adapter 1, and has yet to answer adapter 3. It drops
# requests during its first sweep, so they need retries.
ipoib_follows_a_slow_sa() {
	admin set sa_timeout_ms 1000 && tell warm && await ipoib_reaches 1 2 &&
		path_replies delay_ms 600 && sa_fault 3 replies hold 1 && renumber 2 22 &&
		await ipoib_reaches 1 2
}

slow_sa_is_waited_for() { finds pkt_life=0x91 1 0 via=ib_sa; }

unheard_sa_is_waited_for() {
	finds pkt_life=0x92 3 0 via=rec_get service=1 && fails ETIMEDOUT 3 0 via=rec_get timeout=500 &&
		sa_fault 3 replies hold 0 && finds pkt_life=0x91 3 0 via=rec_get
}

doubted_path_outlasts_the_new_sa() {
	paused 0 && finds pkt_life=0x92 3 1 via=rec_get && fails ETIMEDOUT 3 2 via=rec_get timeout=1000
}

# wrong_lid_is_replaced VIA LID
wrong_lid_is_replaced() {
	prints 1 preload "${gids[2]}" "$2" 1 0 && finds "dlid=$2" 1 2 via=lookup &&
		finds "dlid=$(softib_lid 2)" 1 2 "via=$1" && await finds "dlid=$(softib_lid 2)" 1 2 via=lookup
}

# The SA goes on giving the path to a port that loses everything.
silent_destination_is_left_to_the_sa() {
	path 1 2 && softib_set 2 blackhole 1 && costs 1 finds "dlid=$(softib_lid 2)" 1 2 via=rec_get &&
		path_replies hold 1 && tell start dev=softib1 "to=${gids[2]}" via=rec_get &&
		softib_set 2 blackhole 0 && await softib_is 1 faults/replies/held -eq 1 &&
		path_replies hold 0 && says "1 found" finish && await costs 0 path 1 2 via=rec_get
}

path_outlasts_a_brief_silence() {
	path 1 2 && paused 0 && softib_set 2 blackhole 1 && fails ETIMEDOUT 1 2 via=ib_sa timeout=100 &&
		softib_set 2 blackhole 0 && finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa
}

expired_path_waits_for_a_paused_sa() {
	setting path_ttl_ms 100 && path 1 2 && pause .1 && paused 0 &&
		finds "dlid=$(softib_lid 2)" 1 2 via=rec_get && finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa
}

# Each path is old enough for a check, and is asked for more than once.
job_starts_for_nothing() {
	local ca

	setting path_recheck_ms 3000 && tell warm dev=softib1 && pause 3 && sa_reset || return
	for ca in 0 1 2 3; do
		path 1 $ca via=ib_sa service=1 &&
			tell start dev=softib1 "to=${gids[ca]}" via=ib_sa count=8 service=2 service_step=1 &&
			says "8 found" finish || return
	done
	prints 0 sa_count
}

# had_before [KEY=VALUE...]: a path that works, but whose lifetime is not the SA's.
had_before() {
	setting path_recheck_ms 100 && setting path_refresh_per_minute 600 &&
		prints 1 preload "${gids[2]}" "$(softib_lid 2)" 1 0 &&
		costs 0 finds pkt_life=0x0 1 2 via=ib_sa "$@" && pause .1
}

kept_path_is_checked_first() { had_before && path_replies delay_ms 400 && finds pkt_life=0x92 1 2 via=ib_sa; }

kept_path_does_without_its_check() {
	had_before && path_replies hold 1 && finds pkt_life=0x0 1 2 via=rec_get timeout=1100
}

# The first check would use up the budget, as the peers of a restarted IPoIB do.
kept_paths_need_no_budget() {
	local ca

	setting path_recheck_ms 100 && setting path_refresh_per_minute 1 || return
	for ca in 0 2 3; do
		prints 1 preload "${gids[ca]}" "$(softib_lid $ca)" 1 0 && finds pkt_life=0x0 1 $ca via=rec_get || return
	done
	pause .1
	for ca in 0 2 3; do finds pkt_life=0x92 1 $ca via=rec_get || return; done
}

connections_path_is_checked_later() {
	had_before service=1 && path_replies hold 1 && finds pkt_life=0x0 1 2 via=ib_sa service=1 &&
		path_replies hold 0 && await finds pkt_life=0x92 1 2 via=lookup
}

# There are more of them than a port has confirmations in flight.
many_wrong_paths_end() {
	prints 100 preload "$nobody" 99 100 0 &&
		tell start dev=softib1 "to=$nobody" gid_step=1 via=rec_get count=100 && says "100 -EINVAL" finish
}

device_goes_while_confirming() {
	path 3 0 && sa_fault 3 replies hold 1 && softib_set 0 blackhole 1 &&
		tell start dev=softib3 "to=${gids[0]}" via=rec_get count=5 && softib_present 3 0 &&
		says "5 -ENODEV" finish
}

checks_are_rate_limited() {
	local refreshed

	setting path_recheck_ms 600000 && refreshed=$(counter path_refreshed) && path 1 2 &&
		tell start dev=softib1 "to=${gids[2]}" via=ib_sa count=100 && says "100 found" finish &&
		counter_is path_refreshed -eq "$refreshed"
}

# The RDMA core asks only for an address behind a gateway on IPoIB.
resolver_gives_a_routed_address() {
	local netns=ib1

	echo "198.51.100.7 ${gids[0]}" >"$TMP/hosts"
	ferryd --hosts "$TMP/hosts" 2>/dev/null &
	defer stop_process $!
	ip -n ib1 route add 198.51.100.0/24 via 192.0.2.3 && await ferry resolve 198.51.100.7 &&
		tell ask to=198.51.100.7 via=rdma_cm timeout=$((2000 * FERRY_SLOWDOWN)) &&
		has "$said" "dgid=${gids[0]}"
}

without_responder() { ferry_up responder=0 && path 1 2 && costs 1 path 1 2 via=ib_sa; }

must softib_up 4
must ferry_up

scenario "ib_sa is answered while the SA is paused" served_from_the_cache
scenario "a mix of users causes one request of Ferry's" mixed_users_share_a_request
scenario "a burst of 1,000 succeeds" burst_succeeds
scenario "a slow SA's query is handed back, and Ferry's own fills the cache" slow_sa_is_handed_back
scenario "what fails, fails as without Ferry" failures_are_the_sas
scenario "checks of repeated queries are rate-limited" checks_are_rate_limited
scenario "a job's start costs the SA nothing" job_starts_for_nothing
scenario "a path to a LID that nobody has is replaced at the first try" wrong_lid_is_replaced ib_sa 99
scenario "and one to another port's LID" wrong_lid_is_replaced rec_get "$(softib_lid 3)"
scenario "many wrong paths at once all end" many_wrong_paths_end
scenario "a destination that does not answer is left to the SA, until it does" \
	silent_destination_is_left_to_the_sa
scenario "while the SA is paused, its path is held back but not lost" path_outlasts_a_brief_silence
scenario "and expired paths are served" expired_path_waits_for_a_paused_sa
scenario "a ULP that keeps its path and asks again gets the SA's" kept_path_is_checked_first
scenario "or the cached one, if the SA takes too long" kept_path_does_without_its_check
scenario "however many paths it asks for" kept_paths_need_no_budget
scenario "a connection does not wait for the check" connections_path_is_checked_later
must ipoib_up 1
must ipoib_up 2
must hold_netns ib1
scenario "IPoIB starts and restarts with no request for a path" ipoib_needs_no_request
scenario "rdma_cm over IPoIB gets Ferry's record, with no request" rdma_cm_needs_no_request
scenario "the resolver answers the RDMA core's question about an address" \
	resolver_gives_a_routed_address
scenario "only the peer's LID changes, with no notice, and one restart heals IPoIB" \
	ipoib_recovers_from_a_new_lid
scenario "OpenSM restarts with a slow SA, and IPoIB follows its peer" ipoib_follows_a_slow_sa
check "a path from before is not served, though it works" slow_sa_is_waited_for
check "until the new SA first answers, only a connection gets it" unheard_sa_is_waited_for
check "if that SA then pauses, those that still work are served" scoped doubted_path_outlasts_the_new_sa
scenario "a device goes while its path is being confirmed" device_goes_while_confirming
scenario "no query fails while Ferry loads and unloads" survives_loading_and_unloading
check "with responder=0, ib_sa asks the SA" without_responder
