#!/bin/bash
# SPDX-License-Identifier: GPL-2.0
# Proves that softib's reliable connections carry sends, reads and writes, refuse what a real
# adapter refuses, and obey partitions; and that each fault and counter for such connections works.
# Set-up: three adapters under OpenSM, and the module softib_check. Ferry is not loaded.
#
# kmemleak: on

. "$(dirname "$0")/../lib/system.sh"

partition=/sys/module/softib_check/parameters/pkey

# run CASE: runs a case of softib_check, from adapter 1 to adapter 2.
run() { run_case softib_check "$1"; }

# run_with CA CONTROL VALUE CASE: runs the case with the control set.
run_with() {
	defer softib_set "$1" "$2" "$(softib_get "$1" "$2")"
	softib_set "$1" "$2" "$3" && run "$4"
}

# run_in PKEY CASE: runs the case in that partition.
run_in() {
	defer eval "echo 0xffff >$partition"
	echo "$1" >$partition && run "$2"
}

# counts CA COUNTER NUMBER CASE: the case raises the counter by exactly that number.
counts() { softib_set "$1" "$2" 0 && run "$4" && prints "$3" softib_get "$1" "$2"; }

holds_sends() {
	local sender

	softib_set 1 rc/sends 0 && softib_set 1 rc/hold 1 || return
	run a_send_arrives &
	sender=$!
	# This is many times as long as the send's retries would last.
	pause 1
	softib_is 1 rc/sends = 0 && softib_set 1 rc/hold 0 && wait $sender
}

replaces_the_timeout() {
	local began=${EPOCHREALTIME/./}

	run_with 1 rc/timeout_ms 400 a_send_to_a_stale_lid_is_lost &&
		[ $((${EPOCHREALTIME/./} - began)) -ge 1190000 ]
}

cat >"$TMP/partitions" <<EOF
Default=0x7fff: ALL=full;
served=0x0001: $(softib_guid 1)=limited, $(softib_guid 2)=full;
clients=0x0002: $(softib_guid 1)=limited, $(softib_guid 2)=limited;
EOF
must softib_up 3 -P "$TMP/partitions"
must load_module softib_check

check_cases softib_check

check "a limited member reaches a full one" scoped run_in 0x0001 a_send_arrives
check "two limited members do not" scoped run_in 0x0002 a_send_is_lost
check "a mute adapter's sends are lost" scoped run_with 1 rc/mute 1 a_send_is_lost
check "a send to it arrives once, unacknowledged" \
	scoped run_with 2 rc/mute 1 an_unacknowledged_send_arrives_once
check "a send into a black hole is lost" scoped run_with 2 blackhole 1 a_send_is_lost
check "sends are delayed" scoped run_with 1 rc/delay_ms 500 a_send_is_late
check "the sender's rate is limited" scoped run_with 1 rc/bytes_per_s 1048576 a_send_and_a_read_are_slow
check "so is the receiver's" scoped run_with 2 rc/bytes_per_s 1048576 a_send_and_a_read_are_slow
check "a QP goes while it waits for its turn" scoped run_with 1 rc/bytes_per_s 1000 a_slow_send_is_abandoned
check "an MR is slow to allocate" scoped run_with 1 alloc_mr_ms 100 an_mr_is_slow_to_allocate
check "sends are held without timing out" holds_sends
check "the timeout is replaced" scoped replaces_the_timeout
check "each try's timeout is counted" counts 1 rc/timeouts 3 a_send_to_a_stale_lid_is_lost
check "each RNR NAK is counted" counts 2 rc/rnr_naks 7 rnr_retries_run_out
check "access errors are counted" counts 2 rc/access_errors 1 the_key_before_is_refused
check "registrations are counted" counts 2 rc/registrations 2 an_invalidated_region_registers_again
check "invalidations are counted" counts 2 rc/local_invs 1 an_invalidated_region_registers_again
check "allocations of MRs are counted" counts 1 mr_allocs 1 a_send_arrives
check "overflows are counted" counts 1 overflows 1 unsignalled_sends_fill_the_queue
check "a send to a dead link is lost" scoped run_with 2 link 0 a_send_is_lost
must await softib_active 2
check "a send from a dead link is lost" scoped run_with 1 link 0 a_send_is_lost
