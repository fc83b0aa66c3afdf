#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Unmodified users of ib_sa are served from the cache, and never left worse off.
# kernels: stock

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

path_replies() { sa_fault 1 replies attribute 0x35 && sa_fault 1 replies "$@"; }

served_from_the_cache() {
	path 1 2 && paused 0 && costs 0 finds "dlid=$(softib_lid 2)" 1 2 via=ib_sa &&
		counter_is stock_answered -ge 1
}

# However slow the guest is, a request that is handed back is no second miss.
mixed_users_share_a_request() {
	local requests back

	requests=$(counter sa_requests) && back=$(counter stock_handed_back) && sa_reset &&
		tell start dev=softib1 "to=${gids[2]}" via=mix count=999 && says "999 found" finish &&
		counter_is sa_requests -le $((requests + 2)) &&
		equal "$(sa_count '*')" $((1 + $(counter stock_handed_back) - back))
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
	for round in 1 2 3 4 5; do
		modprobe rdma_ferry && await counter_is stock_answered -gt 20 && rmmod rdma_ferry ||
			! echo "in round $round" || return
	done
	echo stop >/sys/kernel/debug/ferry_stock/run && remove_module ferry_stock
}

restart_ipoib() {
	ip -n ib1 link set ib1 down && ip -n ib1 link set ib1 up && await ipoib_has_carrier 1
}

ipoib_needs_no_request() {
	tell warm && sa_reset && await ipoib_reaches 1 2 && restart_ipoib && await ipoib_reaches 1 2 &&
		prints 0 sa_count
}

rdma_cm_needs_no_request() {
	local expected netns=ib1

	tell warm && sa_reset && tell ask to=192.0.2.3 && has "$said" dev=softib1 "dgid=${gids[2]}" &&
		expected=${said% | *} && tell ask to=192.0.2.3 via=rdma_cm &&
		equal "${said% | *}" "$expected" && prints 0 sa_count
}

# IPoIB asks again only when it is restarted. The first time starts Ferry's check.
ipoib_recovers_from_a_new_lid() {
	setting path_recheck_ms 600000 && path 1 2 && path 1 2 via=ib_sa && restart_ipoib &&
		await ipoib_reaches 1 2 && sm_move_lid 0 2 77 && cached 1 2 && not has "$said" dlid=77 &&
		not ipoib_reaches 1 2 && setting path_recheck_ms 100 &&
		setting path_refresh_per_minute 600 && restart_ipoib && await checked_with_the_sa &&
		restart_ipoib && await ipoib_reaches 1 2
}

checked_with_the_sa() {
	ipoib_reaches 1 2
	finds dlid=77 1 2 via=lookup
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

must softib_up 3
must ferry_up

scenario "ib_sa is answered while the SA is paused" served_from_the_cache
scenario "a mix of users causes one request of Ferry's" mixed_users_share_a_request
scenario "a burst of 1,000 succeeds" burst_succeeds
scenario "a slow SA's query is handed back, and Ferry's own fills the cache" slow_sa_is_handed_back
scenario "what fails, fails as without Ferry" failures_are_the_sas
scenario "checks of repeated queries are rate-limited" checks_are_rate_limited
must ipoib_up 1
must ipoib_up 2
must hold_netns ib1
scenario "IPoIB starts and restarts with no request for a path" ipoib_needs_no_request
scenario "rdma_cm over IPoIB gets Ferry's record, with no request" rdma_cm_needs_no_request
scenario "the resolver answers the RDMA core's question about an address" \
	resolver_gives_a_routed_address
scenario "only the peer's LID changes, with no notice, and IPoIB recovers" ipoib_recovers_from_a_new_lid
scenario "no query fails while Ferry loads and unloads" survives_loading_and_unloading
check "with responder=0, ib_sa asks the SA" without_responder
