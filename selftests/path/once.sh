#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Misses merge, queries are bounded and paced, and callbacks come exactly once.
# kernels: debug
# kmemleak: on

# shellcheck source=selftests/path/lib.sh
. "$(dirname "$0")/lib.sh"

held() { softib_is 1 faults/replies/held "$@"; }

# batch OUTPUT KEY=VALUE...: the SA's replies wait until all have been asked.
batch() {
	path_replies hold 1 && tell start dev=softib1 "${@:2}" && await held -ge 1 &&
		path_replies hold 0 && says "$1" finish
}

thousand_merge() {
	local merged

	merged=$(counter path_merged) && path_replies hold 1 &&
		tell start dev=softib1 "to=${gids[2]}" via=resolve count=1000 &&
		await counter_is path_merged -eq $((merged + 999)) && counter_is path_waiting -eq 1000 &&
		path_replies hold 0 && says "1000 found" finish && counter_is path_waiting -eq 0
}

from_context() {
	uncached 1 2 "context=$1" && finds "source=$from_sa" 1 2 via=resolve "context=$1" &&
		cached 1 2 "context=$1" && finds "dlid=$(softib_lid 0)" 1 0 via=rec_get "context=$1" &&
		says -ESRCH ask to=some-name via=resolve "context=$1"
}

in_flight_is_bounded() {
	setting sa_max_in_flight 4 && path_replies hold 1 &&
		tell start dev=softib1 "to=$nobody" gid_step=1 via=resolve count=50 && await held -eq 4 &&
		sa_has_met_all && counter_is path_waiting -eq 50 && held -eq 4 &&
		path_replies hold 0 && says "50 -EHOSTUNREACH" finish
}

waiting_is_bounded() {
	setting path_max_waiting 10 && batch $'10 found\n5 -EBUSY' "to=${gids[2]}" via=resolve count=15
}

absence_is_cached() {
	setting path_negative_ttl_ms 600000 && costs 1 says -EHOSTUNREACH ask dev=softib1 "to=$nobody" &&
		costs 0 says -EHOSTUNREACH ask dev=softib1 "to=$nobody" via=lookup
}

absence_expires() {
	setting path_negative_ttl_ms 200 && says -EHOSTUNREACH ask dev=softib1 "to=$nobody" &&
		await says -EAGAIN ask dev=softib1 "to=$nobody" via=lookup
}

timeout_is_not_absence() {
	path_replies hold 1 && fails ETIMEDOUT 1 2 timeout=100 && uncached 1 2 &&
		path_replies hold 0 && await cached 1 2
}

busy_is_not_absence() {
	path_replies status 1 && tell start dev=softib1 "to=${gids[2]}" via=resolve &&
		await softib_is 1 faults/replies/matched -ge 3 && uncached 1 2 &&
		path_replies status 0 && says "1 found" finish
}

refusal_is_not_cached() {
	path_replies status 0x200 && fails EIO 1 2 && uncached 1 2 && path_replies status 0 &&
		finds "source=$from_sa" 1 2
}

lost_replies_are_retried() {
	setting sa_timeout_ms 100 && path_replies drop 3 && finds "source=$from_sa" 1 2 &&
		softib_is 1 faults/replies/drop -eq 0
}

# cancels VIA ERRNO
cancels() {
	path_replies hold 1 && tell start dev=softib1 "to=${gids[2]}" "via=$1" count=20 &&
		await held -eq 1 && tell cancel && says "20 -$2" finish &&
		await counter_is path_waiting -eq 0 && path_replies hold 0 && await cached 1 2
}

races() {
	path_replies delay_ms 20 && tell race dev=softib1 "to=${gids[2]}" timeout=20 count=100 &&
		note "$said"
}

late_answer_is_not_installed() {
	finds "source=$from_sa" 1 2 && tell failed dev=softib1 "to=${gids[2]}" && uncached 1 2 &&
		path_replies hold 1 && tell start dev=softib1 "to=${gids[2]}" via=resolve &&
		await held -eq 1 && forget_paths && costs 1 finishes_held
}

finishes_held() { path_replies hold 0 && says "1 found" finish; }

device_removed() {
	tell watch dev=softib1 "to=${gids[0]}" && await logged dlid= && path_replies hold 1 &&
		tell start dev=softib1 "to=$nobody" gid_step=1 via=resolve count=100 && await held -ge 32 &&
		softib_present 1 0 && says "100 -ENODEV" finish && await logged '^-ENODEV' &&
		softib_present 1 1 && path_replies hold 0 && await softib_active 1 &&
		await finds "source=$from_sa" 1 2
}

misuse_is_refused() { path 1 2 && says "done" misuse dev=softib1 "to=${gids[2]}"; }

unload_ends_requests() {
	local pid

	path_replies hold 1 && remove_module ferry_asker || return
	ferry resolve --dev softib1 --timeout 100000 "${gids[2]}" &
	pid=$!
	await held -eq 1 && remove_module rdma_ferry && not wait $pid
}

must softib_up 3
must ferry_up

scenario "1,000 concurrent lookups of one GID cause one request" costs 1 thousand_merge
scenario "both of Ferry's APIs share it" costs 1 batch "300 found" "to=${gids[2]}" via=rec_get count=300
scenario "questions can come from a softirq" from_context softirq
scenario "and with interrupts off" from_context hardirq
scenario "requests in flight are bounded" costs 50 in_flight_is_bounded
scenario "waiting questions are bounded" waiting_is_bounded
scenario "the lack of a path is cached" absence_is_cached
scenario "but only briefly" absence_expires
scenario "a timeout is not taken for it, and the late reply is kept" costs 1 timeout_is_not_absence
scenario "nor is a busy SA" busy_is_not_absence
scenario "nor is a refusal" refusal_is_not_cached
scenario "lost replies are asked for again" lost_replies_are_retried
scenario "after a cancel there is no callback" cancels resolve ECANCELED
scenario "ib_sa's kind of cancel gives EINTR" cancels rec_get EINTR
scenario "timeout, reply and cancel race" races
scenario "an answer from before a flush is asked for again" late_answer_is_not_installed
scenario "bad arguments are refused" misuse_is_refused
scenario "a device goes with queries pending, and comes back" device_removed
scenario "unloading ends a request that waits" unload_ends_requests
