#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Events, notices and expiry keep the cache true, and a silent SA does not empty it.
# kernels: debug

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

# To the two traps about ports.
subscribed_once() {
	local ca

	for ca in 0 1 2 3; do prints 2 sa_count $ca subscribes || return; done
}

notices_invalidate() {
	local monitor=$TMP/monitor

	ferry monitor >"$monitor" &
	defer stop_process $!
	await monitor_listens && subscribe && tell subscribe &&
		tell watch dev=softib1 "to=${gids[2]}" && await latest "dlid=$(softib_lid 2)" &&
		path 1 3 && sa_reset && softib_plug 2 0 || return
	await logged_times 2 "notice softib1 65 ${gids[2]}" && await logged '^-EHOSTUNREACH' &&
		await lines_match "$monitor" "notice.*softib1.*${gids[2]}" -ge 1 && cached 1 3 &&
		fails ENETDOWN 2 1 && tell clear && softib_plug 2 1 &&
		await logged_times 2 "notice softib1 64 ${gids[2]}" && await logged "dlid=$(softib_lid 2)" &&
		prints 0 sa_count 1 inform_requests && await softib_is 1 sa_report_responses -ge 2
}

monitor_listens() { forget_paths && lines_match "$TMP/monitor" flushed -ge 1; }

# The SM asks a returning port to reregister before it makes it active.
own_link_returns() {
	path 2 1 && softib_plug 2 0 && await fails ENETDOWN 2 1 via=lookup && sa_reset &&
		softib_plug 2 1 && await softib_active 2 && await uncached 2 1 &&
		finds "source=$from_sa stale=0" 2 1 && await sa_has_met_all
}

failure_is_asked_again() {
	tell watch dev=softib1 "to=${gids[2]}" && await latest "dlid=$(softib_lid 2)" && path 1 3 &&
		sm_move_lid 0 2 77 && cached 1 2 && tell failed dev=softib1 "to=${gids[2]}" &&
		await latest dlid=77 && logged_times 2 dlid= && cached 1 3
}

entries_expire() { setting path_ttl_ms 300 && path 1 2 && await lapsed && uncached 1 2; }

# Looking the entry up would keep it in use.
lapsed() { prints '' ferry path list; }

only_hot_entries_are_renewed() {
	setting path_ttl_ms 4000 && setting path_refresh_per_minute 6000 && path 1 3 && path 1 2 &&
		tell watch dev=softib1 "to=${gids[2]}" && sa_reset && await softib_is 1 sa_path_gets -ge 2 &&
		prints '' ferry path list --to "${gids[3]}" && counter_is path_refreshed -ge 1 &&
		logged_times 1 dlid=
}

paused_sa_leaves_stale_paths() {
	setting path_ttl_ms 300 && path 1 2 && await lapsed && paused 0 || return
	finds "stale=1 dlid=$(softib_lid 2)" 1 2 && finds stale=1 1 2 via=lookup &&
		port_shows softib1 'sa silent' && counter_is path_stale -ge 1 &&
		fails ETIMEDOUT 1 3 timeout=200 && setting path_grace_ms 0 && uncached 1 2 && sm_resume 0 &&
		await not port_shows softib1 silent && finds stale=0 1 2
}

void_paths_are_never_stale() {
	path 1 2 && paused 0 && tell failed dev=softib1 "to=${gids[2]}" &&
		fails ETIMEDOUT 1 2 timeout=1000
}

cold_entries_are_evicted() {
	setting path_max_entries 3 && path 1 0 && path 1 1 && path 1 2 && cached 1 0 && cached 1 2 &&
		path 1 3 && uncached 1 1 && cached 1 0 && cached 1 2 && cached 1 3 &&
		counter_is path_entries -eq 3 && counter_is path_evicted -ge 1
}

shrinker_frees_entries() {
	prints 2000 preload "$nobody" 9 2000 0 && counter_is path_entries -eq 2000 && await shrinks
}

shrinks() { echo 2 >/proc/sys/vm/drop_caches && counter_is path_entries -lt 1000; }

sa_outranks_preloaded_data() {
	prints 1 preload "${gids[0]}" 99 1 600000 && costs 0 finds dlid=99 1 0 &&
		tell failed dev=softib1 "to=${gids[0]}" && prints 0 preload "${gids[0]}" 99 1 600000 &&
		finds "dlid=$(softib_lid 0)" 1 0 && prints 0 preload "${gids[0]}" 99 1 0 &&
		not path_preload softib1 "${gids[1]}" 999 "${gids[3]}" 99 1 0
}

tracepoints_follow_a_miss() {
	trace ferry && path 1 2 && tell failed dev=softib1 "to=${gids[2]}" || return
	matches "$(<$tracing/trace)" "ferry_path_ask: softib1/1 ${gids[2]} sa error=0.*$(
		)ferry_path_answer: softib1/1 ${gids[2]} sa error=0.*ferry_path_event: .* path-failed"
}

# The first request has a minute, so only the SM change can cause another. An SM
# drops requests during its first sweep, so that one needs retries.
failover() {
	sm_start 3 -p 0 && await sm_is_standby 3 && path 1 0 && sa_reset &&
		path_replies hold 1 &&
		tell start dev=softib1 "to=${gids[2]}" via=resolve timeout=200000 &&
		await softib_is 1 faults/replies/held -eq 1 && admin set sa_timeout_ms 1000 &&
		sm_stop 0 && await_subnet 3 &&
		await softib_is 1 faults/replies/held -ge 2 && sa_fault 1 replies hold 0 &&
		says "1 found" finish && latest "dlid=$(softib_lid 2)" stale=0 &&
		await softib_is 1 sa_subscribes -ge 1 && await sa_has_met_all
}

stale_after_failover() {
	ferry path list --dev softib1 >"$TMP/list" && lines_match "$TMP/list" "^${gids[0]}.*stale" -eq 1 &&
		costs 0 finds stale=1 1 0 via=lookup && finds stale=0 1 0 via=ib_sa &&
		finds "stale=0 source=$from_cache" 1 0 && not preload "${gids[3]}" 99 1 600000
}

unsubscribes_at_unload() {
	sa_reset && ferry_down && prints 8 sa_count '*' unsubscribes
}

reports_may_be_taken() {
	local umad

	umad=$(grep -lx softib1 /sys/class/infiniband_mad/umad*/ibdev) && umad=${umad%/ibdev} || return
	softib_subscriber "/dev/infiniband/${umad##*/}" "$(softib_sm_lid 1)" >"$TMP/subscriber" &
	defer stop_process $!
	await test -s "$TMP/subscriber" && load_module ferry_asker &&
		await port_shows softib1 'notices taken' && finds "source=$from_sa" 1 2 &&
		matches "$(kernel_log)" "softib1/1: another agent owns the SA's Reports"
}

must softib_up 4 -p 5
must ferry_up

check "each port has subscribed once to each trap" subscribed_once
scenario "after an invalidation the SA outranks preloaded data" sa_outranks_preloaded_data
scenario "notices reach watches, subscribers and monitors, and spare other paths" notices_invalidate
scenario "a port's paths go with its link" own_link_returns
scenario "entries expire" entries_expire
scenario "only entries in use are renewed" only_hot_entries_are_renewed
scenario "while the SA is paused, expired paths are served for a time" paused_sa_leaves_stale_paths
scenario "but never invalidated ones" void_paths_are_never_stale
scenario "cold entries are evicted" cold_entries_are_evicted
scenario "the shrinker frees entries" shrinker_frees_entries
scenario "tracepoints follow a miss" tracepoints_follow_a_miss
scenario "a path that is reported as failed is asked for again" failure_is_asked_again
scenario "the SM fails over with a reply in flight" failover
check "what is cached is then stale, but not for stock ULPs" stale_after_failover
check "unloading unsubscribes" unsubscribes_at_unload
check "if another agent owns Reports, Ferry says so and works" scoped reports_may_be_taken
