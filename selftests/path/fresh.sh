#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that the path cache stays correct. Port events, SA notices, reported failures and a new SM
# invalidate the affected paths and no others. Entries expire, are refreshed only while in use, and
# are evicted under pressure. While the SA is silent, expired paths are served as stale, but
# invalidated paths never are.
# Set-up: four softib adapters under OpenSM, and later a standby OpenSM.
#
# kernels: debug

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

# Each port has subscribed to the two traps about ports.
subscribed_once() {
	local ca

	for ca in 0 1 2 3; do prints 2 sa_count $ca subscribes || return; done
}

notices_invalidate() {
	local monitor=$TMP/monitor

	ferry monitor >"$monitor" &
	defer stop_process $!
	await monitor_listens && subscribe && asker subscribe &&
		asker watch dev=softib1 "to=${gids[2]}" && await last_logged "dlid=$(softib_lid 2)" &&
		query 1 3 && sa_reset && softib_plug 2 0 || return
	await asker_logged_times 2 "notice softib1 65 ${gids[2]}" &&
		await asker_logged '^-EHOSTUNREACH' &&
		await lines_match "$monitor" "notice.*softib1.*${gids[2]}" -ge 1 && cached 1 3 &&
		query_fails ENETDOWN 2 1 && asker clear && softib_plug 2 1 &&
		await asker_logged_times 2 "notice softib1 64 ${gids[2]}" &&
		await asker_logged "dlid=$(softib_lid 2)" &&
		prints 0 sa_count 1 inform_requests && await softib_is 1 sa_report_responses -ge 2
}

monitor_listens() { forget_paths && lines_match "$TMP/monitor" flushed -ge 1; }

# A port's paths are dropped when its link goes down, and fetched again when it returns. The SM asks
# a returning port to reregister before it makes the port active.
own_link_returns() {
	query 2 1 && softib_plug 2 0 && await query_fails ENETDOWN 2 1 via=lookup && sa_reset &&
		softib_plug 2 1 && await softib_active 2 && await uncached 2 1 &&
		query_finds "source=$from_sa stale=0" 2 1 && await sa_clients_ready
}

failure_is_asked_again() {
	asker watch dev=softib1 "to=${gids[2]}" && await last_logged "dlid=$(softib_lid 2)" &&
		query 1 3 &&
		sm_move_lid 0 2 77 && cached 1 2 && asker failed dev=softib1 "to=${gids[2]}" &&
		await last_logged dlid=77 && asker_logged_times 2 dlid= && cached 1 3
}

entries_expire() { set_scoped path_ttl_ms 300 && query 1 2 && await lapsed && uncached 1 2; }

# The cache has no valid entry. This uses the list, because a lookup would keep the entry in use.
lapsed() { prints '' ferry path list; }

only_hot_entries_are_renewed() {
	set_scoped path_ttl_ms 4000 && set_scoped path_refresh_per_minute 6000 && query 1 3 &&
		query 1 2 &&
		asker watch dev=softib1 "to=${gids[2]}" && sa_reset &&
		await softib_is 1 sa_path_gets -ge 2 &&
		prints '' ferry path list --to "${gids[3]}" && path_counter_is path_refreshed -ge 1 &&
		asker_logged_times 1 dlid=
}

paused_sa_leaves_stale_paths() {
	set_scoped path_ttl_ms 300 && query 1 2 && await lapsed && sm_pause_scoped 0 || return
	query_finds "stale=1 dlid=$(softib_lid 2)" 1 2 && query_finds stale=1 1 2 via=lookup &&
		port_shows softib1 'sa silent' && path_counter_is path_stale -ge 1 &&
		query_fails ETIMEDOUT 1 3 timeout=200 && set_scoped path_grace_ms 0 && uncached 1 2 &&
		sm_resume 0 &&
		await not port_shows softib1 silent && query_finds stale=0 1 2
}

invalidated_paths_are_never_served() {
	query 1 2 && sm_pause_scoped 0 && asker failed dev=softib1 "to=${gids[2]}" &&
		query_fails ETIMEDOUT 1 2 timeout=1000
}

cold_entries_are_evicted() {
	set_scoped path_max_entries 3 && query 1 0 && query 1 1 && query 1 2 && cached 1 0 &&
		cached 1 2 &&
		query 1 3 && uncached 1 1 && cached 1 0 && cached 1 2 && cached 1 3 &&
		path_counter_is path_entries -eq 3 && path_counter_is path_evicted -ge 1
}

shrinker_frees_entries() {
	prints 2000 preload "$absent_gid" 9 2000 0 && path_counter_is path_entries -eq 2000 &&
		await shrinks
}

shrinks() { echo 2 >/proc/sys/vm/drop_caches && path_counter_is path_entries -lt 1000; }

sa_outranks_preloaded_data() {
	prints 1 preload "${gids[0]}" 99 1 600000 && asks_sa 0 query_finds dlid=99 1 0 &&
		asker failed dev=softib1 "to=${gids[0]}" && prints 0 preload "${gids[0]}" 99 1 600000 &&
		query_finds "dlid=$(softib_lid 0)" 1 0 && prints 0 preload "${gids[0]}" 99 1 0 &&
		not path_preload softib1 "${gids[1]}" 999 "${gids[3]}" 99 1 0
}

tracepoints_follow_a_miss() {
	trace_events ferry && query 1 2 && asker failed dev=softib1 "to=${gids[2]}" || return
	matches "$(<$tracing/trace)" "ferry_path_ask: softib1/1 ${gids[2]} sa error=0.*$(
		)ferry_path_answer: softib1/1 ${gids[2]} sa error=0.*ferry_path_event: .* path-failed"
}

# The first SA request has a timeout of a minute, so only the change of SM can cause a second. A new
# SM drops requests during its first sweep, so the second request needs a short timeout.
failover() {
	sm_start 3 -p 0 && await sm_is_standby 3 && query 1 0 && sa_reset &&
		path_replies hold 1 &&
		asker start dev=softib1 "to=${gids[2]}" via=resolve timeout=200000 &&
		await softib_is 1 faults/replies/held -eq 1 && admin set sa_timeout_ms 1000 &&
		sm_stop 0 && await_subnet 3 &&
		await softib_is 1 faults/replies/held -ge 2 && sa_fault 1 replies hold 0 &&
		asker_says "1 found" finish && last_logged "dlid=$(softib_lid 2)" stale=0 &&
		await softib_is 1 sa_subscribes -ge 1 && await sa_clients_ready
}

# After a change of SM, Ferry's own API may get an old path marked as stale, but ib_sa gets a new
# one.
stale_after_failover() {
	ferry path list --dev softib1 >"$TMP/list" && lines_match "$TMP/list" "^${gids[0]}.*stale" -eq 1 &&
		asks_sa 0 query_finds stale=1 1 0 via=lookup && query_finds stale=0 1 0 via=ib_sa &&
		query_finds "stale=0 source=$from_cache" 1 0 && not preload "${gids[3]}" 99 1 600000
}

unsubscribes_at_unload() {
	sa_reset && ferry_down && prints 8 sa_count '*' unsubscribes
}

# If another MAD agent already receives the SA's Reports, Ferry says so and works without notices.
reports_may_be_taken() {
	local umad

	umad=$(grep -lx softib1 /sys/class/infiniband_mad/umad*/ibdev) && umad=${umad%/ibdev} || return
	softib_subscriber "/dev/infiniband/${umad##*/}" "$(softib_sm_lid 1)" >"$TMP/subscriber" &
	defer stop_process $!
	await test -s "$TMP/subscriber" && load_module ferry_asker &&
		await port_shows softib1 'notices taken' && query_finds "source=$from_sa" 1 2 &&
		matches "$(kernel_log)" "softib1/1: another agent owns the SA's Reports"
}

must softib_up 4 -p 5
must ferry_up

check "each port has subscribed once to each trap" subscribed_once
path_scenario "after an invalidation the SA outranks preloaded data" sa_outranks_preloaded_data
path_scenario "notices reach watches, subscribers and monitors, and spare other paths" \
	notices_invalidate
path_scenario "a port's paths go with its link" own_link_returns
path_scenario "entries expire" entries_expire
path_scenario "only entries in use are refreshed" only_hot_entries_are_renewed
path_scenario "while the SA is paused, expired paths are served for a time" \
	paused_sa_leaves_stale_paths
path_scenario "but never invalidated ones" invalidated_paths_are_never_served
path_scenario "cold entries are evicted" cold_entries_are_evicted
path_scenario "the shrinker frees entries" shrinker_frees_entries
path_scenario "tracepoints follow a miss" tracepoints_follow_a_miss
path_scenario "a path that is reported as failed is asked for again" failure_is_asked_again
path_scenario "the SM fails over with a reply in flight" failover
check "what is cached is then stale, but not for stock ULPs" stale_after_failover
check "unloading unsubscribes" unsubscribes_at_unload
check "if another agent owns Reports, Ferry says so and works" scoped reports_may_be_taken
