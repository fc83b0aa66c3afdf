#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that concurrent queries for one path cause one SA request, that SA requests and waiters are
# bounded, and that each query's callback runs exactly once, or never after a cancellation. The
# absence of a path is cached briefly, but a timeout, a busy SA or a refusal is not.
# Set-up: three softib adapters under OpenSM, with faults in the SA's replies.
#
# kernels: debug
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"
. "$SELFTESTS/lib/path.sh"

# held OPERATOR NUMBER: compares the number of SA replies that softib is holding back.
held() { softib_is 1 faults/replies/held "$@"; }

# batch OUTPUT KEY=VALUE...: starts a batch of queries while the SA's replies are held back. Once
# they are released, the batch has to end with that output.
batch() {
	path_replies hold 1 && asker start dev=softib1 "${@:2}" && await held -ge 1 &&
		path_replies hold 0 && asker_says "$1" finish
}

thousand_merge() {
	local merged

	merged=$(path_counter path_merged) && path_replies hold 1 &&
		asker start dev=softib1 "to=${gids[2]}" via=resolve count=1000 &&
		await path_counter_is path_merged -eq $((merged + 999)) &&
		path_counter_is path_waiting -eq 1000 &&
		path_replies hold 0 && asker_says "1000 found" finish && path_counter_is path_waiting -eq 0
}

# from_context CONTEXT: lookups and queries with a callback work in that context.
from_context() {
	uncached 1 2 "context=$1" && query_finds "source=$from_sa" 1 2 via=resolve "context=$1" &&
		cached 1 2 "context=$1" &&
		query_finds "dlid=$(softib_lid 0)" 1 0 via=rec_get "context=$1" &&
		asker_says -ESRCH ask to=some-name via=resolve "context=$1"
}

in_flight_is_bounded() {
	set_scoped sa_max_in_flight 4 && path_replies hold 1 &&
		asker start dev=softib1 "to=$absent_gid" gid_step=1 via=resolve count=50 &&
		await held -eq 4 &&
		sa_clients_ready && path_counter_is path_waiting -eq 50 && held -eq 4 &&
		path_replies hold 0 && asker_says "50 -EHOSTUNREACH" finish
}

waiting_is_bounded() {
	set_scoped path_max_waiting 10 &&
		batch $'10 found\n5 -EBUSY' "to=${gids[2]}" via=resolve count=15
}

absence_is_cached() {
	set_scoped path_negative_ttl_ms 600000 &&
		asks_sa 1 asker_says -EHOSTUNREACH ask dev=softib1 "to=$absent_gid" &&
		asks_sa 0 asker_says -EHOSTUNREACH ask dev=softib1 "to=$absent_gid" via=lookup
}

absence_expires() {
	set_scoped path_negative_ttl_ms 200 &&
		asker_says -EHOSTUNREACH ask dev=softib1 "to=$absent_gid" &&
		await asker_says -EAGAIN ask dev=softib1 "to=$absent_gid" via=lookup
}

timeout_is_not_absence() {
	path_replies hold 1 && query_fails ETIMEDOUT 1 2 timeout=100 && uncached 1 2 &&
		path_replies hold 0 && await cached 1 2
}

busy_is_not_absence() {
	path_replies status 1 && asker start dev=softib1 "to=${gids[2]}" via=resolve &&
		await softib_is 1 faults/replies/matched -ge 3 && uncached 1 2 &&
		path_replies status 0 && asker_says "1 found" finish
}

refusal_is_not_cached() {
	path_replies status 0x200 && query_fails EIO 1 2 && uncached 1 2 && path_replies status 0 &&
		query_finds "source=$from_sa" 1 2
}

lost_replies_are_retried() {
	set_scoped sa_timeout_ms 100 && path_replies drop 3 && query_finds "source=$from_sa" 1 2 &&
		softib_is 1 faults/replies/drop -eq 0
}

# cancels VIA ERRNO: cancelled queries end with that errno, and the SA's late reply is still cached.
cancels() {
	path_replies hold 1 && asker start dev=softib1 "to=${gids[2]}" "via=$1" count=20 &&
		await held -eq 1 && asker cancel && asker_says "20 -$2" finish &&
		await path_counter_is path_waiting -eq 0 && path_replies hold 0 && await cached 1 2
}

# Timeouts, replies and cancellations race, and the ULP checks that each query ends exactly once.
races() {
	path_replies delay_ms 20 && asker race dev=softib1 "to=${gids[2]}" timeout=20 count=100 &&
		note "$said"
}

late_answer_is_not_installed() {
	query_finds "source=$from_sa" 1 2 && asker failed dev=softib1 "to=${gids[2]}" && uncached 1 2 &&
		path_replies hold 1 && asker start dev=softib1 "to=${gids[2]}" via=resolve &&
		await held -eq 1 && forget_paths && asks_sa 1 finishes_held
}

late_refusal_is_not_passed_on() {
	path_replies status 0x200 && path_replies hold 1 &&
		asker start dev=softib1 "to=${gids[2]}" via=resolve && await held -eq 1 &&
		forget_paths && path_replies status 0 && asks_sa 1 finishes_held
}

finishes_held() { path_replies hold 0 && asker_says "1 found" finish; }

device_removed() {
	asker watch dev=softib1 "to=${gids[0]}" && await asker_logged dlid= && path_replies hold 1 &&
		asker start dev=softib1 "to=$absent_gid" gid_step=1 via=resolve count=100 &&
		await held -ge 32 &&
		softib_present 1 0 && asker_says "100 -ENODEV" finish && await asker_logged '^-ENODEV' &&
		softib_present 1 1 && path_replies hold 0 && await softib_active 1 &&
		await query_finds "source=$from_sa" 1 2
}

misuse_is_refused() { query 1 2 && asker_says "done" misuse dev=softib1 "to=${gids[2]}"; }

unload_ends_requests() {
	local pid

	path_replies hold 1 && remove_module ferry_asker || return
	ferry resolve --dev softib1 --timeout 100000 "${gids[2]}" &
	pid=$!
	await held -eq 1 && remove_module rdma_ferry && not wait $pid
}

must softib_up 3
must ferry_up

path_scenario "1,000 concurrent lookups of one GID cause one request" asks_sa 1 thousand_merge
path_scenario "both of Ferry's APIs share it" \
	asks_sa 1 batch "300 found" "to=${gids[2]}" via=rec_get count=300
path_scenario "queries can come from a softirq" from_context softirq
path_scenario "and with interrupts off" from_context hardirq
path_scenario "requests in flight are bounded" asks_sa 50 in_flight_is_bounded
path_scenario "waiting queries are bounded" waiting_is_bounded
path_scenario "the lack of a path is cached" absence_is_cached
path_scenario "but only briefly" absence_expires
path_scenario "a timeout is not taken for it, and the late reply is kept" \
	asks_sa 1 timeout_is_not_absence
path_scenario "nor is a busy SA" busy_is_not_absence
path_scenario "nor is a refusal" refusal_is_not_cached
path_scenario "lost replies are asked for again" lost_replies_are_retried
path_scenario "after a cancel there is no callback" cancels resolve ECANCELED
path_scenario "ib_sa's kind of cancel gives EINTR" cancels rec_get EINTR
path_scenario "timeout, reply and cancel race" races
path_scenario "an answer from before a flush is asked for again" late_answer_is_not_installed
path_scenario "and so is a refusal" late_refusal_is_not_passed_on
path_scenario "bad arguments are refused" misuse_is_refused
path_scenario "a device goes with queries pending, and comes back" device_removed
path_scenario "unloading ends a request that waits" unload_ends_requests
